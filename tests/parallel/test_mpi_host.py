"""A host that owns MPI, and hands the library a communicator. See mpi_host.cc."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.faults import TRANSPORTS
from tests.support.program import BUILD, MPIRUN, batch


def host(scenario, model, level="multiple", processes=2, env=None, status=0):
    """What each rank reported, by name."""
    program = [BUILD / "tests" / "mpi_host", scenario, level, model]
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            [*MPIRUN, "-np", str(processes), *program],
            cwd=folder,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert result.returncode == status, result.stdout + result.stderr
        reports = [Path(folder, str(rank)).read_text() for rank in range(processes)]
    return [dict(line.split("\t") for line in report.splitlines()) for report in reports]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_hundred_engines_leak_nothing(tiny_model, transport):
    for rank in host("cycles", tiny_model, env=TRANSPORTS[transport]):
        for kind in ("communicators", "windows", "descriptors", "shared mappings"):
            assert rank[f"after {kind}"] == rank[f"before {kind}"], kind
        assert int(rank["after threads"]) <= int(rank["before threads"])
        assert int(rank["after heap"]) - int(rank["before heap"]) < 100 * 2048
        # The count does see the library's communicators.
        assert int(rank["with a job"]) == int(rank["after communicators"]) + 1


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_two_engines_of_two_ranks_in_one_job(tiny_model, transport):
    body = {"prompt": [5, 6, 7], "max_tokens": 9, "temperature": 0, "ignore_eos": True}
    [alone] = batch(tiny_model, [body | {"return_token_ids": True}])
    expected = [str(token) for token in alone["choices"][0]["token_ids"]]

    ranks = host("pairs", tiny_model, processes=4, env=TRANSPORTS[transport])
    assert [rank["place"] for rank in ranks] == ["0/2", "0/2", "1/2", "1/2"]
    assert ranks[0]["tokens"].split() == expected[:8]
    assert ranks[1]["tokens"].split() == expected
    for rank in ranks:
        assert rank["handlers after"] == rank["handlers before"]
        assert rank["finalize"] == "0"


@pytest.mark.parametrize(
    ("level", "own_thread", "stepping"),
    [
        ("multiple", "ok", "ok"),
        ("funneled", "needs MPI_THREAD_MULTIPLE", "ok"),
        ("single", "with MPI_THREAD_MULTIPLE", "with MPI_THREAD_FUNNELED"),
    ],
)
def test_a_mistake_is_an_error_and_the_host_goes_on(tiny_model, level, own_thread, stepping):
    expected = {
        "too early": "call MPI_Init_thread first",
        "null": "the communicator is null",
        "no address": "address is null",
        "another MPI": "build Lockstep against the host's MPI",
        "unknown handle": "the communicator is null",
        "intercommunicator": "MPI_Intercomm_merge",
        "join": "use job_from_mpi",
        "no model": "rank 1: " if level == "multiple" else "MPI_THREAD_MULTIPLE",
        "bad prefix": "--metrics-prefix" if level == "multiple" else "MPI_THREAD_MULTIPLE",
        "own thread": own_thread,
        "stepping": stepping,
        "too late": "before MPI_Finalize",
    }
    for rank in host("mistakes", tiny_model, level, env=TRANSPORTS["MPI"]):
        for name, words in expected.items():
            assert rank[name] == "ok" if words == "ok" else words in rank[name], (name, rank[name])


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("level", ["multiple", "funneled"])
def test_the_host_keeps_its_process_when_a_rank_stops(tiny_model, level, transport):
    first, second = host("stop", tiny_model, level, env=TRANSPORTS[transport])
    sees_the_others = (level, transport) != ("funneled", "MPI")
    words = "rank 1 gives no sign of life" if sees_the_others else "rank 0 waits in vain for rank 1"
    assert first["working"] == "ok"
    assert words in first["stopped"]
    assert words in second["follow"]
    for rank in (first, second):
        assert words in rank["on_failure"]
        assert (rank["failures"], rank["afresh"], rank["finalize"]) == ("1", "ok", "0")
