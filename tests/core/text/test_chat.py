"""Whole conversations, against `apply_chat_template` in `transformers`."""

import random
import re
from pathlib import Path

import pytest
from jinja2 import TemplateError

from tests.core.text.driver import Refused
from tests.core.text.styles import auto_tokenizer, trained, write_folder
from tests.core.text.texts import random_texts

TEMPLATES = sorted(Path(__file__).with_name("templates").glob("*.jinja"))
HELLO = [{"role": "user", "content": "Hello"}]
PROPERTIES = {
    "city": {"type": "string", "description": 'A "quoted" <name> & 도시'},
    "days": {"type": "array", "items": {"type": "number", "minimum": 0.5}, "default": None},
    "Unit": {"type": "string", "enum": ["°C", "°F"]},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}
    for name, properties in [("weather", PROPERTIES), ("now", {})]
]


def random_answer(rng, texts):
    text = rng.choice(texts)
    kind = rng.randrange(8)
    if kind == 0:
        return [{"role": "assistant", "content": f"<think>\n{text}\n</think>\n\nSo."}]
    if kind == 1:
        key = rng.choice(["reasoning", "thinking", "reasoning_content"])
        return [{"role": "assistant", "content": "So.", key: text, "tool_calls": None}]
    if kind == 2:
        parts = [{"type": "text", "text": text}, {"type": "image"}]
        return [{"role": "assistant", "content": parts}]
    if kind > 4:
        return [{"role": "assistant", "content": text}]
    function = {
        "name": "weather",
        "arguments": rng.choice([{"city": text, "days": [1, 2.5]}, "{}"]),
    }
    ids = [rng.choice(["abcdefghi"] * 9 + ["x"]) for _ in range(rng.choice([1, 1, 2]))]
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": rng.choice(texts)} for id in ids]
    return [{"role": "assistant", "content": rng.choice(["", None]), "tool_calls": calls}, *results]


def random_chat(rng, texts):
    """Its messages, its flags and its variables."""
    messages = [{"role": "system", "content": rng.choice(texts)}] * rng.randrange(2)
    for _ in range(rng.randint(1, 3)):
        messages += [{"role": "user", "content": rng.choice(texts)}, *random_answer(rng, texts)]
    flags = rng.choice([{}, {"add_generation_prompt": True}, {"continue_final_message": True}])
    if "add_generation_prompt" in flags:
        messages.append({"role": "user", "content": rng.choice(texts)})
    choices = [{}, {"tools": TOOLS}, {"enable_thinking": False, "today": "1999", "bos_token": "B"}]
    return messages, flags, rng.choice(choices)


def assert_same_chats(driver, folder):
    driver("load", folder=folder)
    oracle, rng = auto_tokenizer(folder), random.Random(15)
    texts = random_texts(100, seed=15, specials=["{{ 1 + 1 }}", "{% if %}", "{# #}", "</s>"])
    rendered = 0
    for _ in range(300):
        messages, flags, variables = random_chat(rng, texts)
        chat = {"messages": messages, "variables": variables, **flags}
        try:
            expected = oracle.apply_chat_template(messages, tokenize=False, **flags, **variables)
        except (TemplateError, TypeError, ValueError) as error:
            was_raised_on_purpose = type(error) is TemplateError
            message = f"^{re.escape(str(error))}$" if was_raised_on_purpose else None
            with pytest.raises(Refused, match=message):
                driver("render", **chat)
        else:
            assert driver("render", **chat) == expected, chat
            rendered += 1
    assert rendered > 50


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_each_style(driver, tmp_path, template):
    write_folder(tmp_path, trained("llama3"), bos_token="<s>", eos_token="</s>")
    (tmp_path / "chat_template.jinja").write_bytes(template.read_bytes())
    assert_same_chats(driver, tmp_path)


def test_published_templates(driver, published):
    if driver("load", folder=published)["has_chat_template"]:
        assert_same_chats(driver, published)
    else:
        with pytest.raises(Refused, match="no chat template; give one with --chat-template"):
            driver("render", messages=HELLO)


def test_one_start_token(driver, tmp_path):
    template = "{{ bos_token }}{{ messages[0].content }}"
    write_folder(tmp_path, trained("llama3"), bos_token="<s>", chat_template=template)
    driver("load", folder=tmp_path)
    ids = driver("encode", text=driver("render", messages=HELLO), special=False)
    assert ids == auto_tokenizer(tmp_path).apply_chat_template(HELLO, return_dict=False)
    assert ids.count(1) == 1


def test_where_a_template_comes_from(driver, tmp_path):
    def rendered(**options):
        driver("load", folder=tmp_path, **options)
        return [driver("render", messages=HELLO, variables={"tools": t}) for t in (None, TOOLS)]

    named = [{"name": name, "template": name} for name in ("tool_use", "default", "rag")]
    write_folder(tmp_path, trained("gpt2"), chat_template=named)
    assert rendered() == ["default", "tool_use"]
    (tmp_path / "chat_template.jinja").write_text("file\n")
    assert rendered() == ["file", "file"]
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    assert rendered() == ["file", "tools"]
    (tmp_path / "mine.jinja").write_text("mine", encoding="utf-16")
    assert rendered(template=tmp_path / "mine.jinja") == ["mine", "mine"]
    with pytest.raises(Refused, match=r"cannot open .*absent\.jinja"):
        rendered(template=tmp_path / "absent.jinja")


def test_a_broken_template_leaves_completions_working(driver, tmp_path):
    write_folder(tmp_path, trained("gpt2"), chat_template="one\n{% include 'two' %}")
    assert driver("load", folder=tmp_path)["has_chat_template"]
    assert driver("decode", ids=driver("encode", text="Hello")) == "Hello"
    with pytest.raises(Refused, match="cannot be parsed at line 2: the tag 'include'"):
        driver("render", messages=HELLO)


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": "Hello"}, "must be a list"),
        ({"messages": ["Hello"]}, "must be an object, but one is a string"),
        ({"variables": [1]}, "must be a JSON object"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "set it to false"),
        ({"continue_final_message": True, "messages": [{"role": "user"}]}, "no text to continue"),
        ({"continue_final_message": True}, "drops the last message"),
    ],
)
def test_bad_chats(driver, tmp_path, chat, message):
    driver("load", folder=write_folder(tmp_path, trained("gpt2"), chat_template="fixed"))
    with pytest.raises(Refused, match=message):
        driver("render", **{"messages": HELLO} | chat)


def test_a_long_conversation_is_within_the_limits(driver, tmp_path):
    template = Path(__file__).with_name("templates").joinpath("qwen3.jinja").read_text()
    driver("load", folder=write_folder(tmp_path, trained("gpt2"), chat_template=template))
    messages = [{"role": role, "content": "word " * 100} for role in ["user", "assistant"] * 10_000]
    expected = auto_tokenizer(tmp_path).apply_chat_template(messages, tokenize=False)
    assert driver("render", messages=messages) == expected
