"""Records the tokens and log-probabilities of each family's seeded tiny model.

    python -m tests.runtime.pinned_bits.record [--change [FORMAT... | draw]]

It pins what has no pin yet, for the instruction sets that this machine runs. --change first starts
a new revision, which drops every set's pins of those formats, or of all. `--change draw` drops only
what depends on the seeded draw.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support.checkpoints import write_llama
from tests.support.families import CONFIGS, ENCODER_DECODERS, write_family
from tests.support.program import batch, has_cpu_flag

FOLDER = Path(__file__).parent
REVISION = FOLDER / "revision"
FAMILIES = ["llama", *CONFIGS]
# With the flag that a chip needs for each.
INSTRUCTION_SETS = {
    "portable": None,
    "avx2": "avx2",
    "avx512": "avx512bw",
    "avx512bf16": "avx512_bf16",
    "amx": "amx_bf16",
    "amxbf16": "amx_bf16",
}
FORMATS = {
    "default": (),
    "float32": ("--dtype", "float32"),
    "int8": ("--quantization", "int8", "--kv-cache-dtype", "float16"),
    "int4": ("--quantization", "int4", "--kv-cache-dtype", "fp8"),
}
PARTS = {"weights", "tokens", "logprobs", "greedy", "seeded"}


def runs_here(instruction_set):
    flag = INSTRUCTION_SETS[instruction_set]
    return flag is None or has_cpu_flag(flag)


def write_model(folder, family):
    return write_llama(folder) if family == "llama" else write_family(folder, family)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def digest_of(choice):
    scores = choice["logprobs"]
    numbers = [*choice["token_ids"]]
    numbers += [value for value in scores["token_logprobs"] if value is not None]
    numbers += [value for top in scores["top_logprobs"] if top for value in sorted(top.values())]
    return digest(np.array(numbers, "<f4").tobytes())


def measure(model, family, instruction_set, formats):
    """A greedy answer in full, and digests of it and of a seeded one, with the prompts' scores."""
    prompt = [3 + 37 * index % 397 for index in range(70)]  # Longer than any window here.
    common = {"max_tokens": 6, "ignore_eos": True, "logprobs": 2, "return_token_ids": True}
    common["echo"] = family not in ENCODER_DECODERS
    bodies = [{"prompt": prompt, "temperature": 0, **common}]
    bodies += [{"prompt": prompt[:30], "temperature": 1, "top_p": 0.9, "seed": 1, **common}]
    flags = ("--device", "cpu", "--threads", 1, *FORMATS[formats])
    replies = batch(model, bodies, *flags, env={"LOCKSTEP_CPU_ISA": instruction_set})
    greedy, seeded = (reply["choices"][0] for reply in replies)
    return {
        "weights": digest((model / "model.safetensors").read_bytes()),
        "tokens": greedy["token_ids"],
        "logprobs": greedy["logprobs"]["token_logprobs"][-6:],
        "greedy": digest_of(greedy),
        "seeded": digest_of(seeded),
    }


def read_pins(instruction_set):
    path = FOLDER / f"{instruction_set}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def write_pins(instruction_set, pins):
    lines = [f"{json.dumps(case)}: {json.dumps(pin)}" for case, pin in sorted(pins.items())]
    (FOLDER / f"{instruction_set}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def start_revision(changed):
    REVISION.write_text(f"{int(REVISION.read_text()) + 1}\n")
    for path in FOLDER.glob("*.json"):
        pins = {k: pin for k, pin in read_pins(path.stem).items() if k.split()[-1] not in changed}
        if "draw" in changed:
            for pin in pins.values():
                pin.pop("seeded", None)
        write_pins(path.stem, pins)


def main():
    changed = set(sys.argv[2:] or FORMATS)
    if sys.argv[1:2] == ["--change"] and changed <= {*FORMATS, "draw"}:
        start_revision(changed)
    elif sys.argv[1:]:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        models = {family: write_model(Path(folder, family), family) for family in FAMILIES}
        for instruction_set in filter(runs_here, INSTRUCTION_SETS):
            pins = read_pins(instruction_set)
            for family, model in models.items():
                for formats in FORMATS:
                    pin = pins.get(case := f"{family} {formats}", {})
                    if set(pin) != PARTS:
                        got = pins[case] = measure(model, family, instruction_set, formats)
                        if got | pin != got:
                            sys.exit(f"the bits of {case} have changed on {instruction_set}")
            write_pins(instruction_set, pins)


if __name__ == "__main__":
    main()
