"""Lockstep behind vLLM's and SGLang's own routers, and as ranks inside Ray actors.

They stay in ~/.cache/lockstep/routers. Each runs under strace, and may reach only loopback.
"""

import contextlib
import ipaddress
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import urllib.request

import openai
import pytest

from tests.launch.server.bodies import COMPLETIONS, ENDLESS, HELLO, random_prompt
from tests.support import tool_model
from tests.support.environments import from_pypi
from tests.support.greedy import greedy_text
from tests.support.program import BUILD, ROOT
from tests.support.server import PATIENCE, Server, wait_for

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="it needs strace")

KEY = "secret"
ROUTERS = {"vllm": "vllm_router.launch_router", "sglang": "sglang_router.launch_router"}
SEEDED = {"model": "tiny", "seed": 7, "max_tokens": 12}


@pytest.fixture(scope="module")
def python():
    packages = ["vllm-router==0.1.17", "sglang-router==0.3.2", "ray==2.60.0"]
    return from_pypi("routers", *packages) / "python"


def traced(trace):
    """The start of a command. Its program is still our child, and gets our signals."""
    calls = "trace=connect,sendto"
    return ["strace", "-D", "-f", "-qq", "--seccomp-bpf", "-s0", "-e", calls, "-o", trace]


def assert_only_loopback(trace):
    text = trace.read_text()
    found = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', text))
    addresses = [ipaddress.ip_address(each.removeprefix("::ffff:")) for each in found]
    assert addresses
    assert [each for each in addresses if not each.is_loopback] == []
    assert "htons(53)" not in text, "it looked up a name"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def get(url):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {KEY}"})
    with urllib.request.urlopen(request, timeout=PATIENCE) as reply:
        return json.load(reply)


def healthy_workers(url):
    with contextlib.suppress(OSError):
        return sum(worker["is_healthy"] for worker in get(f"{url}/workers")["workers"])
    return None


@pytest.fixture
def route(python, tmp_path):
    """Starts a router, and gives its URL and a client once it has found two workers."""
    processes = []

    def start(name, *flags):
        port = free_port()
        flags += ("--host", "127.0.0.1", "--port", port, "--api-key", KEY, "--log-level", "error")
        flags += ("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port())
        flags += ("--worker-startup-check-interval", 1, "--health-check-interval-secs", 1)
        words = [*traced(tmp_path / "trace"), python, "-m", ROUTERS[name], *map(str, flags)]
        processes.append(process := subprocess.Popen(words))
        url = f"http://127.0.0.1:{port}"
        wait_for(lambda: process.poll() is not None or healthy_workers(url) == 2)
        assert process.returncode is None
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE)
        return url, client

    yield start
    for process in processes:
        process.kill()
        process.wait()
    assert_only_loopback(tmp_path / "trace")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tool_model.write_tool_model(tmp_path_factory.mktemp("tools"))


def worker(model, *flags):
    return Server(model, "--served-model-name", "tiny", "--api-key", KEY, *flags, processes=0)


@pytest.fixture
def workers(model):
    with worker(model) as one, worker(model, "-tp", 2) as other:
        yield one, other


def urls(workers):
    return ["--worker-urls", *(each.url for each in workers)]


def answers(client):
    """What a client gets for each kind of request, without the ids."""
    chat, complete = client.chat.completions.create, client.completions.create
    schema = {"type": "json_schema", "json_schema": {"name": "light", "schema": tool_model.SCHEMA}}
    long = SEEDED | {"max_tokens": 200, "messages": tool_model.MESSAGES}
    called = chat(**long, tools=tool_model.TOOLS, tool_choice="required", parallel_tool_calls=False)
    usage = {"include_usage": True}
    *chunks, last = chat(**SEEDED, messages=HELLO, stream=True, stream_options=usage)
    response = client.responses.create(model="tiny", input="Hi", max_output_tokens=9, temperature=0)
    return {
        "models": [each.id for each in client.models.list()],
        "completion": complete(**SEEDED, prompt="Hello", n=2, logprobs=2).choices,
        "chat": chat(**SEEDED, messages=HELLO, logprobs=True, top_logprobs=2).choices,
        "stream": [chunk.choices for chunk in chunks],
        "usage": (last.usage.prompt_tokens, last.usage.completion_tokens),
        "schema": chat(**long, response_format=schema).choices,
        "calls": [call.function for call in called.choices[0].message.tool_calls],
        "response": response.output_text,
    }


def prompt_tokens(workers):
    return [each.metric("prompt_tokens_total") for each in workers]


@pytest.mark.parametrize("name", ROUTERS)
def test_a_client_gets_what_one_server_would_give(route, workers, name):
    _, client = route(name, *urls(workers), "--policy", "round_robin")
    routed = answers(client)
    assert all(prompt_tokens(workers))
    assert routed == answers(workers[0].client(KEY))
    assert tool_model.fits_schema(routed["calls"][0].arguments)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.completions.create(model="tiny", prompt="Hello " * 10_000)


@pytest.mark.parametrize("name", ROUTERS)
def test_a_prefix_goes_where_it_is_cached(route, workers, name):
    _, client = route(name, *urls(workers), "--policy", "cache_aware")
    prompts = [f"{word} " * 60 for word in ("red", "green", "blue", "yellow")]
    for ending, hit in (("one", False), ("two", True)):
        for prompt in prompts:
            assert is_hit(client, prompt + ending) == hit


def is_hit(client, prompt):
    usage = client.completions.create(**SEEDED, prompt=prompt).usage
    return usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens / 2


def test_vllms_router_splits_prefill_and_decode(route, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)  # In this mode, it is what the workers are sent.

    def role(name, *peers):
        config = {"kv_connector": "NixlConnector", "kv_role": name}
        config |= {"kv_connector_extra_config": {"peers": peers}}
        return "--kv-transfer-config", json.dumps(config)

    with (
        worker(model) as alone,
        worker(model, "-tp", 3, *role("kv_producer")) as prefill,
        worker(model, "-tp", 2, *role("kv_consumer", prefill.url)) as decode,
    ):
        flags = ("--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url)
        _, client = route("vllm", *flags)
        long = [{"role": "user", "content": "Hello there. " * 20}]

        def ask(client):
            chunks = client.chat.completions.create(**SEEDED, messages=long, stream=True)
            whole = client.completions.create(**SEEDED, prompt="red " * 60, n=2)
            return [chunk.choices for chunk in chunks], whole.choices

        assert ask(client) == ask(alone.client(KEY))
        assert decode.metric("kv_transfer_hits_total") == 2
        assert decode.metric("prompt_tokens_by_source_total", source="local_compute") <= 32


def test_vllms_router_follows_the_cache_events(route, model):
    # The router takes only IPv4, on which a server listens only if the address is `*`.
    endpoints = [f"tcp://*:{free_port()}" for _ in range(2)]
    settings = [{"enable_kv_cache_events": True, "endpoint": each} for each in endpoints]
    with (
        worker(model, "--kv-events-config", json.dumps(settings[0])) as one,
        worker(model, "--kv-events-config", json.dumps(settings[1])) as other,
    ):
        flags = [*urls([one, other]), "--policy", "kv_aware", "--kv-event-model", "tiny"]
        for each, endpoint in zip((one, other), endpoints, strict=True):
            flags += ["--kv-event-source", f"{each.url}={endpoint.replace('*', '127.0.0.1')}"]
        _, client = route("vllm", *flags)
        seeds = itertools.count()

        def finds_what_it_never_routed():
            prompts = [random_prompt(next(seeds), 100) for _ in range(16)]
            for prompt in prompts:
                holder = one if prompt[0] % 2 else other
                holder.json(COMPLETIONS, SEEDED | {"prompt": prompt}, {"x-api-key": KEY})
            return all(is_hit(client, prompt) for prompt in prompts)

        wait_for(finds_what_it_never_routed, timeout=30)  # It subscribes in its own time.


@pytest.mark.parametrize("name", ROUTERS)
def test_no_request_fails_while_a_worker_drains_and_goes(route, workers, name):
    url, client = route(name, *urls(workers), "--policy", "round_robin")
    expected = workers[1].client(KEY).completions.create(**SEEDED, prompt="Hi").choices

    def check():
        for _ in range(4):
            assert client.completions.create(**SEEDED, prompt="Hi").choices == expected

    with workers[0].request(COMPLETIONS, ENDLESS | {"stream": True}, {"x-api-key": KEY}):
        workers[0].process.terminate()
        workers[0].wait_for_log("drain")
        check()
    assert workers[0].wait() == 0
    check()
    wait_for(lambda: healthy_workers(url) == 1)


def test_sglangs_router_sees_which_worker_is_busy(route, workers):
    url, _ = route("sglang", *urls(workers), "--policy", "power_of_two")
    with workers[0].request(COMPLETIONS, ENDLESS | {"stream": True}, {"x-api-key": KEY}):
        loads = {each["worker"]: each["load"] for each in get(f"{url}/get_loads")["workers"]}
    assert loads[workers[0].url] > 0
    assert loads[workers[1].url] == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")
@pytest.mark.parametrize("layout", [["-tp", "2"], ["-tp", "1", "-pp", "2"]], ids=" ".join)
def test_the_example_of_ranks_in_ray_actors(python, tiny_model, tmp_path, layout):
    # Without this file Ray asks the clouds' metadata addresses where it is, even with reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local"}
    env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps it to loopback.
    env |= {"PYTHONPATH": str(BUILD / "python"), "RAY_TMPDIR": "/dev/shm"}
    # Ray's processes and files end with the namespaces.
    apart = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec"]
    apart += ['ip link set lo up; mount -t tmpfs tmpfs /dev/shm; "$@"', "sh"]
    prompts = ["Hello there", "Roses are"]
    example = [python, ROOT / "examples/ray_ranks.py", tiny_model, *prompts, *layout]
    words = [*apart, *traced(tmp_path / "trace"), *example]
    printed = subprocess.check_output(words, env=os.environ | env, text=True, timeout=600)
    texts = [json.loads(line) for line in printed.splitlines() if line.startswith('"')]
    assert texts == [greedy_text(tiny_model, prompt, 16, margin=1e-2) for prompt in prompts]
    assert_only_loopback(tmp_path / "trace")
