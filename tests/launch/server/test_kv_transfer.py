"""Prefill on one server and decode on another, asked for as vLLM's proxies do."""

import json
import socket
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import numpy as np
import pytest

from tests.support.loras import modules_flag, write_lora
from tests.support.program import command
from tests.support.server import PATIENCE, Server, wait_for

KEYS = ("first", "second")
ASK = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
ASK |= {"remote_block_ids": None, "remote_host": None, "remote_port": None}
FLAGS = ("--max-model-len", 512, "--num-blocks", 128, "--api-key", *KEYS)
_seeds = count()


def role(name, peers=(), policy="recompute", **extra):
    config = {"kv_connector": "NixlConnector", "kv_role": name, "kv_load_failure_policy": policy}
    config |= {"kv_buffer_size": 200_000, "kv_connector_extra_config": {"peers": peers, **extra}}
    return "--kv-transfer-config", json.dumps(config)


class Peer(ThreadingHTTPServer):
    """Stands between the servers, and answers as `respond(handler)` says."""

    def __init__(self):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(handler):  # noqa: N805
                self.respond(handler)

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.respond = lambda handler: reply(handler, 404)
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def handle_error(self, *_):
        """The other side hangs up on some replies."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def reply(handler, status, body=b"", **headers):
    handler.send_response(status)
    for name, value in {"Content-Length": len(body), **headers}.items():
        handler.send_header(name, str(value))
    handler.end_headers()
    handler.wfile.write(body)


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return modules_flag(tuned=write_lora(tmp_path_factory.mktemp("lora") / "tuned", tiny_model))


@pytest.fixture(scope="module")
def alone(tiny_model, adapter):
    with Server(tiny_model, *FLAGS, *adapter, processes=0) as running:
        yield running


@pytest.fixture(scope="module")
def prefill(tiny_model, adapter):
    with Server(tiny_model, *FLAGS, *adapter, *role("kv_producer"), processes=3) as running:
        yield running


@pytest.fixture(scope="module")
def peer():
    with Peer() as running:
        yield running


@pytest.fixture(scope="module")
def decode(tiny_model, adapter, prefill, peer):
    flags = role("kv_consumer", [peer.url, prefill.url], transfer_timeout=PATIENCE)
    with Server(tiny_model, *FLAGS, *adapter, *flags, processes=2) as running:
        yield running


def new_body(length=70):
    prompt = np.random.default_rng(next(_seeds)).integers(3, 400, length).tolist()
    return {"prompt": prompt, "max_tokens": 6, "seed": 3, "logprobs": 2, "ignore_eos": True}


def post(server, body, key=KEYS[0], status=200, path="/v1/completions", **headers):
    return server.json(path, body, {"Authorization": f"Bearer {key}", **headers}, status)


def prefilled(server, body, **how):
    """The body as a proxy sends it on."""
    first = body | {"max_tokens": 1, "stream": False, "kv_transfer_params": ASK}
    answer = post(server, first, Host=f"127.0.0.1:{server.port}", **how)
    return body | {"kv_transfer_params": answer["kv_transfer_params"]}


def by_way_of(port, body):
    return body | {"kv_transfer_params": body["kv_transfer_params"] | {"remote_port": port}}


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def falls_back(decode, alone, body, reason, **how):
    before = decode.metric("kv_transfer_fallbacks_total", reason=reason)
    answer = post(decode, body, **how)
    plain = {name: value for name, value in body.items() if name != "kv_transfer_params"}
    assert (answer["choices"], cached(answer)) == (post(alone, plain)["choices"], 0)
    assert decode.metric("kv_transfer_fallbacks_total", reason=reason) == before + 1


def test_three_ranks_prefill_for_two_with_the_bits_of_one(prefill, decode, alone):
    chat = {"messages": [{"role": "user", "content": "Count the dogs. " * 12}], "seed": 1}
    chat |= {"max_tokens": 6, "n": 2, "logprobs": True, "cache_salt": "mine", "model": "tuned"}
    both = new_body() | {"prompt": [new_body(33)["prompt"], new_body(50)["prompt"]]}
    hits = decode.metric("kv_transfer_hits_total")
    for path, body in [("/v1/completions", both), ("/v1/chat/completions", chat)]:
        answer = post(decode, prefilled(prefill, body, path=path), path=path)
        assert answer["choices"] == post(alone, body, path=path)["choices"]
        left = answer["usage"]["prompt_tokens"] - cached(answer)
        assert left <= 16
    assert decode.metric("kv_transfer_hits_total") == hits + 3


def test_the_decode_streams_and_fetches_only_what_it_lacks(prefill, decode, alone):
    body = new_body()
    text = post(alone, body)["choices"][0]["text"]
    for exported in (64, 0):
        before = prefill.metric("kv_cache_exported_tokens_total")
        sent = prefilled(prefill, body) | {"stream": True}
        events = decode.request("/v1/completions", sent, {"x-api-key": KEYS[0]}).events()
        assert "".join(event["choices"][0]["text"] for event in events) == text
        assert prefill.metric("kv_cache_exported_tokens_total") == before + exported


def test_an_address_in_a_request_is_never_called(prefill, decode, peer):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        peer.respond = lambda handler: reply(handler, 404)
        body = by_way_of(stranger.getsockname()[1], prefilled(prefill, new_body()))
        assert cached(post(decode, body)) == 64  # It has asked its own peers.
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()


def test_a_redirect_is_not_followed(prefill, decode, alone, peer):
    body = by_way_of(peer.server_port, prefilled(prefill, new_body()))
    exported = prefill.metric("kv_cache_exported_tokens_total")
    peer.respond = lambda handler: reply(handler, 307, Location=prefill.url + handler.path)
    falls_back(decode, alone, body, "rejected")
    assert prefill.metric("kv_cache_exported_tokens_total") == exported


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda cache: (cache[:-100] + b"\1" * 8 + cache[-92:], len(cache)), "rejected"),
        (lambda cache: (cache[:5000], 5000), "rejected"),
        (lambda cache: (cache[:5000], len(cache)), "unreachable"),
        (lambda cache: (cache * 20, 20 * len(cache)), "no_room"),
    ],
    ids=["damaged", "cut short", "broken off", "too large"],
)
def test_a_bad_transfer_is_computed(prefill, decode, alone, peer, spoil, reason):
    def respond(handler):
        asked = urllib.request.Request(prefill.url + handler.path, headers=dict(handler.headers))
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked) as answer:
            body, length = spoil(answer.read())
        reply(handler, 200, body, **{"Content-Length": length})

    peer.respond = respond
    falls_back(decode, alone, by_way_of(peer.server_port, prefilled(prefill, new_body())), reason)


def test_a_slow_transfer_holds_up_no_other_request(prefill, decode, peer):
    waiting, release = [], threading.Event()

    def respond(handler):
        waiting.append(handler)
        release.wait(PATIENCE)
        reply(handler, 404)

    peer.respond = respond
    # More than the server has workers.
    slow = [by_way_of(peer.server_port, prefilled(prefill, new_body(20))) for _ in range(17)]
    with ThreadPoolExecutor(len(slow)) as pool:
        try:
            answers = [pool.submit(post, decode, body) for body in slow]
            wait_for(lambda: len(waiting) == len(slow))
            assert cached(post(decode, prefilled(prefill, new_body()))) == 64
            assert not any(answer.done() for answer in answers)
        finally:
            release.set()
        assert {cached(answer.result()) for answer in answers} == {0}


def test_only_its_own_client_gets_a_cache_and_only_once(prefill, decode, alone):
    body = prefilled(prefill, new_body())
    path = f"/kv_cache/{body['kv_transfer_params']['remote_request_id']}-0"
    assert prefill.request(path).status == 401
    assert post(prefill, None, KEYS[1], 404, path)["error"]["code"] == "cache_not_found"
    falls_back(decode, alone, body, "missing", key=KEYS[1])
    assert cached(post(decode, body)) == 64
    post(prefill, None, KEYS[0], 404, path)

    salted = prefilled(prefill, new_body() | {"cache_salt": "a"})
    falls_back(decode, alone, salted | {"cache_salt": "b"}, "rejected")
    falls_back(decode, alone, prefilled(prefill, new_body()) | {"model": "tuned"}, "rejected")
    odd = prefilled(prefill, new_body())
    odd["kv_transfer_params"]["remote_request_id"] = "../metrics?"
    falls_back(decode, alone, odd, "missing")


def test_leases_expire_and_fetches_time_out(tiny_model, alone):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        peers = [f"http://127.0.0.1:{silent.getsockname()[1]}"]
        times = {"kv_lease_duration": 0.05, "transfer_timeout": 0.05}
        with Server(tiny_model, *FLAGS, *role("kv_both", peers, **times), processes=0) as both:
            params = prefilled(both, new_body())["kv_transfer_params"]
            wait_for(lambda: both.metric("kv_transfer_expired_total") == 1)
            assert both.metric("kv_transfer_leases") == 0
            post(both, None, status=404, path=f"/kv_cache/{params['remote_request_id']}-0")
            falls_back(both, alone, new_body() | {"kv_transfer_params": params}, "timeout")
        flags = role("kv_consumer", peers, "fail", **times)
        with Server(tiny_model, *FLAGS, *flags, processes=0) as strict:
            error = post(strict, new_body() | {"kv_transfer_params": params}, status=500)["error"]
            assert error["code"] == "kv_load_failed"


def test_a_server_says_what_it_was_not_started_for(prefill, decode, alone):
    for server, fields, words in [
        (alone, {"kv_transfer_params": ASK}, "kv_producer"),
        (decode, {"kv_transfer_params": ASK}, "kv_producer"),
        (alone, {"kv_transfer_params": {"do_remote_prefill": True}}, "kv_consumer"),
        (prefill, {"kv_transfer_params": ASK, "stream": True}, "leave out stream"),
        (prefill, {"kv_transfer_params": {"do_remote_decode": "yes"}}, "do_remote_decode"),
    ]:
        assert words in post(server, new_body() | fields, status=400)["error"]["message"]
    post(alone, None, status=404, path="/kv_cache/0")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (role("kv_consumer"), "names no peers"),
        (role("kv_consumer", ["node1:8000"]), "must be a server's URL"),
        (role("kv_consumer", peer="http://127.0.0.1:1"), "use one of peers"),
        (role("prefill"), "use kv_producer"),
        (("--kv-transfer-config", '{"kv_connector": "LMCacheConnectorV1"}'), "use NixlConnector"),
        ((*role("kv_both"), "-dp", 2), "behind --data-parallel-size"),
        ((*role("kv_both"), "--no-enable-prefix-caching"), "by way of the prefix cache"),
    ],
)
def test_a_bad_config_is_refused_at_the_start(tiny_model, flags, words):
    ran = subprocess.run(
        command("serve", tiny_model, "--port", 0, *flags),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert ran.returncode == 2
    assert words in ran.stderr


def test_vllms_offloading_connector_offloads(tiny_model, alone):
    config = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    config |= {"kv_connector_extra_config": {"cpu_bytes_to_use": 5 * 4096}}
    flags = ("--num-blocks", 5, "--kv-transfer-config", json.dumps(config))
    with Server(tiny_model, *flags, processes=2) as small:
        first, second = new_body(), new_body()
        for body, hit in [(first, 0), (second, 0), (first, 64), (second, 64)]:
            answer = post(small, body)
            assert (answer["choices"], cached(answer)) == (post(alone, body)["choices"], hit)
        assert small.metric("kv_offload_loaded_blocks_total") == 8
        assert small.metric("kv_offload_usage_perc") == 0.8
