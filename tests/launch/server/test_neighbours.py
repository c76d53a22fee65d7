"""What one client asks for, or leaves undone, is not the other clients' loss."""

import contextlib
import resource
import socket

import pytest

from tests.launch.server.bodies import CHAT, COMPLETIONS, EXACT, HELLO, random_prompt, token_ids
from tests.support.server import Response, Server, http_bytes, wait_for

MIB = 1 << 20
SHORT = {"prompt": [8, 9, 10], "max_tokens": 2, **EXACT}
WORDY = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "seed": 1}
NO_END = {"logit_bias": {"1": -100}}  # Unlike `ignore_eos`, it does not tell how long a reply is.


@pytest.fixture(scope="module")
def shared(tiny_model):
    flags = ["--max-num-batched-tokens", 256, "--max-total-reply-bytes", "8M"]
    with Server(tiny_model, *flags, "--num-blocks", 20_000, processes=0) as running:
        yield running


def finished(server):
    """How many choices have ended by themselves."""
    return server.metric("request_success_total", finished_reason="length")


def wait_until_idle(server):
    wait_for(lambda: server.metric("num_requests_running") == 0)


def send_unread(server, body):
    """The kernel keeps little of the reply, so the server soon has to."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(http_bytes("POST", CHAT if "messages" in body else COMPLETIONS, body))
    return connection


def wait_until_paused(server):
    """Returns once a whole request has run, and nothing else has beside it."""

    def alone():
        before = server.metric("generation_tokens_total")
        server.complete(**SHORT)
        return server.metric("generation_tokens_total") - before == SHORT["max_tokens"]

    wait_for(lambda: server.metric("num_requests_running") > 0)
    wait_for(alone)


@pytest.mark.parametrize("many", [{"prompt": [5], "n": 256}, {"prompt": [[5]] * 600}])
def test_a_request_with_many_choices_shares_the_seats(shared, many):
    wait_until_idle(shared)
    alone, before = shared.complete(**SHORT), finished(shared)
    with shared.send(COMPLETIONS, many | {"max_tokens": 1000, "ignore_eos": True, "priority": -9}):
        wait_for(lambda: shared.metric("num_requests_running") >= 256)
        assert shared.complete(**SHORT)["choices"] == alone["choices"]
        assert finished(shared) == before + 1


def test_a_short_prompt_does_not_wait_for_long_ones(shared):
    wait_until_idle(shared)
    before = finished(shared)
    with contextlib.ExitStack() as stack:
        for seed in range(8):
            body = {"prompt": random_prompt(seed, 8000), "max_tokens": 1, "stream": True}
            stack.enter_context(shared.request(COMPLETIONS, body | {"ignore_eos": True}))
        shared.complete(**SHORT)
        assert finished(shared) - before < 8


def test_with_that_policy_a_priority_displaces_running_work(tiny_model):
    flags = ["--max-num-seqs", 1, "--scheduling-policy", "priority"]
    body = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with Server(tiny_model, *flags) as server, server.request(COMPLETIONS, body) as running:
        next(running.events())
        server.complete(**SHORT, priority=-1)
        assert finished(server) == 1


def test_an_unread_stream_pauses_and_then_goes_on_as_it_would_have(shared):
    wait_until_idle(shared)
    body = WORDY | {"n": 8, "max_tokens": 1500, "ignore_eos": True, "return_token_ids": True}
    before = shared.metric("generation_tokens_total")
    with send_unread(shared, body | {"stream": True}) as connection:
        wait_until_paused(shared)
        assert shared.metric("generation_tokens_total") - before < 8 * 1500 * 0.75
        chunks = list(Response(connection).events())
    whole = shared.complete(**body | {"logprobs": False, "top_logprobs": 0})
    for choice in whole["choices"]:
        own = [chunk for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        assert token_ids(own) == choice["token_ids"]


def test_the_prompts_of_an_unread_stream_that_have_yet_to_start_pause_too(shared):
    wait_until_idle(shared)
    before = finished(shared)
    prompts = [random_prompt(seed, 100) for seed in range(500)]
    body = {"prompt": prompts, "max_tokens": 1, "ignore_eos": True, "echo": True, "logprobs": 20}
    with send_unread(shared, body | {"stream": True}) as connection:
        wait_for(lambda: finished(shared) > before)
        wait_for(lambda: shared.metric("num_requests_waiting") == 0)
        assert finished(shared) - before < 400
        assert len(list(Response(connection).events())) == 500


def test_a_reply_that_outgrows_its_budget_fails_alone(shared):
    error = shared.json(CHAT, WORDY | NO_END | {"n": 1024, "max_tokens": 150}, status=400)["error"]
    assert (error["code"], "268435456" in error["message"]) == ("reply_too_large", True)
    assert shared.complete(**SHORT)["choices"]
    wait_until_idle(shared)


def test_large_replies_share_a_budget_that_small_ones_do_not(shared):
    large = WORDY | NO_END | {"n": 64, "max_tokens": 150}
    with send_unread(shared, large) as connection:
        unread = Response(connection)
        refused = shared.request(CHAT, large)
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert "--max-total-reply-bytes" in refused.json()["error"]["message"]
        assert shared.complete(**SHORT)["choices"]
        assert len(unread.json()["choices"]) == 64
    wait_for(lambda: shared.request(CHAT, large | {"n": 2}).status == 200)


def test_running_out_of_memory_fails_one_request(tiny_model):
    with Server(tiny_model, "--num-blocks", 4096, processes=0) as server:
        large = WORDY | NO_END | {"n": 512, "max_tokens": 150}
        server.complete(**large | {"max_tokens": 2})  # So that every thread has its memory.
        (rank,) = server.ranks
        rank.rlimit(resource.RLIMIT_DATA, (rank.memory_info().data + 100 * MIB,) * 2)
        assert server.json(CHAT, large, status=503)["error"]["code"] == "out_of_memory"
        assert server.complete(**SHORT)["choices"]


def test_abandoned_compiles_stop_and_others_wait_for_none_of_them(shared):
    def regex(pattern):
        return {"prompt": [5], "max_tokens": 3, "structured_outputs": {"regex": pattern}}

    shared.complete(**regex("[ab]+"))
    with contextlib.ExitStack() as stack:
        for index in range(32):
            headers = {"X-Request-Id": f"heavy-{index}"}
            stack.enter_context(shared.send(COMPLETIONS, regex(f".*a.{{{20 + index}}}"), headers))
        assert shared.complete(**regex("[ab]+"))["choices"]
        assert shared.complete(**regex("[cd]+"))["choices"]
        assert shared.log.count("request heavy-") < 16
    wait_for(lambda: shared.log.count("request heavy-") == 32)
    assert sum("heavy-" in line and "cancelled" in line for line in shared.log.splitlines()) > 16
