"""Each rank keeps only its shard, and the checkpoint's pages are let go while it loads."""

import json
import subprocess
import sys

import pytest

from tests.support.program import MPIRUN, batch_line, command

# Runs a command and writes its peak resident size in KiB, as one line.
PEAK = (
    "import os, sys; pid = os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]);"
    "_, status, usage = os.wait4(pid, 0); os.write(1, b'%d\\n' % usage.ru_maxrss);"
    "sys.exit(status != 0)"
)


@pytest.mark.parametrize(("processes", "threads"), [(1, 1), (1, 3), (2, 1), (5, 1)])
def test_peak_resident_size(tmp_path, real_model, processes, threads):
    tokens = 600
    body = {"prompt": list(range(tokens - 4)), "max_tokens": 4, "echo": True, "logprobs": 1}
    (tmp_path / "in").write_text(batch_line(0, body))
    program = command("batch", real_model, "-i", tmp_path / "in", "-o", tmp_path / "out")
    launcher = [*MPIRUN, "-np", str(processes)] if processes > 1 else []
    flags = ["--device", "cpu", *(["-tp", str(threads)] if threads > 1 else [])]
    output = subprocess.check_output([*launcher, sys.executable, "-c", PEAK, *program, *flags])
    peaks = [1024 * int(line) for line in output.split()]
    assert len(peaks) == processes
    assert json.loads((tmp_path / "out").read_text())["response"]["status_code"] == 200

    config = json.loads((real_model / "config.json").read_text())
    weights = (real_model / "model.safetensors").stat().st_size
    cache = tokens * config["num_hidden_layers"] * config["num_key_value_heads"] * 64 * 2 * 2
    assert sum(peaks) <= 1.15 * (weights + cache) + 100e6 * processes * threads


@pytest.mark.parametrize(("limit", "ranks"), [("--as", 1), ("--as", 3), ("--data", 1)])
def test_the_default_pool_fits_a_ulimit(tiny_model, limit, ranks):
    most = 3_000_000 * 1024

    def limited(*words):
        flags = [tiny_model, "--device", "cpu", "-tp", ranks, "--threads", 2]
        capped = ["prlimit", f"{limit}={most}", *command(*words, *flags)]
        return subprocess.check_output(capped, text=True)

    answer = limited("generate", "-p", "Hello", "--max-tokens", 3, "--ignore-eos", "--logprobs", 0)
    assert len(answer.splitlines()) == 3
    pools = sum(rank["cache_bytes"] for rank in json.loads(limited("plan", "--json"))["ranks"])
    assert most / 8 < pools < most / 2
