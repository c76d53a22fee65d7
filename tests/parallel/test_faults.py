"""Ranks that die, stop, hang, or are merely slow."""

import json
import re
import subprocess
import time

import psutil
import pytest

from tests.launch.server.bodies import COMPLETIONS, ENDLESS
from tests.support.checkpoints import TINY_LLAMA
from tests.support.cuda import emulated, needs_emulator
from tests.support.faults import TRANSPORTS, hang, shared_files
from tests.support.program import batch_line, lockstep, started
from tests.support.server import PATIENCE, Server, alive, http_bytes, ranks_under, wait_for

TIMEOUT = ("--step-timeout", 2)


def endless_stream(server):
    """A stream's socket. A failed server soon exits, so /health already waits in line on it."""
    connection = server.send(COMPLETIONS, ENDLESS | {"stream": True})
    wait_for(lambda: server.metric("generation_tokens_total") > 0)
    connection.sendall(http_bytes("GET", "/health", headers={"Connection": "close"}))
    return connection


def assert_ends(server, files, words):
    assert server.wait() != 0
    assert re.search(f"error: .*{words}", server.log), server.log
    wait_for(lambda: not any(map(alive, server.ranks)))
    for file in files:
        if file.name.startswith("mpich_shm_"):  # MPICH removes its own only in MPI_Finalize.
            file.unlink(missing_ok=True)
    assert [file for file in files if file.exists()] == []


def assert_fails(connection, words):
    """The stream ends with an error, and then /health fails, both with these words."""
    with connection, connection.makefile("rb") as replies:
        stream, health = replies.read().split(b"HTTP/1.1 503 ")
    *_, failure, end = re.findall(rb"^data: (.*)$", stream, re.MULTILINE)
    assert words in json.loads(failure)["error"]["message"]
    assert end == b"[DONE]"
    error = json.loads(health.split(b"\r\n\r\n")[1])["error"]
    assert words in error["message"]
    return error["code"]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("fault", [psutil.Process.suspend, hang], ids=["stopped", "hung"])
def test_a_rank_during_a_request(tiny_model, transport, fault):
    with Server(tiny_model, *TIMEOUT, processes=3, env=TRANSPORTS[transport]) as server:
        files = shared_files(*server.ranks)
        assert files
        stream = endless_stream(server)
        fault(server.ranks[2])
        assert assert_fails(stream, "rank 2 ") == "stalled"
        assert_ends(server, files, "rank 2 ")


def test_a_death_is_noticed_long_before_the_timeout(tiny_model):
    env = {"OMPI_MCA_odls_base_sigkill_timeout": "3"}  # For a loaded machine; it is usually 1.
    with Server(tiny_model, "--step-timeout", 1000, env=env) as server:
        files = shared_files(*server.ranks)
        stream = endless_stream(server)
        server.ranks[1].kill()
        assert assert_fails(stream, "rank 1 has died") == "failed"
        assert_ends(server, files, "rank 1 has died")


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_stops_while_there_is_no_work(tiny_model, transport, victim):
    with Server(tiny_model, *TIMEOUT, env=TRANSPORTS[transport]) as server:
        files = shared_files(*server.ranks)
        server.ranks[victim].suspend()
        assert_ends(server, files, f"rank {victim} gives no sign of life")


def assert_a_hung_thread_is_named(model, *flags):
    env = {"LSAN_OPTIONS": "detect_leaks=0"}  # It cannot see the stack of the thread that we hold.
    with Server(model, *TIMEOUT, *flags, processes=0, env=env) as server:
        stream = endless_stream(server)
        hang(server.ranks[0], "lockstep-r1")
        assert assert_fails(stream, "rank 1 ") == "stalled"
        assert server.wait() == 1


def test_a_rank_that_is_a_thread(tiny_model):
    assert_a_hung_thread_is_named(tiny_model, "-tp", 3)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_short_stop_and_a_suspended_job_are_no_fault(tiny_model, transport):
    with Server(tiny_model, "--step-timeout", 3, env=TRANSPORTS[transport]) as server:
        for ranks, seconds in ((server.ranks[1:], 0.5), (server.ranks, 3.5)):
            for rank in ranks:
                rank.suspend()
            with server.send(COMPLETIONS, {"prompt": "Hello"}) as connection:
                time.sleep(seconds)
                for rank in ranks:
                    rank.resume()
                assert connection.recv(12) == b"HTTP/1.1 200"
        server.ranks[0].terminate()
        assert server.wait() == 0


@pytest.mark.parametrize("processes", [0, 2])
def test_a_slow_step_is_no_fault(tmp_path, processes):
    # All of the time goes into one attention call, which rank 0 makes for two heads of the three.
    shape = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 3}
    shape |= {"head_dim": 64, "max_position_embeddings": 1 << 17}
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA | shape))
    flags = ["--load-format", "dummy", "--skip-tokenizer-init", "--no-enable-prefix-caching"]
    flags += ["--max-num-batched-tokens", 1 << 17, "--step-timeout", 1]
    with Server(tmp_path, *flags, processes=processes, env=TRANSPORTS["MPI"]) as server:
        length, seconds = 4096, 0
        while seconds < 2.5:
            start = time.monotonic()
            assert server.complete(prompt=[5] * length, max_tokens=1)["choices"]
            length, seconds = length * 3 // 2, time.monotonic() - start
        assert server.request("/health").status == 200


@pytest.mark.parametrize("name", ["generate", "batch", "chat"])
def test_every_command_gives_up(tiny_model, tmp_path, name):
    (tmp_path / "in.jsonl").write_text(batch_line(0, ENDLESS))
    flags = {
        "generate": ["--prompt", "Hi", "-n", 64, "--max-tokens", 8000, "--ignore-eos"],
        "batch": ["-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"],
        "chat": [],  # It waits for a line, which never comes.
    }[name]
    options = {"processes": 2, "stdout": subprocess.DEVNULL}
    with started(name, tiny_model, *flags, *TIMEOUT, "--threads", 1, **options) as job:
        next(line for line in job.stderr if "on 2 ranks" in line)
        ranks = ranks_under(psutil.Process(job.pid))
        ranks[1].suspend()
        assert job.wait(PATIENCE) == 1
        assert re.search("error: .*rank 1 gives no sign of life", job.stderr.read())
        wait_for(lambda: not any(map(alive, ranks)))


@needs_emulator
@pytest.mark.parametrize(("flags", "processes"), [(["-tp", 2], 0), ([], 2)], ids=["threads", "mpi"])
def test_a_nccl_collective_that_never_ends(tiny_model, flags, processes):
    flags = [*flags, "--device", "cuda", "--max-num-batched-tokens", 8, "--max-num-seqs", 2]
    flags += ["--prompt", "Hi", "--ignore-eos", "--max-tokens", 100, "--step-timeout", 5]
    env = emulated(nccl_failure="1:40", nccl_silent=1)
    result = lockstep("generate", tiny_model, *flags, processes=processes, env=env, status=1)
    assert result.stdout, "it failed before the planted fault"
    assert "rank 0 and rank 1 cannot finish a step" in result.stderr


@pytest.mark.parametrize("value", [-1, "nan", 0.001])
def test_a_timeout_that_makes_no_sense(tiny_model, value):
    flags = ["--prompt", "Hi", f"--step-timeout={value}"]
    assert "--step-timeout" in lockstep("generate", tiny_model, *flags, status=2).stderr
