"""Runs fuzz targets, one after another. `tests/sanitize fuzz` builds them and calls this.

python -m tests.fuzz.run SECONDS [NAME...]
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz import seeds
from tests.support.program import BUILD, ROOT

# The sources whose string literals are a target's dictionary.
TARGETS = {
    "config": [
        "runtime/models/families/*.cc",
        "runtime/models/[gr]*.cc",
        "runtime/models/*spec.cc",
    ],
    "request": [
        "launch/openai/*.cc",
        "launch/dialects/*.cc",
        "runtime/chat/*.cc",
        "runtime/chat/*.h",
    ],
    "safetensors": ["core/checkpoint/safetensors.cc", "core/checkpoint/weight_files.cc"],
    "template": ["core/text/jinja/*.cc", "core/text/chat_template.cc"],
    "tokenizer": ["core/text/*.cc", "core/text/*.h"],
}
EDGES = ["-1", "0", "1e-300", "1e30", "1e300", "2147483647", "4294967296", "9223372036854775807"]
EDGES += ["null", "true", "[]", "{}", r"\\ud800", r"\\u0000", r"\x0a====\x0a"]


def dictionary(name):
    sources = [path.read_text() for pattern in TARGETS[name] for path in ROOT.glob(pattern)]
    words = sorted(set(re.findall(r'"([\w<>|/%{}-]{2,40})"', "".join(sources), re.ASCII)))
    keys = [rf"\"{word}\":" for word in words if name not in ("template", "safetensors")]
    return "".join(f'"{word}"\n' for word in [*words, *keys, *EDGES])


def program(name):
    return BUILD / "tests" / f"fuzz_{name}"


def fuzz(name, folder, *flags):
    """Keeps the corpus, and any input that fails, in `folder`. Gives the finished process."""
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(getattr(seeds, name)()):
        (corpus / f"seed-{index}").write_bytes(seed)
    (folder / "dictionary").write_text(dictionary(name))
    flags += ("-dict=dictionary", "-max_len=4096", "-timeout=120", "-print_final_stats=1")
    # The targets write their files for every input, which memory does many times faster.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as fast:
        return subprocess.run(
            [program(name), *flags, "-verbosity=0", corpus],
            cwd=folder,
            env={**os.environ, "TMPDIR": fast},
            capture_output=True,
            text=True,
            errors="replace",
        )


def main():
    status = 0
    for name in sys.argv[2:] or TARGETS:
        folder = BUILD / "fuzz" / name
        before = os.times()
        run = fuzz(name, folder, f"-max_total_time={int(sys.argv[1])}")
        seconds = sum(os.times()[2:4]) - sum(before[2:4])
        inputs = re.search(r"executed_units: *(\d+)", run.stderr)
        print(f"{name}: {inputs[1] if inputs else 'no'} inputs in {seconds:.0f} s of CPU time")
        if run.returncode != 0:
            print(f"{run.stderr}\nRepeat it with: {program(name)} {folder}/FILE")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
