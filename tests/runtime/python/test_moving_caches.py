"""Export, import and offload: the file against `transformers`, and answers against one rank."""

import asyncio
import hashlib
import json
import re
import struct

import numpy as np
import pytest
import xxhash

from tests.support import oracle
from tests.support.checkpoints import write_llama
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import write_family
from tests.support.loras import write_lora

# Each kind of cache. The delta-net is wide enough for several tiles of channels on one rank.
KINDS = {
    "mistral": {},
    "gemma3": {"num_hidden_layers": 4},
    "gemma4-edge": {},
    "phi3": {},
    "deepseek_v32": {},
    "qwen3_next": {"num_hidden_layers": 4, "linear_value_head_dim": 40},
    "nemotron_h": {"hybrid_override_pattern": "M*M*"},
}
PROMPT, OTHER, THIRD = np.random.default_rng(0).integers(3, 400, (3, 90)).tolist()
CACHED = 80


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("moving")

    def folder_of(kind):
        folder = root / kind
        return folder if folder.exists() else write_family(folder, kind, **KINDS.get(kind, {}))

    return folder_of


@pytest.fixture
def load(lockstep):
    def load(folder, tp=1, pp=1, **flags):
        flags = {"device": "cpu", "threads": 1, "max_model_len": 128, "num_blocks": 64} | flags
        return lockstep.LLM(
            folder, tensor_parallel_size=tp, pipeline_parallel_size=pp, max_num_seqs=4, **flags
        )

    return load


@pytest.fixture
def answer(lockstep):
    def answer(llm, tokens=PROMPT, lora=None, **fields):
        """The answer with its log-probabilities, and how many tokens were cached."""
        params = lockstep.SamplingParams(seed=1, max_tokens=4, logprobs=2, ignore_eos=True)
        (output,) = llm.generate(
            {"prompt_token_ids": tokens, **fields}, params, use_tqdm=False, lora_request=lora
        )
        return (output.outputs[0].token_ids, output.outputs[0].logprobs), output.num_cached_tokens

    return answer


def export(llm, tokens=PROMPT, **fields):
    return llm.export_cache({"prompt_token_ids": tokens, **fields})


def metric(llm, name):
    return float(re.search(rf"(?m)^lockstep_{name}\S* (\S+)$", llm.metrics())[1])


def header_of(cache):
    return json.loads(cache[8 : 8 + struct.unpack_from("<Q", cache)[0]])


def sealed(cache):
    return cache[:-16] + xxhash.xxh3_128_digest(cache[:-16])


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_is_the_same_on_any_ranks_and_gives_the_same_bits(kind, folder_of, load, answer):
    folder = folder_of(kind)
    alone = load(folder)
    expected, _ = answer(alone)
    cache = export(alone)
    stages = 1 if kind == "gemma4-edge" else 2
    source = load(folder, tp=3, pp=stages)
    answer(source)
    assert export(source) == cache
    for target in (load(folder), load(folder, tp=2, pp=stages)):
        assert target.import_cache(cache) == CACHED
        assert export(target) == cache
        assert answer(target) == (expected, CACHED)


@pytest.mark.parametrize("kind", KINDS)
def test_evicted_blocks_come_back_from_host_memory(kind, folder_of, load, answer):
    folder = folder_of(kind)
    alone = load(folder)
    expected, _ = answer(alone)
    shape = {"tp": 2, "pp": 1 if kind == "gemma4-edge" else 2}
    blocks = 24 if kind in ("qwen3_next", "nemotron_h") else 8
    llm = load(folder, **shape, num_blocks=blocks, kv_offloading_size=0.01)

    def crowd_out():
        for first in range(5):
            answer(llm, [first + 3, *OTHER[1:]])

    answer(llm)
    crowd_out()
    assert answer(llm) == (expected, CACHED)
    assert metric(llm, r'prompt_tokens_cached_by_source_total\S*source="host"') == CACHED
    crowd_out()
    assert export(llm) == export(alone)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_next"])
def test_a_drafter_spoils_no_block_that_moves(kind, lockstep, folder_of, load, answer):
    folder = folder_of(kind)
    alone = load(folder)
    expected, _ = answer(alone)
    drafts = {"model": str(folder_of("mistral")), "num_speculative_tokens": 3, "adaptive": False}
    flags = {"speculative_config": drafts, "kv_offloading_size": 0.01}
    llm = load(folder, tp=2, pp=2, num_blocks=8, **flags)
    assert llm.import_cache(export(alone)) == CACHED
    long = lockstep.SamplingParams(max_tokens=120, ignore_eos=True)
    llm.generate({"prompt_token_ids": OTHER[:4]}, long, use_tqdm=False)
    assert metric(llm, "spec_decode_num_draft_tokens_total") > 100
    assert export(llm) == export(alone)
    assert metric(llm, "kv_offload_loaded_blocks_total") > 0
    assert answer(llm) == (expected, CACHED)


def kept_by_transformers(folder):
    import torch

    with torch.no_grad():
        ids = torch.tensor([PROMPT[:CACHED]])
        return oracle.load(str(folder))(input_ids=ids, use_cache=True).past_key_values.layers


def assert_holds_what_transformers_keeps(cache, folder, tolerance):
    from safetensors.torch import load as read

    tensors = {name: value.float().numpy() for name, value in read(cache).items()}
    assert tensors.pop("tokens").tolist() == PROMPT[:CACHED]
    assert bytes(tensors.pop("checksum").astype("u1")) == xxhash.xxh3_128_digest(cache[:-16])

    def check(ours, theirs):
        theirs = theirs.numpy()
        assert np.abs(ours - theirs).max() < tolerance * np.abs(theirs).max()

    for number, layer in enumerate(kept_by_transformers(folder)):
        if f"caches.{number}.state" in tensors:
            check(tensors.pop(f"caches.{number}.state"), layer.recurrent_states[0][0])
            parts = [f"caches.{number}.conv_{part}" for part in ("queries", "keys", "values")]
            inputs = [tensors.pop(name).transpose(0, 2, 1).reshape(-1, 3) for name in parts]
            check(np.concatenate(inputs), layer.conv_states[0][0, :, -3:])
            continue
        for part, theirs in (("keys", layer.keys[0]), ("values", layer.values[0])):
            check(tensors.pop(f"caches.{number}.{part}")[:, -theirs.shape[1] :], theirs)
    assert not tensors


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_next"])
def test_the_file_holds_what_transformers_keeps(kind, folder_of, load, answer):
    llm = load(folder_of(kind), dtype="float32")
    answer(llm)
    assert_holds_what_transformers_keeps(export(llm), folder_of(kind), 1e-3)


@needs_emulator
def test_a_cache_moves_between_emulated_gpus(folder_of, load, answer, monkeypatch):
    for name, value in emulated(devices=2).items():
        monkeypatch.setenv(name, value)
    folder = folder_of("qwen3_next")
    flags = {"device": "cuda", "deterministic": True, "enforce_eager": True}
    flags |= {"max_num_batched_tokens": 96}
    source = load(folder, **flags)
    expected, _ = answer(source)
    cache = export(source)
    assert_holds_what_transformers_keeps(cache, folder, 0.1)

    target = load(folder, tp=2, num_blocks=24, kv_offloading_size=0.01, **flags)
    assert target.import_cache(cache) == CACHED
    tokens = header_of(cache)["tokens"]["data_offsets"][0] + 8 + struct.unpack_from("<Q", cache)[0]
    for first in range(5):  # Imports crowd it out more cheaply than prompts would.
        other = cache[:tokens] + struct.pack("<i", first) + cache[tokens + 4 :]
        target.import_cache(sealed(other))
    assert answer(target) == (expected, CACHED)
    assert metric(target, r'prompt_tokens_cached_by_source_total\S*source="host"') == CACHED
    assert export(target) == cache


def test_a_damaged_cache_is_refused_and_changes_nothing(tiny_model, load, answer):
    source, target = load(tiny_model), load(tiny_model, tp=2)
    expected, _ = answer(source)
    cache = export(source)
    places = [*range(0, 700, 7), *range(700, len(cache), 997), len(cache) - 1]
    damaged = [cache[:at] for at in places] + [cache + b"\0", b"{}" * 40]
    damaged += [cache[:at] + bytes([cache[at] ^ 4]) + cache[at + 1 :] for at in places]
    # These have a checksum that fits.
    damaged += [
        sealed(cache.replace(b"[2,80,16]", shape)) for shape in (b"[2,96,16]", b"[4,40,16]")
    ]
    damaged += [sealed(cache[:-32]), sealed(cache.replace(b"[80]", b"[-1]"))]
    for each in damaged:
        with pytest.raises(ValueError, match="cut short or damaged|is of version"):
            target.import_cache(each)
    with pytest.raises(ValueError, match="is of version 2, and this release reads version 1"):
        target.import_cache(cache.replace(b'"version":"1"', b'"version":"2"'))
    assert answer(target) == (expected, 0)


def test_another_models_cache_is_refused(tiny_model, load, answer, tmp_path):
    source = load(tiny_model)
    answer(source)
    others = [load(write_llama(tmp_path, seed=1)), load(tiny_model, kv_cache_dtype="fp8")]
    for target in others:
        with pytest.raises(ValueError, match="of another model, number format or instruction set"):
            target.import_cache(export(source))
        expected, cached = answer(target)
        assert cached == 0
    twin = load(tiny_model, tp=2, kv_cache_dtype="fp8")
    twin.import_cache(export(target))
    assert answer(twin) == (expected, CACHED)


def test_a_salt_stays_with_its_cache(tiny_model, load, answer):
    source, target = load(tiny_model), load(tiny_model)
    expected, _ = answer(source, cache_salt="secret")
    assert target.import_cache(export(source)) == 0
    cache = export(source, cache_salt="secret")
    assert b"secret" not in cache
    assert header_of(cache)["__metadata__"]["salt"] == hashlib.sha256(b"secret").hexdigest()
    for salt in (None, "other"):
        with pytest.raises(ValueError, match="under another cache_salt or adapter"):
            target.import_cache(cache, cache_salt=salt)
    assert target.import_cache(cache, cache_salt="secret") == CACHED
    assert answer(target) == (expected, 0)
    assert answer(target, cache_salt="secret") == (expected, CACHED)


def test_an_adapter_stays_with_its_cache(lockstep, tiny_model, load, answer, tmp_path):
    one, other = (
        lockstep.LoRARequest("a", seed, str(write_lora(tmp_path / str(seed), tiny_model, seed)))
        for seed in (1, 2)
    )
    source = load(tiny_model, enable_lora=True)
    target = load(tiny_model, tp=2, enable_lora=True, num_blocks=6, kv_offloading_size=0.01)
    expected, _ = answer(source, lora=one)
    cache = source.export_cache({"prompt_token_ids": PROMPT}, lora_request=one)
    for wrong in (None, other):
        with pytest.raises(ValueError, match="under another cache_salt or adapter"):
            target.import_cache(cache, lora_request=wrong)
    assert target.import_cache(cache, lora_request=one) == CACHED
    assert [answer(target, lora=wrong)[1] for wrong in (None, other)] == [0, 0]
    assert answer(target, lora=one) == (expected, CACHED)


def test_block_sizes_may_differ_where_the_cache_allows(tiny_model, folder_of, load, answer):
    source, target = load(tiny_model), load(tiny_model, block_size=32)
    expected, _ = answer(source)
    assert target.import_cache(export(source)) == 64
    assert answer(target) == (expected, 64)
    for kind in ("gemma3", "qwen3_next"):
        source = load(folder_of(kind))
        answer(source)
        with pytest.raises(ValueError, match="the same --block-size"):
            load(folder_of(kind), block_size=32).import_cache(export(source))


def test_what_cannot_move_is_refused_by_name(tiny_model, folder_of, load, answer):
    source = load(tiny_model)
    answer(source)
    with pytest.raises(ValueError, match="more than the whole pool holds"):
        load(tiny_model, num_blocks=4).import_cache(export(source))
    with pytest.raises(ValueError, match="prompt_embeds"):
        source.export_cache({"prompt_embeds": np.zeros((20, 72), np.float32)})
    with pytest.raises(ValueError, match="--no-enable-prefix-caching"):
        export(load(tiny_model, enable_prefix_caching=False))
    with pytest.raises(ValueError, match="encoder-decoder"):
        export(load(folder_of("t5")))
    for folder, flags, words in [
        (folder_of("t5"), {"kv_offloading_size": 1}, "encoder-decoder"),
        (tiny_model, {"kv_offloading_size": 1, "enable_prefix_caching": False}, "prefix cache"),
        (tiny_model, {"kv_offloading_size": -1}, "give it in GiB"),
        (tiny_model, {"kv_offloading_size": 1e-9}, "one block takes 4096 bytes"),
    ]:
        with pytest.raises(ValueError, match=words):
            load(folder, **flags)


def test_no_old_cache_outlives_a_reset_a_sleep_or_new_weights(tiny_model, load, answer, tmp_path):
    llm = load(tiny_model, tp=2, num_blocks=6, kv_offloading_size=0.01)
    expected, _ = answer(llm)
    cache = export(llm)

    def sleep_and_wake():
        llm.sleep()
        with pytest.raises(RuntimeError, match="asleep"):
            llm.import_cache(cache)
        llm.wake_up()

    newer = write_llama(tmp_path, seed=1)
    for change, after in [
        (llm.reset_prefix_cache, expected),
        (sleep_and_wake, expected),
        (lambda: llm.update_weights_from_disk(newer), answer(load(newer))[0]),
    ]:
        answer(llm, OTHER)
        assert metric(llm, "kv_offload_usage_perc") > 0
        change()
        assert metric(llm, "kv_offload_usage_perc") == 0
        assert answer(llm) == (after, 0)
        answer(llm, OTHER)
        assert answer(llm) == (after, CACHED)
    with pytest.raises(ValueError, match="of another model"):
        llm.import_cache(cache)
    assert load(newer).import_cache(export(llm)) == CACHED


def test_a_cache_moves_while_others_decode(lockstep, tiny_model, load, answer):
    source = load(tiny_model)
    answer(source)
    params = lockstep.SamplingParams(seed=2, max_tokens=1500, ignore_eos=True)

    async def run():
        llm = lockstep.AsyncLLM(tiny_model, device="cpu", threads=1, pipeline_parallel_size=2)
        outputs = llm.generate({"prompt_token_ids": THIRD}, params)
        tokens = (await anext(outputs)).outputs[0].token_ids
        assert await llm.import_cache(export(source)) == CACHED
        running = await llm.export_cache({"prompt_token_ids": THIRD + tokens})
        await outputs.aclose()
        assert await llm.export_cache({"prompt_token_ids": PROMPT}) == export(source)
        llm.shutdown()
        return tokens, running

    tokens, running = asyncio.run(run())
    answer(source, THIRD)
    assert header_of(running)["tokens"]["shape"] == [(len(THIRD + tokens) - 1) // 16 * 16]
    target = load(tiny_model, max_model_len=2048, num_blocks=128)
    target.import_cache(running)
    assert export(target, THIRD) == export(source, THIRD)
