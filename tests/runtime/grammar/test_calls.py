"""Free text with constrained calls in it, and definitions that are enforced as far as can be."""

import json
import re

import pytest

from tests.runtime.grammar.driver import Refused, is_valid

CALL = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
GOOD, BAD = '{"on": true}', '{"on": 1}'


def test_each_tagged_call_fits_and_the_rest_is_free(real):
    def tagged(body):
        return f"<tool_call>\n{body}\n</tool_call>"

    right = [
        "",
        BAD,
        "a <tool_cal> b",
        f"a{tagged(GOOD)}\n{tagged(GOOD)} {BAD}",
        f"<tool_call>{GOOD}",
    ]
    wrong = [tagged(BAD), f"{tagged(GOOD)}<{tagged(BAD)}", "<tool_call>", tagged(GOOD + " and")]
    assert real.offered(right + wrong, CALL, calls="hermes") == right


@pytest.mark.parametrize(("start", "form"), [("<think>", {}), ("", {"after": "</think>"})])
def test_reasoning_may_mention_the_tag(real, start, form):
    mention = f"{start}I use <tool_call> tags"
    right = [f"{mention}</think>Hello", f"{mention}<tool_call>\n{GOOD}\n</tool_call>"]
    wrong = [f"{mention}<tool_call>\n{BAD}", f"{mention}</think><tool_call> tags"]
    assert real.offered(right + wrong, CALL, calls="hermes", **form) == right


def test_a_bare_call_fits_wherever_one_could_stand(real):
    right = [GOOD, f"{GOOD}; {GOOD}", f"Write {BAD}", f"a<|python_tag|>{GOOD}", f"{GOOD} so {BAD}"]
    wrong = [BAD, f"\n {BAD}", f"{GOOD}; {BAD}", f"a<|python_tag|>{BAD}", f"a</think>\n{BAD}"]
    assert real.offered(right + wrong, CALL, calls="llama3_json") == right


def test_the_masks_agree_with_what_is_accepted(tiny):
    walks = tiny(CALL, calls="llama3_json", walks=6, audits=6, steps=12)["walks"]
    assert all(walk["ending"] != "stuck" for walk in walks)


SHORT = {"type": "string", "maxLength": 3}


@pytest.mark.parametrize(
    ("kept", "dropped"),
    [
        ({"type": "array", "items": SHORT, "maxItems": 2}, {"uniqueItems": True}),
        ({"type": "array", "maxItems": 0}, {"contains": {}, "if": {}}),
        (SHORT, {"format": "colour"}),
        (SHORT, {"pattern": "(?<=a)b"}),
        ({"type": "string", "maxLength": 30}, {"pattern": "a.{24}$"}),
        ({"type": "number", "minimum": 1}, {"multipleOf": 0.01}),
        ({"type": "boolean"}, {"$ref": "other.json"}),
        ({"type": "integer"}, {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
    ],
    ids=lambda part: next(iter(part)),
)
def test_a_best_effort_loses_only_what_cannot_be_enforced(tiny, kept, dropped):
    def holding(value):
        return {"type": "object", "properties": {"a/b": value}, "required": ["a/b"]}

    def whole(definition):
        return {"$ref": "#/$defs/f", "$defs": {"f": definition}}

    with pytest.raises(Refused, match=re.escape(next(iter(dropped)))):
        tiny(whole(holding(kept | dropped)))
    answers = tiny.answers(whole(holding(kept | dropped) | {"x-best-effort": True}), walks=10)
    assert answers
    assert all(is_valid(holding(kept), answer) for answer in answers), json.dumps(answers)
