"""The engine's speed with random weights. A run that is slow fails nothing."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import tiny_model
from .programs import LOCKSTEP, Failure, Programs, Skip

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8448,
}
# A quarter of the layers of Qwen3 30B-A3B, so that it loads as quickly.
QWEN3_EXPERTS = {
    **LLAMA_3_8B,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 12,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
TINY = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32}
TINY_EXPERTS = {**TINY, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LEAST_GIB = 23
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}

# The batch, each prompt's length, and each answer's: for a GPU, and for the emulator.
WORKLOADS = {
    "1 request": ((1, 128, 128), (1, 2, 3)),
    "8k prefill": ((1, 8192, 1), (1, 8, 1)),
    "128 requests": ((128, 64, 64), (2, 2, 3)),
}
# Those that a goal needs come first.
RUNS = [
    *[("dense", "1 request"), ("dense", "8k prefill"), ("FP8", "8k prefill")],
    *[("int4", "8k prefill"), ("deterministic", "1 request"), ("experts", "1 request")],
    *[("dense", "128 requests"), ("FP8", "1 request"), ("experts", "8k prefill")],
    *[("FP8", "128 requests"), ("experts", "128 requests")],
]


def config_of(model: str, tiny: bool) -> dict[str, Any]:
    if model == "experts":
        family = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
        return {**tiny_model.CONFIG, **family, **(TINY_EXPERTS if tiny else QWEN3_EXPERTS)}
    scheme = {"FP8": FP8, "int4": INT4}.get(model)
    quantized = {"quantization_config": scheme} if scheme else {}
    return {**tiny_model.CONFIG, **(TINY if tiny else LLAMA_3_8B), **quantized}


def run(programs: Programs, folder: Path, model: str, workload: str) -> float:
    """Tokens a second."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_of(model, programs.emulate)))
    batch, prompt, answer = WORKLOADS[workload][programs.emulate]
    # The same limits in all of a model's runs, so that its kernels are checked once.
    flags: list[object] = ["--load-format", "dummy", "--device", "cuda", "--json"]
    flags += ["--max-num-batched-tokens", 8 if programs.emulate else 8192]
    flags += ["--batch-size", batch, "--input-len", prompt, "--output-len", answer]
    flags += ["--num-iters", 1 if programs.emulate else 3]
    flags += ["--deterministic"] * (model == "deterministic")
    result = json.loads(programs.run(programs.command(LOCKSTEP, "bench", folder, *flags)))
    return float(result["decode_tokens_per_s" if answer > 1 else "prefill_tokens_per_s"])


def measure(
    programs: Programs,
    folder: Path,
    gpu_gib: float | None,
    figures: dict[str, float],
    say: Callable[[str], None],
) -> str:
    if not programs.emulate and gpu_gib is not None and gpu_gib < LEAST_GIB:
        raise Skip(f"these models need {LEAST_GIB} GiB, and the GPU has {gpu_gib:.1f}")
    failed = []
    for index, (model, workload) in enumerate(RUNS):
        name = f"{model}, {workload}"
        try:
            with programs.share(len(RUNS) - index):
                figures[name] = run(programs, folder / model, model, workload)
            say(f"{name}: {figures[name]:.1f} tokens/s")
        except Failure as failure:
            say(f"{name} FAILED: {failure}")
            failed.append(name)
    if failed:
        raise Failure(f"these runs failed: {'; '.join(failed)}")
    return "tiny models" if programs.emulate else "Llama 3 8B, and 12 layers of Qwen3 30B-A3B"
