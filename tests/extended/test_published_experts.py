"""A published mixture of experts, of 2.7 GB. Its reference takes twice that in memory."""

import pytest

from tests.support import oracle
from tests.support.checkpoints import download
from tests.support.program import batch

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MESSAGES = [{"role": "user", "content": "What is the capital of France? Answer in a sentence."}]
TOKENS = 16
BODY = {"messages": MESSAGES, "max_tokens": TOKENS, "logprobs": True, "return_token_ids": True}
BODIES = [BODY | {"temperature": 0}, BODY | {"temperature": 1.5, "seed": 1}]


@pytest.fixture(scope="module")
def folder():
    try:
        return download(MODEL)
    except Exception as error:  # The hub's client raises many kinds, with no common base.
        pytest.skip(f"cannot download {MODEL}: {error}")


def chat(folder, bodies, *flags):
    return batch(folder, bodies, "--device", "cpu", "--max-model-len", 512, *flags)


def test_it_chats_with_equal_bits_on_any_rank_count(folder):
    # Its template names today's date, unless there is a system message.
    system = {"role": "system", "content": "Be brief."}
    bodies = [body | {"messages": [system, *MESSAGES]} for body in BODIES]
    one, two, three = (
        [reply["choices"] for reply in chat(folder, bodies, "-tp", ranks)] for ranks in (1, 2, 3)
    )
    assert "Paris" in one[0][0]["message"]["content"]
    assert one == two == three


def test_it_agrees_with_transformers(folder):
    from transformers import AutoTokenizer

    (reply,) = chat(folder, BODIES[:1], "-tp", 2, "--kv-cache-dtype", "float32")
    (choice,) = reply["choices"]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_dict=False
    )
    assert reply["prompt_token_ids"] == prompt
    expected = oracle.logprobs(folder, prompt + choice["token_ids"])[len(prompt) - 1 : -1]
    assert choice["token_ids"] == expected.argmax(axis=1).tolist()
    ours = [token["logprob"] for token in choice["logprobs"]["content"]]
    assert ours == pytest.approx(expected.max(axis=1), abs=1e-3)
