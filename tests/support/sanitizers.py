"""The tests that cannot work against a build from tests/sanitize."""

import os
import re

SANITIZER = os.environ.get("LOCKSTEP_SANITIZER")

# Each reason, with patterns for the ids of its tests.
UNFIT = {
    "a sanitizer's own memory and time would break the cap": [
        "test_limits.py",
        "test_memory.py",
    ],
    "only a program that was built with the sanitizer can load this library": [
        "tests/runtime/python/",
    ],
}


def reason_to_skip(test):
    for reason, patterns in UNFIT.items() if SANITIZER else ():
        if any(re.search(pattern, test) for pattern in patterns):
            return reason
    return None
