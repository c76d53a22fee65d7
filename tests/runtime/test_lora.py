"""LoRA adapters compute what `peft` does, with the same bits whatever is around them."""

import json
from functools import cache

import numpy as np
import pytest

from tests.support.checkpoints import Typed, write_llama
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import ENCODER_DECODERS, write_family
from tests.support.loras import (
    PROJECTIONS,
    modules_flag,
    peft_error,
    save_with_peft,
    write_lora,
)
from tests.support.program import PROGRAM, batch, lockstep, unlike_ranks
from tests.support.quantized_formats import FORMATS, quantize

TOKENS = np.random.default_rng(0).integers(3, 400, 60).tolist()
BODY = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "logprobs": 0}
BODY |= {"return_token_ids": True, "prompt": TOKENS[:21]}
CPU = ("--device", "cpu", "--threads", 1, "--num-blocks", 64, "--max-model-len", 64)
ALONE = ("--max-num-seqs", 1, "--no-enable-prefix-caching")
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def choices(model, bodies, *flags, **options):
    return [reply["choices"] for reply in batch(model, bodies, *CPU, *flags, **options)]


def check_against_peft(model, adapter, *flags, twin=None, echo=True):
    """In float32 it agrees with `peft`, and the ranks change no bits."""
    flags += ("--dtype", "float32", *modules_flag(a=adapter))
    bodies = [BODY | {"model": "a", "echo": echo}]
    ours = choices(model, bodies, *flags)
    assert peft_error(twin or model, adapter, ours[0][0]) < 1e-3
    assert choices(model, bodies, *flags, "-tp", 3) == ours


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": "all-linear", "r": 5, "lora_alpha": 3.5, "use_rslora": True},
        {"target_modules": PROJECTIONS, "layers_to_transform": [1], "r": 1},
        {
            "target_modules": r".*\.(k_proj|o_proj|up_proj|down_proj)",
            "rank_pattern": {"^model.layers.0.mlp.up_proj": 16, "o_proj": 2},
            "alpha_pattern": {r"layers\.1\..*": 20, "down_proj": 1},
        },
    ],
    ids=["defaults", "rslora", "one layer", "patterns"],
)
def test_what_peft_saves(tiny_model, tmp_path, settings):
    check_against_peft(tiny_model, save_with_peft(tmp_path, tiny_model, **settings))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["phi3", "gpt2", "bloom", "t5"])
def test_fused_transposed_and_encoder_projections(tmp_path, family):
    model = write_family(tmp_path / "model", family)
    targets = ["q", "k", "v", "o", "wi", "wo"] if family == "t5" else "all-linear"
    adapter = save_with_peft(tmp_path / "a", model, target_modules=targets)
    check_against_peft(model, adapter, echo=family not in ENCODER_DECODERS)


def test_a_quantised_base(tmp_path):
    plain = write_llama(tmp_path / "plain", hidden_size=96, intermediate_size=256, head_dim=32)
    stored, twin = quantize(plain, tmp_path, *FORMATS["awq"])
    check_against_peft(stored, write_lora(tmp_path / "a", plain), twin=twin)


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    kinds = {"a": {}, "b": {"r": 3, "targets": ["v_proj"]}, "c": {"r": 16, "targets": ["o_proj"]}}
    kinds |= {"d": {"r": 13}, "e": {}}
    return {
        name: write_lora(folder / name, tiny_model, seed, **kind)
        for seed, (name, kind) in enumerate(kinds.items())
    }


def mixed(count, longest=40):
    """Each adapter several times, among requests for the base model, with prompts alike."""
    return [
        BODY
        | {"model": ["a", "b", "", "c", "d", "a", "e"][index % 7], "temperature": 1, "seed": index}
        | {"prompt": TOKENS[: longest - index * 11 % longest], "n": 1 + (index == 3)}
        for index in range(count)
    ]


@cache
def alone(model, *flags):
    return choices(model, mixed(20), *flags, *ALONE)


@pytest.mark.parametrize(
    ("flags", "processes"),
    [
        ("--threads 2", 0),
        ("--max-loras 2 --max-lora-rank 64 --max-num-batched-tokens 13 -tp 5", 0),
        ("--max-loras 1 --num-blocks 5", 0),
        ("--max-loras 3 -pp 2 -tp 2", 0),
        ("-pp 2", 2),
    ],
)
def test_the_bits_depend_on_nothing_around_a_request(tiny_model, adapters, flags, processes):
    modules = modules_flag(**adapters)
    together = choices(tiny_model, mixed(20), *modules, *flags.split(), processes=processes)
    assert together == alone(tiny_model, *modules)


@pytest.mark.parametrize("formats", ["--dtype float16", "--quantization int4"])
def test_nor_do_they_in_other_formats(tiny_model, adapters, formats):
    flags = (*modules_flag(**adapters), *formats.split())
    assert choices(tiny_model, mixed(20), *flags, "-tp", 2) == alone(tiny_model, *flags)


def test_nor_on_a_draft_model_that_has_no_adapter(tiny_model, adapters):
    modules = modules_flag(**adapters)
    drafts = json.dumps({"model": str(tiny_model), "num_speculative_tokens": 2})
    flags = ("--speculative-config", drafts, "--max-num-seqs", 2, "-tp", 2)
    assert choices(tiny_model, mixed(20), *modules, *flags) == alone(tiny_model, *modules)


def test_the_base_model_keeps_its_bits(tiny_model, adapters):
    answers = zip(mixed(20), alone(tiny_model, *modules_flag(**adapters)), strict=True)
    bodies, expected = zip(*(pair for pair in answers if not pair[0]["model"]), strict=True)
    assert choices(tiny_model, bodies) == list(expected)


def test_the_portable_kernels(tiny_model, adapters):
    body = BODY | {"model": "d", "echo": True}
    env = {"LOCKSTEP_CPU_ISA": "portable"}
    flags = (*modules_flag(**adapters), "--kv-cache-dtype", "float32", "-tp", 2)
    ((choice,),) = choices(tiny_model, [body], *flags, env=env)
    assert peft_error(tiny_model, adapters["d"], choice) < 1e-3


def test_a_prefix_is_shared_only_within_an_adapter(tiny_model, adapters):
    names = ["", "a", "twin", "b", "a", "b", ""]
    modules = modules_flag(**adapters, twin=adapters["a"])
    bodies = [BODY | {"model": name} for name in names]
    replies = batch(tiny_model, bodies, *CPU, *modules, "--max-num-seqs", 1)
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached == [0, 0, 0, 0, 16, 16, 16]


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    """Runs a small mix on the emulator. Heads of 12 make units that are not whole vectors."""
    folder = tmp_path_factory.mktemp("gpu")
    sizes = {"hidden_size": 40, "num_attention_heads": 4, "intermediate_size": 136}
    model = write_llama(folder / "model", num_hidden_layers=1, head_dim=12, **sizes)
    paths = {
        name: write_lora(folder / name, model, seed, r=3 + seed) for seed, name in enumerate("abc")
    }
    bodies = mixed(4, 12)
    bodies[0] |= {"echo": True}

    def run(*flags):
        flags += ("--device", "cuda", "--max-lora-rank", 8, *modules_flag(**paths))
        answers = choices(model, bodies, "--max-num-batched-tokens", 16, *flags, env=emulated())
        return answers, lambda index: peft_error(
            model, paths[bodies[index]["model"]], answers[index][0]
        )

    return run


@needs_emulator
def test_a_gpu_with_graphs_and_too_few_slots(on_gpu):
    _, error_of = on_gpu("-tp", 2, "--max-num-seqs", 4, "--max-loras", 2)
    assert max(map(error_of, (0, 1, 3))) < 0.15  # bfloat16 keeps 8 bits.


@needs_emulator
def test_a_deterministic_gpu(on_gpu):
    expected, error_of = on_gpu("--deterministic", "--enforce-eager", *ALONE)
    assert error_of(0) < 0.15
    assert on_gpu("--deterministic", "-tp", 2, "--max-num-seqs", 4, "--max-loras", 2)[0] == expected


def refusal(model, *flags, **options):
    return lockstep("generate", model, "-p", "Hi", *CPU, *flags, status=2, **options).stderr


def adding(name, shape=(8, 72)):
    return {"edit": lambda tensors: tensors.update({name: np.ones(shape)})}


def moving(old, new):
    def edit(tensors):
        for name in [name for name in tensors if old in name]:
            tensors[name.replace(old, new)] = tensors.pop(name)

    return {"edit": edit}


def setting_a(value):
    return {"edit": lambda tensors: tensors.update({f"{Q_PROJ}.lora_A.weight": value})}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "lora_only"}, "trained biases"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed base weights"),
        ({"init_lora_weights": "OLoRA"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "only LORA"),
        ({"r": 17}, "start with --max-lora-rank 17"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"rank_pattern": {"q_proj": 4}}, "imply [4, 72]"),
        ({"alpha_pattern": {"(": 4}}, "cannot load the adapter a"),
        ({"targets": ["lm_head"]}, "it changes lm_head"),
        ({"targets": []}, "changes no layer"),
        (moving("layers.1.", "layers.2."), "it changes model.layers.2."),
        (adding("base_model.model.model.embed_tokens.lora_embedding_A"), "lora_embedding_A"),
        (adding("base_model.model.lm_head.weight"), "lm_head.weight"),
        ({"edit": lambda tensors: tensors.pop(f"{Q_PROJ}.lora_B.weight")}, "only one of"),
        (setting_a(np.ones((8, 64))), "[8, 64]"),
        (setting_a(np.full((8, 72), np.nan)), "not a finite"),
        (setting_a(Typed("I8", np.ones((8, 72), np.int8))), "stored as I8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_applied_is_refused_by_name(tiny_model, tmp_path, change, message):
    adapter = write_lora(tmp_path, tiny_model, **change)
    assert message in refusal(tiny_model, *modules_flag(a=adapter))


def test_mistakes_in_files_and_flags(tiny_model, adapters, tmp_path):
    good, bad = adapters["a"], write_lora(tmp_path, tiny_model)
    for flags, message in [
        (["--lora-modules", good], "NAME=PATH"),
        (["--lora-modules", f"={good}"], "name has 0 bytes"),
        (["--lora-modules", f"a={good}", f"a={bad}"], "two adapters named a"),
        (modules_flag(a=good, b=bad), "this command uses one"),
        ([*modules_flag(a=good), "--served-model-name", "base", "a"], "base model's name"),
        (modules_flag(a=tiny_model), "adapter_config.json"),
        (modules_flag(a=tmp_path / "absent"), "absent"),
        (["--enable-lora", "--max-lora-rank", 513], "--max-lora-rank"),
    ]:
        assert message in refusal(tiny_model, *flags)
    weights = bad / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    assert weights.name in refusal(tiny_model, *modules_flag(a=bad), processes=2)
    weights.rename(bad / "adapter_model.bin")
    assert "pickle" in refusal(tiny_model, *modules_flag(a=bad))


def test_ranks_must_agree(tiny_model):
    words = [PROGRAM, "generate", tiny_model, "-p", "Hi", *CPU]
    assert "--max-loras 8" in unlike_ranks([*words, "--enable-lora"], words).stderr


def test_generate_uses_its_adapter_as_users_save_it(tiny_model, adapters, tmp_path):
    """With a vision tower's matrices, a byte-order mark, and vLLM's JSON form of the flag."""
    tower = adding("base_model.model.model.vision_tower.blocks.0.q_proj.lora_A.weight")
    config = write_lora(tmp_path, tiny_model, modules_to_save=[], **tower) / "adapter_config.json"
    config.write_text(config.read_text().replace(", ", ",\r\n"), "utf-8-sig")
    module = json.dumps({"name": "a", "path": str(tmp_path), "base_model_name": "any"})
    words = ["-p", ",".join(map(str, BODY["prompt"])), "--skip-tokenizer-init", "--ignore-eos"]
    words += ["--max-tokens", 3, "--temperature", 0, *CPU, "--lora-modules", module]
    ((expected,),) = choices(tiny_model, [BODY | {"model": "a"}], *modules_flag(a=adapters["a"]))
    assert expected["token_ids"] != choices(tiny_model, [BODY])[0][0]["token_ids"]
    printed = lockstep("generate", tiny_model, *words).stdout
    assert list(map(int, printed.split())) == expected["token_ids"]


def test_plan_counts_the_slots(tiny_model):
    def weight_bytes(*flags):
        plan = json.loads(lockstep("plan", tiny_model, "--json", *CPU, *flags).stdout)
        return plan["ranks"][0]["weight_bytes"]

    # The inputs and outputs of the seven projections of two layers, in 16 bits.
    least = 3 * 2 * 2 * 32 * (2 * (72 + 96) + 2 * (72 + 32) + 3 * (72 + 300))
    slots = weight_bytes("--enable-lora", "--max-loras", 3, "--max-lora-rank", 32) - weight_bytes()
    assert least <= slots < 1.3 * least
