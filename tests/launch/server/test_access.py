"""Keys, web pages, and what the server tells those who have no key."""

import json

import openai
import pytest

from tests.launch.server.bodies import COMPLETIONS, random_prompt
from tests.support.program import lockstep
from tests.support.server import Response, Server, http_bytes

SHORT = {"prompt": [8, 9], "max_tokens": 1}
PAGE = "https://app.example"


@pytest.fixture(scope="module")
def keyed(tiny_model):
    env = {"VLLM_API_KEY": "first", "LOCKSTEP_API_KEY": "second"}
    with Server(tiny_model, "--allowed-origins", json.dumps([PAGE + "/"]), env=env) as running:
        yield running


def test_vllms_variable_requires_its_key(keyed, tiny_model):
    with pytest.raises(openai.AuthenticationError):
        keyed.client("wrong").models.list()
    assert keyed.request(COMPLETIONS, SHORT).status == 401
    assert keyed.client("first").models.retrieve(str(tiny_model)).id == str(tiny_model)


def test_no_prefix_is_shared_across_keys_and_a_salt_divides_one(keyed):
    def cached(key, salt=None):
        reply = keyed.client(key).completions.create(
            model="", prompt=random_prompt(1, 100), max_tokens=1, extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(key) for key in ("first", "second", "first", "second")] == [0, 0, 96, 96]
    longest = "s" * 4096
    assert [cached(key, longest) for key in ("first", "second", "first")] == [0, 0, 96]
    with pytest.raises(openai.BadRequestError, match="4096"):
        cached("first", longest + "s")


def test_metrics_do_not_tell_where_the_model_is(keyed, tiny_model):
    text = keyed.request("/metrics").read().decode()
    assert f'model_name="{tiny_model.name}"' in text
    assert str(tiny_model.parent) not in text


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        (PAGE, "localhost", 403),
        ("null", "localhost", 403),
        ("http://localhost:1", "localhost:2", 403),
        ("http://rebound.example:1", "rebound.example:1", 403),
        ("http://localhost:1", "localhost:1", 200),
        ("http://127.0.0.1:1", "127.0.0.1:1", 200),
    ],
)
def test_a_foreign_page_cannot_use_a_server_with_no_key(server, origin, host, status):
    headers = {"Origin": origin, "Host": host, "Content-Type": "text/plain"}
    response = server.request(COMPLETIONS, SHORT, headers)
    assert response.status == status
    assert "Access-Control-Allow-Origin" not in response.headers
    assert status == 200 or "--allowed-origins" in response.json()["error"]["message"]


def test_an_allowed_page_passes_the_preflight_and_reads_every_reply(keyed):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
        with keyed.connect() as connection:
            connection.sendall(http_bytes("OPTIONS", COMPLETIONS, headers=headers))
            return Response(connection)

    assert preflight(PAGE + ".evil").status == 403
    allowed = preflight(PAGE)
    assert allowed.headers["Access-Control-Allow-Headers"] == "authorization"
    assert "POST" in allowed.headers["Access-Control-Allow-Methods"]
    key = {"Origin": PAGE, "Authorization": "Bearer first"}
    replies = [allowed, keyed.request(COMPLETIONS, SHORT, {"Origin": PAGE})]
    replies += [keyed.request(COMPLETIONS, SHORT | {"stream": s}, key) for s in (False, True)]
    assert [reply.status for reply in replies] == [200, 401, 200, 200]
    assert {reply.headers["Access-Control-Allow-Origin"] for reply in replies} == {PAGE}


def test_a_key_passes_from_any_page_as_behind_a_proxy_for_cors(keyed):
    headers = {"Origin": "https://other.example", "Authorization": "Bearer first"}
    response = keyed.request(COMPLETIONS, SHORT, headers)
    assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, None)


def test_an_origin_that_could_never_match_is_refused(tiny_model):
    result = lockstep(
        "serve", tiny_model, "--port", 0, "--allowed-origins", "app.example", status=2
    )
    assert "https://example.com" in result.stderr
