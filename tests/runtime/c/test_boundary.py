"""Null pointers, bad values, and structs from other releases."""

import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.c_api import (
    FUNCTIONS,
    NULL,
    CError,
    arguments,
    call,
    ffi,
    lib,
    linked,
    new,
    owned,
    signature,
    text,
    tokens_of,
)
from tests.support.greedy import greedy_tokens
from tests.support.program import ROOT, lockstep

CHAT = json.dumps([{"role": "user", "content": "Hello"}])
STRUCTS = [ffi.typeof(name) for name in sorted(ffi.list_types()[0])]
STRUCTS = [kind for kind in STRUCTS if kind.kind == "struct" and kind.fields]


def refusal(name, *given):
    with pytest.raises(CError) as caught:
        call(name, *given)
    assert caught.value.status == lib.LOCKSTEP_INVALID_ARGUMENT
    return caught.value


def short(**fields):
    return new("request", tokens=[5, 6], sampling=new("sampling", max_tokens=2), **fields)


def test_every_pointer_of_every_function_may_be_null(load, tiny_model):
    engine, runner, job = load(host_steps=True), load("runner"), call("job_join")
    tokenizer, chat = call("engine_tokenizer", engine), new("chat", messages_json=CHAT)
    parser, options = call("parser_create", tokenizer, chat), new("options", model=tiny_model)
    # By the argument's name, a good value. What is not here is a result.
    good = {"engine": engine, "runner": runner, "job": job, "tokenizer": tokenizer}
    good |= {"parser": parser, "options": options, "chat": chat, "comm": ffi.new("void**")}
    good |= {"tokens": [5], "text": "a", "cache_salt": "a", "request": short(), "requests": short()}
    good |= {"chunks": new("chunk", tokens=[5], blocks=[0]), "copies": [(0, 1)]}
    good |= {"model_path": tiny_model, "tensors": [("a", None)]}
    good |= {"master_addr": "127.0.0.1", "token": "a"}
    good |= {"lora": new("lora", name="a"), "name": "a"}
    good |= {"registry": call("registry_create"), "cache": "a", "tags": ["weights"]}
    optional = {"cache_salt", "ids", "token"}
    for name, names in FUNCTIONS.items():
        function, kinds = getattr(lib, f"lockstep_{name}"), signature(name).args
        if signature(name).result.cname == "void":
            function(NULL)
            continue
        for null, kind in enumerate(kinds):
            if kind.kind != "pointer":
                continue
            given, results = [], []
            for argument, each in zip(names, kinds, strict=True):
                if each.kind != "pointer":
                    given.append({"block_size": 16, "rank": 0}.get(argument, 1))
                elif argument in good and (each.item.kind != "pointer" or argument == "tags"):
                    given.append(good[argument])
                else:
                    results.append(len(given))
                    given.append(ffi.new(each))
                    ffi.buffer(given[-1])[:] = b"\1" * ffi.sizeof(each.item)
            given[null] = None
            status = function(*arguments(name, *given))
            if names[null] in optional:
                assert status == lib.LOCKSTEP_OK, (name, CError(status))
                continue
            error = CError(status)
            assert (status, error.field) == (lib.LOCKSTEP_INVALID_ARGUMENT, names[null]), name
            assert f"{names[null]} is null" in str(error)
            assert not any(given[i][0] for i in results if i != null and names[i] != "ids"), name
    lib.lockstep_parser_destroy(parser)
    lib.lockstep_job_destroy(job)
    assert owned("engine_generate", engine, short()).token_count == 2


@pytest.mark.parametrize("count", [1, 2**64 - 1])
def test_every_array_in_a_struct_is_checked(engine, load, tiny_model, count):
    runner, greedy = load("runner"), new("sampling")
    uses = {
        "options": lambda **f: ("engine_create", new("options", model=tiny_model, **f)),
        "request": lambda **f: ("engine_generate", engine, new("request", text="a", **f)),
        "sampling": lambda **f: uses["request"](sampling=new("sampling", **f)),
        "chunk": lambda **f: ("runner_run", runner, new("chunk", sampling=greedy, **f), 1),
    }
    for struct, use in uses.items():
        names = [name for name, _ in ffi.typeof(f"lockstep_{struct}").fields]
        for items, name in zip(names, names[1:], strict=False):
            if name.endswith("_count"):
                both = struct == "request" and name == "float_count"
                assert refusal(*use(**{name: count})).field == ("prompt" if both else items)


def test_null_inside_an_array_or_a_chat(engine, tiny_model):
    for fields, field in [
        ({"text": "a", "sampling": new("sampling", stop=["a", None])}, "stop"),
        ({"text": "a", "sampling": new("sampling", choices=[None])}, "choices"),
        ({"text": "a", "resume": [(0, None, 3)]}, "resume"),
        ({"chat": new("chat")}, "messages_json"),
    ]:
        assert refusal("engine_generate", engine, new("request", **fields)).field == field
    options = new("options", model=tiny_model, metrics_labels=[("a", None)])
    assert "metrics_labels" in str(refusal("engine_create", options))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[(name, "nonsense") for name in ("load_format", "device", "dtype", "kv_cache_dtype")],
        *[(name, "nonsense") for name in ("quantization", "tool_call_parser", "reasoning_parser")],
        *[(name, -1) for name in ("tensor_parallel_size", "threads", "block_size", "num_blocks")],
        ("max_model_len", -2),
        *[(name, -1) for name in ("max_num_seqs", "max_num_batched_tokens")],
        ("max_queued_requests", -1),
        ("step_timeout", -1),
        ("gpu_memory_utilization", float("nan")),
        ("kv_cache_memory_bytes", 1),
        ("model", None),
    ],
)
@pytest.mark.parametrize("kind", ["engine", "runner"])
def test_a_bad_option_is_named(tiny_model, kind, field, value):
    error = refusal(f"{kind}_create", new("options", **{"model": tiny_model, field: value}))
    assert re.search(field.replace("_", "[-_ ]"), str(error))


def test_a_bad_call_is_refused_and_the_engine_goes_on(engine, load):
    for field, value in {
        "n": -1,
        "max_tokens": -1,
        "min_tokens": -1,
        "temperature": float("nan"),
        "top_k": -2,
        "top_p": 2,
        "min_p": 2,
        "presence_penalty": 3,
        "frequency_penalty": 3,
        "repetition_penalty": -1,
        "logit_bias": [(10**6, 1)],
        "stop": [""],
        "stop_token_ids": [-1],
    }.items():
        request = new("request", text="a", sampling=new("sampling", **{field: value}))
        assert refusal("engine_generate", engine, request).field == field
    for fields in ({}, {"text": "a", "tokens": [1]}, {"tokens": [10**6]}):
        assert refusal("engine_generate", engine, new("request", **fields)).field == "prompt"
    refusal("engine_generate", engine, new("request", embeddings=[0.0] * 5))
    refusal("engine_generate", engine, new("request", chat=new("chat", messages_json="{")))
    refusal("engine_generate", engine, short(on_output=lambda *_: None))
    refusal("engine_poll", engine, 0, -1)
    refusal("engine_follow", engine)
    refusal("prefix_hashes", [1], 1, 0, None)
    refusal("job_from_fortran", 0)
    refusal("job_from_mpi", ffi.new("void**"), 8)
    assert "host_steps" in str(refusal("engine_step", engine))
    assert "skip_tokenizer_init" in str(refusal("engine_tokenizer", load(skip_tokenizer_init=True)))
    assert owned("engine_generate", engine, short()).token_count == 2


def test_each_status_and_each_thread_has_its_own_message(load):
    engine = load(host_steps=True, max_queued_requests=1)
    call("engine_submit", engine, short(), 1)
    with pytest.raises(CError, match="waiting") as full:
        call("engine_submit", engine, short(), 1)
    other = threading.Thread(target=lib.lockstep_engine_drain, args=[NULL])
    other.start()
    other.join()
    assert text(lib.lockstep_last_error()) == str(full.value)
    call("engine_drain", engine)
    with pytest.raises(CError, match="draining") as drained:
        call("engine_submit", engine, short(), 1)
    assert full.value.status == lib.LOCKSTEP_OVERLOADED
    assert drained.value.status == lib.LOCKSTEP_UNAVAILABLE
    assert text(lib.lockstep_version()) in lockstep("--version").stdout


def test_a_callback_cannot_wait_for_its_own_engine(engine):
    statuses, done = [], threading.Event()

    def on_output(output, _):
        statuses.append(
            lib.lockstep_engine_generate(*arguments("engine_generate", engine, short()))
        )
        if output.last:
            done.set()

    call("engine_submit", engine, short(on_output=on_output), 1)
    assert done.wait(60)
    assert set(statuses) == {lib.LOCKSTEP_INVALID_ARGUMENT}


def resized(structs, size, fill=b"\0"):
    """An array of them as a release with that size lays it out, and rubbish after it."""
    memory = b""
    for struct in structs:
        struct.size = size
        memory += ffi.buffer(struct)[:].ljust(size, fill)[:size]
    kept = ffi.new("char[]", memory + b"\xff" * 512)
    return ffi.gc(ffi.cast(ffi.typeof(structs[0]), kept), lambda _: kept)


def test_older_and_newer_structs_work_alone_and_in_arrays(load, tiny_model):
    options = new("options", model=tiny_model, dtype="float32")
    options = resized([options], ffi.offsetof("lockstep_options", "kv_cache_dtype"))
    engine, runner = call("engine_create", options), load("runner")
    sampling = resized(
        [new("sampling", max_tokens=3)], ffi.offsetof("lockstep_sampling", "min_tokens")
    )
    prompts = [[5, 6], [7, 8, 9], [10]]
    expected = [greedy_tokens(tiny_model, prompt, 3) for prompt in prompts]
    for size in (ffi.offsetof("lockstep_request", "priority"), ffi.sizeof("lockstep_request") + 24):
        requests = resized([new("request", tokens=p, sampling=sampling) for p in prompts], size)
        ids, got = ffi.new("uint64_t[3]"), []
        call("engine_submit", engine, requests, 3, ids)
        for each in ids:
            got.append([])
            while len(got[-1]) < 3:
                outputs = list(linked(owned("engine_poll", engine, each, 60000)))
                assert outputs
                got[-1] += [token for output in outputs for token in tokens_of(output)]
        assert got == expected
    lib.lockstep_engine_destroy(engine)

    chunks = [new("chunk", tokens=p, blocks=[i], sampling=sampling) for i, p in enumerate(prompts)]
    chunks = resized(chunks, ffi.offsetof("lockstep_chunk", "choice"))
    drawn = [result.token for result in linked(owned("runner_run", runner, chunks, 3))]
    assert drawn == [tokens[0] for tokens in expected]


def test_a_wrong_size_or_an_unknown_field_is_refused(engine):
    for size in (0, 8, 13, 2**63):
        assert "sizeof" in str(refusal("engine_generate", engine, short(size=size)))
    newer = resized([short()], ffi.sizeof("lockstep_request") + 8, fill=b"\1")
    assert "upgrade" in str(refusal("engine_generate", engine, newer))
    assert "[1]" in str(refusal("engine_submit", engine, [short(), short(size=0)], 2, None))


def interface():
    """One line for each struct, enum and function, with the names and types in their order."""
    lines = [f"{name}: {signature(name).cname}" for name in FUNCTIONS]
    for kind in STRUCTS:
        fields = "".join(f" {field.type.cname} {name};" for name, field in kind.fields)
        lines.append(f"{kind.cname}:{fields}{'' if kind.fields[0][0] == 'size' else ' END'}")
    lines += [f"{name} = {getattr(lib, name)};" for name in dir(lib) if name.isupper()]
    return [line.replace("struct ", "").replace("lockstep_", "") for line in lines]


def test_what_has_been_released_only_grows():
    """Add to abi.txt at each release, and never change a line of it but by adding fields."""
    lines = interface()
    for released in Path(__file__).with_name("abi.txt").read_text().splitlines():
        assert any(line.startswith(released) for line in lines), released


def test_no_struct_that_may_grow_ends_in_padding():
    """A later field would land in it, and read whatever an older program left there."""
    for kind in STRUCTS:
        _, last = kind.fields[-1]
        if kind.fields[0][0] == "size":
            assert last.offset + ffi.sizeof(last.type) == ffi.sizeof(kind), kind


def test_closing_the_library_leaves_a_live_engine_its_code(tiny_model):
    """As a binding's host does when it exits."""
    script = f"""
from tests.support.c_api import call, ffi, lib, new
call("engine_create", new("options", model="{tiny_model}", device="cpu", threads=1))
ffi.dlclose(lib)
assert "liblockstep.so" in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=300)
