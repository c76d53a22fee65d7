"""Drafts from a request's own text and from its schema change no bit of any answer."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.support import deterministic
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import write_family
from tests.support.loras import write_lora
from tests.support.program import batch, lockstep
from tests.support.server import Server
from tests.support.tool_model import SCHEMA

NONE = ("--speculative-config", '{"method": "none"}')
EAGER = ("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 5}')
EAGER += ("--speculative-config.adaptive", "false")
COMMON = {"max_tokens": 70, "logprobs": 2, "ignore_eos": True, "return_token_ids": True}
FEW = [40, 41, 42]  # Text of so few tokens repeats itself, so that many drafts are right.


def requests():
    rng = np.random.default_rng(2)
    few = {"allowed_token_ids": FEW}
    styles = [
        {"temperature": 0},
        few | {"temperature": 1, "seed": 1, "n": 3},
        few | {"temperature": 0.7, "seed": 2, "top_p": 0.9, "repetition_penalty": 1.2},
        few | {"temperature": 0, "frequency_penalty": 0.05, "presence_penalty": 0.3},
        few | {"seed": 3, "stop_token_ids": [42], "min_tokens": 40, "logit_bias": {"40": 2}},
        {"seed": 4, "structured_outputs": {"regex": "(the fox (is|was) quick. ){9}"}},
        {"seed": 5, "structured_outputs": {"json": SCHEMA}, "n": 2},
    ]
    return [COMMON | {"prompt": rng.choice(FEW, 30).tolist()} | style for style in styles]


def counters(server):
    names = ("drafts", "draft_tokens", "accepted_tokens")
    return [server.metric(f"spec_decode_num_{name}_total") for name in names]


def choices(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: server.complete(**body)["choices"], bodies))


@cache
def without(model):
    return [reply["choices"] for reply in batch(model, requests(), *NONE, "--threads", 1)]


def check(model, *flags, processes=0):
    with Server(model, *flags, processes=processes) as server:
        assert choices(server, requests()) == without(model)
        drafts, drafted, accepted = counters(server)
        assert 0 < drafts < drafted
        assert 0 < accepted < drafted
        return server.metric("num_preemptions_total")


@pytest.fixture(scope="module")
def plain(tiny_model):
    with Server(tiny_model, *NONE, processes=0) as server:
        yield server


@pytest.fixture(scope="module")
def eager(tiny_model):
    with Server(tiny_model, *EAGER, processes=0) as server:
        yield server


def test_lookup_is_on_by_default(tiny_model):
    check(tiny_model)


@pytest.mark.parametrize(
    ("processes", "flags"), [(3, ("--max-num-batched-tokens", 13)), (0, ("-pp", 2, "-tp", 2))]
)
def test_ranks_and_stages(tiny_model, processes, flags):
    check(tiny_model, *EAGER, *flags, processes=processes)


def test_processed_logprobs(tiny_model):
    mode = ("--logprobs-mode", "processed_logprobs")
    expected = [reply["choices"] for reply in batch(tiny_model, requests(), *NONE, *mode)]
    assert expected != without(tiny_model)
    with Server(tiny_model, *EAGER, *mode, processes=0) as server:
        assert choices(server, requests()) == expected
        assert counters(server)[2] > 0


def test_preemption(tiny_model):
    assert check(tiny_model, *EAGER, "--num-blocks", 9) > 0


@pytest.mark.parametrize(
    "family", ["gemma3", "phi3", "t5", "qwen3_next", "nemotron_h", "deepseek_v32"]
)
def test_each_kind_of_cache(tmp_path, family):
    check(write_family(tmp_path, family), *EAGER)


def test_adapters_beside_the_base_model(tiny_model, tmp_path):
    flags = ("--lora-modules", f"tuned={write_lora(tmp_path, tiny_model)}")
    bodies = [body | model for body in requests()[:3] for model in ({}, {"model": "tuned"})]
    expected = [reply["choices"] for reply in batch(tiny_model, bodies, *flags, *NONE)]
    assert expected[0] != expected[1]
    with Server(tiny_model, *flags, *EAGER, processes=0) as server:
        assert choices(server, bodies) == expected
        assert all(counters(server))


def test_rules_that_read_the_answer(tiny_model, plain, eager):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    letters = [tokenizer.token_to_id(letter) for letter in "qzx"]
    body = COMMON | {"prompt": letters * 3, "allowed_token_ids": letters, "n": 4, "seed": 1}
    bodies = [body | {"bad_words": ["qq", "zxz"]}, body | {"no_repeat_ngram_size": 4}]
    bodies += [body | {"stop": ["qzx", "xxx"], "min_tokens": least} for least in (0, 9, 30)]
    thinking = {"prompt": "qzx" * 3 + "<think>", "logit_bias": dict.fromkeys(letters[:2], 30)}
    bodies += [COMMON | thinking | {"seed": 1, "thinking_token_budget": n} for n in range(9, 14)]
    expected = choices(plain, bodies)
    assert choices(eager, bodies) == expected
    assert {choice["finish_reason"] for choice in expected[3]} == {"stop"}
    assert all("</think>" in choice["text"] for (choice,) in expected[5:])
    assert counters(plain) == [0, 0, 0]


def test_a_stream_is_the_same_and_each_token_is_counted_once(plain, eager):
    body = {"prompt": [40] * 9, "allowed_token_ids": [40], "stream": True, "max_tokens": 50}

    def chunks(server, **fields):
        events = server.request("/v1/completions", COMMON | body | fields).events()
        return [event["choices"][0] for event in events]

    def joined(chunks):
        tokens = [token for chunk in chunks for token in chunk["token_ids"]]
        return "".join(chunk["text"] for chunk in chunks), tokens, chunks[-1]["finish_reason"]

    def totals():
        names = ("generation_tokens_total", "inter_token_latency_seconds_count")
        return np.array([*map(eager.metric, names), *counters(eager)])

    before = totals()
    text, tokens, _ = joined(chunks(eager))
    # After the first token, eight steps give six each, and the last has nothing to draft.
    assert (totals() - before).tolist() == [50, 49, 8, 40, 40]
    assert tokens == [40] * 50
    stop = text[: len(text) // 5]  # It ends in the middle of a step.
    assert joined(chunks(eager, stop=stop)) == joined(chunks(plain, stop=stop))
    assert (totals() - before)[0] == 60


def test_forced_tokens_are_drafts_though_no_text_has_them(tiny_model, plain):
    text = "0#1$2%3&4*5+6/7<8=9>@^_|~"
    vocabulary = Tokenizer.from_file(str(tiny_model / "tokenizer.json")).get_vocab()
    assert sorted(token for token in vocabulary if token in text) == sorted(text)
    body = COMMON | {"prompt": [40], "seed": 1, "structured_outputs": {"choice": [text]}}
    with Server(tiny_model, processes=0) as server:
        assert choices(server, [body]) == choices(plain, [body])
        _, drafted, accepted = counters(server)
    assert drafted == accepted > len(text) // 2


@needs_emulator
@pytest.mark.parametrize(("family", "ranks"), [("mistral", 2), ("qwen3_next", 1)])
def test_on_a_gpu(tmp_path, family, ranks):
    model = write_family(tmp_path, family, num_hidden_layers=2 if family == "mistral" else 4)
    body = COMMON | {"prompt": FEW[:2] * 2, "allowed_token_ids": FEW[:2], "max_tokens": 8}
    bodies = [body | {"seed": 1, "frequency_penalty": 0.1}]
    flags = (*deterministic.CUDA, "--deterministic", "--max-model-len", 16, "--max-num-seqs", 1)
    flags += ("--max-num-batched-tokens", 8)
    expected = [reply["choices"] for reply in batch(model, bodies, *flags, *NONE, env=emulated())]
    with Server(model, *flags, *EAGER, "-tp", ranks, processes=0, env=emulated()) as server:
        assert choices(server, bodies) == expected
        _, drafted, accepted = counters(server)
        assert 0 < accepted < drafted


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-sc", "ngram"], "--speculative-config"),
        (["-sc", "[]"], "must be a JSON object"),
        (["--spec-method", "eagle3"], 'method is "eagle3"; use "ngram", "mtp" or "none"'),
        (["--spec-tokens", 3], "method is missing"),
        (["--spec-method", "draft_model"], "model is missing; name a smaller model"),
        (["--spec-model", "ngram", "--spec-tokens", 0], "num_speculative_tokens is 0; use"),
        (["--spec-method", "ngram", "--spec-tokens", "many"], "num_speculative_tokens"),
        (["--spec-method", "mtp", "-sc.prompt_lookup_max", 3], "prompt_lookup_max is 3; leave"),
        (
            [
                "-sc",
                json.dumps({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}),
            ],
            "use at most prompt_lookup_max",
        ),
    ],
)
def test_a_wrong_config_is_refused_before_the_model_is_looked_for(words, message):
    said = lockstep("generate", "/absent", "-p", "Hello", *words, status=2).stderr
    assert re.search(f"error: .*{re.escape(message)}", said), said
