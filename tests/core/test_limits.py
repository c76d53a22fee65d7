"""Past each limit of docs/limits.md on files, templates and tokenizers, the refusal is clear, and
comes within a cap on memory and on CPU time. A process that reaches a cap dies or fails."""

import json
import os
import shutil
import subprocess

import pytest

from tests.core.text.driver import Driver, Refused
from tests.core.text.styles import write_folder
from tests.support.program import batch_line, command, lockstep

SMALLEST = {"model": {"vocab": {"a": 0}, "merges": []}}
HELLO = [{"role": "user", "content": "Hello"}]


def capped(mebibytes=512, seconds=10):
    return ["prlimit", f"--data={mebibytes << 20}", f"--cpu={seconds}", "--core=0"]


def use(driver, folder):
    driver("load", folder=folder)
    driver("encode", text="aé" * 10_000)
    driver("render", messages=HELLO)


def refusal_of_template(folder, source, **caps):
    with Driver(capped(**caps)) as driver, pytest.raises(Refused) as refusal:
        use(driver, write_folder(folder, SMALLEST, chat_template=source))
    return str(refusal.value)


def growing(start, step, end="", times=150):
    return (
        f"{{% set ns = namespace(x={start}) %}}{{% for i in range({times}) %}}"
        f"{{% set ns.x = {step} %}}{{% endfor %}}{end}"
    )


def endless(body):
    return "{% for a in range(99999) %}{% for b in range(99999) %}" + body + "{% endfor %}" * 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (endless(""), "more than 20000000 steps"),
        ("{{ [0] * 10 ** 12 }}", "more than 20000000 steps"),
        (growing("[]", "[ns.x, ns.x]", "{{ ns.x == ns.x }}"), "steps"),
        (growing("'ab'", "ns.x + ns.x"), "a text of more than 67108864 bytes"),
        (growing("'x' * 9999", "[ns.x, ns.x]", "{{ ns.x | tojson }}"), "a text of more than"),
        ("{{ 'x' * 10 ** 12 }}", "a text of more than"),
        (endless("{{ 'x' * 9999 }}"), "a text of more than"),
        (growing("[]", "[[ns.x]]"), "nests values more than 200 deep"),
        ("{{ range(100001) }}", "at most 100000 items"),
        ("{{ 1 }}" * 150_000, "has 1050000 bytes, but may have at most 1048576"),
    ],
    ids=lambda value: value[:40],
)
def test_templates(tmp_path, source, message):
    assert message in refusal_of_template(tmp_path, source)


def test_a_template_that_keeps_all_that_it_makes(tmp_path):
    source = growing("[]", "ns.x + ['x' * 10 ** 7]", times=99999)
    assert "steps" in refusal_of_template(tmp_path, source, mebibytes=1536, seconds=30)


def test_a_template_of_steps_that_are_slow(tmp_path):
    """The steps alone would allow it an hour."""
    source = endless("{{ '' | indent(10 ** 7) }}")
    assert "more than 5 seconds" in refusal_of_template(tmp_path, source, seconds=20)


def replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def sequence(key, step, count):
    return {"type": "Sequence", key: [step] * count}


SPECIAL = {"SpecialToken": {"id": "s"}}


@pytest.mark.parametrize(
    ("stage", "setting", "message"),
    [
        ("normalizer", sequence("normalizers", replace("a", "aa"), 60), "32 times longer"),
        ("normalizer", replace("a", "a" * 10**6), "32 times longer"),
        ("normalizer", sequence("normalizers", {"type": "NFC"}, 300), "one step too many"),
        ("pre_tokenizer", sequence("pretokenizers", {"type": "ByteLevel"}, 20), "32 times longer"),
        ("decoder", sequence("decoders", replace("a", "aa"), 60), "32 times longer"),
        ("added_tokens", [{"content": "a" * 10**6 + "b"}], "one may have at most 4096"),
        (
            "post_processor",
            {"type": "TemplateProcessing", "single": [SPECIAL] * 10**5}
            | {"special_tokens": {"s": {"ids": [0] * 10**5}}},
            "adds more than 1024 tokens",
        ),
    ],
    ids=range(7),
)
def test_tokenizers(tmp_path, stage, setting, message):
    with Driver(capped()) as driver, pytest.raises(Refused, match=message):
        use(driver, write_folder(tmp_path, {**SMALLEST, stage: setting}))


@pytest.mark.parametrize(
    ("name", "limit"),
    [("tokenizer.json", 256), ("tokenizer_config.json", 32), ("chat_template.jinja", 32)],
)
def test_the_size_of_a_file(tmp_path, name, limit):
    write_folder(tmp_path, SMALLEST)
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, (limit << 20) + 1)
    message = f"{name} is larger than the limit of {limit} MiB"
    with Driver(capped(mebibytes=24)) as driver, pytest.raises(Refused, match=message):
        driver("load", folder=tmp_path)


def test_a_file_that_never_ends(tmp_path):
    with Driver(capped()) as driver, pytest.raises(Refused, match="larger than the limit of 256"):
        driver("load", folder=write_folder(tmp_path, SMALLEST), template="/dev/zero")


def test_the_size_of_an_index(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    index.touch()
    os.truncate(index, (256 << 20) + 1)
    stderr = lockstep("generate", tmp_path, "-p", "a", status=2).stderr
    assert "index.json is larger than the limit of 256 MiB" in stderr


@pytest.mark.parametrize("opener", ["[", '{"a":'])
def test_the_depth_of_json(tmp_path, opener):
    (tmp_path / "deep.json").write_text(opener * 10**6)
    with Driver(capped(mebibytes=24)) as driver, pytest.raises(Refused, match="depth of 128"):
        driver("read_json", path=tmp_path / "deep.json")


def test_the_length_of_a_batch_line(tiny_model, tmp_path):
    with (tmp_path / "in").open("w") as file:
        file.write(batch_line("first", {"prompt": "a"}) + "\n")
        file.seek(600 << 20)  # More than the cap, and no disk is used.
        file.write("\n" + batch_line("last", {"prompt": "a"}))
    flags = ["-i", tmp_path / "in", "-o", "-", "--threads", 1, "--num-blocks", 8]
    output = subprocess.check_output([*capped(seconds=30), *command("batch", tiny_model, *flags)])
    errors = {r["custom_id"]: r["error"] for r in map(json.loads, output.splitlines())}
    assert errors.pop(None)["message"] == "line 2: the line is longer than the limit of 64 MiB"
    assert errors == {"first": None, "last": None}
