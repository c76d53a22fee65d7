"""Each quantised layout against its maker's library, and a real model that one of them packs."""

import json
import math
from functools import partial
from statistics import fmean

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.bench.perplexity import default_text, lockstep_loss, passages_of
from tests.extended import makers
from tests.runtime.test_published_formats import choice
from tests.support import oracle
from tests.support.checkpoints import REAL_MODEL, Typed, download, save_safetensors, write_llama
from tests.support.families import write_family
from tests.support.program import batch
from tests.support.quantized_formats import AWQ, GPTQ, quantize


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    makers.install()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Keys and values have half of a block of 128, and the queries one and a half."""
    sizes = {"hidden_size": 192, "intermediate_size": 384, "head_dim": 32}
    return write_llama(tmp_path_factory.mktemp("llama"), **sizes)


def error(stored, twin):
    return oracle.logprob_error(twin, choice(stored, "--dtype", "float32", "-tp", 3))


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("FP8", {}),
        ("FP8_DYNAMIC", {}),
        ("FP8_BLOCK", {}),
        ("W8A8", {}),
        ("W8A16", {"group_size": 64}),
        ("W4A16", {"group_size": 32}),
        ("W4A16_ASYM", {"group_size": 64}),
        ("MXFP4A16", {}),
        ("NVFP4", {}),
    ],
)
def test_compressed_tensors(llama, tmp_path, preset, changes):
    assert error(*makers.compressed_tensors(llama, tmp_path, preset, **changes)) < 1e-3


def test_the_method_fp8_has_the_same_blocks(llama, tmp_path):
    stored, twin = makers.compressed_tensors(llama, tmp_path, "FP8_BLOCK")
    file = stored / "model.safetensors"
    save_file({n.replace("_scale", "_scale_inv"): t for n, t in load_file(file).items()}, file)
    config = json.loads((twin / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (stored / "config.json").write_text(json.dumps(config))
    assert error(stored, twin) < 1e-3


OTHERS = {
    "awq": (AWQ, makers.awq),
    "modelopt fp8": ({"quant_algo": "FP8"}, makers.modelopt_fp8),
    "modelopt fp8 by channel": (
        {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        partial(makers.modelopt_fp8, axis=0),
    ),
    "modelopt fp8 by block": ({"quant_algo": "FP8_PB_WO"}, partial(makers.modelopt_fp8, block=128)),
    "modelopt nvfp4": ({"quant_algo": "NVFP4"}, makers.modelopt_nvfp4),
} | {
    f"{layout}, {bits} bits": (
        GPTQ | {"bits": bits, "sym": False, "checkpoint_format": layout},
        partial(makers.gptq, bits=bits, version=version),
    )
    for version, layout in ((1, "gptq"), (2, "gptq_v2"))
    for bits in (4, 8)
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_makers(llama, tmp_path, name):
    assert error(*quantize(llama, tmp_path, *OTHERS[name])) < 1e-3


def test_gpt_oss(tmp_path):
    rng = np.random.default_rng(0)

    def with_random_codes(stored, twin):
        for name in [name for name in twin if twin[name].ndim == 3]:
            experts, inputs, outputs = stored.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            stored[f"{name}_blocks"] = Typed("U8", rng.integers(0, 256, (*shape, 16), np.uint8))
            stored[f"{name}_scales"] = Typed("U8", rng.integers(120, 124, shape, np.uint8))
            save_safetensors(tmp_path / "experts.safetensors", stored)
            twin[name] = makers.gpt_oss_values(tmp_path, name).mT.numpy()

    original = write_family(tmp_path / "original", "gpt_oss", intermediate_size=288)
    settings = {"quant_method": "mxfp4"}
    assert error(*quantize(original, tmp_path, settings, {}, with_random_codes)) < 1e-3


def test_a_real_model_on_three_ranks(tmp_path):
    from transformers import AutoTokenizer

    stored, twin = makers.compressed_tensors(
        download(REAL_MODEL), tmp_path, "W4A16_ASYM", group_size=32
    )
    flags = ["--device", "cpu", "--max-model-len", 512]
    body = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    body |= {"max_tokens": 12, "temperature": 0, "logprobs": True}
    one, three = (batch(stored, [body], *flags, "-tp", n)[0]["choices"] for n in (1, 3))
    assert "Paris" in three[0]["message"]["content"]
    assert one == three

    tokens = AutoTokenizer.from_pretrained(twin).encode(default_text()[:40_000])
    passages = passages_of(tokens, 2, 256)
    losses = [-oracle.logprobs(twin, p)[np.arange(255), p[1:]].mean() for p in passages]
    expected = math.exp(fmean(losses))
    exact, usual = (
        math.exp(lockstep_loss(stored, passages, [*flags, "-tp", 3, "--dtype", dtype]))
        for dtype in ("float32", "auto")
    )
    print(f"perplexity: {expected:.4f} unpacked, {exact:.4f} in float32, {usual:.4f} by default")
    assert exact == pytest.approx(expected, rel=1e-4)
    assert usual == pytest.approx(expected, rel=0.01)
