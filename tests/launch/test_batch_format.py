"""An output that Lockstep 0.1.0 wrote stays finished, so nothing that a stamp covers may drift."""

import json
from pathlib import Path

from tests.launch.batch_job import Job
from tests.support.checkpoints import llama_tensors, save_safetensors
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


def released_job(folder):
    """The model and the input of format-1.jsonl."""
    for name, value in FILES.items():
        (folder / name).write_text(json.dumps(value))
    tensors = llama_tensors(CONFIG)
    for values in tensors.values():
        values.fill(0.5)
    save_safetensors(folder / "model.safetensors", tensors, "bfloat16")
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
