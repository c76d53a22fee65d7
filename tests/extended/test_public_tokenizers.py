"""Published tokenizers, and each `*.jinja` in LOCKSTEP_TEMPLATES, against `transformers`."""

import contextlib
import json

import pytest
from jinja2 import TemplateError

from tests.core.text.driver import Driver, Refused
from tests.core.text.styles import auto_tokenizer, trained, write_folder
from tests.core.text.texts import random_texts
from tests.extended.test_public_templates import HALL, TEMPLATES, filled
from tests.support.checkpoints import download


def assert_same_prompts(driver, oracle):
    rendered = 0
    for name in ("user", "turns", "system", "developer", "parts", "call", "two calls"):
        fields, _ = filled(name)
        # Templates get a call's arguments as an object, and never a null.
        text = json.dumps(fields["messages"]).replace(json.dumps(HALL), HALL)
        messages = json.loads(text.replace('"content": null', '"content": ""'))
        for variables in ({}, {"enable_thinking": False}, {"thinking": True}):
            variables["tools"] = fields.get("tools")
            chat = {"messages": messages, "variables": variables, "add_generation_prompt": True}
            try:
                expected = oracle.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True, **variables
                )
            except TypeError:
                continue  # Such as `tojson` of a generator, which Lockstep prints as a list.
            except TemplateError:
                with pytest.raises(Refused):
                    driver("render", **chat)
            else:
                assert driver("render", **chat) == expected, chat
                rendered += 1
    assert rendered >= 6


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_a_template(tmp_path, template):
    write_folder(tmp_path, trained("llama3"), bos_token="<s>", eos_token="</s>")
    (tmp_path / "chat_template.jinja").write_bytes(template.read_bytes())
    with Driver() as driver:
        driver("load", folder=tmp_path)
        assert_same_prompts(driver, auto_tokenizer(tmp_path))


@pytest.mark.parametrize(
    "model", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]
)
def test_a_tokenizer(model):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        folder = download(model, weights=False)
    except Exception as error:  # The hub's client raises many kinds, with no common base.
        pytest.skip(f"cannot download {model}: {error}")
    with contextlib.suppress(EntryNotFoundError):
        hf_hub_download(model, "chat_template.jinja")
    oracle = auto_tokenizer(folder)
    with Driver() as driver:
        assert driver("load", folder=folder)["end_token"] == oracle.eos_token_id
        for text in random_texts(1000, seed=1, specials=oracle.all_special_tokens):
            assert driver("encode", text=text) == oracle.encode(text), ascii(text)
        assert_same_prompts(driver, oracle)
