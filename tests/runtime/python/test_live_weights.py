"""Updates and sleep. The oracle is a fresh engine on a folder with the same weights."""

import asyncio
import os
import shutil

import numpy as np
import pytest

from tests.support.checkpoints import TINY_LLAMA, llama_tensors, save_safetensors, write_llama
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import write_family
from tests.support.program import ROOT

PROMPT = list(range(5, 45))  # It fills two blocks, so a stale prefix would be hit.
NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LAYOUTS = [
    {},
    {"tensor_parallel_size": 3},
    {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
]


def tensors(seed, **config):
    return {k: v.astype(np.float32) for k, v in llama_tensors(TINY_LLAMA | config, seed).items()}


@pytest.fixture
def load(lockstep):
    return lambda model, **flags: lockstep.LLM(
        model, device="cpu", threads=1, num_blocks=64, skip_tokenizer_init=True, **flags
    )


@pytest.fixture
def bits(lockstep):
    def of(llm):
        params = lockstep.SamplingParams(max_tokens=6, seed=1, logprobs=0, ignore_eos=True)
        choice = llm.generate([PROMPT], params, use_tqdm=False)[0].outputs[0]
        return llm.fingerprint, choice.token_ids, choice.logprobs

    return of


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("template"), dtype="float32")


@pytest.fixture
def save(template, tmp_path_factory):
    def folder(weights, like=template):
        made = shutil.copytree(like, tmp_path_factory.mktemp("weights"), dirs_exist_ok=True)
        save_safetensors(made / "model.safetensors", weights)
        return made

    return folder


@pytest.mark.parametrize("layout", [*LAYOUTS, {"quantization": "int4"}], ids=str)
def test_an_update_gives_a_fresh_engines_bits(load, bits, save, template, layout):
    llm = load(template, **layout)
    seen = [bits(llm)]

    def check(weights):
        fresh = load(save(weights), quantization=layout.get("quantization"))
        assert bits(llm) == bits(fresh)
        assert all(bits(llm)[0] != old[0] and bits(llm)[2] != old[2] for old in seen)
        seen.append(bits(llm))

    folder = save(tensors(1))
    llm.update_weights_from_disk(folder)
    shutil.rmtree(folder)
    check(tensors(1))
    merged = tensors(1)
    for name in (UP, NORM):
        merged[name] = tensors(2)[name]
        llm.update_weights({name: merged[name]})
        check(merged)
    llm.update_weights(iter(tensors(3).items()))
    check(tensors(3))


def test_a_change_that_the_sample_misses_changes_the_fingerprint(load, save, tmp_path):
    like = write_llama(tmp_path, dtype="float32", vocab_size=2000)
    old = tensors(0, vocab_size=2000)
    new = old | {EMBEDDING: old[EMBEDDING].copy()}
    new[EMBEDDING][20] += 1
    first, second = save(old, like), save(new, like)
    llm, other = load(first, tensor_parallel_size=2), load(first)
    before = llm.fingerprint
    assert load(second).fingerprint == before  # So the sample does miss that row.
    llm.update_weights(old)
    other.sleep(2)
    other.update_weights_from_disk(first)
    assert llm.fingerprint == other.fingerprint == before
    llm.update_weights({EMBEDDING: new[EMBEDDING]})
    other.update_weights_from_disk(second)
    assert llm.fingerprint == other.fingerprint != before


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next", "deepseek_v3", "t5"])
def test_other_kinds_of_layer(load, bits, tmp_path, family):
    from safetensors.torch import load_file

    def shift(weights):
        weights.update({name: np.roll(value, 1) for name, value in weights.items()})

    old, new = write_family(tmp_path / "old", family), write_family(tmp_path / "new", family, shift)
    llm = load(old, tensor_parallel_size=2, max_model_len=64)
    before = bits(llm)
    llm.update_weights(load_file(new / "model.safetensors"))
    assert before != bits(llm) == bits(load(new, max_model_len=64))
    llm.update_weights_from_disk(old)
    llm.sleep()
    llm.wake_up()
    assert bits(llm) == before


def test_a_wrong_expert_is_found_before_anything_changes(load, bits, tmp_path):
    llm = load(write_family(tmp_path, "qwen3_moe"), tensor_parallel_size=2)
    before = bits(llm)
    with pytest.raises(ValueError, match=r"experts\.31\.up_proj\.weight has the shape"):
        llm.update_weights({"model.layers.1.mlp.experts.31.up_proj.weight": np.ones((2, 2), "f")})
    assert bits(llm) == before


def test_any_strides_and_parameters_that_need_gradients(load, bits, save, template, torch):
    new = tensors(1)
    given = {name: np.asfortranarray(value) for name, value in new.items()}
    given[NORM] = new[NORM][::-1].copy()[::-1]
    given[UP] = np.hstack([new[UP], new[UP]])[:, : new[UP].shape[1]]
    given[UP].flags.writeable = False
    given[HEAD] = torch.nn.Parameter(torch.from_numpy(new[HEAD]))
    llm = load(template)
    llm.update_weights(given)
    assert bits(llm) == bits(load(save(new)))


@pytest.mark.parametrize("head_stored", [False, True])
@pytest.mark.parametrize("head_given", [False, True])
def test_a_tied_head_follows_the_embedding(load, bits, save, tmp_path, head_stored, head_given):
    like = write_llama(tmp_path, dtype="float32", tie_word_embeddings=True)
    old, new = (tensors(seed, tie_word_embeddings=True) for seed in (0, 1))
    llm = load(save(old | {HEAD: old[EMBEDDING]} if head_stored else old, like))
    llm.update_weights(new | {HEAD: new[EMBEDDING]} if head_given else new)
    assert bits(llm) == bits(load(save(new, like)))


def test_random_weights_give_way_to_real_ones(load, bits, template):
    llm = load(template, load_format="dummy", tensor_parallel_size=2)
    with pytest.raises(ValueError, match="random, so the update must be a whole model"):
        llm.update_weights({NORM: tensors(0)[NORM]})
    with pytest.raises(ValueError, match="the model has no tensor value_head"):
        llm.update_weights(tensors(0) | {"value_head": np.ones(3, "f")})
    llm.update_weights(tensors(0))
    assert bits(llm) == bits(load(template))


@pytest.mark.parametrize("layout", LAYOUTS[::2], ids=str)
def test_a_bad_update_leaves_the_old_weights(
    lockstep, load, bits, save, template, tmp_path, layout
):
    llm, good = load(template, **layout), tensors(1)
    before, first = bits(llm), "model.layers.0.mlp.up_proj.weight"
    for weights, message in [
        ({}, "no tensors"),
        (good | {"model.norms.weight": good[NORM]}, "no tensor model.norms.weight"),
        ({"model.norms.weight": good[NORM]}, "no tensor model.norms.weight"),
        (good | {first: good[first].T}, "layers.0.mlp.up_proj.weight has the shape"),
        (good | {NORM: good[NORM].astype(np.int32)}, "model.norm.weight is I32"),
        ({NORM: good[NORM].astype(np.complex64)}, "model.norm.weight has a type"),
        ([(NORM, good[NORM])] * 2, "given twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.update_weights(weights)
    for weights in ({NORM: [1.0]}, [good[NORM]]):
        with pytest.raises(TypeError, match="tensor"):
            llm.update_weights(weights)
    cut = save(good)
    os.truncate(cut / "model.safetensors", 9000)
    for folder, message in [
        (tmp_path / "absent", "is not a folder"),
        (cut, "cut short"),
        (save({name: good[name] for name in good if name != first}), "lack the tensor"),
        (write_llama(tmp_path / "other", rope_theta=5.0), "describes another model"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.update_weights_from_disk(folder)
    assert llm.generate([PROMPT], use_tqdm=False)[0].num_cached_tokens == 32
    assert bits(llm) == before


@pytest.mark.parametrize("layout", LAYOUTS[::2], ids=str)
def test_after_a_late_failure_only_a_whole_update_serves(load, bits, template, layout):
    llm = load(template, dtype="float16", **layout)
    before = bits(llm)
    with pytest.raises(RuntimeError, match=r"too large for float16.*requests are refused"):
        llm.update_weights({UP: tensors(0)[UP] * 1e9})
    with pytest.raises(ValueError, match="must be a whole model"):
        llm.update_weights({UP: tensors(0)[UP]})
    with pytest.raises(RuntimeError, match="has no weights"):
        bits(llm)
    llm.update_weights(tensors(0))
    assert bits(llm) == before


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_sleep_at_each_level(load, bits, save, template, layout):
    llm = load(template, enable_sleep_mode=True, **layout)
    llm.update_weights({UP: tensors(1)[UP]})
    before = bits(llm)
    for level, state in enumerate(["awake", "weights_offloaded"]):
        llm.sleep(level)
        assert llm.is_sleeping()
        assert f'sleep_state="{state}"}} 1' in llm.metrics()
        with pytest.raises(RuntimeError, match="asleep"):
            bits(llm)
        llm.wake_up()
        assert bits(llm) == before
    llm.sleep(2)
    llm.wake_up()
    with pytest.raises(RuntimeError, match="has no weights"):
        bits(llm)
    llm.sleep(2)
    llm.wake_up(["weights"])
    llm.update_weights(tensors(2))
    assert llm.is_sleeping()
    llm.wake_up(["kv_cache"])
    assert bits(llm) == bits(load(save(tensors(2))))
    for wrong in (lambda: llm.sleep(3), lambda: llm.sleep(1, "now"), lambda: llm.wake_up(["all"])):
        with pytest.raises(ValueError, match="must be"):
            wrong()


def test_a_file_that_is_written_over_is_never_read(load, bits, save):
    folder = save(tensors(0))
    llm = load(folder, tensor_parallel_size=2)
    before = bits(llm)
    (folder / "model.safetensors").write_bytes(b"")
    for needs_file in (llm.sleep, lambda: llm.update_weights({NORM: tensors(1)[NORM]})):
        with pytest.raises(ValueError, match="has been written to"):
            needs_file()
    assert bits(llm) == before
    save_safetensors(folder / "model.safetensors", tensors(1))
    llm.update_weights_from_disk(folder)
    llm.sleep()
    (folder / "model.safetensors").write_bytes(b"")
    llm.wake_up()
    with pytest.raises(RuntimeError, match="has no weights"):
        bits(llm)
    llm.update_weights(tensors(0))
    assert bits(llm) == before


def test_no_answer_mixes_versions_under_load(lockstep, load, save, template):
    params = lockstep.SamplingParams(max_tokens=40, seed=3, ignore_eos=True)
    versions = [tensors(0), tensors(1)]
    wholes = [
        load(save(each)).generate([PROMPT], params, use_tqdm=False)[0].outputs[0].token_ids
        for each in versions
    ]

    async def main():
        llm = lockstep.AsyncLLM(template, device="cpu", threads=1, pipeline_parallel_size=2)
        answers, updating = [], True

        async def answer():
            return [each async for each in llm.generate(PROMPT, params)][-1].outputs[0].token_ids

        async def client():
            while updating:
                answers.append(await answer())

        clients = asyncio.gather(*(client() for _ in range(3)))
        for version in (1, 0, 1, 0):
            await llm.update_weights(versions[version])
            assert await answer() == wholes[version]
        updating = False
        await clients
        await llm.pause_generation(mode="wait")
        held = asyncio.ensure_future(answer())
        await llm.update_weights(versions[1])
        assert await llm.is_paused()
        assert not held.done()
        await llm.resume_generation()
        assert await held == wholes[1]
        return answers

    assert all(answer in wholes for answer in asyncio.run(main()))


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_gives_back_the_cpus_memory(run_python, template, level):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 8}
    script = f"""
import lockstep, psutil
resident = lambda: psutil.Process().memory_info().rss
run = lambda llm: llm.generate([[5] * 40], use_tqdm=False)
flags = dict(device="cpu", threads=1, dtype="float32", tensor_parallel_size=2, load_format="dummy")
empty = resident()
llm = lockstep.LLM("{template}", hf_overrides={sizes}, **flags)
run(llm)
awake = resident()
llm.sleep({level})
print(awake - empty, resident() - empty)
"""
    awake, asleep = map(int, run_python(script).split())
    assert awake > 150e6
    assert asleep < 0.1 * awake


@needs_emulator
def test_on_gpus(run_python, save, template):
    script = (ROOT / "tests/runtime/python/live_on_gpus.py").read_text()
    script += f"main('{template}', '{save(tensors(1))}')"
    run_python(script, **emulated(memory=200 << 20))
