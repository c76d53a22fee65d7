"""A random model whose chat template shows tools, and a tool whose calls are always short."""

import json

from tests.support.checkpoints import write_llama

TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|turn|>system\n{{ tools | tojson }} {{ hint }}{{ eos_token }}\n"
    "{% endif %}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SCHEMA = {
    "type": "object",
    "properties": {"room": {"enum": ["hall", "attic"]}, "on": {"type": "boolean"}},
    "required": ["room", "on"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "set_light", "parameters": SCHEMA}}]
MESSAGES = [{"role": "user", "content": "Light the hall"}]


def write_tool_model(folder):
    settings = write_llama(folder) / "tokenizer_config.json"
    settings.write_text(json.dumps({**json.loads(settings.read_text()), "chat_template": TEMPLATE}))
    return folder


def fits_schema(text):
    value = json.loads(text)
    room, on = value.pop("room"), value.pop("on")
    return room in ("hall", "attic") and isinstance(on, bool) and not value
