"""In each format, a model that writes at random is held to valid calls and answers."""

import json
import re

import jsonschema
import pytest

from tests.launch.server.bodies import CHAT, HELLO, gist, named, tool
from tests.launch.server.scripted import END, TAGS, Scripted
from tests.launch.server.test_messages import client_of
from tests.launch.server.test_responses import RESPONSES, respond
from tests.launch.server.test_tools import ask, said
from tests.support.call_templates import FORMATS, SPECIAL
from tests.support.server import Server

# The other templates differ from these only in white space, ids or the names of tags.
NAMES = ["hermes", "llama3", "qwen3_coder", "glm45", "gemma4", "harmony", "minimax_m2"]
NAMES += ["deepseek_v3", "deepseek_v31", "deepseek_v32", "kimi_k2", "ministral", "granite"]


def exactly(optional=(), **properties):
    required = [key for key in properties if key not in optional]
    closed = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


TEXT = {"type": "string"}
SCHEMAS = {
    "f": exactly(s=TEXT, n={"type": "integer", "minimum": 1, "maximum": 9}, optional=["n"]),
    "f2": exactly(
        u={"anyOf": [{"enum": ["1", "true", "x"]}, {"const": 5}, {"type": "null"}]},
        o=exactly(t={"type": "array", "items": TEXT, "maxItems": 1}),
    ),
    "g": exactly(a=TEXT | {"minLength": 2, "maxLength": 70}, b=TEXT | {"maxLength": 2}),
}
TOOLS = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
ANSWER = exactly(yes={"type": "boolean"})
IN_JSON = {"response_format": {"type": "json_schema", "json_schema": {"schema": ANSWER}}}
HEADER = "commentary to=functions.f "


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    pieces = {HEADER, "json", '{"s": "hi"}', "Well.", "call:f{s:", "}"}
    for form in FORMATS.values():
        pieces |= {form.opener, form.closer, *form.thought}
    tags = sorted({*SPECIAL, *TAGS})
    return Scripted(tmp_path_factory.mktemp("scripted"), sorted(pieces - set(tags)), tags)


@pytest.fixture(scope="module", params=NAMES)
def served(request, model, tmp_path_factory):
    form = FORMATS[request.param]
    template = tmp_path_factory.mktemp("template") / "template.jinja"
    template.write_text(form.template)
    with Server(model.folder, "--chat-template", template, processes=0) as server:
        yield server, form


def answers(served, model, favoured=(), n=8, **body):
    """Those that were finished, in each of which every call is valid."""
    server, form = served
    pieces = [form.closer, *form.thought, *favoured]
    biases = {model.ids.get(piece, piece): 5 for piece in pieces} | {model.ids[form.thought[0]]: 1}
    reply = server.complete(messages=HELLO, logit_bias=biases, n=n, seed=1, max_tokens=800, **body)
    found = [gist([choice]) for choice in reply["choices"] if choice["finish_reason"] != "length"]
    assert found
    for answer in found:
        for name, arguments in answer["calls"]:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
        assert answer["finish"] == ("tool_calls" if answer["calls"] else "stop")
    return found


def test_required_gives_calls_and_nothing_else(served, model):
    found = answers(served, model, tools=TOOLS, tool_choice="required", n=16)
    assert {answer["content"] for answer in found} == {""}
    counts = {len(answer["calls"]) for answer in found}
    assert (min(counts), max(counts) > 1) == (1, served[1].parallel)


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_named_tool_is_called_once(served, model, name):
    found = answers(served, model, tools=TOOLS, tool_choice=named(name), n=4)
    assert {
        (answer["content"], *(called for called, _ in answer["calls"])) for answer in found
    } == {("", name)}


def test_a_call_that_the_model_opens_fits_a_strict_tool(served, model):
    found = answers(served, model, [served[1].opener, END], tools=TOOLS, n=12)
    assert any(answer["calls"] for answer in found)
    assert any(answer["content"] for answer in found)


def test_an_answer_in_json_follows_the_reasoning(served, model):
    found = answers(served, model, **IN_JSON)
    assert any(answer["reasoning"] for answer in found)
    for answer in found:
        jsonschema.validate(json.loads(answer["content"]), ANSWER)


def test_with_a_response_format_the_model_calls_or_answers(served, model):
    found = answers(served, model, tools=TOOLS[:1], **IN_JSON, n=16)
    assert {len(answer["calls"]) for answer in found} == {0, 1}
    for answer in found:
        if not answer["calls"]:
            jsonschema.validate(json.loads(answer["content"]), ANSWER)


def encode(server, text):
    return server.json("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]


def opening_of(form):
    """What a model writes to start reasoning."""
    if form.parser == "openai":
        return "<|channel|>analysis<|message|>"
    return "" if form.prompt_opens else form.thought[0]


def test_two_empty_lines_may_part_reasoning_from_a_call(served):
    server, form = served

    def is_allowed(gap):
        tokens = encode(server, f"{opening_of(form)}Hmm.{form.thought[1]}{gap}{form.opener}")
        body = {"messages": HELLO, "tools": TOOLS, "tool_choice": "required"}
        body |= {"resume_token_ids": tokens, "max_tokens": len(tokens) + 1}
        return "choices" in server.request(CHAT, body).json()

    assert (is_allowed("\n" * 3), is_allowed("\n" * 4)) == (form.parser != "openai", False)


def test_a_thinking_budget_writes_the_formats_own_marker(served, model):
    server, form = served
    opened, closing = encode(server, opening_of(form)), encode(server, form.thought[1])
    word = model.ids["Well."]
    expected = [word] * 3 + closing + [word] * 2
    body = {"messages": HELLO, "resume_token_ids": opened, "max_tokens": len(opened + expected)}
    [choice] = server.complete(
        **body, logit_bias={word: 100}, thinking_token_budget=3, return_token_ids=True
    )["choices"]
    assert choice["token_ids"] == expected
    assert gist([choice]) == said("Well." * 2, reasoning="Well." * 3, finish="length")


def test_a_thinking_budget_holds_under_a_constraint(served, model):
    server, form = served
    biases = {model.ids[form.thought[0]]: 3}
    body = {"messages": HELLO, "logit_bias": biases, "n": 4, "seed": 1, "max_tokens": 300}
    choices = server.complete(**body, **IN_JSON, thinking_token_budget=2)["choices"]
    assert all(choice["finish_reason"] == "stop" for choice in choices)
    assert any(choice["message"].get("reasoning") for choice in choices)


def test_responses_and_messages_stream_the_calls_of_a_chat(served, model):
    server, form = served
    biases = {model.ids.get(piece, piece): 5 for piece in [form.closer, *form.thought]}
    biases[model.ids['{"s": "hi"}']] = -100  # One token would be one piece.
    settings = {"logit_bias": biases, "thinking_token_budget": 4}
    forced = {"tool_choice": "required", "max_tokens": 300}
    for settings["seed"] in range(50):
        chat = gist(server.complete(messages=HELLO, tools=TOOLS, **forced, **settings)["choices"])
        if chat["finish"] == "tool_calls" and chat["reasoning"]:
            break
    assert (chat["finish"], bool(chat["reasoning"])) == ("tool_calls", True)

    tools = [{"type": "function", **each["function"]} for each in TOOLS]
    response = respond(server, input=HELLO, tools=tools, **forced, **settings)
    thoughts = [item["content"][0]["text"] for item in response["output"] if "content" in item]
    calls = [item for item in response["output"] if "call_id" in item]
    assert "".join(thoughts) == chat["reasoning"]
    assert [[call["name"], call["arguments"]] for call in calls] == chat["calls"]
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": "."}
        for call in calls
    ]
    going_on = {"input": results, "previous_response_id": response["id"], "max_output_tokens": 1}
    server.json(RESPONSES, going_on | {"tools": tools})

    tools = [{"name": name, "input_schema": each, "strict": True} for name, each in SCHEMAS.items()]
    body = {"model": "", "messages": HELLO, "tools": tools, "tool_choice": {"type": "any"}}
    with (
        client_of(server) as client,
        client.messages.stream(**body, max_tokens=300, extra_body=settings) as stream,
    ):
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        message = stream.get_final_message()
    assert "".join(pieces) == "".join(arguments for _, arguments in chat["calls"])
    assert len(pieces) > len(calls)
    uses = [block for block in message.content if block.type == "tool_use"]
    assert [[use.name, use.input] for use in uses] == [[n, json.loads(a)] for n, a in chat["calls"]]
    assert (message.content[0].thinking, message.stop_reason) == (thoughts[0], "tool_use")

    ids = {call["call_id"] for call in calls} | {use.id for use in uses}
    assert len(ids) == 2 * len(calls)
    assert all(re.fullmatch(r"[\w-]+", each) for each in ids)  # As Anthropic's must.


def test_special_tokens_spell_a_call_and_end_it(model, tmp_path):
    (tmp_path / "template.jinja").write_text(FORMATS["harmony"].template)
    header = ["<|channel|>", HEADER, "<|constrain|>", "json", "<|message|>"]
    script = model.say(*header, "<|turn|>", '{"s": "hi"}', "<|call|>", "Well.")
    with Server(
        model.folder, "--chat-template", tmp_path / "template.jinja", processes=0
    ) as server:
        assert ask(server, tools=[tool("f")], **script) == said(calls=[["f", '{"s": "hi"}']])
