"""What it costs on the CPU to give each request of a batch one of several LoRA adapters.

python -m tests.bench.lora [--shape 1B|135M] [--batch-sizes N...] [--adapters N] [--rank N]

135M is all of SmolLM2-135M. 1B is four layers of Llama-3.2-1B and next to no vocabulary, which
would cost the same with adapters and without. Each adapter changes all seven projections. The exit
status is 1 if they take 15% or more off the speed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.bench.peers_files import Config, read_config
from tests.bench.peers_rows import SHAPES, parse_lockstep
from tests.support.loras import modules_flag, write_lora
from tests.support.program import lockstep

MOST_COST = 0.15
CUTS: dict[str, Config] = {"1B": {"vocab_size": 256, "num_hidden_layers": 4}, "135M": {}}


def shapes_of(config: Config) -> dict[str, tuple[int, int]]:
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {f"self_attn.{name}": (hidden, hidden) for name in ("q_proj", "o_proj")}
    layer |= {f"self_attn.{name}": (keys, hidden) for name in ("k_proj", "v_proj")}
    layer |= {f"mlp.{name}": (mlp, hidden) for name in ("gate_proj", "up_proj")}
    layer["mlp.down_proj"] = (hidden, mlp)
    return {
        f"model.layers.{index}.{name}": shape
        for index in range(config["num_hidden_layers"])
        for name, shape in layer.items()
    }


def speeds(model: Path, *flags: object) -> list[float]:
    flags += ("--load-format", "dummy", "--device", "cpu", "--json")
    done = lockstep("bench", model, "--input-len", 32, "--output-len", 25, *flags)
    return [speed.tokens_per_s for speed in parse_lockstep(done.stdout)[0]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", type=int, default=8, help="[8]")
    parser.add_argument("--rank", type=int, default=16, help="[16]")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16], help="[8 16]")
    parser.add_argument("--shape", choices=list(CUTS), default="1B", help="[1B]")
    parser.add_argument("--rounds", type=int, default=2, help="take the best of this many [2]")
    parser.add_argument("--threads", type=int, default=2, help="[2]")
    args = parser.parse_args()
    config = read_config(SHAPES[args.shape]) | CUTS[args.shape]

    met = True
    print("| batch | base model | with adapters | cost |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as temporary:
        model = Path(temporary)
        (model / "config.json").write_text(json.dumps(config))
        # Each name has a copy of its own in memory.
        adapter = write_lora(model / "adapter", shapes_of(config), r=args.rank)
        modules = modules_flag(**{f"a{index}": adapter for index in range(args.adapters)})
        for size in args.batch_sizes:
            flags = ["--batch-size", size, "--threads", args.threads, "--max-lora-rank", args.rank]
            base, adapted = [0.0, 0.0], [0.0, 0.0]
            for _ in range(args.rounds):
                base[:] = map(max, base, speeds(model, *flags))
                adapted[:] = map(max, adapted, speeds(model, *flags, *modules))
            costs = [1 - ours / plain for ours, plain in zip(adapted, base, strict=True)]
            met &= max(costs) < MOST_COST
            rates = [f"{prefill:.0f} / {decode:.1f}" for prefill, decode in (base, adapted)]
            print(f"| {size} | {' | '.join(rates)} | {costs[0]:.1%} / {costs[1]:.1%} |")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
