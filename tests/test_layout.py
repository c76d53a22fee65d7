"""The rules of the source tree, as docs/architecture.md gives them."""

import re
import subprocess

import pytest

from tests.support.program import BUILD, ROOT

MAY_USE = {
    "core": set(),
    "kernels": {"core"},
    "monitoring": {"core"},
    "kvcache": {"core", "kernels"},
    "parallel": {"core", "kernels"},
    "runtime": {"core", "kernels", "monitoring", "kvcache", "parallel"},
    "launch": {"core", "monitoring"},
}
PUBLIC = {f"lockstep/{path.name}": path for path in ROOT.glob("*/include/lockstep/*.h")}


def includes(path):
    return re.findall(r'^\s*#\s*include\s*["<]([^">]+)[">]', path.read_text(), re.MULTILINE)


@pytest.mark.parametrize("folder", MAY_USE)
def test_a_folder_includes_only_what_it_may_use(folder):
    sources = [p for p in (ROOT / folder).rglob("*") if p.suffix in (".h", ".cc", ".cu", ".cuh")]
    assert sources
    for source in sources:
        for name in includes(source):
            if name in PUBLIC and folder == "launch":
                continue
            owner = PUBLIC[name].parents[2].name if name in PUBLIC else name.split("/")[0]
            assert owner not in ("..", "tests"), f"{source} includes {name}"
            if owner in MAY_USE and owner != folder:
                assert owner in MAY_USE[folder], f"{source} includes {name}"


def test_public_headers_need_only_each_other_and_the_standard_library():
    assert PUBLIC
    for header in PUBLIC.values():
        for name in includes(header):
            standard = re.fullmatch(r"[a-z_]+|std(bool|def|int)\.h", name)
            assert name in PUBLIC or standard, f"{header} includes {name}"


def exports():
    """Every symbol that the library defines, weak ones and data too, by its version."""
    library = BUILD / "lib" / "liblockstep.so"
    listing = subprocess.check_output(["nm", "-DC", "--defined-only", library], text=True)
    by_version = {}
    for kind, symbol in re.findall(r"^\w+ (\w) (.*)", listing, re.MULTILINE):
        if kind != "A":  # Those are the versions themselves.
            name, _, version = symbol.partition("@@")
            by_version.setdefault(version, set()).add(name)
    return by_version


def test_the_library_exports_exactly_the_c_api():
    header = PUBLIC["lockstep/lockstep.h"].read_text()
    assert exports()["LOCKSTEP_1"] == set(re.findall(r"LOCKSTEP_API [^(]*?(\w+)\(", header))


def test_the_library_exports_nothing_else_but_the_cpp_api():
    major_minor = re.search(r"Lockstep VERSION (\d+\.\d+)", (ROOT / "CMakeLists.txt").read_text())
    version = f"LOCKSTEP_CXX_{major_minor[1]}"
    by_version = exports()
    assert by_version.keys() == {"LOCKSTEP_1", version}
    headers = "".join(path.read_text() for path in PUBLIC.values())
    classes = "|".join(re.findall(r"(?:class|struct) LOCKSTEP_API (\w+)", headers))
    functions = "|".join(re.findall(r"^LOCKSTEP_API [^(]*?(\w+)\(", headers, re.MULTILINE))
    public = re.compile(
        rf"(typeinfo|typeinfo name|vtable) for lockstep::({classes})$"
        rf"|lockstep::({functions}|({classes})::(~?\w+|operator=))(\[abi:cxx11\])?\("
    )
    assert "typeinfo for lockstep::Error" in by_version[version]
    assert {name for name in by_version[version] if not public.match(name)} == set()
