"""The CUDA modules that the build leaves, and marks for tests that need them."""

import pytest

from tests.support.program import BUILD

MODULE = BUILD / "lib" / "liblockstep_cuda.so"
EMULATED_MODULE = BUILD / "lib" / "liblockstep_cuda_emulated.so"

needs_module = pytest.mark.skipif(not MODULE.exists(), reason="built without a CUDA toolkit")
needs_emulator = pytest.mark.skipif(
    not EMULATED_MODULE.exists(), reason="the CUDA emulator needs the CUDA toolkit and NCCL"
)


def emulated(**settings):
    """The environment for running on the emulator. See tests/cuda_emulator/settings.h."""
    variables = {f"LOCKSTEP_EMULATOR_{name.upper()}": str(settings[name]) for name in settings}
    return {"LOCKSTEP_CUDA_MODULE": str(EMULATED_MODULE), **variables}


def checked(cache, **settings):
    """The same with the check at start-up, whose verdicts go to the folder `cache`."""
    return emulated(**settings) | {"LOCKSTEP_GPU_CHECK": "1", "LOCKSTEP_CACHE_ROOT": str(cache)}
