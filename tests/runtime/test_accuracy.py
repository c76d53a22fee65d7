"""In float32 the engine agrees with `transformers`."""

import json

import numpy as np
import pytest

from tests.support import oracle
from tests.support.checkpoints import llama_tensors, save_safetensors, write_llama
from tests.support.program import (
    OWN_KERNELS,
    batch,
    has_bfloat16_dot,
    has_cpu_flag,
    rounding_environments,
)

PROMPT = np.random.default_rng(0).integers(3, 400, 150).tolist()
SCORED = {"echo": True, "logprobs": 3, "return_token_ids": True, "ignore_eos": True}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 64
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}

VARIANTS = {
    "bfloat16": {},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "tied": {"tie_word_embeddings": True},
    "defaults": dict.fromkeys(
        ("head_dim", "num_key_value_heads", "rms_norm_eps", "rope_theta"), ...
    ),
    "four heads": {"num_attention_heads": 4, "head_dim": 80, "intermediate_size": 50},
    "one KV head": {"num_key_value_heads": 1, "hidden_act": "gelu_pytorch_tanh"},
    "linear": {"rope_scaling": {"type": "linear", "factor": 3.0}, "hidden_act": "gelu"},
    "llama3": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "yarn": {"rope_scaling": YARN},
    "yarn tuned": {
        "rope_scaling": {**YARN, "beta_fast": 8, "mscale": 2.0, "mscale_all_dim": 0.5},
    },
}


def scored_choice(model, *flags, **options):
    body = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, **SCORED}
    return batch(model, [body], "--dtype", "float32", *flags, **options)[0]["choices"][0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_checkpoints(tmp_path, variant):
    model = write_llama(tmp_path, **VARIANTS[variant])
    choice = scored_choice(model, "-tp", 3, "--max-num-batched-tokens", 64)
    assert oracle.logprob_error(model, choice) < 1e-3
    expected = oracle.logprobs(model, PROMPT + choice["token_ids"])[len(PROMPT) - 1 : -1]
    assert choice["token_ids"] == expected.argmax(-1).tolist()


@pytest.mark.parametrize("instruction_set", ["avx2", "portable"])
def test_other_instruction_sets(tiny_model, instruction_set):
    if instruction_set == "avx2" and not has_cpu_flag("avx2"):
        pytest.skip("this chip has no AVX2")
    choice = scored_choice(tiny_model, env={"LOCKSTEP_CPU_ISA": instruction_set})
    assert oracle.logprob_error(tiny_model, choice) < 1e-3


def test_float32_is_exact_with_the_kernels_that_the_chip_chooses(tiny_model):
    assert oracle.logprob_error(tiny_model, scored_choice(tiny_model, env=OWN_KERNELS)) < 1e-3


def test_bfloat16_weights_lose_nothing(tiny_model):
    body = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, **SCORED}
    for env in [{}] + [{"LOCKSTEP_CPU_ISA": "amx"}] * has_cpu_flag("amx_bf16"):
        (reply,) = batch(tiny_model, [body], "--kv-cache-dtype", "float32", "-tp", 3, env=env)
        assert oracle.logprob_error(tiny_model, reply["choices"][0]) < 1e-3


@pytest.mark.skipif(not has_bfloat16_dot(), reason="this chip has no AVX-512 BF16")
def test_rounded_activations_lose_less_than_transformers_does_in_bfloat16(tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    body = {"prompt": PROMPT, "max_tokens": 1, **SCORED}
    places = np.arange(len(PROMPT) - 1), PROMPT[1:]
    peer = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.bfloat16)
    with torch.no_grad():
        theirs = peer(torch.tensor([PROMPT])).logits[0].double().log_softmax(-1).numpy()[places]
    expected = oracle.logprobs(tiny_model, PROMPT)[places]
    for env in rounding_environments():
        choice = batch(tiny_model, [body], env=env)[0]["choices"][0]
        ours = np.array(choice["logprobs"]["token_logprobs"][1 : len(PROMPT)])
        assert np.abs(ours - expected).mean() < np.abs(theirs - expected).mean()


def test_each_spelling_of_the_rope_settings_gives_the_same_logits(tmp_path):
    spellings = [
        {"rope_theta": 500.0, "rope_scaling": {"type": "llama3", **LLAMA3}},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {
            "rope_theta": ...,
            "rope_parameters": {"rope_type": "llama3", "rope_theta": 500, **LLAMA3},
        },
    ]
    models = [write_llama(tmp_path / str(i), **each) for i, each in enumerate(spellings)]
    first, *others = map(scored_choice, models)
    assert oracle.logprob_error(models[0], first) < 1e-3
    assert others == [first, first]


def test_a_stored_head_is_used_even_if_the_config_says_tied(tmp_path, tiny_model):
    config = json.loads((tiny_model / "config.json").read_text())
    head = {"lm_head.weight": llama_tensors(config)["lm_head.weight"]}
    model = write_llama(tmp_path, tie_word_embeddings=True, edit=lambda t: t.update(head))
    assert oracle.logprob_error(tiny_model, scored_choice(model)) < 1e-3


def test_shards_with_an_index(tmp_path, tiny_model):
    model = write_llama(tmp_path)
    (model / "model.safetensors").unlink()
    tensors = llama_tensors(json.loads((model / "config.json").read_text()))
    files = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: tensors[name] for name in tensors if files[name] == file}
        save_safetensors(model / file, part, "bfloat16")
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert oracle.logprob_error(tiny_model, scored_choice(model, "-tp", 2)) < 1e-3


def test_the_real_model_under_mpirun(real_model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(real_model)
    text = "Tensor parallelism splits each layer over several devices. 두 개의 랭크 🙂 " * 6
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    greedy = {"max_tokens": 24, "temperature": 0, "return_token_ids": True}
    bodies = [{"prompt": text, **greedy, **SCORED}, {"messages": messages, **greedy}]
    completion, chat = batch(real_model, bodies, "--dtype", "float32", processes=2)

    assert completion["choices"][0]["prompt_token_ids"] == tokenizer.encode(text)
    assert oracle.logprob_error(real_model, completion["choices"][0]) < 1e-3

    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    answer = chat["choices"][0]["token_ids"]
    assert chat["prompt_token_ids"] == prompt
    expected = oracle.logprobs(real_model, prompt + answer)[len(prompt) - 1 : -1].argmax(-1)
    assert answer == expected.tolist()
    content = chat["choices"][0]["message"]["content"]
    assert content == tokenizer.decode(answer, skip_special_tokens=True)
