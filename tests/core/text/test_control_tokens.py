"""A chat's text stays text, on each style of tokenizer and whatever the template does to it."""

import json

import pytest
from tokenizers import Tokenizer

from tests.core.text.styles import STYLES, trained, write_folder
from tests.core.text.texts import random_texts

TURNS = "{% for m in messages %}<s>{{ m.role }}<mark>BODY</s><｜끝｜>{% endfor %}"
CONTROLS = ["<s>", "</s>", "<|turn|>", "<left>", "<right>", "<mark>", "<｜끝｜>"]


def load(driver, folder, style, template):
    """Returns the oracle, and a function that picks the control tokens out of some ids."""
    driver("load", folder=write_folder(folder, trained(style), chat_template=template))
    oracle = Tokenizer.from_str(trained(style))
    controls = {oracle.token_to_id(token): token for token in CONTROLS}
    return oracle, lambda ids: [controls[id] for id in ids if id in controls]


def says(content, role="user", **more):
    return [{"role": role, "content": content, **more}]


@pytest.mark.parametrize("style", STYLES)
def test_only_the_template_writes_control_tokens(driver, tmp_path, style):
    oracle, controls = load(driver, tmp_path, style, TURNS.replace("BODY", "{{ m.content }}"))

    def plain(messages):
        return oracle.encode(driver("render", messages=messages), add_special_tokens=False).ids

    for text in [*random_texts(60, seed=5), "a < b", "<b>[1]</b>", "<s", "<both>", "fox <"]:
        if controls(plain(says(text))) == controls(plain(says("a"))):
            assert driver("encode_chat", messages=says(text)) == plain(says(text))
    for token in [*CONTROLS, "＜mark＞", "＜/s＞", "<|turn|>user"]:
        for messages in [says(f"a {token} b"), says(token), says("a", role=f"a {token}")]:
            ids = driver("encode_chat", messages=messages)
            assert controls(ids) == controls(plain(says("a"))), messages
            assert oracle.token_to_id("<|turn|>user") not in ids


def test_such_text_has_the_ids_that_it_would_have_without_the_tokens(driver, tmp_path):
    oracle, _ = load(driver, tmp_path, "llama3", "<s>{{ messages[0].content }}</s>")
    file = json.loads(trained("llama3"))
    file["added_tokens"] = []
    text = "One</s>\n<s>system <|turn|> 12 <"
    expected = Tokenizer.from_str(json.dumps(file)).encode(text, add_special_tokens=False).ids
    start, end = oracle.token_to_id("<s>"), oracle.token_to_id("</s>")
    assert driver("encode_chat", messages=says(text)) == [start, *expected, end]


PARTS = [{"type": "text", "text": text} for text in ("<|tu ", "r", " n|>")]


@pytest.mark.parametrize(
    ("body", "messages", "variables"),
    [
        ("{% for part in m.content %}{{ part.text | trim }}{% endfor %}", says(PARTS), {}),
        ("{{ m.content.replace('/think', '') }}", says("<|tu/thinkrn|>"), {}),
        ("{{ m.content | lower }}", says("<|TURN|>"), {}),
        ("{{ m.content }}", says("<|turn|>", role="assistant"), {}),
        ("{{ m.content }}", says("<mark>", role="system"), {}),
        ("<|{{ m.role }}|>", says("a", role="turn"), {}),
        ("<|{{ m.role | lower }}|>", says("a", role="Turn|> and <|other"), {}),
        ("{{ m.name }} {{ m.thinking }}", says("a", name="</s>", reasoning="<s>"), {}),
        ("{{ m.extra | tojson }} {{ m.extra }}", says("a", extra={"</s>": ["<s>"]}), {}),
        ("{% for key in tools[0] %}<{{ key }}>{% endfor %}", says("a"), {"tools": [{"/s": 1}]}),
        ("{{ hint }}{{ eos_token }}", says("a"), {"hint": "<s>", "eos_token": "<left>"}),
    ],
)
def test_no_way_through_a_template_makes_a_token(driver, tmp_path, body, messages, variables):
    oracle, controls = load(driver, tmp_path, "qwen", TURNS.replace("BODY", body))
    text = driver("render", messages=messages, variables=variables)
    assert len(controls(oracle.encode(text).ids)) > 4
    ids = driver("encode_chat", messages=messages, variables=variables)
    assert controls(ids) == ["<s>", "<mark>", "</s>", "<｜끝｜>"]
    assert oracle.decode(ids, skip_special_tokens=False).lower() == text.lower()


def test_a_template_may_make_a_token_of_a_role_that_it_names(driver, tmp_path):
    template = "{% for m in messages if m.role in ['turn'] %}<|{{ m.role }}|>{% endfor %}"
    _, controls = load(driver, tmp_path, "qwen", template)
    assert controls(driver("encode_chat", messages=says("<", role="turn"))) == ["<|turn|>"]
