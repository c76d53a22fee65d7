"""Each fuzz target's first inputs, made from the cases of the other tests."""

import base64
import json
import struct

from tests.support.checkpoints import TINY_LLAMA
from tests.support.families import CONFIGS
from tests.support.program import ROOT
from tests.support.quantized_formats import FORMATS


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
    for scheme, _ in FORMATS.values():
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


def request():
    from tests.launch.server.bodies import EXACT, HELLO, named, tool
    from tests.launch.server.test_refusals import bad_requests

    yield from (parts(body) for _, body, _ in bad_requests() if len(str(body)) < 400)
    yield parts({"prompt": ["aé", [1, 2]], "n": 2, "echo": True, "stop": ["a"], **EXACT}, "é")
    yield parts({"prompt": [1], "n": 2, "resume_token_ids": [[1], None], "tokens": [2], **EXACT})

    schema = {"properties": {"x": {"$ref": "#/$defs/X"}}, "$defs": {"X": {"enum": [1]}}}
    calls = [tool("f", arguments='{"x": 1}') | {"id": name} for name in "ab"]
    result = {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "a"}]}
    chat = {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}, result]}
    chat["tools"] = [tool("f", schema), tool("g")]
    call = '{"name": "f", "arguments": {"x": ["\\"}"]}}'
    for fields, answer in [
        ({}, f"So <tool_call>\n{call}\n</tool_call>"),
        ({"stream": True, "logprobs": True}, f"<think>a</think><|python_tag|>{call}; {call}"),
        ({"tool_choice": "required"}, f"[{call}, {call}]"),
        ({"tool_choice": named("f"), "chat_template_kwargs": {"think": 1}}, f"a</think>{call}"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}, call),
        ({"continue_final_message": True, "echo": True, "parallel_tool_calls": False}, call * 2),
    ]:
        yield parts(chat | fields, answer)

    item = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    items = [*HELLO, item, {"type": "function_call_output", "call_id": "a", "output": "b"}]
    tools = [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}]
    use = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}],
    }
    used = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}
    for body in [
        {
            "input": items,
            "tools": [*tools, {"type": "function", "name": "f"}],
            "truncation": "auto",
        },
        {"messages": [*HELLO, use, used], "tools": [{"name": "f", "input_schema": schema}]},
    ]:
        for stream in (False, True):
            yield parts(
                body | {"max_tokens": 9, "stream": stream}, f"<tool_call>{call}</tool_call>"
            )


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
