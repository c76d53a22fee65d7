"""The rules of the source tree, as docs/architecture.md gives them."""

import json
import re
import subprocess
from graphlib import TopologicalSorter
from pathlib import Path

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
# A subfolder may include from those before it, and from the files of the folders above it.
SUBFOLDERS = {
    "core": ["checkpoint", "text"],
    "core/text": ["jinja"],
    "kernels": ["quantized", "cpu", "cuda", "check", "operators"],
    "kernels/cpu": ["simd"],
    "kernels/cuda": ["cudnn", "attention", "quantized", "sampling", "experts", "states", "latents"],
    "parallel": ["transport", "world", "weights"],
    "parallel/transport": ["cuda", "gloo"],
    "parallel/weights": ["codecs"],
    "parallel/world": ["watch", "meeting"],
    "runtime": [
        *(
            "calls",
            "grammar",
            "chat",
            "scheduling",
            "models",
            "lora",
            "trials",
            "worker",
            "executor",
        ),
        *("engine", "runner", "inspect", "c", "python"),
    ],
    "runtime/grammar": ["regex", "schema", "ebnf", "answers", "masks"],
    "runtime/trials": ["program"],
    "runtime/models": ["blocks", "families"],
    "launch": ["openai", "dialects", "load", "batch", "server", "front", "cli"],
}
SUFFIXES = (".h", ".cc", ".cu", ".cuh")
SOURCES = [
    path.relative_to(ROOT)
    for folder in MAY_USE
    for path in (ROOT / folder).rglob("*")
    if path.suffix in SUFFIXES and "include" not in path.relative_to(ROOT).parts
]
PUBLIC = {f"lockstep/{path.name}": path for path in ROOT.glob("*/include/lockstep/*.h")}


def includes(path):
    return re.findall(r'^\s*#\s*include\s*["<]([^">]+)[">]', path.read_text(), re.MULTILINE)


@pytest.mark.parametrize("folder", MAY_USE)
def test_a_folder_includes_only_what_it_may_use(folder):
    sources = [p for p in (ROOT / folder).rglob("*") if p.suffix in SUFFIXES]
    assert sources
    for source in sources:
        for name in includes(source):
            if name in PUBLIC and folder == "launch":
                continue
            owner = PUBLIC[name].parents[2].name if name in PUBLIC else name.split("/")[0]
            assert owner not in ("..", "tests"), f"{source} includes {name}"
            if owner in MAY_USE and owner != folder:
                assert owner in MAY_USE[folder], f"{source} includes {name}"


def test_every_subfolder_has_its_place():
    found = {folder for source in SOURCES for folder in source.parents[:-2]}
    assert found == {Path(above, name) for above, names in SUBFOLDERS.items() for name in names}
    assert [path for path in SOURCES if str(path.parent) in ("runtime", "parallel", "launch")] == []


@pytest.mark.parametrize("folder", SUBFOLDERS)
def test_a_subfolder_includes_only_from_those_before_it(folder):
    def place(path):
        order = SUBFOLDERS[folder]
        return next((i for i, name in enumerate(order) if path.startswith(f"{folder}/{name}/")), -1)

    for source in SOURCES:
        if (own := place(str(source))) >= 0:
            for name in includes(ROOT / source):
                assert place(name) <= own, f"{source} includes {name}"


def test_no_file_includes_itself_by_way_of_others():
    graph = {str(source): includes(ROOT / source) for source in SOURCES}
    assert len(list(TopologicalSorter(graph).static_order())) >= len(SOURCES)


def test_no_source_file_is_included():
    names = {name for source in SOURCES for name in includes(ROOT / source)}
    assert {name for name in names if name.endswith((".cc", ".cu"))} == set()


def test_the_engines_loop_knows_only_the_executors_interface():
    for name in ("engine_core.h", "engine_core.cc"):
        used = includes(ROOT / "runtime/engine" / name)
        below = [each for each in used if each.startswith(("runtime/executor/", "runtime/worker/"))]
        assert set(below) <= {"runtime/executor/executor.h"}


def test_one_file_sees_xgrammars_private_headers():
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    seeing = {
        Path(c["file"]).name for c in commands if re.search(r"xgrammar\S*/cpp\b", c["command"])
    }
    assert seeing == {"xgrammar_internals.cc"}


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
