"""The published quantised formats' speed on the CPU, beside our own formats and 16 bits.

python -m tests.bench.formats [--rounds N] [--layers N] [--threads N]

The model has the layers of Llama-3.2-1B and next to no vocabulary, since checkpoints leave their
head in 16 bits and our own formats do not. The exit status is 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.bench.peers_files import Config, read_config
from tests.bench.peers_rows import SHAPES, parse_lockstep
from tests.support.program import lockstep
from tests.support.quantized_formats import FORMATS, write_settings

BASELINES = {"16 bits": [], "int8": ["--quantization", "int8"], "int4": ["--quantization", "int4"]}


@dataclass(frozen=True)
class Target:
    baseline: str
    least: tuple[float, float]  # Of its speed, in prefill and in decode.


FLOATS = Target("16 bits", (0.8, 1))
TARGETS = {
    "int8 channel": Target("int8", (0.85, 0.85)),
    "awq": Target("int4", (0.85, 0.85)),
    "packed 4 with zeros": Target("int4", (0.85, 0.85)),
    "fp8 block": FLOATS,
    "mxfp4": FLOATS,
    "nvfp4": FLOATS,
}


def speeds(name: str, config: Config, threads: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        if name in TARGETS:
            write_settings(Path(folder), FORMATS[name][0])
        flags = ["--load-format", "dummy", "--device", "cpu", "--json", "--output-len", 25]
        done = lockstep("bench", folder, *flags, "--threads", threads, *BASELINES.get(name, []))
    return [speed.tokens_per_s for speed in parse_lockstep(done.stdout)[0]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="take the best of this many [3]")
    parser.add_argument("--layers", type=int, default=8, help="[8]")
    parser.add_argument("--threads", type=int, default=2, help="[2]")
    args = parser.parse_args()
    config = read_config(SHAPES["1B"]) | {"vocab_size": 256, "num_hidden_layers": args.layers}

    best = {name: [0.0, 0.0] for name in [*BASELINES, *TARGETS]}
    for _ in range(args.rounds):
        for name, kept in best.items():
            kept[:] = map(max, kept, speeds(name, config, args.threads))

    met = True
    print("| format | tokens/s | over | ratio | target |\n| --- | --- | --- | --- | --- |")
    for name, (prefill, decode) in best.items():
        cells = ["", "", ""]
        if target := TARGETS.get(name):
            ratios = [a / b for a, b in zip(best[name], best[target.baseline], strict=True)]
            met &= all(ratio >= least for ratio, least in zip(ratios, target.least, strict=True))
            pairs = [" / ".join(f"{x:.2f}" for x in pair) for pair in (ratios, target.least)]
            cells = [target.baseline, *pairs]
        print(f"| {name} | {prefill:.0f} / {decode:.1f} | {' | '.join(cells)} |")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
