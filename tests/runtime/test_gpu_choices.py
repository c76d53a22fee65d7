"""The check at start-up on the emulator, with planted faults. Answers are `transformers`'."""

import json
import re
import shutil

import numpy as np
import pytest

from tests.support import oracle
from tests.support.checkpoints import write_llama
from tests.support.cuda import EMULATED_MODULE, checked, emulated, needs_emulator
from tests.support.families import write_family
from tests.support.program import BUILD, ROOT, batch_line, lockstep
from tests.support.quantized_formats import FORMATS, quantize

pytestmark = needs_emulator

# In a log-probability, about 30 roundings of float16. A wrong key costs over 1.
TOLERANCE = 0.03
SMALL = ["--device", "cuda", "--dtype", "float16", "--max-num-seqs", 2, "--max-model-len", 64]
SMALL += ["--max-num-batched-tokens", 48, "--num-blocks", 16]
CHECKING = "checking and timing the kernels"
# The emulated chip is then so small that the check's sizes are too.
CHIP = {"multiprocessors": 2}
needs_cudnn = pytest.mark.skipif(
    EMULATED_MODULE.exists() and b"built without cuDNN" in EMULATED_MODULE.read_bytes(),
    reason="this machine has no cuDNN, which is optional",
)


@pytest.fixture
def answer(tiny_model, tmp_path):
    """Runs prompts of these lengths, checks the answers, and gives what the program said."""

    def run(env, *flags, model=tiny_model, twin=None, lengths=(39, 5), base=SMALL, **options):
        source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        rng = np.random.default_rng(0)
        body = {"temperature": 0, "ignore_eos": True, "logprobs": 1, "return_token_ids": True}
        bodies = [body | {"prompt": rng.integers(3, 99, n).tolist()} for n in lengths]
        lines = [batch_line(i, body | {"max_tokens": 3}) for i, body in enumerate(bodies)]
        source.write_text("\n".join(lines))
        target.unlink(missing_ok=True)
        files = ["-i", source, "-o", target]
        said = lockstep("batch", model, *files, *base, *flags, env=env, **options).stderr
        replies = [json.loads(line)["response"]["body"] for line in target.read_text().splitlines()]
        assert len(replies) == len(lengths)
        for reply in replies:
            assert oracle.logprob_error(twin or model, reply["choices"][0]) < TOLERANCE
        return said

    return run


def verdicts(cache):
    return sorted((cache / "gpu-verdicts").iterdir())


def test_a_verdict_is_made_once_and_again_if_it_is_damaged_or_anothers(answer, tmp_path):
    env = checked(tmp_path, **CHIP)
    said = answer(env)
    assert CHECKING in said
    assert "16-bit product: cuBLASLt" in said
    assert "prefill attention: own; cuDNN is not used" in said
    assert "dropped" not in said
    files = verdicts(tmp_path)
    contents = [file.read_bytes() for file in files]
    assert CHECKING not in answer(env)

    files[0].write_bytes(contents[1])
    files[1].write_bytes(contents[1][:-4] + b"9 0\n")
    files[2].write_bytes(b"")
    assert CHECKING in answer(env)
    assert [file.read_bytes() for file in verdicts(tmp_path)] == contents
    assert CHECKING in answer(checked(tmp_path, **CHIP, nccl_version=22501))


def test_a_wrong_a_trapping_and_a_hanging_implementation_are_dropped(answer, tmp_path):
    plant = "wrong:cublasLtMatmul,trap:attention/prefill.cu,hang:attention/decode.cu"
    env = checked(tmp_path, **CHIP, plant=plant)
    for said in (answer(env, "--step-timeout", 5), answer(env, "--step-timeout", 5)):
        assert "16-bit product: cuBLASLt is dropped, since it is wrong: element" in said
        assert re.search("prefill attention: own is dropped, since it fails.*illegal instr", said)
        assert "decode attention: own is dropped, since it hangs for over 5 s" in said
        for operation in ("16-bit product", "prefill attention", "decode attention"):
            assert f"{operation}: plain" in said
    assert CHECKING not in said


def test_a_fault_in_turning_heads_on_their_way_to_attention_is_found(answer, tmp_path):
    source = (ROOT / "kernels/cuda/attention/rotate_heads.cuh").read_text()
    barrier = source.index("__syncthreads")
    drop = f"attention/rotate_heads.cuh:{len(source[:barrier].splitlines())}"
    said = answer(checked(tmp_path, **CHIP, drop=drop))
    assert "decode attention: own is dropped" in said
    assert said.count("dropped") == 1


@pytest.fixture(scope="module")
def whole_blocks(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    return write_llama(tmp_path_factory.mktemp("blocks"), **sizes)


@pytest.mark.parametrize(
    ("name", "arch"),
    [("fp8 block", 90), ("fp8 tensor", 90), ("fp8 tensor", 89), ("awq", 90), ("nvfp4", 90)],
)
def test_a_checkpoints_own_form_is_tried(answer, whole_blocks, tmp_path, name, arch):
    stored, twin = quantize(whole_blocks, tmp_path, *FORMATS[name])
    said = answer(checked(tmp_path, **CHIP, arch=arch), model=stored, twin=twin)
    assert re.search(r"quantised product: .*own.*, then cuBLASLt \(", said)
    assert ("then cuBLASLt FP8" if "fp8" in name else "cuBLASLt FP8 is not used") in said
    assert not re.search("dropped|unchecked", said)


@pytest.mark.parametrize("name", ["fp8 block", "fp8 tensor"])
def test_fp8_with_misread_scales_is_dropped(answer, whole_blocks, tmp_path, name):
    stored, twin = quantize(whole_blocks, tmp_path, *FORMATS[name])
    env = checked(tmp_path, **CHIP, plant="wrong:activationScales,trap:quantized/operations.cu")
    said = answer(env, model=stored, twin=twin)
    assert "quantised product: cuBLASLt FP8 is dropped, since it is wrong" in said
    assert "quantised product: own is dropped" in said
    assert "quantised product: cuBLASLt\n" in said


def test_deterministic_has_its_own_verdicts_and_stops_at_a_fault(answer, tiny_model, tmp_path):
    answer(checked(tmp_path, **CHIP))
    flags = [*SMALL, "--deterministic", "--input-len", 3, "--output-len", 1]
    env = checked(tmp_path, **CHIP, plant="wrong:exact_sums.cu")
    said = lockstep("bench", tiny_model, *flags, env=env, status=1).stderr
    assert re.search("16-bit product .* own is dropped, .* leave out --deterministic", said)
    # That fault was not kept, and nothing that the mode leaves out is tried or used.
    plant = "trap:cublasLtMatmul,trap:attention/decode.cu,slow:ncclAllReduce,wrong:window"
    said = answer(checked(tmp_path, **CHIP, plant=plant), "--deterministic", processes=2)
    assert "16-bit product: own\n" in said
    assert not re.search("dropped|unchecked|symmetric", said)


def test_experts_that_crash_the_process_are_dropped(answer, tmp_path):
    model = write_family(tmp_path / "model", "qwen3_moe")
    said = answer(checked(tmp_path, **CHIP, plant="crash:experts/products.cu"), model=model)
    assert "experts: own is dropped, since it ends with signal 6" in said
    assert said.count("dropped") == 1


@pytest.mark.parametrize(
    "family", ["deepseek_v3", "t5", "qwen3_next", "gpt_oss", "gemma4-edge", "olmo3"]
)
def test_other_kinds_of_block_pass(family, tmp_path):
    flags = [*SMALL, "--dtype", "bfloat16", "--quantization", "int4", "--num-blocks", 64]
    flags += ["--kv-cache-dtype", "fp8"] * (family == "t5")
    flags += ["--input-len", 3, "--output-len", 1]
    model = write_family(tmp_path / "model", family)
    said = lockstep("bench", model, *flags, env=checked(tmp_path, **CHIP)).stderr
    assert re.search("quantised product: .*own", said)
    assert "decode attention: own" in said
    assert not re.search("dropped|unchecked", said)


@pytest.mark.parametrize(("flags", "processes"), [(["-tp", 2], 0), ([], 2)], ids=["threads", "mpi"])
def test_one_ranks_fault_changes_every_ranks_choice(answer, tmp_path, flags, processes):
    env = checked(tmp_path, **CHIP, plant="wrong:attention/prefill.cu@1")
    said = answer(env, *flags, processes=processes)
    assert re.search(r"prefill attention: own is dropped, since it is wrong.* \(rank 1\)", said)
    env = checked(tmp_path, **CHIP, plant="trap:attention/prefill.cu")  # Now on rank 0 too.
    assert CHECKING not in answer(env, *flags, processes=processes)


def test_a_symmetric_window_is_used_where_it_is_faster(answer, tmp_path):
    settings = {**CHIP, "plant": "slow:ncclAllReduce"}
    assert "all-reduce: NCCL symmetric, then NCCL" in answer(
        checked(tmp_path, **settings), processes=2
    )
    # Were any sum to leave the window, also after the ranks connect again, it would now be wrong.
    settings |= {"plant": "wrong:ncclAllReduce", "capture_failure": "1:3"}
    said = answer(checked(tmp_path, **settings), processes=2)
    assert CHECKING not in said
    assert "without CUDA graphs" in said


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"plant": "slow:ncclAllReduce,wrong:window@1"}, "symmetric is dropped, since it is wrong"),
        ({"plant": "slow:ncclAllReduce", "nccl_version": 22602}, "symmetric is not used"),
    ],
    ids=["wrong", "old NCCL"],
)
def test_a_symmetric_window_is_not_used(answer, tmp_path, settings, words):
    assert words in answer(checked(tmp_path, **CHIP, **settings), processes=2)


@needs_cudnn
def test_cudnn_serves_where_it_is_right_and_faster(answer, tmp_path):
    settings = {**CHIP, "cudnn": 91900, "plant": "slow:attention/prefill.cu"}
    assert "prefill attention: cuDNN, then own" in answer(checked(tmp_path, **settings))
    # In chunks and beside a decode, and with no other kernel to take them.
    alone = settings | {"plant": "trap:attention/prefill.cu"}
    assert CHECKING not in answer(checked(tmp_path, **alone), lengths=(20, 55))
    settings["plant"] += ",wrong:cudnnBackendExecute"
    said = answer(checked(tmp_path / "again", **settings))
    assert re.search(r"cuDNN is dropped, since it is wrong: .* is -?[\d.]+, not", said)


@pytest.mark.parametrize(("flags", "processes"), [(["-tp", 2], 0), ([], 2)], ids=["threads", "mpi"])
def test_a_long_prefill_sums_one_half_beside_the_other(answer, tmp_path, flags, processes):
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 16}
    sizes |= {"num_key_value_heads": 1, "max_position_embeddings": 1040, "sliding_window": 16}
    family = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    model = write_llama(tmp_path / "model", **family, **sizes)
    base = ["--device", "cuda", "--dtype", "float16", "--enforce-eager", "--num-blocks", 80]
    base += ["--max-num-seqs", 1, "--max-num-batched-tokens", 1030]
    trace = tmp_path / "trace"
    options = {"model": model, "base": base, "lengths": [1030], "processes": processes}
    answer(emulated(trace=trace), *flags, **options)
    # Two waits for each half of the first layer's two sums, on each rank, in the warm-up and for
    # the prompt.
    assert trace.read_text().count("cudaStreamWaitEvent") == 2 * 2 * 2 * 2 * 2


def test_without_its_program_or_a_cache_the_engine_says_so_and_serves(answer, tmp_path):
    (tmp_path / "file").touch()
    assert "set LOCKSTEP_CACHE_ROOT" in answer(checked(tmp_path / "file", **CHIP))
    for library in [*(BUILD / "lib").glob("liblockstep.so*"), EMULATED_MODULE]:
        shutil.copy(library, tmp_path)
    moved = {"LD_LIBRARY_PATH": str(tmp_path)}
    moved["LOCKSTEP_CUDA_MODULE"] = str(tmp_path / EMULATED_MODULE.name)
    said = answer(checked(tmp_path, **CHIP) | moved)
    assert "serve unchecked, since lockstep-trials is not beside" in said


def test_doctor_shows_the_choices_and_fails_for_a_dropped_one(tmp_path):
    env = checked(tmp_path, **CHIP, plant="wrong:experts/products.cu")
    result = lockstep("doctor", "--json", "--device", "cuda", env=env, status=1)
    report = json.loads(result.stdout)
    facts = {fact["name"]: fact["value"] for fact in report["facts"]}
    failures = {check["name"]: check["failure"] for check in report["checks"]}
    assert (facts["experts"], facts["decode attention"]) == ("plain", "own")
    assert failures["implementations of experts"].startswith("own is dropped, since it is wrong")
    assert failures["implementations of decode attention"] == failures["check at start-up"] is None
    assert not list(tmp_path.iterdir())
