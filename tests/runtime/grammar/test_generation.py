"""Constraints through the whole engine, on a model with random weights."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from tests.core.text.styles import trained, write_folder
from tests.runtime.grammar.driver import is_valid
from tests.runtime.grammar.models import EXAMPLES, Home, Person
from tests.support.checkpoints import write_llama
from tests.support.program import batch
from tests.support.server import Server

ONE_AT_A_TIME = ("--threads", 1, "--max-num-seqs", 1, "--no-enable-prefix-caching")


def constrained(**form):
    return {"prompt": "Hello", "seed": 1, "max_tokens": 600, "structured_outputs": form}


def test_every_answer_that_stops_is_valid(tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    soon = {"logit_bias": {tokenizer.token_to_id(closer): 3 for closer in '"]}'}, "n": 8}
    schemas = [model.model_json_schema() for model in EXAMPLES]
    replies = batch(tiny_model, [constrained(json=schema) | soon for schema in schemas])
    for schema, reply in zip(schemas, replies, strict=True):
        answers = [each["text"] for each in reply["choices"] if each["finish_reason"] == "stop"]
        assert len(answers) >= 4, reply
        for text in answers:
            assert is_valid(schema, text), text


def test_the_same_bits_beside_others_and_after_preemption(tiny_model):
    forms = [{"json": model.model_json_schema()} for model in (Person, Home)]
    forms += [{"regex": r"(\w+ ){40}"}, {"json_object": True}]
    common = {"max_tokens": 80, "logprobs": 2, "return_token_ids": True}
    bodies = [constrained(**form) | common for form in forms]
    bodies += [bodies[0] | {"n": 3, "top_p": 0.9}, bodies[2] | {"temperature": 0}]
    bodies += [{"prompt": "Hello", "seed": seed, "ignore_eos": True} | common for seed in (1, 2)]
    alone = [reply["choices"] for reply in batch(tiny_model, bodies, *ONE_AT_A_TIME)]

    with Server(tiny_model, "--num-blocks", 8) as server:
        with ThreadPoolExecutor(len(bodies)) as pool:
            together = list(pool.map(lambda body: server.complete(**body)["choices"], bodies))
        assert server.metric("num_preemptions_total") > 0
    assert together == alone


def test_how_a_constrained_answer_ends(tiny_model):
    word = constrained(choice=["left right"])
    bodies = [word, word | {"ignore_eos": True}, word | {"stop": " "}, word | {"max_tokens": 1}]
    bodies += [word | {"min_tokens": 50}]
    choices = [reply["choices"][0] for reply in batch(tiny_model, bodies)]
    ends = [(choice["text"], choice["finish_reason"]) for choice in choices]
    assert ends[:3] == [("left right", "stop"), ("left right", "stop"), ("left", "length")]
    assert ends[3][1] == "length"
    assert ends[4] == ("left right", "stop")


@pytest.mark.parametrize("style", ["llama2", "t5"])
def test_a_decoder_drops_no_space_from_an_answer(tmp_path, style):
    size = Tokenizer.from_str(trained(style)).get_vocab_size()
    write_llama(tmp_path, vocab_size=size, bos_token_id=1, eos_token_id=2)
    write_folder(tmp_path, trained(style), eos_token="</s>", clean_up_tokenization_spaces=True)
    regex = r" [a-z]{3} \. [a-z] ,"
    # The prompt is only a special token, which has no text.
    [reply] = batch(tmp_path, [constrained(regex=regex) | {"prompt": [1], "n": 8}])
    for choice in reply["choices"]:
        assert re.fullmatch(regex, choice["text"]), json.dumps(choice)
