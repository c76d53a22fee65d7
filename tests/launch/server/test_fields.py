"""No field that would change a reply is ignored, and a refusal is one that clients can act on."""

import openai
import pytest

from tests.launch.server.bodies import CHAT, COMPLETIONS, EXACT, HELLO


def answer(server, **fields):
    body = {"prompt": [5, 6, 7], "return_token_ids": True, "ignore_eos": True}
    return server.complete(**body | fields)["choices"][0]["token_ids"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("words", "max_tokens"), [(9000, None), (10, 8190)])
def test_a_chat_beyond_the_context_is_refused_in_openais_words(client, words, max_tokens, stream):
    messages = [{"role": "user", "content": "sun " * words}]
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=max_tokens, stream=stream
        )
    assert caught.value.code == "context_length_exceeded"
    start = "This model's maximum context length is 8192 tokens"
    assert caught.value.body["message"].startswith(start)


def test_the_names_of_transformers_work(server):
    assert len(answer(server, max_new_tokens=5)) == 5
    assert len(answer(server, max_new_tokens=5, max_tokens=3)) == 3
    assert len(answer(server, min_new_tokens=4, ignore_eos=False, logit_bias={"1": 100})) == 5
    assert answer(server, do_sample=False) == answer(server, temperature=0)


def test_a_top_p_of_0_is_greedy(server):
    assert answer(server, top_p=0, temperature=1.5) == answer(server, temperature=0)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("logprob_token_ids", [5]),
        ("kv_transfer_params", {"do_remote_decode": True}),
        ("return_prompt_text", True),
        ("repetition_detection", {"max_pattern_size": 3}),
        ("grammar", 'root ::= "a"'),
        ("max_output_tokens", 5),
        ("stop_sequences", ["a"]),
    ],
)
def test_a_field_that_we_lack_is_named(server, field, value):
    error = server.json(CHAT, {"messages": HELLO, field: value}, status=400)["error"]
    assert error["param"] == field


def test_every_chunk_can_have_the_usage_so_far(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = client.completions.create(
        model="tiny",
        prompt=[5, 6, 7],
        max_tokens=4,
        stream=True,
        stream_options=options,
        extra_body={"ignore_eos": True},
    )
    counts = [(chunk.usage.prompt_tokens, chunk.usage.completion_tokens) for chunk in chunks]
    assert counts == [(3, 1), (3, 2), (3, 3), (3, 4), (3, 4)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("skip", [False, True])
def test_offsets_index_the_returned_text(server, tokenizer, skip, echo, stream):
    prompt = "The 개 sleeps<|turn|> in the sun"
    body = {"prompt": prompt, "max_tokens": 80, **EXACT, "temperature": 1, "seed": 3}
    body |= {"logit_bias": {"2": 4}, "echo": echo, "skip_special_tokens": skip, "stream": stream}
    response = server.request(COMPLETIONS, body)
    pieces = [reply["choices"][0] for reply in (response.events() if stream else [response.json()])]
    text = "".join(piece["text"] for piece in pieces)
    tokens, offsets = (
        [each for piece in pieces for each in piece["logprobs"][name]]
        for name in ("tokens", "text_offset")
    )
    if echo:
        encoded = tokenizer(prompt, return_offsets_mapping=True).offset_mapping
        assert offsets[: len(encoded)] == [start for start, _ in encoded]
        tokens, offsets = tokens[len(encoded) :], offsets[len(encoded) :]
    assert "<|turn|>" in tokens
    assert offsets == sorted(offsets)
    assert offsets[0] == (len(prompt) if echo else 0)
    for token, offset in zip(tokens, offsets, strict=True):
        hidden = skip and token in ("<s>", "</s>", "<|turn|>")
        assert hidden or token.startswith("bytes:") or text[offset:].startswith(token)


@pytest.mark.parametrize("path", [COMPLETIONS, "/detokenize"])
def test_a_refusals_log_line_has_its_code_and_field_and_no_text(server, path):
    field, name = ("top_k", "sampled") if path == COMPLETIONS else ("tokens", "decoded")
    server.json(path, {"prompt": "private", field: "private"}, {"X-Request-Id": name}, status=400)
    line = server.wait_for_log(f"request {name}: .*").group()
    assert f"400 invalid_request in {field}" in line
    assert "private" not in server.log


def test_one_model_can_be_asked_for(client):
    assert client.models.retrieve("tiny") == client.models.list().data[0]
    with pytest.raises(openai.NotFoundError) as caught:
        client.models.retrieve("other/name")
    assert caught.value.code == "model_not_found"
