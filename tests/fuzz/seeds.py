"""Each fuzz target's first inputs, made from the cases of the other tests."""

import base64
import json
import struct

from tests.support.checkpoints import TINY_LLAMA
from tests.support.families import CONFIGS
from tests.support.program import ROOT


def parts(*values):
    """One input, as `Parts` in fuzz.h reads it. What is not text is written as JSON."""
    texts = [v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
    return "\n====\n".join(texts).encode()


def safetensors():
    def file(data, **tensors):
        keys = ("dtype", "shape", "data_offsets")
        header = {name: dict(zip(keys, fields, strict=True)) for name, fields in tensors.items()}
        return json.dumps({"__metadata__": {"format": "pt"}, **header}) + "\n" + data

    first = file("01234567xyz", a=("BF16", [2, 2], [0, 8]), b=("U8", [3], [8, 11]))
    second = file("0123", b=("F32", [], [0, 4]), c=("BOOL", [0, 5], [4, 4]))
    yield from (parts(first), parts(second))
    yield parts(first, second, {"weight_map": {"a": "1", "b": "2"}})
    yield struct.pack("<Q", 2) + b"{}"


def config():
    generation = {"eos_token_id": [1, 2], "temperature": 0.7, "top_k": 20, "do_sample": True}
    generation |= {"num_beams": 4, "max_length": 20, "suppress_tokens": [3]}
    for each in CONFIGS.values():
        yield parts(each, generation)
    for rope in (
        {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4},
        {"type": "yarn", "factor": 4, "mscale": 1, "mscale_all_dim": 0.5, "beta_fast": 32},
        {"full_attention": {"rope_theta": 5e2, "original_max_position_embeddings": 64}},
    ):
        yield parts({**TINY_LLAMA, "rope_parameters": rope})
    scheme = {"quant_method": "compressed-tensors", "kv_cache_scheme": {}}
    yield parts({**TINY_LLAMA, "quantization_config": scheme})
    yield json.dumps(TINY_LLAMA).encode("utf-16")


def template():
    from tests.core.text.test_jinja import STATEMENTS, VARIABLES, all_expressions

    for path in sorted(ROOT.glob("tests/core/text/templates/*.jinja")):
        tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
        yield parts(path.read_text(), "", {"tools": tools})
    for source in [*STATEMENTS, *("{{ " + each + " }}" for each in all_expressions())]:
        yield parts(source, "", {name: v for name, v in VARIABLES.items() if name in source})
    yield parts("{{ messages }}", [{"role": "user", "content": [{"text": "a "}], "thinking": "b"}])


def character_map():
    """The smallest `Precompiled` normaliser that does something: U+0001 becomes "é"."""
    trie = struct.pack("<4I", 0, 1 << 10 | 0x100 | 1, 0, 0)
    table = struct.pack("<I", len(trie)) + trie + "é\0".encode()
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}


def tokenizer():
    from tokenizers import Tokenizer, models

    from tests.core.text.styles import ADDED, STYLES
    from tests.core.text.test_tokenizer import PARTS

    tokens = ["<unk>", "<s>", "</s>", "a", "b", "ab", "▁", "▁a", "Ġ", "Ã", "©", " .", "é"]
    tokens += ["<0xE2>", "<0x96>", "<0x81>"]
    text = "ab  a<s>Café ①\x01 fox <both> 12." + "ab" * 20
    settings = {"tokenizer_class": "T5Tokenizer", "clean_up_tokenization_spaces": True}
    settings |= {"eos_token": "</s>", "chat_template": [{"name": "default", "template": "a"}]}
    added = {"added_tokens_decoder": {"20": {"content": "<x>", "special": True}}}
    old_map = {"bos_token": {"content": "<s>"}, "additional_special_tokens": ["<y>"]}

    for index, stages in enumerate([*STYLES.values(), *PARTS]):
        stages = dict(stages)
        options = stages.pop("model", {})
        if index % 3 == 1:
            model = models.Unigram([(t, -1.5 - len(t)) for t in tokens], 0, index % 2 == 0)
        else:
            vocabulary = {token: i for i, token in enumerate(tokens)}
            model = models.BPE(vocabulary, [("a", "b"), ("▁", "a")], **options)
        built = Tokenizer(model)
        for name, stage in stages.items():
            setattr(built, name, stage)
        built.add_tokens([ADDED[index % len(ADDED)]])
        file = json.loads(built.to_str())
        if index % 10 == 0 and not file["normalizer"]:
            file["normalizer"] = character_map()
        yield parts(file, text, *[(), (settings | added,), (settings, old_map)][index // 3 % 3])
