"""The product builds on other systems than the one that CI has, and there answers as it does here.

Each system and its build are kept in ~/.cache/lockstep/platforms, so a later run is incremental.
"""

import filecmp
import os
import shutil
import subprocess

import pytest

from tests.support import oracle
from tests.support.program import MPIRUN, ROOT, USER_CACHE

# Without the optimiser, a build takes half as long.
QUICK_BUILD = ["-DCMAKE_BUILD_TYPE=None", "-DLOCKSTEP_CUDA=OFF"]
JOBS = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
CONDA_PACKAGES = ROOT / "launch" / "environment.yml"


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, stdin=subprocess.DEVNULL, **options)


def copy_source(target):
    """Touches only the files that differ."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        ours, copy = ROOT / name, target / name
        if ours.is_file() and not (copy.exists() and filecmp.cmp(ours, copy, shallow=False)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ours, copy)


def assert_two_ranks_answer_as_transformers(enter, program, model_there, model):
    import torch

    tokens = oracle.load(model).generate(
        torch.tensor([[0, 7, 9]]), max_new_tokens=12, do_sample=False
    )
    flags = ["--prompt", "0 7 9", "--skip-tokenizer-init"]
    flags += ["--temperature", "0", "--max-tokens", "12", "--dtype", "float32", "--threads", "1"]
    command = [*enter, *MPIRUN, "-np", "2", program, "generate", model_there, *flags]
    printed = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)
    assert list(map(int, printed.split())) == tokens[0, 3:].tolist()
    run(*enter, program, "doctor")


@pytest.mark.skipif(not shutil.which("micromamba"), reason="it needs micromamba")
def test_the_newest_libraries_of_conda_forge(tiny_model):
    """Delete its folder to take newer ones."""
    folder = USER_CACHE / "platforms" / "conda-forge"
    environment, source = folder / "environment", folder / "source"
    if not environment.exists():
        run("micromamba", "create", "--yes", "--prefix", environment, "--file", CONDA_PACKAGES)
    enter = ["micromamba", "run", "--prefix", environment]
    copy_source(source)
    run(*enter, "cmake", "-GNinja", "-S", source, "-B", source / "build", *QUICK_BUILD)
    run(*enter, "cmake", "--build", source / "build", "--parallel", JOBS)
    program = source / "build" / "bin" / "lockstep"
    assert_two_ranks_answer_as_transformers(enter, program, tiny_model, tiny_model)


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")
@pytest.mark.skipif(not shutil.which("debootstrap"), reason="it needs debootstrap")
@pytest.mark.parametrize("suite", ["trixie", "noble"], ids=["debian-13", "ubuntu-24.04"])
def test_set_up_on_a_bare_system(tiny_model, suite):
    root = USER_CACHE / "platforms" / suite
    arguments = [suite, root]
    if suite == "noble":
        if "LOCKSTEP_UBUNTU_MIRROR" not in os.environ:
            pytest.skip("it needs ubuntu-keyring, and an archive's URL in LOCKSTEP_UBUNTU_MIRROR")
        arguments = ["--components=main,universe", *arguments, os.environ["LOCKSTEP_UBUNTU_MIRROR"]]
    if not (root / "source").exists():
        run("debootstrap", "--variant=minbase", *arguments)
    copy_source(root / "source")
    shutil.copytree(tiny_model, root / "model", dirs_exist_ok=True)
    # The system lacks this machine's settings for pip, so it gets the download as it is.
    for package in USER_CACHE.glob("xgrammar-*"):
        if not (copy := root / "root/.cache/lockstep" / package.name).exists():
            shutil.copytree(package, copy)

    # The mounts and the processes end with the command.
    mounts = 'for f in /dev /sys; do mount --rbind $f "$0$f" || exit; done; exec chroot "$0" "$@"'
    enter = ["unshare", "--mount", "--pid", "--fork", "--kill-child", f"--mount-proc={root}/proc"]
    enter += ["sh", "-c", mounts, root, "env", "-i", "HOME=/root", "PATH=/usr/sbin:/usr/bin"]
    run(*enter, f"CMAKE_BUILD_PARALLEL_LEVEL={JOBS}", "/source/launch/setup", *QUICK_BUILD)
    program = "/source/build/bin/lockstep"
    assert_two_ranks_answer_as_transformers(enter, program, "/model", tiny_model)
