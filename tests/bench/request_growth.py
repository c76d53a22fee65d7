"""Shows how the server's CPU time and memory grow with each part of a request.

    python -m tests.bench.request_growth

Each part is sent at a usual size and at ten times that, to a fresh server with a tiny model, so
that the server's own work is what counts. A ratio near 10 is growth in step with the input.
"""

import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.launch.server.bodies import COMPLETIONS, HELLO, tool
from tests.support.checkpoints import CORPUS, write_llama
from tests.support.server import Server

SHORT = {"prompt": [5, 6, 7], "max_tokens": 1}
FIELDS = {f"field{index}": {"type": "string", "description": CORPUS[:60]} for index in range(5)}
CALL = [
    {"role": "assistant", "tool_calls": [tool("f", arguments=json.dumps(FIELDS))]},
    {"role": "tool", "content": CORPUS},
]


def tools(count: int) -> list[Any]:
    return [tool(f"f{index}", {"properties": FIELDS}) for index in range(count)]


# The route, the usual size, and the body for a size.
PARTS: dict[str, tuple[str, int, Callable[[int], dict[str, Any]]]] = {
    "KB of text": ("/tokenize", 400, lambda n: {"prompt": (CORPUS * 3 * n)[: 1000 * n]}),
    "token ids": ("/detokenize", 100_000, lambda n: {"tokens": [300] * n}),
    "messages": ("/tokenize", 500, lambda n: {"messages": [HELLO[0] | {"content": CORPUS}] * n}),
    "calls with results": ("/tokenize", 200, lambda n: {"messages": HELLO + CALL * n}),
    "tools": ("/tokenize", 100, lambda n: {"messages": HELLO, "tools": tools(n)}),
    "JSON keys": (COMPLETIONS, 20_000, lambda n: SHORT | {f"k{i}": i for i in range(n)}),
    "prompts": (COMPLETIONS, 200, lambda n: SHORT | {"prompt": [[5, 6, 7]] * n}),
    "n": (COMPLETIONS, 100, lambda n: SHORT | {"n": n}),
    "stop strings": (
        COMPLETIONS,
        25,
        lambda n: SHORT | {"n": 16, "max_tokens": 16, "stop": [f"{i:64}" for i in range(n)]},
    ),
}


def measure(model: Path, path: str, body: dict[str, Any]) -> tuple[float, float]:
    """Milliseconds of CPU time for one request, and the MiB that it adds to the peak."""
    data = json.dumps(body).encode()
    with Server(model, processes=0) as server:
        process = server.ranks[0]

        def peak() -> float:
            status = Path(f"/proc/{process.pid}/status").read_text()
            return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024

        def seconds() -> float:
            return float(sum(process.cpu_times()[:2]))

        server.complete(**SHORT)
        before = peak()
        server.json(path, data)
        memory = peak() - before
        start, count = seconds(), 0
        while seconds() - start < 0.5:
            server.json(path, data)
            count += 1
        return 1000 * (seconds() - start) / count, memory


def main() -> None:
    print("| part | sizes | CPU ms | ratio | MiB added to the peak |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        model = write_llama(Path(folder))
        for name, (path, usual, make) in PARTS.items():
            small, large = (measure(model, path, make(size)) for size in (usual, 10 * usual))
            print(
                f"| {name} | {usual:,}; {10 * usual:,} | {small[0]:.1f}; {large[0]:.1f} "
                f"| {large[0] / small[0]:.1f} | {small[1]:.1f}; {large[1]:.1f} |"
            )


if __name__ == "__main__":
    main()
