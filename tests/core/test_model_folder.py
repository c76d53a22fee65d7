"""Model folders as people save them, and folders that point at something else."""

import hashlib
import json
import os
import shutil

import pytest

from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.program import lockstep

INDEX = "model.safetensors.index.json"
SHARD = "parts/é 1.safetensors"
TEXTS = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", INDEX]
TEXTS += ["special_tokens_map.json", "chat_template.jinja"]
TEXTS += ["additional_chat_templates/tool_use.jinja"]


def run(model, *flags, **options):
    prompt = ["--chat", "--prompt", "Hello {{ 1 }}", "--max-tokens", 6, "--prompt-logprobs", 0]
    return lockstep("generate", model, *prompt, "--threads", 1, *flags, **options)


@pytest.fixture(scope="module")
def clean(tiny_model, tmp_path_factory):
    """A folder with every file that is ever read."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("clean") / "model")
    for name in ("parts", "additional_chat_templates"):
        (folder / name).mkdir()
    (folder / "model.safetensors").rename(folder / SHARD)
    settings = {
        INDEX: {"weight_map": {"lm_head.weight": SHARD}},
        "generation_config.json": {"do_sample": False},
        "special_tokens_map.json": {"eos_token": "<|turn|>"},
    }
    for name in TEXTS:
        if name.endswith(".jinja"):
            text = "Café 한글 😀\n" + CHAT_TEMPLATE
        else:
            value = settings.get(name) or json.loads((folder / name).read_bytes())
            text = json.dumps(value, indent=2, ensure_ascii=False)
        (folder / name).write_text(text + "\n", encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def answer(clean):
    return run(clean).stdout


@pytest.fixture
def model(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "mon modèle 모델")


SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "two marks": lambda text: ("\ufeff" + text).encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text[:-1].encode(),
    # In a template, a blank line is part of the prompt.
    "blank lines": lambda text: (
        f"\n{text}".replace("\n", "\n \n") if text[0] == "{" else text
    ).encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them(model, answer, way):
    for name in TEXTS:
        (model / name).write_bytes(SAVED[way]((model / name).read_text(encoding="utf-8")))
    assert run(model).stdout == answer
    mine = (model / "chat_template.jinja").rename(model.parent / "mon gabarit é.jinja")
    assert run(model, "--chat-template", mine).stdout == answer


@pytest.mark.parametrize("name", TEXTS)
def test_a_windows_code_page_is_refused_with_its_line(model, name):
    (model / name).write_bytes('{\r\n"a":\r\n"é"}'.encode("cp1252"))
    stderr = run(model, status=2).stderr
    assert all(words in stderr for words in (name, "line 3", "UTF-8"))


@pytest.mark.parametrize("name", [*TEXTS, SHARD])
def test_what_stands_in_for_a_file_is_named(model, answer, name):
    path, outside = model / name, model.parent / "private" / "file"
    outside.parent.mkdir()
    path.rename(outside)

    def refusal(make):
        make(path)
        stderr = run(model, status=2).stderr
        path.unlink()
        return stderr

    pointer = "version https://git-lfs.github.com/spec/v1\n"
    assert f"{name} is a Git LFS pointer" in refusal(lambda p: p.write_text(pointer))
    page = "<!doctype html>\n<html>"  # What wget saves for a file's address in a browser.
    assert f"{name} is a web page" in refusal(lambda p: p.write_text(page))
    assert f"{name} is not a regular file" in refusal(os.mkfifo)
    for target, words in [
        ("gone", ": No such file"),
        (path.name, ": Too many levels"),
        ("/dev/zero", " is a link to /dev/zero, which is outside"),
        (os.path.relpath(outside, path.parent), f" is a link to {outside}, which is outside"),
    ]:
        assert name + words in refusal(lambda p, target=target: p.symlink_to(target))
    path.symlink_to(outside)
    allowed = {"LOCKSTEP_ALLOW_LINKS_TO": f"/nowhere::{outside.parent}/"}
    assert run(model, env=allowed).stdout == answer


def test_a_linked_subfolder_is_outside_too(model):
    twin = (model / "parts").rename(f"{model} 2")  # Its name starts with the model's.
    (model / "parts").symlink_to(twin)
    assert "outside the model's folder" in run(model, status=2).stderr


def test_links_that_stay_inside_or_lead_into_the_hub_cache(model, answer, tmp_path):
    cache = tmp_path / "hub" / "models--org--tiny"
    snapshot = cache / "snapshots" / "main"
    shutil.copytree(model, snapshot)
    for folder in (cache / "blobs", tmp_path / "hub" / "blobs" / "ab"):
        folder.mkdir(parents=True)

    def move(path, target):
        path.rename(target)
        path.symlink_to(os.path.relpath(target, path.parent))

    move(snapshot / "config.json", cache / "blobs" / "a-mirrors-etag")
    # Newer caches keep one copy of a large file for all their models.
    checksum = hashlib.sha256((model / SHARD).read_bytes()).hexdigest()
    move(snapshot / SHARD, cache / "blobs" / checksum)
    move(cache / "blobs" / checksum, tmp_path / "hub" / "blobs" / "ab" / checksum)
    assert run(snapshot).stdout == answer

    (model / SHARD).unlink()
    (model / SHARD).symlink_to(snapshot / SHARD)
    move(model / "tokenizer.json", model / "parts" / "tokens")
    (tmp_path / "latest").symlink_to(model)
    assert run(tmp_path / "latest").stdout == answer


def test_code_in_a_folder_is_not_run(model, answer, tmp_path):
    ran = tmp_path / "ran"
    (model / "modeling.py").write_text(f"open({str(ran)!r}, 'w')")
    (model / "pytorch_model.bin").write_text(f"cbuiltins\nopen\n(V{ran}\nVw\ntR.")
    config = json.loads((model / "config.json").read_bytes())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling.Model"}
    (model / "config.json").write_text(json.dumps(config))
    assert run(model, "--trust-remote-code").stdout == answer
    for source in ("{% include 'config.json' %}", "{{ ''.__class__.__mro__ }}", "{{ open('x') }}"):
        (model / "chat_template.jinja").write_text(source)
        assert "the chat template" in run(model, status=2).stderr
    (model / INDEX).unlink()
    assert "pickled weights" in run(model, status=2).stderr
    assert not ran.exists()
