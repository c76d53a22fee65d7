"""The real cuDNN finds attention in our graph, and compiles a kernel for it. It needs no GPU."""

import json
import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.support.cuda import needs_module
from tests.support.program import BUILD, ROOT

pytestmark = needs_module

H100 = {
    **{"deviceName": "NVIDIA H100", "deviceVer": 900, "multiProcessorCount": 132, "warpSize": 32},
    **{"maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448},
    **{"reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0},
    **{"maxRegistersPerSM": 65536, "regsPerBlock": 65536, "maxCtasPerSM": 32},
    **{"maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "supportCoopLaunch": 1},
    **{"maxBlockSize": [1024, 1024, 64], "maxGridSize": [2**31 - 1, 65535, 65535]},
    **{"totalGlobalMem": 80 << 30, "l2CacheSize": 50 << 20, "driverVer": 13000},
    **{"smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "memoryBusWidth": 5120},
    **{"pciDeviceId": 0, "isTccDriver": 0, "cudaDeviceId": 0},
}
CHIPS = {"H100": H100, "B200": H100 | {"deviceVer": 1000, "multiProcessorCount": 148}}


@pytest.fixture(scope="module")
def toolkit():
    cache = (BUILD / "CMakeCache.txt").read_text()
    folder = Path(re.search("CUDAToolkit_BIN_DIR:PATH=(.*)", cache)[1]).parent
    if not list(folder.glob("lib*/libcudnn.so.9")):
        pytest.skip("the CUDA toolkit has no cuDNN")
    return folder


@pytest.fixture(scope="module")
def program(toolkit, tmp_path_factory):
    target = tmp_path_factory.mktemp("cudnn") / "cudnn_plans"
    folders = [ROOT, *ROOT.glob("*/include"), toolkit / "include"]
    command = ["c++", "-std=c++20", *(f"-I{folder}" for folder in folders), "-o", target]
    # What would run the graph is not linked.
    command += ["-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections,--wrap=dlsym"]
    command += [Path(__file__).with_name("cudnn_plans.cc"), "-lfmt", "-ldl"]
    subprocess.run(command, check=True)
    (target.parent / "libcuda.so.1").symlink_to(next(toolkit.glob("lib*/stubs/libcuda.so")))
    return target


@pytest.mark.parametrize("source", ["the toolkit", "PyTorch"])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "shape",
    [("bfloat16", 32, 8, 128, 16), ("float16", 8, 1, 64, 64), ("bfloat16", 16, 8, 256, 16)],
    ids=str,
)
def test_it_compiles_a_kernel(toolkit, program, source, chip, shape):
    wheels = Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib")
    folders = [program.parent, *(wheels if source == "PyTorch" else []), *toolkit.glob("lib*")]
    env = {**os.environ, "LD_LIBRARY_PATH": ":".join(map(str, folders))}
    command = [program, json.dumps(CHIPS[chip]), *map(str, shape)]
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    # With the toolkit's stub for a driver, all that may fail is loading the finished kernel.
    assert result.returncode == 0 or "cuLibraryLoadData" in result.stderr, result.stderr
