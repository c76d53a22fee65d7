"""Refusals, limits and the cache."""

import json

import pytest

from tests.runtime.grammar.driver import Refused, is_valid

STRING = {"type": "string"}


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("if", {"if": 1, "then": STRING}),
        ("contains", {"contains": STRING}),
        ("dependentRequired", {"dependentRequired": {"a": [1]}}),
        ("dependentSchemas", {"dependentSchemas": [STRING]}),
        ("unevaluatedProperties", {"unevaluatedProperties": False}),
        ("unevaluatedItems", {"unevaluatedItems": False}),
        ("$dynamicRef", {"$dynamicRef": "#a"}),
        ("uniqueItems", {"type": "array", "items": STRING, "uniqueItems": True}),
        ("uniqueItems", {"items": {"enum": list(range(11))}, "uniqueItems": True}),
        ("minProperties", {"type": "object", "minProperties": 2}),
        ("multipleOf", {"type": "number", "multipleOf": 0.00001}),
        ("not", {"type": "array", "not": {"uniqueItems": True}}),
        ("oneOf", {"oneOf": [STRING, STRING]}),
        ("format", {"type": "string", "format": 5}),
        ("pattern", {"pattern": r"(a)\1"}),
        ("pattern", {"pattern": "(?<=a)b"}),
        ("pattern", {"pattern": "(a"}),
        ("patternProperties", {"patternProperties": {r"\bx": STRING}}),
        ("$ref", {"$ref": "other.json"}),
        ("$ref", {"$ref": "#/$defs/missing"}),
        ("$ref", {"$ref": "#/properties/x"}),
        ("type", {"type": "text"}),
        ("minLength", {"minLength": -1}),
        ("maximum", {"maximum": "5"}),
        ("required", {"required": True}),
        ("properties", {"properties": {"a": "string"}}),
        ("enum", {"enum": "a"}),
    ],
    ids=str,
)
def test_a_refusal_names_the_keyword_and_its_place(tiny, keyword, schema):
    with pytest.raises(Refused) as refusal:
        tiny({"type": "object", "properties": {"x": schema}})
    assert f'"{keyword}" at #/properties/x' in str(refusal.value)


def test_annotations_and_names_are_not_keywords(tiny):
    notes = {"title": "a", "default": {"if": 1}, "examples": [{"contains": 1}], "x-order": 1}
    schema = {"properties": {"if": {"const": {"then": 1}}}, "required": ["if"]} | notes
    assert {json.dumps(json.loads(text)) for text in tiny.answers(schema)} == {
        '{"if": {"then": 1}}'
    }


def doubling(levels):
    """Each level has twice the branches of the one before."""
    return {"allOf": [{"anyOf": [{"required": [f"{n}{c}"]} for c in "ab"]} for n in range(levels)]}


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[]"}, "must be a JSON object"),
        ({"json": "[" * 1000}, "nested too deeply"),
        ({"schema": False}, "no answer"),
        ({"schema": {"type": "integer", "minimum": 0.2, "maximum": 0.8}}, "no answer"),
        ({"schema": {"type": "array", "minItems": 1, "items": {"$ref": "#"}}}, "no answer"),
        ({"schema": {"title": "x" * 2**20}}, "limit is 1048576"),
        ({"regex": "x" * (2**16 + 1)}, "limit is 65536"),
        ({"choice": ["x" * 1024] * 1024}, "limit of 1048576"),
        ({"regex": "a", "json_object": True}, "set one of"),
        ({"regex": "(" * 100 + ")" * 100}, "64 deep"),
        ({"regex": "((a{1000}){1000}){1000}"}, "the regex is past the compile budget"),
        ({"schema": {"pattern": "a[ab]{40}$"}}, '"pattern" at # is past the compile budget'),
        ({"schema": {"properties": dict.fromkeys(range(5000), True)}}, "past the compile budget"),
        ({"schema": doubling(40)}, "the schema is past the compile budget"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_malformed_and_costly_constraints(tiny, job, words):
    with pytest.raises(Refused, match=words):
        tiny(**job)


def test_large_schemas_that_people_send(tiny):
    fields = {f"field_{n}": STRING | {"maxLength": n + 1} for n in range(1000)}
    listed = {"enum": [f"value {n * 7919}" for n in range(10_000)]}
    schema = {"type": "object", "properties": fields | {"last": listed}, "required": ["last"]}
    texts = ['{"field_2": "abc", "last": "value 7919"}', '{"field_1": "abc", "last": "value 0"}']
    assert tiny.offered(texts, schema) == texts[:1]
    assert [is_valid(schema, text) for text in texts] == [True, False]


def test_the_cache_shares_and_evicts(tiny):
    assert tiny(regex="kept{1,50}", threads=4, remember=True)["shared"]
    assert not tiny(regex="kept{1,50}", after="x")["remembered"]
    assert not tiny(choice=["kept{1,50}"])["remembered"]
    for number in range(2048):
        tiny(choice=[str(number)])
        if number in (500, 1020):
            assert tiny(regex="kept{1,50}")["remembered"]
    assert not tiny(regex="kept{1,50}")["remembered"]
