"""Each schema of JSONSchemaBench, whose `data` folder LOCKSTEP_SCHEMAS names.

The corpus is at https://github.com/guidance-ai/jsonschemabench. Random walks stand in for a model,
and `jsonschema` judges them, by the draft that each schema names.
"""

import json
import os
import re
from collections import Counter
from pathlib import Path

import pytest
from jsonschema import Draft7Validator, Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from tests.runtime.grammar.driver import Driver, Refused

FOLDER = os.environ.get("LOCKSTEP_SCHEMAS")
FILES = sorted(Path(FOLDER).rglob("*.json")) if FOLDER else []
pytestmark = pytest.mark.skipif(not FILES, reason="LOCKSTEP_SCHEMAS names no schemas")


def first_fault(schema, answers):
    # Only older drafts have a list under `items`. An empty registry keeps references local.
    default = Draft7Validator if '"items": [' in json.dumps(schema) else Draft202012Validator
    kind = validator_for(schema, default)
    validator = kind(schema, format_checker=kind.FORMAT_CHECKER, registry=Registry())
    for text in answers:
        if fault := best_match(validator.iter_errors(json.loads(text))):
            return f"{fault.json_path}: {fault.message}"
    return None


def outcome(driver, path):
    """One of refused, invalid, valid and unjudged, and why."""
    schema = json.loads(path.read_bytes())
    try:
        answers = driver.answers(schema, walks=3, steps=2000)
    except Refused as refusal:
        return "refused", str(refusal)
    try:
        fault = first_fault(schema, answers)
    except (re.error, Unresolvable, AttributeError) as error:  # The last for a malformed `id`.
        return "unjudged", f"the validator cannot read it: {error}"
    if not answers:
        return "unjudged", "no walk ended"
    return ("invalid", fault) if fault else ("valid", "")


def test_97_percent_are_accepted_and_no_answer_is_invalid(tiny_model):
    with Driver(tiny_model) as driver:
        outcomes = {path: outcome(driver, path) for path in FILES}
    for path, (kind, why) in outcomes.items():
        if kind != "valid":
            print(f"{path}: {kind}: {why[:300]}")
    counts = Counter(kind for kind, _ in outcomes.values())
    print(dict(counts))
    assert counts["invalid"] == 0
    assert counts["refused"] <= 0.03 * len(FILES)
    assert counts["unjudged"] <= 0.02 * len(FILES)
