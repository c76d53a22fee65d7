"""`--kv-events-config`. A mirror that is built from the events must predict the server's hits."""

import json
import random

import msgpack
import pytest
import zmq

from tests.support.cache_events import events_flag, replay, zmq_socket
from tests.support.front import Front
from tests.support.loras import write_lora
from tests.support.program import lockstep
from tests.support.server import Server, wait_for

BLOCK = 16
POOL = ["--block-size", BLOCK, "--num-blocks", 12, "--max-model-len", 128]


def ask(server, prompt, **more):
    usage = server.complete(prompt=prompt, max_tokens=1, **more)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def events_in(messages):
    return [event for _, _, payload in messages for event in msgpack.unpackb(payload)[1]]


def mirror(messages):
    """The cached prefixes."""
    prefixes, held = {None: ()}, set()
    for event in events_in(messages):
        if event["type"] == "BlockRemoved":
            assert held >= set(event["block_hashes"])
            held -= set(event["block_hashes"])
            continue
        assert len(event["token_ids"]) == event["block_size"] * len(event["block_hashes"])
        before = prefixes[event["parent_block_hash"]]
        for index, name in enumerate(event["block_hashes"]):
            prefixes[name] = (*before, *event["token_ids"][: (index + 1) * BLOCK])
            held.add(name)
    return {prefixes[name] for name in held}


def test_a_mirror_predicts_each_hit(tiny_model, tmp_path):
    rng, hits = random.Random(0), []
    pieces = [[rng.randrange(10, 200) for _ in range(BLOCK)] for _ in range(3)]
    flags = [*POOL, *events_flag(tmp_path), "--admin-key", "k"]
    with Server(tiny_model, *flags) as server:
        for _ in range(40):
            prompt = [token for _ in range(4) for token in rng.choice(pieces)] + [7]
            cached = mirror(replay(f"ipc://{tmp_path}/replay"))
            hit = next(
                (n for n in range(0, 64, BLOCK) if tuple(prompt[: n + BLOCK]) not in cached), 64
            )
            assert ask(server, prompt) == hit
            hits.append(hit)
        assert len(set(hits)) > 2
        server.json("/reset_prefix_cache", {}, {"Authorization": "Bearer k"})
        assert mirror(replay(f"ipc://{tmp_path}/replay")) == set()


def test_replay_gives_what_was_published_as_far_as_it_is_kept(tiny_model, tmp_path):
    adapter = write_lora(tmp_path / "adapter", tiny_model)
    with zmq_socket(zmq.SUB) as subscriber:
        subscriber.subscribe("kv")
        endpoint = f"tcp://127.0.0.1:{subscriber.bind_to_random_port('tcp://127.0.0.1')}"
        flags = events_flag(tmp_path, endpoint=endpoint, topic="kv@pod", buffer_steps=3)
        with Server(tiny_model, *flags, "--lora-modules", f"a={adapter}", processes=0) as server:
            salts = (str(number) for number in range(10**6))
            wait_for(
                lambda: not ask(server, [9] * 40, cache_salt=next(salts)) and subscriber.poll(50)
            )
            for first in range(10, 14):
                ask(server, [first] * 40)
            ask(server, [20] * 40, model="a")
            live = [subscriber.recv_multipart()]
            while events_in(live)[-1]["token_ids"][0] != 20:
                live.append(subscriber.recv_multipart())
            assert [event["lora_name"] for event in events_in(live[-2:])] == [None, "a"]
            last = int.from_bytes(live[-1][1], "big")
            assert [(topic, int.from_bytes(number, "big")) for topic, number, _ in live[-3:]] == [
                (b"kv@pod", number) for number in (last - 2, last - 1, last)
            ]
            noise = [[b"short"], [b"", b"3 b"], [b"x" * 1000] * 20]
            assert replay(f"ipc://{tmp_path}/replay", noise=noise) == live[-3:]
            assert replay(f"ipc://{tmp_path}/replay", last) == live[-1:]
            assert replay(f"ipc://{tmp_path}/replay", last + 1) == []


def test_each_replica_has_an_endpoint_of_its_own(tiny_model, tmp_path):
    with Front(tiny_model, *POOL, *events_flag(tmp_path), "-dp", 2) as front:
        for token in (11, 222):
            ask(front, [token] * 40)
        for rank, suffix in enumerate(["", "_dp1"]):
            [(_, _, payload)] = replay(f"ipc://{tmp_path}/replay{suffix}")
            assert msgpack.unpackb(payload)[2] == rank


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"enable_kv_cache_events": None}, "would publish nothing"),
        ({"end_point": "a"}, 'no key "end_point"'),
        ({"publisher": "kafka"}, "zmq and null"),
        ({"endpoint": "localhost:5557"}, "give tcp://HOST:PORT"),
        ({"replay_endpoint": "tcp://127.0.0.1:"}, "give tcp://HOST:PORT"),
        ({"endpoint": "ipc:///no/such/folder/a"}, "cannot listen on"),
        ({"buffer_steps": 0}, "buffer_steps"),
    ],
)
def test_a_bad_config_is_refused(tiny_model, config, words):
    text = json.dumps({"enable_kv_cache_events": True} | config)
    failed = lockstep(
        "generate", tiny_model, "--prompt", "Hi", "--kv-events-config", text, status=2
    )
    assert words in failed.stderr
