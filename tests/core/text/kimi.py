"""A small vocabulary in the files that Kimi publishes, and the `tiktoken` package's view of it."""

import base64
import functools
import json
import random

import tiktoken

from tests.core.text.styles import KIMI_WORDS
from tests.core.text.texts import HAN_AND_NEIGHBOURS, random_texts

COUNT = 3000
# Between the ids that have names lie reserved ones.
NAMED = {COUNT: "[BOS]", COUNT + 1: "[EOS]", COUNT + 2: "<|im_end|>", COUNT + 4: "<|im_user|>"}
NAMED |= {COUNT + 11: "<think>", COUNT + 255: "[PAD]"}
SPECIALS = {NAMED.get(id, f"<|reserved_token_{id}|>"): id for id in range(COUNT, COUNT + 256)}
MARKERS = [*NAMED.values(), f"<|reserved_token_{COUNT + 3}|>"]
TEMPLATE = "{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}"


@functools.cache
def tokens():
    """Stretches of text in no order. So a token has many ways to merge or none, and ranks tie."""
    rng = random.Random(0)
    text = "".join([HAN_AND_NEIGHBOURS * 30, *random_texts(100, seed=0)]).encode()
    found = dict.fromkeys(bytes([byte]) for byte in range(256))
    while len(found) < COUNT:
        at = rng.randrange(len(text))
        found[text[at : at + rng.choice([2, 2, 2, 3, 3, 4, 5, 6, 9])]] = None
    return rng.sample(list(found), COUNT)


@functools.cache
def encoding():
    ranks = {token: rank for rank, token in enumerate(tokens())}
    return tiktoken.Encoding(
        "kimi", pat_str=KIMI_WORDS, mergeable_ranks=ranks, special_tokens=SPECIALS
    )


def lines():
    return [f"{base64.b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens())]


def write_kimi(folder, text=None, names=NAMED, **settings):
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tiktoken.model").write_text("\n".join(lines()) + "\n" if text is None else text)
    added = {id: {"content": name, "special": name != "<think>"} for id, name in names.items()}
    usual = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    usual |= {"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
