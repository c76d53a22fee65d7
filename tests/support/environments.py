"""Installs other projects' programs, each set in a folder of its own in the user's cache."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from tests.support.program import USER_CACHE


def _kept(name: str, packages: tuple[str, ...], install: Callable[[Path], None]) -> Path:
    folder = USER_CACHE / name
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text() != " ".join(packages):
        shutil.rmtree(folder, ignore_errors=True)
        install(folder)
        stamp.write_text(" ".join(packages))
    return folder / "bin"


def from_pypi(name: str, *packages: str) -> Path:
    """The `bin` of a virtual environment with these packages."""

    def install(folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [str(folder / "bin/pip"), "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, "--only-binary", ":all:", *packages], check=True)

    return _kept(name, packages, install)


def from_conda_forge(name: str, *packages: str) -> Path:
    """The `bin` of a prefix with these packages. It needs micromamba."""

    def install(folder: Path) -> None:
        create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", str(folder), *packages], check=True)

    return _kept(name, packages, install)
