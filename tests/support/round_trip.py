"""Random calls, rendered by Jinja itself and read back by the library's parser."""

import contextlib
import datetime
import json
import re

import jinja2
import jinja2.sandbox

from tests.support.c_api import call, ffi, lib, new, text

QUESTION = [{"role": "user", "content": "Hello"}]
NAMES = ["f", "f2", "get_weather", "ns.look-up"]
KEYS = ["s", "n", "name", "City", "a_b", "x-y", "é"]
# What a parser could take for a marker, an escape, a number or the end of something.
FRAGMENTS = [
    *("a", "word", " ", "  ", "\n", "\n\n", "\t", "é", "😀", "2", "-1.5", "true", "None", "null"),
    *('"', "'", "\\", "\\n", "{", "}", "[", "]", ",", ":", "<", ">", "&amp;", "</", "<|", "```"),
    *(
        "</parameter",
        "</arg_value",
        '<|"',
        "</｜DSML｜",
        "<parameter=n>",
        "</function>",
        "</invoke>",
    ),
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", '{"name": "f", "arguments": {}}'),
]


def _refuse(message):
    raise jinja2.TemplateError(message)


def compile_template(source):
    """As transformers sets Jinja up, but that lists may change, as in llama.cpp."""
    environment = jinja2.sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **style: json.dumps(
        value, ensure_ascii=ensure_ascii, **style
    )
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": datetime.date.today().strftime,
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    environment.filters["from_json"] = json.loads
    source = re.sub(r"(\{%-?\s*)(end)?generation\b", r"\1\2with", source)
    return environment.from_string(source)


def random_value(rng, fragments, depth=0):
    kind = rng.randrange(8 if depth < 2 else 6)
    if kind < 3:
        return "".join(rng.choices(fragments, k=rng.randrange(5)))
    if kind == 3:
        return rng.choice([0, 2, -17, 2**70, 0.5, -1e-7])
    if kind < 6:
        return rng.choice([True, False, None])
    if kind == 6:
        return [random_value(rng, fragments, depth + 1) for _ in range(rng.randrange(3))]
    keys = rng.sample(KEYS, rng.randrange(3))
    return {key: random_value(rng, fragments, depth + 1) for key in keys}


def schema_of(rng, value):
    """One that tells the value from any other with the same text."""
    kinds = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
    kind = "null" if value is None else kinds.get(type(value), "object")
    schema = {"type": kind, "description": "A value."} | ({"items": {}} if kind == "array" else {})
    if rng.randrange(3) > 0 or value in ("null", "None"):
        return schema
    return schema | {"type": [kind, "null" if kind == "string" else "string"]}


def random_calls(rng, most, fragments=FRAGMENTS):
    """Some tools, and a name and arguments for each call."""
    calls, tools = [], []
    count = rng.randint(1, most)
    for name in rng.sample(NAMES, len(NAMES)):
        arguments = {
            key: random_value(rng, fragments) for key in rng.sample(KEYS, rng.randrange(4))
        }
        properties = {key: schema_of(rng, value) for key, value in arguments.items()}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": name, "description": "A tool.", "parameters": parameters}
        tools.append({"type": "function", "function": function})
        calls.append((name, arguments))
    return tools, rng.choices(calls, k=count)


def having_called(calls, content="", spell=lambda arguments: arguments, **more):
    made = [
        {"id": f"{i:09}", "type": "function", "function": {"name": name, "arguments": spell(given)}}
        for i, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": made, **more}


def canonical(calls):
    """In which `true` is not `1`."""
    return json.dumps(calls, sort_keys=True)


def random_cuts(rng, answer):
    most = rng.choice([1, 4, 16, len(answer) + 1])
    while answer:
        size = rng.randint(1, most)
        yield answer[:size]
        answer = answer[size:]


class Reader:
    """A model's parser, with some chat template."""

    def __init__(self, model, template, **parsers):
        options = new("options", model=model, chat_template=template, device="cpu", threads=1,
                      num_blocks=4, max_model_len=16, **parsers)  # fmt: skip
        self._runner = call("runner_create", options)
        self.tokenizer = call("runner_tokenizer", self._runner)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        lib.lockstep_runner_destroy(self._runner)

    def read(self, pieces, tools, finish=lib.LOCKSTEP_FINISH_STOP, messages=QUESTION, **variables):
        """What the pieces join to. The arguments are text."""
        texts = {"messages_json": messages, "tools_json": tools, "variables_json": variables}
        chat = new("chat", **{field: json.dumps(value) for field, value in texts.items()})
        said = {"content": "", "reasoning": "", "calls": [], "ids": []}
        place = ffi.new("lockstep_output**")
        with contextlib.ExitStack() as stack:
            parser = call("parser_create", self.tokenizer, chat)
            stack.callback(lib.lockstep_parser_destroy, parser)
            for piece, reason in [*((piece.encode(), 0) for piece in pieces), (b"", finish)]:
                assert lib.lockstep_parser_push(parser, piece, len(piece), reason, place) == 0
                self._add(said, place[0])
                lib.lockstep_free(place[0])
        return said

    @staticmethod
    def _add(said, output):
        said["content"] += text(output.text, output.text_length)
        said["reasoning"] += text(output.reasoning, output.reasoning_length)
        said["called"] = output.finish_reason == lib.LOCKSTEP_FINISH_TOOL_CALLS
        piece = output.tool_calls
        while piece != ffi.NULL:
            if text(piece.id):
                said["ids"].append(text(piece.id))
                said["calls"].append([text(piece.name), ""])
            said["calls"][piece.index][1] += text(piece.arguments)
            piece = piece.next


def calls_in(said):
    return canonical([(name, json.loads(arguments)) for name, arguments in said["calls"]])
