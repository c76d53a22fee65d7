"""A client whose stream was cut gets the rest, unchanged, from a job with other ranks."""

import itertools

import pytest

from tests.launch.server.bodies import CHAT, COMPLETIONS, HELLO, gist, named, token_ids, tool
from tests.support.server import Server

SAMPLED = {"seed": 11, "temperature": 1, "max_tokens": 40, "return_token_ids": True}
PENALTIES = {"presence_penalty": 1.5, "frequency_penalty": 1, "repetition_penalty": 1.3}
PROMPT = {"prompt": "The quick brown fox"}
WORD = {"type": "string", "minLength": 3, "maxLength": 6}
SCHEMA = {"type": "object", "properties": {"a": WORD}, "required": ["a"]}


@pytest.fixture(scope="module")
def successor(tiny_model):
    with Server(tiny_model, "--dtype", "float32", "-tp", 3, processes=0) as running:
        yield running


def stream(server, body):
    path = CHAT if "messages" in body else COMPLETIONS
    return server.request(path, body | {"stream": True})


def pieces(chunks):
    """Each chunk's choice, less what only the first of a stream has."""
    choices = [chunk["choices"][0] for chunk in chunks]
    for choice in choices:
        choice.pop("prompt_token_ids", None)
        choice.get("delta", {}).pop("role", None)
    return choices


def test_without_penalties_the_tokens_can_join_the_prompt(server, successor):
    body = PROMPT | SAMPLED | {"ignore_eos": True}
    with stream(server, body) as response:
        had = list(itertools.islice(response.events(), 13))
    prompt = had[0]["choices"][0]["prompt_token_ids"] + token_ids(had)
    rest = successor.complete(**body | {"prompt": prompt, "max_tokens": 40 - 13})["choices"][0]
    assert token_ids(had) + rest["token_ids"] == server.complete(**body)["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    "body",
    [
        PROMPT | PENALTIES | {"logprobs": 1},
        PROMPT | {"min_tokens": 20, "logit_bias": {1: 100}},
        PROMPT | {"structured_outputs": {"json": SCHEMA}},
        {"messages": HELLO, "logprobs": True, **PENALTIES},
    ],
    ids=["penalties", "min_tokens", "schema", "chat"],
)
def test_resume_token_ids_give_the_same_chunks_from_any_cut(server, successor, body):
    body = body | SAMPLED
    chunks = list(stream(server, body).events())
    for cut in range(len(chunks)):
        resumed = body | {"resume_token_ids": token_ids(chunks[:cut])}
        assert pieces(stream(successor, resumed).events()) == pieces(chunks[cut:])

    # The client had every token, and missed only the end of the stream.
    reply = successor.complete(**body, resume_token_ids=token_ids(chunks))
    assert reply["usage"]["completion_tokens"] == 0
    assert reply["choices"][0]["finish_reason"] == chunks[-1]["choices"][0]["finish_reason"]


def test_a_stop_string_that_spans_the_cut(server, successor, tokenizer):
    words = dict.fromkeys(tokenizer.encode("the quick brown fox sleep in the sun")[1:], 100)
    body = PROMPT | SAMPLED | {"logit_bias": words}
    tokens = server.complete(**body)["choices"][0]["token_ids"]
    body["stop"] = tokenizer.decode(tokens[8:12])
    chunks = list(stream(server, body).events())
    assert chunks[-1]["choices"][0]["stop_reason"] == body["stop"]
    resumed = body | {"resume_token_ids": token_ids(chunks[:-2])}
    assert pieces(stream(successor, resumed).events()) == pieces(chunks[-2:])


def test_a_call_goes_on_from_any_cut(server, successor):
    body = {"messages": HELLO, "tools": [tool("f", SCHEMA)], "tool_choice": named("f")}
    body |= SAMPLED | {"max_tokens": 150}
    chunks = list(stream(server, body).events())
    whole = gist(pieces(chunks))
    assert whole["finish"] == "tool_calls"
    for cut in range(len(chunks)):
        rest = stream(successor, body | {"resume_token_ids": token_ids(chunks[:cut])}).events()
        assert gist(pieces([*chunks[:cut], *rest])) == whole


def test_each_choice_goes_on_from_its_own_place(server, successor):
    body = {"prompt": ["Hello", "The fox"], "n": 2, "ignore_eos": True, **SAMPLED, **PENALTIES}
    whole = [choice["token_ids"] for choice in server.complete(**body)["choices"]]
    for cuts in [{0: 0, 1: 5, 2: 30, 3: 17}, {3: 9}]:
        had = [whole[index][: cuts[index]] if index in cuts else None for index in range(4)]
        reply = successor.complete(**body, resume_token_ids=had)
        rest = {choice["index"]: choice["token_ids"] for choice in reply["choices"]}
        assert rest == {index: whole[index][cut:] for index, cut in cuts.items()}
        assert reply["usage"]["prompt_tokens"] > 0


def test_tokens_that_cannot_be_resumed_are_refused(server):
    for fields in [
        {"resume_token_ids": [419]},
        {"resume_token_ids": [5, 6, 7], "max_tokens": 2},
        {"resume_token_ids": [5], "echo": True},
        {"resume_token_ids": [5], "structured_outputs": {"choice": ["yes"]}},
    ]:
        error = server.json(COMPLETIONS, PROMPT | fields, status=400)["error"]
        assert error["param"] == "resume_token_ids", error
