"""`plan` on each published `config.json` below the folder that LOCKSTEP_CONFIGS names.

Each model has a folder, with its `hf_quant_config.json` if it has one. `hf download MODEL --include
"*config.json" --local-dir FOLDER` makes one. `transformers` gives the shapes of the weights.
"""

import json
import os
import re
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import pytest

from tests.runtime.test_published_settings import planned_bytes
from tests.support import oracle

FOLDER = os.environ.get("LOCKSTEP_CONFIGS")
MODELS = sorted(file.parent for file in Path(FOLDER).rglob("config.json")) if FOLDER else []
pytestmark = pytest.mark.skipif(not MODELS, reason="LOCKSTEP_CONFIGS names no configs")

NOT_TEXT = re.compile(r"vis(ual|ion)|audio|projector|mtp")
ALWAYS_FLOAT = re.compile(r"embed|conv1d|router|gate$|kv_b_proj|weights_proj|in_proj_(a|b|ba)$")


@cache
def weights_of(config):
    """The shapes of the text model's parameters, by module."""
    import torch
    from transformers import AutoConfig

    config = json.loads(config)
    if config["model_type"] == "kimi_k25":
        config = config["text_config"]
    kind = config.pop("model_type").replace("kimi_k2", "deepseek_v3")
    settings = AutoConfig.for_model(kind, **config)
    with torch.device("meta"):
        model = oracle.model_class(settings).from_config(settings)
    return [
        (name.removesuffix(".weight"), each.shape)
        for name, each in model.named_parameters()
        if not NOT_TEXT.search(name)
    ]


def plainly(name):
    """One spelling for the names in checkpoints and in `transformers`."""
    name = re.sub(r"^((language_)?model\.|backbone\.)+", "", name)
    name = name.replace("block_sparse_moe", "mlp")
    return re.sub(r"\.experts\.(gate_)?(up|down)_proj$", r".experts.0.\2_proj", name)


def is_named(module, names):
    return any(
        re.match(name[3:], f"model.{module}")
        if name.startswith("re:")
        else fnmatchcase(f".{module}.", f"*.{plainly(name)}.*")
        for name in names
    )


def bits_of(module, shape, settings):
    """For each element, with its scales and zeros."""
    if len(shape) < 2 or "bias" in module:
        return 32
    keys = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
    left = [name for key in keys for name in settings.get(key) or []]
    left += [f"re:{key[2:]}" for key in settings.get("dynamic") or {} if key.startswith("-:")]
    if not settings or ALWAYS_FLOAT.search(module) or is_named(module, left):
        return 16
    if layers := settings.get("quantized_layers"):
        parts = module.split(".")
        above = [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
        settings = next((layers[name] for name in above if name in layers), None)
    if not settings or (module == "lm_head" and not layers):
        return 16
    if "quant_algo" in settings:  # Each row holds a copy of the tensor's scale.
        return (4.5 if "FP4" in settings["quant_algo"] else 8) + 32 / shape[-1]
    method = settings["quant_method"]
    if method == "compressed-tensors":
        weights = settings["config_groups"]["group_0"]["weights"]
        return weights["num_bits"] + 16 / (weights["group_size"] or float("inf"))
    if method in ("awq", "gptq"):
        return settings["bits"] + 24 / settings["group_size"]
    if method == "mxfp4":
        return 4.25 if ".experts." in module else 16
    return 8.25 if settings.get("weight_block_size") else 8


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: folder.name)
def test_plan_has_the_size_of_the_weights(folder):
    config = json.loads((folder / "config.json").read_text())
    settings = {}
    if (file := folder / "hf_quant_config.json").exists():
        settings = json.loads(file.read_text())["quantization"]
    for part in (config.get("text_config", {}), config):
        settings = part.pop("quantization_config", None) or settings
        for key in ("auto_map", "transformers_version"):
            part.pop(key, None)
    if layers := settings.get("quantized_layers"):
        settings["quantized_layers"] = {plainly(name): own for name, own in layers.items()}
    bits = sum(
        shape.numel() * bits_of(plainly(name), shape, settings)
        for name, shape in weights_of(json.dumps(config, sort_keys=True))
    )
    flags = () if settings else ("--dtype", "bfloat16")
    assert planned_bytes(folder, *flags) == pytest.approx(bits / 8, rel=0.005)
