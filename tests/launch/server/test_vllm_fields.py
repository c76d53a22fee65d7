"""vLLM's fields that shape the prompt, the tokens and the text."""

import numpy as np
import pytest

from tests.launch.server.bodies import CHAT, COMPLETIONS, EXACT, HELLO, gist
from tests.launch.server.forecaster import KEY, WEATHER, expected_prompt
from tests.support import oracle

PROMPT = "The quick brown fox jumps over the lazy dog"


def choice_of(server, **body):
    return server.complete(**{"prompt": PROMPT, "max_tokens": 12, **EXACT, **body})["choices"][0]


def greedy(model, prompt, count, forbidden):
    answer = []
    while len(answer) < count:
        row = oracle.logits(model, prompt + answer)[-1]
        row[list(forbidden)] = -np.inf
        answer.append(int(row.argmax()))
    return answer


def test_only_allowed_tokens_are_chosen(server, tiny_model):
    allowed = [5, 31, 32, 300, 418]
    choice = choice_of(server, allowed_token_ids=allowed)
    others = set(range(419)) - set(allowed)
    assert choice["token_ids"] == greedy(tiny_model, choice["prompt_token_ids"], 12, others)
    assert oracle.logprob_error(tiny_model, choice) < 1e-3
    drawn = choice_of(server, allowed_token_ids=allowed, temperature=5, seed=1, max_tokens=200)
    assert set(drawn["token_ids"]) == set(allowed)
    held = choice_of(
        server, allowed_token_ids=[1, 5], min_tokens=3, ignore_eos=False, logit_bias={1: 99}
    )
    assert held["token_ids"] == [5, 5, 5, 1]


def test_the_token_that_would_complete_a_bad_word_is_forbidden(server, tokenizer):
    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    [fox], [q], [z] = encode(" fox"), encode("Q"), encode("Z")
    biases = {fox: 90, q: 60, z: 30}
    assert choice_of(server, logit_bias=biases, max_tokens=2)["token_ids"] == [fox, fox]
    words = {"bad_words": ["fox", "QQ"], "logit_bias": biases, "max_tokens": 4}
    assert choice_of(server, prompt="Q", **words)["token_ids"] == [q, z, q, z]
    assert choice_of(server, **words, resume_token_ids=[q])["token_ids"] == [z, q, z]
    assert choice_of(server, **words, allowed_token_ids=[fox])["token_ids"] == [fox] * 4


@pytest.mark.parametrize("stream", [False, True])
def test_the_stop_can_stay_in_the_text(server, tokenizer, stream):
    def text(**fields):
        body = {"prompt": PROMPT, "logit_bias": {fox: 100}, "include_stop_str_in_output": True}
        response = server.request(COMPLETIONS, body | fields | {"stream": stream})
        replies = response.events() if stream else [response.json()]
        return "".join(reply["choices"][0]["text"] for reply in replies)

    fox = tokenizer.encode(" fox")[1]
    assert text(stop="x f") == " fox f"
    assert text(stop_token_ids=[fox]) == " fox"
    assert text(logit_bias={1: 100}) == ""
    assert text(logit_bias={1: 100}, skip_special_tokens=False) == "</s>"


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_prompt_is_truncated_as_in_transformers(server, tiny_model, side):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model, truncation_side=side)
    expected = tokenizer.encode(PROMPT, truncation=True, max_length=5)
    cut = {"truncate_prompt_tokens": 5, "truncation_side": None if side == "left" else side}
    choice = choice_of(server, **cut, echo=True)
    assert choice["prompt_token_ids"] == expected
    assert choice["text"].startswith(tokenizer.decode(expected))
    assert choice["token_ids"] == choice_of(server, prompt=expected)["token_ids"]
    ids = list(range(10, 20))
    kept = ids[-5:] if side == "left" else ids[:5]
    assert choice_of(server, **cut, prompt=ids)["prompt_token_ids"] == kept


def test_a_truncation_of_minus_one_leaves_room_to_answer(forecaster):
    messages = [{"role": "user", "content": "!" * 3000}]
    body = {"messages": messages, "max_tokens": 1900, "truncate_prompt_tokens": -1}
    assert forecaster.json(CHAT, body, KEY)["usage"]["prompt_tokens"] == 2048 - 1900


def test_tokens_can_be_spelled_as_their_ids(server):
    choice = choice_of(server, return_tokens_as_token_ids=True, echo=True)
    names = [f"token_id:{token}" for token in choice["prompt_token_ids"] + choice["token_ids"]]
    assert choice["logprobs"]["tokens"] == names
    assert names[-1] in choice["logprobs"]["top_logprobs"][-1]
    body = {"messages": HELLO, "max_tokens": 3, **EXACT, "logprobs": True, "top_logprobs": 1}
    [choice] = server.complete(**body, return_tokens_as_token_ids=True)["choices"]
    names = [[f"token_id:{token}"] * 2 for token in choice["token_ids"]]
    entries = choice["logprobs"]["content"]
    assert [[each["token"], each["top_logprobs"][0]["token"]] for each in entries] == names


@pytest.mark.parametrize(
    ("budget", "reasoning"), [(0, ""), (1, "Hmm"), (2, "Hmm, ask."), (-1, "Hmm, ask.")]
)
def test_reasoning_ends_with_its_budget(forecaster, budget, reasoning):
    body = {"messages": HELLO, "tools": [WEATHER], "thinking_token_budget": budget, "n": 2}
    for choice in forecaster.json(CHAT, body, KEY)["choices"]:
        said = gist([choice])
        assert (said["reasoning"], said["content"], said["finish"]) == (
            reasoning,
            "Well.",
            "tool_calls",
        )


@pytest.mark.parametrize(
    ("effort", "given", "thinks"),
    [("none", None, False), ("low", None, True), ("none", True, True), ("low", False, False)],
)
def test_an_effort_switches_thinking_unless_that_is_given(forecaster, effort, given, thinks):
    variables = {"chat_template_kwargs": {"enable_thinking": given}}
    expected = expected_prompt(forecaster, HELLO, reasoning_effort=effort, enable_thinking=thinks)
    body = {"messages": HELLO, "reasoning_effort": effort, **variables}
    assert forecaster.json("/tokenize", body, KEY)["tokens"] == expected
    body = {"input": HELLO, "reasoning": {"effort": effort}, **variables}
    assert forecaster.json("/v1/responses", body, KEY)["usage"]["input_tokens"] == len(expected)


def test_a_budget_holds_for_a_prompt_that_opens_reasoning(server, tokenizer):
    body = {"prompt": "Hello<think>\n", "max_tokens": 20}
    free = choice_of(server, **body)["token_ids"]
    closing = tokenizer.encode("</think>", add_special_tokens=False)
    bounded = choice_of(server, **body, thinking_token_budget=3)["token_ids"]
    assert len(closing) > 2
    assert bounded[: 3 + len(closing)] == free[:3] + closing
    resumed = choice_of(server, **body, thinking_token_budget=3, resume_token_ids=bounded[:5])
    assert resumed["token_ids"] == bounded[5:]
    assert choice_of(server, thinking_token_budget=0)["token_ids"] == choice_of(server)["token_ids"]
