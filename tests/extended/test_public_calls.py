"""Calls through each `*.jinja` in the folder that LOCKSTEP_TEMPLATES names.

Where Lockstep takes `auto` for a template that renders calls, it must read back what Jinja renders,
however that is cut. `-s` shows what became of each template, and the counts.
"""

import collections
import contextlib
import functools
import json
import random

import jinja2
import pytest

from tests.extended.test_public_templates import TEMPLATES, pytestmark  # noqa: F401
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
FAULTS = (jinja2.TemplateError, TypeError, AttributeError, ValueError)


@pytest.fixture(scope="module")
def counts():
    counts = collections.Counter()
    yield counts
    print(f"\n{dict(counts)}")


def rendered(template, tools, calls, **form):
    """The answer, and whether it is just what would follow the prompt. None if it is refused."""
    with contextlib.suppress(*FAULTS):
        render = functools.partial(template.render, tools=tools)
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


def outcome(path, model):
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
    return "parsed"


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_what_a_template_renders_is_read_back(path, tiny_model, counts):
    result = outcome(path, tiny_model)
    counts[result] += 1
    print(f"\n{path.stem}: {result}", end="")
