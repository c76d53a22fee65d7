"""/v1/responses. The official client's types are the oracle for its shapes."""

import functools
import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.launch.server.bodies import CHAT, HELLO, tool
from tests.launch.server.forecaster import (
    ANSWER,
    ARGUMENTS,
    CITY,
    KEY,
    QUESTION,
    SCRIPTS,
    WEATHER,
    called,
    check_prompt,
    named_events,
)

RESPONSES = "/v1/responses"
FUNCTION = {"type": "function", **WEATHER["function"]}
ASKING = {"input": QUESTION, "tools": [FUNCTION]}
USER = {"role": "user", "content": QUESTION}
ASSISTANT = {"role": "assistant", "content": "Well.", "reasoning_content": "Hmm, ask."}
LOOP = [USER, ASSISTANT | {"tool_calls": [called()]}, {"role": "tool", "content": "Sunny"}]


@functools.cache
def event_type():
    return pydantic.TypeAdapter(ResponseStreamEvent)


def gist(response):
    items = [{k: v for k, v in item.items() if not k.endswith("id")} for item in response["output"]]
    usage = response["usage"]
    return response["status"], items, usage["output_tokens"], usage["output_tokens_details"]


def respond(server, **body):
    """The response. Its stream must be well formed, and say the same."""
    whole = server.json(RESPONSES, body, KEY)
    Response.model_validate(whole)
    events = named_events(server.request(RESPONSES, body | {"stream": True}, KEY))
    for number, event in enumerate(events):
        assert event_type().validate_python(event).sequence_number == number
    created, _, *middle, last = events
    assert (created["type"], created["response"]["output"]) == ("response.created", [])
    assert last["type"] == f"response.{whole['status']}"
    assert gist(last["response"]) == gist(whole)
    groups = itertools.groupby(middle, lambda event: event["output_index"])
    for item, (_, group) in zip(last["response"]["output"], groups, strict=True):
        added, *inner, done = group
        assert (added["item"]["id"], done["item"]) == (item["id"], item)
        assert {event["item_id"] for event in inner} == {item["id"]}
        text = item["content"][0]["text"] if "content" in item else item.get("arguments")
        assert "".join(event.get("delta", "") for event in inner) == item.get("input", text)
    return whole


def result_of(response):
    call_id = response["output"][-1]["call_id"]
    return {"type": "function_call_output", "call_id": call_id, "output": "Sunny"}


def test_reasoning_text_and_a_call(forecaster):
    response = respond(forecaster, **ASKING, metadata={"a": "b"}, temperature=0.7)
    reasoning, message, call = response["output"]
    assert reasoning["content"] == [{"type": "reasoning_text", "text": "Hmm, ask."}]
    assert message["content"][0]["text"] == "Well."
    assert (call["name"], call["arguments"], call["status"]) == ("weather", ARGUMENTS, "completed")
    usage = response["usage"]
    assert usage["output_tokens"] == len(SCRIPTS["1"]) + 1
    assert usage["output_tokens_details"] == {"reasoning_tokens": 4}
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]
    echoed = [response[key] for key in ("metadata", "temperature", "tools", "model")]
    assert echoed == [{"a": "b"}, 0.7, [FUNCTION], "tiny"]


def test_the_answer_is_that_of_a_chat(server):
    settings = {"seed": 5, "top_k": 20, "temperature": 0.8, "ignore_eos": True}
    chat = server.complete(messages=HELLO, max_tokens=30, **settings)
    response = respond(server, input=HELLO, max_output_tokens=30, **settings)
    [message] = response["output"]
    assert message["content"][0]["text"] == chat["choices"][0]["message"]["content"]
    assert (response["status"], message["status"]) == ("incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_three_ways_to_go_on_give_one_prompt(forecaster):
    first = forecaster.json(RESPONSES, ASKING | {"instructions": "Not carried over."}, KEY)
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    for body in [
        {"input": [USER, *first["output"], result_of(first)]},
        {"input": [USER, *references, result_of(first)]},
        {"input": [result_of(first)], "previous_response_id": first["id"]},
    ]:
        body |= {"tools": [FUNCTION], "instructions": "Be brief."}
        messages = [{"role": "system", "content": "Be brief."}, *LOOP]
        check_prompt(forecaster, RESPONSES, body, messages, tools=[WEATHER])


def test_the_official_clients_helpers(forecaster):
    class Sky(pydantic.BaseModel):
        sky: str

    responses = forecaster.client("first").responses
    with responses.stream(model="tiny", **ASKING) as stream:
        first = stream.get_final_response()
    assert responses.retrieve(first.id).output[-1].call_id == first.output[-1].call_id
    result = result_of(first.to_dict(warnings=False))
    second = responses.parse(
        model="tiny", input=[result], previous_response_id=first.id, text_format=Sky
    )
    assert (second.output_text, second.output_parsed) == (ANSWER, Sky(sky="sunny"))
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)
    after = [*LOOP, {"role": "assistant", "content": ANSWER, "reasoning_content": "Fine."}, USER]
    check_prompt(
        forecaster, RESPONSES, {"input": QUESTION, "previous_response_id": second.id}, after
    )


def test_a_schema_and_a_choice_of_tool_are_enforced(forecaster):
    closed = {"type": "object", "properties": {"sky": {"const": "grey"}}, "required": ["sky"]}
    closed["additionalProperties"] = False
    text = {"format": {"type": "json_schema", "name": "sky", "schema": closed}}
    message = respond(forecaster, input=QUESTION, text=text, seed=1)["output"][-1]
    assert json.loads(message["content"][0]["text"]) == {"sky": "grey"}

    now = {"type": "function", "name": "now"}
    for choice in [now, {"type": "allowed_tools", "mode": "required", "tools": [now]}]:
        body = {"input": QUESTION, "tools": [FUNCTION, now], "tool_choice": choice, "seed": 1}
        call = respond(forecaster, **body, parallel_tool_calls=False)["output"][-1]
        assert (call["name"], json.loads(call["arguments"])) == ("now", {})
    unused = respond(forecaster, **ASKING, tool_choice="none")["output"]
    assert [item["type"] for item in unused] == ["reasoning", "message"]


def test_what_codex_sends(forecaster):
    def said(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    files = {"type": "namespace", "name": "files", "description": "", "tools": [patch]}
    body = {
        "instructions": "Code.",
        "input": [said("developer", "No network."), said("user", "In /a"), said("user", "Fix it")],
        "tools": [FUNCTION | {"strict": False}, files, {"type": "web_search"}],
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "prompt_cache_key": "session",
        "store": False,
    }
    response = respond(forecaster, **body)
    [call] = response["output"]
    named = [call[key] for key in ("type", "namespace", "name", "input")]
    assert named == ["custom_tool_call", "files", "patch", "a\nb"]
    assert [each["type"] for each in response["tools"]] == ["function", "namespace"]
    forecaster.json(f"{RESPONSES}/{response['id']}", None, KEY, status=404)

    output = [
        {"type": "input_text", "text": "Done"},
        {"type": "input_image", "image_url": "data:,"},
    ]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": output}
    body["input"] += [call, said("developer", "Hurry."), result]
    text = {"type": "string", "description": "Follows this lark grammar:\nstart: /.+/"}
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    seen = "Hurry.\n\nDone\n[an image or a file, which this model cannot see]"
    messages = [
        {"role": "system", "content": "Code.\n\nNo network."},
        {"role": "user", "content": "In /a\n\nFix it"},
        {"role": "assistant", "tool_calls": [called("files__patch", {"input": "a\nb"})]},
        {"role": "tool", "content": seen},
    ]
    tools = [WEATHER, tool("files__patch", schema | {"additionalProperties": False})]
    check_prompt(forecaster, RESPONSES, body, messages, tools=tools, reasoning_effort="low")


def test_the_store_is_bounded_and_apart_for_each_key(forecaster):
    def create(key, **body):
        headers = {"x-api-key": key, "X-Request-Id": "same"}
        return forecaster.json(RESPONSES, {"input": "Hi", **body}, headers)["id"]

    def has(key, response_id):
        body = {"input": "Hi", "previous_response_id": response_id, "store": False}
        reply = forecaster.request(RESPONSES, body, {"x-api-key": key}).json()
        assert "output" in reply or reply["error"]["code"] == "previous_response_not_found"
        fetched = forecaster.request(f"{RESPONSES}/{response_id}", None, {"x-api-key": key})
        assert fetched.json().get("id") == (response_id if "output" in reply else None)
        return "output" in reply

    theirs = create("second")
    with pytest.raises(openai.NotFoundError):
        forecaster.client("first").responses.delete(theirs)
    assert (has("second", theirs), has("first", theirs)) == (True, False)

    # The store has 256 KiB, which is room for three of these.
    large = {"metadata": {"filler": "x" * 70_000}}
    ids = [create("first", **large) for _ in range(3)]
    assert has("first", ids[0])
    ids.append(create("first", **large))
    assert [has("first", each) for each in ids] == [True, False, True, True]
    assert not has("first", create("first", metadata={"filler": "x" * 300_000}))
    assert has("second", theirs)


def test_references_cannot_multiply_what_is_stored_without_end(forecaster):
    item = forecaster.json(RESPONSES, {"input": "Hi"}, KEY)["output"][-1]
    references = [{"id": item["id"]}] * (2**24 // len(json.dumps(item, separators=",:")) + 1)
    error = forecaster.json(RESPONSES, {"input": references}, KEY, status=400)["error"]
    assert f"limit of {2**24} bytes" in error["message"]
    assert error["param"].startswith("input[")


def test_truncation_drops_whole_turns_from_the_start(forecaster):
    turns = [
        {"role": role, "content": f"{index} " + "!" * 150}
        for index in range(8)
        for role in ("user", "assistant")
    ]
    body = {"instructions": "Stays.", "input": [*turns, USER], "max_output_tokens": 100_000}
    error = forecaster.json(RESPONSES, body, KEY, status=400)["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    kept = [{"role": "system", "content": "Stays."}, *turns[10:], USER]
    check_prompt(forecaster, RESPONSES, body | {"truncation": "auto"}, kept)


IMAGE = {"type": "input_image", "image_url": "data:,"}
IMPOSSIBLE = {"type": "json_schema", "name": "x", "schema": {"type": "nonsense"}}
BAD = [
    ("input", {"input": None}),
    ("input", {"input": 5}),
    ("input", {"input": []}),
    ("input", {"input": [0] * 500_001}),
    ("input[0]", {"input": ["Hi"]}),
    ("input[0].role", {"input": [{"role": "human", "content": "Hi"}]}),
    ("input[0].content", {"input": [{"role": "user"}]}),
    ("input[0].content[0].type", {"input": [{"role": "user", "content": [IMAGE]}]}),
    ("input[0].type", {"input": [{"type": "computer_call"}]}),
    ("input[0].call_id", {"input": [{"type": "function_call_output", "output": ""}]}),
    ("input[0].id", {"input": [{"type": "item_reference", "id": "msg_0_0"}]}),
    ("instructions", {"instructions": 5}),
    ("previous_response_id", {"previous_response_id": "resp_0"}),
    ("tools", {"tools": [FUNCTION | {"name": f"f{index}"} for index in range(1025)]}),
    ("tools[0].type", {"tools": [{"type": "mcp"}]}),
    ("tools[0].name", {"tools": [{"type": "function"}]}),
    ("tools[2].name", {"tools": [{"type": "web_search"}, FUNCTION, FUNCTION]}),
    ("tools[0].parameters.type", {"tools": [FUNCTION | {"parameters": CITY | {"type": "null"}}]}),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice.type", {"tool_choice": {"type": "web_search"}}),
    ("text.format", {"text": {"format": IMPOSSIBLE}}),
    ("text.format.type", {"text": {"format": {"type": "xml"}}}),
    ("text.format.schema", {"text": {"format": {"type": "json_schema"}}}),
    ("reasoning.effort", {"reasoning": {"effort": 5}}),
    ("max_output_tokens", {"max_output_tokens": 0}),
    ("temperature", {"temperature": -1}),
    ("truncation", {"truncation": "middle"}),
    ("background", {"background": True}),
    ("conversation", {"conversation": "conv_0"}),
    ("include[0]", {"include": ["message.output_text.logprobs"]}),
    ("n", {"n": 2}),
]


def test_bad_requests_name_the_field_that_was_sent(forecaster):
    errors = [
        forecaster.json(RESPONSES, {"input": "Hi", **body}, KEY, status=400)["error"]
        for _, body in BAD
    ]
    assert [error["param"] for error in errors] == [field for field, _ in BAD]
    unknown = {"input": "Hi", "messages": HELLO, "model": "other"}
    assert forecaster.json(RESPONSES, unknown, KEY, 404) == forecaster.json(CHAT, unknown, KEY, 404)
