"""Random LoRA adapters, and what `peft` computes with them."""

import json
import struct

import numpy as np

from tests.support import oracle
from tests.support.checkpoints import save_safetensors

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def matrix_shapes(model):
    """Of each module of a checkpoint."""
    data = (model / "model.safetensors").read_bytes()
    header = json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])
    return {
        name.removesuffix(".weight"): entry["shape"]
        for name, entry in header.items()
        if name.endswith(".weight") and len(entry["shape"]) == 2
    }


def write_lora(folder, shapes, seed=0, *, r=8, targets=PROJECTIONS, edit=None, **settings):
    """Writes PEFT's files without PyTorch, for a model's folder or its `matrix_shapes`."""
    rng = np.random.default_rng(seed)
    shapes = shapes if isinstance(shapes, dict) else matrix_shapes(shapes)
    tensors = {}
    for name, (outputs, inputs) in shapes.items():
        if name.rpartition(".")[2] in targets:
            start = f"base_model.model.{name}"
            tensors[f"{start}.lora_A.weight"] = rng.normal(0, inputs**-0.5, (r, inputs))
            tensors[f"{start}.lora_B.weight"] = rng.normal(0, 0.3 * r**-0.5, (outputs, r))
    if edit:
        edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    save_safetensors(folder / "adapter_model.safetensors", tensors, "bfloat16")
    config = {"peft_type": "LORA", "r": r, "lora_alpha": 2 * r, "target_modules": list(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return folder


def base_model(model):
    """One of its own, since `peft` changes it."""
    return oracle.load.__wrapped__(str(model))


def save_with_peft(folder, model, **settings):
    """What `peft` itself saves, with a B that is not zero."""
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    adapted = get_peft_model(base_model(model), LoraConfig(**settings))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.15)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder


def peft_error(model, adapter, choice):
    """As `oracle.logprob_error`. It checks too that the adapter makes far more of a difference."""
    import torch
    from peft import PeftModel

    adapted = PeftModel.from_pretrained(base_model(model), adapter).eval()
    prompt, inputs = choice["prompt_token_ids"], {}
    if adapted.config.is_encoder_decoder:
        inputs["input_ids"] = torch.tensor([prompt])
        prompt = [adapted.config.decoder_start_token_id]
    tokens = prompt + choice["token_ids"]
    inputs["decoder_input_ids" if inputs else "input_ids"] = torch.tensor([tokens])
    ours = [value for value in choice["logprobs"]["token_logprobs"] if value is not None]

    def error():
        with torch.no_grad():
            rows = adapted(**inputs, use_cache=False).logits[0].double().log_softmax(-1).numpy()
        return np.abs(rows[np.arange(len(tokens) - 1), tokens[1:]][-len(ours) :] - ours).max()

    with adapted.disable_adapter():
        without = error()
    assert error() < without / 4
    return error()


def modules_flag(**adapters):
    return ["--lora-modules", *(f"{name}={path}" for name, path in adapters.items())]
