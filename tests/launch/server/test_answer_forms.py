"""`response_format` and `structured_outputs`, from each way in."""

import json
import re

import jsonschema
import pytest

from tests.launch.server.bodies import CHAT, HELLO, named, tool
from tests.support.program import batch, lockstep

SCHEMA = {
    "type": "object",
    "properties": {"zebra": {"type": "boolean"}, "apple": {"enum": [1, 2]}},
    "required": ["apple", "zebra"],
    "additionalProperties": False,
}


def in_format(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    }


def check_schema(text):
    jsonschema.validate(json.loads(text), SCHEMA)
    return list(json.loads(text)) == ["zebra", "apple"]


def is_object(text):
    return isinstance(json.loads(text), dict)


NESTED = 'root ::= "[" root ("," root)? "]" | [1-9] | "{}" | "[]"'


def is_nested(text):
    return re.fullmatch(r"[][{},1-9]+", text) and json.loads(text) is not None


FORMS = [
    ({"structured_outputs": {"grammar": NESTED}}, is_nested),
    ({"guided_grammar": NESTED}, is_nested),
    (in_format(SCHEMA), check_schema),
    ({"structured_outputs": {"json": SCHEMA}}, check_schema),
    ({"structured_outputs": {"json": json.dumps(SCHEMA), "regex": None}}, check_schema),
    ({"structured_outputs": {"regex": "[a-c]{3}-[0-9]"}}, re.compile("[a-c]{3}-[0-9]").fullmatch),
    ({"structured_outputs": {"choice": ["ja", "né"]}}, {"ja", "né"}.__contains__),
    ({"response_format": {"type": "json_object"}}, is_object),
    ({"structured_outputs": {"json_object": True}}, is_object),
]


def test_each_form_holds_on_both_routes_and_in_a_batch(server, tiny_model, tokenizer):
    soon = {"logit_bias": dict.fromkeys(tokenizer.convert_tokens_to_ids(['"', "}"]), 5)}
    soon |= {"max_tokens": 300, "seed": 3}
    routes = [{"prompt": "Hello"}, {"messages": HELLO}]
    cases = [(route | form | soon, check) for form, check in FORMS for route in routes]
    replies = batch(tiny_model, [body for body, _ in cases], "--dtype", "float32")
    for (body, check), reply in zip(cases, replies, strict=True):
        [choice] = reply["choices"]
        assert choice["finish_reason"] == "stop", body
        assert check(choice["text"] if "prompt" in body else choice["message"]["content"]), body
        assert server.complete(**body)["choices"] == [choice]


def test_generate_takes_each_form(tiny_model, tmp_path):
    def generate(*flags, **options):
        return lockstep("generate", tiny_model, "-p", "Hello", "--seed", 1, *flags, **options)

    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    assert check_schema(generate("--json-schema", tmp_path / "schema.json").stdout)
    assert check_schema(generate("--json-schema", json.dumps(SCHEMA)).stdout)
    assert generate("--json-object", "--max-tokens", 9).stdout.lstrip().startswith("{")
    assert re.fullmatch("[0-9]{4}\n", generate("--regex", "[0-9]{4}").stdout)
    (tmp_path / "nested.ebnf").write_text(NESTED + "\r\n", encoding="utf-16")
    for given in (NESTED, tmp_path / "nested.ebnf"):
        assert is_nested(generate("--grammar", given).stdout.strip())
    assert generate("--choice", "a, b", "--choice", "c d").stdout in ("a, b\n", "c d\n")
    assert "--regex" in generate("--regex", "a", "--json-object", status=2).stderr
    assert "--json-schema is not valid" in generate("--json-schema", "{", status=2).stderr


HARD = {"type": "object", "properties": {"x": {"type": "array", "contains": {"const": 1}}}}


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("response_format", in_format(HARD)),
        ("structured_outputs", {"structured_outputs": {"json": HARD}}),
        ("tools", {"tools": [tool("f", HARD, strict=True)], "tool_choice": "required"}),
        (
            "tools",
            {"tools": [tool("f", HARD, strict=True)], "tool_choice": named("f"), "stream": True},
        ),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named_with_its_field(server, field, body):
    error = server.json(CHAT, {"messages": HELLO, **body}, status=400)["error"]
    assert error["param"] == field
    assert "contains" in error["message"]
    assert field == "structured_outputs" or "structured_outputs" not in error["message"]
