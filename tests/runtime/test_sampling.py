"""Requests' sampling fields, against a plain reading of them over `transformers`' logits."""

import json
from collections import Counter

import numpy as np
import pytest

from tests.support import oracle
from tests.support.checkpoints import write_llama
from tests.support.program import batch, lockstep

PROMPT = [0, 17, 250, 99, 300, 17]
GREEDY = {"prompt": PROMPT, "max_tokens": 20, "temperature": 0, "ignore_eos": True}


def run(model, *bodies, flags=()):
    bodies = [{"return_token_ids": True, **body} for body in bodies]
    return [reply["choices"] for reply in batch(model, bodies, "--dtype", "float32", *flags)]


def test_penalties_and_biases(tiny_model):
    bias = {"17": 4.0, "5": 3.5, "200": -100}
    body = {**GREEDY, "repetition_penalty": 1.3, "logit_bias": bias, "logprobs": 0}
    body |= {"presence_penalty": -0.8, "frequency_penalty": 0.4}
    ((choice,),) = run(tiny_model, body)
    answer = choice["token_ids"]
    rows = oracle.logits(tiny_model, PROMPT + answer)[len(PROMPT) - 1 : -1]
    for index, logits in enumerate(rows):
        for token, value in bias.items():
            logits[int(token)] += value
        for token in set(PROMPT + answer[:index]):
            logits[token] *= 1 / 1.3 if logits[token] > 0 else 1.3
        for token, count in Counter(answer[:index]).items():
            logits[token] -= 0.4 * count - 0.8
        assert answer[index] == logits.argmax()
    assert len(set(answer)) < len(answer), "the penalties never came into play"
    assert oracle.logprob_error(tiny_model, choice) < 1e-3, "log-probabilities are the model's own"


@pytest.mark.parametrize("cut", [{"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.2}])
def test_draws_follow_the_distribution(tiny_model, cut):
    draws = 1000
    body = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0.7, "n": draws, "seed": 4, **cut}
    counts = Counter(choice["token_ids"][0] for choice in run(tiny_model, body)[0])

    shares = np.exp(oracle.logprobs(tiny_model, PROMPT)[-1] / 0.7)
    shares /= shares.sum()
    order = np.argsort(-shares)
    kept = order[: cut.get("top_k")]
    kept = kept[shares[kept] >= cut.get("min_p", 0) * shares.max()]
    kept = kept[shares[kept].cumsum() - shares[kept] < cut.get("top_p", 1)]
    assert set(counts) == set(kept)
    for token, share in zip(kept, shares[kept] / shares[kept].sum(), strict=True):
        assert abs(counts[token] - draws * share) < 4 * np.sqrt(draws * share)


PROCESSED = ("--logprobs-mode", "processed_logprobs")


def test_processed_logprobs_are_those_of_the_draw(tiny_model):
    body = {**GREEDY, "max_tokens": 6, "logprobs": 8, "return_tokens_as_token_ids": True}
    body |= {"prompt_logprobs": 1, "logit_bias": {"5": 3.5}, "seed": 3, "top_k": 6, "top_p": 0.8}
    bodies = [body, {**body, "temperature": 0.7}]
    raws = run(tiny_model, *bodies)
    processed = run(tiny_model, *bodies, flags=(*PROCESSED, "-tp", 2))
    for (raw,), (choice,), temperature in zip(raws, processed, (0, 0.7), strict=True):
        answer = choice["token_ids"]
        assert (answer, choice["prompt_logprobs"]) == (raw["token_ids"], raw["prompt_logprobs"])
        rows = oracle.logits(tiny_model, PROMPT + answer)[len(PROMPT) - 1 : -1]
        for index, logits in enumerate(rows):
            logits[5] += 3.5
            shares = np.exp((logits - logits.max()) / (temperature or 1))
            if temperature:
                order = np.argsort(-shares)
                shares[order[6:]] = 0
                shares[order[shares[order].cumsum() - shares[order] >= 0.8 * shares.sum()]] = 0
            expected = [np.log(share / shares.sum()) if share else -9999 for share in shares]
            scores = choice["logprobs"]
            assert scores["token_logprobs"][index] == pytest.approx(
                expected[answer[index]], abs=1e-3
            )
            top = scores["top_logprobs"][index]
            assert top == pytest.approx(
                {f"token_id:{token}": expected[token] for token in np.argsort(-logits)[:8]},
                abs=1e-3,
            )
            assert (-9999 in top.values()) == (temperature > 0)


def test_generate_writes_a_token_that_is_out_as_a_number(tiny_model):
    flags = ("-p", "a", "--max-tokens", 1, "--top-k", 1, "--logprobs", 2, *PROCESSED)
    line = json.loads(lockstep("generate", tiny_model, *flags).stdout)
    assert [entry["logprob"] for entry in line["top_logprobs"]] == [0, -9999]


def test_another_logprobs_mode_is_refused(tiny_model):
    done = lockstep("generate", tiny_model, "-p", "a", "--logprobs-mode", "raw_logits", status=2)
    assert "raw_logits" in done.stderr
    assert "processed_logprobs" in done.stderr


def test_seeds(tiny_model):
    body = {**GREEDY, "temperature": 1}
    seeded = [{**body, "seed": seed} for seed in (1, 1, 2)]
    first, again, *others = run(tiny_model, *seeded, body, body, flags=("-tp", 2))
    assert first == again
    assert len({tuple(choices[0]["token_ids"]) for choices in (first, *others)}) == 4


def test_stop_conditions(tiny_model):
    ((whole,),) = run(tiny_model, GREEDY)
    tokens, text = whole["token_ids"], whole["text"]
    assert (len(tokens), whole["finish_reason"]) == (20, "length")
    eager_to_end = {**GREEDY, "ignore_eos": False, "logit_bias": {"1": 100}}
    by_token, by_string, by_end, delayed = (
        choices[0]
        for choices in run(
            tiny_model,
            {**GREEDY, "stop_token_ids": [tokens[6]]},
            {**GREEDY, "stop": ["never there", text[8:13]]},
            eager_to_end,
            {**eager_to_end, "min_tokens": 3},
        )
    )
    assert by_token["token_ids"] == tokens[: tokens.index(tokens[6]) + 1]
    assert by_string["text"] == text[: text.index(text[8:13])]
    assert (by_end["token_ids"], by_end["text"]) == ([1], "")
    assert delayed["token_ids"] == [*tokens[:3], 1]
    assert {c["finish_reason"] for c in (by_token, by_string, by_end, delayed)} == {"stop"}


def test_the_generation_config_supplies_defaults_and_end_tokens(tmp_path, tiny_model):
    tokens = run(tiny_model, GREEDY)[0][0]["token_ids"]
    model = write_llama(tmp_path)
    settings = {"top_k": 1, "eos_token_id": [1, tokens[4]]}
    (model / "generation_config.json").write_text(json.dumps(settings))
    ((choice,),) = run(model, {"prompt": PROMPT})
    assert choice["token_ids"] == tokens[: tokens.index(tokens[4]) + 1]


def test_logits_that_are_not_finite_fail_that_request_alone(tmp_path, tiny_model):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][400] = np.nan

    model = write_llama(tmp_path, edit=poison)
    body = {**GREEDY, "max_tokens": 4}
    bad, good = batch(model, [{**body, "prompt": [400]}, body], "-tp", 2, status=1)
    assert "NaN" in bad["error"]["message"]
    assert good["choices"] == batch(tiny_model, [body])[0]["choices"]
