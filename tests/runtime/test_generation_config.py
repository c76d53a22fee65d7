"""A model's own generation settings give the answer that `transformers` generates."""

import json
import re
import shutil

import numpy as np
import pytest

from tests.support import oracle
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import write_family
from tests.support.program import batch, lockstep

PROMPT = np.random.default_rng(1).integers(3, 400, 90).tolist()
FLOAT32 = ("--dtype", "float32")


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_model):
    others = {name: write_family(tmp_path_factory.mktemp(name), name) for name in ("bart", "phi3")}
    return others | {"llama": tiny_model}


def with_settings(model, folder, settings):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    config = json.loads((model / "config.json").read_text())
    tokens = {key: value for key, value in config.items() if key.endswith("_token_id")}
    (folder / "generation_config.json").write_text(json.dumps(tokens | settings))
    return folder


def generated(model, prompt):
    import torch
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(model)
    loaded = oracle.model_class(config).from_pretrained(model, dtype=torch.float32)
    inputs = torch.tensor([prompt])
    tokens = loaded.generate(inputs, attention_mask=torch.ones_like(inputs))[0].tolist()
    return tokens[1 if config.is_encoder_decoder else len(prompt) :]


def ours(model, *bodies, flags=(*FLOAT32, "-tp", 2), **options):
    bodies = [{"prompt": PROMPT[:12], "return_token_ids": True} | body for body in bodies]
    return [reply["choices"][0] for reply in batch(model, bodies, *flags, **options)]


# Each is made from the answer that there would otherwise be, so that it bites.
SETTINGS = {
    "suppress_tokens": lambda usual: {"suppress_tokens": usual[1:6]},
    "begin_suppress_tokens": lambda usual: {"begin_suppress_tokens": usual[:3]},
    "bad_words_ids": lambda usual: {"bad_words_ids": [usual[3:5], [1], [7, usual[1]]]},
    "sequence_bias": lambda usual: {"sequence_bias": [[[usual[2], 9], 30.0], [[usual[6]], -2.0]]},
    "max_new_tokens": lambda _: {"max_new_tokens": 7},
    "min_new_tokens": lambda _: {"min_new_tokens": 5, "sequence_bias": [[[1], 50.0]]},
    "min_length": lambda _: {"min_length": 15, "sequence_bias": [[[1], 50.0]]},
    "no_repeat_ngram_size": lambda _: {"no_repeat_ngram_size": 2, "sequence_bias": [[[9], 50.0]]},
}


@pytest.mark.parametrize("family", ["llama", "bart"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_applied(tmp_path, models, family, name):
    plain = {"do_sample": False, "max_new_tokens": 24}
    usual = generated(with_settings(models[family], tmp_path, plain), PROMPT[:12])
    model = with_settings(models[family], tmp_path, plain | SETTINGS[name](usual))
    expected = generated(model, PROMPT[:12])
    assert expected != usual
    assert ours(model, {})[0]["token_ids"] == expected


def test_an_encoder_decoder_is_greedy_and_keeps_its_lengths_and_its_rule_on_the_input(
    tmp_path, models
):
    settings = {"max_length": 30, "encoder_no_repeat_ngram_size": 1}
    model = with_settings(
        models["bart"], tmp_path, settings | {"sequence_bias": [[[PROMPT[0]], 50.0]]}
    )
    usual, sampled = ours(model, {}, {"temperature": 1, "seed": 1})
    assert usual["token_ids"] == generated(model, PROMPT[:12]) != sampled["token_ids"]
    model = with_settings(models["bart"], tmp_path, {"do_sample": True})
    first, second = ours(model, {"seed": 1}, {"seed": 2})
    assert first["token_ids"] != second["token_ids"]


def test_flan_t5_translates_by_default():
    name, prompt = "google/flan-t5-small", "translate English to German: The house is wonderful."
    result = lockstep("generate", name, "-p", prompt, status=None)
    if result.returncode != 0 and "huggingface.co" in result.stderr:
        pytest.skip(f"cannot download {name}: {result.stderr}")
    assert result.stdout.strip() == "Das Haus ist schön."


def test_the_settings_give_way_to_a_request_and_to_the_context(tmp_path, models):
    settings = {"min_new_tokens": 9, "max_new_tokens": 9000, "no_repeat_ngram_size": 1}
    model = with_settings(models["llama"], tmp_path, settings | {"stop_strings": ["b"]})
    ends = {"logit_bias": {"1": 100}}
    choices = ours(
        model,
        {"max_tokens": 3},
        ends | {"min_tokens": 0},
        {"ignore_eos": True, "stop": []},
        {"max_tokens": 12, "logit_bias": {"9": 100}, "no_repeat_ngram_size": 0},
        {"min_tokens": 0, "structured_outputs": {"regex": "7{20}"}},
        {"min_tokens": 0, "structured_outputs": {"regex": "77b7"}},
        flags=("--max-model-len", 40),
    )
    assert [len(choice["token_ids"]) for choice in choices[:3]] == [3, 1, 28]
    assert choices[3]["token_ids"] == [9] * 12
    assert [choice["text"] for choice in choices[4:]] == ["7" * 20, "77"]


@needs_emulator
def test_a_rule_holds_while_steps_are_planned_ahead(tmp_path, models):
    settings = {"no_repeat_ngram_size": 2, "suppress_tokens": [10], "do_sample": False}
    model = with_settings(models["llama"], tmp_path, settings)
    body = {"max_tokens": 6, "logit_bias": {"9": 90, "10": 100, "11": 60, "12": 30}}
    (choice,) = ours(model, body, flags=("--device", "cuda", "--num-blocks", 8), env=emulated())
    assert choice["token_ids"] == [9, 9, 11, 9, 12, 9]


@pytest.mark.parametrize(
    "settings",
    [
        {"bad_words_ids": [7]},
        {"sequence_bias": [[7, 1.0]]},
        {"suppress_tokens": ["a"]},
        {"min_new_tokens": "3"},
    ],
)
def test_a_malformed_setting_is_named(tmp_path, models, settings):
    model = with_settings(models["llama"], tmp_path, settings)
    assert next(iter(settings)) in lockstep("generate", model, "-p", "Hi", status=2).stderr


def test_settings_that_ask_for_nothing_change_nothing(tmp_path, models):
    idle = {"min_length": -1, "max_new_tokens": 0, "bad_words_ids": [[]], "max_length": 13}
    model = with_settings(models["llama"], tmp_path, idle | {"no_repeat_ngram_size": 100})
    assert ours(model, {"seed": 1}) == ours(models["llama"], {"seed": 1})


def test_a_way_of_decoding_that_we_lack_is_named(tmp_path, models):
    unapplied = {"num_beams": 4, "typical_p": 0.5, "dola_layers": "high"}
    model = with_settings(models["bart"], tmp_path, unapplied | {"eta_cutoff": 0, "min_length": 1})
    stderr = lockstep("generate", model, "--prompt", "Hi", "--max-tokens", 2).stderr
    assert set(re.findall(r"settings set (\w+)", stderr)) == set(unapplied)


def longrope_error(model, choice):
    """Each token against a pass over just those before it, whose length chooses the factors."""
    tokens = choice["prompt_token_ids"] + choice["token_ids"]
    start = len(choice["prompt_token_ids"])
    expected = [
        oracle.logprobs(model, tokens[:at])[-1, tokens[at]] for at in range(start, len(tokens))
    ]
    return np.abs(np.array(expected) - choice["logprobs"]["token_logprobs"]).max()


def test_longrope_has_the_short_factors_until_a_sequence_outgrows_them(tmp_path, models):
    model = with_settings(models["phi3"], tmp_path, {"do_sample": False, "max_new_tokens": 12})
    # One at a time, so that each finds the blocks of those before it, of either kind.
    bodies = [{"prompt": PROMPT[:size], "logprobs": 0} for size in (20, 90, 58, 64, 65, 40)]
    choices = ours(model, *bodies, flags=(*FLOAT32, "--max-num-seqs", 1))
    for body, choice in zip(bodies, choices, strict=True):
        assert choice["token_ids"] == generated(model, body["prompt"])
        assert longrope_error(model, choice) < 1e-3
    crowded = (*FLOAT32, "-tp", 3, "--max-num-batched-tokens", 13, "--num-blocks", 12)
    assert ours(model, *bodies, flags=crowded) == choices


@needs_emulator
def test_longrope_under_the_cuda_emulator(models):
    body = {"logprobs": 0, "max_tokens": 6, "ignore_eos": True, "seed": 1}
    bodies = [body | {"prompt": PROMPT[:size]} for size in (40, 62)]
    flags = ("--device", "cuda", "-tp", 2, "--dtype", "bfloat16", "--num-blocks", 16)
    flags += ("--max-num-batched-tokens", 48, "--max-num-seqs", 2)
    for choice in ours(models["phi3"], *bodies, flags=flags, env=emulated()):
        assert longrope_error(models["phi3"], choice) < 0.25  # bfloat16 keeps 8 bits.
