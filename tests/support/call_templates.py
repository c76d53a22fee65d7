"""A small chat template for each format of calls, with the reasoning that goes with it."""

import re
from dataclasses import dataclass

THINK = ("<think>", "</think>")
RAW = "{{ value if value is string else value | tojson }}"
WORDS = "{{ value | tojson if value is iterable and value is not string else value }}"
JSON = "{{ f.arguments | tojson }}"
NINE = "{{ raise_exception('An id has nine letters or digits') if call.id | length != 9 }}"
GEMMA_VALUE = (
    '{% macro spell(value) %}{% if value is string %}<|"|>{{ value }}<|"|>'
    "{% elif value is mapping %}{{ '{' }}{% for key, item in value | dictsort %}"
    "{{ key }}:{{ spell(item) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif value is sequence %}[{% for item in value %}{{ spell(item) }}"
    "{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
)


def each_call(body, between=""):
    return (
        "{% for call in m.tool_calls %}{% set f = call.function %}"
        f"{body}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"
    )


def each_argument(body):
    return f"{{% for key, value in f.arguments.items() %}}{body}{{% endfor %}}"


def turns(answer, start=""):
    """A line break is kept wherever it stands."""
    return (
        "{% if tools %}<|turn|>tools {{ tools | tojson }}</s>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.role != 'assistant' %}"
        f"{{{{ m.tool_call_id }}}}{{{{ m.content }}}}{{% else %}}{answer}{{% endif %}}</s>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|turn|>assistant:{start}{{% endif %}}"
    ).replace("\n", "{{ '\\n' }}")


@dataclass
class Format:
    parser: str
    calls: str
    opener: str
    closer: str = '"'  # Of a string, which cannot hold it unless it is JSON's.
    thought: tuple = THINK
    prompt_opens: bool = False
    whole: str = ""  # The template, where it is more than `turns` would give.
    parallel: bool = True

    @property
    def template(self):
        opening, closing = self.thought
        answer = (
            f"{{% if m.reasoning_content or {self.prompt_opens} %}}"
            f"{opening}{{{{ m.reasoning_content }}}}{closing}{{% endif %}}"
            f"{{{{ m.content }}}}{{% if m.tool_calls %}}{self.calls}{{% endif %}}"
        )
        return self.whole or turns(answer, opening if self.prompt_opens else "")


def qwen(tag, pad, printed=RAW):
    arguments = each_argument(f"<parameter={{{{ key }}}}>{pad}{printed}{pad}</parameter>\n")
    return each_call(
        f"<{tag}>\n<function={{{{ f.name }}}}>\n{arguments}</function>\n</{tag}>", "\n"
    )


def glm(gap):
    pair = f"<arg_key>{{{{ key }}}}</arg_key>{gap}<arg_value>{RAW}</arg_value>{gap}"
    return each_call(f"<tool_call>{{{{ f.name }}}}{gap}{each_argument(pair)}</tool_call>", gap)


def deepseek(body, between=""):
    calls = each_call(f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>", between)
    return f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"


def dsml(section):
    arguments = each_argument(
        '<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">'
        f"{RAW}</｜DSML｜parameter>\n"
    )
    calls = each_call(f'<｜DSML｜invoke name="{{{{ f.name }}}}">\n{arguments}</｜DSML｜invoke>\n')
    return f"<｜DSML｜{section}>\n{calls}</｜DSML｜{section}>"


MINIMAX = each_call(
    '<invoke name="{{ f.name }}">\n'
    + each_argument(f'<parameter name="{{{{ key }}}}">{RAW}</parameter>\n')
    + "</invoke>\n"
)
KIMI = each_call(
    f"<|tool_call_begin|>{{{{ call.id }}}}<|tool_call_argument_begin|>{JSON}<|tool_call_end|>"
)
HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}{% if m.role != 'assistant' %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}{% if m.content or not m.tool_calls %}<|start|>assistant<|channel|>"
    "{{ 'commentary' if m.tool_calls else 'final' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistantCALL<|message|>"
    + JSON
    + "<|call|>{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
MISTRAL_THINK = ("[THINK]", "[/THINK]")
MINISTRAL = turns(
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}"
    "{% endfor %}{% endif %}{% if m.tool_calls %}"
    + each_call(f"[TOOL_CALLS]{{{{ f.name }}}}[ARGS]{JSON}")
    + "{% endif %}"
)
LIST = "{{ m.tool_calls | map(attribute='function') | list | tojson }}"


def harmony(header):
    return Format("openai", "", "<|channel|>", thought=("<|channel|>", "<|end|>"),
                  whole=HARMONY.replace("CALL", header), parallel=False)  # fmt: skip


FORMATS = {
    "hermes": Format(
        "hermes", each_call("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n"), "<tool_call>"
    ),
    "llama3": Format(
        "llama3_json",
        "<|python_tag|>"
        + each_call(f'{{"name": "{{{{ f.name }}}}", "parameters": {JSON} }}', "; "),
        "<|python_tag|>",
    ),
    "qwen3_coder": Format(
        "qwen3_xml",
        qwen("tool_call", "\n", WORDS),
        "<tool_call>",
        "</parameter>",
        prompt_opens=True,
    ),
    "mimo": Format("mimo", qwen("tool_call", ""), "<tool_call>", "</parameter>"),
    "internlm": Format(
        "internlm",
        each_call("<|action_start|><|plugin|>\n{{ f | tojson }}<|action_end|>"),
        "<|action_start|>",
    ),
    "glm45": Format("glm45", glm("\n"), "<tool_call>", "</arg_value>"),
    "glm47": Format("glm47", glm(""), "<tool_call>", "</arg_value>", prompt_opens=True),
    "gemma4": Format(
        "gemma4",
        GEMMA_VALUE
        + each_call("<|tool_call>call:{{ f.name }}{{ spell(f.arguments) }}<tool_call|>"),
        "<|tool_call>",
        '<|"|>',
        ("<|channel>thought\n", "<channel|>"),
    ),
    "harmony": harmony("<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json"),
    "harmony_role": harmony(" to=functions.{{ f.name }}<|channel|>commentary json"),
    "minimax_m2": Format(
        "minimax_m2",
        f"<minimax:tool_call>\n{MINIMAX}</minimax:tool_call>",
        "<minimax:tool_call>",
        "</parameter>",
        prompt_opens=True,
    ),
    "deepseek_v3": Format(
        "deepseek_v3",
        deepseek(f"function<｜tool▁sep｜>{{{{ f.name }}}}\n```json\n{JSON}\n```", "\n"),
        "<｜tool▁calls▁begin｜>",
    ),
    "deepseek_v31": Format(
        "deepseek_v31", deepseek(f"{{{{ f.name }}}}<｜tool▁sep｜>{JSON}"), "<｜tool▁calls▁begin｜>"
    ),
    "deepseek_v32": Format(
        "deepseek_v32", dsml("function_calls"), "<｜DSML｜function_calls>", "</｜DSML｜parameter>"
    ),
    "deepseek_v4": Format(
        "deepseek_v4", dsml("tool_calls"), "<｜DSML｜tool_calls>", "</｜DSML｜parameter>"
    ),
    "kimi_k2": Format(
        "kimi_k2",
        f"<|tool_calls_section_begin|>{KIMI}<|tool_calls_section_end|>".replace(
            "{{ call.id }}",
            "{{ call.id if ':' in call.id else 'functions.' ~ f.name ~ ':' ~ loop.index0 }}",
        ),
        "<|tool_calls_section_begin|>",
    ),
    "ministral": Format("mistral", "", "[TOOL_CALLS]", thought=MISTRAL_THINK, whole=MINISTRAL),
    "mistral_small": Format(
        "mistral",
        each_call(f"{NINE}[TOOL_CALLS]{{{{ f.name }}}}[CALL_ID]{{{{ call.id }}}}[ARGS]{JSON}"),
        "[TOOL_CALLS]",
        thought=MISTRAL_THINK,
    ),
    "mistral_nemo": Format(
        "mistral",
        "[TOOL_CALLS][" + each_call(NINE + "{{ dict(f, id=call.id) | tojson }}", ", ") + "]",
        "[TOOL_CALLS]",
        thought=MISTRAL_THINK,
    ),
    "granite": Format(
        "granite",
        "<|tool_call|>" + LIST,
        "<|tool_call|>",
        thought=("Here is my thought process:", "Here is my response:"),
    ),
    "seed_oss": Format(
        "seed_oss",
        qwen("seed:tool_call", "", "{{ value }}"),
        "<seed:tool_call>",
        "</parameter>",
        ("<seed:think>", "</seed:think>"),
    ),
}

# The markers that are special tokens in some model.
SPECIAL = sorted(
    {"｜DSML｜", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>"}
    | {
        tag
        for form in FORMATS.values()
        for tag in re.findall(r'<[|｜][\w▁"]+[|｜]>|\[/?[A-Z_]+\]', form.template)
    }
    - {"<|turn|>"}
)
