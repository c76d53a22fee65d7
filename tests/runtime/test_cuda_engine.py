"""`lockstep batch --device cuda` on the emulator against `transformers`, and how it fails."""

import ctypes
import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest

from tests.support import oracle
from tests.support.checkpoints import write_llama
from tests.support.cuda import emulated, needs_emulator, needs_module
from tests.support.families import ENCODER_DECODERS, write_family
from tests.support.program import BUILD, batch, batch_line, lockstep
from tests.support.server import Server

# In a logit. Each is about 30 roundings of the coarsest type in the run; a wrong key costs over 1.
TOLERANCE = {"float16": 0.03, "bfloat16": 0.25, "fp8": 1.0}
# Prompts come in chunks, beside other requests' decodes.
SMALL_STEPS = ["--device", "cuda", "--max-num-batched-tokens", 96, "--max-num-seqs", 6]
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 2, "return_token_ids": True}
# These favour repeats, so a step needs the token that the one before it is still sampling.
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": -2.0, "frequency_penalty": 0.5}
PENALTIES["logit_bias"] = {"50": 6.0, "60": 5.5}


def has_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


without_driver = pytest.mark.skipif(has_driver(), reason="this machine has an NVIDIA driver")


def prompt(length, seed):
    return np.random.default_rng(seed).integers(3, 400, length).tolist()


def penalised(logits, body, answer):
    logits = logits.copy()
    for token, bias in body.get("logit_bias", {}).items():
        logits[int(token)] += bias
    for token in set(body["prompt"] + answer):
        factor = body.get("repetition_penalty", 1)
        logits[token] *= 1 / factor if logits[token] > 0 else factor
    for token, count in Counter(answer).items():
        logits[token] -= body.get("frequency_penalty", 0) * count + body.get("presence_penalty", 0)
    return logits


def check_choice(model, body, choice, tolerance):
    answer = choice["token_ids"]
    assert len(answer) == body["max_tokens"]
    assert oracle.logprob_error(model, choice) < tolerance
    rows = oracle.logits(model, body["prompt"] + answer)[len(body["prompt"]) - 1 : -1]
    allowed = body.get("top_k", 1)
    for index, row in enumerate(rows):
        logits = penalised(row, body, answer[:index])
        assert logits[answer[index]] > np.sort(logits)[-allowed] - 2 * tolerance


def run_and_check(model, bodies, *flags, precision="float16", settings=None, **options):
    flags = (*SMALL_STEPS, "--dtype", precision.replace("fp8", "float16"), *flags)
    replies = batch(model, bodies, *flags, env=emulated(**settings or {}), **options)
    for body, reply in zip(bodies, replies, strict=True):
        assert len(reply["choices"]) == body.get("n", 1), reply
        for choice in reply["choices"]:
            check_choice(model, body, choice, TOLERANCE[precision])
    return replies


def mixed_requests():
    long = prompt(270, 0)  # Decoding splits this many keys.
    sampled = {"temperature": 1.0, "top_k": 8, "top_p": 0.95, "seed": 1}
    return [
        {**GREEDY, "prompt": long, "max_tokens": 7},
        {**GREEDY, "prompt": prompt(5, 1), "max_tokens": 12, **PENALTIES},
        {**GREEDY, "prompt": prompt(21, 2), "max_tokens": 5, "n": 3, **sampled},
        {**GREEDY, "prompt": prompt(7, 3), "max_tokens": 2, "echo": True},
        {**GREEDY, "prompt": long[:100] + prompt(9, 4), "max_tokens": 4},
    ]


@needs_emulator
@pytest.mark.parametrize(
    ("flags", "processes"),
    [([], 0), (["--enforce-eager"], 0), (["-tp", 2], 0), (["-tp", 3], 0), ([], 3)],
    ids=["graphs", "eager", "2 threads", "3 threads", "3 processes"],
)
def test_agrees_with_transformers(tiny_model, flags, processes):
    _, repeating, sampled, _, sharing = run_and_check(
        tiny_model, mixed_requests(), *flags, processes=processes
    )
    tokens = repeating["choices"][0]["token_ids"]
    assert len(set(tokens)) < len(tokens), "the penalties never came into play"
    assert len({tuple(choice["token_ids"]) for choice in sampled["choices"]}) == 3
    assert sharing["usage"]["prompt_tokens_details"]["cached_tokens"] == 96


@needs_emulator
def test_as_two_mpi_processes_in_bfloat16(tiny_model):
    run_and_check(tiny_model, mixed_requests(), precision="bfloat16", processes=2)


@needs_emulator
def test_after_preemption(tiny_model):
    # All start at once with a block each, and no two can finish side by side.
    prompts = [prompt(13, seed) for seed in range(3)]
    body = {**GREEDY, **PENALTIES, "max_tokens": 22}
    flags = [*SMALL_STEPS, "--dtype", "float16", "-tp", 2, "--num-blocks", 4]
    with Server(tiny_model, *flags, processes=0, env=emulated()) as server:
        choices = server.complete(**body, prompt=prompts)["choices"]
        assert server.metric("num_preemptions_total") > 0
    for tokens, choice in zip(prompts, choices, strict=True):
        check_choice(tiny_model, body | {"prompt": tokens}, choice, TOLERANCE["float16"])


@needs_emulator
def test_with_an_fp8_cache(tiny_model):
    run_and_check(tiny_model, mixed_requests()[:2], "--kv-cache-dtype", "fp8", precision="fp8")


@needs_emulator
def test_with_odd_sizes_biases_and_empty_shares(tmp_path):
    sizes = {"hidden_size": 42, "head_dim": 10, "intermediate_size": 77}
    model = write_llama(tmp_path, attention_bias=True, mlp_bias=True, **sizes)
    run_and_check(model, mixed_requests()[1:4], "-tp", 4)


@needs_emulator
def test_with_more_collectives_in_a_step_than_the_host_may_run_ahead(tmp_path):
    model = write_llama(tmp_path, num_hidden_layers=20, hidden_size=24, intermediate_size=32)
    body = {**GREEDY, "prompt": prompt(3, 0), "max_tokens": 3}
    run_and_check(model, [body], "-tp", 2)


@needs_emulator
@pytest.mark.parametrize("ranks", [1, 2])
def test_broken_logits_fail_only_their_request(tmp_path, ranks):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][400] = np.nan
        tensors["model.embed_tokens.weight"][401, 0] = np.inf

    model = write_llama(tmp_path, edit=spoil)
    sound = [{**GREEDY, "prompt": prompt(9, seed), "max_tokens": 6} for seed in range(3)]
    for body in sound:
        body["logit_bias"] = {"400": -100, "401": -100}
    in_prompt = {"prompt": [5, 401, 7], "top_p": 0.9, "top_k": 5, "logprobs": 2}
    in_graph = {"prompt": [5, 6], "logit_bias": {"400": 100}, "repetition_penalty": 1.1}
    # Later requests take over the broken ones' blocks and rows.
    flags = ["--device", "cuda", "--dtype", "bfloat16", "--max-num-seqs", 3, "--num-blocks", 4]
    flags += ["--max-num-batched-tokens", 32, "-tp", ranks]
    replies = batch(model, [in_prompt, in_graph, *sound], *flags, env=emulated(), status=1)
    for reply in replies[:2]:
        assert "NaN or infinite" in reply["error"]["message"]
    for body, reply in zip(sound, replies[2:], strict=True):
        check_choice(model, body, reply["choices"][0], TOLERANCE["bfloat16"])


@needs_emulator
@pytest.mark.parametrize("ranks", [1, 2])
def test_constrained_requests_beside_a_free_one(tiny_model, ranks):
    from tokenizers import Tokenizer

    letters = {**GREEDY, "prompt": prompt(6, 0), "max_tokens": 6, "ignore_eos": False}
    letters["structured_outputs"] = {"regex": "[a-m]{40}"}
    sampled = {"prompt": prompt(4, 1), "max_tokens": 12, "n": 2, "top_p": 0.9, "top_k": 5}
    sampled |= {"seed": 1, "structured_outputs": {"regex": "[0-9]{2}-[xy]{3}"}}
    free = {**GREEDY, "prompt": prompt(5, 2), "max_tokens": 9, **PENALTIES}
    flags = [*SMALL_STEPS, "--dtype", "float16", "-tp", ranks]
    replies = batch(tiny_model, [letters, sampled, free], *flags, env=emulated())

    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    others = [token for token, text in enumerate(texts) if not re.fullmatch("[a-m]+", text)]
    letters["logit_bias"] = dict.fromkeys([*others, *range(len(texts), 419)], -np.inf)
    for body, reply in [(letters, replies[0]), (free, replies[2])]:
        check_choice(tiny_model, body, reply["choices"][0], TOLERANCE["float16"])
    assert len(replies[1]["choices"]) == 2
    for choice in replies[1]["choices"]:
        assert re.fullmatch("[0-9]{2}-[xy]{3}", choice["text"])


@needs_emulator
def test_graphs_follow_penalties_that_outgrow_their_buffer(tmp_path):
    model = write_llama(tmp_path, vocab_size=40_000, hidden_size=24, num_hidden_layers=1)
    bias = {str(token): -50 for token in range(39_000)}
    bodies = [{**GREEDY, "prompt": [5 + n], "max_tokens": 3, "logit_bias": bias} for n in range(2)]
    flags = ["--max-num-seqs", 2, "--max-num-batched-tokens", 2, "--num-blocks", 4]
    run_and_check(model, bodies, *flags, settings={"trace": tmp_path / "trace"})
    assert calls_in(tmp_path / "trace", "cudaGraphLaunch")


def calls_in(trace, name, device=0):
    lines = map(json.loads, trace.read_text().splitlines())
    return [i for i, line in enumerate(lines) if line == {"device": device, "call": name}]


@needs_emulator
def test_every_graph_is_captured_before_the_first_is_launched(tiny_model, tmp_path):
    bodies = [{**GREEDY, "prompt": prompt(3, seed), "max_tokens": 2 + seed} for seed in range(6)]
    run_and_check(tiny_model, bodies, settings={"trace": tmp_path / "trace"})
    captures = calls_in(tmp_path / "trace", "cudaStreamEndCapture")
    assert len(captures) == 2 * len([1, 2, 4, 6])  # The layers, and what follows them.
    assert captures[-1] < calls_in(tmp_path / "trace", "cudaGraphLaunch")[0]


@needs_emulator
@pytest.mark.parametrize("family", sorted(ENCODER_DECODERS))
def test_an_encoder_decoder_in_graphs(tmp_path, family):
    model = write_family(tmp_path, family)
    bodies = [{**GREEDY, "prompt": prompt(9 + n, n), "max_tokens": 3 + n} for n in range(3)]
    flags = [*SMALL_STEPS, "--dtype", "bfloat16", "--num-blocks", 16]
    for reply in batch(model, bodies, *flags, env=emulated(trace=tmp_path / "trace")):
        assert oracle.logprob_error(model, reply["choices"][0]) < TOLERANCE["bfloat16"]
    assert calls_in(tmp_path / "trace", "cudaGraphLaunch")


@needs_emulator
@pytest.mark.parametrize(
    ("processes", "failure"),
    [(0, "0:0"), (0, "0:40"), (2, "1:1"), (2, "1:3"), (2, "0:40")],
    ids=["first", "later", "in one rank's kernel", "inside NCCL", "later on rank 0"],
)
def test_after_a_failed_capture_every_rank_runs_eagerly(tiny_model, tmp_path, processes, failure):
    settings = {"capture_failure": failure, "trace": tmp_path / "trace"}
    run_and_check(tiny_model, mixed_requests()[1:3], processes=processes, settings=settings)
    assert "cudaStreamBeginCapture" in (tmp_path / "trace").read_text()
    assert "cudaGraphLaunch" not in (tmp_path / "trace").read_text()


@needs_emulator
@pytest.mark.parametrize("rows", [1, 7], ids=["always", "in prefill"])
def test_where_cublas_has_no_algorithm(tiny_model, rows):
    run_and_check(tiny_model, mixed_requests()[1:3], settings={"no_algorithm": rows})


@pytest.fixture
def attempt(tiny_model, tmp_path):
    """Runs one request, and gives what the program said."""
    source = tmp_path / "in.jsonl"
    source.write_text(batch_line(0, {**GREEDY, "prompt": prompt(5, 0), "max_tokens": 30}) + "\n")

    def run(*flags, model=tiny_model, **options):
        files = ["-i", source, "-o", tmp_path / "out.jsonl"]
        return lockstep("batch", model, *files, *flags, **options).stderr

    return run


@needs_emulator
@pytest.mark.parametrize(("flags", "processes"), [(["-tp", 2], 0), ([], 2)], ids=["threads", "mpi"])
def test_two_ranks_on_one_gpu(attempt, flags, processes):
    said = attempt(*SMALL_STEPS, *flags, env=emulated(devices=1), processes=processes, status=2)
    assert re.search(r"ranks 0 and 1 are both on the GPU GPU-[0-9a-f-]{36} .* sees 1 GPU", said)


@needs_emulator
def test_gpus_by_number(attempt):
    flags = [*SMALL_STEPS[2:], "--num-blocks", 8, "--device"]
    said = attempt(*flags, "cuda:1,2", "-tp", 2, env=emulated(devices=2), status=2)
    assert "--device is cuda:1,2, but this process sees 2 GPU(s)" in said
    said = attempt(*flags, "cuda:1", "-tp", 2, env=emulated(devices=2), status=2)
    assert "ranks 0 and 1 are both on the GPU" in said
    assert "on 2 ranks of cuda:3" in attempt(*flags, "cuda:3,1", "-tp", 2, env=emulated())


@needs_emulator
def test_weights_that_do_not_fit(attempt, tmp_path):
    model = write_llama(tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "intermediate_size": 1 << 18}))
    flags = [*SMALL_STEPS, "--load-format", "dummy"]
    said = attempt(*flags, model=model, env=emulated(memory=32 << 20), status=1)
    assert re.search(r"out of memory: [\d.]+ MiB more are needed, but [\d.]+ of its 32.0 MiB", said)


@needs_emulator
def test_no_room_for_the_cache(attempt):
    said = attempt(*SMALL_STEPS, "--gpu-memory-utilization", 0.001, env=emulated(), status=2)
    assert re.search(r"does not fit: .* 0.001, 0 bytes are left .* one block takes 4096", said)


@needs_emulator
@pytest.mark.parametrize(
    ("flags", "processes", "failure"),
    [
        (["-tp", 2], 0, "1:2"),  # While warming up.
        (["-tp", 3], 0, "2:60"),
        (["-tp", 2], 0, "0:60"),
        ([], 2, "1:12"),  # Before a capture.
        ([], 2, "1:60"),
    ],
)
def test_a_failed_collective_ends_the_job(attempt, flags, processes, failure):
    env = emulated(nccl_failure=failure)
    said = attempt(*SMALL_STEPS, *flags, env=env, processes=processes, status=1, timeout=120)
    assert f"rank {failure[0]}: a NCCL collective failed" in said


@needs_emulator
@pytest.mark.parametrize(("flags", "processes"), [(["-tp", 2], 0), ([], 2)], ids=["threads", "mpi"])
def test_a_rank_that_cannot_join_nccl_ends_the_job(attempt, flags, processes):
    env = emulated(nccl_absent=1)
    said = attempt(*SMALL_STEPS, *flags, env=env, processes=processes, status=1)
    assert "rank 1: connecting the GPUs with NCCL failed" in said


@needs_emulator
def test_an_old_nccl_is_refused_only_where_it_is_used(attempt):
    said = attempt(*SMALL_STEPS, "-tp", 2, env=emulated(nccl_version=22105), status=2)
    assert re.search(r"need NCCL 2\.22 or later.* NCCL 2\.21\.5 is loaded", said)
    attempt(*SMALL_STEPS, env=emulated(nccl_version=22105))
    attempt(*SMALL_STEPS, "-tp", 2, env=emulated(nccl_version=22203))


@needs_emulator
def test_the_log_says_why_there_are_no_graphs(attempt):
    assert "start a process for each GPU" in attempt(*SMALL_STEPS, "-tp", 2, env=emulated())
    said = attempt(*SMALL_STEPS, env=emulated(capture_failure="0:0"))
    assert re.search("without CUDA graphs.*cudaErrorStreamCaptureUnsupported", said)


@needs_emulator
@pytest.mark.parametrize(("flags", "processes"), [(["-tp", 2], 0), ([], 2)], ids=["threads", "mpi"])
def test_no_rank_makes_a_context_on_a_gpu_that_is_not_its_own(attempt, flags, processes):
    flags = [*SMALL_STEPS[2:], "--device", "cuda:1,2", *flags]
    assert "CUDA emulator" not in attempt(*flags, env=emulated(taken=0), processes=processes)


@needs_emulator
@pytest.mark.parametrize("arch", [70, 75], ids=["V100", "T4"])
def test_auto_takes_the_cpu_beside_an_old_gpu_and_says_why(attempt, arch):
    said = attempt("--device", "auto", env=emulated(arch=arch))
    assert re.search(rf"running on the CPU.* is sm_{arch}, but the kernels need sm_80", said)
    assert f"is sm_{arch}" in attempt("--device", "cuda", env=emulated(arch=arch), status=2)


@needs_emulator
def test_ranks_pass_over_an_old_gpu_unless_it_is_named(attempt):
    flags, env = SMALL_STEPS[2:], emulated(arch="75,90", devices=3)
    assert "on 2 ranks of cuda:1" in attempt(*flags, "-tp", 2, env=env)
    assert "is sm_75" in attempt(*flags, "--device", "cuda:0", env=env, status=2)


@needs_emulator
def test_with_no_visible_gpu(attempt):
    said = attempt("--device", "cuda", env={**emulated(), "CUDA_VISIBLE_DEVICES": ""}, status=2)
    assert 'no GPU is visible with CUDA_VISIBLE_DEVICES=""' in said


@needs_module
@without_driver
def test_with_no_driver(attempt):
    assert "there is no NVIDIA driver" in attempt("--device", "cuda", status=2)


@without_driver
def test_auto_takes_the_cpu(attempt, tmp_path):
    assert re.search(r"\bcpu \(", attempt("--device", "auto"))
    assert json.loads((tmp_path / "out.jsonl").read_text())["response"]["status_code"] == 200


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (BUILD / "lib" / "absent.so", "absent.so does not exist"),
        (BUILD / "lib" / "liblockstep.so", "is not Lockstep's CUDA module"),
        (__file__, "cannot be loaded"),
    ],
    ids=["absent", "another library", "no library"],
)
def test_with_a_wrong_module(attempt, module, message):
    env = {"LOCKSTEP_CUDA_MODULE": str(module)}
    assert message in attempt("--device", "cuda", env=env, status=2)
    assert "running on the CPU" in attempt("--device", "auto", env=env)


def test_with_no_module_beside_the_library(attempt, tmp_path):
    for library in (BUILD / "lib").glob("liblockstep.so*"):
        shutil.copy(library, tmp_path)
    said = attempt("--device", "cuda", env={"LD_LIBRARY_PATH": str(tmp_path)}, status=2)
    assert f"this build has no CUDA module (liblockstep_cuda.so is not in {tmp_path})" in said
