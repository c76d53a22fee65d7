"""What a deployment that comes from vLLM asks of the server: its names, probes and drain."""

import pytest

from tests.support.program import lockstep
from tests.support.server import Server, wait_for

ENDLESS = {"prompt": "a", "max_tokens": 8000, "n": 64, "ignore_eos": True, "stream": True}
KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def deployed(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployed")
    (folder / "chat.jinja").write_text("{{ tone }} {{ style.size + 1 }} {{ messages[0].content }}")
    (folder / "serve.yaml").write_text(f"""
        host: 127.0.0.1
        api-key: [old, secret]
        allowed-origins: [https://a.example, https://b.example]
        chat-template: {folder / "chat.jinja"}
        default-chat-template-kwargs: {{tone: dry, style: {{size: 2}}}}
    """)
    names = ["--served-model-name", "gone", "--served-model-name", "first", "org/second"]
    with Server(tiny_model, "--config", folder / "serve.yaml", *names, processes=0) as server:
        yield server


def test_any_of_the_names_will_do(deployed):
    with deployed.client("secret") as client:
        assert [model.id for model in client.models.list()] == ["first", "org/second"]
        assert client.models.retrieve("org/second").id == "org/second"
        reply = client.completions.create(model="org/second", prompt="a", max_tokens=1)
        assert reply.model == "first"
    deployed.json("/v1/completions", {"model": "gone", "prompt": "a"}, KEY, status=404)


def test_a_chat_gets_the_default_variables_that_it_does_not_set(deployed):
    def prompt(**variables):
        body = {"messages": [{"role": "user", "content": "hi"}], "chat_template_kwargs": variables}
        tokens = deployed.json("/tokenize", body, KEY)["tokens"]
        return deployed.json("/detokenize", {"tokens": tokens}, KEY)["prompt"]

    assert prompt() == prompt(tone=None) == "dry 3 hi"
    assert prompt(tone="warm") == "warm 3 hi"
    error = lockstep("serve", ".", "--default-chat-template-kwargs", "[]", status=2).stderr
    assert "--default-chat-template-kwargs" in error


def test_each_origin_of_a_files_list_is_allowed(deployed):
    for origin in ("https://a.example", "https://b.example"):
        with deployed.request("/ping", headers={"Origin": origin}) as reply:
            assert reply.headers["Access-Control-Allow-Origin"] == origin


def test_what_sglangs_router_asks(deployed):
    name = deployed.json("/v1/models", headers=KEY)["data"][0]["id"]
    assert deployed.json("/server_info", headers=KEY)["served_model_name"] == name
    deployed.json("/server_info", status=401)
    idle = {"dp_rank": 0, "num_reqs": 0, "num_waiting_reqs": 0, "num_tokens": 0}
    wait_for(lambda: deployed.json("/get_load") == [idle])
    with deployed.request("/v1/completions", ENDLESS | {"prompt": [5] * 100, "n": 2}, KEY):
        (load,) = deployed.json("/get_load")
    assert load["num_reqs"] >= 1
    assert load["num_tokens"] >= 100


def test_ping_and_load_need_no_key(deployed):
    assert deployed.json("/ping") == deployed.json("/ping", b"") == {"status": "ok"}
    wait_for(lambda: deployed.json("/load") == {"server_load": 0})
    with deployed.request("/v1/completions", ENDLESS, KEY):
        assert deployed.json("/load") == {"server_load": 1}
    wait_for(lambda: deployed.json("/load") == {"server_load": 0})


def test_a_drain_ends_at_the_shutdown_timeout(tiny_model):
    with (
        Server(tiny_model, "--shutdown-timeout", 0.2, processes=0) as server,
        server.request("/v1/completions", ENDLESS),
    ):
        server.ranks[0].terminate()
        assert server.wait() == 0
        assert "--shutdown-timeout has passed, and cuts 1 requests off" in server.log
