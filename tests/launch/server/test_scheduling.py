"""The cache and the queue, as clients see them."""

import re

import openai
import pytest

from tests.launch.server.bodies import COMPLETIONS, ENDLESS, EXACT, random_prompt, token_ids
from tests.support.server import Server, wait_for

POOL_BLOCKS = 500
QUEUE = 4
SHORT = {"prompt": [8, 9], "max_tokens": 4, **EXACT}


@pytest.fixture(scope="module")
def narrow(tiny_model):
    """A 2-rank job that runs one sequence at a time, with a short queue and a pool of 8000."""
    flags = ["--max-num-seqs", 1, "--max-queued-requests", QUEUE, "--no-enable-prefix-caching"]
    flags += ["--block-size", 16, "--num-blocks", POOL_BLOCKS, "--dtype", "float32"]
    with Server(tiny_model, *flags) as running:
        yield running


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def wait_until_idle(server):
    gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    wait_for(lambda: not any(server.metric(name) for name in gauges))


def occupy(narrow):
    """Takes the one running place, for seconds unless the response is closed."""
    wait_until_idle(narrow)
    body = {"prompt": [5], "max_tokens": 7990, "ignore_eos": True, "stream": True, "priority": -99}
    response = narrow.request(COMPLETIONS, body)
    next(response.events())
    return response


def test_a_prefix_hit_gives_the_same_bits_as_a_miss(server, narrow):
    prefix = random_prompt("hit", 200)
    body = {"prompt": [*prefix, 20, 21], **EXACT, "temperature": 1, "seed": 2}
    miss = narrow.complete(**body)
    assert cached(narrow.complete(**body)) == 0
    assert cached(server.complete(prompt=[*prefix, 10, 11])) == 0
    hit = server.complete(**body)
    assert cached(hit) == 192
    assert hit["choices"] == miss["choices"]


def test_cache_salt_keeps_tenants_apart(server):
    prompt = random_prompt("salt", 100)
    hits = [cached(server.complete(prompt=prompt, cache_salt=s)) for s in ["a", "b", None, "a"]]
    assert hits == [0, 0, 0, 96]


def test_the_same_request_twice_in_a_batch_and_once_alone(server):
    prompt = random_prompt("twice", 50)
    choices = server.complete(prompt=[prompt, prompt], **EXACT)["choices"]
    choices += server.complete(prompt=prompt, **EXACT)["choices"]
    assert [choice | {"index": 0} for choice in choices] == [choices[0]] * 3


def test_a_request_larger_than_the_pool_never_waits(narrow):
    with occupy(narrow):
        error = narrow.json(COMPLETIONS, {"prompt": [5] * 8100}, status=400)["error"]
        assert narrow.metric("num_requests_running") == 1
    assert re.search(rf"needs 508 blocks.* has {POOL_BLOCKS}", error["message"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_running_client_that_leaves_frees_its_blocks(server, stream):
    aborted = server.metric("request_success_total", finished_reason="abort")
    with server.send(COMPLETIONS, ENDLESS | {"stream": stream}):
        wait_for(lambda: server.metric("kv_cache_blocks", state="used") >= ENDLESS["n"])
    wait_until_idle(server)
    assert server.metric("kv_cache_blocks", state="used") == 0
    assert server.metric("request_success_total", finished_reason="abort") == aborted + ENDLESS["n"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_waiting_client_that_leaves_never_runs(narrow, stream):
    with occupy(narrow):
        read = narrow.metric("prompt_tokens_total")
        with narrow.send(COMPLETIONS, {"prompt": [5] * 100, "stream": stream}):
            wait_for(lambda: narrow.metric("num_requests_waiting") == 1)
        wait_for(lambda: narrow.metric("num_requests_waiting") == 0)
    wait_until_idle(narrow)
    assert narrow.metric("prompt_tokens_total") - read <= 1  # The first one's may count late.


def test_lower_priority_runs_first_and_a_full_queue_answers_429(narrow):
    rejected = narrow.metric("admission_rejections_total")
    with narrow.client() as client, occupy(narrow):
        queued = [
            narrow.request(
                COMPLETIONS,
                SHORT | {"priority": priority, "stream": True, "max_tokens": 300},
                {"X-Request-Id": f"queued-{name}"},
            )
            for name, priority in zip("dbac", [7, 0, -3, 0], strict=True)
        ]
        with pytest.raises(openai.RateLimitError) as caught:
            client.completions.create(model="", prompt="Hello")
        assert caught.value.response.headers["Retry-After"] == "1"
        assert narrow.metric("admission_rejections_total") == rejected + 1
        wait_for(
            lambda: narrow.metric("num_requests_waiting_by_reason", reason="capacity") == QUEUE
        )
    assert [len(token_ids(response.events())) for response in queued] == [300] * QUEUE
    narrow.wait_for_log("(?s)queued-a.*queued-b.*queued-c.*queued-d")
    assert narrow.complete(**SHORT)["usage"]["completion_tokens"] == 4


def test_others_get_a_token_every_step_while_a_long_prompt_is_read(tiny_model):
    # In one request, both start in the same step, and their chunks come in the order of the steps.
    prompts = [[5, 6], random_prompt("long", 4000)]
    body = {"prompt": prompts, "max_tokens": 30, "stream": True, **EXACT}
    flags = ("--max-num-batched-tokens", 256, "--spec-method", "none")
    with Server(tiny_model, *flags, processes=0) as server:
        chunks = server.request(COMPLETIONS, body).events()
        order = [chunk["choices"][0]["index"] for chunk in chunks]
        # A step has 256 tokens, so the long prompt takes 16.
        assert order == [0] * 15 + [0, 1] * 15 + [1] * 15
        assert server.metric("iteration_tokens_count") == 15 + 30
        assert server.metric("iteration_tokens_sum") == (2 + 29) + (4000 + 29)
