"""What vLLM's users have written must work here.

LOCKSTEP_RECIPES names a checkout of github.com/vllm-project/recipes, and LOCKSTEP_VLLM one of
vLLM, or its unpacked source package. `-s` shows why each refused line was refused.
"""

import ast
import collections
import contextlib
import functools
import itertools
import json
import math
import os
import re
import shlex
import time
from pathlib import Path

import pytest

from tests.launch.vllm_flags import table
from tests.monitoring.prometheus import prometheus
from tests.support.checkpoints import CHAT_TEMPLATE, write_llama
from tests.support.mtp import WithHead
from tests.support.program import started
from tests.support.server import Server, wait_for

SERVE = re.compile(r"^[ \t]*(?:\w+=\S+[ \t]+)*vllm serve\b", re.MULTILINE)
# What a line may need that is no fault of the flags. It then does not count, accepted or not.
OUT_OF_SCOPE = {
    "another kind of device": r"(?i)rocm|aiter|flydsl|ascend",
    "images or sound": r"--omni|--deploy-config|--num-gpus|_ocr:",
}
# Kinds of line that are also counted apart, each as the first kind that it matches.
KINDS = {
    "speculation": r"--speculative.config",
    "replicas, stages or nodes": r"(--(data|pipeline).parallel.size|-dp|-pp|--nnodes)[ =](?!1\b)",
    "adapters, or a cache elsewhere": r"--enable.lora|--kv.transfer|--kv.offloading",
    "plain": "",
}


def given_folder(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} names no folder")
    return Path(os.environ[variable])


def expand(text, before):
    """Gives each shell variable its default, or what the page last set it to."""
    known = dict(re.findall(r"""\b([A-Z_]+)=["']?([\w.-]+)""", before))
    return re.sub(r"\$\{?(\w+)(?::-([^}]*))?\}?", lambda m: m[2] or known.get(m[1], m[0]), text)


def command_at(page, start):
    """The words of the command, which may go on after a backslash or inside quotes."""
    text = ""
    for line in page[start:].splitlines():
        text += line.rstrip() + "\n"
        if not text.endswith("\\\n"):
            try:
                words = shlex.split(expand(text, page[:start]).replace("\\\n", " "), comments=True)
            except ValueError:
                continue
            ends = [i for i, word in enumerate(words) if re.fullmatch(r"&+|\||2?>.*|```", word)]
            return [word for word in words[: min(ends, default=len(words))] if word != "..."]
    raise AssertionError(f"the command does not end: {text[:200]}")


def with_own_files(words, folder):
    """Drops the model's name, and puts in the files and the length that the reader is to give."""
    flags = words[1:] if words and not words[0].startswith("-") else words
    ours = {"--chat-template": "chat.jinja", "--config": "empty.yaml", "--model": "."}
    given = {"$MAX_MODEL_LEN": "4096", "<n_of_tokens>": "4096", "$HEAD_ADDR": "127.0.0.1"}
    # A draft model is replaced as the main one is.
    drafter = f'"model": {json.dumps(str(folder))}'
    flags = [re.sub(r'"model": ?("[^"]*"|<\w+>)', drafter, given.get(word, word)) for word in flags]
    pairs = zip(["", *flags], flags, strict=False)
    return tuple(str(folder / ours[flag]) if flag in ours else word for flag, word in pairs)


def refusal(model, flags):
    """The error, or None once it serves. A job's other nodes are started too."""
    words = ["serve", *flags, "--model", model, "--host", "127.0.0.1", "--port", 0, "--threads", 1]
    values = dict(itertools.pairwise(flags))
    replicas = int(values.get("-dp") or values.get("--data-parallel-size") or 1)
    ready = r"serving \d+ replica" if replicas > 1 else r"serving .* at http"
    offline = {"HF_HUB_OFFLINE": "1"}
    with contextlib.ExitStack() as stack:
        for node in range(1, int(values.get("--nnodes", 1))):
            stack.callback(
                stack.enter_context(started(*words, "--node-rank", node, env=offline)).kill
            )
        process = stack.enter_context(started(*words, env=offline))
        for line in process.stderr:
            if re.search(ready, line):
                process.kill()
                return None
            if "error: " in line:
                return line.partition("error: ")[2].strip()
    return "no error, and no server"


def first_match(signs, words):
    return next((name for name, sign in signs.items() if re.search(sign, " ".join(words))), None)


def test_most_of_the_recipes_serve_a_tiny_model(tmp_path):
    recipes = given_folder("LOCKSTEP_RECIPES")
    pages = [path.read_text() for path in recipes.rglob("*") if path.suffix in (".md", ".yaml")]
    lines = [command_at(page, found.end()) for page in pages for found in SERVE.finditer(page)]
    sizes = {"num_attention_heads": 16, "intermediate_size": 128, "hidden_size": 128}
    sizes["max_position_embeddings"] = 1 << 24
    llama = write_llama(tmp_path / "llama", **sizes, num_hidden_layers=2)
    with_head = WithHead(tmp_path, "glm4_moe", **sizes).folder
    (llama / "chat.jinja").write_text(CHAT_TEMPLATE)
    (llama / "empty.yaml").touch()

    left_out, counted, accepted, refused = (collections.Counter() for _ in range(4))
    once = functools.cache(refusal)
    for words in lines:
        if need := first_match(OUT_OF_SCOPE, words):
            left_out[need] += 1
            continue
        kind = first_match(KINDS, words)
        model = with_head if kind == "speculation" and "mtp" in " ".join(words) else llama
        counted[kind] += 1
        if error := once(model, with_own_files(words, llama)):
            refused[f"{kind}: {error[:100]}"] += 1
        else:
            accepted[kind] += 1

    print(f"\n{len(lines)} lines; left out: {dict(left_out)}")
    print("\n".join(f"{kind}: {accepted[kind]} of {counted[kind]}" for kind in KINDS))
    print(f"{accepted.total()} of {counted.total()} are accepted. The others:")
    print("\n".join(f"{count:4} {error}" for error, count in refused.most_common()))
    assert counted["plain"] > 200
    assert accepted["plain"] >= 0.9 * counted["plain"]
    assert accepted.total() >= 0.85 * counted.total()


def test_every_flag_of_vllms_is_in_the_table():
    package = given_folder("LOCKSTEP_VLLM") / "vllm"
    sources = [package / "engine/arg_utils.py", package / "entrypoints/common/cli_args.py"]
    theirs = set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source.read_text()))):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
            theirs |= {arg.value for arg in node.args if isinstance(arg, ast.Constant)}
        if isinstance(node, ast.ClassDef) and node.name.endswith("FrontendArgs"):
            fields = (field.target.id for field in node.body if isinstance(field, ast.AnnAssign))
            theirs |= {"--" + field.replace("_", "-") for field in fields}
    theirs = {name for name in theirs if name.startswith("-")}
    assert len(theirs) > 250
    assert theirs - {name for flag in table() for name in (flag.name, flag.short_name)} == set()


def queries(node):
    if isinstance(node, dict) and node.get("expr"):
        yield node["expr"]
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from queries(child)


def test_every_panel_of_vllms_grafana_boards_has_data(tiny_model, tmp_path):
    examples = given_folder("LOCKSTEP_VLLM") / "examples"
    boards = [
        path for path in examples.rglob("*.json") if "grafana" in str(path.relative_to(examples))
    ]
    expressions = [each for board in boards for each in queries(json.loads(board.read_text()))]
    assert len(expressions) > 30

    flags = ["--metrics-prefix", "vllm:", "--served-model-name", "tiny"]
    with Server(tiny_model, *flags) as server, prometheus(tmp_path, server.port) as store:

        def scraped_under_load():
            server.complete(prompt="Hello", max_tokens=8, ignore_eos=True)
            time.sleep(0.2)
            return store.query("changes(vllm:generation_tokens_total[5m]) >= 3")

        wait_for(scraped_under_load)
        assert store.api("label/model_name/values") == ["tiny"]
        for expression in expressions:
            query = re.sub(r"\$(model_name|Deployment_id)", "tiny", expression)
            values = store.query(re.sub(r"\$__\w+", "5m", query))
            assert values, expression
            assert all(map(math.isfinite, values)), expression
    print(f"\n{len(expressions)} queries of {len(boards)} boards")
