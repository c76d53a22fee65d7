"""The metrics, the page and the load generator, with Lockstep's own server and batch runner."""

import json
import math
import re
import subprocess

import pytest

from tests.monitoring.prometheus import get, promtool
from tests.support.checkpoints import write_llama
from tests.support.program import batch_line, command, lockstep
from tests.support.server import Server, wait_for

VLLM_NAMES = {
    "gauge": """num_requests_running num_requests_waiting kv_cache_usage_perc cache_config_info
        num_requests_waiting_by_reason engine_sleep_state""",
    "counter": """prompt_tokens_total generation_tokens_total prefix_cache_queries_total
        prefix_cache_hits_total num_preemptions_total request_success_total
        prompt_tokens_by_source_total prompt_tokens_cached_total
        prompt_tokens_cached_by_source_total admission_rejections_total corrupted_requests_total
        estimated_flops_per_gpu_total estimated_read_bytes_per_gpu_total
        estimated_write_bytes_per_gpu_total spec_decode_num_drafts_total
        spec_decode_num_draft_tokens_total spec_decode_num_accepted_tokens_total""",
    "histogram": """time_to_first_token_seconds inter_token_latency_seconds
        e2e_request_latency_seconds request_queue_time_seconds request_prefill_time_seconds
        request_decode_time_seconds request_prompt_tokens request_generation_tokens
        request_time_per_output_token_seconds request_max_num_generation_tokens
        iteration_tokens_total request_params_n request_params_max_tokens
        request_inference_time_seconds request_num_preemptions request_prefill_kv_computed_tokens
        kv_block_lifetime_seconds kv_block_idle_before_evict_seconds kv_block_reuse_gap_seconds""",
}
OUR_NAMES = {
    "gauge": "kv_cache_blocks rank_kv_cache_bytes kv_offload_usage_perc",
    "counter": """kv_cache_evictions_total rank_compute_seconds_total rank_collective_seconds_total
        kv_offload_stored_blocks_total kv_offload_loaded_blocks_total
        kv_cache_exported_tokens_total kv_cache_imported_tokens_total""",
}


@pytest.fixture(scope="module")
def server(tiny_model):
    with Server(tiny_model, "--metrics-prefix", "vllm:", "--api-key", "secret") as server:
        yield server


def counter(url, name):
    return float(re.search(rf"^{name}\{{.*\}} (\S+)$", get(f"{url}/metrics"), re.M)[1])


def load(server, *flags, path="", status=0):
    flags = ["--input-len", 20, "--output-len", 12, "--num-prompts", 10, "--json", *flags]
    url = server.url + path
    return lockstep("bench", "--url", url, *flags, status=status, env={"no_proxy": "*"})


def test_vllms_prefix_gives_vllms_names(server):
    declared = dict(re.findall(r"^# TYPE (\S+) (\w+)$", get(f"{server.url}/metrics"), re.M))
    kinds = [*VLLM_NAMES.items(), *OUR_NAMES.items()]
    assert declared == {f"vllm:{name}": kind for kind, names in kinds for name in names.split()}


def test_the_estimates_of_work_are_those_of_the_models_shape(server):
    names = [f"vllm:estimated_{w}_per_gpu_total" for w in ("flops", "read_bytes", "write_bytes")]
    before = [counter(server.url, name) for name in names]
    body = {"prompt": list(range(3, 13)), "max_tokens": 2, "ignore_eos": True}
    server.json("/v1/completions", body, {"Authorization": "Bearer secret"})
    gained = [2 * (counter(server.url, n) - b) for n, b in zip(names, before, strict=True)]

    # Two ranks ran two steps, of 10 tokens and of 1. Each of the 2 layers has heads of 16.
    layers, head = 2 * 72 * (96 + 32 + 32 + 96 + 3 * 300), 72 * 419
    pairs, key_bytes = sum(range(1, 12)), 2 * 2 * 2 * 16 * 2
    assert gained[0] == 2 * (11 * layers + 2 * head) + pairs * 2 * 4 * 6 * 16
    assert gained[1] == pytest.approx(2 * 2 * (layers + head) + 21 * key_bytes, rel=0.01)
    assert gained[2] == 11 * key_bytes


def test_logits_that_are_not_finite_are_counted(tmp_path):
    model = write_llama(tmp_path, edit=lambda tensors: tensors["model.norm.weight"].fill(math.nan))
    with Server(model, processes=0) as server:
        server.json("/v1/completions", {"prompt": "Hello"}, status=500)
        assert server.metric("corrupted_requests_total") == 1


def test_a_bad_prefix_is_bad_usage(tiny_model):
    result = lockstep("generate", tiny_model, "-p", "a", "--metrics-prefix", "my-", status=2)
    assert "--metrics-prefix 'my-'" in result.stderr


@pytest.mark.parametrize("path", ["", "/v1/chat/completions"])
def test_the_load_generator_and_the_server_count_the_same_tokens(server, path):
    names = ["vllm:prompt_tokens_total", "vllm:generation_tokens_total"]
    before = [counter(server.url, name) for name in names]
    result = load(server, "--api-key", "secret", "--max-concurrency", 4, path=path)
    report = json.loads(result.stdout)
    prompt, generated = (counter(server.url, n) - b for n, b in zip(names, before, strict=True))

    assert (report["completed"], report["failed"], report["total_output_tokens"]) == (10, 0, 120)
    assert generated == 132  # With the warm-up.
    assert 0 < report["median_ttft_ms"] <= report["median_e2el_ms"]
    if not path:
        assert (report["total_input_tokens"], prompt) == (200, 220)


def test_the_load_generator_asks_for_the_key(server):
    assert "--api-key" in load(server, status=2).stderr


def test_the_page_charts_a_real_load_without_a_key(server, browser):
    browser.open(f"{server.url}/dashboard")
    browser.wait_for("document.getElementById('status').textContent === 'Idle'")
    assert browser.text("#shape").startswith("2 ranks")

    load(server, "--api-key", "secret")
    browser.wait_for("timeline.points.at(-1).figures?.finished > 0")
    assert "–" not in browser.text("main")
    assert browser.evaluate(
        "[...document.querySelectorAll('svg')].every(s => s.querySelector('.line'))"
    )
    assert browser.exceptions() == browser.complaints() == []
    fetched = {url for url in browser.requested_urls() if not url.startswith("data:")}
    assert fetched == {f"{server.url}/dashboard", f"{server.url}/metrics"}


def test_a_hung_rank_shows_what_the_stall_alert_looks_for(tiny_model):
    with Server(tiny_model) as server:
        server.complete(prompt="Hello")
        computed = server.metric("rank_compute_seconds_total")
        server.ranks[1].suspend()
        with server.send("/v1/completions", {"prompt": "Hello"}):
            wait_for(lambda: server.metric("num_requests_(?:running|waiting)") > 0)
            assert server.metric("rank_compute_seconds_total") == computed
            server.ranks[1].resume()
            wait_for(lambda: server.metric("rank_compute_seconds_total") > computed)


def test_batch_exposes_metrics_while_it_runs(tiny_model, tmp_path):
    body = {"prompt": "Hello", "max_tokens": 100, "ignore_eos": True, "logprobs": 5}
    source = tmp_path / "in.jsonl"
    source.write_text("".join(batch_line(i, body) + "\n" for i in range(40)))
    flags = ["-i", source, "-o", "-", "--enable-metrics", "--port", 0, "--threads", 1]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    # Its results overfill the pipe, so it cannot end before they are read.
    with subprocess.Popen(command("batch", tiny_model, *flags), **pipes) as process:
        try:
            lines = (re.search(r"metrics are at (\S+)/metrics", line) for line in process.stderr)
            url = next(filter(None, lines))[1]
            wait_for(lambda: counter(url, "lockstep_generation_tokens_total") >= 100)
            promtool("check", "metrics", stdin=get(f"{url}/metrics"))
            assert "<title>Lockstep</title>" in get(f"{url}/dashboard")
            assert len(list(process.stdout)) == 40
            assert process.wait() == 0
        finally:
            process.kill()
