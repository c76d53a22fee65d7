"""Jobs without MPI: how their nodes meet, who is kept out, their bits and their faults."""

import contextlib
import hmac
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import time

import psutil
import pytest

from tests.launch.server.bodies import COMPLETIONS
from tests.launch.test_cluster_scripts import assert_drains
from tests.parallel.test_faults import TIMEOUT, assert_fails, endless_stream
from tests.runtime.test_same_bits import ONE_AT_A_TIME, choices, requests
from tests.support.faults import hang, shared_files
from tests.support.nodes import OVER_TCP, Node, free_port, place
from tests.support.program import command, lockstep
from tests.support.server import PATIENCE, Server, alive, wait_for

HELLO = ("-p", "Hello", "--temperature", 0, "--max-tokens", 8, "--threads", 1)
TOKEN = {"LOCKSTEP_JOB_TOKEN": "correct-horse-battery-staple"}
GREETING = b"lockstep-job-1\r\n"


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda *words, **options: stack.enter_context(Node(*words, **options))


@pytest.fixture(scope="module")
def hello(tiny_model):
    return lockstep("generate", tiny_model, *HELLO).stdout


@pytest.fixture
def generate(start, tiny_model, port):
    def start_node(node, nodes, *flags, env=None):
        return start("generate", tiny_model, *HELLO, *place(node, nodes, port), *flags, env=env)

    return start_node


@pytest.fixture
def serve(start, tiny_model, port):
    """Two nodes. It gives node 0's server, with all ranks, and node 1."""

    @contextlib.contextmanager
    def job(*flags, env=OVER_TCP):
        other = start("serve", tiny_model, "--threads", 1, *flags, *place(1, 2, port), env=env)
        with Server(tiny_model, *flags, *place(0, 2, port), processes=0, env=env) as server:
            heads = [server.ranks[0], psutil.Process(other.pid)]
            server.ranks = [rank for head in heads for rank in (head, *head.children())]
            yield server, other

    return job


def ports_of(*processes, status=psutil.CONN_LISTEN):
    sockets = [each for process in processes for each in process.net_connections("tcp")]
    return [each.laddr.port for each in sockets if each.status == status]


def wait_until_connected(node):
    wait_for(lambda: ports_of(psutil.Process(node.pid), status=psutil.CONN_ESTABLISHED))


@pytest.fixture(scope="module")
def bodies_and_bits(tiny_model):
    bodies = [{**body, "max_tokens": 4} for body in requests()]
    return bodies, choices(tiny_model, bodies, *ONE_AT_A_TIME)


@pytest.mark.parametrize(
    ("nodes", "flags", "env"),
    [
        (2, "", {}),
        (2, "-tp 3", OVER_TCP),
        (3, "-tp 6", OVER_TCP),
        (2, "-pp 2 --max-num-batched-tokens 2048", OVER_TCP),
        (3, "-pp 2 -tp 2 --max-num-batched-tokens 200", OVER_TCP),
        (1, "-pp 2 -tp 2 --master-addr localhost", {}),
    ],
)
def test_the_bits_are_those_of_one_rank(
    tiny_model, bodies_and_bits, start, port, nodes, flags, env
):
    bodies, bits = bodies_and_bits
    flags = (*flags.split(), "--threads", 1)
    unused = ("batch", tiny_model, "-i", "absent", "-o", "absent", "--headless", *flags)
    others = [start(*unused, *place(node, nodes, port), env=env) for node in range(1, nodes)]
    assert choices(tiny_model, bodies, *flags, *place(0, nodes, port), env=env) == bits
    assert [other.finish()[0] for other in others] == [""] * (nodes - 1)


def test_the_doctor_checks_gloos_collectives(start, port):
    flags = ("doctor", "--device", "cpu", "--threads", 1)
    nodes = [start(*flags, *place(node, 2, port), env=OVER_TCP) for node in range(2)]
    assert re.search(r"all-reduce.* ok", nodes[0].finish()[0])
    assert nodes[1].finish()[0] == ""


def test_either_end_may_start_again_before_all_have_met(generate, hello):
    first, second = generate(0, 3), generate(1, 3)
    wait_until_connected(second)
    first.kill()
    first.wait()
    first = generate(0, 3)
    wait_until_connected(first)
    second.kill()
    second.wait()
    others = [generate(1, 3), generate(2, 3)]
    assert [node.finish()[0] for node in (first, *others)] == [hello, "", ""]


@pytest.mark.parametrize("impatient", [0, 1])
def test_the_deadline_names_who_is_missing(generate, impatient):
    patient = generate(1 - impatient, 3, "-tp", 6)
    wait_for(lambda: ports_of(psutil.Process(patient.pid)))
    node = generate(impatient, 3, "-tp", 6, "--distributed-timeout-seconds", 2)
    (error,) = re.findall("error: .*", node.finish(1)[1])
    assert "gave up after 2 s of waiting for node 2 (rank 4, rank 5);" in error
    if impatient == 0:
        assert "node 2 (rank 4, rank 5)" in patient.finish(1)[1]


def test_the_deadline_names_node_0(generate, port):
    log = generate(1, 2, "--distributed-timeout-seconds", 0.3).finish(1)[1]
    assert f"node 0 (rank 0) at 127.0.0.1 port {port} (Connection refused)" in log


def test_a_node_that_does_not_fit_is_told_why_and_the_job_goes_on(generate, hello):
    first = generate(0, 3, env=TOKEN)
    for env in ({"LOCKSTEP_JOB_TOKEN": "another"}, {}):
        assert "has another token" in generate(1, 3, env=env).finish(2)[1]
    assert (
        "counts 2 ranks in the job, but rank 0 counts 3" in generate(1, 2, env=TOKEN).finish(2)[1]
    )
    twins = [generate(1, 3, env=TOKEN) for _ in range(2)]
    loser = wait_for(lambda: next((twin for twin in twins if twin.poll() is not None), None))
    assert "has joined as node 1" in loser.finish(2)[1]
    generate(2, 3, env={"LOCKSTEP_JOB_TOKEN": TOKEN["LOCKSTEP_JOB_TOKEN"] + "\r\n"}).finish()
    assert first.finish()[0] == hello


def test_every_node_says_why_the_job_cannot_load(generate):
    nodes = [generate(0, 2), generate(1, 2, "--block-size", 32)]
    assert all("rank 1 has a different set of options" in node.finish(2)[1] for node in nodes)


def read(connection, size):
    return connection.recv(size, socket.MSG_WAITALL)


def test_the_token_is_proved_and_never_sent(generate, port):
    token = TOKEN["LOCKSTEP_JOB_TOKEN"].encode()
    with socket.create_server(("127.0.0.1", port)) as mock:
        node = generate(1, 2, env=TOKEN)
        mock.settimeout(PATIENCE)
        with mock.accept()[0] as connection:
            challenge = os.urandom(32)
            connection.sendall(GREETING + challenge)
            statement, proof = read(connection, 44), read(connection, 32)
            assert proof == hmac.digest(token, b"call" + challenge + statement, "sha256")
            connection.sendall(proof)  # A listener that lacks the token can do no better.
            assert read(connection, 1) == b""
    assert token not in statement
    assert "has another token" in node.finish(2)[1]


def test_strangers_can_neither_join_nor_stop_a_job(tiny_model, start, port):
    flags = ("serve", tiny_model, "--port", 0, "--threads", 1)
    env = TOKEN | OVER_TCP
    nodes = [start(*flags, *place(node, 3, port), env=env) for node in range(2)]
    processes = [psutil.Process(node.pid) for node in nodes]
    doors = [wait_for(lambda process=process: ports_of(process))[0] for process in processes]
    claim = bytes(32) + struct.pack("=3i", 2, 3, 1)
    guess = hmac.digest(b"guess", b"call" + claim, "sha256")
    with contextlib.ExitStack() as strangers:
        for door in doors:
            for said in [b""] * 300 + [
                claim,
                claim + guess,
                b"GET / HTTP/1.1\r\n\r\n",
                bytes(4096),
            ]:
                stranger = strangers.enter_context(socket.create_connection(("127.0.0.1", door)))
                stranger.sendall(said)
        nodes.append(start(*flags, *place(2, 3, port), env=env))
        serving = next(line for line in nodes[0].stderr if " at http" in line)
    # Only the server's own port is left, so Gloo has none.
    processes.append(psutil.Process(nodes[2].pid))
    assert ports_of(*processes) == [int(re.search(r"http://\S+:(\d+)", serving)[1])]
    nodes[0].terminate()
    for node in nodes:
        node.finish()


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ("--nnodes 2 --master-addr 192.0.2.1", {}, "set LOCKSTEP_JOB_TOKEN"),
        ("--nnodes 2 --master-addr 127.example", {}, "set LOCKSTEP_JOB_TOKEN"),
        ("--nnodes 2 --master-addr localhost:1", {}, "with no port"),
        ("--nnodes 2 --master-port 65536", {}, "--master-port is 65536"),
        ("--nnodes 2 --node-rank 2", {}, "must be from 0 to 1"),
        ("--node-rank 1", {}, "with --nnodes 1"),
        ("--nnodes 0", {}, "--nnodes is 0"),
        ("--nnodes 3 -tp 2", {}, "2 rank(s) for 3 nodes"),
        ("--nnodes 2 -dp 2", {}, "behind `lockstep route`"),
        ("", {"LWS_GROUP_SIZE": "two"}, 'LWS_GROUP_SIZE is "two"'),
    ],
)
def test_mistakes(tiny_model, flags, env, words):
    assert words in lockstep("serve", tiny_model, *flags.split(), env=env, status=2).stderr


def test_a_port_in_use(generate, port):
    with socket.create_server(("127.0.0.1", port)):
        assert "choose another --master-port" in generate(0, 2).finish(2)[1]


def test_a_leader_worker_set(tiny_model, start, port, hello):
    group = {"LWS_GROUP_SIZE": 2, "LWS_LEADER_ADDRESS": "localhost"}
    words = ("generate", tiny_model, *HELLO, "-pp", 2, "--master-port", port)
    pods = [start(*words, env=group | {"LWS_WORKER_INDEX": index}) for index in range(2)]
    assert [pod.finish()[0] for pod in pods] == [hello, ""]
    assert start(*words, env=group | {"LOCKSTEP_STANDALONE": 1}).finish()[0] == hello


def test_torchrun(tiny_model, port, hello):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=3"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    words = [*launcher, *command("generate", tiny_model, *HELLO)]
    result = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert (result.returncode, result.stdout) == (0, hello), result.stderr
    assert "on 3 ranks" in result.stderr


def test_a_rank_alone_is_no_launchers_word(tiny_model, hello):
    env = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    assert lockstep("generate", tiny_model, *HELLO, env=env).stdout == hello


def assert_all_end(server, other, words):
    """Each node's command that can run says why, and takes the node's other ranks with it."""
    assert server.wait() == 1
    assert re.search(f"error: .*{words}", server.log), server.log
    assert re.search(f"error: .*{words}", other.finish(1)[1])
    wait_for(lambda: not any(map(alive, server.ranks)))


@pytest.mark.parametrize(
    ("fault", "flags", "env", "code"),
    [
        (psutil.Process.kill, ("-tp", 4, "--step-timeout", 1000), OVER_TCP, "failed"),
        (psutil.Process.kill, ("-pp", 2, "-tp", 2, "--step-timeout", 1000), {}, "failed"),
        (psutil.Process.suspend, ("-tp", 4, *TIMEOUT), OVER_TCP, "stalled"),
        (hang, ("-pp", 2, "-tp", 2, *TIMEOUT), OVER_TCP, "stalled"),
    ],
    ids=["dead", "dead in a stage", "stopped", "hung"],
)
def test_a_rank_fails_during_a_request(serve, fault, flags, env, code):
    with serve(*flags, env=env) as (server, other):
        files = shared_files(*server.ranks)
        assert bool(files) == (env != OVER_TCP)
        stream = endless_stream(server)
        fault(server.ranks[3])
        words = "rank 3 has died" if code == "failed" else "rank 3 "
        assert assert_fails(stream, words) == code
        assert_all_end(server, other, words)
        assert [file for file in files if file.exists()] == []


@pytest.mark.parametrize(
    ("fault", "words"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "gives no sign of life")]
)
def test_node_0_fails_while_there_is_no_work(serve, fault, words):
    with serve("-tp", 4, *TIMEOUT) as (server, other):
        server.ranks[0].send_signal(fault)
        assert re.search(f"error: .*rank [01] {words}", other.finish(1)[1])
        server.process.kill()
        wait_for(lambda: not any(map(alive, server.ranks)))


def test_a_hang_while_loading(generate, tmp_path):
    os.mkfifo(tmp_path / "template")  # Opening it waits for ever, as on a lost file system.
    nodes = [generate(n, 2, *TIMEOUT, "--chat-template", tmp_path / "template") for n in range(2)]
    assert all("rank 0 hangs while loading" in node.finish(1)[1] for node in nodes)


def test_a_suspended_job_goes_on_and_a_signal_to_every_rank_drains_it(serve):
    with serve("-pp", 2, "-tp", 2, *TIMEOUT, env={}) as (server, other):
        for rank in server.ranks:
            rank.suspend()
        with server.send(COMPLETIONS, {"prompt": "Hello"}) as connection:
            time.sleep(2.5)
            for rank in server.ranks:
                rank.resume()
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert_drains(server, lambda: [rank.terminate() for rank in server.ranks])
        other.finish()
