"""An output that Lockstep 0.1.0 wrote stays finished, so nothing that a stamp covers may drift."""

import json
from pathlib import Path

import pytest

from tests.launch.batch_job import Job
from tests.support.checkpoints import llama_tensors, save_safetensors
from tests.support.cuda import emulated, needs_emulator
from tests.support.program import batch_line

RELEASED = Path(__file__).with_name("format-1.jsonl")
CONFIG = {"model_type": "llama", "vocab_size": 4, "hidden_size": 32, "intermediate_size": 32}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}
FILES = {
    "config.json": CONFIG,
    "generation_config.json": {"eos_token_id": 3},
    "tokenizer.json": {"model": {"vocab": {"a": 0, "b": 1, "ab": 2, ".": 3}, "merges": ["a b"]}},
    "tokenizer_config.json": {"eos_token": ".", "chat_template": "{{ messages[0].content }}"},
}

# Lockstep 0.1.0 wrote a file for each case, and these are its lines, whose ids start with the case.
RELEASED_CASES = Path(__file__).with_name("format-1-cases.jsonl")
UNAPPLIED = {"eos_token_id": [3, 2], "suppress_tokens": [2], "min_new_tokens": 1}
UNAPPLIED |= {"bad_words_ids": [[1, 1]], "max_new_tokens": 3, "no_repeat_ngram_size": 4}
WHOLE_CHAT = {
    "eos_token": ".",
    "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}",
}
T5 = {"model_type": "t5", "vocab_size": 4, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1}
T5 |= {"num_heads": 2, "decoder_start_token_id": 0, "eos_token_id": 3, "is_encoder_decoder": True}
DUMMY = "--load-format dummy"
# Each has the checkpoint's type, the files that differ, and the flags.
CASES = {
    "default": ("bfloat16", {}, ""),
    "float16 checkpoint": ("float16", {}, ""),
    "float32 checkpoint": ("float32", {}, ""),
    "float32": ("bfloat16", {}, "--dtype float32"),
    "float16": ("bfloat16", {}, "--dtype float16"),
    "bfloat16 cache": ("bfloat16", {}, "--kv-cache-dtype bfloat16"),
    "small": ("bfloat16", {}, "--quantization int8 --kv-cache-dtype fp8"),
    "parsers": ("bfloat16", {}, "--tool-call-parser hermes --reasoning-parser qwen3"),
    "generation settings": ("bfloat16", {"generation_config.json": UNAPPLIED}, ""),
    "t5": ("float32", {"config.json": T5, "generation_config.json": {}}, DUMMY),
}


def released_job(folder, dtype="bfloat16", files=None):
    """The model and the input of format-1.jsonl."""
    for name, value in (FILES | (files or {})).items():
        (folder / name).write_text(json.dumps(value))
    tensors = llama_tensors(CONFIG)
    for values in tensors.values():
        values.fill(0.5)
    save_safetensors(folder / "model.safetensors", tensors, dtype)
    job = Job(folder, folder)
    job.write(
        batch_line("é", {"prompt": "ab", "max_tokens": 1, "temperature": 0}),
        batch_line("chat", {"messages": [{"role": "user", "content": "b"}], "max_tokens": 1}),
        batch_line("refused", {"prompt": "a", "temperature": -1}),
    )
    return job


def test_a_released_output_is_still_finished(tmp_path):
    job = released_job(tmp_path)
    job.target.write_bytes(RELEASED.read_bytes())
    assert "3 of 3 lines are already finished" in job.run("--served-model-name", "m").stderr
    assert job.target.read_bytes() == RELEASED.read_bytes()


def case_job(folder, case):
    dtype, files, flags = CASES[case]
    job = released_job(folder, dtype, files | {"tokenizer_config.json": WHOLE_CHAT})
    chat = [{"role": "developer", "content": "a"}, {"role": "user", "content": "b"}]
    job.write(
        batch_line(f"{case}/drawn", {"prompt": "ab", "max_tokens": 4, "seed": 1}),
        batch_line(f"{case}/chat", {"messages": chat, "max_tokens": 2}),
    )
    return job, flags.split()


def released_lines(case):
    lines = RELEASED_CASES.read_text().splitlines(keepends=True)
    return [line for line in lines if json.loads(line)["custom_id"].startswith(f"{case}/")]


@pytest.mark.parametrize("case", CASES)
def test_a_released_output_resumes_under_the_same_stamp(tmp_path, case):
    job, flags = case_job(tmp_path, case)
    first, second = released_lines(case)
    job.target.write_text(first)
    assert "1 of 2 lines are already finished" in job.run(*flags, "-tp", 2).stderr
    assert job.target.read_text().startswith(first)
    assert [result["id"] for result in job.results()[1:]] == [json.loads(second)["id"]]


@pytest.mark.parametrize(
    ("case", "flags", "env", "kept"),
    [
        ("default", "", {"LOCKSTEP_CPU_ISA": "portable"}, True),
        ("default", "--kv-cache-dtype float16", {}, True),
        ("bfloat16 cache", "", {}, True),  # These are also the default formats of a GPU.
        ("default", "--kv-cache-dtype fp8", {}, False),
        ("default", "--logprobs-mode raw_logprobs", {}, True),
        ("default", "--logprobs-mode processed_logprobs", {}, False),
        ("small", "--quantization int8", {}, False),
        ("float32", "", {}, False),
    ],
)
def test_only_formats_that_were_asked_for_undo_an_answer(tmp_path, case, flags, env, kept):
    job, _ = case_job(tmp_path, case)
    job.target.write_text("".join(released_lines(case)))
    job.mark()
    job.run(*flags.split(), env=env)
    assert (len(job.kept()), len(job.results())) == (2 * kept, 2)


@needs_emulator
def test_only_the_deterministic_flag_on_a_gpu_undoes_other_answers(tmp_path):
    job, _ = case_job(tmp_path, "default")
    job.target.write_text("".join(released_lines("default")))
    cuda = ("--device", "cuda", "--max-num-batched-tokens", 16, "--max-num-seqs", 1)
    cuda += ("--num-blocks", 4)

    def kept(*flags, **variables):
        job.mark()
        job.run(*flags, env=emulated() | variables)
        assert len(job.results()) == 2
        return len(job.kept())

    assert kept("--device", "cpu", "--deterministic") == 2
    assert kept(*cuda, VLLM_BATCH_INVARIANT="1") == 2
    assert kept(*cuda, "--deterministic") == 0
    assert kept(*cuda, "--deterministic") == 2
    assert kept(*cuda) == 2


@needs_emulator
def test_a_batch_goes_on_on_another_device(tmp_path):
    job, _ = case_job(tmp_path, "default")
    job.target.write_text(released_lines("default")[0])
    small = ("--max-num-batched-tokens", 16, "--max-num-seqs", 1, "--num-blocks", 4)
    assert "1 of 2 lines are already" in job.run("--device", "cuda", *small, env=emulated()).stderr
    assert "2 of 2 lines are already" in job.run("--device", "cpu").stderr
