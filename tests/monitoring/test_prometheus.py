"""A real Prometheus scrapes a job of two ranks whose cache is too small for its load."""

import json
import math
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.monitoring.prometheus import SHIPPED, prometheus, promtool
from tests.support.server import PATIENCE, Server, wait_for

POOL = 24
NAME = 'a "model"\\\nnamed é'
PANELS = json.loads((SHIPPED / "grafana.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", [])]


def mixed_bodies(rng):
    def tokens(count):
        return [rng.randrange(3, 250) for _ in range(count)]

    prefix = tokens(32)
    long = {"max_tokens": 80, "ignore_eos": True, "seed": 1}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return [
        *({"prompt": prefix + tokens(10), **long} for _ in range(6)),
        {"prompt": prefix + tokens(3), **long, **streamed},
        {"prompt": tokens(20), "n": 3, "max_tokens": 9, "seed": 2},
        {"prompt": [tokens(5), tokens(7)], "max_tokens": 4, "seed": 3},
        {"prompt": prefix, "echo": True, "logprobs": 1, "max_tokens": 0},
        {"prompt": tokens(4), "logit_bias": {"1": 100}},  # Ends at once, on </s>.
        {"prompt": tokens(4), "stop": ["e", "t", " "], **long, **streamed},
        {"messages": [{"role": "user", "content": "Hello"}], **long},
    ]


def usage_of(server, body):
    if not body.get("stream"):
        return server.complete(**body)["usage"]
    return list(server.request("/v1/completions", body).events())[-1]["usage"]


def scrape(server):
    return server.request("/metrics").read().decode()


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """After the load: `usages` as clients saw them, and `scrapes` taken while it ran."""
    flags = ["--num-blocks", POOL, "--block-size", 16, "--max-model-len", 256]
    with (
        Server(tiny_model, *flags, "--served-model-name", NAME) as server,
        prometheus(tmp_path_factory.mktemp("prometheus"), server.port) as store,
        ThreadPoolExecutor(16) as clients,
    ):
        rng, usages, scrapes = random.Random(0), [], []
        wait_for(lambda: time.sleep(0.2) or store.query("up == 1"))
        deadline = time.monotonic() + PATIENCE
        while not store.query("changes(lockstep_generation_tokens_total[5m]) >= 3"):
            assert time.monotonic() < deadline
            replies = [clients.submit(usage_of, server, body) for body in mixed_bodies(rng)]
            while not all(reply.done() for reply in replies):
                scrapes.append(scrape(server))
                time.sleep(0.005)
            usages += [reply.result() for reply in replies]
            time.sleep(0.1)

        ended = time.time()
        wait_for(lambda: store.query(f"timestamp(lockstep_prompt_tokens_total) > {ended + 0.5}"))
        yield SimpleNamespace(server=server, store=store, usages=usages, scrapes=scrapes)


def total(run, name):
    return run.store.query(f"sum(lockstep_{name})")[0]


def test_the_shipped_config_is_valid():
    promtool("check", "config", SHIPPED / "prometheus.yml")


def test_alerts_fire_when_they_should_and_only_then():
    promtool("test", "rules", SHIPPED.parent / "tests/monitoring/alerts_test.yml")


def test_the_metrics_pass_promtools_lint(run):
    promtool("check", "metrics", stdin=scrape(run.server))


def test_every_series_has_the_models_name_and_an_engine(run):
    series = run.store.api("query", query='{__name__=~"lockstep_.+"}')["result"]
    assert {row["metric"].get("model_name") for row in series} == {NAME}
    assert {row["metric"].get("engine") for row in series} == {"0"}


def test_every_dashboard_query_returns_data(run):
    assert len(QUERIES) >= 16
    for query in QUERIES:
        values = run.store.query(query.replace("$__rate_interval", "5m").replace("$instance", ".*"))
        assert values, query
        assert all(map(math.isfinite, values)), query
    assert run.store.api("label/instance/values", **{"match[]": "lockstep_cache_config_info"})


def test_every_alert_evaluates_over_metrics_that_exist(run):
    rules = [rule for group in run.store.api("rules")["groups"] for rule in group["rules"]]
    assert len(rules) == 6
    for rule in rules:
        assert rule["health"] == "ok", rule
        assert rule["state"] != "firing", rule
        for name in re.findall(r"lockstep_\w+", rule["query"]):
            assert run.store.query(name), name


def test_token_counters_equal_the_usage_that_clients_saw(run):
    prompt = sum(usage["prompt_tokens"] for usage in run.usages)
    generated = sum(usage["completion_tokens"] for usage in run.usages)
    assert total(run, "prompt_tokens_total") == prompt
    # The histogram has a prompt once for each choice, and one of 20 tokens has three.
    rounds = len(run.usages) / len(mixed_bodies(random.Random(0)))
    assert total(run, "request_prompt_tokens_sum") == prompt + 2 * 20 * rounds
    assert total(run, "generation_tokens_total") == generated
    assert total(run, "request_generation_tokens_sum") == generated

    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in run.usages)
    assert 0 < cached == total(run, "prefix_cache_hits_total")
    assert cached < total(run, "prefix_cache_queries_total") <= prompt
    assert total(run, "prompt_tokens_cached_total") == cached
    assert total(run, 'prompt_tokens_cached_by_source_total{source="device"}') == cached
    assert total(run, 'prompt_tokens_by_source_total{source="local_cache_hit"}') == cached
    assert total(run, 'prompt_tokens_by_source_total{source="local_compute"}') == prompt - cached
    computed = total(run, "request_prefill_kv_computed_tokens_sum")
    assert computed == total(run, "request_prompt_tokens_sum") - cached


def test_each_request_and_choice_is_counted_once(run):
    rounds = len(run.usages) / len(mixed_bodies(random.Random(0)))
    assert total(run, "request_success_total") == 16 * rounds
    assert total(run, 'request_success_total{finished_reason="stop"}') >= rounds
    for name in ("time_to_first_token", "e2e_request_latency", "request_queue_time"):
        assert total(run, f"{name}_seconds_count") == 16 * rounds
    assert total(run, "request_max_num_generation_tokens_count") == 14 * rounds
    assert total(run, "request_params_n_count") == 14 * rounds
    assert total(run, "request_params_n_sum") == 16 * rounds
    assert total(run, "request_params_max_tokens_sum") == (9 * 80 + 3 * 9 + 2 * 4 + 16) * rounds
    queued, ran = (
        total(run, f"request_{part}_time_seconds_sum") for part in ("queue", "inference")
    )
    assert queued + ran == pytest.approx(total(run, "e2e_request_latency_seconds_sum"))
    assert total(run, "num_requests_running") == total(run, "num_requests_waiting") == 0
    assert total(run, "kv_cache_usage_perc") == 0


def test_preemptions_and_evictions_are_each_observed(run):
    assert total(run, "request_num_preemptions_sum") == total(run, "num_preemptions_total")
    for name in ("lifetime", "idle_before_evict"):
        assert total(run, f"kv_block_{name}_seconds_count") == total(
            run, "kv_cache_evictions_total"
        )
    idle = total(run, "kv_block_idle_before_evict_seconds_sum")
    assert 0 < idle < total(run, "kv_block_lifetime_seconds_sum")
    assert (
        total(run, "kv_block_reuse_gap_seconds_count") >= total(run, "prefix_cache_hits_total") / 16
    )


def test_blocks_always_add_up_to_the_pool(run):
    assert total(run, "num_preemptions_total") > 0
    assert total(run, "kv_cache_evictions_total") > 0
    used = set()
    for text in run.scrapes:
        blocks = dict(
            re.findall(r'^lockstep_kv_cache_blocks\{.*state="(\w+)".* (\d+)$', text, re.M)
        )
        usage = re.search(r"^lockstep_kv_cache_usage_perc\{.* (\S+)$", text, re.M)[1]
        assert int(blocks["used"]) + int(blocks["cached"]) + int(blocks["free"]) == POOL
        assert float(usage) == pytest.approx(int(blocks["used"]) / POOL)
        used.add(blocks["used"])
    assert len(used) > 2
    for extreme in ("min", "max"):
        query = f"{extreme}_over_time(sum(lockstep_kv_cache_blocks)[5m:1s])"
        assert run.store.query(query) == [POOL]


@pytest.mark.parametrize(
    "name", ["kv_cache_bytes", "compute_seconds_total", "collective_seconds_total"]
)
def test_each_rank_reports(run, name):
    for rank in (0, 1):
        assert total(run, f'rank_{name}{{rank="{rank}"}}') > 0
