"""What cannot run gets a message that names the cause, and every rank exits."""

import json

import numpy as np
import pytest

from tests.support.checkpoints import write_llama
from tests.support.families import CONFIGS
from tests.support.faults import TRANSPORTS
from tests.support.program import PROGRAM, batch, lockstep, unlike_ranks

GENERATE = ("--prompt", "Hello", "--max-tokens", "2")
UP = "model.layers.1.mlp.up_proj.weight"

BAD_MODELS = {
    "unknown architecture": (
        {"model_type": "mamba", "architectures": ["MambaForCausalLM"]},
        ["mamba", "MambaForCausalLM", "llama"],
    ),
    "unknown activation": ({"hidden_act": "mish"}, ["hidden_act", "mish"]),
    "unknown scaling": ({"rope_scaling": {"rope_type": "dynamic"}}, ["rope_type", "dynamic"]),
    "quantised": ({"quantization_config": {"quant_method": "hqq"}}, ["quant_method", "hqq"]),
    "wrong kind": ({"rms_norm_eps": "small"}, ["config.json", "rms_norm_eps", "number"]),
    "beyond float32": ({"rms_norm_eps": 1e300}, ["rms_norm_eps", "float32"]),
    "endless RoPE": (
        {"rope_theta": 1e-30, "rope_scaling": {"type": "linear", "factor": 1e-30}},
        ["RoPE", "not finite"],
    ),
    "uneven groups": ({"num_key_value_heads": 4}, ["num_key_value_heads", "divide"]),
    "missing tensor": ({"edit": lambda tensors: tensors.pop(UP)}, [UP]),
    "missing head": ({"edit": lambda tensors: tensors.pop("lm_head.weight")}, ["lm_head.weight"]),
    "misshapen tensor": (
        {"edit": lambda tensors: tensors.update({UP: np.zeros((3, 72))})},
        [UP, "[3, 72]", "[300, 72]"],
    ),
}


def assert_says(result, *words):
    assert result.stdout == ""
    assert result.stderr.count("error:") == 1, result.stderr
    for word in words:
        assert word in result.stderr


@pytest.mark.parametrize("case", BAD_MODELS)
def test_a_model_that_we_cannot_run(tmp_path, case):
    changes, words = BAD_MODELS[case]
    model = write_llama(tmp_path, **changes)
    assert_says(lockstep("generate", model, *GENERATE, "-tp", 2, status=2), *words)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_damaged_file_under_mpirun(tmp_path, file, damage):
    path = write_llama(tmp_path) / file
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-100])
    assert_says(lockstep("generate", tmp_path, *GENERATE, processes=2, status=2), file)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_what_only_rank_0_checks_ends_every_rank(tmp_path, transport):
    model = write_llama(tmp_path)
    (model / "generation_config.json").write_text('{"forced_bos_token_id": 100000}')
    env = TRANSPORTS[transport]
    result = lockstep("generate", model, *GENERATE, processes=3, env=env, status=2, timeout=120)
    assert_says(result, "rank 0: ", "forced_bos_token_id is 100000")


@pytest.mark.parametrize(
    ("processes", "flags", "words"),
    [
        (7, (), ["7 ranks", "6 query heads"]),
        (0, ("-tp", 7), ["7 ranks", "6 query heads"]),
        (2, ("-tp", 3), ["-tp is 3", "2 processes"]),
        (2, ("--max-model-len", 2), ["context length is 2 tokens", "--max-model-len"]),
        (0, ("--max-model-len", 9000), ["9000", "8192"]),
        (0, ("--block-size", 24), ["--block-size", "24"]),
        (0, ("--device", "cuda:"), ["--device", "cuda:2,3"]),
        (0, ("--device", "cuda:1,1"), ["names GPU 1 twice"]),
        (0, ("--dtype", "int3"), ["--dtype", "int3"]),
        (0, ("--kv-cache-memory-bytes", 100), ["--kv-cache-memory-bytes is 100"]),
    ],
)
def test_options_that_do_not_fit(tiny_model, processes, flags, words):
    result = lockstep("generate", tiny_model, *GENERATE, *flags, processes=processes, status=2)
    assert_says(result, *words)


@pytest.mark.parametrize(
    ("other", "flags", "words"),
    [
        (None, (), ["rank 1", "elsewhere"]),
        ({"seed": 1}, (), ["rank 1", "different model"]),
        ({"rope_theta": 500}, (), ["rank 1", "different model"]),
        ({}, ("--block-size", "32"), ["rank 1", "--block-size 32"]),
    ],
)
def test_one_rank_that_differs(tmp_path, tiny_model, other, flags, words):
    folder = tmp_path / "elsewhere"
    if other is not None:
        write_llama(folder, **other)
    first, second = ([PROGRAM, "generate", m, *GENERATE] for m in (tiny_model, folder))
    result = unlike_ranks(first, [*second, *flags])
    assert result.returncode == 2
    assert_says(result, *words)


def test_a_request_that_cannot_fit_fails_alone(tiny_model):
    fits = {"prompt": [5] * 60, "max_tokens": 5, "ignore_eos": True}
    bodies = [{**fits, "max_tokens": 6}, {"prompt": [5] * 200}, fits]
    pool, context, fine = batch(tiny_model, bodies, "--num-blocks", 4, "--max-model-len", 100)
    assert "needs 5 blocks" in pool["error"]["message"]
    assert "pool has 4" in pool["error"]["message"]
    assert "is 100 tokens. However, the prompt has 200 tokens" in context["error"]["message"]
    assert fine["usage"]["completion_tokens"] == 5


@pytest.mark.parametrize("family", CONFIGS)
def test_a_key_of_the_wrong_kind_in_any_family(tmp_path, family):
    # These are the last keys that each family reads, when most of its spec has been built.
    config = CONFIGS[family]
    norm_keys = ["rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"]
    for keys in (norm_keys, ["tie_word_embeddings"]):
        wrong = dict.fromkeys(keys, "x")
        if "text_config" in config:
            wrong = {"text_config": config["text_config"] | wrong}
        (tmp_path / "config.json").write_text(json.dumps(config | wrong))
        if (family, keys) != ("bart", norm_keys):  # Its epsilon is fixed.
            assert 'is "x"; it must be' in lockstep("plan", tmp_path, status=2).stderr
