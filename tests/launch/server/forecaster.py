"""A model that goes through a tool loop with no help from the request, at any usual temperature."""

import json
import uuid
from itertools import pairwise

from tests.launch.server.bodies import COMPLETIONS, tool
from tests.launch.server.scripted import END, Scripted
from tests.support.checkpoints import TINY_LLAMA, llama_tensors, save_safetensors

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = tool("weather", CITY)
QUESTION = "How is the sky in Zürich?"
ARGUMENTS = '{"city": "Zürich"}'
ANSWER = '{"sky": "sunny"}'
CALL = ['\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Zürich"}}\n']
PATCH = ['<tool_call>\n{"name": "files__patch", "arguments": {\n', '"input": "a\\nb"}}</tool_call>']

# The prompt ends with a cue, and each token decides the next.
SCRIPTS = {
    "1": ["<think>", "Hmm", ", ask.", "</think>", "Well.", "<tool_call>", *CALL, "</tool_call>"],
    "2": ["<think>Fine", ".</think>", '{"sky": ', '"sunny"}'],
    "3": PATCH,
}
TEMPLATE = (
    "{% if tools %}<|turn|>tools\n{{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n"
    "{{ 'Briefly. ' if enable_thinking is false }}{{ reasoning_effort }}"
    "{% if not tools or messages[-1].role == 'tool' %}2"
    "{% elif 'files__patch' in tools | tojson %}3{% else %}1{% endif %}{% endif %}"
)
KEYS = ["first", "second"]
KEY = {"Authorization": "Bearer first"}


def write_forecaster(folder):
    pieces = [each for script in SCRIPTS.values() for each in script]
    tags = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    ids = Scripted(folder, [*SCRIPTS, *(each for each in pieces if each not in tags)]).ids
    config = TINY_LLAMA | json.loads((folder / "config.json").read_text())
    tensors = {name: 0 * values for name, values in llama_tensors(config).items()}
    tensors["model.norm.weight"] += 1
    steps = [
        step
        for cue, script in SCRIPTS.items()
        for step in pairwise([*(ids[each] for each in [cue, *script]), END])
    ]
    for state, (token, following) in enumerate(steps):
        tensors["model.embed_tokens.weight"][token, state] = 1
        tensors["lm_head.weight"][following, state] = 8
    save_safetensors(folder / "model.safetensors", tensors, "bfloat16")
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": TEMPLATE}))
    return folder


def called(name="weather", arguments=None, call_id="call_1"):
    """As a chat template takes it."""
    function = {"name": name, "arguments": arguments or json.loads(ARGUMENTS)}
    return {"id": call_id, "type": "function", "function": function}


def expected_prompt(server, messages, **variables):
    from tests.support.greedy import tokenizer

    variables.setdefault("add_generation_prompt", "continue_final_message" not in variables)
    template = tokenizer(server.folder).apply_chat_template
    return list(template(messages, return_dict=False, **variables))


def check_prompt(server, path, body, messages, **variables):
    """The body's prompt is that of `transformers`: as long, and with the same blocks cached."""
    tokens = expected_prompt(server, messages, **variables)
    salt = {"cache_salt": uuid.uuid4().hex}
    server.json(COMPLETIONS, {"prompt": tokens, "max_tokens": 1, **salt}, KEY)
    usage = server.json(path, body | salt, KEY)["usage"]
    cached = usage.get("cache_read_input_tokens", 0)
    length = usage["input_tokens"] + cached
    cached += usage.get("input_tokens_details", {}).get("cached_tokens", 0)
    assert (length, cached) == (len(tokens), (len(tokens) - 1) // 16 * 16)


def named_events(response):
    """The data of each event, whose name must be its type."""
    assert response.status == 200
    *blocks, rest = response.read().decode().split("\n\n")
    assert rest == ""
    events = []
    for block in blocks:
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
