"""Each quantised mode's perplexity beside float32, and beside other ways to four bits.

Run it from the root: python -m tests.bench.perplexity [MODEL] [--text FILE] [--llama-cpp DIR]
It exits with 1 if a mode costs more than docs/quantization.md allows.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.bench.peers_types import quantized_by_llama_cpp
from tests.support.checkpoints import REAL_MODEL, download
from tests.support.program import batch, lockstep

GROUP = 32
MOST_INT4_BITS = 5
MODES = {
    "float32": ["--dtype", "float32"],
    "16-bit": [],
    "FP8 cache": ["--kv-cache-dtype", "fp8"],
    "fp8": ["--quantization", "fp8"],
    "int8": ["--quantization", "int8"],
    "int4": ["--quantization", "int4"],
}

Passages = list[list[int]]
Weights = dict[str, torch.Tensor]
Rounding = Callable[[torch.Tensor], torch.Tensor]


def round_symmetric(groups: torch.Tensor) -> torch.Tensor:
    """Codes from -8 to 7, with the weight of the largest magnitude at -8."""
    step = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    return (groups / step).nan_to_num().round().clamp(-8, 7) * step


def round_min_max(groups: torch.Tensor) -> torch.Tensor:
    """Sixteen even levels from the least weight to the greatest."""
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = (high - low) / 15
    return ((groups - low) / step).nan_to_num().round() * step + low


# With the bits that a weight would take beside 16-bit scales.
BASELINES = {
    "plain int4, symmetric": (4.5, round_symmetric),
    "plain int4, min-max": (5.0, round_min_max),
}


def default_text() -> str:
    """Python's language reference, which comes with Python."""
    return " ".join(word for name in sorted(topics) for word in topics[name].split())


def passages_of(tokens: list[int], count: int, length: int) -> Passages:
    if len(tokens) < count * length:
        sys.exit(f"the text has {len(tokens)} tokens, too few for {count} passages of {length}")
    starts = [i * (len(tokens) // count) for i in range(count)]
    return [tokens[start : start + length] for start in starts]


def lockstep_loss(model: str, passages: Passages, flags: list[str]) -> float:
    bodies = [{"prompt": p, "max_tokens": 1, "echo": True, "logprobs": 0} for p in passages]
    replies = batch(model, bodies, *flags, timeout=None)
    scores = [r["choices"][0]["logprobs"]["token_logprobs"][1 : len(passages[0])] for r in replies]
    return -fmean(map(fmean, scores))


def lockstep_bytes(model: str, flags: list[str]) -> int:
    plan = json.loads(lockstep("plan", model, "--json", *flags).stdout)
    return int(plan["ranks"][0]["weight_bytes"])


def rounded(weights: Weights, rounding: Rounding) -> Weights:
    """Every matrix, the embedding included."""
    return {
        name: torch.cat([rounding(groups) for groups in weight.split(GROUP, dim=1)], dim=1)
        for name, weight in weights.items()
        if weight.ndim == 2
    }


def float32_loss(network: torch.nn.Module, weights: Weights, passages: Passages) -> float:
    """With these weights in place of the network's own."""
    return fmean(
        torch.func.functional_call(network, weights, ids, {"labels": ids}).loss.item()
        for ids in torch.tensor(passages).split(1)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=REAL_MODEL)
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--passages", type=int, default=8, help="spread evenly over the text")
    parser.add_argument("--length", type=int, default=512, help="tokens in a passage")
    parser.add_argument("--device", default="cpu", help="for every mode but float32")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="has llama-quantize")
    args = parser.parse_args()
    if args.llama_cpp and args.model != REAL_MODEL:
        parser.error(f"only {REAL_MODEL} is converted for llama.cpp")

    text = args.text.read_text() if args.text else default_text()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    passages = passages_of(tokens, args.passages, args.length)

    network = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    count = sum(weight.numel() for weight in weights.values())
    perplexity: dict[str, float] = {}
    bits: dict[str, float] = {}

    def report(name: str, size: float, loss: float) -> None:
        bits[name], perplexity[name] = size, math.exp(loss)
        cost = perplexity[name] / perplexity["float32"] - 1
        print(f"| {name} | {size:.2f} | {perplexity[name]:.3f} | {cost:+.2%} |", flush=True)

    print("| mode | bits a weight | perplexity | cost |\n| --- | --- | --- | --- |")
    for name, mode in MODES.items():
        flags = [*mode, "--device", "cpu" if name == "float32" else args.device]
        size = 8 * lockstep_bytes(args.model, flags) / count
        report(name, size, lockstep_loss(args.model, passages, flags))
    network.requires_grad_(False)
    for name, (size, rounding) in BASELINES.items():
        report(name, size, float32_loss(network, rounded(weights, rounding), passages))
    if args.llama_cpp:
        for name, size, arrays in quantized_by_llama_cpp(args.llama_cpp, download(args.model)):
            theirs = {key: torch.tensor(array) for key, array in arrays.items()}
            report(f"llama.cpp, {name}", size, float32_loss(network, theirs, passages))

    rivals = [name for name in bits if name not in MODES and bits[name] <= MOST_INT4_BITS]
    limits = {
        "int8": 1.01 * perplexity["float32"],
        "FP8 cache": 1.03 * perplexity["float32"],
        "int4": min(perplexity[name] for name in rivals),
    }
    missed = [name for name, limit in limits.items() if not perplexity[name] <= limit]
    for name in missed:
        print(f"{name} is over its limit of {limits[name]:.3f}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
