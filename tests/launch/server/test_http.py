"""The protocol and its limits, on plain sockets."""

import contextlib
import json
import resource
import select
import time

import psutil
import pytest

from tests.launch.server.bodies import COMPLETIONS, ENDLESS, EXACT, token_ids
from tests.support.server import Response, Server, http_bytes, wait_for

SHORT = {"prompt": [5, 6, 7], "max_tokens": 2, **EXACT}
STREAM = {**SHORT, "stream": True}
CLOSE = {"Connection": "close"}


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


@pytest.fixture
def strict(tiny_model):
    """A server that loses patience soon."""
    with Server(tiny_model, "--idle-timeout", 3, processes=0) as running:
        yield running


@pytest.fixture
def cramped(tiny_model):
    """A server that may open few files."""
    with Server(tiny_model, processes=0, wrapper=["prlimit", "--nofile=100:400"]) as running:
        yield running


@pytest.fixture
def thousand_sockets():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 2000:
        pytest.skip(f"only {limits[1]} files may be open")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with contextlib.ExitStack() as sockets:
        yield sockets
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_it_listens_on_loopback(server):
    sockets = server.ranks[0].net_connections()
    listening = [s.laddr for s in sockets if s.status == psutil.CONN_LISTEN]
    assert [address.ip for address in listening if address.port == server.port] == ["127.0.0.1"]


def test_one_connection_serves_many_requests(server):
    with server.connect() as connection:
        for body, status in [(SHORT, 200), (STREAM, 200), ({}, 400), (STREAM, 200), (SHORT, 200)]:
            connection.sendall(http_bytes("POST", COMPLETIONS, body))
            response = Response(connection)
            assert (response.status, response.will_close) == (status, False)
            assert list(response.events()) if body is STREAM else response.json()


def test_pipelined_requests_are_answered_in_order(server):
    with server.send(COMPLETIONS, STREAM | {"max_tokens": 300}, {"X-Request-Id": "one"}) as sock:
        start = sock.recv(16)
        sock.sendall(http_bytes("HEAD", "/health?x=1", headers={"X-Request-Id": "two"}))
        sock.sendall(http_bytes("GET", "/version", headers={"X-Request-Id": "three", **CLOSE}))
        _, one, two, three = (start + read_to_end(sock)).split(b"HTTP/1.1 200 OK\r\n")
    assert one.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n")
    assert b"Id: two" in two
    assert two.endswith(b"\r\n\r\n"), "a reply to HEAD has no body"
    assert b"Id: three" in three


def test_request_ids_reach_the_reply_and_the_log(server):
    response = server.request(COMPLETIONS, SHORT, {"X-Request-Id": "trace-{42}"})
    assert response.headers["X-Request-Id"] == "trace-{42}"
    assert response.json()["id"] == "cmpl-trace-{42}"
    server.wait_for_log(r"trace-\{42\}: /v1/completions 200 .* 3 prompt, 0 cached, 2 generated")
    made = {server.request(COMPLETIONS, {}).headers["X-Request-Id"] for _ in range(2)}
    assert len(made) == 2
    server.wait_for_log(f"{made.pop()}: /v1/completions 400")


def test_a_chunked_body_after_100_continue(server):
    body = json.dumps(SHORT).encode()
    with server.connect() as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
            b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        for piece in (body[:10], body[10:], b""):
            connection.sendall(b"%x\r\n%s\r\n" % (len(piece), piece))
        assert Response(connection).json()["choices"] == server.complete(**SHORT)["choices"]


def test_a_stream_to_an_http_1_0_client_is_not_chunked(server):
    with server.connect() as connection:
        connection.sendall(http_bytes("POST", COMPLETIONS, STREAM).replace(b"/1.1", b"/1.0"))
        response = Response(connection)
        assert not response.chunked
        assert len(token_ids(response.events())) == 2


@pytest.mark.parametrize(
    ("make", "status"),
    [
        (lambda: b"\x16\x03\x01 is how TLS begins\r\n\r\n", 400),
        (lambda: http_bytes("POST", COMPLETIONS, headers={"Content-Length": "many"}), 400),
        (lambda: http_bytes("GET", "/health", headers={"Cookie": "c" * 40_000}), 431),
        (lambda: http_bytes("POST", COMPLETIONS, headers={"Content-Length": 2**40}), 413),
        (lambda: http_bytes("POST", COMPLETIONS, b" " * (2**24 + 1)), 413),
    ],
    ids=["not-http", "length", "headers", "announced-body", "sent-body"],
)
def test_what_breaks_the_protocol_or_a_limit_is_told_so(server, make, status):
    with server.connect() as connection:
        connection.sendall(make())
        response = Response(connection)
        assert (response.status, response.will_close) == (status, True)
        assert response.json()["error"]["message"]


def test_a_request_at_the_limits_is_served(server):
    body = json.dumps(SHORT).encode().ljust(2**24)
    assert server.json(COMPLETIONS, body, {"Cookie": "c" * 32_000})["choices"]


def test_a_thousand_connections_are_all_served(server, thousand_sockets):
    expected = server.complete(**SHORT)["choices"][0]["token_ids"]
    connections = [thousand_sockets.enter_context(server.connect()) for _ in range(1000)]
    for connection in connections:
        connection.sendall(http_bytes("POST", COMPLETIONS, STREAM))
    assert server.request("/health").status == server.request("/metrics").status == 200
    for connection in connections:
        assert token_ids(Response(connection).events()) == expected


def test_a_thousand_connections_with_too_few_descriptors(cramped, thousand_sockets):
    assert cramped.ranks[0].rlimit(psutil.RLIMIT_NOFILE) == (400, 400)
    assert "300 connections at most" in cramped.log
    connections = [
        thousand_sockets.enter_context(cramped.send(COMPLETIONS, SHORT)) for _ in range(1000)
    ]
    probes = [thousand_sockets.enter_context(cramped.send(p)) for p in ("/health", "/metrics")]
    statuses = set()
    for connection in connections:
        response = Response(connection)
        reply = response.json()
        statuses.add(response.status)
        if response.status != 200:
            assert reply["error"]["code"] == "too_many_connections"
            assert response.headers["Retry-After"] == "1"
            connection.close()
    assert statuses == {200, 503}
    assert [Response(probe).status for probe in probes] == [200, 200]


def test_idle_clients_are_dropped_but_waiting_ones_are_not(strict):
    with (
        strict.send(COMPLETIONS, ENDLESS) as waiting,
        strict.send(COMPLETIONS, ENDLESS | {"stream": True, "logprobs": 20}) as deaf,
        strict.connect() as silent,
        strict.connect() as unfinished,
        strict.connect() as dripping,
    ):
        unfinished.sendall(http_bytes("POST", COMPLETIONS, SHORT)[:-5])
        dripping.sendall(b"GET /health HTTP/1.1\r\nCookie: ")

        def dropped():
            time.sleep(0.1)
            try:
                dripping.sendall(b"c")
            except ConnectionError:
                return True
            return False

        wait_for(dropped)
        assert silent.recv(1) == unfinished.recv(1) == b""
        strict.wait_for_log("/v1/completions cancelled")
        assert not read_to_end(deaf).endswith(b"0\r\n\r\n")
        poller = select.poll()
        poller.register(waiting, select.POLLRDHUP)
        assert poller.poll(0) == []
