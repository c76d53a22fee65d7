"""The program, on a model whose vocabulary is a `tiktoken.model`."""

import re

import pytest

from tests.core.text.kimi import COUNT, encoding, lines, write_kimi
from tests.support.checkpoints import write_llama
from tests.support.mock_hub import MODEL, MockHub
from tests.support.program import batch, batch_line, lockstep


@pytest.fixture
def model(tmp_path):
    return write_kimi(write_llama(tmp_path / "model", vocab_size=COUNT + 256, eos_token_id=...))


def test_structured_output(model):
    pattern = "[你好世界]{4}。[a-z ]{9}"
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 60, "n": 4, "seed": 1}
    body |= {"structured_outputs": {"regex": pattern}, "return_token_ids": True}
    for choice in batch(model, [body])[0]["choices"]:
        assert re.fullmatch(pattern, choice["message"]["content"])
        assert encoding().decode(choice["token_ids"]) == choice["message"]["content"] + "[EOS]"


def test_from_the_hub(model, tmp_path):
    flags = ("--chat", "-p", "你好", "--max-tokens", 4, "--temperature", 0)
    expected = lockstep("generate", model, *flags).stdout
    hub = MockHub(tmp_path / "hub")
    try:
        hub.publish({path.name: path.read_bytes() for path in model.iterdir()})
        for offline in (0, 1):
            env = hub.env(HF_HUB_OFFLINE=offline)
            assert lockstep("generate", MODEL, *flags, env=env).stdout == expected
    finally:
        hub.close()


def test_a_batch_knows_its_vocabulary(model, tmp_path):
    (tmp_path / "in").write_text(batch_line(0, {"prompt": "a", "max_tokens": 1}))

    def resumes():
        stderr = lockstep("batch", model, "-i", tmp_path / "in", "-o", tmp_path / "out").stderr
        return "1 of 1 lines are already finished" in stderr

    assert (resumes(), resumes()) == (False, True)
    write_kimi(model, "\n".join([*lines()[:-1], f"AAECAwQF {COUNT - 1}"]))
    assert not resumes()
