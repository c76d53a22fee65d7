"""Orders that no front would send. Every server has the route, so it must refuse them and go on."""

import json

import pytest

from tests.launch.server.bodies import COMPLETIONS
from tests.launch.server.faulty_link import RELAY
from tests.launch.server.forecaster import KEY, QUESTION

RESPONSES = "/v1/responses"
SAID = {"role": "user", "content": "Hello"}
ITEM = {"id": "msg_a_0", "type": "message", "role": "assistant", "content": "Hi"}
SHORT = {"prompt": [40, 41], "max_tokens": 4, "stream": True, "logprobs": 1, "echo": True}


def pack(*values):
    """Numbers at 7 bits a byte, and texts after their length. Anything else goes as JSON."""
    packed = b""
    for value in values:
        if isinstance(value, int):
            while value >= 0x80:
                packed += bytes([value & 0x7F | 0x80])
                value >>= 7
            packed += bytes([value])
        else:
            text = (value if isinstance(value, str) else json.dumps(value)).encode()
            packed += pack(len(text)) + text
    return packed


def status_of(server, path, body, *, recalled=(), journal=b""):
    order = pack(path, 0, 0, 0, len(recalled) // 3, *recalled, body) + journal
    response = server.request(RELAY, order, KEY)
    response.read()
    return response.status


def opening(server):
    return pack(server.request(RELAY).read().decode().splitlines()[0], 0)


def output(text="a", stop=()):
    """Of one token, in a stream."""
    return pack(1, 0, 0, 1, 40, text, "", 0, 0, 0, 0, len(stop), *stop)


def status_after(server, messages, items):
    body = {"previous_response_id": "resp_a", "input": QUESTION, "max_output_tokens": 1}
    recalled = ["resp_a", {"messages": messages, "tools": []}, {"output": items}]
    return status_of(server, RESPONSES, body, recalled=recalled)


def test_sound_orders_are_served(forecaster):
    assert status_after(forecaster, [SAID], [ITEM]) == 200
    journal = opening(forecaster) + pack(0, "1700000000") + output()
    assert status_of(forecaster, COMPLETIONS, SHORT, journal=journal) == 200


@pytest.mark.parametrize(
    ("messages", "items"),
    [
        ([{}], []),
        (7, []),
        ([{"role": "assistant", "content": "", "tool_calls": [{}]}], []),
        ([SAID | {"tool_calls": []}, *[{"role": "tool", "content": ""}] * 2], []),
        ([SAID], [{"id": "msg_a_0", "type": "item_reference"}]),
        ([SAID], [{"id": "msg_a_0"}]),
        ([SAID], [SAID]),
    ],
    ids=["no role", "no list", "no call id", "no result id", "loop", "bare loop", "no item id"],
)
def test_a_damaged_stored_response_is_refused(forecaster, messages, items):
    assert status_after(forecaster, messages, items) == 400


def test_a_journal_for_an_empty_prompt_is_refused(forecaster):
    journal = opening(forecaster) + output()
    assert status_of(forecaster, COMPLETIONS, SHORT | {"prompt": []}, journal=journal) == 400


@pytest.mark.parametrize(
    "records",
    [pack(0, "") * 10_000, pack(0, "1" * 1000), output("a" * 1000), output(stop=["a" * 1000])],
    ids=["many stamps", "long stamp", "long text", "another stop"],
)
def test_a_journal_that_holds_more_than_an_answer_could_is_refused(forecaster, records):
    journal = opening(forecaster) + records
    assert status_of(forecaster, COMPLETIONS, SHORT, journal=journal) == 400
