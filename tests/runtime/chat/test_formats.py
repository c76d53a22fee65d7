"""Each format of calls and reasoning, from templates that Jinja itself renders."""

import contextlib
import functools
import json
import random
import re

import pytest

from tests.launch.server.bodies import tool
from tests.support.c_api import array, lib, new
from tests.support.call_templates import FORMATS, turns
from tests.support.round_trip import (
    FRAGMENTS,
    QUESTION,
    Reader,
    calls_in,
    canonical,
    compile_template,
    having_called,
    random_calls,
    random_cuts,
)

TYPES = {"s": {"type": "string"}, "n": {"type": "integer"}}
F = [tool("f", {"type": "object", "properties": TYPES})]


@pytest.fixture(scope="module")
def reader(tiny_model, tmp_path_factory):
    """Gives the parser of a named format, or of a template."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(name, **parsers):
            path = tmp_path_factory.mktemp("template") / "template.jinja"
            path.write_text(FORMATS[name].template if name in FORMATS else name)
            return stack.enter_context(Reader(tiny_model, path, **parsers))

        yield start


@functools.cache
def compiled(name):
    return compile_template(FORMATS[name].template)


def answer_of(name, message):
    """What a model would write for that message."""
    if thought := message.get("reasoning_content"):
        message = message | {"thinking": thought}
        if name == "ministral":
            parts = [{"type": "thinking", "thinking": thought}]
            message["content"] = [*parts, {"type": "text", "text": message["content"]}]
    prompt = compiled(name).render(messages=QUESTION, add_generation_prompt=True)
    whole = compiled(name).render(messages=[*QUESTION, message])
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).removesuffix("</s>")


def spells(value, closer):
    """Whether no string in it holds its own end."""
    return closer == '"' or closer not in json.dumps(value, ensure_ascii=False).replace('\\"', '"')


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_template_renders_is_read_back_however_it_is_cut(reader, name):
    form, rng = FORMATS[name], random.Random(name)
    for _ in range(40):
        tools, calls = random_calls(rng, 3 if form.parallel else 1)
        if not spells(calls, form.closer):
            continue
        calls = calls[: rng.choice([0, 3, 3, 3])]
        content = rng.choice(["", "Well.", "a < b, <tool or [TOOL\n"])
        thought = rng.choice(["", "Hmm.", "\nIs 1 <2? </thin <|en Here is [/TH\n"])
        answer = answer_of(name, having_called(calls, content, reasoning_content=thought))
        said = reader(name).read(random_cuts(rng, answer), tools)
        found = (said["content"], said["reasoning"], calls_in(said), said["called"])
        assert found == (content, thought, canonical(calls), bool(calls)), answer


@pytest.mark.parametrize("name", FORMATS)
def test_any_text_gives_the_same_however_it_is_cut(reader, name):
    rng = random.Random(name)
    calls = [("f", {"s": "hi", "n": 2})] * 2
    whole = answer_of(name, having_called(calls, "Well.", reasoning_content="Hmm."))
    for _ in range(25):
        places = sorted(rng.choices(range(len(whole) + 1), k=2), reverse=rng.randrange(4) == 0)
        answer = whole[: places[0]] + rng.choice(FRAGMENTS) + whole[places[1] :]
        finish = rng.choice([lib.LOCKSTEP_FINISH_STOP, lib.LOCKSTEP_FINISH_LENGTH])
        once, cut = (
            reader(name).read(pieces, F, finish) | {"ids": None}
            for pieces in ([answer], random_cuts(rng, answer))
        )
        assert once == cut, answer
        assert not once["called"] or calls_in(once)


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_go_out_as_they_are_written(reader, name):
    schema = {"properties": {"s": {"type": ["string", "null"]}, "t": {"type": "array"}}}
    answer = answer_of(name, having_called([("f", {"s": "no more", "t": ["one two"]})]))
    for word, sent in [("no mo", '{"s":"nomo'), ("one t", '{"s":"nomore","t":["onet')]:
        part = answer[: answer.index(word) + len(word)]
        said = reader(name).read([part], [tool("f", schema)], lib.LOCKSTEP_FINISH_NONE)
        assert [[name, text.replace(" ", "")] for name, text in said["calls"]] == [["f", sent]]


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_of_an_unknown_tool_is_text(reader, name):
    answer = answer_of(name, having_called([("g", {"s": "hi"})])).split("</think>")
    said = reader(name).read(["</think>".join(answer)], F)
    assert (said["content"], said["calls"]) == (answer[-1], [])


@pytest.mark.parametrize("name", FORMATS)
def test_a_named_parser_writes_calls_for_a_template_that_drops_them(reader, name):
    plain = reader(turns("{{ m.content }}"), tool_call_parser=FORMATS[name].parser)
    calls = [("f", {"s": "hi", "n": 2}), ("f", {"o": {"a": ["b", None]}})]
    prompt = prompt_of(plain, [*QUESTION, having_called(calls)])
    written = prompt.split("<|turn|>assistant:")[1].removesuffix("</s>")
    said = plain.read([written], F)
    assert (said["content"], calls_in(said)) == ("", canonical(calls))


def prompt_of(reader, messages):
    chat = new("chat", messages_json=json.dumps(messages), tools_json=json.dumps(F))
    ids = array("tokenizer_encode_chat", reader.tokenizer, chat)
    return array("tokenizer_decode", reader.tokenizer, ids, len(ids), True).decode()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_the_reasoning_before_a_call_is_replayed(reader, name, key):
    calls = [("f", {"s": "hi"})]
    prompt = prompt_of(reader(name), [*QUESTION, having_called(calls, **{key: "Hmm."})])
    assert answer_of(name, having_called(calls, reasoning_content="Hmm.")) in prompt


def test_ids_are_those_that_the_model_knows(reader):
    chat = list(QUESTION)
    for name, id in [("f", "call_a-1"), ("g", "toolu_b")]:
        made = [{"id": id, **tool(name, arguments="{}")}]
        chat += [{"role": "assistant", "tool_calls": made}]
        chat += [{"role": "tool", "tool_call_id": id, "content": "."}]
    kimi = re.findall(r"functions\.\w:\d", prompt_of(reader("kimi_k2"), chat))
    assert kimi == ["functions.f:0"] * 2 + ["functions.g:1"] * 2
    assert re.findall(r"0\w{8}", prompt_of(reader("mistral_small"), chat)) == (
        ["000calla1"] * 2 + ["000toolub"] * 2
    )
    for name, form in [("kimi_k2", r"functions\.f:2"), ("ministral", "[0-9A-Za-z]{9}")]:
        said = reader(name).read([answer_of(name, having_called([("f", {})]))], F, messages=chat)
        assert re.fullmatch(form, said["ids"][0])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "2", "2"),
        ({"type": "string"}, "\n None \n", "\n None \n"),
        ({"type": "integer"}, " 2 ", 2),
        ({"type": "integer"}, "two", "two"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "integer"]}, "2", 2),
        ({"type": ["string", "integer"]}, "2.5", "2.5"),
        ({"type": ["string", "object"]}, "{a}", "{a}"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/text"}, "[1]", "[1]"),
        ({"type": "array"}, "['it\\'s \"so\"', None]", ['it\'s "so"', None]),
        ({}, "[1]", [1]),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_the_schema_says_what_a_raw_value_is(reader, schema, written, value):
    tools = [tool("f", {"properties": {"x": schema}, "$defs": {"text": {"type": "string"}}})]
    answer = (
        f"</think><tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>"
    )
    assert calls_in(reader("qwen3_coder").read([answer], tools)) == canonical([("f", {"x": value})])


ANALYSIS = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
RECIPIENT_FIRST = " to=functions.f<|channel|>commentary<|message|>{}"


@pytest.mark.parametrize(
    ("name", "answer", "reasoning", "content", "count"),
    [
        (
            "harmony",
            ANALYSIS * 2 + "<|channel|>final<|message|>So.<|return|>",
            "Hmm.Hmm.",
            "So.",
            0,
        ),
        ("harmony", "<|channel|>analysis to=functions.f<|message|>{}", "", "", 1),
        ("harmony", ANALYSIS + " to=functions.f<|channel|>analysis<|message|>{}", "Hmm.", "", 1),
        ("harmony", "<|end|><|start|>assistant".join([RECIPIENT_FIRST] * 3), "", "", 3),
        ("harmony", ANALYSIS + "<|channel|>fin", "Hmm.", "", 0),
        ("granite", "Here's my thought process:Hmm.Here's my response:So.", "Hmm.", "So.", 0),
        ("granite", "<think>Hmm.</think>\n<response>So.</response>", "Hmm.", "So.", 0),
        ("granite", 'Here is one.<tool_call>[{"name": "f"}]', "", "Here is one.", 1),
        ("gemma4", '<|tool_call>call:f{<|"|>n<|"|>: 2}<tool_call|><|tool_response>', "", "", 1),
        ("glm47", "Say <tool_call>.<tool_call>f</tool_call>So.", "Say <tool_call>.", "So.", 1),
        ("glm47", "Hmm.</think><tool_call>f", "Hmm.", "", 1),
        ("ministral", "[THINK]Hmm.[TOOL_CALLS]f[ARGS]{}So.", "Hmm.", "So.", 1),
    ],
)
def test_what_models_write_and_templates_do_not(reader, name, answer, reasoning, content, count):
    said = reader(name).read(answer, F)
    assert (said["reasoning"], said["content"], len(said["calls"])) == (reasoning, content, count)
    assert said["called"] == (count > 0)


def test_reasoning_can_be_left_in_the_text(reader):
    answer = "<think>Hmm.</think>So."
    assert reader("hermes", reasoning_parser="none").read([answer], F)["content"] == answer


def test_a_template_that_renders_no_calls_may_describe_them(reader):
    granite = reader("Answer with <|tool_call|> and a list. " + turns("{{ m.content }}"))
    assert granite.read(['<|tool_call|>[{"name": "f", "arguments": {}}]'], F)["called"]
