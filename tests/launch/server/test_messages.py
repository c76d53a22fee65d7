"""/v1/messages, and what it shares with /v1/responses: failures, and `batch`."""

import contextlib
import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.launch.server.bodies import HELLO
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
    expected_prompt,
    named_events,
)
from tests.launch.server.test_refusals import spoil_with_nan
from tests.support.checkpoints import write_llama
from tests.support.program import lockstep
from tests.support.server import PATIENCE, Server

MESSAGES = "/v1/messages"
COUNT = "/v1/messages/count_tokens"
TOOL = {"name": "weather", "input_schema": CITY}
USER = {"role": "user", "content": QUESTION}
PLAIN = {"model": "tiny", "max_tokens": 200, "messages": [USER]}
ASKING = PLAIN | {"tools": [TOOL]}


def client_of(server, key="first"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=PATIENCE)


@pytest.fixture(scope="module")
def messages(forecaster):
    with client_of(forecaster) as client:
        yield client.messages


def gist(message):
    blocks = [
        [getattr(block, key, None) for key in ("type", "text", "thinking", "name", "input")]
        for block in message.content
    ]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def create(messages, /, **body):
    """The message, which must be the same streamed and not."""
    whole = Message.model_validate(messages.create(**body).to_dict())
    with messages.stream(**body) as stream:
        assert gist(stream.get_final_message()) == gist(whole)
    return whole


def error_of(response, status):
    reply = response.json()
    assert response.status == status, reply
    return ErrorResponse.model_validate(reply).error


def test_a_tool_loop(forecaster, messages):
    first = create(messages, **ASKING)
    thinking, text, call = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Hmm, ask.", "Well.", "tool_use")
    assert (call.name, call.input) == ("weather", json.loads(ARGUMENTS))
    assert first.usage.output_tokens == len(SCRIPTS["1"]) + 1
    assert first.usage.output_tokens_details.thinking_tokens == 4

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    history = [USER, {"role": "assistant", "content": first.to_dict()["content"]}]
    body = ASKING | {"messages": [*history, {"role": "user", "content": [result]}]}
    second = create(messages, **body)
    assert (second.content[-1].text, second.stop_reason) == (ANSWER, "end_turn")
    said = {"role": "assistant", "content": "Well.", "reasoning_content": "Hmm, ask."}
    chat = [USER, said | {"tool_calls": [called()]}, {"role": "tool", "content": "Sunny"}]
    check_prompt(forecaster, MESSAGES, body, chat, tools=[WEATHER])
    del body["max_tokens"]
    counted = messages.count_tokens(**body).input_tokens
    assert counted == len(expected_prompt(forecaster, chat, tools=[WEATHER]))


def test_the_events_of_a_stream(forecaster):
    response = forecaster.request(MESSAGES, ASKING | {"stream": True}, {"x-api-key": "second"})
    assert response.headers["request-id"] == response.headers["X-Request-Id"]
    events = named_events(response)
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    steps = [
        (each.get("delta", {}).get("type", each["type"]), each.get("index")) for each in events
    ]
    blocks = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"]]
    inner = [
        (kind, index)
        for index, kinds in enumerate(blocks)
        for kind in ["content_block_start", *kinds, "content_block_stop"]
    ]
    ends = [("message_delta", None), ("message_stop", None)]
    assert list(dict.fromkeys(steps)) == [("message_start", None), *inner, *ends]


def test_each_reason_to_stop(messages):
    stopped = create(messages, **PLAIN, stop_sequences=["sun"])
    assert (stopped.content[-1].text, stopped.stop_sequence) == ('{"sky": "', "sun")
    assert stopped.stop_reason == "stop_sequence"
    for limit in (0, 3):
        cut = create(messages, **PLAIN | {"max_tokens": limit})
        assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", limit)

    long = PLAIN | {"messages": [{"role": "user", "content": "!" * 2000}], "max_tokens": 32000}
    full = messages.create(**long, extra_body={"ignore_eos": True})
    assert full.stop_reason == "model_context_window_exceeded"
    assert full.usage.input_tokens + full.usage.output_tokens == 2048
    with pytest.raises(anthropic.BadRequestError, match=r"too long: 30\d\d tokens > 2047 maximum"):
        messages.create(**PLAIN | {"messages": [{"role": "user", "content": "!" * 3000}]})


def test_thinking_can_be_bounded_or_turned_off(forecaster, messages):
    bounded = create(messages, **ASKING, thinking={"type": "enabled", "budget_tokens": 1})
    assert (bounded.content[0].thinking, bounded.stop_reason) == ("Hmm", "tool_use")
    for kind in ("disabled", "between_tools"):
        off = PLAIN | {"thinking": {"type": kind}, "output_config": {"effort": "low"}}
        assert [block.type for block in create(messages, **off).content] == ["text"]
        variables = {"enable_thinking": False, "reasoning_effort": "low"}
        check_prompt(forecaster, MESSAGES, off, [USER], **variables)


def test_a_schema_and_a_choice_of_tool_are_enforced(messages):
    class Sky(pydantic.BaseModel):
        sky: str

    assert messages.parse(**PLAIN, output_format=Sky).parsed_output == Sky(sky="sunny")
    now = {"name": "now", "input_schema": {"type": "object", "properties": {}}}
    any_tool = {"type": "any", "disable_parallel_tool_use": True}
    for tools, choice in [([TOOL, now], {"type": "tool", "name": "now"}), ([now], any_tool)]:
        forced = create(messages, **PLAIN, tools=tools, tool_choice=choice, extra_body={"seed": 1})
        assert [(each.name, each.input) for each in forced.content[1:]] == [("now", {})]
    assert create(messages, **ASKING, tool_choice={"type": "none"}).stop_reason == "end_turn"


def test_an_answer_goes_on_from_the_assistants_last_message(forecaster, messages):
    chat = [USER, {"role": "assistant", "content": "Take 2"}]
    check_prompt(
        forecaster, MESSAGES, PLAIN | {"messages": chat}, chat, continue_final_message=True
    )
    assert create(messages, **PLAIN | {"messages": chat}).content[-1].text.endswith(ANSWER)


def test_what_claude_code_sends(forecaster):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain"}}
    calls = [
        {"type": "tool_use", "id": name, "name": "weather", "input": {"x": 1}} for name in "ab"
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "No city", "is_error": True},
        {"type": "tool_result", "tool_use_id": "b", "content": [image]},
    ]
    body = ASKING | {
        "system": [text("x-anthropic-billing-header: cch=fa690;"), text("Code."), text("Well.")],
        "messages": [
            {"role": "user", "content": [notes, text(QUESTION)]},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, *calls]},
            {"role": "user", "content": results},
            {"role": "system", "content": "Hurry."},
        ],
        "max_tokens": 32000,
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    chat = [
        {"role": "system", "content": "Code.\nWell."},
        {"role": "user", "content": f"Notes\nRain\n{QUESTION}"},
        {"role": "assistant", "tool_calls": [called(arguments={"x": 1})] * 2},
        {"role": "tool", "content": "Error: No city"},
        {"role": "tool", "content": "[an image or a file, which this model cannot see]\n\nHurry."},
    ]
    path = MESSAGES + "?beta=true"
    check_prompt(forecaster, path, body, chat, tools=[WEATHER], reasoning_effort="high")


def test_results_are_put_in_the_order_of_their_calls(forecaster):
    ids = ["call_b", "call_c", "call_a"]
    chat = [USER, {"role": "assistant", "tool_calls": [called(arguments={"x": x}) for x in ids]}]
    chat += [{"role": "tool", "content": f"For {each}"} for each in ids]
    uses = [{"type": "tool_use", "id": x, "name": "weather", "input": {"x": x}} for x in ids]
    results = [
        {"type": "tool_result", "tool_use_id": x, "content": f"For {x}"} for x in sorted(ids)
    ]
    turns = [USER, {"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    check_prompt(forecaster, MESSAGES, PLAIN | {"messages": turns}, chat)

    call = {"type": "function_call", "name": "weather"}
    items = [call | {"call_id": x, "arguments": json.dumps({"x": x})} for x in ids]
    items += [
        {"type": "function_call_output", "call_id": x, "output": f"For {x}"} for x in sorted(ids)
    ]
    check_prompt(forecaster, "/v1/responses", {"input": [USER, *items]}, chat)


def saying(role, *blocks):
    return {"messages": [{"role": role, "content": list(blocks)}]}


BAD = [
    ("max_tokens", {"max_tokens": None}),
    ("max_tokens", {"max_tokens": -1}),
    ("messages", {"messages": []}),
    ("messages[0].role", saying("tool")),
    ("messages[0].content", {"messages": [{"role": "user"}]}),
    ("messages[0].content[0].type", saying("user", {"type": "image"})),
    ("messages[0].content[0].tool_use_id", saying("user", {"type": "tool_result"})),
    ("messages[0].content[0].type", saying("assistant", {"type": "server_tool_use"})),
    ("system", {"system": 5}),
    ("stop_sequences", {"stop_sequences": [""]}),
    ("tools[0].type", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    ("tools[0].input_schema", {"tools": [{"name": "f"}]}),
    ("tools[0].input_schema.type", {"tools": [{"name": "f", "input_schema": {"type": "null"}}]}),
    ("tool_choice", {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "f"}}),
    ("tool_choice.type", {"tool_choice": {"type": "required"}}),
    ("thinking.budget_tokens", {"thinking": {"type": "enabled"}}),
    ("output_config.format.type", {"output_config": {"format": {"type": "xml"}}}),
    ("mcp_servers", {"mcp_servers": [{}]}),
    ("top_k", {"top_k": -5}),
]


def test_bad_requests_name_the_field_that_was_sent(forecaster):
    errors = [error_of(forecaster.request(MESSAGES, PLAIN | body, KEY), 400) for _, body in BAD]
    assert [error.message.split()[0] for error in errors] == [field for field, _ in BAD]
    assert {error.type for error in errors} == {"invalid_request_error"}


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
def test_every_refusal_has_anthropics_shape(forecaster, path):
    for status, kind, body, headers in [
        (400, "invalid_request_error", b"{", KEY),
        (401, "authentication_error", PLAIN, {}),
        (401, "authentication_error", PLAIN, {"x-api-key": "firs"}),
        (403, "permission_error", PLAIN, {"Origin": "https://app.example"}),
        (404, "not_found_error", PLAIN | {"model": "other"}, KEY),
        (405, "invalid_request_error", None, KEY),
        (431, "invalid_request_error", PLAIN, KEY | {"X-Filler": "x" * 40_000}),
    ]:
        assert error_of(forecaster.request(path, body, headers), status).type == kind
    large = forecaster.json(path, b"", KEY | {"Content-Length": 2**25}, status=413)
    assert (large["type"], large["error"]["type"]) == ("error", "request_too_large")
    assert error_of(forecaster.request(f"{path}/batches", {}, KEY), 404).type == "not_found_error"


def test_a_failure_a_full_queue_and_a_drain(tmp_path):
    model = write_llama(tmp_path, edit=spoil_with_nan)
    flags = ["--served-model-name", "tiny", "--max-num-seqs", 1, "--max-queued-requests", 1]
    plain = PLAIN | {"messages": HELLO}
    with Server(model, *flags, processes=0) as server, contextlib.ExitStack() as held:
        doomed = plain | {"input": "Hello", "logit_bias": {9: 100}}
        assert error_of(server.request(MESSAGES, doomed), 500).type == "api_error"
        last = named_events(server.request(MESSAGES, doomed | {"stream": True}))[-1]
        assert "NaN" in ErrorResponse.model_validate(last).error.message
        assert server.json("/v1/responses", doomed, status=500)["error"]["type"] == "server_error"
        *_, error, failed = named_events(server.request("/v1/responses", doomed | {"stream": True}))
        assert (error["type"], failed["response"]["status"]) == ("error", "failed")
        assert "NaN" in failed["response"]["error"]["message"]

        long = plain | {"max_tokens": 8000, "ignore_eos": True, "logit_bias": {9: -100}}
        running = held.enter_context(server.request(MESSAGES, long | {"stream": True}))
        assert running.readline() == b"event: message_start\n"
        assert held.enter_context(server.request(MESSAGES, long | {"stream": True})).status == 200
        assert error_of(server.request(MESSAGES, plain), 429).type == "rate_limit_error"
        assert server.json("/v1/responses", doomed, status=429)["error"]["code"] == "queue_full"
        server.ranks[0].terminate()
        server.wait_for_log("draining")
        assert error_of(server.request(MESSAGES, plain), 503).type == "overloaded_error"
        assert server.json("/v1/responses", doomed, status=503)["error"]["code"] == "draining"


def test_a_batch_takes_both_apis(forecaster, tmp_path):
    requests = [
        (MESSAGES, ASKING),
        ("/v1/responses", {"input": QUESTION}),
        (MESSAGES, PLAIN | {"stream": True}),
        (MESSAGES, PLAIN | {"tools": [TOOL | {"name": "files__patch"}]}),  # It breaks a line.
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [{"custom_id": i, "url": url, "body": body} for i, (url, body) in enumerate(requests)]
    source.write_text("".join(json.dumps(line) + "\n" for line in lines))
    flags = ["--served-model-name", "tiny", "--reasoning-parser", "qwen3"]
    lockstep("batch", forecaster.folder, "-i", source, "-o", target, *flags)
    results = {each["custom_id"]: each for each in map(json.loads, target.read_text().splitlines())}
    message, response, refusal = (results[index]["response"]["body"] for index in range(3))
    assert Message.model_validate(message).content[-1].input == json.loads(ARGUMENTS)
    assert (response["output"][-1]["content"][0]["text"], response["store"]) == (ANSWER, False)
    assert "cannot stream" in ErrorResponse.model_validate(refusal).error.message
    assert results[2]["error"]["line"] == 3
    assert results[3]["response"]["body"]["content"][0]["input"] == {"input": "a\nb"}
