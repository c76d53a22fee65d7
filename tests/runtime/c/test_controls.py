"""Pause, sleep and updates in the middle of an answer, on an engine that the test steps."""

import base64
import ctypes
import io
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.c_api import NULL, CError, call, ffi, lib, linked, new, owned, text, tokens_of
from tests.support.checkpoints import TINY_LLAMA, llama_tensors, write_llama
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import write_family
from tests.support.program import MPIRUN, ROOT, batch

ABORT, WAIT, KEEP = lib.LOCKSTEP_PAUSE_ABORT, lib.LOCKSTEP_PAUSE_WAIT, lib.LOCKSTEP_PAUSE_KEEP
PROMPT = list(range(5, 45))
LENGTH = 30
LAYOUTS = [{}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("other"), seed=1, dtype="float32")


def request(prompt=PROMPT, length=LENGTH, **fields):
    sampling = new("sampling", max_tokens=length, ignore_eos=True, temperature=1, seed=7)
    return new("request", tokens=prompt, sampling=sampling, **fields)


def whole(engine, *arguments):
    return tokens_of(owned("engine_generate", engine, request(*arguments)))


def fingerprint(engine):
    return text(call("engine_info", engine).fingerprint)


class Answer:
    def __init__(self, engine, begun=False):
        self.tokens, self.finish = [], 0
        self.id = call("engine_submit", engine, request(on_output=self.take), 1)
        while begun and len(self.tokens) < 3:
            call("engine_step", engine)

    def take(self, output, _user):
        self.tokens += tokens_of(output)
        self.finish = output.finish_reason


def run(engine):
    while call("engine_step", engine):
        pass


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("stop", "go_on"),
    [
        (("engine_pause", KEEP, False), ("engine_resume",)),
        (("engine_pause", KEEP, True), ("engine_resume",)),
        (("engine_sleep", 1, KEEP), ("engine_wake_up", None, 0)),
    ],
)
def test_a_kept_answer_goes_on_with_the_same_bits(load, layout, stop, go_on):
    engine = load(host_steps=True, **layout)
    kept = Answer(engine, begun=True)
    call(stop[0], engine, *stop[1:])
    so_far, later, dropped = list(kept.tokens), Answer(engine), Answer(engine)
    call("engine_cancel", engine, dropped.id)
    run(engine)
    stats = owned("engine_stats", engine)
    assert (kept.tokens, later.tokens, dropped.finish) == (
        so_far,
        [],
        lib.LOCKSTEP_FINISH_CANCELLED,
    )
    assert stats.running + stats.waiting == 2
    assert stats.paused != stats.sleeping
    assert (stats.used_blocks > 0) == (stop == ("engine_pause", KEEP, False))
    call(go_on[0], engine, *go_on[1:])
    run(engine)
    assert kept.tokens == later.tokens == whole(load())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_abort_and_wait(load, layout):
    engine, expected = load(host_steps=True, **layout), whole(load())
    answer = Answer(engine, begun=True)
    call("engine_pause", engine, WAIT, True)
    assert answer.tokens == expected
    call("engine_resume", engine)
    answer = Answer(engine, begun=True)
    call("engine_pause", engine, ABORT, False)
    assert answer.finish == lib.LOCKSTEP_FINISH_CANCELLED
    assert answer.tokens == expected[: len(answer.tokens)] != expected
    with pytest.raises(CError, match="mode is 3"):
        call("engine_pause", engine, 3, False)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_an_answer_changes_weights_only_if_it_was_kept(load, tiny_model, other, layout):
    engine, old, fresh = load(host_steps=True, **layout), load(), load(model=other)
    answer = Answer(engine, begun=True)
    call("engine_update_weights_from_disk", engine, other)
    assert answer.tokens == whole(old)
    assert fingerprint(old) != fingerprint(engine) == fingerprint(fresh)

    answer = Answer(engine, begun=True)
    call("engine_pause", engine, KEEP, False)
    first = list(answer.tokens)
    call("engine_update_weights_from_disk", engine, tiny_model)
    call("engine_resume", engine)
    run(engine)
    assert first == whole(fresh)[: len(first)]
    assert answer.tokens == first + whole(old, PROMPT + first, LENGTH - len(first))


def test_a_reset_empties_the_prefix_cache_and_tells_of_it(load):
    stored = set()

    def note(events, _user):
        for event in linked(events):
            (stored.remove if event.evicted else stored.add)(event.hash)

    engine = load(host_steps=True, on_cache_events=note)
    for running in (False, True):
        answer = Answer(engine, begun=True)
        assert stored
        assert call("engine_cached_tokens", engine, PROMPT, len(PROMPT), None) == 32
        call("engine_reset_prefix_cache", engine, running)
        assert not stored
        assert call("engine_cached_tokens", engine, PROMPT, len(PROMPT), None) == 0
        assert (owned("engine_stats", engine).used_blocks == 0) == running
        run(engine)
        assert answer.tokens == whole(load())


def test_a_drain_ends_a_pause_and_outlasts_no_sleep(load):
    for stop, finish in [
        (("engine_pause", KEEP, True), lib.LOCKSTEP_FINISH_LENGTH),
        (("engine_sleep", 1, KEEP), lib.LOCKSTEP_FINISH_CANCELLED),
    ]:
        engine = load()
        call(stop[0], engine, *stop[1:])
        answer = Answer(engine)
        call("engine_drain", engine)
        assert answer.finish == finish


def test_routed_experts_are_those_of_the_program(load, tmp_path):
    model = write_family(tmp_path, "mixtral")
    engine = load(model=model, enable_return_routed_experts=True, enable_sleep_mode=True)
    sampling = new("sampling", max_tokens=3, ignore_eos=True, routed_experts_prompt_start=30)
    output = owned("engine_generate", engine, new("request", tokens=PROMPT, sampling=sampling))
    info = call("engine_info", engine)
    assert (info.routed_layers, info.experts_per_token, info.num_experts) == (2, 2, 4)
    body = {"prompt": PROMPT, "max_tokens": 3, "temperature": 0, "ignore_eos": True}
    reply = batch(model, [body], "--dtype", "float32", "--enable-return-routed-experts")[0]
    expected = np.load(io.BytesIO(base64.b64decode(reply["choices"][0]["routed_experts"])))[30:]
    assert (
        ffi.unpack(output.routed_experts, output.routed_expert_count) == expected.ravel().tolist()
    )


def named_tensors(arrays):
    """The capsules, which must outlive the call, and its argument."""
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_of = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))
    capsules = {name: array.astype(np.float32).__dlpack__() for name, array in arrays.items()}
    pointers = {name: pointer_of(capsule, b"dltensor") for name, capsule in capsules.items()}
    return capsules, [(name, ffi.cast("void*", pointer)) for name, pointer in pointers.items()]


def test_a_failed_update_ends_the_kept_answers(load):
    engine = load(host_steps=True, dtype="float16")
    answer = Answer(engine, begun=True)
    call("engine_pause", engine, KEEP, False)
    _capsules, given = named_tensors({"lm_head.weight": np.full((419, 72), 1e9)})
    with pytest.raises(CError, match="too large") as caught:
        call("engine_update_weights", engine, given, 1)
    assert (caught.value.status, answer.finish) == (lib.LOCKSTEP_FAILED, lib.LOCKSTEP_FINISH_ERROR)
    stats = owned("engine_stats", engine)
    assert stats.lacks_weights
    assert stats.failure == NULL
    with pytest.raises(CError) as caught:
        Answer(engine)
    assert caught.value.status == lib.LOCKSTEP_UNAVAILABLE


def as_a_rank(model, other, device, stages):
    job = call("job_join")
    flags = {"device": device, "threads": 1, "deterministic": True, "dtype": "bfloat16"}
    flags |= {"max_num_batched_tokens": 8, "max_num_seqs": 1, "num_blocks": 4}
    options = new("options", model=model, job=job, pipeline_parallel_size=stages, **flags)
    engine = call("engine_create", options)

    def bits(engine):
        return whole(engine, PROMPT[:4], 4), fingerprint(engine)

    if call("job_rank", job)[0] == 0:
        before = bits(engine)
        _capsules, given = named_tensors(llama_tensors(TINY_LLAMA, 1))
        call("engine_sleep", engine, 2, ABORT)
        call("engine_wake_up", engine, None, 0)
        with pytest.raises(CError, match="lack the tensor"):
            call("engine_update_weights", engine, given, 5)
        call("engine_update_weights", engine, given, len(given))
        fresh = call("engine_create", new("options", model=other, **flags))
        assert bits(engine) == bits(fresh)
        assert bits(engine)[0] != before[0]
        call("engine_update_weights_from_disk", engine, model)
        assert bits(engine) == before
    else:
        call("engine_follow", engine)
    lib.lockstep_engine_destroy(engine)
    lib.lockstep_job_destroy(job)


@pytest.mark.parametrize(
    ("device", "stages", "shared_memory"),
    [("cpu", 2, 0), pytest.param("cuda", 1, 1, marks=needs_emulator)],
)
def test_among_processes(tiny_model, other, device, stages, shared_memory):
    script = "from tests.runtime.c.test_controls import as_a_rank"
    script += f"; as_a_rank('{tiny_model}', '{other}', '{device}', {stages})"
    env = os.environ | emulated() | {"LOCKSTEP_SHARED_MEMORY": str(shared_memory)}
    command = [*MPIRUN, "-np", "2", sys.executable, "-c", script]
    subprocess.run(command, cwd=ROOT, env=env, check=True, timeout=300)
