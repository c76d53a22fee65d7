"""Every family agrees with its reference, and gives the same bits however it is run."""

import json
from functools import cache

import numpy as np
import pytest

from tests.support import oracle
from tests.support.checkpoints import write_llama
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import CONFIGS, ENCODER_DECODERS, write_family
from tests.support.program import batch, lockstep
from tests.support.server import Server

PROMPT = np.random.default_rng(0).integers(3, 400, 90).tolist()
ALONE = ("--threads", 1, "--max-num-seqs", 1, "--no-enable-prefix-caching")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda family: write_family(tmp_path_factory.mktemp(family), family))


def request(family, prompt=PROMPT, **fields):
    body = {"prompt": prompt, "max_tokens": 40, "seed": 1, "ignore_eos": True, "logprobs": 0}
    return body | {"return_token_ids": True, "echo": family not in ENCODER_DECODERS} | fields


def choices(model, bodies, *flags, **options):
    return [reply["choices"] for reply in batch(model, bodies, *flags, **options)]


def error(model, body, *flags, **options):
    return oracle.logprob_error(model, choices(model, [body], *flags, **options)[0][0])


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("family", CONFIGS)
def test_in_float32(checkpoint, family, ranks):
    flags = ("--dtype", "float32", "-tp", ranks, "--max-num-batched-tokens", 32 * ranks)
    assert error(checkpoint(family), request(family), *flags) < 1e-3


@needs_emulator
@pytest.mark.parametrize("family", CONFIGS)
def test_under_the_cuda_emulator(checkpoint, family):
    model = checkpoint(family)
    # Where two experts nearly tie, bfloat16 may take the other. These seeds draw no such token.
    seed = 2 if family == "minimax_m2" else 1
    bodies = [request(family, PROMPT[:length], max_tokens=5, seed=seed) for length in (66, 70)]
    flags = ("--device", "cuda", "-tp", 2, "--dtype", "bfloat16", "--num-blocks", 16)
    flags += ("--max-num-batched-tokens", 48, "--max-num-seqs", 2)
    for (choice,) in choices(model, bodies, *flags, env=emulated()):
        assert oracle.logprob_error(model, choice) < 0.25  # bfloat16 keeps 8 bits.


@pytest.mark.parametrize("formats", [(), ("--quantization", "int4", "--kv-cache-dtype", "fp8")])
@pytest.mark.parametrize("family", CONFIGS)
def test_the_same_bits(checkpoint, family, formats):
    model = checkpoint(family)
    bodies = [request(family, PROMPT[:length], echo=False) for length in (1, 33, 90, 90, 64)]
    bodies[2]["n"] = 2
    expected = choices(model, bodies, *formats, *ALONE)
    crowded = ("-tp", 3, "--num-blocks", 11, "--max-num-batched-tokens", 13)
    assert choices(model, bodies, *formats, *crowded) == expected
    roomy = ("-tp", 2, "--threads", 2, "--block-size", 32)
    assert choices(model, bodies, *formats, *roomy) == expected


@pytest.mark.parametrize(
    ("family", "overrides", "flags"),
    [
        ("mistral", {"sliding_window": None}, ()),
        ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}, ()),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}, ()),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention"]}, ()),
        ("phi3", {"original_max_position_embeddings": 200}, ("--max-model-len", 200)),
        ("bloom", {"apply_residual_connection_post_layernorm": True, "n_head": 4}, ()),
        ("t5", {"relative_attention_max_distance": 128}, ()),
        ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, ()),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}, ()),
        ("olmo3", {"num_key_value_heads": 1, "layer_types": None, "num_hidden_layers": 4}, ()),
        ("gemma4", {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2}, ()),
        ("gemma4", {"attention_k_eq_v": False, "layer_types": None, "num_hidden_layers": 7}, ()),
    ],
)
def test_other_settings(tmp_path, family, overrides, flags):
    model = write_family(tmp_path, family, **overrides)
    assert error(model, request(family), "--dtype", "float32", "-tp", 2, *flags) < 1e-3


@pytest.mark.parametrize("family", [f for f in CONFIGS if f not in ("exaone", "midm")])
def test_a_folder_as_transformers_saves_it(tmp_path, checkpoint, family):
    oracle.load(str(checkpoint(family))).save_pretrained(tmp_path)
    flags = ("--dtype", "float32", "--skip-tokenizer-init")
    assert error(tmp_path, request(family, echo=False), *flags) < 1e-3


def test_old_gpt2_files_lack_the_prefix_and_carry_masks(tmp_path, checkpoint):
    def age(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = np.tri(8)[None, None]

    old, new = write_family(tmp_path, "gpt2", edit=age), checkpoint("gpt2")
    assert choices(old, [request("gpt2")]) == choices(new, [request("gpt2")])


def test_a_window_lets_a_sequence_outgrow_the_pool(checkpoint):
    body = request("mistral", PROMPT * 3, max_tokens=100)
    assert error(checkpoint("mistral"), body, "--dtype", "float32", "--num-blocks", 3) < 1e-3


def test_the_encoders_whole_input_decides_a_hit(checkpoint):
    model = checkpoint("bart")
    other = [*PROMPT[:-1], 5]
    forced = {"logit_bias": {"9": 100}}  # So that the decoder's tokens are equal.
    bodies = [request("bart", prompt, **forced) for prompt in (PROMPT, other, PROMPT)]
    replies = batch(model, bodies, "--max-num-seqs", 1, "--dtype", "float32")
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached == [0, 0, len(PROMPT)]
    for reply in replies:
        assert reply["usage"]["prompt_tokens"] == len(PROMPT)
        assert reply["choices"][0]["token_ids"] == [0] + [9] * 39
        assert oracle.logprob_error(model, reply["choices"][0]) < 1e-3


def test_an_encoders_input_cannot_be_scored(checkpoint):
    (reply,) = batch(checkpoint("t5"), [request("t5", echo=True)])
    assert "cannot score its prompt" in reply["error"]["message"]


@pytest.mark.parametrize("name", ["k_scale", "k_proj.k_scale", "k_proj.output_scale"])
def test_an_fp8_cache_takes_the_checkpoints_scales(tmp_path, tiny_model, name):
    # Keys 4096 times as large, and queries as much smaller: only a scale keeps them within FP8.
    def rescale(tensors):
        for layer in range(2):
            tensors[f"model.layers.{layer}.self_attn.k_proj.weight"] *= 4096
            tensors[f"model.layers.{layer}.self_attn.q_proj.weight"] /= 4096
            tensors[f"model.layers.{layer}.self_attn.{name}"] = np.array(4096.0)

    scheme = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    model = write_llama(tmp_path, edit=rescale, quantization_config=scheme)
    flags = ("--kv-cache-dtype", "fp8")
    body = request("llama")
    assert choices(model, [body], *flags) == choices(tiny_model, [body], *flags)


def test_gemma_3s_limit_includes_its_scaling(checkpoint):
    capacity = json.loads(lockstep("plan", checkpoint("gemma3"), "--json").stdout)
    assert capacity["max_model_len"] == 131072


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("openai-community/gpt2", "The best way to learn a language is"),
        ("google-t5/t5-small", "translate English to German: The house is wonderful."),
        ("google/flan-t5-small", "Answer in a sentence: why do birds fly south in winter?"),
    ],
)
def test_published_models_through_the_server(name, prompt):
    from transformers import AutoTokenizer

    try:
        tokenizer, model = AutoTokenizer.from_pretrained(name), oracle.load(name)
    except OSError as failure:
        pytest.skip(f"cannot download {name}: {failure}")
    inputs = tokenizer(prompt, return_tensors="pt")
    start = 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
    expected = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, start:].tolist()

    with Server(name) as server:
        reply = server.complete(prompt=prompt, max_tokens=24, temperature=0, return_token_ids=True)
    assert reply["choices"][0]["token_ids"] == expected
    assert reply["choices"][0]["text"] == tokenizer.decode(expected, skip_special_tokens=True)
