"""`lockstep bench --url` against servers whose tokens, timing and faults are known."""

import itertools
import json
import socket
import threading
import time

import pytest

from tests.monitoring.mock_server import mock_server
from tests.support.program import lockstep
from tests.support.server import PATIENCE


def event(text=None, finish_reason=None, **fields):
    choices = [] if text is None else [{"text": text, "finish_reason": finish_reason}]
    return f"data: {json.dumps({'choices': choices, 'usage': None, **fields})}\n\n".encode()


def usage(prompt, completion):
    return event(usage={"prompt_tokens": prompt, "completion_tokens": completion})


DONE = b"data: [DONE]\n\n"
FIVE_TOKENS = [event("a")] * 4 + [event("a", "length"), usage(11, 5), DONE]


def stream(exchange, pieces):
    """Sends bytes, and sleeps for numbers."""
    exchange.begin()
    for piece in pieces:
        if isinstance(piece, bytes):
            exchange.wfile.write(piece)
        else:
            time.sleep(piece)


def run(url, *flags, status=0):
    lengths = [] if "--input-len" in flags else ["--input-len", 8, "--output-len", 5]
    return lockstep("bench", "--url", url, *lengths, *flags, status=status, env={"no_proxy": "*"})


class Mock:
    """Answers completions with `complete(exchange, index)`, where the warm-up's index is 0."""

    def __init__(self, complete=lambda exchange, index: stream(exchange, FIVE_TOKENS)):
        self.complete, self.seen, self.indexes = complete, [], itertools.count()

    def __call__(self, exchange):
        if exchange.command == "GET":
            exchange.reply({"data": [{"id": 'the "first"'}, {"id": "second"}]})
        else:
            self.seen.append(exchange)
            self.complete(exchange, next(self.indexes))

    def run(self, *flags, path="", status=0):
        with mock_server(self) as url:
            return run(url + path, *flags, status=status)

    def report(self, *flags, **options):
        return json.loads(self.run("--json", *flags, **options).stdout)


def test_sends_distinct_prompts_of_the_given_lengths():
    mock = Mock()
    mock.run("--num-prompts", 6, "--input-len", 40, "--output-len", 9, "--api-key", "k")
    assert len({tuple(exchange.body["prompt"]) for exchange in mock.seen}) == 7
    for exchange in mock.seen:
        assert exchange.path == "/v1/completions"
        assert exchange.headers["Authorization"] == "Bearer k"
        assert len(exchange.body.pop("prompt")) == 40
        assert exchange.body == {
            "model": 'the "first"',
            "max_tokens": 9,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            "ignore_eos": True,
        }


def test_prompts_repeat_only_with_a_seed():
    def prompts(*flags):
        mock = Mock()
        mock.run("--num-prompts", 2, *flags)
        return sorted(exchange.body["prompt"] for exchange in mock.seen)

    assert prompts("--seed", 3) == prompts("--seed", 3)
    assert prompts() != prompts()


def test_totals_come_from_usage_and_leave_out_the_warm_up():
    report = Mock().report("--num-prompts", 12)
    assert (report["completed"], report["failed"]) == (12, 0)
    assert (report["total_input_tokens"], report["total_output_tokens"]) == (132, 60)
    assert report["request_throughput"] * report["duration"] == pytest.approx(12)
    assert report["output_throughput"] * report["duration"] == pytest.approx(60)
    assert report["total_token_throughput"] * report["duration"] == pytest.approx(192)


def test_without_usage_each_chunk_is_a_token_however_the_bytes_are_cut():
    chunks = [b": ping\n\n", event("é"), event(""), event("c"), event("", "stop")]
    text = b"".join(chunks).replace(b"\n", b"\r\n").replace(b"data: ", b"data:")
    pieces = [piece for at in range(0, len(text), 7) for piece in (text[at : at + 7], 0.001)]
    report = Mock(lambda exchange, _: stream(exchange, pieces)).report("--num-prompts", 2)
    assert (report["total_input_tokens"], report["total_output_tokens"]) == (16, 6)


def test_latencies_follow_the_servers_delays():
    def complete(exchange, index):
        stream(exchange, [0.1 * index, event("a"), 0.05, event("bcd", "length"), usage(8, 4), DONE])

    report = Mock(complete).report("--num-prompts", 3, "--max-concurrency", 1)
    # A busy machine can only lengthen a wait that began with the request.
    assert report["median_ttft_ms"] >= 200
    assert report["max_ttft_ms"] >= 300
    assert report["median_e2el_ms"] >= 250
    assert report["duration"] * 1000 >= 3 * report["mean_e2el_ms"] >= 750
    assert report["mean_itl_ms"] > 0
    assert report["mean_itl_ms"] == pytest.approx(3 * report["mean_tpot_ms"])
    assert report["mean_e2el_ms"] == pytest.approx(report["mean_ttft_ms"] + report["mean_itl_ms"])
    # With three samples, the upper percentiles lie on the line from the second to the third.
    median, most = report["median_ttft_ms"], report["max_ttft_ms"]
    assert report["p90_ttft_ms"] == pytest.approx(median + 0.8 * (most - median))
    assert report["p99_ttft_ms"] == pytest.approx(median + 0.98 * (most - median))


def test_one_token_has_no_gaps():
    mock = Mock(lambda exchange, _: stream(exchange, [event("", "length"), usage(8, 1), DONE]))
    report = mock.report("--num-prompts", 1)
    assert report["mean_ttft_ms"] > 0
    assert report["mean_itl_ms"] is report["p99_tpot_ms"] is None


@pytest.mark.parametrize(("flags", "width"), [(["--max-concurrency", 4], 4), ([], 12)])
def test_concurrency_reaches_its_limit_and_no_further(flags, width):
    everyone, slots = threading.Barrier(width, timeout=PATIENCE), threading.Semaphore(width)

    def complete(exchange, index):
        if index > 0:
            assert slots.acquire(blocking=False)
            everyone.wait()
            time.sleep(0.05)
            slots.release()
        stream(exchange, FIVE_TOKENS)

    assert Mock(complete).report("--num-prompts", 12, *flags)["completed"] == 12


def test_arrivals_keep_their_rate_while_the_server_answers_none():
    everyone = threading.Barrier(50, timeout=PATIENCE)

    def complete(exchange, index):
        if index > 0:
            everyone.wait()
        stream(exchange, FIVE_TOKENS)

    report = Mock(complete).report("--num-prompts", 50, "--request-rate", 50, "--seed", 1)
    assert report["completed"] == 50
    assert report["duration"] > 0.6  # 49 gaps of 20 ms, less 2.7 standard deviations.


def test_failures_are_counted_by_cause_and_add_no_tokens():
    def complete(exchange, index):
        if index in (1, 2):
            exchange.reply({"error": {"message": "the queue\nis full"}}, 429)
        elif index == 3:
            stream(exchange, [event("a"), event(error={"message": "rank 1 died"}), DONE])
        elif index == 4:
            stream(exchange, [event("a")])
        elif index == 5:
            stream(exchange, [event("a"), b"data: {oops\n\n", DONE])
        else:
            stream(exchange, FIVE_TOKENS)

    report = Mock(complete).report("--num-prompts", 7, status=1)
    assert (report["completed"], report["failed"], report["total_output_tokens"]) == (2, 5, 10)
    assert report["failures"] == {
        "HTTP 429: the queue is full": 2,
        "in the stream: rank 1 died": 1,
        "in the stream: {oops": 1,
        "the reply is not a complete stream of tokens": 1,
    }
    table = Mock(complete).run("--num-prompts", 7, status=1).stdout
    assert "2 requests completed and 5 failed" in table
    assert "2 x HTTP 429: the queue is full" in table
    assert "to first token" in table


def test_a_silent_server_times_out():
    with mock_server(lambda exchange: exchange.rfile.read()) as url:
        assert "Timeout" in run(url, "--request-timeout", 0.2, status=1).stderr


def test_falls_back_to_plain_requests_and_says_so():
    def complete(exchange, index):
        if "ignore_eos" in exchange.body or not isinstance(exchange.body["prompt"], str):
            exchange.reply({"error": {"message": "not in the API"}}, 400)
        else:
            stream(exchange, FIVE_TOKENS)

    mock = Mock(complete)
    result = mock.run("--num-prompts", 2)
    assert len(mock.seen[-1].body["prompt"].split()) == 8
    assert "token ids" in result.stderr
    assert "ignore_eos" in result.stderr


def test_the_chat_route_skips_the_chunk_that_only_names_the_role():
    def delta(finish_reason=None, **fields):
        return event(choices=[{"delta": fields, "finish_reason": finish_reason}])

    pieces = [delta(role="assistant", content=""), 0.1, delta(content="a"), delta("stop"), DONE]
    mock = Mock(lambda exchange, _: stream(exchange, pieces))
    report = mock.report("named", "--num-prompts", 2, path="/v1/chat/completions")
    assert report["total_output_tokens"] == 2
    assert report["mean_ttft_ms"] >= 100
    assert mock.seen[-1].path == "/v1/chat/completions"
    assert mock.seen[-1].body["model"] == "named"
    assert mock.seen[-1].body["messages"][0]["role"] == "user"


@pytest.mark.parametrize("path", ["/", "/v1", "/v1/", "/v1/completions"])
def test_takes_each_spelling_of_the_url(path):
    mock = Mock()
    mock.run("--num-prompts", 1, path=path)
    assert {exchange.path for exchange in mock.seen} == {"/v1/completions"}


@pytest.mark.parametrize(
    ("status", "words"), [(401, "--api-key"), (400, "no good"), (404, "no good")]
)
def test_a_refused_warm_up_stops_the_run(status, words):
    mock = Mock(lambda exchange, _: exchange.reply({"error": {"message": "no good"}}, status))
    result = mock.run(status=2)
    assert words in result.stderr
    assert result.stdout == ""


def test_no_server_is_a_failure_that_names_the_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        assert url in run(url, status=1).stderr


@pytest.mark.parametrize(
    "flag", ["--num-prompts", "--request-rate", "--max-concurrency", "--request-timeout"]
)
def test_a_bad_flag_is_named_before_any_request(flag):
    mock = Mock()
    assert flag in mock.run(flag, 0, status=2).stderr
    assert not mock.seen


def test_a_url_needs_a_scheme():
    with mock_server(Mock()) as url:
        assert "http://" in run(url.removeprefix("http://"), status=2).stderr


def test_flags_of_the_other_kind_of_benchmark_are_refused():
    assert "--batch-size" in Mock().run("--batch-size", 8, status=2).stderr
    assert "--url" in lockstep("bench", "model", "--request-rate", 2, status=2).stderr
