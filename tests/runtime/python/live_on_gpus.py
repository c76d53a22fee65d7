"""Updates and sleep on the CUDA emulator, for a process of its own. See test_live_weights.py."""

import ctypes
import os
import re
import subprocess

import lockstep
import pytest
from safetensors.numpy import load_file

SMALL = {"device": "cuda", "max_num_batched_tokens": 24, "max_num_seqs": 2, "max_model_len": 32}


def runtime_function(name):
    """The emulator exports none, so it is found by its distance from the module's entry point."""
    path = os.environ["LOCKSTEP_CUDA_MODULE"]
    symbols = subprocess.check_output(["nm", path], text=True)
    own, entry = (
        int(re.search(rf"(\w+) [tT] {each}\n", symbols)[1], 16)
        for each in (name, "lockstep_cuda_module")
    )
    loaded = ctypes.cast(ctypes.CDLL(path).lockstep_cuda_module, ctypes.c_void_p).value
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 5)(loaded - entry + own)


class OnGpu:
    """A column-major copy on GPU 1, whose upload is queued on the default stream."""

    def __init__(self, array):
        self.array, self.shape, self.data = array.copy("F"), array.shape, ctypes.c_size_t()
        assert runtime_function("cudaSetDevice")(1, 0, 0, 0, 0) == 0
        assert (
            runtime_function("cudaMalloc")(ctypes.addressof(self.data), array.nbytes, 0, 0, 0) == 0
        )
        upload = runtime_function("cudaMemcpyAsync")
        assert upload(self.data.value, self.array.ctypes.data, array.nbytes, 1, 0) == 0
        self.array[...] = 0

    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self, stream):
        assert stream == 1
        capsule = self.array.__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        # A DLTensor starts with its data pointer, and then its device.
        ctypes.c_size_t.from_address(tensor).value = self.data.value
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        return capsule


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
    weights = load_file(f"{new}/model.safetensors")
    llm.update_weights(weights | {"lm_head.weight": OnGpu(weights["lm_head.weight"])})
    assert before != bits(llm) == expected  # So no graph still reads the old weights.

    awake = empty - free_bytes(old)
    llm.sleep()
    asleep = empty - free_bytes(old)
    assert asleep < 0.1 * awake
    trainer = lockstep.LLM(old, gpu_memory_utilization=0.8, enforce_eager=True, **SMALL)
    with pytest.raises(RuntimeError, match="out of memory"):
        llm.wake_up()
    assert llm.is_sleeping()
    del trainer
    llm.wake_up()
    assert bits(llm) == expected
