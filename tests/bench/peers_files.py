"""The GGUF files that the peers read: random weights of a shape, or a real checkpoint's."""

import json
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import gguf
import numpy as np
from numpy.typing import NDArray

Config = dict[str, Any]
Array: TypeAlias = NDArray[Any]

DEVIATION = 0.02  # That of `--load-format dummy`.
# Random matrices repeat after this many weights, which changes no speed and saves minutes.
PERIOD = 32 * 65537


def read_config(folder: Path) -> Config:
    config: Config = json.loads((folder / "config.json").read_text())
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return config


def tensors_of(config: Config) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each tensor's GGUF name, own name and shape, in a tied Llama or a Granite with experts."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    experts = [config["num_local_experts"]] if "num_local_experts" in config else []
    suffix = "_exps" if experts else ""
    router = [("ffn_gate_inp", "mlp.gate", (*experts, hidden))] if experts else []
    yield "token_embd", "embed_tokens", (config["vocab_size"], hidden)
    yield "output_norm", "norm", (hidden,)
    for layer in range(config["num_hidden_layers"]):
        for theirs, ours, shape in (
            ("attn_norm", "input_layernorm", (hidden,)),
            ("attn_q", "self_attn.q_proj", (queries, hidden)),
            ("attn_k", "self_attn.k_proj", (keys, hidden)),
            ("attn_v", "self_attn.v_proj", (keys, hidden)),
            ("attn_output", "self_attn.o_proj", (hidden, queries)),
            ("ffn_norm", "post_attention_layernorm", (hidden,)),
            *router,
            (f"ffn_gate{suffix}", "mlp.gate_proj", (*experts, inner, hidden)),
            (f"ffn_up{suffix}", "mlp.up_proj", (*experts, inner, hidden)),
            (f"ffn_down{suffix}", "mlp.down_proj", (*experts, hidden, inner)),
        ):
            yield f"blk.{layer}.{theirs}", f"layers.{layer}.{ours}", shape


def write_gguf(path: Path, config: Config, fill: Callable[[Any], None]) -> Path:
    """Unless the file is there already. `fill` adds the tokenizer and the tensors."""
    if path.exists():
        return path
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, config["model_type"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.rename(path)


def random_gguf(path: Path, config: Config, type_name: str) -> Path:
    """Every matrix has the one type, the embedding too, so it has as many bits as ours."""
    kind = gguf.GGMLQuantizationType[type_name]

    def fill(writer: Any) -> None:
        writer.add_tokenizer_model("no_vocab")
        values = np.random.default_rng(0).normal(0, DEVIATION, PERIOD).astype(np.float32)
        period = gguf.quantize(values.reshape(-1, 32), kind).view(np.uint8).ravel()
        matrices: dict[tuple[int, ...], Array] = {}
        for name, _, shape in tensors_of(config):
            if len(shape) == 1:
                writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
                continue
            if name.endswith("ffn_gate_inp"):  # Their converters keep routers in float32.
                writer.add_tensor(f"{name}.weight", np.resize(values, shape))
                values = np.roll(values, -np.prod(shape))
                continue
            if shape not in matrices:
                matrices[shape] = np.resize(period, gguf.quant_shape_to_byte_shape(shape, kind))
            writer.add_tensor(f"{name}.weight", matrices[shape], raw_dtype=kind)

    return write_gguf(path, config, fill)


def read_bfloat16_tensors(path: Path) -> dict[str, Array]:
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{path}: {name} is {entry['dtype']}, and only BF16 is converted")
        begin, end = entry["data_offsets"]
        bits = np.frombuffer(data, np.uint16, (end - begin) // 2, 8 + length + begin)
        tensors[name] = (bits.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
    return tensors


def pair_rotary_rows(matrix: Array, head_dim: int) -> Array:
    """The checkpoint turns each head's halves into each other, and llama.cpp turns neighbours."""
    halves = matrix.reshape(-1, 2, head_dim // 2, matrix.shape[1])
    return halves.swapaxes(1, 2).reshape(matrix.shape)


def add_smollm_tokenizer(writer: Any, folder: Path, config: Config) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(ids))]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def real_gguf(path: Path, folder: Path) -> Path:
    """A SmolLM2 checkpoint in float16, with its tokenizer."""
    config = read_config(folder)

    def fill(writer: Any) -> None:
        add_smollm_tokenizer(writer, folder, config)
        stored = read_bfloat16_tensors(folder / "model.safetensors")
        for name, source, shape in tensors_of(config):
            values = stored[f"model.{source}.weight"]
            if name.endswith(("attn_q", "attn_k")):
                values = pair_rotary_rows(values, config["head_dim"])
            writer.add_tensor(f"{name}.weight", values.astype("f4" if len(shape) == 1 else "f2"))

    return write_gguf(path, config, fill)
