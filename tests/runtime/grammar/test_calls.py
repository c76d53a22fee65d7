"""Free text with constrained calls in it, and definitions that are enforced as far as can be."""

import contextlib
import functools
import json
import random
import re

import pytest

from tests.runtime.grammar.driver import Refused, is_valid
from tests.runtime.grammar.test_schemas import INTEGER, KEYS, random_schema
from tests.support.call_templates import FORMATS, turns
from tests.support.round_trip import compile_template, having_called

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


@pytest.mark.parametrize(("start", "form"), [("<think>", {}), ("", {"thinking": True})])
def test_reasoning_may_mention_the_tag(real, start, form):
    mention = f"{start}I use <tool_call> tags"
    right = [f"{mention}</think>Hello", f"{mention}<tool_call>\n{GOOD}\n</tool_call>"]
    wrong = [f"{mention}<tool_call>\n{BAD}", f"{mention}</think><tool_call> tags"]
    assert real.offered(right + wrong, CALL, calls="hermes", reasoning="qwen3", **form) == right


def test_a_bare_call_fits_wherever_one_could_stand(real):
    right = [GOOD, f"{GOOD}; {GOOD}", f"Write {BAD}", f"a<|python_tag|>{GOOD}", f"{GOOD} so {BAD}"]
    wrong = [BAD, f"\n {BAD}", f"{GOOD}; {BAD}", f"a<|python_tag|>{BAD}"]
    wrong.append(f"<think>a</think>\n{BAD}")
    assert real.offered(right + wrong, CALL, calls="llama3_json", reasoning="qwen3") == right


VALUES = {
    "a": {"type": "string"},
    "b": {"type": "integer", "maximum": 5},
    "c": {"type": "object", "properties": {"d": {"type": "array", "items": {"type": "string"}}}},
    "e": {"type": "string", "maxLength": 3},
}
SPELT = ["qwen3_coder", "glm45", "glm47", "gemma4", "minimax_m2", "deepseek_v3", "deepseek_v31"]
SPELT += ["deepseek_v32", "kimi_k2", "mistral_small", "granite"]


def spell(name, *calls):
    message = having_called([("f", arguments) for arguments in calls])
    return compile_template(turns(FORMATS[name].calls)).render(messages=[message])[18:-4]


@pytest.mark.parametrize("name", SPELT)
def test_a_call_is_offered_as_its_template_spells_it(tiny, name):
    spelt = functools.partial(spell, name)
    call = {"name": {"const": "f"}, "arguments": {"properties": VALUES, "required": ["a"]}}
    right = [spelt({"a": '\n<b>"x"</b>\n', "b": 5, "c": {"d": ["<i>"]}, "e": "abc"}, {"a": "2"})]
    wrong = [spelt(each) for each in ({}, {"a": "", "b": 6}, {"a": "", "e": "abcd"})]
    assert tiny.offered(right + wrong, {"properties": call}, calls=FORMATS[name].parser) == right


ARGUMENTS = [{}, {"b": 1}, {"c": 3}, {"a": 1, "b": 2, "c": 3}, {"a": 1, "b": "a"}, {"a": 1, "b": 2}]
ARGUMENTS += [{"a": value} for value in (1, 2, 0.25, 0.5, "a", "(a", "ab", None, [1], {"b": 1})]


@pytest.mark.parametrize("name", ["glm47", "deepseek_v32", "gemma4"])
def test_conditions_and_dependencies_hold_where_values_are_raw(tiny, name):
    texts = {"<think>a</think>" + spell(name, arguments): arguments for arguments in ARGUMENTS}

    def offered(schema):
        call = {"properties": {"name": {"const": "f"}, "arguments": schema}}
        found = tiny.offered(texts, call, calls=FORMATS[name].parser, reasoning="qwen3")
        return [texts[text] for text in found]

    def valid(schema):
        return [each for each in ARGUMENTS if is_valid(schema, json.dumps(each))]

    for keywords in [
        {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}},
        {"if": {"required": ["b"]}, "else": {"properties": {"a": INTEGER}}},
        {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"not": {"properties": {"a": INTEGER}}},
        {"dependentRequired": {"a": ["b"], "c": ["a", "b"]}},
        {"dependentSchemas": {"a": {"properties": {"b": INTEGER}}, "c": False}},
        {"allOf": [{"properties": {"a": {"multipleOf": 0.1, "format": "regex"}}}]},
    ]:
        assert offered(KEYS | keywords) == valid(KEYS | keywords), keywords
    rng, checked = random.Random(name), 0
    for schema in (random_schema(rng, 2) | {"type": "object"} for _ in range(30)):
        with contextlib.suppress(Refused):
            found = offered(schema)
            assert found == [each for each in valid(schema) if each in found], schema
            checked += bool(found)
    assert checked > 10


def test_reasoning_may_come_before_a_pattern(tiny):
    right = ["", "ab", "<think>x</think>", "<think>\nx</think>ab"]
    wrong = ["x", "<think>ab", "<think>x</think>\nab"]
    assert tiny.offered(right + wrong, regex="(ab)?", reasoning="qwen3") == right


@pytest.mark.parametrize("form", [{"calls": "llama3_json"}, {"reasoning": "openai_gptoss"}])
def test_the_masks_agree_with_what_is_accepted(tiny, form):
    walks = tiny(CALL, **form, walks=6, audits=6, steps=12)["walks"]
    assert all(walk["ending"] != "stuck" for walk in walks)


SHORT = {"type": "string", "maxLength": 3}


@pytest.mark.parametrize(
    ("kept", "dropped"),
    [
        ({"type": "array", "items": SHORT, "maxItems": 2}, {"uniqueItems": True}),
        ({"type": "array", "maxItems": 0}, {"contains": {}, "if": {}}),
        (SHORT, {"pattern": "(?<=a)b"}),
        ({"type": "string", "maxLength": 30}, {"pattern": "a.{24}$"}),
        ({"type": "number", "minimum": 1}, {"multipleOf": 0.00001}),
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
