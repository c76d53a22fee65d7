"""A bad request gets a 4xx that names the field, and disturbs no other."""

import openai
import pytest

from tests.launch.server.bodies import CHAT, COMPLETIONS, EXACT, HELLO, named, token_ids, tool
from tests.support.checkpoints import write_llama
from tests.support.server import Server

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
ANY_OBJECT = {"type": "json_object"}

# Each of these is sent, with a prompt that is otherwise good, to both routes.
BAD_FIELDS = {
    "model": [5],
    "max_tokens": [-1, 0, 1.5, "9", 2**40],
    "max_completion_tokens": [-1, 0],
    "min_tokens": [-1],
    "temperature": [-1, "hot", 1e300],
    "top_p": [1.5, []],
    "top_k": [-2],
    "min_p": [2],
    "n": [0, 10**6, True],
    "seed": [0.5, 2**70],
    "stop": [5, ["a", 5], [""]],
    "stop_token_ids": [5, [-1], [419]],
    "allowed_token_ids": [5, [], [419]],
    "bad_words": [5, [""], ["a" * 257], ["a"] * 1025],
    "thinking_token_budget": [-2, "9"],
    "truncate_prompt_tokens": [0, -2, 8193],
    "truncation_side": ["middle"],
    "include_stop_str_in_output": [1],
    "return_tokens_as_token_ids": [1],
    "logit_bias": [[1], {"x": 1}, {"5": "x"}, {"419": 1}],
    "presence_penalty": [9],
    "frequency_penalty": [9],
    "repetition_penalty": [0],
    "stream": ["yes"],
    "stream_options": [True],
    "echo": [1],
    "logprobs": [-1, 21, "all"],
    "prompt_logprobs": [-1, 21],
    "priority": ["high"],
    "cache_salt": [5],
    "best_of": [2],
    "num_beams": [4],
    "suffix": ["end"],
    "tools": [5, {"type": "function"}],
    "tool_choice": ["required", "any", 5],
    "functions": [[{"name": "f"}]],
    "response_format": ["json"],
    "structured_outputs": ["a", {"regex": "a", "choice": ["a"]}],
    "resume_token_ids": [5, ["a"], [[5], [6]], [None]],
}
BAD_PROMPTS = [None, 5, [], [[]], [-1], [419], [2**40], [1.5], [5, "a"], ["a", 5], [5] * 9000]


def having_called(calls):
    return {"messages": [{"role": "assistant", "tool_calls": calls}]}


BAD_CHATS = [
    ("messages", {"messages": None}),
    ("messages", {"messages": []}),
    ("messages", {"messages": "Hello"}),
    ("messages", {"messages": [{"role": "user", "content": "!" * 9000}]}),
    ("messages[0]", {"messages": ["Hello"]}),
    ("messages[0].role", {"messages": [{"content": "Hello"}]}),
    ("messages[1].content", {"messages": [*HELLO, {"role": "user"}]}),
    ("messages[0].content[0].type", {"messages": [{"role": "user", "content": [IMAGE]}]}),
    ("messages[0].tool_calls", having_called(5)),
    ("messages[0].tool_calls[0].function", having_called([{}])),
    ("tools", {"tools": [tool(f"f{index}") for index in range(1025)]}),
    ("tools[0].type", {"tools": [{"type": "web_search"}]}),
    ("tools[0].function.name", {"tools": [tool("")]}),
    ("tools[0].function.name", {"tools": [tool("f" * 257)]}),
    ("tools[1].function.name", {"tools": [tool("f"), tool("f")]}),
    ("tools[0].function.parameters.type", {"tools": [tool("f", {"type": "string"})]}),
    ("tool_choice", {"tools": [tool("f")], "tool_choice": named("g")}),
    ("tool_choice", {"tools": [tool("f")], "structured_outputs": {"regex": "a"}}),
    ("tool_choice.type", {"tools": [tool("f")], "tool_choice": {"type": "custom"}}),
    ("tool_choice.allowed_tools", {"tools": [tool("f")], "tool_choice": {"type": "allowed_tools"}}),
    ("tools[0].function.strict", {"tools": [tool("f", strict="yes")]}),
    ("reasoning_effort", {"reasoning_effort": 5}),
    ("response_format.type", {"response_format": {"type": "xml"}}),
    ("response_format.json_schema", {"response_format": {"type": "json_schema"}}),
    ("structured_outputs", {"response_format": ANY_OBJECT, "structured_outputs": {"regex": "a"}}),
    ("structured_outputs.json", {"structured_outputs": {"json": "{"}}),
    ("structured_outputs.choice", {"structured_outputs": {"choice": []}}),
    ("allowed_token_ids", {"allowed_token_ids": [5], "response_format": ANY_OBJECT}),
    ("allowed_token_ids", {"allowed_token_ids": [1], "min_tokens": 1}),
    ("structured_outputs.grammar", {"structured_outputs": {"grammar": ""}}),
    ("structured_outputs", {"structured_outputs": {"grammar": "root ::= a"}}),
    (
        "structured_outputs",
        {"structured_outputs": {"regex": "a"}, "guided_grammar": "root ::= [a]"},
    ),
    ("guided_grammar", {"guided_grammar": ["root ::= [a]"]}),
    ("guided_grammar", {"guided_grammar": "root ::= a"}),
    ("top_logprobs", {"top_logprobs": 2}),
    ("top_logprobs", {"top_logprobs": 21, "logprobs": True}),
    ("chat_template_kwargs", {"chat_template_kwargs": []}),
    ("continue_final_message", {"continue_final_message": True, "add_generation_prompt": True}),
]


def bad_requests():
    for field, values in BAD_FIELDS.items():
        for value in values:
            yield COMPLETIONS, {"prompt": "Hello", field: value}, field
            yield CHAT, {"messages": HELLO, field: value}, field
    for prompt in BAD_PROMPTS:
        yield COMPLETIONS, {"prompt": prompt}, "prompt"
    for field, body in BAD_CHATS:
        yield CHAT, {"messages": HELLO, **body}, field
    yield COMPLETIONS, {"prompt": "", "add_special_tokens": False}, "prompt"
    yield COMPLETIONS, {"prompt": [[5], [419]], "stream": True}, "prompt"
    yield COMPLETIONS, {"prompt": [[5]] * 2049}, "prompt"
    yield COMPLETIONS, {"prompt": [[5]] * 2048, "cache_salt": "s" * 10**5}, "prompt"
    yield COMPLETIONS, {"prompt": "Hello", "tools": [tool("f")]}, "tools"
    yield "/tokenize", {}, "prompt"
    yield "/detokenize", {"tokens": [419]}, "tokens"


def test_bad_requests_name_their_field_and_disturb_no_other(server):
    good = {"prompt": "Hello", "max_tokens": 1000, **EXACT}
    alone = server.complete(**good)["choices"][0]["token_ids"]
    prompt_tokens = server.metric("prompt_tokens_total")
    bystander = server.request(COMPLETIONS, good | {"stream": True})

    wrong = []
    for path, body, field in bad_requests():
        response = server.request(path, body)
        error = response.json().get("error", {})
        assert set(error) in (set(), {"message", "type", "param", "code"})
        if (response.status, error.get("param")) != (400, field):
            wrong.append((path, str(body)[:200], response.status, error))
    assert wrong == []

    chunks = list(bystander.events())
    assert token_ids(chunks) == alone
    counted = server.metric("prompt_tokens_total") - prompt_tokens
    assert counted == len(chunks[0]["choices"][0]["prompt_token_ids"])


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 10**6],
    ids=lambda body: ascii(body[:20]),
)
def test_a_body_that_is_no_json_object(server, body):
    assert "request body" in server.json(COMPLETIONS, body, status=400)["error"]["message"]


def test_the_official_client_raises_its_own_errors(client):
    with pytest.raises(openai.BadRequestError, match="temperature") as caught:
        client.completions.create(model="tiny", prompt="Hi", temperature=-1, stream=True)
    assert (caught.value.param, caught.value.type) == ("temperature", "invalid_request_error")
    with pytest.raises(openai.BadRequestError, match="unknown role pirate"):
        client.chat.completions.create(model="tiny", messages=[{"role": "pirate", "content": ""}])
    with pytest.raises(openai.NotFoundError, match="other.*tiny") as caught:
        client.chat.completions.create(model="other", messages=HELLO)
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


def test_unknown_routes_and_methods(server):
    assert "/v1/embeddings" in server.json("/v1/embeddings", {}, status=404)["error"]["message"]
    response = server.request(COMPLETIONS)
    assert (response.status, response.headers["Allow"]) == (405, "POST")


@pytest.mark.parametrize(
    ("flags", "env"),
    [(["--api-key", "first", "secret"], {}), ([], {"LOCKSTEP_API_KEY": "secret"})],
    ids=["flag", "environment"],
)
def test_api_keys(tiny_model, flags, env):
    with Server(tiny_model, *flags, env=env, processes=0) as server:
        for key in ["secret", *flags[1:]]:
            assert len(server.client(key).models.list().data) == 1
        for key in ["secre", "secretsecret", "SECRET"]:
            with pytest.raises(openai.AuthenticationError):
                server.client(key).completions.create(model=str(tiny_model), prompt="Hi")
        for path in [COMPLETIONS, CHAT, "/tokenize", "/detokenize"]:
            server.json(path, {}, status=401)
        for path in ["/v1/models", "/tokenizer_info", "/version"]:
            server.json(path, status=401)
        for path in ["/health", "/metrics", "/dashboard"]:
            assert server.request(path).status == 200
        assert "secret" not in server.log


def spoil_with_nan(tensors):
    tensors["model.embed_tokens.weight"][9] = float("nan")


def spoil_with_infinity(tensors):
    """Only token 9 has a first coordinate, and one logit overflows on that."""
    for name, weight in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[0] = 0
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][9, 0] = 1000
    tensors["lm_head.weight"][7, 0] = 3e38


@pytest.mark.parametrize("spoil", [spoil_with_nan, spoil_with_infinity])
def test_a_request_that_fails_while_running_fails_alone(tmp_path, spoil):
    with Server(
        write_llama(tmp_path, edit=spoil), "--num-blocks", 64, "--block-size", 16
    ) as server:
        doomed = {"prompt": [5], "logit_bias": {9: 100}, **EXACT}
        good = doomed | {"logit_bias": {9: -100}, "max_tokens": 500}
        alone = server.complete(**good)["choices"]
        bystander = server.request(COMPLETIONS, good | {"stream": True})

        scored = {"prompt": [5, 9, 6], "max_tokens": 0, "echo": True, "logprobs": 1}
        for body in [doomed, doomed | {"temperature": 1, "logprobs": None}, scored]:
            error = server.json(COMPLETIONS, body, status=500)["error"]
            assert (error["type"], "NaN or infinite" in error["message"]) == ("server_error", True)
        token, failure = server.request(COMPLETIONS, doomed | {"stream": True}).events()
        assert token_ids([token]) == [9]
        assert "NaN or infinite" in failure["error"]["message"]
        with pytest.raises(openai.APIError, match="NaN"):
            list(server.client().completions.create(model="", prompt=[9], stream=True))
        assert token_ids(bystander.events()) == alone[0]["token_ids"]

        # What this leaves in every block of the pool lies in slots that the next does not own.
        server.json(COMPLETIONS, {"prompt": [9] * 1020, "max_tokens": 1}, status=500)
        assert server.complete(**good)["choices"] == alone
        assert server.request("/health").status == 200


def test_a_prompt_that_fails_spoils_no_other_with_its_prefix(tmp_path):
    flags = ["--block-size", 16, "--max-num-batched-tokens", 64, "--max-num-seqs", 4]
    with Server(write_llama(tmp_path, edit=spoil_with_nan), *flags, processes=0) as server:
        good = {"prompt": list(range(10, 29)), "logit_bias": {9: -100}, **EXACT}
        alone = server.complete(**good, cache_salt="apart")["choices"]
        # Its first chunk has the NaN and no logits, so its blocks are cached before it fails.
        doomed = {"prompt": good["prompt"][:16] + [9] * 100}
        assert "NaN" in server.json(COMPLETIONS, doomed, status=500)["error"]["message"]
        assert server.complete(**good)["choices"] == alone
