"""Past each limit there is a clear refusal, from a server with little memory and time to spend."""

import contextlib
import json
import time

import pytest

from tests.launch.server.bodies import CHAT, COMPLETIONS, ENDLESS, HELLO, tool
from tests.support.server import Response, Server, http_bytes, wait_for

MIB = 1 << 20
SHORT = {"prompt": [5, 6, 7], "max_tokens": 1}
WORDY = {"ignore_eos": True, "logprobs": True, "top_logprobs": 20}
MANY = {"examples": [0] * 500_000}
FORMAT = {"type": "json_schema", "json_schema": {"schema": MANY}}


@pytest.fixture(scope="module")
def capped(tiny_model):
    """The kernel ends it once it has used a minute of CPU time, and denies it more than 1 GiB."""
    flags = ["--num-blocks", 1024, "--max-total-body-bytes", "20M"]
    wrapper = ["prlimit", f"--data={1 << 30}", "--cpu=60"]
    with Server(tiny_model, *flags, processes=0, wrapper=wrapper) as running:
        yield running


def padded(body, size):
    return json.dumps(body).encode().ljust(size)


# What is past a limit, the field that is blamed, and the limit as the message gives it.
TOO_MUCH = {
    "n": (lambda: SHORT | {"n": 2**31 - 1}, "n", "1024"),
    "prompts": (lambda: {"prompt": ["a"] * 10**5}, "prompt", "2048"),
    "choices": (lambda: {"prompt": [[5]] * 2048, "n": 1024}, "n", "16384"),
    "tokens": (lambda: {"prompt": [5] * 10**6}, "prompt", "8192"),
    "text": (lambda: {"prompt": "the sun " * (MIB // 2)}, "prompt", "8192"),
    "stop-count": (lambda: SHORT | {"stop": ["a"] * 10**5}, "stop", "256"),
    "stop-length": (lambda: SHORT | {"stop": "a" * 15 * MIB}, "stop", "1024"),
    "salt": (lambda: SHORT | {"cache_salt": "s" * 4097}, "cache_salt", "4096"),
    "role": (lambda: {"messages": [HELLO[0] | {"role": "r" * 257}]}, "messages[0].role", "256"),
    "copies": (lambda: SHORT | {"n": 1024, "stop_token_ids": [5] * 10**5}, "n", "split"),
    "repeats": (
        lambda: {"prompt": [5] * 8000, "n": 1024, "echo": True, "logprobs": 20},
        "n",
        "268435456",
    ),
    "reply": (lambda: {"messages": HELLO, "n": 1024, **WORDY, "max_tokens": 150}, "n", "268435456"),
    "choice-prompts": (lambda: {"prompt": [5] * 10**5, "n": 1024}, "n", "67108864"),
    "token-ids": (lambda: {"prompt": [5] * 5 * 10**6}, "prompt", "4194304"),
    "unknown-values": (lambda: SHORT | {"x": [[]] * 4 * 10**6}, None, "500000"),
    "unknown-numbers": (lambda: SHORT | {"x": [5] * 10**6}, None, "500000"),
    "tools": (lambda: {"messages": HELLO, "tools": [tool("f")] * 10**5}, "tools", "1024"),
    "messages": (lambda: {"messages": HELLO * 10**5}, "messages", "8192"),
    "message-values": (lambda: {"messages": [{}] * 10**6}, "messages", "500000"),
    "tool-values": (lambda: {"messages": HELLO, "tools": [tool("f", MANY)]}, "tools", "500000"),
    "variable-values": (
        lambda: {"messages": HELLO, "chat_template_kwargs": MANY},
        "chat_template_kwargs",
        "500000",
    ),
    "schema-values": (
        lambda: {"messages": HELLO, "tools": [tool("f")], "response_format": FORMAT},
        "response_format",
        "500000",
    ),
    "depth": (lambda: {"messages": HELLO, "x": json.loads("[" * 128 + "]" * 128)}, None, "128"),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_a_refusal_names_the_limit(capped, case):
    make, field, limit = TOO_MUCH[case]
    body = make()
    error = capped.json(CHAT if "messages" in body else COMPLETIONS, body, status=400)["error"]
    assert error["param"] == field
    assert limit in error["message"]
    assert len(error["message"]) < 300
    assert capped.complete(**SHORT)["choices"]


def test_what_is_at_the_limits_is_served(capped):
    assert len(capped.complete(**SHORT, n=1024)["choices"]) == 1024
    assert len(capped.complete(prompt=[[5]] * 2048, max_tokens=1)["choices"]) == 2048
    assert capped.complete(**SHORT, stop=[f"{index:1024}" for index in range(256)])["choices"]
    assert capped.complete(**SHORT, x=json.loads("[" * 127 + "]" * 127))["choices"]
    assert capped.complete(**SHORT, cache_salt="s" * 4096)["choices"]
    # The role gets as far as the model's template, which has its own opinion.
    reply = capped.json("/tokenize", {"messages": [HELLO[0] | {"role": "r" * 256}]}, status=400)
    assert "unknown role" in reply["error"]["message"]
    commas = [{"role": "user", "content": '",\\' * 600_000}]
    assert capped.json("/tokenize", {"messages": commas})["count"] > 600_000
    tools = [tool(f"{index:0256}") for index in range(1024)]
    assert capped.json("/tokenize", {"messages": HELLO, "tools": tools})["count"] > 1024


def test_headers_and_bodies_are_refused_before_their_end(capped):
    for start, status, limit in [
        (b"GET /health HTTP/1.1\r\nCookie: " + b"c" * 40_000, 431, "32768"),
        (http_bytes("POST", COMPLETIONS, headers={"Content-Length": 2**40}), 413, "16777216"),
    ]:
        with capped.connect() as connection:
            connection.sendall(start)
            response = Response(connection)
            assert response.status == status
            assert limit in response.json()["error"]["message"]


def test_an_endless_chunked_body_is_refused(capped):
    with capped.connect() as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")
        connection.sendall((b"%x\r\n%s\r\n" % (MIB, b" " * MIB)) * 17)
        assert Response(connection).status == 413


def test_large_bodies_share_a_limit_that_small_ones_do_not(capped):
    def status(size):
        return capped.request(COMPLETIONS, padded(SHORT, size)).status

    def announce(size):
        headers = {"Content-Length": size, "Expect": "100-continue"}
        return capped.send(COMPLETIONS, b"", headers)

    with capped.send(COMPLETIONS, padded(ENDLESS | {"n": 1024}, 16 * MIB)):
        with announce(5 * MIB) as connection:
            response = Response(connection)
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
            assert "--max-total-body-bytes" in response.json()["error"]["message"]
        with announce(4 * MIB) as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
            assert status(64 << 10) == 200
    wait_for(lambda: status(16 * MIB) == 200)


def test_a_body_that_drips_is_dropped(tiny_model):
    with (
        Server(tiny_model, "--idle-timeout", 2, processes=0) as server,
        server.connect() as connection,
    ):
        connection.sendall(http_bytes("POST", COMPLETIONS, headers={"Content-Length": MIB}))

        def dropped():
            time.sleep(0.1)
            with contextlib.suppress(ConnectionError):
                return connection.send(b" ") == 0
            return True

        wait_for(dropped)
