"""Calls through each `*.jinja` in the folder that LOCKSTEP_TEMPLATES names.

Where Lockstep takes `auto` for a template that renders calls, it must read back what Jinja renders,
however that is cut, and for the models that the manual names, its constraint must allow that.
`-s` shows what became of each template, and the counts.
"""

import collections
import contextlib
import functools
import json
import random
import re

import jinja2
import pytest

from tests.extended.test_public_templates import TEMPLATES, pytestmark, serving, weights  # noqa: F401
from tests.launch.server.bodies import CHAT, tool
from tests.support.c_api import CError
from tests.support.round_trip import (
    FRAGMENTS,
    QUESTION,
    Reader,
    calls_in,
    canonical,
    compile_template,
    having_called,
    random_calls,
    random_cuts,
)

# Without those that could join to a marker that ends a value.
SAFE = [fragment for fragment in FRAGMENTS if fragment != ">"]
SAMPLE = [("f", {"s": "sample_argument"})]
PLAIN = {
    "type": "object",
    "properties": {"s": {"type": "string", "description": "A text."}},
    "required": ["s"],
}
# Copies in llama.cpp and vLLM, of models whose formats the manual names.
PROMISED = {
    *("Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct"),
    *("Qwen3-Coder", "Qwen3.5-4B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "StepFun3.5-Flash"),
    *("GLM-4.6", "GLM-4.7-Flash", "google-gemma-4-31B-it", "tool_chat_template_gemma4"),
    *("openai-gpt-oss-120b", "MiniMax-M2", "Kimi-K2-Thinking", "ByteDance-Seed-OSS"),
    *(
        "tool_chat_template_deepseekv3",
        "tool_chat_template_deepseekv31",
        "deepseek-ai-DeepSeek-V3.1",
    ),
    *("deepseek-ai-DeepSeek-V3.2", "deepseek-ai-DeepSeek-V4", "ibm-granite-granite-4.0"),
    *("mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"),
    *("mistralai-Ministral-3-14B-Reasoning-2512", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"),
}
# These write an id, or indent, where the constraint offers neither.
MORE_BETWEEN_CALLS = {"mistralai-Mistral-Nemo-Instruct-2407"}
MORE_BETWEEN_CALLS |= {"tool_chat_template_deepseekv3", "tool_chat_template_deepseekv31"}
THOUGHT = "Some thought."
THINKING = {"enable_thinking": True, "thinking": True}
FAULTS = (jinja2.TemplateError, TypeError, AttributeError, ValueError, RecursionError)


@pytest.fixture(scope="module")
def counts():
    counts = collections.Counter()
    yield counts
    print(f"\n{dict(counts)}")


def rendered(template, tools, calls, variables=None, **form):
    """The answer, and whether it is just what would follow the prompt. None if it is refused."""
    with contextlib.suppress(*FAULTS):
        render = functools.partial(template.render, tools=tools, **variables or {})
        prompt = render(messages=QUESTION, add_generation_prompt=True).rstrip()
        whole = render(messages=[*QUESTION, having_called(calls, **form)])
        if whole.startswith(prompt):
            return whole.removeprefix(prompt), True
        return whole[whole.rindex(QUESTION[0]["content"]) :], False
    return None


def form_of_arguments(template, tools):
    """Objects, unless the template refuses them or prints them as Python does."""
    for spell in (dict, functools.partial(json.dumps, ensure_ascii=False)):
        answer, _ = rendered(template, tools, SAMPLE, spell=spell) or ("", False)
        if "sample_argument" in answer and "{'s'" not in answer:
            return spell
    return None


def with_reasoning(template, tools, calls, spell):
    """The answer with a thought before its calls. None unless the template replays that."""
    parts = [{"type": "thinking", "thinking": THOUGHT}]
    for form in [{"reasoning_content": THOUGHT}, {"thinking": THOUGHT}, {"content": parts}]:
        answer, follows = rendered(template, tools, calls, THINKING, spell=spell, **form) or ("", 0)
        if follows and THOUGHT in answer and "'thinking'" not in answer:
            return answer
    return None


def check_reasoning(path, model, template, tools, spell):
    """Returns whether the template replays any."""
    if answer := with_reasoning(template, tools, SAMPLE, spell):
        with Reader(model, path) as reader:
            said = reader.read(answer, tools, **THINKING)
        assert (said["reasoning"].strip(), calls_in(said)) == (THOUGHT, canonical(SAMPLE))
    return answer is not None


def check_constraint(server, template, offered, calls, spell):
    """A request can go on from the answer's last argument only if the constraint allows it."""
    thoughtful = with_reasoning(template, offered, calls, spell)
    answer = thoughtful or rendered(template, offered, calls, spell=spell)[0].split("</think>")[-1]
    start = re.sub(r"^\s\s+|^\n", "", answer[: answer.rindex("sample_argument")])
    tokens = server.json("/tokenize", {"prompt": start, "add_special_tokens": False})["tokens"]
    tools = [tool("f", PLAIN, description="A tool.", strict=True)]
    body = {"messages": QUESTION, "tools": tools, "tool_choice": "required"}
    body["chat_template_kwargs"] = THINKING if thoughtful else {}
    response = server.request(
        CHAT, body | {"resume_token_ids": tokens, "max_tokens": len(tokens) + 1}
    )
    assert response.status == 200, (start, response.json())


def outcome(path, model, folder):
    source, rng = path.read_text(), random.Random(1)
    if "tool_calls" not in source:
        return "renders no calls"
    template = compile_template(source)
    tools, _ = random_calls(random.Random(0), 1)
    plain = [t | {"function": t["function"] | {"parameters": PLAIN}} for t in tools]
    if not (spell := form_of_arguments(template, plain)):
        return "renders no calls"
    two, _ = rendered(template, plain, SAMPLE * 2, spell=spell) or ("", None)
    most = 3 if two.count("sample_argument") == 2 else 1
    _, follows = rendered(template, plain, SAMPLE, spell=spell)
    with Reader(model, path, reasoning_parser=None if follows else "none") as reader:
        try:
            reader.read([], plain)
        except CError as error:
            return f"refused: {error.field}"
        tried = 0
        for _ in range(12):
            tools, calls = random_calls(rng, most, SAFE)
            answer, _ = rendered(template, tools, calls, spell=spell) or (None, None)
            if answer is not None:
                said = reader.read(random_cuts(rng, answer), tools)
                assert calls_in(said) == canonical(calls), answer
                tried += 1
        assert tried > 0
    reasons = check_reasoning(path, model, template, plain, spell)
    if path.stem in PROMISED:
        count = 1 if path.stem in MORE_BETWEEN_CALLS else min(most, 2)
        with serving(path, model, folder) as (server, _):
            check_constraint(server, template, plain, SAMPLE * count, spell)
    return "parsed, with reasoning" if reasons else "parsed"


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_what_a_template_renders_is_read_back(path, weights, tmp_path, counts):  # noqa: F811
    result = outcome(path, weights, tmp_path)
    counts[result] += 1
    print(f"\n{path.stem}: {result}", end="")
    assert result.startswith("parsed") or path.stem not in PROMISED
