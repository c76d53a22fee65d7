"""Packs the checks into a folder that needs only a driver, NVIDIA's libraries and Python."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from . import programs as files
from .programs import Failure

ARCHIVE = "programs.zip"
NVIDIA = re.compile(r"lib(cuda|cudnn|cublas|nccl|nvJitLink)")
# NVIDIA's libraries ask for some that our own programs do not.
GLIBC_PARTS = ["libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"]
GLIBC_PARTS += ["libresolv.so.2", "libutil.so.1"]

# The engine starts this program itself, so a script in its place brings in the bundle's loader.
TRIALS_SCRIPT = """#!/bin/sh
[ -n "$BUNDLE_LIBRARY_PATH" ] || exec "$0.bin" "$@"
exec "${0%/*}/../{loader}" --library-path "$BUNDLE_LIBRARY_PATH" "$0.bin" "$@"
""".replace("{loader}", files.LOADER)


def dependencies(binary: Path) -> dict[str, Path]:
    """Each library's file, by the name that it is loaded under."""
    listing = subprocess.check_output(["ldd", binary], text=True)
    paths = re.findall(r"(/\S.*) \(0x", listing)
    return {Path(path).name: Path(path) for path in paths}


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def gather(build: Path, folder: Path, emulate: bool) -> None:
    """Copies the programs, and the libraries that they need."""
    names = [files.LOCKSTEP, files.MODULE, files.PROBES, files.EMULATED_PROBES, files.BENCHMARK]
    names += [files.LIST_GPUS, files.NCCL_PROCESSES, files.REAL_SIZES, files.TRIALS]
    names += files.SUITES + [files.EMULATED_MODULE] * emulate
    if missing := [name for name in names if not (build / name).exists()]:
        raise Failure(f"{build} lacks {', '.join(missing)}; build with -DLOCKSTEP_TESTS=ON")

    libraries: dict[str, Path] = {}
    for name in names:
        copy(build / name, folder / name)
        subprocess.run(["strip", "--strip-unneeded", folder / name], check=True)
        libraries.update(dependencies(build / name))
    trials = folder / files.TRIALS
    copy(trials, trials.with_suffix(".bin"))
    trials.write_text(TRIALS_SCRIPT)
    for name, path in libraries.items():
        if name.startswith("ld-linux"):
            copy(path, folder / files.LOADER)
        elif name not in GLIBC_PARTS and not NVIDIA.match(name):
            copy(path, folder / "lib" / name)
    for name in GLIBC_PARTS:
        copy(libraries["libc.so.6"].parent / name, folder / files.GLIBC / name)
    (folder / files.GLIBC / "version").write_text(files.glibc_version())


def pack(build: Path, folder: Path, emulate: bool) -> int:
    """Returns the bundle's size in bytes."""
    if folder.exists() and any(folder.iterdir()):
        raise Failure(f"{folder} is not empty; name a new folder for the bundle")
    with tempfile.TemporaryDirectory() as gathered:
        gather(build, Path(gathered), emulate)
        shutil.make_archive(str((folder / ARCHIVE).resolve().with_suffix("")), "zip", gathered)
    package = Path(__file__).resolve().parent
    copy(package.parent / "gpu-check", folder / "gpu-check")
    for source in package.glob("*.py"):
        copy(source, folder / package.name / source.name)
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def unpack(folder: Path) -> Path:
    """Where the programs of a bundle or a build are. A bundle's are unpacked in it, once."""
    archive = folder / ARCHIVE
    if not archive.exists():
        return folder
    root, unfinished = archive.with_suffix(""), archive.with_suffix(".part")
    if not root.exists():
        shutil.unpack_archive(str(archive), unfinished)
        for path in unfinished.rglob("*"):
            path.chmod(0o755)
        unfinished.rename(root)
    return root
