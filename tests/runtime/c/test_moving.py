"""A request's cache goes with it to another engine."""

import pytest

from tests.support.c_api import CError, array, call, ffi, lib, linked, new, owned, tokens_of
from tests.support.greedy import greedy_tokens

PROMPT = list(range(10, 50))


def import_cache(engine, cache, request=None):
    request = request or new("request")
    return call("engine_import_cache", engine, ffi.from_buffer(cache), len(cache), request)


def test_an_extracted_request_computes_nothing_twice(load, tiny_model):
    source, target = load(host_steps=True, tensor_parallel_size=3), load(tensor_parallel_size=2)
    sampling = new("sampling", max_tokens=20, ignore_eos=True)
    given = new("request", tokens=PROMPT, sampling=sampling, cache_salt="mine")
    number = call("engine_submit", source, given, 1)
    tokens = []
    while len(tokens) < 10:
        call("engine_step", source)
        tokens += [
            t for each in linked(owned("engine_poll", source, 0, 0)) for t in tokens_of(each)
        ]
    request = owned("engine_extract", source, number)
    cache = array("engine_export_cache", source, request)

    with pytest.raises(CError, match="another cache_salt") as refusal:
        import_cache(target, cache)
    assert refusal.value.field == "cache_salt"
    assert import_cache(target, cache, request) == 48
    assert call("engine_cached_tokens", target, PROMPT + tokens, 49, "mine") == 48
    (rest,) = linked(owned("engine_generate", target, request))
    assert tokens + tokens_of(rest) == greedy_tokens(tiny_model, PROMPT, 20)


def test_events_follow_imported_and_restored_blocks(load):
    mirror = set()

    def note(events, _):
        for event in linked(events):
            (mirror.remove if event.evicted else mirror.add)(event.hash)

    def run(engine, tokens):
        request = new("request", tokens=tokens, sampling=new("sampling", max_tokens=1))
        return next(linked(owned("engine_generate", engine, request))).cached_tokens

    source = load()
    run(source, PROMPT)
    cache = array("engine_export_cache", source, new("request", tokens=PROMPT))
    target = load(num_blocks=3, kv_offloading_size=0.001, on_cache_events=note)
    hashes = set(array("prefix_hashes", PROMPT, len(PROMPT), 16, None))
    import_cache(target, cache)
    assert mirror == hashes
    run(target, PROMPT[::-1])
    assert len(mirror) == 2
    assert not mirror & hashes
    assert run(target, PROMPT) == 32
    assert mirror == hashes


def test_an_import_waits_for_no_running_request(load):
    source, target = load(), load(num_blocks=3, host_steps=True)
    request = new("request", tokens=PROMPT, sampling=new("sampling", max_tokens=8, ignore_eos=True))
    owned("engine_generate", source, request)
    cache = array("engine_export_cache", source, request)
    request = new("request", tokens=PROMPT[::-1], sampling=request.sampling)
    call("engine_submit", target, request, 1)
    call("engine_step", target)
    with pytest.raises(CError, match="running requests leave no room") as refusal:
        import_cache(target, cache)
    assert refusal.value.status == lib.LOCKSTEP_OVERLOADED
    call("engine_drain", target)
    assert import_cache(target, cache) == 32
