"""The CUDA back end under the oldest toolkit, for the newest chips, and at real sizes."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.gpu_check.programs import REAL_SIZES
from tests.support.cuda import emulated, needs_emulator, needs_module
from tests.support.program import BUILD, ROOT

OLDEST = "12.2"
PACKAGES = ["cuda-nvcc-tools", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cccl", "libcublas-dev"]
KERNELS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("kernels/cuda/**/*.cu"))
HOST_CODE = sorted(
    str(path.relative_to(ROOT))
    for path in ROOT.glob("[kp]*/**/cuda/**/*.cc")
    if "without" not in path.name
)


@pytest.fixture(scope="module")
def oldest_toolkit():
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    folder = cache / "lockstep" / f"cuda-{OLDEST}"
    if not (folder / "bin" / "nvcc").exists():
        if not shutil.which("micromamba"):
            pytest.skip("it needs micromamba")
        command = ["micromamba", "create", "-yq", "-p", folder, "-c", "conda-forge"]
        subprocess.run([*command, f"cuda-version={OLDEST}", *PACKAGES], check=True)
    return folder


def compiler_and_flags(source):
    """As the build compiles the file, less its chips, its toolkit's headers and its output."""
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    words = next(
        shlex.split(entry["command"])
        for entry in commands
        if entry["file"] == str(ROOT / source) and "emulat" not in entry["command"]
    )
    kept = ("-I", "-D", "-std", "-O", "-W", "-Xcompiler", "--expt")
    return words[0], [word for word in words[1:] if word.startswith(kept)]


def compile_quietly(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_that_is_the_toolkit_that_is_promised():
    assert f"CUDAToolkit {OLDEST} " in (ROOT / "cmake" / "Cuda.cmake").read_text()
    assert f"{OLDEST} or later" in (ROOT / "docs" / "cuda.md").read_text()


@needs_module
@pytest.mark.parametrize("source", KERNELS)
def test_the_oldest_toolkit_compiles_the_kernels(oldest_toolkit, source, tmp_path):
    _, flags = compiler_and_flags(source)
    flags += [
        "-I",
        *oldest_toolkit.glob("targets/*/include"),
        "-gencode=arch=compute_80,code=sm_80",
    ]
    nvcc = oldest_toolkit / "bin" / "nvcc"
    compile_quietly(nvcc, *flags, "-c", ROOT / source, "-o", tmp_path / "kernels.o")


@needs_emulator
@pytest.mark.parametrize("source", HOST_CODE)
def test_the_oldest_toolkits_headers_serve_the_host_code(oldest_toolkit, source, tmp_path):
    compiler, flags = compiler_and_flags(source)
    cache = (BUILD / "CMakeCache.txt").read_text()
    nccl = cache.partition("LOCKSTEP_NCCL_INCLUDE_DIR:PATH=")[2].partition("\n")[0]
    shutil.copy(Path(nccl, "nccl.h"), tmp_path)
    flags += ["-isystem", *oldest_toolkit.glob("targets/*/include"), "-isystem", tmp_path]
    compile_quietly(compiler, *flags, "-fsyntax-only", ROOT / source)


@needs_module
@pytest.mark.parametrize("source", KERNELS)
def test_blackwell_gets_machine_code(source, tmp_path):
    nvcc, flags = compiler_and_flags(source)
    if "sm_120" not in subprocess.check_output([nvcc, "--list-gpu-code"], text=True):
        pytest.skip("it needs CUDA 12.8")
    flags += [f"-gencode=arch=compute_80,code=sm_{chip}" for chip in (100, 120)]
    compile_quietly(nvcc, *flags, "-c", ROOT / source, "-o", tmp_path / "kernels.o")


@needs_emulator
def test_real_sizes_on_an_emulated_h100():
    env = {**os.environ, **emulated(multiprocessors=132)}
    result = subprocess.run([BUILD / REAL_SIZES], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
