"""Head counts and sizes may differ by layer."""

import json

import numpy as np
import pytest

from tests.support.checkpoints import TINY_LLAMA, llama_tensors, write_llama
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import write_family
from tests.support.program import batch, lockstep

# Small caches share the place of a large one, and the windowed layers differ among themselves.
BY_LAYER = {
    "01": {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32},
    "02": {"num_key_value_heads": 1, "intermediate_size": 130},
    "04": {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 8},
}
WINDOWED = [True, False, True, False, True]
CONFIG = TINY_LLAMA | {"model_type": "mistral", "num_hidden_layers": 5, "sliding_window": 20}
LAYERS = [CONFIG | BY_LAYER.get(f"{index:02}", {}) for index in range(5)]
BODY = {"prompt": np.random.default_rng(0).integers(3, 400, 70).tolist(), "max_tokens": 8}
BODY |= {"seed": 1, "n": 2, "echo": True, "logprobs": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def resize(tensors):
        for index, config in enumerate(LAYERS):
            own = llama_tensors(config, seed=index)
            tensors |= {name: own[name] for name in own if f".layers.{index}." in name}

    types = ["sliding_attention" if windowed else "full_attention" for windowed in WINDOWED]
    folder = tmp_path_factory.mktemp("uneven")
    return write_llama(folder, edit=resize, **CONFIG, layer_types=types, per_layer_config=BY_LAYER)


def error(model, choice):
    """Against a chain of `transformers`' one-layer models, each with its own config."""
    import torch
    from safetensors.torch import load_file
    from transformers import MistralConfig, MistralForCausalLM

    stored = load_file(model / "model.safetensors")
    tokens = choice["prompt_token_ids"] + choice["token_ids"]
    hidden = stored["model.embed_tokens.weight"][tokens].float()[None]
    for index, (config, windowed) in enumerate(zip(LAYERS, WINDOWED, strict=True)):
        own = config | {"num_hidden_layers": 1, "sliding_window": 20 if windowed else None}
        one = MistralForCausalLM(MistralConfig(**own, attn_implementation="eager")).eval()
        names = one.state_dict()
        one.load_state_dict({n: stored[n.replace("layers.0.", f"layers.{index}.")] for n in names})
        norm, one.model.norm = one.model.norm, torch.nn.Identity()
        with torch.no_grad():
            hidden = one.model(inputs_embeds=hidden, use_cache=False).last_hidden_state
            logprobs = one.lm_head(norm(hidden))[0].log_softmax(-1).numpy()
    expected = logprobs[np.arange(len(tokens) - 1), tokens[1:]]
    return np.abs(expected - choice["logprobs"]["token_logprobs"][1:]).max()


def test_it_agrees_with_transformers_and_has_the_same_bits_on_any_ranks(model):
    flags = ("--dtype", "float32", "--max-num-batched-tokens", 24, "--num-blocks", 6)
    alone, *shared = (batch(model, [BODY], *flags, "-tp", n)[0]["choices"] for n in (1, 2, 3))
    assert max(error(model, choice) for choice in alone) < 1e-3
    assert shared == [alone, alone]


@needs_emulator
def test_under_the_cuda_emulator(model):
    flags = ("--device", "cuda", "-tp", 2, "--num-blocks", 8, "--max-num-batched-tokens", 48)
    (reply,) = batch(model, [BODY | {"max_tokens": 3}], *flags, "--max-num-seqs", 2, env=emulated())
    assert max(error(model, choice) for choice in reply["choices"]) < 0.25  # bfloat16 keeps 8 bits.


def test_plan_counts_each_layer(model):
    from safetensors.torch import load_file

    (rank,) = json.loads(lockstep("plan", model, "--json").stdout)["ranks"]
    stored = load_file(model / "model.safetensors").values()
    assert rank["weight_bytes"] == sum(
        each.numel() * (2 if each.ndim > 1 else 4) for each in stored
    )
    assert "use at most 3 ranks" in lockstep("plan", model, "-tp", 4, status=2).stderr


@pytest.mark.parametrize(
    ("by_layer", "named"),
    [
        ({"1": {"hidden_act": "relu"}}, "per_layer_config.1.hidden_act"),
        ({"2": {"head_dim": 8}}, "per_layer_config.2 names no layer"),
        ({"1st": {"head_dim": 8}}, "per_layer_config.1st names no layer"),
        ({"0": {"num_key_value_heads": 4}}, "per_layer_config.0.num_key_value_heads"),
    ],
)
def test_what_cannot_differ_is_refused_by_name(tmp_path, by_layer, named):
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA | {"per_layer_config": by_layer}))
    assert named in lockstep("plan", tmp_path, status=2).stderr


def test_a_family_whose_layers_must_be_alike_says_so(tmp_path):
    path = write_family(tmp_path, "gpt2") / "config.json"
    by_layer = {"per_layer_config": {"0": {"n_inner": 8}}}
    path.write_text(json.dumps(json.loads(path.read_text()) | by_layer))
    assert "per_layer_config" in lockstep("plan", tmp_path, status=2).stderr
