"""A prompt's time to its first token when it is computed, and when it comes back from host memory.

python -m tests.bench.offload [MODEL] [--tokens N] [--threads N]

The pool holds one prompt, so the two take turns in it, and each return also evicts the other. It
fails if the ratio is below 10.
"""

import argparse
import json
import random
import statistics
import sys
import time
from pathlib import Path

from tests.support.server import Server

GOAL = 10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=Path(__file__).with_name("smollm2-135m"))
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    prompts = [random.Random(seed).choices(range(3, 400), k=args.tokens + 1) for seed in range(2)]
    flags: list[object] = ["--load-format", "dummy", "--skip-tokenizer-init"]
    flags += ["--max-model-len", args.tokens + 16, "--num-blocks", args.tokens // 16 + 1]
    flags += ["--kv-offloading-size", 2]
    with Server(args.model, *flags, processes=0, threads=args.threads) as server:

        def seconds(prompt: list[int]) -> float:
            start = time.perf_counter()
            server.complete(prompt=prompt, max_tokens=1)
            return time.perf_counter() - start

        computed = min(seconds(prompt) for prompt in prompts)
        restored = statistics.median(seconds(prompt) for prompt in 3 * prompts)
        from_host = server.metric("prompt_tokens_cached_by_source_total", source="host")
    assert from_host == 6 * (args.tokens // 16 * 16), "some prompts did not come from host memory"
    ratio = computed / restored
    print(json.dumps({"computed_seconds": computed, "restored_seconds": restored, "ratio": ratio}))
    return int(ratio < GOAL)


if __name__ == "__main__":
    sys.exit(main())
