"""A model that says whatever a request tells it to."""

import json

from tests.support.checkpoints import TINY_LLAMA, write_llama, write_tokenizer

TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>"]
END = 1


class Scripted:
    """Its logits are all zero. Each of `pieces` is a token, and each of `tags` a special one."""

    def __init__(self, folder, pieces, tags=TAGS):
        from tokenizers import pre_tokenizers

        size = TINY_LLAMA["vocab_size"] + len(pieces) + len(tags)
        self.folder = write_llama(
            folder, vocab_size=size, edit=lambda t: t["lm_head.weight"].fill(0)
        )
        write_tokenizer(folder, TINY_LLAMA["vocab_size"])
        file = json.loads((folder / "tokenizer.json").read_text())
        vocabulary = file["model"]["vocab"]
        speller = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self.ids = {"<|turn|>": 2}
        for piece in [*pieces, *tags]:
            [(spelling, _)] = speller.pre_tokenize_str(piece)
            self.ids[piece] = vocabulary.setdefault(
                piece if piece in tags else spelling, len(vocabulary)
            )
        for tag in tags:
            file["added_tokens"].append(
                file["added_tokens"][0] | {"id": self.ids[tag], "content": tag}
            )
        (folder / "tokenizer.json").write_text(json.dumps(file))

    def say(self, *pieces):
        """Request fields. Biases fall from piece to piece, and the penalty retires each in turn."""
        tokens = [*(self.ids[piece] for piece in pieces), END]
        assert len(set(tokens)) == len(tokens) < 19
        biases = {token: 1.9 - index / 10 for index, token in enumerate(tokens)}
        return {"logit_bias": biases, "presence_penalty": 2, "temperature": 0, "max_tokens": 200}
