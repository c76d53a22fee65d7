"""A checkpoint with the tensors of a 1T-parameter model, in files that are nearly all holes."""

import ctypes
import json
import mmap
import os
import struct
import subprocess

import numpy as np

from tests.support.checkpoints import save_shards
from tests.support.families import write_family
from tests.support.program import command, lockstep

LAYERS, EXPERTS, SHARDS_A_LAYER = 2, 15_360, 128
# Each matrix as NVFP4 stores it.
PARTS = {"weight": 10 << 20, "weight_scale": 1 << 20, "weight_scale_2": 4, "input_scale": 4}
FLAGS = ("-p", "Hello", "--max-tokens", 4, "--temperature", 0, "--threads", 1, "--num-blocks", 8)


def write_experts(path, layer, experts):
    header, end = {}, 0
    for expert in experts:
        for matrix in ("gate", "up", "down"):
            start = f"model.language_model.layers.{layer}.mlp.experts.{expert}.{matrix}_proj"
            for part, size in PARTS.items():
                offsets = [end, end := end + size]
                header[f"{start}.{part}"] = {
                    "dtype": "U8",
                    "shape": [size],
                    "data_offsets": offsets,
                }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, 8 + len(text) + end)
    return dict.fromkeys(header, path.name)


def cached_pages(path):
    mapped = np.memmap(path, mode="r")
    flags = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(len(mapped)), flags.ctypes) == 0
    return np.count_nonzero(flags & 1)


def test_it_opens_in_bounded_memory_and_little_of_it_is_read(tmp_path):
    tensors = {}
    model = write_family(tmp_path, "qwen3_vl", tensors.update)
    expected = lockstep("generate", model, *FLAGS).stdout
    save_shards(model, {"dense.safetensors": tensors})
    places = dict.fromkeys(tensors, "dense.safetensors")
    shards = [model / f"model-{n:05}-of-00256.safetensors" for n in range(LAYERS * SHARDS_A_LAYER)]
    for number, path in enumerate(shards):
        layer, first = divmod(number, SHARDS_A_LAYER)
        places |= write_experts(path, layer, range(first, EXPERTS, SHARDS_A_LAYER))
    index = model / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}, indent=2))
    assert len(places) > 368_000
    assert index.stat().st_size > 40e6
    assert sum(path.stat().st_size for path in shards) > 1e12

    try:
        watched = shards[::16]
        before = sum(map(cached_pages, watched))
        caps = ["prlimit", f"--data={400 << 20}", "--cpu=60", "--nofile=64", "--core=0"]
        output = subprocess.check_output([*caps, *command("generate", model, *FLAGS)], text=True)
        assert output == expected
        # Less than two pages for each expert.
        assert sum(map(cached_pages, watched)) - before < 2 * LAYERS * EXPERTS / 16
    finally:
        for path in shards:  # They would alarm whatever adds up the sizes of temporary files.
            path.unlink()
