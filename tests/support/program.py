"""Runs the built `lockstep` program, alone or under mpirun."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build"))
PROGRAM = BUILD / "bin" / "lockstep"
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
if "LOCKSTEP_MPIEXEC" in os.environ:  # MPICH's, for a build with MPICH. It needs no such flags.
    MPIRUN = [os.environ["LOCKSTEP_MPIEXEC"]]
# The chip's own choice of kernels, which tests/conftest.py otherwise overrules.
OWN_KERNELS = {"LOCKSTEP_CPU_ISA": ""}


def has_cpu_flag(flag):
    return flag in Path("/proc/cpuinfo").read_text().split()


def has_bfloat16_dot():
    return has_cpu_flag("avx512_bf16")


def rounding_environments():
    """Those in which this chip's matmuls round their activations to bfloat16."""
    return [{"LOCKSTEP_CPU_ISA": "avx512bf16"}] + [OWN_KERNELS] * has_cpu_flag("amx_bf16")


def command(*args, processes=0):
    """The command line. With `processes`, it starts that many under mpirun."""
    launcher = [*MPIRUN, "-np", str(processes)] if processes else []
    return [*launcher, str(PROGRAM), *map(str, args)]


@contextlib.contextmanager
def started(*args, processes=0, env=None, **streams):
    """The running program, with pipes for the streams that are not given."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command(*args, processes=processes),
        encoding="utf-8",
        env={**os.environ, **(env or {})},
        **{**pipes, **streams},
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # mpirun passes this on to its ranks, which a kill would orphan.


def lockstep(*args, processes=0, status=0, env=None, stdin="", timeout=300):
    """Runs the program to its end, and checks its exit status unless `status` is None."""
    with started(*args, processes=processes, env=env) as process:
        stdout, stderr = process.communicate(stdin, timeout)
    assert status is None or process.returncode == status, (process.returncode, stderr)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def unlike_ranks(*ranks, env=None):
    """Runs one process for each list of words under mpirun, to its end."""
    words = [word for rank in ranks for word in (":", "-np", "1", *map(str, rank))][1:]
    # At the time limit, this ends mpirun in a way that ends its ranks too.
    launcher = ["timeout", "120", *MPIRUN]
    env = os.environ | (env or {})
    return subprocess.run([*launcher, *words], env=env, capture_output=True, text=True, check=False)


def batch_line(custom_id, body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return json.dumps({"custom_id": str(custom_id), "method": "POST", "url": url, "body": body})


def batch(model, bodies, *flags, **options):
    """Runs request bodies through `lockstep batch`, and gives the reply bodies in their order."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text("".join(batch_line(i, body) + "\n" for i, body in enumerate(bodies)))
        lockstep("batch", model, "-i", source, "-o", target, *flags, **options)
        lines = [json.loads(line) for line in target.read_bytes().splitlines()]
    replies = {line["custom_id"]: line["response"]["body"] for line in lines}
    assert len(lines) == len(replies) == len(bodies)
    return [replies[str(i)] for i in range(len(bodies))]
