"""Tools and reasoning, on tiny models."""

import contextlib
import functools
import json
import re
import typing

import jsonschema
import pydantic
import pytest

from tests.launch.server.bodies import CHAT, HELLO, gist, named, tool
from tests.launch.server.scripted import END, Scripted
from tests.support.program import ROOT, batch, lockstep
from tests.support.server import Server

TEMPLATES = ROOT / "tests/core/text/templates"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [tool("weather", CITY, description="The <weather>, café"), tool("now")]

WEATHER = ['\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Zürich"}}\n']
NOW = ["\n<tool_", 'call>{"name": "now", "arguments": {}}</tool', "_call>"]
LLAMA = ['{"name": "weather", "param', 'eters": {"city": "Zürich"}}']
CALLED = ["weather", '{"city": "Zürich"}']


def history(arguments, call_id="call_0123456789"):
    call = {"id": call_id, "type": "function", "function": {"name": "weather"}}
    call["function"]["arguments"] = arguments
    return [
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "Sunny"},
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    pieces = [*WEATHER, *NOW, *LLAMA, "Hmm.", "Well.", "Observation:", "\n\n", "Obser", "vation:"]
    return Scripted(tmp_path_factory.mktemp("scripted"), pieces)


@pytest.fixture(scope="module")
def serve(model):
    """Gives a server of the scripted model with the named template."""
    with contextlib.ExitStack() as servers:

        @functools.cache
        def start(template, *flags):
            flags = ["--chat-template", TEMPLATES / f"{template}.jinja", *flags]
            return servers.enter_context(Server(model.folder, *flags, processes=0))

        yield start


@pytest.fixture(scope="module")
def qwen(serve):
    return serve("qwen2", "--reasoning-parser", "qwen3", "--enable-auto-tool-choice")


def ask(server, **body):
    """The gist of the answer, which must be the same streamed and not."""
    body = {"messages": HELLO, **body}
    whole = gist(server.complete(**body)["choices"])
    chunks = server.request(CHAT, body | {"stream": True}).events()
    assert gist([chunk["choices"][0] for chunk in chunks]) == whole
    return whole


def said(content="", calls=(), reasoning="", finish=None):
    finish = finish or ("tool_calls" if calls else "stop")
    return {"content": content, "reasoning": reasoning, "calls": list(calls), "finish": finish}


def prompt_of(server, **body):
    tokens = server.complete(**body, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert server.json("/tokenize", body)["tokens"] == tokens
    return server.json("/detokenize", {"tokens": tokens})["prompt"]


@pytest.mark.parametrize("template", ["qwen2", "llama3", "mistral"])
def test_the_prompt_is_that_of_transformers(serve, model, template):
    from transformers import AutoTokenizer

    # Mistral's template insists on ids of nine characters.
    messages = history({"city": "Zürich"}, "123456789")
    expected = AutoTokenizer.from_pretrained(model.folder).apply_chat_template(
        messages,
        tools=TOOLS,
        chat_template=(TEMPLATES / f"{template}.jinja").read_text(),
        add_generation_prompt=True,
        tokenize=False,
    )
    for choice in ["none", "required"] if template == "mistral" else ["auto", named("now")]:
        body = {"messages": history(CALLED[1]), "tools": TOOLS, "tool_choice": choice}
        assert prompt_of(serve(template), **body) == expected


def test_a_template_that_takes_one_call_a_message_gets_each_with_its_result(serve):
    first, second = history('{"city": "Bern"}', "a"), history('{"city": "Oslo"}', "b")
    second[2]["content"] = "Snow"
    both = first[1] | {"tool_calls": first[1]["tool_calls"] + second[1]["tool_calls"]}
    together = prompt_of(serve("llama3"), messages=[*HELLO, both, second[2], first[2]], tools=TOOLS)
    assert together == prompt_of(serve("llama3"), messages=first + second[1:], tools=TOOLS)
    assert re.search("Bern.*Sunny.*Oslo.*Snow", together, re.DOTALL)


def test_a_template_that_ignores_tools_does_not_hide_them(server):
    prompt = prompt_of(server, messages=history(CALLED[1]), tools=TOOLS)
    system, _, assistant, result, _ = prompt.split("<|turn|>")[1:]
    assert json.dumps(TOOLS[0]["function"], separators=",:", ensure_ascii=False) in system
    assert '<tool_call>\n{"name": "weather", "arguments": {"city":"Zürich"}}\n' in assistant
    assert result.startswith("user\n<tool_response>\nSunny\n</tool_response>")
    unused = prompt_of(server, messages=HELLO, tools=TOOLS, tool_choice="none")
    assert unused == prompt_of(server, messages=HELLO)


def test_arguments_in_a_string_count_towards_the_limit_on_values(qwen):
    body = {"messages": history(json.dumps({"x": [0] * 500_000}))}
    assert "500000 JSON values" in qwen.json(CHAT, body, status=400)["error"]["message"]


def test_calls_in_a_form_that_cannot_be_parsed_are_refused(serve):
    error = serve("mistral").json(CHAT, {"messages": HELLO, "tools": TOOLS}, status=400)["error"]
    assert error["param"] == "tool_choice"


def test_hermes_calls_with_special_tokens_for_tags(qwen, model):
    script = model.say("Well.", "<|turn|>", "<tool_call>", *WEATHER, "</tool_call>", *NOW)
    assert ask(qwen, tools=TOOLS, **script) == said("Well.", [CALLED, ["now", "{}"]])
    one = ask(qwen, tools=TOOLS, parallel_tool_calls=False, **script)
    assert one == said("Well." + "".join(NOW), [CALLED])
    cut = ask(qwen, tools=TOOLS, **script | {"max_tokens": 5})
    assert cut == said("Well.", [["weather", '{"ci']], finish="length")
    assert ask(qwen, tools=TOOLS, tool_choice="none", **model.say(*NOW)) == said("".join(NOW))
    assert ask(qwen, tools=TOOLS[:1], **model.say(*NOW)) == said("".join(NOW))


def test_the_format_comes_from_the_template_or_the_flag(serve, model):
    for script in [model.say(*LLAMA), model.say("<|python_tag|>", *LLAMA)]:
        assert ask(serve("llama3"), tools=TOOLS, **script) == said(calls=[CALLED])
    body = {"messages": HELLO, "tools": TOOLS, **model.say(*LLAMA)}
    assert ask(serve("qwen2"), **body) == said("".join(LLAMA))
    [reply] = batch(model.folder, [body], "--tool-call-parser", "llama3_json")
    assert gist(reply["choices"]) == said(calls=[CALLED])
    assert reply["choices"][0]["message"]["content"] is None


def test_the_official_client_joins_the_calls_of_each_choice(qwen, model):
    script = model.say("<tool_call>", *WEATHER, "</tool_call>", *NOW)
    create = qwen.client().chat.completions.stream
    with create(model="", messages=HELLO, tools=TOOLS, n=2, **script) as stream:
        choices = stream.get_final_completion().choices
    calls = [call for choice in choices for call in choice.message.tool_calls]
    assert [[c.function.name, c.function.arguments] for c in calls] == [CALLED, ["now", "{}"]] * 2
    assert len({call.id for call in calls}) == 4


def test_reasoning_comes_apart(qwen, model):
    thought = ["<think>", "Hmm.", "</think>"]
    assert ask(qwen, **model.say(*thought, "Well.")) == said("Well.", reasoning="Hmm.")
    assert ask(qwen, **model.say(*thought, "Well."), include_reasoning=False) == said("Well.")
    assert ask(qwen, **model.say("Well.")) == said("Well.")
    calls = ask(qwen, tools=TOOLS, **model.say(*thought, *NOW))
    assert calls == said(calls=[["now", "{}"]], reasoning="Hmm.")
    opened = {"messages": [*HELLO, {"role": "assistant", "content": "<think>So"}]}
    went_on = ask(qwen, **opened, continue_final_message=True, **model.say(*thought[1:], "Well."))
    assert went_on == said("Well.", reasoning="Hmm.")


def test_a_constraint_starts_after_the_reasoning(qwen, model):
    script = model.say("<think>", "Hmm.", "</think>", "Well.")
    chosen = ask(qwen, structured_outputs={"choice": ["yes"]}, **script)
    assert chosen == said("yes", reasoning="Hmm.")
    forced = ask(qwen, tools=TOOLS, tool_choice=named("now"), **script)
    assert [(name, json.loads(arguments)) for name, arguments in forced["calls"]] == [("now", {})]
    assert (forced["reasoning"], forced["finish"]) == ("Hmm.", "tool_calls")


def test_stop_strings_apply_to_the_answer(qwen, model):
    thought = ["<think>", "Observation:", "</think>", "\n\n"]
    script = model.say(*thought, "Well.", "Obser", "vation:", "Hmm.")
    answer = said("Well.", reasoning="Observation:")
    assert ask(qwen, stop=["Observation:", "\n"], **script) == answer
    assert ask(qwen, **model.say(*thought, "Well.")) == answer
    assert ask(qwen, stop="Observation:", **model.say("Well.", "Observation:")) == said("Well.")
    assert ask(qwen, stop="</think>", **script) == said(reasoning="Observation:")


def test_a_call_in_reasoning_that_is_never_closed_counts(qwen, model):
    script = model.say("<think>", "Hmm.", "<tool_call>", *WEATHER, "</tool_call>")
    assert ask(qwen, tools=TOOLS, **script) == said(calls=[CALLED], reasoning="Hmm.")


def test_a_stop_string_may_hold_a_special_token(qwen, model):
    script = model.say("Well.", "<|turn|>", "Hmm.", "Obser")
    for stop, content in [
        ("<|turn|>", "Well."),
        (".<|turn|>H", "Well"),
        ("<|turn|>user", "Well.Hmm.Obser"),
        ("turn", "Well.Hmm.Obser"),
    ]:
        assert ask(qwen, stop=stop, **script) == said(content)
        [choice] = (
            qwen.client().completions.create(model="", prompt="a", stop=stop, **script).choices
        )
        assert (choice.text, choice.finish_reason) == (content, "stop")


@pytest.mark.parametrize("flag", ["--tool-call-parser", "--reasoning-parser"])
def test_an_unknown_parser_is_refused_before_the_model_is_read(flag):
    assert f'{flag} is "other"' in lockstep("serve", "./absent", flag, "other", status=2).stderr


def schema_with(kind):
    """Each one's `$defs` has an `Item` of its own."""
    item = pydantic.create_model("Item", value=(kind, ...))
    return pydantic.create_model("Arguments", item=(item, ...)).model_json_schema()


CHAIN = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "const": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        "mark": {"const": {"$ref": "#/kept"}},
    },
    "required": ["const", "mark"],
    "additionalProperties": False,
}
SCHEMAS = {
    "flag": schema_with(bool),
    "colour": schema_with(typing.Literal["red", "blue"]),
    'chain/"~': CHAIN,
    "nothing": None,
}


def checked_calls(choices):
    """The names that each finished choice called. Their arguments must fit their schemas."""
    finished = [gist([choice]) for choice in choices if choice["finish_reason"] != "length"]
    for answer in finished:
        for name, arguments in answer["calls"]:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name] or {"const": {}})
        assert answer["finish"] == ("tool_calls" if answer["calls"] else "stop")
    return finished


def test_a_random_model_must_call_with_valid_arguments(server):
    body = {"tools": [tool(name, schema) for name, schema in SCHEMAS.items()], "max_tokens": 400}
    body |= {"messages": HELLO, "seed": 1, "temperature": 5}

    def names(**more):
        answers = checked_calls(server.complete(**body, **more)["choices"])
        assert {answer["content"] for answer in answers} == {""}
        return [[name for name, _ in answer["calls"]] for answer in answers]

    single = names(tool_choice="required", parallel_tool_calls=False, n=32)
    assert {name for [name] in single} == set(SCHEMAS)
    counts = {len(calls) for calls in names(tool_choice="required", n=32)}
    assert min(counts) == 1 < max(counts)
    for name in SCHEMAS:
        assert {called for [called] in names(tool_choice=named(name), n=4)} == {name}

    forced = body | {"tool_choice": named("colour")}
    whole = ask(server, **forced)["calls"][0][1]
    used = server.complete(**forced)["usage"]["completion_tokens"]
    cut = ask(server, **forced | {"max_tokens": used - 12})
    assert cut["finish"] == "length"
    assert whole.startswith(cut["calls"][0][1])


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [{"type": "integer"}, {"type": "null"}, {"const": {"a": 1}}]},
        {
            "properties": {
                "a": {"$id": "a", "$defs": {"one": {"const": 1}}, "$ref": "#/$defs/one"}
            },
            "required": ["a"],
        },
    ],
    ids=["a union with other types", "a reference under an id"],
)
def test_arguments_are_an_object_of_the_schema(server, schema):
    body = {"tools": [tool("f", schema)], "tool_choice": named("f"), "messages": HELLO}
    for choice in server.complete(**body, n=8, seed=1, max_tokens=400)["choices"]:
        [(_, arguments)] = gist([choice])["calls"]
        assert json.loads(arguments) == {"a": 1}


def test_content_has_no_part_of_a_required_call_wherever_it_is_cut(server):
    body = {"tools": [tool("flag", SCHEMAS["flag"])], "tool_choice": "required", "seed": 1}
    for limit in range(1, 120, 7):
        reply = server.client().chat.completions.create(
            model="", messages=HELLO, max_tokens=limit, n=4, **body
        )
        assert not any(choice.message.content for choice in reply.choices)


def opened_calls(server, model, opener, **body):
    """What a model that writes at random, but soon opens a call and then ends, comes to call."""
    biases = {model.ids[opener]: 12, END: 6}
    reply = server.client().chat.completions.create(
        model="", messages=HELLO, logit_bias=biases, presence_penalty=2, frequency_penalty=2,
        n=12, seed=1, max_tokens=600, **body,
    )  # fmt: skip
    answers = checked_calls(reply.model_dump(exclude_none=True)["choices"])
    assert not any('{"name' in answer["content"] for answer in answers)
    return {name for answer in answers for name, _ in answer["calls"]}


@pytest.mark.parametrize(
    ("template", "opener"), [("qwen2", "<tool_call>"), ("llama3", "<|python_tag|>")]
)
def test_a_call_that_the_model_opens_fits_a_strict_tool(serve, model, template, opener):
    server = serve(template)
    tools = [tool(name, SCHEMAS[name], strict=True) for name in ("flag", "colour")]
    assert opened_calls(server, model, opener, tools=tools) == {"flag", "colour"}
    assert ask(server, tools=tools, **model.say("Hmm.", "Well.")) == said("Hmm.Well.")
    assert ask(server, tools=tools, stop="Well", **model.say("Hmm.", "Well.")) == said("Hmm.")


def test_strict_tools_leave_a_right_answer_as_it_is(qwen, serve, model):
    tools = [tool("weather", CITY, strict=True), tool("now")]
    script = model.say(
        "<think>", "Hmm.", "</think>", "Well.", "<tool_call>", *WEATHER, "</tool_call>", *NOW
    )
    assert ask(qwen, tools=tools, **script) == said("Well.", [CALLED, ["now", "{}"]], "Hmm.")
    assert ask(serve("llama3"), tools=tools, **model.say(*LLAMA)) == said(calls=[CALLED])


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(named, names)]}}


def test_only_allowed_tools_are_called(qwen, serve, model):
    server = serve("qwen2")
    tools = [tool(name, SCHEMAS.get(name), strict=True) for name in ("flag", "colour", "x")]
    for mode in ("auto", "required"):
        choice = allowed(mode, "flag", "colour")
        called = opened_calls(server, model, "<tool_call>", tools=tools, tool_choice=choice)
        assert called == {"flag", "colour"}
    body = {"messages": HELLO, "tools": TOOLS, "tool_choice": allowed("auto", "now")}
    assert ask(qwen, **body, **model.say("Well.", *NOW)) == said("Well.\n", [["now", "{}"]])
    assert prompt_of(qwen, **body) == prompt_of(qwen, messages=HELLO, tools=TOOLS)
    error = qwen.json(CHAT, body | {"tool_choice": allowed("auto", "other")}, status=400)["error"]
    assert error["param"] == "tool_choice"


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(server, choice):
    tags = {"type": "array", "items": {"type": "string", "maxLength": 2}, "maxItems": 3}
    enforced = {"type": "object", "properties": {"tags": tags}, "required": ["tags"]}
    schema = enforced | {"properties": {"tags": tags | {"uniqueItems": True}}}
    body = {"messages": HELLO, "tool_choice": choice, "parallel_tool_calls": False}
    error = server.json(CHAT, body | {"tools": [tool("f", schema, strict=True)]}, status=400)
    assert (error["error"]["param"], "uniqueItems" in error["error"]["message"]) == ("tools", True)
    reply = server.client().chat.completions.create(
        model="", tools=[tool("f", schema)], n=8, seed=1, max_tokens=300, **body
    )
    for answer in reply.choices if choice == "required" else []:
        [call] = answer.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), enforced)


def test_with_a_response_format_the_model_calls_or_answers_in_it(server):
    schema = schema_with(typing.Literal[1, 2])
    body = {"messages": HELLO, "tools": [tool("flag", SCHEMAS["flag"])], "max_tokens": 300}
    body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    answers = checked_calls(server.complete(**body, n=32, seed=1, temperature=5)["choices"])
    assert {len(answer["calls"]) for answer in answers} == {0, 1}
    for answer in answers:
        if not answer["calls"]:
            jsonschema.validate(json.loads(answer["content"]), schema)


@pytest.mark.parametrize("name", ["f", "the.answer"])
@pytest.mark.parametrize("field", ["response_format", "structured_outputs"])
def test_a_bad_schema_is_blamed_on_the_field_that_holds_it(server, name, field):
    def blamed(parameters, schema, **more):
        forms = {
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
            "structured_outputs": {"json": schema},
        }
        body = {"messages": HELLO, "tools": [tool(name, parameters)], field: forms[field], **more}
        error = server.json(CHAT, body, status=400)["error"]
        assert error["message"].startswith(error["param"] + ": ")
        return error["param"]

    for part in [{"type": "string", "pattern": "("}, {"$ref": "#/absent"}, {"type": "word"}]:
        bad = {"$defs": {"A": part}, "properties": {"a": {"$ref": "#/$defs/A"}}, "required": ["a"]}
        assert blamed(bad, CITY) == "tools"
        assert blamed(bad, CITY, tool_choice="required") == "tools"
        assert blamed(CITY, bad) == field
        assert blamed(CITY, bad, tool_choice="none") == field
