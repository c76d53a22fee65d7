"""`lockstep batch` with kills, full disks, other jobs and other people's files."""

import contextlib
import itertools
import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.launch.batch_job import Job, request
from tests.support.file_faults import fault
from tests.support.program import MPIRUN, command, lockstep, started
from tests.support.server import wait_for


@pytest.fixture
def job(tiny_model, tmp_path):
    job = Job(tiny_model, tmp_path)
    job.write(*map(request, "abc"))
    return job


def test_an_output_cut_anywhere_resumes_to_one_result_each(job):
    job.run()
    whole, expected = job.target.read_bytes(), job.texts()
    end = whole.index(b"\n")
    cuts = [whole[:size] for size in (0, 1, 12, 40, end - 1, end, end + 1, end + 5, -2, -1)]
    for cut in [*cuts, whole[: end + 1] + b"\0" * 99, whole[:60] + whole[end:], whole + whole]:
        job.target.write_bytes(cut)
        job.run()
        assert job.texts() == expected
        assert job.target.read_bytes().endswith(b"}\n")


def test_a_killed_job_resumes(job):
    job.write(*(request(i, max_tokens=40, ignore_eos=True) for i in range(200)))
    with started(*job.arguments(), "--max-num-seqs", 2) as process:
        wait_for(lambda: job.target.exists() and job.target.read_bytes().count(b"\n") >= 3)
        process.kill()
    finished = job.target.read_bytes().rpartition(b"\n")[0]
    job.run("-tp", 2)
    assert job.target.read_bytes().startswith(finished)
    assert len(job.texts()) == 200


def test_a_full_disk_loses_nothing(job):
    job.write(*map(request, range(20)))
    capped = ["prlimit", "--fsize=4000", *command(*job.arguments())]
    full = subprocess.run(capped, capture_output=True, text=True)
    assert full.returncode == 1
    assert f"cannot write {job.target}" in full.stderr
    finished = set(job.texts())
    assert 0 < len(finished) < 20
    job.mark()
    job.run()
    assert (job.kept(), len(job.texts())) == (finished, 20)


@pytest.mark.parametrize(
    ("processes", "output"), [(2, "-"), (1, "-"), (2, "/dev/stdout"), (2, "/dev/fd/2")]
)
def test_results_never_pass_through_mpirun(job, processes, output):
    job.target = output
    refused = job.run(processes=processes, status=2)
    assert refused.stdout == ""
    assert refused.stderr.count("hide a failure to write them; name an output file") == 1


def test_results_never_pass_through_srun_but_may_in_its_shell(job):
    job.target = "-"
    task = {"SLURM_STEP_NUM_TASKS": "1"}
    assert "name an output file" in job.run(env=task, status=2).stderr
    assert job.run(env=task | {"SLURM_PTY_PORT": "1"}).stdout.count("\n") == 3


def test_a_script_under_mpirun_does_not_hide_that_it_relays(job):
    rank = command("batch", job.model, "-i", job.source, "-o", "-")
    script = [*MPIRUN, "-np", "2", "sh", "-c", '"$@"; exit $?', "sh", *rank]
    assert "name an output file" in subprocess.run(script, capture_output=True, text=True).stderr


@pytest.mark.parametrize("script", ['exec "$@" >> "$0"', '"$@" | cat >> "$0"'])
def test_a_rank_may_send_its_own_stdout_elsewhere(job, script):
    rank = command("batch", job.model, "-i", job.source, "-o", "-")
    shell = ["sh", "-c", script, job.target]
    subprocess.run([*MPIRUN, "-np", "2", *shell, *rank], check=True)
    assert set(job.texts()) == set("abc")


def test_a_stdout_that_takes_no_more_is_a_failure(job):
    job.target = "-"
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, open("/dev/full", "w") as full:
        for stdout, words in [(closed, "stdout was closed"), (full, "No space left")]:
            with started(*job.arguments(), stdout=stdout) as process:
                assert words in process.communicate()[1]
            assert process.returncode == 1


@pytest.mark.parametrize("contents", ["", "\ufeff \r\n\n", "404 Not Found\n", '{"error": "no"}\n'])
def test_an_input_with_no_requests_leaves_a_finished_output_alone(job, contents):
    job.run()
    finished = job.target.read_bytes()
    job.source.write_text(contents)
    piped = lockstep("batch", job.model, "-i", "-", "-o", job.target, stdin=contents, status=2)
    for refused in (piped, job.run(processes=2, status=2)):
        cause = "line 1: " if contents.strip("\ufeff \r\n") else "it is empty"
        assert f"the input has no requests ({cause}" in refused.stderr
    assert job.target.read_bytes() == finished
    assert set(job.source.parent.iterdir()) == {job.source, job.target}


def test_other_files_are_never_overwritten(job):
    job.run()
    ours = job.target.read_bytes()
    theirs = {"id": "vllm-1", "custom_id": "a", "response": {"status_code": 200}, "error": None}
    for contents, words in [
        (b"notes", "line 1 is not a result"),
        (b'{\n  "a": 1\n}\n', "line 1 is not a result"),
        (job.source.read_bytes(), "line 1 is not a result"),
        (json.dumps(theirs).encode(), "line 1 is not a result"),
        (ours + b"notes\n", "line 4 is not a result"),
        (ours + json.dumps(theirs).encode(), "line 4 is not a result"),
        (ours.replace(b"lockstep-1-", b"lockstep-2-"), "newer Lockstep"),
    ]:
        job.target.write_bytes(contents)
        assert words in job.run(status=2).stderr
        assert job.target.read_bytes() == contents
    job.target = job.source
    assert "both the input and the output" in job.run(status=2).stderr


def test_a_huge_file_is_not_read_into_memory(job):
    with job.target.open("wb") as file:
        file.write(b"PK")
        file.truncate(2**40)
    assert "line 1 is not a result" in job.run(status=2).stderr
    assert job.target.stat().st_size == 2**40


def test_a_last_line_that_may_be_a_note_is_saved(job):
    job.run()
    ours = job.target.read_bytes()
    job.target.write_bytes(ours + b"checked by me")
    job.run()
    assert job.target.read_bytes() == ours
    assert job.target.with_name(job.target.name + ".old-1").read_bytes() == b"checked by me\n"


def edited(job):
    """Leaves an output that must be rewritten. Gives its bytes, and the answers to expect."""
    job.run()
    job.mark()
    before = job.target.read_bytes()
    # Results come in any order, and it takes an unwanted one before a wanted one.
    job.write(*(request(r["custom_id"]) for r in job.results()[1:]), request("d"), request("e"))
    job.run()
    expected = job.texts()
    restore(job, before)
    return before, expected


def restore(job, contents):
    for path in set(job.source.parent.iterdir()) - {job.source}:
        path.unlink()
    job.target.write_bytes(contents)


@pytest.mark.parametrize(("kind", "status"), [("kill", -signal.SIGKILL), ("full", 1)])
def test_a_fault_at_each_change_to_a_file(job, kind, status):
    before, expected = edited(job)
    unwanted = before.splitlines()[0]
    for at in itertools.count(1):
        restore(job, before)
        run = job.run(status=None, env=fault(kind, job.target.parent, at))
        if run.returncode == 0:
            break
        assert run.returncode == status
        if kind == "full":
            assert "No space left on device; the results so far are safe" in run.stderr
            job.texts()  # Every line is whole.
        job.run()
        assert job.texts() == expected
        assert len(job.kept()) == 2
        others = set(job.target.parent.iterdir()) - {job.source, job.target}
        assert all(".old-" in path.name for path in others)
        assert any(unwanted in path.read_bytes() for path in others)
    assert at > 10


@contextlib.contextmanager
def stopped(job, at, *flags):
    """A job that stands still before that change to its files."""
    with started(*job.arguments(), *flags, env=fault("stop", job.target.parent, at)) as process:
        try:
            wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
            yield process
        finally:
            process.kill()


def finish(process):
    process.send_signal(signal.SIGCONT)
    stderr = process.communicate(timeout=120)[1]
    return process.returncode, stderr


def test_a_job_that_waits_for_the_lock_follows_a_rewrite(job):
    _, expected = edited(job)
    with stopped(job, 1) as late:  # It has opened the output, and not yet locked it.
        job.run()
        finished = job.target.read_bytes()
        status, stderr = finish(late)
    assert status == 0
    assert "4 of 4 lines are already finished" in stderr
    assert (job.target.read_bytes(), job.texts()) == (finished, expected)


def test_a_job_that_fails_to_start_leaves_anothers_results(job):
    with stopped(job, 1, "-tp", 7) as late:
        job.run()
        assert finish(late)[0] == 2
    assert set(job.texts()) == set("abc")


@pytest.mark.parametrize("locks", [True, False])
def test_jobs_that_start_together(job, locks):
    job.write(*map(request, range(60)))
    env = {} if locks else fault("no-locks", job.target.parent)
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(started(*job.arguments(), env=env)) for _ in range(3)]
        for status, stderr in map(finish, jobs):
            assert status == 0 or "another job" in stderr or "something else" in stderr, stderr
    job.run(env=env)
    assert len(job.texts()) == 60


def test_what_is_added_while_a_job_resumes_is_not_lost(job):
    edited(job)
    with stopped(job, 2) as process:  # It has read the output, and is setting a result aside.
        with job.target.open("a") as file:
            file.write("notes\n")
        contents = job.target.read_bytes()
        status, stderr = finish(process)
    assert (status, job.target.read_bytes()) == (1, contents)
    assert "something else changed" in stderr


@pytest.mark.parametrize("change", ["append", "replace", "remove"])
def test_an_output_that_changes_under_a_job(job, change):
    with stopped(job, 3) as process:  # The lock and one result are behind it.
        if change != "append":
            job.target.unlink()
        if change != "remove":
            with job.target.open("a") as file:
                file.write("notes\n")
        status, stderr = finish(process)
    assert status == 1
    assert "something else changed" in stderr
    assert change == "remove" or "notes\n" in job.target.read_text()
