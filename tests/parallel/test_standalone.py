"""A process that a launcher started, and whose fellows run something else."""

import json
import subprocess

import pytest

from tests.support.program import MPIRUN, command, lockstep, unlike_ranks

ALONE = {"LOCKSTEP_STANDALONE": "1"}
# Some of what the second task of `srun -n 4` is given.
SLURM_TASK = {"SLURM_JOBID": "7", "SLURM_STEP_ID": "0", "SLURM_NODELIST": "node1"}
SLURM_TASK |= {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "1", "SLURM_LOCALID": "1"}
# Outlives the test, and never starts MPI.
BYSTANDER = ["sleep", "600"]


def generate(model):
    return ["generate", model, "-p", "Hello", "--max-tokens", 8, "--temperature", 0]


def test_what_only_prints_needs_no_other_rank(tiny_model):
    done = unlike_ranks(command("plan", tiny_model, "--json"), ["true"])
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)["ranks"]) == 2
    for words in (["--version"], ["--help"], ["serve", "--help"], ["serve", "model", "-h"]):
        assert unlike_ranks(command(*words), ["true"]).stdout == lockstep(*words).stdout


def test_a_mistake_in_a_plan_is_reported_once(tiny_model):
    assert (
        lockstep("plan", tiny_model, "--bogus", processes=3, status=2).stderr.count("error:") == 1
    )


@pytest.mark.parametrize("pmi", [{}, {"PMI_SIZE": "4", "PMI_RANK": "1", "PMI_FD": "99"}])
def test_one_process_in_a_slurm_step(tiny_model, pmi):
    refused = lockstep(*generate(tiny_model), env=SLURM_TASK | pmi, status=2)
    assert "LOCKSTEP_STANDALONE=1" in refused.stderr
    alone = lockstep(*generate(tiny_model), "-tp", 2, env=SLURM_TASK | pmi | ALONE)
    assert alone.stdout == lockstep(*generate(tiny_model)).stdout


def test_each_process_of_a_job_can_run_alone(tiny_model):
    refused = lockstep(*generate(tiny_model), "-tp", 1, processes=2, status=2)
    assert "LOCKSTEP_STANDALONE=1" in refused.stderr
    done = lockstep(*generate(tiny_model), "-tp", 1, processes=2, env=ALONE)
    assert done.stderr.count("on 1 rank of") == 2


def test_a_process_that_waits_for_the_others_names_the_way_out(tiny_model):
    words = [*MPIRUN, "-np", "1", *command(*generate(tiny_model)), ":", "-np", "1", *BYSTANDER]
    with subprocess.Popen(["timeout", "120", *words], stderr=subprocess.PIPE, text=True) as job:
        try:
            assert any("LOCKSTEP_STANDALONE=1" in line for line in job.stderr)
        finally:
            job.terminate()


def test_an_unclear_setting_is_refused():
    refused = lockstep("--version", env={"LOCKSTEP_STANDALONE": "maybe"}, status=2)
    assert "use 1 or 0" in refused.stderr
