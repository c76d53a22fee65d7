"""A request picks a LoRA adapter by `model`: on each route, in a batch file, and behind a front."""

import re

import pytest

from tests.launch.batch_job import Job, request
from tests.launch.server.faulty_link import RELAY
from tests.launch.server.test_relay import output, pack
from tests.support.front import Front
from tests.support.loras import modules_flag, write_lora
from tests.support.program import batch
from tests.support.server import Server

CHAT = [{"role": "user", "content": "Hello"}]
GREEDY = {"max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def paths(tiny_model, tmp_path_factory):
    return [write_lora(tmp_path_factory.mktemp("lora"), tiny_model, seed) for seed in range(2)]


@pytest.fixture(scope="module")
def adapted(tiny_model, paths):
    modules = modules_flag(**{"org/sql": paths[0], "poems": paths[1]})
    with Server(tiny_model, "--served-model-name", "base", *modules, processes=0) as server:
        yield server


def test_they_are_listed(adapted, paths):
    models = adapted.json("/v1/models")["data"]
    assert [(each["id"], each.get("parent")) for each in models] == [
        ("base", None),
        ("org/sql", "base"),
        ("poems", "base"),
    ]
    assert models[1]["root"] == str(paths[0])
    assert adapted.json("/v1/models/org%2Fsql") == models[1]
    error = adapted.json("/v1/completions", {"model": "sql", "prompt": "Hi"}, status=404)["error"]
    assert error["code"] == "model_not_found"


def test_every_route_takes_one(adapted):
    texts = set()
    for name in ("base", "org/sql", "poems"):
        body = {"model": name, **GREEDY}
        chat = adapted.complete(messages=CHAT, **body)
        text = chat["choices"][0]["message"]["content"]
        texts.add(text)
        tokens = adapted.json("/tokenize", {"model": name, "messages": CHAT})["tokens"]
        completion = adapted.complete(prompt=tokens, **body)
        assert completion["choices"][0]["text"] == text
        message = adapted.json("/v1/messages", {"messages": CHAT, **body})
        assert message["content"][0]["text"] == text
        asked = {"model": name, "input": CHAT, "max_output_tokens": 8, "temperature": 0}
        response = adapted.json("/v1/responses", asked)
        assert response["output"][0]["content"][0]["text"] == text
        stream = adapted.request("/v1/chat/completions", {"messages": CHAT, "stream": True, **body})
        replies = [chat, completion, message, response, *stream.events()]
        assert {reply["model"] for reply in replies} == {name}
    assert len(texts) == 3


def test_drafts_change_no_answer(adapted, tiny_model, paths):
    # Text of so few tokens repeats itself, so that many drafts are right.
    body = {"model": "poems", "prompt": [40, 41, 42] * 4, "allowed_token_ids": [40, 41, 42]}
    body |= {"max_tokens": 60, "temperature": 0, "logprobs": 1}
    plain = ("--speculative-config", '{"method": "none"}')
    (expected,) = batch(tiny_model, [body], *modules_flag(poems=paths[1]), *plain)
    before = adapted.metric("spec_decode_num_accepted_tokens_total")
    assert adapted.complete(**body)["choices"] == expected["choices"]
    assert adapted.metric("spec_decode_num_accepted_tokens_total") > before


def test_a_front_passes_them_on(adapted):
    with Front([adapted.url]) as front:
        assert front.json("/v1/models") == adapted.json("/v1/models")
        body = {"model": "poems", "messages": CHAT, **GREEDY}
        assert front.complete(**body)["choices"] == adapted.complete(**body)["choices"]


def test_an_answer_is_resumed_only_on_the_version_that_began_it(adapted):
    def order(name, journal=b""):
        body = {"model": name, "prompt": [40, 41], "max_tokens": 4, "stream": True}
        return adapted.request(RELAY, pack("/v1/completions", 0, 0, 0, 0, body) + journal)

    identity = adapted.request(RELAY).read().decode().splitlines()[0]
    (begun,) = re.findall(re.escape(identity).encode() + rb"[0-9a-f]{32}", order("poems").read())
    journal = pack(begun.decode(), 0) + output()
    statuses = [order(name, journal).status for name in ("poems", "org/sql", "base")]
    assert statuses == [200, 503, 503]


def test_a_batch_runs_again_only_the_lines_whose_adapter_changed(tiny_model, paths, tmp_path):
    job = Job(tiny_model, tmp_path)
    job.write(request("base"), *(request(name, model=name) for name in "abc"))
    job.run(*modules_flag(a=paths[0], b=paths[0]))
    job.mark()
    moved = write_lora(tmp_path / "moved", tiny_model, 0)
    job.run(*modules_flag(a=moved, b=paths[1], c=paths[0]))
    assert job.kept() == {"base", "a"}
    assert len(job.texts()) == 4
