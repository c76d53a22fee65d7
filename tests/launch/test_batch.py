import ctypes
import gzip
import json
import re
import shutil
import signal
import urllib.request

import pytest

from tests.launch.batch_job import Job, request
from tests.support.checkpoints import write_llama
from tests.support.program import batch_line, lockstep, started
from tests.support.server import wait_for


@pytest.fixture
def job(tiny_model, tmp_path):
    job = Job(tiny_model, tmp_path)
    job.write(*map(request, "abc"))
    return job


def test_results_have_the_openai_shape(job):
    job.write(request("a"), batch_line("b", {"messages": [{"role": "user", "content": "Hi"}]}))
    run = job.run("--max-model-len", 32, "--max-queued-requests", 1, processes=2)
    assert run.stdout == ""
    assert run.stderr.count("100% 2/2 lines") == 1
    for result in job.results():
        assert list(result) == ["id", "custom_id", "response", "error"]
        assert list(result["response"]) == ["status_code", "request_id", "body"]
        assert (result["response"]["status_code"], result["error"]) == (200, None)
    kinds = {result["custom_id"]: result["response"]["body"]["object"] for result in job.results()}
    assert kinds == {"a": "text_completion", "b": "chat.completion"}


def test_a_bad_line_fails_alone(job):
    good = json.loads(request("x"))
    bad = {
        '{"custom_id": "cut", "body": {': "not valid JSON at column 31",
        "[1, 2]": "must be an object",
        "[" * 100_000: "nested too deeply",
        json.dumps({**good, "custom_id": None}): "custom_id",
        json.dumps({**good, "custom_id": "m", "method": "GET"}): "POST",
        json.dumps({**good, "custom_id": "u", "url": "/v1/embeddings"}): "/v1/embeddings",
        json.dumps({**good, "custom_id": "b", "body": "text"}): "body",
        request("first"): "duplicate of line 1",
        request("t", temperature=-1): "temperature",
        request("s", stream=True): "stream",
        request("p", prompt=[10**6]): "1000000",
    }
    job.write(request("first"), *bad, request("last"))
    assert f"{len(bad)} of the lines" in job.run().stderr
    errors = {r["error"]["line"]: r for r in job.results() if r["error"]}
    for line, words in enumerate(bad.values(), start=2):
        assert errors[line]["response"]["status_code"] == 400
        assert errors[line]["error"]["message"].startswith(f"line {line}: ")
        assert words in errors[line]["response"]["body"]["error"]["message"]
    assert sorted(r["custom_id"] for r in job.results() if not r["error"]) == ["first", "last"]

    before = job.target.read_bytes()
    job.run()
    assert job.target.read_bytes() == before


def test_files_as_people_save_them(job):
    # Enough to cross the reader's chunks, with characters that take two UTF-16 units.
    names = [f"{i} é😀\u2028" + "😀" * 3000 for i in range(9)]
    lines = [json.dumps(json.loads(request(n, prompt="é😀")), ensure_ascii=False) for n in names]
    job.write(*lines)
    job.run()
    clean = job.texts()
    assert set(clean) == set(names)
    before = job.target.read_bytes()
    variants = [
        "\r\n".join(lines).encode("utf-8-sig"),
        "\r".join(lines).encode(),
        "\n \t\n\n".join(["", *lines, "\x1a"]).encode(),
        b"\n".join(line.encode("utf-8-sig") for line in lines),
        *("\r\n".join(lines).encode(name) for name in ("utf-16", "utf-16-be", "utf-32")),
    ]
    for variant in variants:
        job.source.write_bytes(variant)
        assert "9 of 9 lines are already finished" in job.run().stderr
        assert job.target.read_bytes() == before


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (json.dumps([json.loads(request("a"))], indent=2).encode(), "not JSON Lines"),
        (f"[\n{request('a')},\n{request('b')}\n]\n".encode(), "not JSON Lines"),
        (gzip.compress(request("a").encode(), mtime=0), "not text: line 1 has a zero byte"),
        ("{}\n{}".encode("utf-16")[:-1], "not valid UTF-16LE at line 2"),
        (None, "No such file"),
    ],
)
def test_an_unreadable_input_stops_every_rank(job, contents, words):
    job.source.unlink()
    if contents:
        job.source.write_bytes(contents)
    assert job.run(status=2, processes=2).stderr.count(words) == 1
    assert not job.target.exists()


def test_a_line_in_a_windows_code_page_says_where(job):
    lines = [request("a"), request("b").replace("Say", "Café"), request("c")]
    job.source.write_bytes("\r\n".join(lines).encode("cp1252"))
    job.run()
    [error] = [result["error"]["message"] for result in job.results() if result["error"]]
    assert re.fullmatch(r"line 2: .* column \d+: a byte is not UTF-8; save it as UTF-8", error)
    assert len(job.results()) == 3


def test_pipes_and_an_empty_input(job):
    piped = lockstep("batch", job.model, "-i", "-", "-o", "-", stdin=job.source.read_text())
    job.target.write_text(piped.stdout)
    assert set(job.texts()) == set("abc")
    job.target.unlink()
    job.write()
    assert "no requests" in job.run().stderr
    assert job.results() == []


def test_resuming_redoes_only_what_is_not_finished(job):
    job.write(*map(request, ["same", "changed", "failed", "removed"]))
    job.run()
    job.mark()
    job.edit(lambda r: r["custom_id"] == "failed" and r["response"].update(status_code=500))
    job.target.chmod(0o600)
    reordered = json.dumps(json.loads(request("same")), sort_keys=True, separators=(",", ":"))
    job.write(request("new"), request("failed"), request("changed", seed=2), reordered)
    job.run(processes=3)
    assert set(job.texts()) == {"same", "changed", "failed", "new"}
    assert job.kept() == {"same"}
    assert job.target.stat().st_mode & 0o777 == 0o600

    job.target = job.target.with_name(job.target.name + ".old-1")
    assert job.kept() == {"changed", "removed"}


def test_another_model_finishes_nothing_and_a_moved_one_does(job, tmp_path):
    job.run()
    job.mark()
    job.model = shutil.copytree(job.model, tmp_path / "moved")
    job.run()
    assert job.kept() == set("abc")
    write_llama(job.model, seed=1)
    job.run()
    assert (job.kept(), set(job.texts())) == (set(), set("abc"))
    job.mark()
    job.run("--dtype", "float32")
    assert job.kept() == set()
    job.mark()
    job.run("--dtype", "float32", "--reasoning-parser", "qwen3")
    assert job.kept() == set()


def test_a_longer_context_lifts_a_refusal(job):
    job.write(request("long", prompt="?" * 40), request("short"))
    job.run("--max-model-len", 32)
    job.mark()
    job.run()
    assert (job.kept(), set(job.texts())) == ({"short"}, {"long", "short"})


def test_a_refusal_that_would_not_be_given_again_is_lifted(job):
    job.write(request("now fine"))
    job.run()
    fine = job.results()[0]["response"]["request_id"]
    job.target.unlink()
    job.write(request("now fine", temperature=-1), request("bad", prompt=[10**6]))
    job.run()
    # What a release that refused the line would have written.
    [refused] = [r["response"]["request_id"] for r in job.results() if r["custom_id"] != "bad"]
    job.target.write_text(job.target.read_text().replace(refused, fine))
    job.mark()
    job.write(request("now fine"), request("bad", prompt=[10**6]))
    job.run()
    assert job.kept() == {"bad"}
    statuses = [(r["custom_id"], r["response"]["status_code"]) for r in job.results()]
    assert statuses == [("bad", 400), ("now fine", 200)]


def xxh3_128(data):
    class Hash(ctypes.Structure):
        _fields_ = [("low", ctypes.c_uint64), ("high", ctypes.c_uint64)]

    function = ctypes.CDLL("libxxhash.so.0").XXH3_128bits
    function.restype = Hash
    result = function(data, ctypes.c_size_t(len(data)))
    return f"{result.high:016x}{result.low:016x}"


def test_version_1_of_the_format_is_as_documented(job):
    job.write(batch_line("é", {"prompt": "Hi", "max_tokens": 1, "stop": ["a", "b"]}))
    job.run()
    text = '"é"\n/v1/completions\n"max_tokens":1\n"prompt":"Hi"\n"stop":["a","b"]\n'
    start = f'{{"id":"lockstep-1-{xxh3_128(text.encode())}-'
    assert re.match(re.escape(start) + '[0-9a-f]{16}",', job.target.read_text())


def test_a_model_that_does_not_load_leaves_no_output(job, tmp_path):
    job.model = tmp_path / "nowhere"
    job.run(status=2)
    assert not job.target.exists()


def test_a_running_job_serves_metrics_and_keeps_its_output_to_itself(job):
    job.write(*(request(i, max_tokens=8000, ignore_eos=True) for i in range(500)))
    with started(*job.arguments(), "--enable-metrics", "--port", 0, "--max-num-seqs", 1) as process:
        address = wait_for(lambda: re.search(r"http://[\d.]+:\d+", process.stderr.readline()))[0]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{address}/metrics") as reply:
            assert b"lockstep_generation_tokens_total" in reply.read()
        process.send_signal(signal.SIGSTOP)
        try:
            assert "another job is writing" in job.run(status=2).stderr
        finally:
            process.kill()
