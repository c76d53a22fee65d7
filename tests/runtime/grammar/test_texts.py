"""Regexes against Python's `re`, choices, and how tokens become text."""

import itertools
import json
import random
import re

import pytest

from tests.core.text.styles import trained, write_folder
from tests.runtime.grammar.driver import Driver, Refused


def random_regex(rng, depth, looped=False):
    if depth == 0:
        return rng.choice(["a", "b", "1", ".", "[ab]", "[^a]", r"\d", r"\w", r"\D", "(?i:A)"])
    kind = rng.choice(["{}{}", "{}{}", "(?:{}|{})", "repeat", "(?={}){}", "(?!{}){}", "^{}", "{}$"])
    if kind == "repeat":
        count = rng.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}", "*?"])
        return f"({random_regex(rng, depth - 1, True)}){count}"
    if looped and kind.startswith(("(?=", "(?!")):
        kind = "{}{}"
    return kind.format(*(random_regex(rng, depth - 1, looped) for _ in range(2)))


def test_random_regexes(tiny):
    rng = random.Random(0)
    texts = ["".join(t) for size in range(5) for t in itertools.product("ab1", repeat=size)]
    quoted = [json.dumps(text) for text in texts]

    def offered(*arguments, **job):
        try:
            return tiny.offered(*arguments, **job)
        except Refused as error:
            if "no answer can be found" in str(error):
                return []
            raise

    for _ in range(100):
        regex = random_regex(rng, 3)
        assert offered(texts, regex=regex) == [t for t in texts if re.fullmatch(regex, t)], regex
        found = [json.dumps(text) for text in texts if re.search(regex, text)]
        assert offered(quoted, {"type": "string", "pattern": regex}) == found, regex


@pytest.mark.parametrize(
    "regex",
    [
        r"[a-z]+@[a-z]+\.(com|org)",
        r"\S{2,9} \W\D",
        r"[α-ω]+[^\x00-\xff]😀?",
        r"(?s).{0,30}",
        r"(?i)yes|no",
        r"(?=.*\d)(?!.*\s).{4,8}",
        r"-{2,}\.?-*",
    ],
)
def test_answers_match_the_regex(real, regex):
    answers = real.answers(regex=regex, audits=2)
    assert len(answers) >= 10
    for text in answers:
        assert re.fullmatch(regex, text), text


def test_choices_are_literal(real):
    choices = ["", "yes", "yes please", "a|b.*", "né😀", " x\n"]
    assert set(real.answers(choice=choices, walks=300, audits=5)) == set(choices)


def test_special_and_unknown_tokens_are_never_text(tiny):
    size = tiny.tokenizer.get_vocab_size()
    tokens = [tiny.encode("a"), [0], [2], [size], [size + 4]]
    assert tiny(regex=".*", tokens=tokens)["accepted"] == [True] + [False] * 4


def test_the_constraint_waits_for_a_marker(real):
    good = ["</think>[1]", "a <</th </think>\n\n[1]", "<|im_start|>[x</think> [1]"]
    bad = ["[1]", "</think>", "</think>x[1]", "</think></think>[1]", "</think>\n\n\n[1]"]
    bad += ["</th<|im_start|>ink>x</think>[1]", "<|im_end|></think>[1]"]
    assert real.offered(good + bad, {"type": "array"}, after="</think>") == good
    # Here one token holds the end of the marker and the start of the answer.
    assert len(real.encode("></")) == 1
    assert real.offered(["a></", "a><", "></>"], choice=["</"], after=">") == ["a></"]
    special = ["a<|im_start|>b", "ab"]
    assert real.offered(special, choice=["b"], after="<|im_start|>") == special[:1]


@pytest.mark.parametrize("style", ["llama2", "gemma", "t5"])
def test_an_answer_that_begins_a_text_loses_no_space(tmp_path, style):
    with Driver(write_folder(tmp_path, trained(style), eos_token="</s>")) as driver:
        choices = ["the fox", " a", "x"]
        answers = driver.answers(choice=choices, walks=100, audits=5, begins_text=True)
    assert set(answers) == set(choices)


def test_an_answer_that_the_vocabulary_cannot_begin(tmp_path):
    with Driver(write_folder(tmp_path, trained("t5"), eos_token="</s>")) as driver:
        assert driver.tokenizer.token_to_id("青") is None
        with pytest.raises(Refused, match="no token that could begin"):
            driver(choice=["青"])
