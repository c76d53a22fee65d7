"""What the tiny configs share.

Each other module here has `CONFIGS`, by family. `EDITS[family](tensors, rng)` turns the random
tensors that `transformers` would hold into those that the maker publishes. Where `transformers`
cannot serve, `SHAPES[model_type](config)` and `LOGITS[model_type](folder, tokens)` stand in.
"""

COMMON = {"vocab_size": 419, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
LLAMA_KEYS = {
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
