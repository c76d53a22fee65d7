"""The admin routes, on a server and behind a front. A fresh server gives the expected answers."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.launch.server.bodies import COMPLETIONS
from tests.support.checkpoints import write_llama
from tests.support.front import Front
from tests.support.loras import write_lora
from tests.support.program import lockstep
from tests.support.server import Server, wait_for

ADMIN = {"Authorization": "Bearer admin"}
CLIENT = {"Authorization": "Bearer client"}
FLAGS = ["--served-model-name", "tiny", "--enable-lora", "--num-blocks", 256]
KEYS = ["--api-key", "client", "--admin-key", "admin"]
ASK = {"prompt": "The quick brown fox", "max_tokens": 6, "seed": 1, "logprobs": 0}
UPDATE, LOAD, UNLOAD = (
    "/update_weights_from_disk",
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
)
POSTS = ["/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache", UPDATE, LOAD, UNLOAD]
ROUTES = [(path, {}) for path in POSTS] + [("/is_paused", None), ("/is_sleeping", None)]


def admin(server, path, status=200, **body):
    response = server.request(path, None if path.startswith("/is_") else body or b"", ADMIN)
    reply = response.json() if "json" in response.headers["Content-Type"] else response.read()
    assert response.status == status, reply
    return reply


def answer(server, **body):
    return server.json(COMPLETIONS, ASK | body, CLIENT)["choices"][0]


def answers(front, **body):
    """From each replica in turn, since no prefix is shared across salts."""
    return [answer(front, cache_salt=os.urandom(8).hex(), **body) for _ in range(4)]


@pytest.fixture(scope="module")
def later(tmp_path_factory, tiny_model):
    """Other weights and an adapter, and what a server that starts with them answers."""
    folder = write_llama(tmp_path_factory.mktemp("later"), seed=5)
    adapter = write_lora(tmp_path_factory.mktemp("adapter"), tiny_model)
    with Server(folder, *FLAGS, "--lora-modules", f"a={adapter}", processes=0) as fresh:
        return folder, adapter, answer(fresh), answer(fresh, model="a")


@pytest.fixture(scope="module", params=["server", "front"])
def guarded(request, tiny_model):
    kind, more = (Server, []) if request.param == "server" else (Front, ["-dp", 2])
    with kind(tiny_model, *FLAGS, *KEYS, *more) as running:
        yield running


@pytest.mark.parametrize(("path", "body"), ROUTES)
def test_only_the_admin_key_opens_a_route(guarded, server, path, body):
    assert "--admin-key" in server.json(path, body, ADMIN, status=404)["error"]["message"]
    for headers in (None, CLIENT, {"Authorization": "Bearer "}, {"X-Api-Key": "client"}):
        assert guarded.json(path, body, headers, 401)["error"]["code"] == "invalid_admin_key"
    guarded.json(path, {} if body is None else None, ADMIN, status=405)


def test_the_admin_key_is_no_api_key(guarded, tiny_model):
    guarded.json(COMPLETIONS, ASK, ADMIN, status=401)
    same = lockstep(
        "serve", tiny_model, "--api-key", "k", env={"LOCKSTEP_ADMIN_KEY": "k"}, status=2
    )
    assert "is also an --api-key" in same.stderr
    assert "is empty" in lockstep("serve", tiny_model, "--admin-key", "", status=2).stderr


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/pause?mode=later", {}, "abort, wait, keep"),
        ("/sleep?levle=2", {}, "it has level, mode"),
        ("/sleep?level=3", {}, "0, 1, 2"),
        ("/sleep", {"level": 2}, "in the query"),
        ("/wake_up?tags=all", {}, "weights, kv_cache"),
        (UPDATE, {"folder": "a"}, "model_path"),
        (UPDATE, {"model_path": "/no/such/folder"}, "/no/such/folder"),
        (LOAD, {"lora_name": "a"}, "lora_path"),
        (LOAD, {"lora_name": "a", "lora_path": "/no/such/folder"}, "/no/such/folder"),
    ],
)
def test_a_bad_command_changes_nothing(guarded, path, body, words):
    before = answer(guarded)
    assert words in admin(guarded, path, 400, **body)["error"]["message"]
    assert answers(guarded) == [before] * 4


@pytest.mark.parametrize(
    ("stop", "ask", "go"),
    [("/pause?mode=keep", "is_paused", "/resume"), ("/sleep", "is_sleeping", "/wake_up")],
)
def test_requests_wait_while_it_is_stopped(guarded, stop, ask, go):
    before = answer(guarded)
    admin(guarded, stop)
    assert admin(guarded, f"/{ask}") == {ask: True}
    guarded.json("/health")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(answer, guarded)
        wait_for(lambda: guarded.json("/load")["server_load"] == 1)
        admin(guarded, "/reset_prefix_cache")
        assert not waiting.done()
        admin(guarded, go)
        assert waiting.result() == before
    assert admin(guarded, f"/{ask}") == {ask: False}


@pytest.mark.parametrize("more", [{}, {"echo": True, "n": 2}])
def test_an_aborted_completion_says_so(guarded, more):
    admin(guarded, "/pause")
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    with ThreadPoolExecutor(2) as pool:
        completion = pool.submit(answer, guarded, **more)
        message = pool.submit(guarded.json, "/v1/messages", chat, CLIENT, 503)
        wait_for(
            lambda: admin(guarded, "/pause?mode=abort") and completion.done() and message.done()
        )
    admin(guarded, "/resume")
    assert completion.result()["finish_reason"] == "abort"
    assert "paused" in message.result()["error"]["message"]


def test_weights_and_adapters_change_while_it_serves(guarded, later, tiny_model):
    folder, adapter, plain, adapted = later
    before = answer(guarded)
    assert before != plain != adapted
    assert b"added" in admin(guarded, LOAD, lora_name="a", lora_path=str(adapter))
    assert admin(guarded, UPDATE, model_path=str(folder))["success"]
    assert (answers(guarded), answers(guarded, model="a")) == ([plain] * 4, [adapted] * 4)
    assert b"removed" in admin(guarded, UNLOAD, lora_name="a")
    admin(guarded, UNLOAD, 404, lora_name="a")
    guarded.json(COMPLETIONS, ASK | {"model": "a"}, CLIENT, status=404)
    admin(guarded, UPDATE, model_path=str(tiny_model))
    assert answers(guarded) == [before] * 4


def restart(front, *indices):
    restarts = front.metric("replica_restarts_total")
    for index in indices:
        front.replica(index).kill()
    wait_for(lambda: front.metric("replica_restarts_total") == restarts + len(indices))


def test_a_replica_that_restarts_catches_up_first(later, tiny_model, tmp_path):
    folder, adapter, plain, adapted = later
    copy = shutil.copytree(folder, tmp_path / "step")
    with Front(tiny_model, *FLAGS, *KEYS, "-dp", 2) as front:
        admin(front, UPDATE, model_path=str(copy))
        admin(front, LOAD, lora_name="gone", lora_path=str(adapter))
        admin(front, LOAD, lora_name="a", lora_path=str(adapter))
        admin(front, UNLOAD, lora_name="gone")
        restart(front, 0, 1)
        assert answers(front) == [plain] * 4
        wait_for(lambda: front.metric("replica_up") == 2)
        assert answers(front, model="a") == [adapted] * 4

        shutil.rmtree(copy)
        write_llama(copy, seed=6)
        restart(front, 1)
        front.wait_for_log(
            "replica 1 cannot catch up on /update_weights_from_disk: .* other weights"
        )
        assert answers(front) == [plain] * 4
        assert front.metric("replica_up") == 1
        admin(front, UPDATE, model_path=str(folder))
        wait_for(lambda: front.metric("replica_up") == 2)
        assert answers(front) == [plain] * 4


def test_a_worker_that_refuses_a_change_is_named_and_left_out(later, tiny_model):
    folder, _, plain, _ = later
    with (
        Server(tiny_model, *FLAGS, *KEYS, processes=0) as good,
        Server(tiny_model, *FLAGS, "--admin-key", "another", processes=0) as odd,
        Front([good.url, odd.url], *KEYS) as front,
    ):
        error = admin(front, UPDATE, 502, model_path=str(folder))["error"]["message"]
        assert "replica 1 has not" in error
        assert answers(front) == [plain] * 4


@pytest.mark.parametrize(("stop", "reason"), [("/pause", "length"), ("/sleep", "abort")])
def test_a_stopped_engine_does_not_hold_up_a_drain(tiny_model, stop, reason):
    with Server(tiny_model, *FLAGS, *KEYS, processes=0) as server, ThreadPoolExecutor(1) as pool:
        admin(server, stop)
        waiting = pool.submit(answer, server, ignore_eos=True)
        wait_for(lambda: server.json("/load")["server_load"] == 1)
        server.process.send_signal(signal.SIGTERM)
        assert (waiting.result()["finish_reason"], server.wait()) == (reason, 0)
