"""The tests that cannot work against a build from tests/sanitize."""

import os

SANITIZER = os.environ.get("LOCKSTEP_SANITIZER")

# These load the library into Python as they are collected, and Python lacks a sanitizer's runtime.
UNLOADABLE = ["runtime/c", "runtime/python"] if SANITIZER else []

# Each reason, with parts of the ids of its tests.
UNFIT = {
    "a sanitizer's own memory and time would break the cap": [
        "test_limits.py",
        "test_memory.py",
        "test_no_unquantised_copy_is_ever_resident",
        "test_weights_stay_packed",
        "test_an_engine_that_fails_answers",
    ],
    "only a program that is built with the sanitizer can link this library": ["tests/package/"],
    "a sanitized build has no CUDA module": ["tests/cuda_emulator/", "tests/gpu_check/"],
}


def reason_to_skip(test):
    for reason, parts in UNFIT.items() if SANITIZER else ():
        if any(part in test for part in parts):
            return reason
    return None
