"""What `transformers` computes, as the expected values for the engine."""

import json
from functools import lru_cache
from pathlib import Path

import numpy as np

from tests.support import family_configs, plain_models


def model_class(config):
    from transformers import (
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
        AutoModelForSeq2SeqLM,
    )

    if hasattr(config, "text_config"):
        return AutoModelForImageTextToText
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


@lru_cache(maxsize=2)
def load(folder):
    import torch
    from transformers import AutoConfig

    kind = model_class(AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def logits(folder, tokens, encoder_input=None):
    """Row i holds the float32 model's logits for the token after tokens[i]."""
    import torch
    from safetensors.torch import load_file

    config = json.loads(Path(folder, "config.json").read_text())
    if own := family_configs.LOGITS.get(config["model_type"]):
        return own(folder, tokens)
    if plain := plain_models.BY_MODEL_TYPE.get(config["model_type"]):
        stored = load_file(Path(folder, "model.safetensors"))
        return plain(config, {name: each.double().numpy() for name, each in stored.items()}, tokens)
    inputs = {"input_ids": torch.tensor([encoder_input or tokens])}
    if encoder_input:
        inputs["decoder_input_ids"] = torch.tensor([tokens])
    with torch.no_grad():
        return load(str(folder))(**inputs, use_cache=False).logits[0].double().numpy()


def logprobs(folder, tokens, encoder_input=None):
    rows = logits(folder, tokens, encoder_input)
    return rows - np.logaddexp.reduce(rows, axis=-1, keepdims=True)


def logprob_error(folder, choice):
    """The largest error in a completion choice made with `logprobs` and `return_token_ids`.

    With `echo`, the prompt's log-probabilities count too.
    """
    start = json.loads(Path(folder, "config.json").read_text()).get("decoder_start_token_id")
    prompt, encoder_input = choice["prompt_token_ids"], None
    if start is not None:
        prompt, encoder_input = [start], prompt
    tokens = prompt + choice["token_ids"]
    expected = logprobs(folder, tokens, encoder_input)[np.arange(len(tokens) - 1), tokens[1:]]
    ours = [value for value in choice["logprobs"]["token_logprobs"] if value is not None]
    assert len(ours) in (len(choice["token_ids"]), len(expected))
    return np.abs(expected[-len(ours) :] - ours).max()
