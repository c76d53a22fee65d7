"""What a schema allows, against `jsonschema`. Random walks stand in for a model."""

import json
import random
import re

import pytest
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator
from pydantic import BaseModel, Field

from tests.runtime.grammar.driver import Refused, is_valid
from tests.runtime.grammar.models import EXAMPLES


@pytest.mark.parametrize("model", EXAMPLES)
def test_pydantic_schemas(real, model):
    schema = model.model_json_schema()
    answers = real.answers(schema, audits=1)
    assert len(answers) >= 10
    for text in answers:
        assert is_valid(schema, text), text

    model.model_validate(EXAMPLES[model])
    layouts = [{}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}]
    texts = [json.dumps(EXAMPLES[model], ensure_ascii=False, **layout) for layout in layouts]
    assert real.offered(texts, schema) == texts


def test_any_object(real):
    answers = real.answers(json_object=True, audits=2)
    assert len(answers) >= 10
    assert all(isinstance(json.loads(text), dict) for text in answers)
    good = ["{}", json.dumps({"é😀/": [1.5e300 / 1e290, -0.25, None, {"": True}]})]
    bad = ["[]", '{"a": 01}', '{"a": 1,}', '{"a": "\t"}', '{"a": "\\ud83d"}', '{"a": NaN}', "{} "]
    assert real.offered(good + bad, json_object=True) == good


def test_white_space_is_bounded(real):
    good = ["[ 1 ]", "[\n" + " " * 32 + "1\n]"]
    bad = ["[  1]", "[\n\n1]", "[\n" + " " * 33 + "1]", " [1]", "[1]\n", "[1 ,2]"]
    assert real.offered(good + bad, {"type": "array"}) == good


INTEGER = {"type": "integer"}
VALUES = [None, True, False, -3, 0, 1, 2, 3, 4, 6, 10, 0.5, 1.5, 2.25, "", "a", "ab", "abc", "b1"]
VALUES += ["é😀", [], [1], [1, 1], [1, 2], [2, 1, 3], ["a"], [1, "a"], [1, "a", 2], [[1]]]
VALUES += [{}, {"a": 1}, {"a": "a"}, {"b": 1}, {"a": 1, "b": 2}, {"a": 1, "b": "a"}, {"ab": 1}]
VALUES += [{"a": 1, "b": 2, "c": 3}]
OPEN = {"type": "object", "additionalProperties": True}
KEYS = OPEN | {"properties": dict.fromkeys("abc", True)}


@pytest.mark.parametrize(
    "schema",
    [
        True,
        {"type": ["string", "null"], "minLength": 2},
        {"maxLength": 2, "maxItems": 1, "maxProperties": 1, "exclusiveMaximum": 2},
        {"type": "string", "pattern": "b", "maxLength": 2},
        {"type": "string", "enum": ["a", "abc", 1], "minLength": 2},
        {"enum": [None, 1.0, 1.5, [1, "a"], {"a": 1, "b": 2}, False]},
        {"const": 0},
        {"type": "number", "multipleOf": 1.5},
        {"allOf": [INTEGER, {"multipleOf": 2}, {"multipleOf": 3}]},
        {"anyOf": [INTEGER, {"type": "null"}], "minimum": 3},
        {"$defs": {"a/b c": INTEGER}, "$ref": "#/$defs/a~1b%20c", "maximum": 1},
        {"$defs": {"a": {"$id": "a", "$defs": {"a": INTEGER}, "$ref": "#/$defs/a"}}}
        | {"$ref": "#/$defs/a"},
        {"anyOf": [INTEGER, {"type": "array", "items": {"$ref": "#"}}]},
        {"oneOf": [INTEGER, {"type": "number", "minimum": 2}]},
        {"oneOf": [{"type": "string", "maxLength": 2}, {"type": "string", "pattern": "^a"}]},
        OPEN | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"type": ["integer", "string", "boolean"], "not": {"enum": [1, 3, "a", True]}},
        {"anyOf": [{"not": {}}, INTEGER]},
        {"not": {"not": {"enum": [1, "a", [1], {"a": 1}]}}, "type": ["integer", "string"]},
        {"oneOf": [{"enum": [1, 2, "a"]}, {"not": {"enum": [1, 3]}}], "type": "integer"},
        {"type": "string", "format": "postcode"},
        {"if": INTEGER, "then": {"minimum": 2}, "else": {"type": "string"}},
        {"then": False, "else": False},
        KEYS | {"not": {"properties": {"a": INTEGER}}},
        KEYS | {"oneOf": [{"properties": {"a": INTEGER}}, {"properties": {"b": INTEGER}}]},
        KEYS | {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}},
        KEYS | {"if": {"required": ["b"]}, "else": {"properties": {"a": INTEGER}}},
        KEYS | {"dependentRequired": {"a": ["b"], "c": ["a", "b"]}},
        KEYS | {"dependentSchemas": {"a": {"properties": {"b": INTEGER}}, "c": False}},
        {"type": "array", "not": {"prefixItems": [INTEGER, INTEGER]}},
        {"type": "array", "prefixItems": [INTEGER, {"type": "string"}], "items": False},
        {"type": "array", "prefixItems": [INTEGER], "minItems": 2, "maxItems": 3},
        {"type": "array", "items": INTEGER, "minItems": 2},
        {"type": "array", "items": {"enum": [1, 2, 3, "a"]}, "uniqueItems": True},
        {"type": "array", "items": False},
        OPEN | {"required": ["a"]},
        OPEN | {"properties": {"a": INTEGER, "b": False}},
        OPEN | {"propertyNames": {"maxLength": 1}, "minProperties": 1, "maxProperties": 2},
        OPEN | {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 2}}},
        {"type": "object", "properties": dict.fromkeys("abc", True)}
        | {"additionalProperties": False, "minProperties": 2, "maxProperties": 2},
        {"type": "object", "properties": {"a": {"$ref": "#/$defs/loop"}, "b": INTEGER}}
        | {"additionalProperties": False}
        | {"$defs": {"loop": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/loop"}}}},
    ],
    ids=json.dumps,
)
def test_exactly_the_valid_values_are_offered(tiny, schema):
    texts = [json.dumps(value, ensure_ascii=False) for value in VALUES]
    valid = [text for text in texts if is_valid(schema, text)]
    assert valid
    assert tiny.offered(texts, schema) == valid
    assert all(is_valid(schema, text) for text in tiny.answers(schema, audits=2))


def test_the_patterns_of_pydantics_decimals(tiny):
    bounded = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
    for pattern in (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", bounded):
        schema = {"type": "string", "pattern": pattern}
        texts = ['"12.50"', '"-."', '""', '"x"', '"+007"']
        assert tiny.offered(texts, schema) == [text for text in texts if is_valid(schema, text)]
        assert all(is_valid(schema, text) for text in tiny.answers(schema))


def test_draft_4_spellings(tiny):
    bounded = {"type": "integer", "minimum": 1, "exclusiveMinimum": True}
    schema = {"type": "array", "items": [bounded], "additionalItems": {"type": "string"}}
    texts = ["[]", "[1]", "[2]", "[2, 2]", '[2, "a"]']
    assert tiny.offered(texts, schema) == [t for t in texts if is_valid(schema, t, Draft4Validator)]


def test_draft_7_dependencies(tiny):
    schema = KEYS | {"dependencies": {"c": ["a"], "a": {"required": ["b"]}}}
    texts = [json.dumps(value) for value in [*VALUES, {"c": 1}]]
    assert tiny.offered(texts, schema) == [t for t in texts if is_valid(schema, t, Draft7Validator)]


def test_what_an_older_draft_skips_tells_no_branches_apart(tiny):
    branches = [{"$ref": "#/definitions/whole", "minimum": 5}, {"maximum": 2}]
    schema = {"definitions": {"whole": INTEGER}, "type": "number", "oneOf": branches}
    assert tiny.offered(["1", "1.5"], schema) == ["1", "1.5"]
    schema["$schema"] = "http://json-schema.org/draft-07/schema#"
    assert not is_valid(schema, "1", Draft7Validator)
    assert tiny.offered(["1", "1.5"], schema) == ["1.5"]


def test_many_conditions_on_one_tag_stay_few_cases(tiny):
    def case(n):
        return {"if": {"properties": {"tag": {"const": n}}}, "then": {"required": [f"key{n}"]}}

    schema = {"type": "object", "properties": {"tag": INTEGER}, "required": ["tag"]}
    schema["allOf"] = [case(n) for n in range(30)]
    texts = ['{"tag": 17, "key17": 1}', '{"tag": 99}', '{"tag": 17}', '{"tag": 1, "key17": 1}']
    assert tiny.offered(texts, schema) == [text for text in texts if is_valid(schema, text)]


def test_a_declared_key_cannot_come_again(tiny):
    schema = OPEN | {"properties": {"a": INTEGER}, "required": ["a"]}
    texts = ['{"a": 1, "b": "x"}', '{"a": 1, "a": "x"}', '{"a": 1, "\\u0061": "x"}']
    assert tiny.offered(texts, schema) == texts[:1]


@pytest.mark.parametrize(("low", "high"), [(0, 1), (2, 2), (3, 40), (20, 100_000)])
def test_lengths_count_characters(real, low, high):
    schema = {"type": "string", "minLength": low, "maxLength": high}
    sizes = {max(size, 0) for size in (low - 1, low, low + 1, min(high, 90), min(high, 90) + 1)}
    values = [(text * 91)[:size] for text in ("the cat ", 'é\n😀"') for size in sizes]
    texts = [json.dumps(value, ensure_ascii=escape) for value in values for escape in (True, False)]
    assert real.offered(texts, schema) == [text for text in texts if is_valid(schema, text)]


def test_bounds_on_numbers(tiny):
    rng = random.Random(0)
    edges = [0, 1, -1, 0.1, -0.25, 7, 99.5, 100, -1000, 12345.678, 1e-7, 2**53 + 1, -(2**63) + 1]
    for _ in range(60):
        low, high = sorted(rng.sample(edges, 2))
        schema = {
            "type": rng.choice(["integer", "number"]),
            rng.choice(["minimum", "exclusiveMinimum", "x-none"]): low,
            rng.choice(["maximum", "exclusiveMaximum", "x-none"]): high,
        }
        near = [edge + step for edge in (low, high) for step in (-1, 0, 1)] + [(low + high) / 2]
        texts = [str(n) for n in near if "e" not in str(n) and not str(n).endswith(".0")]
        valid = [text for text in texts if is_valid(schema, text)]
        try:
            assert tiny.offered(texts, schema) == valid, schema
        except Refused:
            assert not valid, schema
            continue
        assert all(is_valid(schema, text) for text in tiny.answers(schema)), schema


@pytest.mark.parametrize("divisor", [0.1, 0.01, 0.3, 0.125, 2.5, 7, 1000])
def test_multiples(tiny, divisor):
    schema = {"type": "number", "multipleOf": divisor, "minimum": -20, "maximum": 300 * divisor}
    answers = tiny.answers(schema, walks=200)
    assert len(set(answers)) > 20
    assert all(is_valid(schema, text) for text in answers)


@pytest.mark.parametrize("divisor", [0.1, 0.01, 0.05, 0.001, 0.3, 1.1, 0.0001])
def test_multiples_with_no_bounds(tiny, divisor):
    schema = {"type": "number", "multipleOf": divisor}
    rng = random.Random(0)
    counts = [rng.randrange(-(10**size), 10**size) for size in range(1, 8) for _ in range(200)]
    texts = [f"{count * divisor:.4f}".rstrip("0").rstrip(".") for count in counts]
    valid = {text for text in texts if is_valid(schema, text)}
    offered = set(tiny.offered(texts, schema))
    assert offered <= valid
    assert len(offered) > 0.85 * len(valid)
    assert all(is_valid(schema, text) for text in tiny.answers(schema, walks=300))


class Rule(BaseModel):
    pattern: re.Pattern
    price: float = Field(multiple_of=0.01)


@pytest.mark.filterwarnings("error")
def test_pydantics_patterns_and_prices(tiny):
    schema = Rule.model_json_schema()
    answers = tiny.answers(schema, walks=300)
    assert len(set(answers)) > 200
    for text in answers:
        assert is_valid(schema, text), text
        Rule.model_validate_json(text)
    good = [r"^[A-Z]{2}-\d{3,5}$", r"\b(?:ab|(c+?))*\.[^\s@a-f-]", "", "é+"]
    bad = ["(a", "a**", "[z-a]", "a{5,3}", "\\", "^*"]
    texts = [json.dumps({"pattern": p, "price": 1234.5}, ensure_ascii=False) for p in good + bad]
    assert tiny.offered(texts, schema) == texts[: len(good)]


@pytest.mark.parametrize("name", ["date", "time", "date-time", "email", "ipv4", "ipv6", "uuid"])
def test_formats(tiny, name):
    assert name in Draft202012Validator.FORMAT_CHECKER.checkers
    schema = {"type": "string", "format": name}
    answers = tiny.answers(schema, walks=100)
    assert len(set(answers)) > 50
    assert all(is_valid(schema, text) for text in answers)


def random_schema(rng, depth):
    def sub():
        return random_schema(rng, depth - 1)

    def some(items):
        return rng.sample(items, rng.randint(1, 2))

    def small():
        return rng.randint(0, 3)

    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    keywords = {
        "type": lambda: some(types),
        "enum": lambda: rng.sample(VALUES, 6),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "pattern": lambda: rng.choice(["^a", "b$", r"\d", r"^\w*$", "^[^a]{2}"]),
        "required": lambda: some(["a", "b", "c"]),
        "uniqueItems": lambda: rng.random() < 0.3,
    }
    for kind in ("imum", "Length", "Items", "Properties"):
        keywords |= {"min" + kind: small, "max" + kind: small}
    if depth > 0:
        keywords |= dict.fromkeys(["items", "additionalProperties", "propertyNames", "not"], sub)
        for keyword in ("anyOf", "allOf", "oneOf", "prefixItems"):
            keywords[keyword] = lambda: [sub(), sub()]
        keywords |= dict.fromkeys(["if", "then", "else"], sub)
        keywords["dependentRequired"] = lambda: {key: some(["b", "c"]) for key in some(["a", "b"])}
        keywords["dependentSchemas"] = lambda: {key: sub() for key in some(["a", "b"])}
        keywords["properties"] = lambda: {key: sub() for key in some(["a", "b", "ab"])}
        keywords["patternProperties"] = lambda: {key: sub() for key in some(["^a", "b$"])}
    chosen = rng.sample(sorted(keywords), rng.randint(0, 2 + 2 * depth))
    chosen += ["if"] * ("then" in chosen or "else" in chosen)
    return {key: keywords[key]() for key in chosen + ["type"] * (rng.random() < 0.5)}


def test_random_schemas_let_nothing_invalid_through(tiny):
    rng = random.Random(0)
    texts = [json.dumps(value, ensure_ascii=False) for value in VALUES]
    checked = 0
    for _ in range(300):
        schema = random_schema(rng, 2)
        try:
            answers = tiny.answers(schema, walks=10, steps=60) + tiny.offered(texts, schema)
        except Refused as error:
            if re.search('cannot enforce "|no answer can be found', str(error)):
                continue
            raise
        validator = Draft202012Validator(schema)
        for text in answers:
            assert validator.is_valid(json.loads(text)), (schema, text)
        checked += bool(answers)
    assert checked > 150
