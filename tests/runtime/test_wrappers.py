"""The text model inside a multimodal checkpoint: its settings, and what is left unread."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest

from tests.support import oracle
from tests.support.checkpoints import CHAT_TEMPLATE, save_shards
from tests.support.families import write_family
from tests.support.family_configs import dense, wrappers
from tests.support.mock_hub import MODEL, MockHub
from tests.support.program import PROGRAM, batch, batch_line, lockstep, unlike_ranks

PROMPT = np.random.default_rng(0).integers(3, 400, 50).tolist()
BODY = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 0}
BODY |= {"return_token_ids": True}
GENERATE = ("--chat", "-p", "Hello", "--max-tokens", 4, "--temperature", 0, "--logprobs", 0)
DRAFT_HEADS = ["mtp.layers.0.fc.weight", "model.language_model.layers.4.eh_proj.weight"]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A family's folder, and its tensors."""

    @cache
    def write(family):
        tensors = {}
        return write_family(tmp_path_factory.mktemp(family), family, edit=tensors.update), tensors

    return write


def copy_of(published, family, folder, outer=None, inner=None):
    """With changes to its config, where ... removes a key."""
    shutil.copytree(published(family)[0], folder)
    config = json.loads((folder / "config.json").read_text())
    for place, changes in ((config["text_config"], inner or {}), (config, outer or {})):
        place |= changes
        for key in [key for key, value in changes.items() if value is ...]:
            del place[key]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def answer(model, body=BODY, *flags):
    return batch(model, [body], "--threads", 1, *flags)[0]["choices"][0]


def plan(model):
    return json.loads(lockstep("plan", model, "--device", "cpu", "--json").stdout)


def test_ministral_inside_mistral_3(tmp_path):
    def tie(tensors):
        del tensors["language_model.lm_head.weight"]

    model = write_family(tmp_path, "mistral3", tie, **dense.MINISTRAL3, tie_word_embeddings=True)
    assert oracle.logprob_error(model, answer(model, BODY, "--dtype", "float32")) < 1e-3


@pytest.mark.parametrize("family", wrappers.CONFIGS)
def test_a_config_with_only_architectures(published, tmp_path, family):
    bare = {"model_type": ...}
    model = copy_of(published, family, tmp_path / "m", bare, bare)
    assert answer(model) == answer(published(family)[0])


@pytest.mark.parametrize(
    ("old", "new"),
    [(".layers.", ".blocks."), ("language_model.model.", "language_model.")],
    ids=["as Kimi K2.5 is saved", "without the head's prefix"],
)
def test_other_spellings(published, tmp_path, old, new):
    def respell(tensors):
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)

    assert answer(write_family(tmp_path, "mistral3", respell)) == answer(published("mistral3")[0])


def test_a_text_model_that_kept_its_wrappers_name(tmp_path):
    plain = write_family(tmp_path / "plain", "gemma3")
    config = json.loads((plain / "config.json").read_text())
    expected = answer(plain)
    for kind, head in [("gemma3", "CausalLM"), ("gemma3_text", "ConditionalGeneration")]:
        config |= {"model_type": kind, "architectures": [f"Gemma3For{head}"]}
        (plain / "config.json").write_text(json.dumps(config))
        assert answer(plain) == expected


@pytest.mark.parametrize(
    ("outer", "inner", "words"),
    [
        ({"text_config": ...}, {}, "text_config is required"),
        ({}, {"model_type": "mamba"}, 'text_config.model_type is "mamba"'),
        ({}, {"hidden_act": "mish"}, 'text_config.hidden_act is "mish"'),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "quant_method"),
        ({}, {"rms_norm_eps": float("inf")}, "text_config.rms_norm_eps is Infinity"),
    ],
)
def test_refusals(published, tmp_path, outer, inner, words):
    model = copy_of(published, "mistral3", tmp_path / "m", outer, inner)
    assert words in lockstep("plan", model, status=2).stderr


def test_the_outer_config_speaks_first(published, tmp_path):
    def size(case, outer, inner):
        model = copy_of(published, "qwen3_vl", tmp_path / case, outer, inner)
        return plan(model)["ranks"][0]["weight_bytes"]

    half, tied = {"dtype": "bfloat16"}, {"tie_word_embeddings": True}
    untied = size("outer type", half, {"dtype": "float32"})
    assert size("inner type", {"dtype": None}, half) == untied < size("no type", {}, {})
    assert size("outer tie", half | tied, {"tie_word_embeddings": False}) == untied - 419 * 96 * 2
    assert size("inner tie", half, tied) == untied - 419 * 96 * 2


@pytest.mark.parametrize("outer", [False, True])
def test_generation_settings_without_their_own_file(published, tmp_path, outer):
    from transformers import GenerationConfig

    tokens = answer(published("qwen3_vl")[0])["token_ids"]
    inner = {"eos_token_id": tokens[2], "do_sample": False}
    ends = {"eos_token_id": [tokens[1]] if outer else None}
    model = copy_of(published, "qwen3_vl", tmp_path / "m", ends, inner)
    theirs = GenerationConfig.from_model_config(json.loads((model / "config.json").read_text()))
    (end,) = np.ravel(theirs.eos_token_id)
    assert (
        answer(model, BODY | {"temperature": None})["token_ids"] == tokens[: tokens.index(end) + 1]
    )


def sharded(published, family, folder):
    """What the text model needs is in one shard, and each other tensor in one of three more."""
    tensors = published(family)[1] | dict.fromkeys(DRAFT_HEADS, np.ones((2, 2)))
    shards = {}
    for index, (name, values) in enumerate(tensors.items()):
        needed = re.search("language_model|lm_head", name) and name not in DRAFT_HEADS
        needed = needed and not re.search(r"layers\.[23]\.self_attn\.k_", name)
        file = "text" if needed else f"other-{index % 3}"
        shards.setdefault(f"{file}.safetensors", {})[name] = values
    save_shards(shutil.copytree(published(family)[0], folder), shards)
    return folder


@pytest.mark.parametrize("family", wrappers.CONFIGS)
def test_other_shards_are_neither_fetched_nor_needed(published, tmp_path, family):
    expected = lockstep("generate", published(family)[0], *GENERATE).stdout
    model = sharded(published, family, tmp_path / "m")
    # Mistral Small 3.1 has its template only in its processor's file.
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    (model / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    hub = MockHub(tmp_path / "hub")
    try:
        hub.publish({path.name: path.read_bytes() for path in model.iterdir()})
        for offline in (0, 1):
            env = hub.env(HF_HUB_OFFLINE=offline)
            assert lockstep("generate", MODEL, *GENERATE, env=env).stdout == expected
    finally:
        hub.close()
    fetched = {seen.file for seen in hub.downloads() if seen.file.endswith(".safetensors")}
    assert fetched == {"text.safetensors"}


def test_a_batch_knows_only_the_text_model(published, tmp_path):
    model = sharded(published, "gemma4-wrapped", tmp_path / "m")
    (tmp_path / "in").write_text(batch_line(0, BODY))
    files = ("-i", tmp_path / "in", "-o", tmp_path / "out")
    lockstep("batch", model, *files)
    (model / "other-0.safetensors").unlink()
    (model / "other-1.safetensors").write_text("damaged")
    assert "1 of 1 lines are already finished" in lockstep("batch", model, *files).stderr
    (model / "text.safetensors").unlink()
    assert "text.safetensors is missing" in lockstep("batch", model, *files, status=2).stderr


@pytest.mark.parametrize(("part", "status"), [("visual", 0), ("layers.1.mlp.up_proj", 2)])
def test_ranks_compare_only_the_text_model(published, tmp_path, part, status):
    def change(tensors):
        tensors |= {name: -values for name, values in tensors.items() if part in name}

    models = published("qwen3_vl")[0], write_family(tmp_path, "qwen3_vl", change)
    result = unlike_ranks(*([PROGRAM, "generate", model, *GENERATE] for model in models))
    assert (result.returncode, "different model" in result.stderr) == (status, status == 2)


GEMMA3_27B = {"head_dim": 128, "hidden_size": 5376, "intermediate_size": 21504}
GEMMA3_27B |= {"num_attention_heads": 32, "num_hidden_layers": 62, "num_key_value_heads": 16}
GEMMA3_4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
MISTRAL_24B = {"model_type": "mistral", "head_dim": 128, "hidden_size": 5120, "vocab_size": 131072}
MISTRAL_24B |= {"intermediate_size": 32768, "num_hidden_layers": 40, "sliding_window": None}
QWEN_8B = {"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
QWEN_8B |= {"max_position_embeddings": 262144, "rope_theta": 5e6}


@pytest.mark.parametrize(
    ("model_type", "text"),
    [
        ("gemma3", GEMMA3_4B),
        ("gemma3", GEMMA3_27B),
        ("mistral3", MISTRAL_24B),
        ("mistral3", {"model_type": "ministral3"}),
        ("qwen3_vl", QWEN_8B),
        ("gemma4", {}),
    ],
)
def test_plan_at_full_size_where_defaults_are_left_out(tmp_path, model_type, text):
    import torch
    from transformers import AutoConfig, AutoModel

    config = {"model_type": model_type, "torch_dtype": "bfloat16", "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = AutoConfig.from_pretrained(tmp_path).text_config
    with torch.device("meta"):
        count = AutoModel.from_config(settings).num_parameters()
    if not model_type.startswith("gemma"):
        count += settings.vocab_size * settings.hidden_size
    assert plan(tmp_path)["ranks"][0]["weight_bytes"] == pytest.approx(2 * count, rel=1e-3)
