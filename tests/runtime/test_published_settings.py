"""What a quantised checkpoint's settings give: its size, its name, or a refusal."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.runtime import test_latent_attention, test_recurrent, test_wrappers
from tests.runtime.test_memory import PEAK
from tests.support.checkpoints import TINY_LLAMA, Typed, save_safetensors, write_llama
from tests.support.program import batch_line, command, lockstep
from tests.support.quantized_formats import AWQ, FORMATS, GPTQ, PACKED, quantize, write_settings

UP = "model.layers.1.mlp.up_proj"
FP8 = FORMATS["fp8 block"][0]
INT4 = FORMATS["packed 4"][0]


def configured(folder, settings, config=TINY_LLAMA):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"torch_dtype": "bfloat16"} | config))
    if settings:
        write_settings(folder, settings)
    return folder


def plan(folder, *flags):
    return json.loads(lockstep("plan", folder, "--json", "--device", "cpu", *flags).stdout)


def planned_bytes(folder, *flags):
    return sum(rank["weight_bytes"] for rank in plan(folder, *flags)["ranks"])


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("quant_method", {"quant_method": "bitsandbytes"}),
        ("fmt", FP8 | {"fmt": "e5m2"}),
        ("weight_block_size", FP8 | {"weight_block_size": [128, 0]}),
        ("version", AWQ | {"version": "gemv"}),
        ("bits", AWQ | {"bits": 8}),
        ("bits", GPTQ | {"bits": 3}),
        ("group_size", GPTQ | {"group_size": 0}),
        ("desc_act", GPTQ | {"desc_act": True}),
        ("checkpoint_format", GPTQ | {"checkpoint_format": "marlin"}),
        ("dynamic", GPTQ | {"dynamic": {"-:(": {}}}),
        ("actorder", PACKED(num_bits=4, group_size=32, actorder="group")),
        ("num_bits", PACKED(num_bits=2, group_size=32)),
        ("group_size", PACKED(num_bits=4)),
        ("format", INT4 | {"format": "marlin-24"}),
        ("format", INT4 | {"format": "dense"}),
        ("sparsity_config", INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}),
        ("transform_config", INT4 | {"transform_config": {"config_groups": {}}}),
        ("ignore", INT4 | {"ignore": ["re:["]}),
        ("quant_algo", {"quant_algo": "W4A8_AWQ"}),
        ("quantized_layers", {"quant_algo": "MIXED_PRECISION"}),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, key, settings):
    assert key in lockstep("plan", configured(tmp_path, settings), status=2).stderr


def changed(part, change):
    def edit(stored, _twin):
        old = stored.pop(f"{UP}.{part}", None)
        if change:
            stored[f"{UP}.{part}"] = change(old)

    return edit


@pytest.mark.parametrize(
    ("name", "part", "change"),
    [
        ("fp8 block", "weight_scale_inv", None),
        ("fp8 block", "weight_scale_inv", lambda old: Typed("F32", old.array[:-1])),
        ("fp8 block", "weight", lambda old: Typed("F8_E5M2", old.array)),
        ("fp8 block", "weight", lambda old: np.ones(old.array.shape)),
        ("fp8 tensor", "weight_scale", None),
        ("int8 channel", "weight", lambda old: Typed("U8", old.array)),
        ("packed 4 with zeros", "weight_zero_point", None),
        ("packed 4", "weight_zero_point", lambda _: Typed("I32", np.ones((25, 3), np.int32))),
        ("packed 4", "weight_g_idx", lambda _: Typed("I32", np.zeros(72, np.int32))),
        ("awq", "qweight", lambda old: Typed("I32", old.array.T)),
        ("gptq", "g_idx", lambda old: Typed("I32", old.array[::-1])),
        ("nvfp4", "weight_global_scale", lambda _: np.zeros(1)),
        ("modelopt nvfp4", "weight_scale_2", None),
        ("modelopt nvfp4", "pre_quant_scale", lambda _: np.ones(72)),
    ],
)
def test_a_tensor_is_refused_by_name(tiny_model, tmp_path, name, part, change):
    stored, _ = quantize(tiny_model, tmp_path, *FORMATS[name], changed(part, change))
    assert f"{UP}.{part}" in lockstep("generate", stored, "-p", "a", "-tp", 2, status=2).stderr


@pytest.mark.parametrize("name", ["modelopt fp8", "modelopt nvfp4", "gptq"])
def test_codes_without_their_settings_are_never_cast(tiny_model, tmp_path, name):
    stored, _ = quantize(tiny_model, tmp_path, {}, FORMATS[name][1])
    (stored / "hf_quant_config.json").unlink()
    error = lockstep("generate", stored, "-p", "a", status=2).stderr
    assert "q_proj" in error
    assert "no quantization_config" in error


@pytest.mark.parametrize(
    ("name", "shown", "agree", "conflict"),
    [
        (None, "bfloat16", [], ["awq", "compressed-tensors"]),
        ("fp8 block", "fp8", ["fp8"], ["int8", "modelopt"]),
        ("fbgemm", "fbgemm_fp8", ["fbgemm_fp8"], ["modelopt"]),
        ("awq", "awq int4", ["awq", "awq_marlin"], ["gptq", "int4"]),
        ("gptq 8", "gptq int8", ["gptq", "gptq_marlin"], ["fp8"]),
        ("nvfp4", "compressed-tensors nvfp4", ["compressed-tensors"], ["modelopt_fp4"]),
        ("modelopt nvfp4", "modelopt nvfp4", ["modelopt", "modelopt_fp4"], ["fp8"]),
    ],
)
def test_the_flag_must_agree(tmp_path, name, shown, agree, conflict):
    model = configured(tmp_path, name and FORMATS[name][0])
    assert plan(model)["dtype"] == shown
    for flag in agree:
        assert plan(model, "--quantization", flag)["dtype"] == shown
    for flag in conflict:
        error = lockstep("plan", model, "--quantization", flag, status=2).stderr
        assert f"--quantization is {flag}, but" in error


def test_a_batch_knows_what_the_tensors_mean(tiny_model, tmp_path):
    stored, _ = quantize(tiny_model, tmp_path, *FORMATS["gptq"])
    (tmp_path / "in").write_text(batch_line(0, {"prompt": [3], "max_tokens": 1}))
    words = ("batch", stored, "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert "gptq int4 (with bfloat16) weights" in lockstep(*words).stderr
    finished = "1 of 1 lines are already finished"
    assert finished in lockstep(*words, "--quantization", "gptq_marlin").stderr
    write_settings(stored, GPTQ | {"checkpoint_format": "gptq_v2"})
    assert finished not in lockstep(*words, status=None).stderr


def test_plan_has_the_size_of_gpt_oss_20b(tmp_path):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
    left = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config |= {"torch_dtype": None}  # As published, it names no type.
    model = configured(tmp_path, {"quant_method": "mxfp4", "modules_to_not_convert": left}, config)
    published = 13_761_264_768  # The total in its index.
    assert planned_bytes(model) == pytest.approx(published, rel=2e-3)
    assert planned_bytes(model, "-tp", 8) == pytest.approx(published, rel=5e-3)


LATENT = {name: config for name, (config, _) in test_latent_attention.PUBLISHED.items()}
KIMI = {"model_type": "kimi_k25", "text_config": LATENT["Kimi-K2"]}
KIMI_FLOATS = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_"]
KIMI_NVFP4_FLOATS = ["language_model.lm_head", "language_model.model.layers.0*"] + [
    f"language_model.model.layers.{layer}.{module}*"
    for layer in range(61)
    for module in ("self_attn", "mlp.shared_experts")
]
KIMI_EXPERTS = 60 * 384 * 3 * 7168 * 2048
QWEN_DYNAMIC = {"lm_head": {}, "model.language_model.embed_tokens": {}}
QWEN_DYNAMIC |= {f"-:.*{part}.*": {} for part in ("attn", "shared_expert", "mtp", "visual")}
V3_MLPS = 3 * 7168 * (58 * 257 * 2048 + 3 * 18432)
V3_ATTENTION = 61 * (7168 * (1536 + 576 + 128 * 128) + 1536 * 128 * 192)


@pytest.mark.parametrize(
    ("config", "settings", "weights", "bits"),
    [
        (LATENT["DeepSeek-V3"], FP8, V3_MLPS + V3_ATTENTION, 8.25),
        (KIMI, PACKED(num_bits=4, group_size=32, ignore=KIMI_FLOATS), KIMI_EXPERTS, 4.5),
        (
            KIMI,
            {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": KIMI_NVFP4_FLOATS},
            KIMI_EXPERTS,
            4.5 + 32 * (2 / 7168 + 1 / 2048) / 3,
        ),
        (
            {"model_type": "mistral3", "text_config": test_wrappers.MISTRAL_24B},
            FORMATS["fp8 of Mistral"][0] | {"modules_to_not_convert": ["model.vision_tower"]},
            40 * 5120 * (3 * 32768 + 2 * 4096 + 2 * 1024),
            8 + 32 * (2 * 32768 + 6144 + 2 * 5120) / (5120 * (3 * 32768 + 2 * 4096 + 2 * 1024)),
        ),
        (
            test_recurrent.PUBLISHED["Qwen3.5-397B-A17B"][0],
            GPTQ | {"group_size": 128, "dynamic": QWEN_DYNAMIC},
            60 * 512 * 3 * 4096 * 1024,
            4 + 24 / 128,
        ),
    ],
    ids=["DeepSeek-V3", "Kimi-K2.5", "Kimi-K2.6-NVFP4", "Devstral-Small-2", "Qwen3.5-GPTQ-Int4"],
)
def test_plan_of_a_published_checkpoint(tmp_path, config, settings, weights, bits):
    floats = planned_bytes(configured(tmp_path, None, config))
    expected = floats - weights * (16 - bits) / 8
    assert planned_bytes(configured(tmp_path, settings, config)) == pytest.approx(
        expected, rel=1e-4
    )


def peak(folder, *flags):
    (folder / "in").write_text(batch_line(0, {"prompt": [3], "max_tokens": 1}))
    flags += ("-i", folder / "in", "-o", folder / "out", "--skip-tokenizer-init")
    flags += ("--max-num-batched-tokens", 16, "--num-blocks", 4, "--max-model-len", 16)
    program = command("batch", folder, *flags, "--device", "cpu", "--threads", 2)
    return 1024 * int(subprocess.check_output([sys.executable, "-c", PEAK, *program]))


def check_memory(model, tensors, *flags):
    """The plan and the peak of a run, against the size of the file."""
    save_safetensors(model / "model.safetensors", tensors, "float16")
    size = (model / "model.safetensors").stat().st_size
    assert planned_bytes(model, *flags) == pytest.approx(size, rel=0.03)
    assert peak(model, *flags) - peak(write_llama(model.parent / "tiny"), *flags) < 1.1 * size


MEDIUM = TINY_LLAMA | {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 12}
MEDIUM |= {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}


@pytest.mark.parametrize(
    ("name", "left_float"),
    [
        ("fp8 block", {"modules_to_not_convert": ["gate", "model.layers.0", "k_proj"]}),
        ("awq", {"modules_to_not_convert": ["layers.0.", "k_pr"]}),
        ("gptq", {"dynamic": {r"-:model\.layers\.0\.": {}, "-:.*k_proj": {}}}),
        ("packed 4", {"ignore": ["lm_head", r"re:model\.layers\.0\.", "re:.*k_proj$", "re:up_"]}),
        ("modelopt nvfp4", {"exclude_modules": ["lm_head", "model.layers.0.*", "*.k_proj"]}),
    ],
)
def test_weights_stay_packed_and_plan_says_so(tmp_path, name, left_float):
    settings, writer = FORMATS[name]
    shapes = {f"self_attn.{part}_proj": (1024, 1024) for part in "qkvo"}
    shapes |= {"mlp.gate_proj": (2048, 1024), "mlp.up_proj": (2048, 1024)}
    shapes |= {"mlp.down_proj": (1024, 2048)}
    rng = np.random.default_rng(0)
    floats = {s: rng.standard_normal(s, np.float32) / 50 for s in set(shapes.values())}
    codes = {shape: writer(weights)[0] for shape, weights in floats.items()}
    tensors = {
        f"{table}.weight": np.ones((419, 1024)) for table in ("model.embed_tokens", "lm_head")
    }
    tensors["model.norm.weight"] = np.ones(1024)
    for layer in range(12):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{norm}.weight"] = np.ones(1024)
        for module, shape in shapes.items():
            parts = {"weight": floats[shape]} if layer == 0 or "k_" in module else codes[shape]
            tensors |= {f"model.layers.{layer}.{module}.{part}": parts[part] for part in parts}
    model = configured(
        tmp_path / "model", settings | left_float, MEDIUM | {"torch_dtype": "float16"}
    )
    check_memory(model, tensors)


@pytest.mark.parametrize("ranks", [1, 3])
def test_stacked_experts_stay_packed(tmp_path, ranks):
    config = TINY_LLAMA | {"model_type": "gpt_oss", "hidden_size": 960, "intermediate_size": 960}
    config |= {"num_local_experts": 32, "torch_dtype": "float16", "architectures": None}
    shapes = {"self_attn.q_proj": (96, 960), "self_attn.o_proj": (960, 96), "mlp.router": (32, 960)}
    shapes |= {f"self_attn.{part}_proj": (32, 960) for part in "kv"}
    layer = {f"{norm}_layernorm.weight": np.ones(960) for norm in ("input", "post_attention")}
    layer["self_attn.sinks"] = np.zeros(6)
    for module, shape in shapes.items():
        layer |= {f"{module}.weight": np.zeros(shape), f"{module}.bias": np.zeros(shape[0])}
    for name, outputs in (("mlp.experts.gate_up_proj", 1920), ("mlp.experts.down_proj", 960)):
        layer[f"{name}_blocks"] = Typed("U8", np.full((32, outputs, 30, 16), 0x19, np.uint8))
        layer[f"{name}_scales"] = Typed("U8", np.full((32, outputs, 30), 120, np.uint8))
        layer[f"{name}_bias"] = np.zeros((32, outputs))
    tensors = {f"model.layers.{i}.{name}": layer[name] for i in range(4) for name in layer}
    tensors |= {f"{name}.weight": np.ones((419, 960)) for name in ("model.embed_tokens", "lm_head")}
    tensors["model.norm.weight"] = np.ones(960)
    config["num_hidden_layers"] = 4
    model = configured(tmp_path / "model", {"quant_method": "mxfp4"}, config)
    check_memory(model, tensors, "-tp", ranks)
