"""launch/install-packages, with the real apt and dpkg, in a made-up system with its own archive."""

import hashlib
import os
import shutil
import subprocess

import pytest

from tests.support.program import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("apt-get"), reason="apt is not installed")

BOOST = next(
    line for line in (ROOT / "launch/packages.txt").read_text().splitlines() if "libboost" in line
)
# As in Debian 12, and as in Ubuntu 24.04 and Debian 13.
OLDER = {
    "libboost-dev": ("1.74.0.3", "Depends: libboost1.74-dev\n"),
    "libboost1.74-dev": ("1.74.0", ""),
    "libboost1.81-dev": ("1.81.0", "Conflicts: libboost1.74-dev\n"),
}
NEWER = {
    "libboost-dev": ("1.83.0.1", "Depends: libboost1.83-dev\n"),
    "libboost1.74-dev": ("1.74.0", ""),
    "libboost1.83-dev": ("1.83.0", "Conflicts: libboost1.74-dev\n"),
}
OTHERS = {"tool": ("0~1", ""), "rival": ("1", "Conflicts: tool\n")}


class System:
    def __init__(self, root, packages):
        self.root, self.unpacked = root, root / "cache/lockstep/packages"
        folders = ["archive", "bin", "etc/apt/apt.conf.d", "etc/apt/preferences.d", "var/lib/dpkg"]
        for folder in [*folders, "var/cache/apt/archives/partial", "var/log/apt"]:
            (root / folder).mkdir(parents=True)
        (root / "var/lib/dpkg/status").touch()
        index = "".join(self.publish(name, *rest) for name, rest in (packages | OTHERS).items())
        (root / "archive/Packages").write_text(index)
        (root / "etc/apt/sources.list").write_text(f"deb [trusted=yes] copy:{root}/archive ./\n")
        (root / "apt.conf").write_text(
            f'Dir "{root}"; Dir::State::status "{root}/var/lib/dpkg/status";\n'
            'APT::Sandbox::User "root";\n'
            f'DPkg::Options {{ "--root={root}"; "--log={root}/log"; "--force-not-root"; }};\n'
        )
        # This system is the user's own, so it needs no rights.
        (root / "bin/sudo").symlink_to(shutil.which("env"))
        self.env = os.environ | {
            "APT_CONFIG": str(root / "apt.conf"),
            "DPKG_ADMINDIR": str(root / "var/lib/dpkg"),
            "XDG_CACHE_HOME": str(root / "cache"),
            "PATH": f"{root}/bin:{os.environ['PATH']}:/usr/sbin",
        }

    def publish(self, name, version, fields):
        tree, file = self.root / "trees" / name, self.root / "archive" / f"{name}.deb"
        control = f"Package: {name}\nVersion: {version}\nArchitecture: all\n{fields}"
        control += "Maintainer: nobody\nDescription: none\n"
        for path, text in {"DEBIAN/control": control, f"usr/include/{name}": version}.items():
            (tree / path).parent.mkdir(parents=True)
            (tree / path).write_text(text)
        subprocess.run(["dpkg-deb", "--build", "-Znone", tree, file], check=True)
        data = file.read_bytes()
        digest = hashlib.sha256(data).hexdigest()
        return f"{control}Filename: ./{file.name}\nSize: {len(data)}\nSHA256: {digest}\n\n"

    def install(self, *lines):
        (self.root / "list").write_text("".join(f"{line}\n" for line in lines))
        command = [ROOT / "launch/install-packages", self.root / "list"]
        result = subprocess.run(command, env=self.env, capture_output=True, text=True, check=False)
        assert (result.returncode, result.stdout) == (0, ""), result.stderr
        return result.stderr

    def contents(self):
        """The packages whose files are installed, and those whose files are in the cache."""
        places = (self.root, self.unpacked)
        return [{path.name for path in place.glob("usr/include/*")} for place in places]


@pytest.mark.parametrize(
    ("archive", "installed"),
    [(OLDER, {"libboost1.81-dev"}), (NEWER, {"libboost-dev", "libboost1.83-dev"})],
)
def test_the_name_is_the_one_that_the_distribution_has(tmp_path, archive, installed):
    system = System(tmp_path, archive)
    system.install(BOOST)
    assert system.contents() == [installed, set()]
    assert system.install(BOOST) == ""


@pytest.mark.parametrize(
    ("archive", "unpacked"),
    [(OLDER, {"libboost1.81-dev"}), (NEWER, {"libboost-dev", "libboost1.83-dev"})],
)
def test_an_older_boost_stays_and_the_newer_one_goes_to_the_cache(tmp_path, archive, unpacked):
    system = System(tmp_path, archive)
    system.install("libboost1.74-dev")
    system.install(BOOST, "tool")
    assert system.contents() == [{"libboost1.74-dev", "tool"}, unpacked]
    assert system.install(BOOST, "tool") == ""


def test_nothing_is_removed_and_what_is_left_out_is_named(tmp_path):
    system = System(tmp_path, {})
    system.install("rival")
    assert system.install("tool | rival") == ""
    said = system.install("tool", "absent")
    assert "would remove rival" in said
    assert "offers no absent" in said
    assert system.contents() == [{"rival"}, set()]


def test_a_package_that_is_only_unpacked(tmp_path):
    system = System(tmp_path, {})
    system.install("unpack tool")
    assert system.contents() == [set(), {"tool"}]
    assert system.install("unpack tool") == ""
