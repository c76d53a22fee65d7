"""The CPU back end gives the bits that it gave when they were pinned. See `record.py`."""

from functools import cache

import pytest

from tests.runtime.pinned_bits import record
from tests.support.program import ROOT

PINNED = [name for name in record.INSTRUCTION_SETS if record.read_pins(name)]


def formats_of(pins):
    return sorted({case.split()[-1] for case in pins})


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda family: record.write_model(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize("instruction_set", PINNED)
@pytest.mark.parametrize("family", record.FAMILIES)
def test_the_bits_are_unchanged(checkpoint, family, instruction_set):
    if not record.runs_here(instruction_set):
        pytest.skip(f"this chip has no {instruction_set}")
    pins = record.read_pins(instruction_set)
    for formats in formats_of(pins):
        pin = pins[f"{family} {formats}"]
        got = record.measure(checkpoint(family), family, instruction_set, formats)
        assert got["weights"] == pin["weights"], "the test's model has changed, not the engine"
        assert {part: got[part] for part in pin} == pin, formats


def test_the_sets_of_most_machines_are_pinned():
    for instruction_set in ("portable", "avx2"):
        pins = record.read_pins(instruction_set)
        assert formats_of(pins) == sorted(record.FORMATS)
        assert [case for case, pin in pins.items() if set(pin) != record.PARTS] == []


def test_each_change_of_the_bits_is_in_the_changelog():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    revisions = range(2, int(record.REVISION.read_text()) + 1)
    assert [number for number in revisions if f"(bits revision {number})" not in changelog] == []
