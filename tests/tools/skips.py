"""Fails if JUnit reports show a test that was skipped for want of something that can be installed.

python tests/tools/skips.py REPORT...
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

# A skip is fair only if no set-up could avoid it. Any reason that is not here is a failure.
FAIR_REASONS = re.compile(
    "|".join(
        [
            # The hardware.
            r"this (chip|machine) has no ",
            r"this machine has an NVIDIA driver",
            # The case does not apply to one of the devices or builds that share its test.
            r"too slow to emulate",
            r"the CPU has no ",
            r"only the (CPU|emulator)",
            r"only tests/sanitize builds",
        ]
    )
)
# The kernels' tests run once for each device, and their names end with it.
HARDWARE_TESTS = re.compile(r"/(gpu|avx\w+|amx\w*)(\s|$)")


def skips(report: Path) -> Iterator[tuple[str, str]]:
    """The name of each skipped test, and the reason."""
    cases = list(ElementTree.parse(report).iter("testcase"))
    if not cases:
        yield str(report), "no test ran"
    for case in cases:
        skip = case.find("skipped")
        if case.get("status") == "disabled":
            yield case.get("name", ""), "it is disabled"
        elif skip is not None and skip.get("type") != "pytest.xfail":
            # CTest has the reason only in the test's output, and pytest, for a whole file, in text.
            said = re.search(r"(?:: Skipped\n|^skipped: )(.*)", case.findtext("system-out", ""))
            reason = said[1] if said else skip.get("message", "")
            yield (
                case.get("name", ""),
                skip.text or "" if reason == "collection skipped" else reason,
            )


def main() -> int:
    unfair = defaultdict(list)
    for report in sys.argv[1:]:
        for name, reason in skips(Path(report)):
            if not FAIR_REASONS.match(reason) and not HARDWARE_TESTS.search(name):
                unfair[reason].append(name)
    for reason, names in unfair.items():
        print(f"error: {len(names)} skipped, such as {names[0]}: {reason}")
    if unfair:
        print(f"Install what is missing, or if nothing could be, add the reason to {__file__}.")
    return 1 if unfair else 0


if __name__ == "__main__":
    sys.exit(main())
