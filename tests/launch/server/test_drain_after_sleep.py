"""A server that has slept still stops as it should."""

import signal
from concurrent.futures import ThreadPoolExecutor

from tests.launch.server.bodies import COMPLETIONS
from tests.support.front import Front
from tests.support.server import Server, wait_for

ADMIN = {"Authorization": "Bearer admin"}
FLAGS = ["--admin-key", "admin", "--num-blocks", 256]
ASK = {"prompt": "The quick brown fox", "max_tokens": 2000, "ignore_eos": True}


def test_a_front_drains_after_a_wake_in_parts(tiny_model):
    with Front(tiny_model, *FLAGS, "-dp", 2) as front:
        for path in ("/sleep", "/wake_up?tags=weights", "/wake_up?tags=kv_cache"):
            front.json(path, {}, ADMIN)
        stream = front.request(COMPLETIONS, ASK | {"stream": True})
        front.process.send_signal(signal.SIGTERM)
        assert b'"length"' in stream.read()
        assert front.wait() == 0


def test_requests_that_wait_for_weights_do_not_hold_up_a_drain(tiny_model):
    with Server(tiny_model, *FLAGS, processes=0) as server, ThreadPoolExecutor(1) as pool:
        server.json("/sleep?level=2", {}, ADMIN)
        waiting = pool.submit(server.json, COMPLETIONS, ASK)
        wait_for(lambda: server.metric("num_requests_waiting") == 1)
        server.json("/wake_up", {}, ADMIN)
        server.process.send_signal(signal.SIGTERM)
        assert (waiting.result()["choices"][0]["finish_reason"], server.wait()) == ("abort", 0)
