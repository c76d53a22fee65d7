"""Updates and sleep on the CUDA emulator, for a process of its own. See test_live_weights.py."""

import re

import lockstep
import pytest
from safetensors.numpy import load_file

SMALL = {"device": "cuda", "max_num_batched_tokens": 24, "max_num_seqs": 2, "max_model_len": 32}


def bits(llm):
    params = lockstep.SamplingParams(max_tokens=3, seed=1, logprobs=0, ignore_eos=True)
    choice = llm.generate([list(range(5, 23))], params, use_tqdm=False)[0].outputs[0]
    return llm.fingerprint, choice.token_ids, choice.logprobs


def free_bytes(model):
    """What an engine that fills the GPU finds for its cache."""
    flags = SMALL | {"max_num_batched_tokens": 2, "enforce_eager": True}
    metrics = lockstep.LLM(model, gpu_memory_utilization=1.0, **flags).metrics()
    return float(re.search(r"^lockstep_rank_kv_cache_bytes\S* (\S+)", metrics, re.MULTILINE)[1])


def main(old, new):
    empty = free_bytes(old)
    expected = bits(lockstep.LLM(new, **SMALL))
    llm = lockstep.LLM(old, gpu_memory_utilization=0.6, **SMALL)
    before = bits(llm)
    llm.update_weights(load_file(f"{new}/model.safetensors"))
    assert before != bits(llm) == expected  # So no graph still reads the old weights.

    awake = empty - free_bytes(old)
    llm.sleep()
    assert empty - free_bytes(old) < 0.1 * awake
    trainer = lockstep.LLM(old, gpu_memory_utilization=0.8, enforce_eager=True, **SMALL)
    with pytest.raises(RuntimeError, match="out of memory"):
        llm.wake_up()
    assert llm.is_sleeping()
    del trainer
    llm.wake_up()
    assert bits(llm) == expected
