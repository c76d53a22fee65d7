"""Hugging Face folders: published ones, and small random ones written without PyTorch."""

import contextlib
import json
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# No size divides evenly among 2, 3 or 5 ranks.
TINY_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 419,
    "hidden_size": 72,
    "intermediate_size": 300,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role not in ['system', 'user', 'assistant'] %}"
    "{{ raise_exception('unknown role ' + message.role) }}{% endif %}"
    "<|turn|>{{ message.role }}\n{{ message.content.strip() }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

CORPUS = (
    "The quick brown fox jumps over the lazy dog while the other dogs sleep in the sun. "
    "Ranks share the heads of attention, and every rank keeps a pool of blocks for its keys. "
    "A scheduler plans each step, then the workers compute it and the results are committed. "
    "Hello there, what is the answer to this question? Numbers like 123 and 456 are tokens too."
)


class Typed(NamedTuple):
    """A tensor that is stored as it is, under a type of safetensors' naming."""

    dtype: str
    array: np.ndarray


def as_typed(values, dtype):
    if isinstance(values, Typed):
        return values
    values = np.ascontiguousarray(values, np.float32)
    if dtype == "bfloat16":
        return Typed("BF16", (values.view(np.uint32) >> 16).astype(np.uint16))
    return Typed({"float32": "F32", "float16": "F16"}[dtype], values.astype(dtype))


def save_safetensors(path, tensors, dtype="float32"):
    header, blobs, offset = {"__metadata__": {"format": "pt"}}, [], 0
    for name, values in tensors.items():
        stored, array = as_typed(values, dtype)
        blob = array.tobytes()
        header[name] = {
            "dtype": stored,
            "shape": list(array.shape),
            "data_offsets": [offset, offset + len(blob)],
        }
        blobs.append(blob)
        offset += len(blob)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(b"".join([struct.pack("<Q", len(text)), text, *blobs]))


def save_shards(folder, shards):
    """Replaces a folder's one file of weights with shards, given as tensors by file name."""
    (folder / "model.safetensors").unlink()
    for file, tensors in shards.items():
        save_safetensors(folder / file, tensors, "bfloat16")
    places = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def llama_tensors(config, seed=0):
    """Random weights, with norms and biases far enough from 1 and 0 to matter."""
    rng = np.random.default_rng(seed)
    hidden, mlp, heads = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    head_dim = config.get("head_dim", hidden // heads)
    queries, keys = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
    tensors = {"model.embed_tokens.weight": rng.normal(0, 0.3, (config["vocab_size"], hidden))}

    def linear(name, outputs, inputs, bias=False):
        tensors[f"{name}.weight"] = rng.normal(0, 1.5 * inputs**-0.5, (outputs, inputs))
        if bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.3, outputs)

    def norm(name):
        tensors[f"{name}.weight"] = rng.uniform(0.5, 1.5, hidden)

    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        linear(f"{layer}.self_attn.q_proj", queries, hidden, attention_bias)
        linear(f"{layer}.self_attn.k_proj", keys, hidden, attention_bias)
        linear(f"{layer}.self_attn.v_proj", keys, hidden, attention_bias)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, attention_bias)
        norm(f"{layer}.post_attention_layernorm")
        linear(f"{layer}.mlp.gate_proj", mlp, hidden, mlp_bias)
        linear(f"{layer}.mlp.up_proj", mlp, hidden, mlp_bias)
        linear(f"{layer}.mlp.down_proj", hidden, mlp, mlp_bias)
    norm("model.norm")
    if not config.get("tie_word_embeddings"):
        linear("lm_head", config["vocab_size"], hidden)
    return tensors


def write_tokenizer(folder, vocab_size):
    """A byte-level BPE tokenizer that adds <s> (0). The others are </s> (1) and <|turn|> (2)."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<s>", "</s>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_llama(folder, *, seed=0, dtype="bfloat16", edit=None, **overrides):
    """Writes TINY_LLAMA with `overrides`, where ... removes a key. `edit` may change tensors."""
    config = {**TINY_LLAMA, "torch_dtype": dtype, **overrides}
    config = {key: value for key, value in config.items() if value is not ...}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = llama_tensors(config, seed)
    if edit:
        edit(tensors)
    save_safetensors(folder / "model.safetensors", tensors, dtype)
    write_tokenizer(folder, config["vocab_size"])
    return folder


def download(model, weights=True):
    """A published model's folder in the hub cache."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    # File by file, since some mirrors cannot list a model's files.
    required = ["config.json", "tokenizer.json"]
    required += ["model.safetensors", "tokenizer_config.json"] if weights else []
    paths = [hf_hub_download(model, name) for name in required]
    for name in ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json"):
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(model, name)
    return Path(paths[0]).parent
