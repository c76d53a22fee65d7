"""`lockstep route` and `serve -dp N`. The expected replies are those of one undisturbed server."""

import contextlib
import json
import os
import re
import signal
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.launch.server.bodies import CHAT, COMPLETIONS, HELLO, named, tool
from tests.launch.server.faulty_link import RELAY, FaultyLink
from tests.launch.server.forecaster import ANSWER, CITY, KEY, KEYS, QUESTION, WEATHER, named_events
from tests.launch.server.test_refusals import spoil_with_nan
from tests.launch.server.test_tls import SecureServer, pem  # noqa: F401
from tests.monitoring.prometheus import promtool
from tests.support.checkpoints import CORPUS, write_llama
from tests.support.front import Front, by_choice
from tests.support.program import lockstep
from tests.support.server import Response, Server, alive, http_bytes, wait_for

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
SAMPLED = {"seed": 11, "temperature": 1, "max_tokens": 12}
PROMPT = {"prompt": "The quick brown fox"}
ENDLESS = PROMPT | SAMPLED | {"ignore_eos": True}
WORD = {"type": "string", "minLength": 3, "maxLength": 6}
SCHEMA = {"type": "object", "properties": {"a": WORD}, "required": ["a"]}
ASKED = [{"role": "user", "content": QUESTION}]
PATIENT = ["--health-check-timeout-secs", 100]
DRAINING = (503, '{"error": {"code": "draining", "message": "the server is draining"}}')
FULL = (429, '{"error": {"code": "queue_full", "message": "the queue is full"}}')
TOKENS = ("iteration_tokens_total", "iteration_tokens")  # promtool objects to vLLM's name.
ASKS = {
    COMPLETIONS: ENDLESS,
    CHAT: {"messages": ASKED, "tools": [WEATHER], "n": 2},
    RESPONSES: {"input": QUESTION, "tools": [{"type": "function", **WEATHER["function"]}]},
    MESSAGES: {
        "messages": ASKED,
        "max_tokens": 50,
        "thinking": {"type": "enabled", "budget_tokens": 40},
        "tools": [{"name": "weather", "input_schema": CITY}],
    },
}


def reply_of(server, path, body, headers=KEY):
    """Its status, type and text. A salt of its own keeps `cached_tokens` at 0."""
    response = server.request(path, {"cache_salt": uuid.uuid4().hex} | body, headers)
    return response.status, response.headers["Content-Type"], by_choice(response.read().decode())


@pytest.fixture(scope="module")
def wired(server):
    with FaultyLink(server) as first, FaultyLink(server) as second:
        flags = [*PATIENT, "--api-key", *KEYS, "--max-resumptions", 2]
        with Front([first.url, second.url], *flags) as front:
            yield front, [first, second]


@pytest.fixture
def links(wired, server):
    yield wired[1]
    if any(link.port != server.port for link in wired[1]):
        rewire(*wired, server)
    for link in wired[1]:
        link.gate.set()
        link.mend(server)
    settle(wired[0], up=2)


@pytest.fixture
def front(wired, links):
    return wired[0]


def settle(front, up):
    """Waits until the front has seen what has become of the replicas."""
    wait_for(lambda: front.metric("replica_up") == up)


def rewire(front, links, replica):
    """The front learns of another model as it would after a restart."""
    for link in links:
        link.health = DRAINING
    settle(front, up=0)
    for link in links:
        link.mend(replica)
    settle(front, up=2)


def break_after(links, frames):
    for link in links:
        link.frames = frames


def hold(links):
    """Stops the next reply after three outputs. The function that it gives says on which link."""
    break_after(links, 3)
    for link in links:
        link.gate.clear()
        link.stopped.clear()

    def holder():
        [held] = wait_for(lambda: [link for link in links if link.stopped.is_set()])
        [other] = [link for link in links if link is not held]
        other.frames = None
        return held, other

    return holder


@contextlib.contextmanager
def meanwhile(*call):
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(*call)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize(
    "body",
    [
        ENDLESS | {"presence_penalty": 1.5, "repetition_penalty": 1.3, "logprobs": 2},
        ENDLESS | {"prompt": ["Hello", "The fox"], "n": 2, "max_tokens": 5},
        ENDLESS | {"prompt": CORPUS[:200], "n": 2, "max_tokens": 3},
        ENDLESS | {"echo": True, "logprobs": 1, "prompt_logprobs": 1, "n": 2, "max_tokens": 4},
        ENDLESS | {"echo": True, "logprobs": 1, "n": 3, "max_tokens": 0},
        ENDLESS | {"n": 3, "resume_token_ids": [[40, 41], None, []], "max_tokens": 6},
        PROMPT | SAMPLED | {"min_tokens": 6, "logit_bias": {1: 100}},
        PROMPT | SAMPLED | {"structured_outputs": {"json": SCHEMA}, "max_tokens": 60},
        SAMPLED | {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "n": 2},
        SAMPLED
        | {"messages": HELLO, "tools": [tool("f", SCHEMA)], "tool_choice": named("f")}
        | {"max_tokens": 90},
    ],
    ids=[
        "penalties",
        "prompts",
        "cached",
        "echo",
        "score",
        "resumed",
        "min",
        "schema",
        "chat",
        "call",
    ],
)
def test_a_reply_that_breaks_after_every_token_is_unchanged(server, front, links, body, stream):
    path = CHAT if "messages" in body else COMPLETIONS
    body = body | {"stream": stream, "return_token_ids": True}
    body |= {"stream_options": {"include_usage": True}} if stream else {}
    expected = reply_of(server, path, body)
    assert expected[0] == 200
    assert reply_of(front, path, body) == expected
    before = front.metric("resumptions_total", reason="died")
    break_after(links, 1)
    assert reply_of(front, path, body) == expected
    resumptions = sum(len(link.orders) for link in links) - 2
    assert front.metric("resumptions_total", reason="died") - before == resumptions >= 2


def test_a_stop_string_that_spans_the_breaks(server, front, links):
    words = server.json("/tokenize", {"prompt": "the quick brown fox sleep in the sun"})["tokens"]
    words = dict.fromkeys(words[1:], 100)
    body = ENDLESS | {"logit_bias": words, "return_token_ids": True}
    tokens = server.complete(**body)["choices"][0]["token_ids"]
    body |= {"stop": server.json("/detokenize", {"tokens": tokens[6:10]})["prompt"], "stream": True}
    break_after(links, 1)
    reply = reply_of(front, COMPLETIONS, body)
    assert reply == reply_of(server, COMPLETIONS, body)
    assert '"finish_reason":"stop"' in reply[2]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_reasoning_and_calls_keep_their_ids_and_dates(forecaster, front, links, path):
    rewire(front, links, forecaster)
    break_after(links, 1)
    for stream in (True, False):
        links[0].delays = [1.05] if stream and path != MESSAGES else []
        body = ASKS[path] | {"stream": stream}
        reply = reply_of(front, path, body)
        assert reply == reply_of(forecaster, path, body)
        assert all(word in reply[2] for word in ("Hmm", "weather", "<call_0>"))
    assert sum(len(link.orders) for link in links) > 16


def test_the_front_keeps_the_responses(forecaster, front, links):
    rewire(front, links, forecaster)
    break_after(links, 2)
    other = {"x-api-key": KEYS[1]}

    def converse(server):
        salt = {"cache_salt": uuid.uuid4().hex}
        first = server.json(RESPONSES, ASKS[RESPONSES] | salt, KEY)
        place = f"{RESPONSES}/{first['id']}"
        assert server.json(place, headers=KEY) == first
        server.json(place, headers=other, status=404)
        result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"]}
        result |= {"output": "sunny"}
        body = ASKS[RESPONSES] | {"previous_response_id": first["id"], "input": [result]}
        references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
        # The calls' ids reach no prompt here, so these count the same tokens on both servers.
        replies = [
            reply_of(server, RESPONSES, body),
            reply_of(server, RESPONSES, ASKS[RESPONSES] | {"input": [*ASKED, *references, result]}),
            reply_of(server, RESPONSES, body, other),
        ]
        with server.connect() as connection:
            connection.sendall(http_bytes("DELETE", place, headers=KEY))
            assert Response(connection).json()["deleted"]
        return [*replies, reply_of(server, RESPONSES, body)]

    replies = converse(front)
    assert replies == converse(forecaster)
    assert [status for status, _, _ in replies] == [200, 200, 400, 400]
    assert json.loads(replies[0][2])["output"][-1]["content"][0]["text"] == ANSWER


def test_a_request_with_no_seed_is_drawn_as_one_server_would(tiny_model):
    body = {"prompt": ["Hello", "Hello"], "temperature": 1, "max_tokens": 6, "ignore_eos": True}
    with (
        Server(tiny_model, "--seed", 5, processes=0) as replica,
        FaultyLink(replica) as link,
        Front([link.url], *PATIENT, "--seed", 5) as front,
    ):
        link.frames = 1
        replies = [reply_of(front, COMPLETIONS, body) for _ in range(2)]
        assert replies == [reply_of(replica, COMPLETIONS, body) for _ in range(2)]
    assert len({each["text"] for *_, text in replies for each in json.loads(text)["choices"]}) == 4


@pytest.mark.parametrize("path", ASKS)
def test_a_request_that_gets_nowhere_is_given_up(forecaster, front, links, path):
    rewire(front, links, forecaster)
    break_after(links, 0)
    response = front.request(path, ASKS[path], KEY)
    assert (response.status, response.headers["X-Should-Retry"]) == (500, "false")
    assert "--max-resumptions is 2" in response.json()["error"]["message"]
    assert sum(len(link.orders) for link in links) == 3

    holder = hold(links)
    response = front.request(path, ASKS[path] | {"stream": True}, KEY)
    held, other = holder()
    break_after(links, 0)
    other.gate.set()
    held.health = (503, "{}")
    if path in (COMPLETIONS, CHAT):
        *chunks, last = response.events()
        assert (len(chunks), last["error"]["code"]) == (3, "too_many_resumptions")
    elif path == MESSAGES:
        first, *_, last = named_events(response)
        assert (first["type"], last["error"]["type"]) == ("message_start", "api_error")
    else:
        first, *_, error, last = events = named_events(response)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert (error["code"], last["response"]["status"]) == ("too_many_resumptions", "failed")
        assert last["response"]["id"] == first["response"]["id"]


def test_a_request_leaves_a_replica_that_drains(server, front, links):
    before = front.metric("resumptions_total", reason="drained")
    holder = hold(links)
    with meanwhile(reply_of, front, COMPLETIONS, ENDLESS) as reply:
        holder()[0].health = DRAINING
        assert reply.result() == reply_of(server, COMPLETIONS, ENDLESS)
    assert front.metric("resumptions_total", reason="drained") == before + 1


def test_it_stays_if_the_other_has_another_model(server, forecaster, front, links):
    holder = hold(links)
    body = ENDLESS | {"stream": True}
    with front.request(COMPLETIONS, body, KEY) as response:
        events = response.events()
        chunks = [next(events)]
        held, other = holder()
        other.health = DRAINING
        settle(front, up=1)
        held.health = DRAINING
        settle(front, up=0)
        other.mend(forecaster)
        settle(front, up=1)
        held.gate.set()
        chunks += events
    alone = server.request(COMPLETIONS, body).events()
    assert [each["choices"] for each in chunks] == [each["choices"] for each in alone]
    assert other.orders == []


def test_a_request_waits_for_a_replica(server, front, links):
    for link in links:
        link.health = DRAINING
    settle(front, up=0)
    assert front.json("/health", status=503)["error"]["code"] == "no_replica"
    front.json("/v1/models", headers=KEY, status=503)
    with meanwhile(reply_of, front, COMPLETIONS, ENDLESS) as reply:
        wait_for(lambda: front.json("/load") == {"server_load": 1})
        links[1].health = None
        assert reply.result() == reply_of(server, COMPLETIONS, ENDLESS)


def test_but_not_for_ever():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with Front([url], "--max-replica-wait", 0.2, ready=False) as front:
            assert front.json("/health", status=503)["error"]["code"] == "loading"
            assert front.json(COMPLETIONS, ENDLESS, status=503)["error"]["code"] == "no_replica"
            error = front.json(MESSAGES, ASKS[MESSAGES], status=503)["error"]
            assert (error["type"], "0.2 s" in error["message"]) == ("overloaded_error", True)


def test_a_full_replica_is_passed_over(front, links):
    links[0].refusal = FULL
    for prompt in ("One", "Two"):
        front.json(COMPLETIONS, ENDLESS | {"prompt": prompt}, KEY)
    links[1].refusal = FULL
    response = front.request(COMPLETIONS, ENDLESS, KEY)
    assert (response.status, response.headers["Retry-After"]) == (429, "1")
    assert response.json()["error"]["code"] == "queue_full"


def test_a_request_goes_to_its_prefix_unless_that_replica_is_busy(front, links):
    def sent():
        return sorted(len(link.orders) for link in links)

    bodies = [ENDLESS | {"prompt": f"{word} {CORPUS[:400]}"} for word in ("Ant", "Bee")]
    for body in bodies:
        front.json(COMPLETIONS, body, KEY)
    assert sent() == [1, 1]
    for tail in ("a", "b", "c"):
        front.json(COMPLETIONS, bodies[0] | {"prompt": bodies[0]["prompt"] + tail * 70}, KEY)
    assert sent() == [1, 4]

    hold(links)
    with contextlib.ExitStack() as streams:
        for _ in range(5):
            streams.enter_context(front.request(COMPLETIONS, bodies[0] | {"stream": True}, KEY))
        assert sent() == [2, 8]
    wait_for(lambda: front.metric("replica_open_requests") == 0)


def test_keys_share_no_cache_though_the_replicas_see_one(front):
    def cached(key):
        body = ENDLESS | {"prompt": f"Keys {CORPUS[:200]}"}
        usage = front.json(COMPLETIONS, body, {"x-api-key": key})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(key) for key in (*KEYS, *KEYS)] == [False, False, True, True]


def test_nor_do_the_keys_of_two_fronts(server):
    def cached(key):
        with Front([server.url], *PATIENT, "--api-key", key) as front:
            body = ENDLESS | {"prompt": f"Fronts {CORPUS[:200]}"}
            usage = front.json(COMPLETIONS, body, {"x-api-key": key})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(key) for key in (*KEYS, KEYS[0])] == [False, False, True]


def test_other_routes_and_refusals_are_the_servers(forecaster, front, links):
    rewire(front, links, forecaster)
    for path, body, headers in [
        ("/v1/models", None, KEY),
        ("/v1/models/tiny", None, KEY),
        ("/v1/models/a%20b#c", None, KEY),
        ("/v1/models/../../version", None, KEY),
        ("/version", None, KEY),
        ("/server_info", None, KEY),
        ("/tokenize", PROMPT, KEY),
        ("/tokenize", {"prompt": 1}, KEY),
        ("/v1/messages/count_tokens", {"messages": ASKED}, KEY),
        ("/health", None, {}),
        ("/nowhere", None, KEY),
        (COMPLETIONS, None, KEY),
        (COMPLETIONS, PROMPT, {}),
        (COMPLETIONS, PROMPT, {"Origin": "https://example.com"}),
        (COMPLETIONS, b"{", KEY),
        (COMPLETIONS, [1], KEY),
        (COMPLETIONS, PROMPT | {"model": "other"}, KEY),
        (COMPLETIONS, PROMPT | {"n": -1, "stream": True}, KEY),
        (COMPLETIONS, PROMPT | {"max_tokens": 9999}, KEY),
        (COMPLETIONS, b"", KEY | {"Content-Length": 17 << 20}),
        (RESPONSES, {"input": [1, {"id": 2}], "previous_response_id": 3}, KEY),
        (MESSAGES, {"messages": ASKED, "max_tokens": "many"}, KEY),
        (MESSAGES, {"messages": ASKED}, {}),
    ]:
        ours, theirs = (each.request(path, body, headers) for each in (front, forecaster))
        assert (ours.status, ours.read()) == (theirs.status, theirs.read()), (path, body)
    front.json(RELAY, b"order", KEY, status=404)
    reply = front.json(COMPLETIONS, ENDLESS, KEY | {"X-Request-Id": "mine"})
    assert reply["id"] == "cmpl-mine"
    front.wait_for_log(r"request mine: /v1/completions 200 in \S+ s; tokens: .* 12 generated; rep")


def test_a_replica_refuses_a_spoilt_order(server, front, links):
    break_after(links, 2)
    reply_of(front, COMPLETIONS, ENDLESS | {"logprobs": 1, "n": 2, "max_tokens": 2})
    first, *_, order = sorted((each for link in links for each in link.orders), key=len)
    spoilt = [order[:size] for size in range(0, len(order), 7)]
    for at in range(len(first), len(order)):
        spoilt += [order[:at] + bytes([byte]) + order[at + 1 :] for byte in (2, 0xFF)]
    statuses = set()
    for each in spoilt:
        response = server.request(RELAY, each)
        response.read()
        statuses.add(response.status)
    assert statuses == {200, 400, 503}  # Another text is valid, and another model is a 503.


def test_the_largest_body_is_resumed(server, front, links):
    body = ENDLESS | {"max_tokens": 2, "cache_salt": "large", "padding": ""}
    body["padding"] = "x" * ((16 << 20) - len(json.dumps(body)))
    break_after(links, 1)
    assert reply_of(front, COMPLETIONS, body) == reply_of(server, COMPLETIONS, body)
    assert [len(order) > 16 << 20 for link in links for order in link.orders] == [True] * 2


def test_a_replica_that_wants_a_key_is_named(forecaster):
    with Front([forecaster.url + "/v1/"], *PATIENT) as front:
        assert "--api-key" in front.json(COMPLETIONS, ENDLESS, status=502)["error"]["message"]


def test_a_slow_reader_gets_all_of_a_large_stream(server):
    body = SAMPLED | {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "stream": True}
    body |= {"n": 32, "max_tokens": 200, "ignore_eos": True}
    with Front([server.url], *PATIENT) as front, socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.connect(("127.0.0.1", front.port))
        counts = [server.metric("generation_tokens_total")]
        connection.sendall(http_bytes("POST", CHAT, body))
        response = Response(connection)

        def at_rest():  # The reply is larger than the sockets' buffers.
            counts.append(server.metric("generation_tokens_total"))
            return counts[0] < counts[-1] and counts[-10:] == [counts[-1]] * 10

        wait_for(at_rest)
        assert response.read().count(b'"top_logprobs"') == 32 * 200
        assert front.metric("resumptions_total") == 0


def test_a_request_that_fails_everywhere_gets_its_own_error(tmp_path):
    model = write_llama(tmp_path, edit=spoil_with_nan)
    with Server(model, processes=0) as replica, Front([replica.url], *PATIENT) as front:
        for stream in (False, True):
            body = {"prompt": [8, 9], "stream": stream}
            assert reply_of(front, COMPLETIONS, body) == reply_of(replica, COMPLETIONS, body)


def interrupt(front, server, sent, reason):
    """Signals a replica in the midst of a stream, and gives its process."""
    body = ENDLESS | {"max_tokens": 1000, "stream": True, "return_token_ids": True}
    expected = [chunk["choices"] for chunk in server.request(COMPLETIONS, body).events()]
    before = front.metric("resumptions_total", reason=reason)
    for _ in range(30):  # The answer may be finished before the signal comes.
        settle(front, up=2)
        name = uuid.uuid4().hex
        front.json(COMPLETIONS, ENDLESS, {"X-Request-Id": name})
        last = int(front.wait_for_log(rf"request {name}: .*replica (\d)")[1])
        victim = front.replica(1 - last)  # With no prefix to go by, they take turns.
        restarts = front.metric("replica_restarts_total")
        events = front.request(COMPLETIONS, body).events()
        chunks = [next(events)]
        victim.send_signal(sent)
        assert [chunk["choices"] for chunk in [*chunks, *events]] == expected
        if front.metric("resumptions_total", reason=reason) > before:
            return victim
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
        wait_for(lambda restarts=restarts: front.metric("replica_restarts_total") > restarts)
    raise AssertionError("no stream was interrupted")


def test_replicas_are_killed_and_stopped_and_come_back(server, tiny_model):
    flags = ["-dp", 2, "--dtype", "float32", "--served-model-name", "tiny", "--step-timeout", 8]
    flags += ["--health-check-timeout-secs", 2, "--max-resumptions", 9]
    with Front(tiny_model, *flags) as front:
        for sent, reason in [(signal.SIGKILL, "died"), (signal.SIGSTOP, "hung")]:
            victim = interrupt(front, server, sent, reason)
            wait_for(lambda victim=victim: not victim.is_running())
        settle(front, up=2)
        assert front.metric("replica_restarts_total") >= 2
        replicas = [front.replica(index) for index in range(2)]
        os.kill(front.process.pid, signal.SIGKILL)
        wait_for(lambda: not any(map(alive, replicas)))


class SecureFront(SecureServer, Front):
    pass


def test_replicas_share_one_secure_port_and_its_drain(server, tiny_model, pem):  # noqa: F811
    flags = ["-dp", 2, "-tp", 2, "--dtype", "float32", "--served-model-name", "tiny", *PATIENT]
    flags += ["--ssl-certfile", pem / "whole.pem", "--api-key", *KEYS, "--metrics-prefix", "vllm:"]
    with SecureFront(tiny_model, pem, *flags, "--allowed-origins", "https://example.com") as front:
        expected = reply_of(server, COMPLETIONS, ENDLESS)
        assert [reply_of(front, COMPLETIONS, ENDLESS) for _ in range(2)] == [expected] * 2
        with front.request(COMPLETIONS, ENDLESS, {"Origin": "https://example.com"}) as response:
            allowed = response.headers["Access-Control-Allow-Origin"]
            assert (response.status, allowed) == (401, "https://example.com")

        page = front.request("/metrics").read().decode()
        promtool("check", "metrics", stdin=page.replace("vllm:", "lockstep_").replace(*TOKENS))
        tokens = re.findall(r'^vllm:generation_tokens_total.*engine="(\d)".* (\d+)$', page, re.M)
        assert tokens == [("0", "12"), ("1", "12")]
        assert 'vllm:resumptions_total{reason="died"} 0' in page

        # Even with the clients' key, nobody gets past the front.
        port = int(front.wait_for_log(r"replica 0 is up, at http://127.0.0.1:(\d+)")[1])
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(http_bytes("POST", COMPLETIONS, ENDLESS, KEY))
            assert Response(connection).status == 401

        replicas = [front.replica(index) for index in range(2)]
        for replica in replicas:
            replica.suspend()
        with meanwhile(reply_of, front, COMPLETIONS, ENDLESS) as reply:
            wait_for(lambda: front.json("/load") == {"server_load": 1})
            front.process.terminate()
            front.wait_for_log("draining")
            assert front.json(COMPLETIONS, ENDLESS, KEY, status=503)["error"]["code"] == "draining"
            for replica in replicas:
                replica.resume()
            assert reply.result() == expected
        assert front.wait() == 0
        assert not any(map(alive, replicas))


@pytest.mark.parametrize(
    ("words", "processes", "message"),
    [
        ("serve /no/model -dp 2 --port 0", 0, "before it had loaded the model"),
        ("serve . -dp 2 -tp 2 --device cuda:0,1,2", 0, "2 replicas of 2 rank(s) need 4"),
        ("serve . -dp 2", 2, "cannot run under a launcher"),
        ("serve . -dp 2 -pp 2 --device cuda:0,1,2", 0, "2 replicas of 2 rank(s) need 4"),
        ("generate . -p Hello -dp 2", 0, "--data-parallel-size is a flag of `lockstep serve`"),
        ("route", 0, "--worker-urls is required"),
        ("route --worker-urls localhost:1", 0, "such as http://node1:8000"),
        ("route --worker-urls http://localhost:1 http://localhost:1/v1", 0, "twice"),
        ("route --worker-urls http://localhost:1 --max-resumptions -1", 0, "--max-resumptions"),
    ],
)
def test_what_cannot_work_is_refused_by_name(words, processes, message):
    assert message in lockstep(*words.split(), processes=processes, status=2).stderr
