"""Whole answers from `transformers`."""

from functools import cache

import numpy as np

from tests.support import oracle


@cache
def tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def greedy_tokens(folder, prompt, count, margin=1e-4):
    """The likeliest tokens. Each must lead by `margin`, or rounding could choose another."""
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count:
        row = oracle.logits(folder, tokens)[-1]
        second, first = np.sort(row)[-2:]
        assert first - second > margin, "two tokens nearly tie; choose another prompt"
        tokens.append(int(row.argmax()))
        if tokens[-1] == tokenizer(folder).eos_token_id:
            break
    return tokens[len(prompt) :]


def greedy_text(folder, prompt, count, margin=1e-4):
    tokens = greedy_tokens(folder, tokenizer(folder).encode(prompt), count, margin)
    return tokenizer(folder).decode(tokens, skip_special_tokens=True)
