"""How time and memory grow when an input is ten times larger.

python -m tests.bench.growth [MODEL_FOLDER...]

Time is the CPU time of the process, the least of three runs. Memory is its peak resident set above
that for a tiny input. Each folder's tokenizer is measured; the default is a tiny one.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from tests.core.text.driver import Driver
from tests.support.checkpoints import write_llama
from tests.support.program import PROGRAM, ROOT, batch_line

Cost = tuple[float, float]  # Seconds and megabytes.
PROSE = "".join(topics.values())  # Python's own manual: English with some code.


def cost_of_call(folder: Path, call: str, template: str = "", **arguments: object) -> Cost:
    with Driver() as driver:
        driver("load", folder=folder, template=template)
        status = Path(f"/proc/{driver.process.pid}/status")
        status.with_name("clear_refs").write_text("5")  # Forgets the peak of loading.
        seconds = driver("cpu_seconds", request={"call": call, **arguments})
        return seconds, int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) / 1000


def encode(folder: Path, unit: str, size: int) -> Cost:
    return cost_of_call(folder, "encode", text=(unit * (size // len(unit) + 1))[:size])


def render(folder: Path, turns: int) -> Cost:
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": PROSE[:500]} for i in range(turns)]
    template = str(ROOT / "tests/core/text/templates/qwen3.jinja")
    return cost_of_call(folder, "render", template, messages=messages)


def batch(model: Path, resumed: bool, lines: int) -> Cost:
    source, target = model.with_name(f"in-{lines}"), model.with_name(f"out-{lines}")
    bodies = ({"prompt": [i % 400], "max_tokens": 1} for i in range(lines))
    source.write_text("".join(batch_line(i, body) + "\n" for i, body in enumerate(bodies)))
    if not resumed:
        target.unlink(missing_ok=True)
    flags = ["-i", source, "-o", target, "--threads", "1", "--num-blocks", "256"]
    # A child's own figure for its peak would start from this process's size.
    timed = ["/usr/bin/time", "--format", "%U %S %M", PROGRAM, "batch", model, *flags]
    report = subprocess.run(list(map(str, timed)), capture_output=True, text=True, check=True)
    user, system, peak = map(float, report.stderr.split()[-3:])
    return user + system, peak / 1000


def compare(name: str, usual: int, measure: Callable[[int], Cost]) -> None:
    floor = measure(2)[1]
    cells = []
    for size in (usual, 10 * usual):
        seconds, peak = min(measure(size) for _ in range(3))
        cells.append(f"{seconds * 1000:7.0f} ms {peak - floor:6.1f} MB")
    print(f"{name:50}{usual:9}", *cells, flush=True)


def main() -> None:
    print(f"{'input':50}{'usual':>9}{'at that size':>21}{'at ten times':>21}")
    with tempfile.TemporaryDirectory() as scratch:
        tiny = write_llama(Path(scratch, "model"))
        for folder in [Path(name) for name in sys.argv[1:]] or [tiny]:
            print(folder)
            for name, unit in {"prose": PROSE, "one word": "thefox", "spaces": " "}.items():
                compare(f"  characters of {name}", 500_000, partial(encode, folder, unit))
        compare("messages of 500 characters", 1000, partial(render, tiny))
        compare("lines of a batch", 5000, partial(batch, tiny, False))
        compare("lines of a batch that is already finished", 5000, partial(batch, tiny, True))


if __name__ == "__main__":
    main()
