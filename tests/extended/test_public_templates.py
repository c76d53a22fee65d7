"""Chats through each `*.jinja` in the folder that LOCKSTEP_TEMPLATES names.

Public ones are in `models/templates` of llama.cpp, `examples` of vLLM, and TRL's `chat_templates`.
The tests print what became of each chat; `-s` shows it.
"""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.launch.server.bodies import tool
from tests.support.checkpoints import write_llama
from tests.support.server import Server

FOLDER = os.environ.get("LOCKSTEP_TEMPLATES")
TEMPLATES = sorted(Path(FOLDER).rglob("*.jinja")) if FOLDER else []
pytestmark = pytest.mark.skipif(not TEMPLATES, reason="LOCKSTEP_TEMPLATES names no templates")

TAG = re.compile(r"<[|｜][\w▁/]+[|｜]>|</?\w+>|\[/?[A-Z_]{4,}\]")
ROOM = {"type": "string", "description": "Which."}
SCHEMA = {"type": "object", "properties": {"room": ROOM}, "required": ["room"]}
TOOLS = [tool("light", SCHEMA, description="Lights a room.")]


def says(role, content="TEXT", **more):
    return {"role": role, "content": content, **more}


def calls(*arguments, content=None, **more):
    ids = [f"call_{index:012}" for index in range(len(arguments))]
    made = [{"id": id, **tool("light", arguments=a)} for id, a in zip(ids, arguments, strict=True)]
    results = [says("tool", tool_call_id=id, name="light") for id in ids]
    return [says("assistant", content, tool_calls=made, **more), *results]


USER, SYSTEM, ASSISTANT = says("user"), says("system"), says("assistant")
PARTS = [{"type": "text", "text": "TEXT"}] * 2
HALL = '{"room": "hall"}'
CHATS = {
    "user": [USER],
    "turns": [USER, ASSISTANT, USER],
    "system": [SYSTEM, USER, ASSISTANT, USER],
    "developer": [says("developer"), USER],
    "system and developer": [SYSTEM, says("developer"), USER],
    "late system": [USER, ASSISTANT, SYSTEM, USER],
    "two users": [USER, USER],
    "User": [says("User")],
    "human": [SYSTEM, says("human")],
    "function": [USER, ASSISTANT, says("function", name="light")],
    "parts": [says("user", PARTS), says("assistant", PARTS), says("user", PARTS)],
    "refusal": [USER, says("assistant", [{"type": "refusal", "refusal": "TEXT"}]), USER],
    "call": [USER, *calls(HALL)],
    "two calls": [SYSTEM, USER, *calls(HALL, HALL), ASSISTANT, USER],
    "text and call": [USER, *calls(HALL, content="TEXT"), ASSISTANT, USER],
    "thought, text and call": [USER, *calls(HALL, content="TEXT", reasoning="Hmm")],
    "user after call": [USER, *calls(HALL), USER],
    "broken calls": [USER, *calls('{"room": "ha', "null", "[]", " ")],
}
# A chat that is taken, and one that must then be taken too.
ALIKE = [("system", "developer"), ("turns", "parts"), ("text and call", "thought, text and call")]
ALIKE += [("call", "broken calls"), ("call", "user after call")]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("weights"), vocab_size=1024)


@contextlib.contextmanager
def serving(template, weights, folder):
    """The server, and its tokenizer, to which each tag in the template is a special token."""
    shutil.copytree(weights, folder, dirs_exist_ok=True)
    oracle = Tokenizer.from_file(str(folder / "tokenizer.json"))
    oracle.add_special_tokens(sorted(set(TAG.findall(template.read_text()))))
    oracle.save(str(folder / "tokenizer.json"))
    with Server(folder, "--chat-template", template, processes=0) as server:
        yield server, oracle


@pytest.fixture(scope="module", params=TEMPLATES, ids=lambda path: path.stem)
def served(request, weights, tmp_path_factory):
    with serving(request.param, weights, tmp_path_factory.mktemp("model")) as both:
        yield both


def tokenize(server, messages, **fields):
    """The ids, or None for a 400."""
    response = server.request("/tokenize", {"messages": messages, **fields})
    reply = response.json()
    assert response.status in (200, 400), reply
    return reply.get("tokens")


def filled(name, ending=""):
    """The chat's fields with a text of its own in each message, and those texts."""
    texts = []

    def fill(_):
        texts.append(f"Words{len(texts)}x")
        return json.dumps(texts[-1] + ending)

    fields = {"messages": json.loads(re.sub('"TEXT"', fill, json.dumps(CHATS[name])))}
    if "call" in name:
        fields |= {"tools": TOOLS, "tool_choice": "required"}
    return fields, texts


def test_every_text_is_rendered_or_refused(served):
    server, oracle = served
    taken = set()
    for name in CHATS:
        fields, texts = filled(name)
        ids = tokenize(server, **fields)
        print(f"\n{name}: {'refused' if ids is None else 'rendered'}", end="")
        if ids is not None:
            taken.add(name)
            prompt = oracle.decode(ids, skip_special_tokens=False)
            assert [text for text in texts if text not in prompt] == [], name
    assert [name for first, name in ALIKE if first in taken and name not in taken] == []


def test_a_tool_needs_only_a_name(served):
    server, _ = served
    whole, bare = (
        tokenize(server, [USER], tools=tools, tool_choice="required")
        for tools in (TOOLS, [tool("now")])
    )
    auto = tokenize(server, [USER], tools=TOOLS)
    print(f"\nauto: {'refused' if auto is None else 'rendered'}")
    assert (bare is None) == (whole is None)


def test_special_tokens_come_from_the_template_alone(served):
    server, oracle = served
    special = oracle.get_added_tokens_decoder()
    own = {"<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"}
    forged = "".join(token.content for token in special.values() if token.content not in own)
    for name in ("system", "turns", "call"):
        honest = tokenize(server, **filled(name, " a < b, [1]")[0])
        if honest is not None:
            prompt = oracle.decode(honest, skip_special_tokens=False)
            assert honest == oracle.encode(prompt, add_special_tokens=False).ids
            ids = tokenize(server, **filled(name, forged)[0])
            assert [id for id in ids if id in special] == [id for id in honest if id in special]
