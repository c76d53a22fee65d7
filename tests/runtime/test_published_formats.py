"""Checkpoints that are already quantised compute with exactly the values that they store."""

import json
from functools import partial

import numpy as np
import pytest

from tests.support import oracle
from tests.support import quantized_formats as formats
from tests.support.checkpoints import Typed, write_llama
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import write_family
from tests.support.family_configs.experts import take_apart
from tests.support.program import batch
from tests.support.quantized_formats import FORMATS, IN_LAYERS, quantize

PROMPT = np.random.default_rng(0).integers(3, 400, 24).tolist()
BODY = {"prompt": PROMPT, "max_tokens": 3, "temperature": 0, "ignore_eos": True, "logprobs": 0}
BODY |= {"return_token_ids": True}


def choice(model, *flags, echo=True, device="cpu", **options):
    flags += ("--device", device, "--threads", 1, "--num-blocks", 8, "--max-num-seqs", 2)
    flags += ("--max-model-len", 64, "--max-num-batched-tokens", 32)
    return batch(model, [BODY | {"echo": echo}], *flags, **options)[0]["choices"][0]


def check(stored, twin, **options):
    """In float32 it agrees with `transformers`, and in its own type the ranks change no bits."""
    exact = choice(stored, "--dtype", "float32", "-tp", 3, **options)
    assert oracle.logprob_error(twin, exact) < 1e-3
    assert choice(stored, **options) == choice(stored, "-tp", 3, **options)
    return exact


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Heads of 40 start inside blocks and groups, and most matrices have a short last one."""
    sizes = {"hidden_size": 168, "intermediate_size": 304, "head_dim": 40}
    return write_llama(tmp_path_factory.mktemp("llama"), attention_bias=True, **sizes)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(llama, tmp_path, name):
    stored, twin = quantize(llama, tmp_path, *FORMATS[name])
    exact = check(stored, twin)
    if name != "nvfp4":  # Its division rounds.
        assert exact == choice(twin)


@needs_emulator
@pytest.mark.parametrize("name", ["fp8 block", "awq", "int8 channel", "mxfp4", "modelopt nvfp4"])
def test_on_cuda(llama, tmp_path, name):
    stored, twin = quantize(llama, tmp_path, *FORMATS[name])
    assert oracle.logprob_error(twin, choice(stored, "-tp", 2, device="cuda", env=emulated())) < 0.2


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("bloom", "packed 4 with zeros"),
        ("deepseek_v32", "fp8 small block"),
        ("flan-t5", "int8 channel"),
        ("gemma4-edge", "float channel"),
        ("glm4_moe", "modelopt fp8"),
        ("kimi_k25", "packed 4"),
        ("mistral3", "fp8 of Mistral"),
        ("mixtral", "awq"),
        ("nemotron_h-moe", "modelopt nvfp4"),
        ("phi3", "gptq v2"),
        ("qwen2_moe", "gptq"),
        ("qwen3_next", "fp8 small block"),
    ],
)
def test_families(tmp_path, family, name):
    original = write_family(tmp_path / "original", family)
    check(*quantize(original, tmp_path, *FORMATS[name]), echo=family != "flan-t5")


EIGHT_BITS = partial(formats.gptq, bits=8, group=64)
MIXTURES = {
    "a head and an embedding": (
        "mistral",
        formats.PACKED(num_bits=4, group_size=32, ignore=[], targets=["Linear", "Embedding"]),
        {".*": formats.packed},
    ),
    "float modules that no list names": (
        "qwen2",
        FORMATS["awq"][0],
        {".*(k_proj|0.mlp.gate_proj)": None, IN_LAYERS: formats.awq},
    ),
    "GPTQ's dynamic": (
        "qwen2_moe",
        formats.GPTQ
        | {"lm_head": True}
        | {"dynamic": {"-:.*shared": {}, r"+:.*(v_proj|\.2\.up_)": {"bits": 8, "group_size": 64}}},
        {
            ".*shared": None,
            r".*(v_proj|\.2\.up_)": EIGHT_BITS,
            f"lm_head|{IN_LAYERS}": formats.gptq,
        },
    ),
    "ModelOpt's MIXED_PRECISION": (
        "qwen3_moe",
        {"quant_algo": "MIXED_PRECISION"}
        | {
            "quantized_layers": {
                "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
                "model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
            }
        },
        {r".*0\.self_attn.q_proj": formats.fp8, ".*experts": FORMATS["modelopt nvfp4"][1]},
    ),
    "groups of compressed-tensors": (
        "mistral",
        formats.compressed("mixed-precision")
        | {
            "config_groups": {
                "rest": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}},
                "some": {"targets": ["re:.*attn"], "format": "float-quantized"}
                | {"weights": {"type": "float", "strategy": "tensor"}},
            }
        },
        {".*attn": formats.fp8, IN_LAYERS: formats.packed},
    ),
}


@pytest.mark.parametrize("case", MIXTURES)
def test_modules_that_differ(tmp_path, case):
    family, settings, writers = MIXTURES[case]
    check(*quantize(write_family(tmp_path / "original", family), tmp_path, settings, writers))


@needs_emulator
@pytest.mark.parametrize("case", ["GPTQ's dynamic", "ModelOpt's MIXED_PRECISION"])
def test_experts_that_differ_on_cuda(tmp_path, case):
    """All experts are chosen, so that no rounding can change a choice."""
    family, settings, writers = MIXTURES[case]
    original = write_family(tmp_path / "original", family, num_experts=4, num_experts_per_tok=4)
    stored, twin = quantize(original, tmp_path, settings, writers)
    assert oracle.logprob_error(twin, choice(stored, "-tp", 3, device="cuda", env=emulated())) < 0.1


def stacked(stored, twin, name, writer, turn=False):
    """Quantises each matrix of a tensor of experts, and gives the stacks of what is stored."""
    del stored[name]
    parts, values = zip(*(writer(each.T if turn else each) for each in twin[name]), strict=True)
    twin[name] = np.stack([each.T if turn else each for each in values])
    return {
        part: Typed(tensor.dtype, np.stack([each[part].array for each in parts]))
        for part, tensor in parts[0].items()
    }


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    def as_published(stored, twin):
        for name in [name for name in twin if twin[name].ndim == 3]:
            codes, scales = stacked(stored, twin, name, formats.mxfp4, turn=True).values()
            stored[f"{name}_blocks"] = Typed("U8", codes.array.reshape(*scales.array.shape, 16))
            stored[f"{name}_scales"] = scales

    folder = tmp_path_factory.mktemp("gpt_oss")
    original = write_family(folder / "original", "gpt_oss", intermediate_size=288)
    return quantize(original, folder, {"quant_method": "mxfp4"}, {}, as_published)


def test_gpt_oss(gpt_oss):
    check(*gpt_oss)


@needs_emulator
def test_gpt_oss_on_cuda(gpt_oss):
    stored, twin = gpt_oss
    assert oracle.logprob_error(twin, choice(stored, "-tp", 2, device="cuda", env=emulated())) < 0.3


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "granitemoe"])
def test_fp8_experts_that_stay_fused(tmp_path, family):
    settings, writer = formats.fp8_blocks(32, 32)

    def as_published(stored, twin):
        for name in [name for name in twin if twin[name].ndim == 3]:
            for part, tensor in stacked(stored, twin, name, writer).items():
                stored[name + part.removeprefix("weight")] = tensor

    original = write_family(tmp_path / "original", family)
    check(*quantize(original, tmp_path, settings, writer, as_published))


def test_experts_one_by_one_where_the_original_fuses_them(tmp_path):
    original = write_family(tmp_path / "original", "qwen3_5_moe", take_apart)
    stored, twin = quantize(original, tmp_path, *FORMATS["gptq"])
    assert choice(stored, "--dtype", "float32", "-tp", 2) == choice(twin)


def test_gptq_turns_gpt2s_matrices(tmp_path):
    def turned(weights):
        tensors, values = formats.gptq(weights.T)
        return tensors, values.T

    check(*quantize(write_family(tmp_path / "original", "gpt2"), tmp_path, formats.GPTQ, turned))


def test_fp8_while_loading(llama, tmp_path):
    _, twin = quantize(llama, tmp_path, {}, {".*": partial(formats.fp8, rows=1, columns=128)})
    flags = ("--quantization", "fp8", "--dtype", "float32")
    assert choice(llama, *flags, "-tp", 3) == choice(llama, *flags) == choice(twin)


@needs_emulator
def test_fp8_while_loading_on_cuda(llama, tmp_path):
    _, twin = quantize(llama, tmp_path, {}, {".*": partial(formats.fp8, rows=1, columns=128)})
    ours = choice(llama, "--quantization", "fp8", "-tp", 2, device="cuda", env=emulated())
    assert oracle.logprob_error(twin, ours) < 0.2


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_vl_moe", "gemma4-edge"])
def test_fp8_while_loading_keeps_the_bits(tmp_path, family):
    model = write_family(tmp_path, family)
    flags = ("--quantization", "fp8")
    assert choice(model, *flags, "-tp", 3) == choice(model, *flags) != choice(model)


@pytest.mark.parametrize("name", ["fp8 block", "awq", "int8 channel", "mxfp4", "modelopt nvfp4"])
def test_random_codes(tmp_path, name):
    model = write_family(tmp_path, "gpt_oss")
    floats = choice(model, "--load-format", "dummy")
    formats.write_settings(model, FORMATS[name][0])
    codes = choice(model, "--load-format", "dummy")
    assert floats != codes == choice(model, "--load-format", "dummy", "-tp", 3)
    assert np.isfinite(codes["logprobs"]["token_logprobs"][1:]).all()


@pytest.mark.parametrize(
    ("family", "name", "scale"),
    [("mistral", "k_scale", [[[1024.0]], [[4096.0]]]), ("deepseek_v3", "k_proj.k_scale", 4096.0)],
)
def test_cache_scales_by_head_and_for_latents(tmp_path, family, name, scale):
    """What is cached is 4096 times as large, and what reads it as much smaller."""

    def rescale(tensors):
        for layer in range(2):
            scope = f"model.layers.{layer}.self_attn."
            tensors[scope + name] = np.array(scale)
            if family == "mistral":
                tensors[scope + "k_proj.weight"] *= 4096
                tensors[scope + "q_proj.weight"] /= 4096
                continue
            tensors[scope + "kv_a_layernorm.weight"] *= 4096
            tensors[scope + "kv_b_proj.weight"] /= 4096
            tensors[scope + "kv_a_proj_with_mqa.weight"][32:] *= 4096
            tensors[scope + "q_b_proj.weight"].reshape(6, 32, -1)[:, 24:] /= 4096

    scaled = write_family(tmp_path / "scaled", family, rescale)
    (scaled / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}})
    )
    flags = ("--kv-cache-dtype", "fp8")
    assert choice(scaled, *flags) == choice(write_family(tmp_path / "plain", family), *flags)
