"""With --deterministic, a GPU's tokens and log-probabilities depend on nothing around them."""

from functools import cache

import pytest

from tests.launch.batch_job import Job
from tests.support import oracle
from tests.support.checkpoints import write_llama
from tests.support.cuda import checked, emulated, needs_emulator
from tests.support.deterministic import (
    ALONE,
    COMMON,
    CUDA,
    TOGETHER,
    check_same_bits,
    choices,
    replies,
    requests,
)
from tests.support.families import write_family
from tests.support.program import batch, batch_line, command, lockstep, unlike_ranks
from tests.support.quantized_formats import FORMATS, quantize
from tests.support.server import Server

TOLERANCE = 0.25  # In a log-probability. bfloat16 keeps 8 bits.


@cache
def alone(model, longest, *flags):
    return choices(model, longest, *ALONE, *flags)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Neither its heads nor its MLP's units go evenly into eight ranks."""
    sizes = {"hidden_size": 40, "num_attention_heads": 10, "intermediate_size": 1100}
    return write_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=1, **sizes)


@needs_emulator
def test_any_batch_chunking_and_prefix_hit(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = write_llama(tmp_path, intermediate_size=32, **sizes)
    # So many keys make two spans.
    expected = alone(model, 260, "--deterministic", "--max-num-batched-tokens", 90)
    assert oracle.logprob_error(model, expected[0][0]) < TOLERANCE
    got = replies(model, 260, *TOGETHER, "--max-num-batched-tokens", 37, "--deterministic")
    assert got[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 16
    assert [reply["choices"] for reply in got] == expected


@needs_emulator
@pytest.mark.parametrize(("threads", "processes"), [(1, 2), (4, 0), (8, 0)])
def test_any_rank_count(llama, threads, processes):
    flags = (*TOGETHER, "--deterministic", "-tp", processes or threads)
    assert choices(llama, 20, *flags, processes=processes) == alone(llama, 20, "--deterministic")


@needs_emulator
def test_without_the_flag_both_the_batch_and_the_ranks_change_the_bits(llama):
    assert choices(llama, 20, *TOGETHER) != alone(llama, 20)
    assert choices(llama, 20, *ALONE, "-tp", 2) != alone(llama, 20)


@needs_emulator
def test_vllms_variable_on_another_size_of_chip(llama):
    env = {"VLLM_BATCH_INVARIANT": "1"} | emulated(multiprocessors=3)
    assert choices(llama, 20, *TOGETHER, env=env) == alone(llama, 20, "--deterministic")


@needs_emulator
@pytest.mark.parametrize(
    "formats", ["--quantization int8 --kv-cache-dtype fp8", "--quantization int4"]
)
def test_quantised_weights(llama, formats):
    check_same_bits(llama, 4, *formats.split())


@needs_emulator
@pytest.mark.parametrize(("family", "name"), [("mistral", "fp8 block"), ("mixtral", "awq")])
def test_published_formats(tmp_path, family, name):
    original = write_family(tmp_path / "original", family, num_hidden_layers=1)
    stored, twin = quantize(original, tmp_path, *FORMATS[name])
    assert oracle.logprob_error(twin, check_same_bits(stored, 4)) < TOLERANCE


# Between them: shared, latent and biased experts, norms across heads, sinks, latent attention with
# an indexer, and both recurrences.
FAMILIES = ["gpt_oss", "minimax_m2", "deepseek_v32", "qwen3_next", "nemotron_h-moe"]


@needs_emulator
@pytest.mark.parametrize("family", FAMILIES)
def test_other_blocks(tmp_path, family):
    check_same_bits(write_family(tmp_path, family), 3)


@needs_emulator
def test_a_stream_that_is_preempted_or_resumed_on_other_ranks(llama):
    body = {**COMMON, "prompt": list(range(5, 19)), "max_tokens": 5, "seed": 2}
    body["repetition_penalty"] = 1.3
    flags = (*CUDA, *TOGETHER, "--deterministic", "--max-num-batched-tokens", 28)

    def chunks(server, **more):
        with server.request("/v1/completions", body | more | {"stream": True}) as response:
            found = [chunk["choices"][0] for chunk in response.events()]
        return [(choice["token_ids"], choice["logprobs"]) for choice in found]

    with Server(llama, *flags, "--num-blocks", 2, processes=0, env=emulated()) as server:
        whole = chunks(server)
        # Each starts in one block, and needs both to finish.
        first, second = server.complete(**body | {"prompt": [body["prompt"]] * 2})["choices"]
        assert server.metric("num_preemptions_total") > 0
    assert first["logprobs"] == second["logprobs"]
    assert first["logprobs"]["token_logprobs"] == [
        value for _, logprobs in whole if logprobs for value in logprobs["token_logprobs"]
    ]
    with Server(llama, *flags, "-tp", 2, processes=0, env=emulated()) as successor:
        had = [token for tokens, _ in whole[:2] for token in tokens]
        assert chunks(successor, resume_token_ids=had) == whole[2:]


@needs_emulator
def test_a_batch_file_is_finished_on_other_ranks(llama, tmp_path):
    job = Job(llama, tmp_path)
    job.write(*(batch_line(i, body) for i, body in enumerate(requests(20))))
    job.run(*CUDA, *ALONE, "--deterministic", env=emulated())
    job.target.write_text(job.target.read_text().splitlines(keepends=True)[0])
    said = job.run(*CUDA, *TOGETHER, "--deterministic", "-tp", 2, env=emulated()).stderr
    assert "1 of 3 lines are already finished" in said
    results = sorted(job.results(), key=lambda result: result["custom_id"])
    got = [result["response"]["body"]["choices"] for result in results]
    assert got == alone(llama, 20, "--deterministic")


@needs_emulator
def test_the_check_at_start_up_changes_no_bits(tmp_path):
    model = write_family(tmp_path / "model", "mixtral", num_hidden_layers=1)
    flags = ("--deterministic", "--max-model-len", 32, *TOGETHER)
    env = checked(tmp_path, multiprocessors=2)
    assert choices(model, 20, *flags, "-tp", 2, processes=2, env=env) == choices(model, 20, *flags)
    assert any((tmp_path / "gpu-verdicts").iterdir())


@needs_emulator
@pytest.mark.parametrize(
    ("source", "operation"),
    [("exact_sums.cu", "16-bit product"), ("attention/spans.cu", "prefill attention")],
)
def test_a_wrong_kernel_stops_the_start(tiny_model, tmp_path, source, operation):
    env = checked(tmp_path, multiprocessors=2, plant=f"wrong:{source}")
    flags = (*CUDA, *TOGETHER, "--deterministic", "--max-model-len", 32)
    said = lockstep("generate", tiny_model, "-p", "Hello", *flags, env=env, status=1).stderr
    assert f"no implementation of the {operation} that may be used is right" in said


@needs_emulator
def test_ranks_must_all_have_it_or_none(llama):
    rank = command("generate", llama, "-p", "Hello", *CUDA, *TOGETHER)
    done = unlike_ranks(rank, ["env", "VLLM_BATCH_INVARIANT=1", *rank], env=emulated())
    assert done.returncode == 2
    assert "--deterministic" in done.stderr


def test_it_changes_nothing_on_the_cpu(llama):
    plain = batch(llama, requests(20), "--device", "cpu")
    flagged = batch(llama, requests(20), "--device", "cpu", "--deterministic")
    for key in ("choices", "system_fingerprint"):
        assert [reply.get(key) for reply in flagged] == [reply.get(key) for reply in plain]


def test_a_value_of_the_variable_that_means_nothing(llama):
    env = {"VLLM_BATCH_INVARIANT": "yes"}
    said = lockstep("generate", llama, "-p", "Hello", env=env, status=2).stderr
    assert 'VLLM_BATCH_INVARIANT is "yes"; use one of 0, 1' in said
