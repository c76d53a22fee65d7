"""The registry, `diagnose` and published cache events, through the C API."""

import re

import msgpack
import pytest

from tests.support.c_api import NULL, CError, call, lib, linked, new, owned, text
from tests.support.cache_events import events_flag, replay


def generate(engine, tokens):
    owned(
        "engine_generate",
        engine,
        new("request", tokens=tokens, sampling=new("sampling", max_tokens=1)),
    )


def test_a_registry_has_the_metrics_of_the_engines_that_live(load, tiny_model):
    def prompt_tokens():
        page = text(owned("registry_metrics", registry))
        assert page.count("# TYPE lockstep_prompt_tokens_total ") == 1
        return dict(re.findall(r'(?m)^lockstep_prompt_tokens_total\{.*job="(\w)".*\} (\d+)', page))

    registry = call("registry_create")
    options = {"model": tiny_model, "device": "cpu", "threads": 1, "registry": registry}
    first = call("engine_create", new("options", metrics_labels=[("job", "a")], **options))
    second = load(metrics_labels=[("job", "b")], registry=registry)
    with pytest.raises(CError, match="labels"):
        load(metrics_labels=[("job", "b")], registry=registry)
    generate(first, [5, 6, 7])
    generate(second, [5, 6])
    assert prompt_tokens() == {"a": "3", "b": "2"}
    lib.lockstep_engine_destroy(first)
    assert prompt_tokens() == {"b": "2"}
    lib.lockstep_registry_destroy(registry)
    generate(second, [5])


def test_diagnose_runs_the_doctors_checks():
    found = owned("diagnose", new("options", device="cpu", threads=1, tensor_parallel_size=2))
    checks = list(linked(found.checks))
    assert (found.failure_count, {check.failure for check in checks}) == (0, {NULL})
    assert {text(check.device) for check in checks} == {"cpu"}
    assert any("reduce" in text(check.name) for check in checks)
    assert all(text(found.facts[index].value) for index in range(found.fact_count))
    with pytest.raises(CError, match="tpu"):
        call("diagnose", new("options", device="tpu"))


def test_cache_events_go_to_the_callback_and_the_socket(load, tmp_path):
    seen = []
    engine = load(
        block_size=16,
        kv_events_config=events_flag(tmp_path)[1],
        on_cache_events=lambda events, _: seen.extend(event.hash for event in linked(events)),
    )
    generate(engine, list(range(10, 50)))
    [(_, _, payload)] = replay(f"ipc://{tmp_path}/replay")
    [stored] = msgpack.unpackb(payload)[1]
    assert (stored["block_hashes"], stored["token_ids"]) == (seen, list(range(10, 42)))
