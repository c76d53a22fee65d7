"""The flags that replace a part of a model's folder. Each must act as that edit of the folder."""

import json
import shutil

import pytest

from tests.support.checkpoints import TINY_LLAMA, write_llama, write_tokenizer
from tests.support.families import write_family
from tests.support.mock_hub import MODEL, MockHub
from tests.support.program import batch, batch_line, lockstep

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
BASE = {"rope_type": "default", "rope_theta": 500.0}
SCORED = ["-p", "The quick brown fox", "--temperature", 0, "--max-tokens", 4, "--logprobs", 1]
BODY = {"prompt": "Hello", "seed": 1, "ignore_eos": True}


def generate(model, *flags, **options):
    return lockstep("generate", model, *SCORED, "--threads", 1, *flags, **options)


def texts(model, bodies, *flags):
    return [reply["choices"][0]["text"] for reply in batch(model, bodies, "--threads", 1, *flags)]


def with_settings(model, folder, **settings):
    shutil.copytree(model, folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("stored", "overrides", "edited"),
    [
        ({}, {"rms_norm_eps": 0.1}, {"rms_norm_eps": 0.1}),
        ({"rope_scaling": YARN}, {"rope_scaling": None}, {}),
        ({"rope_scaling": YARN}, {"rope_parameters": BASE}, {"rope_theta": 500.0}),
        ({"rope_parameters": BASE}, {"rope_theta": 90.0}, {"rope_theta": 90.0}),
        ({"rope_parameters": BASE}, {"rope_scaling": YARN}, {"rope_parameters": BASE | YARN}),
        ({"rope_parameters": BASE}, {"rope_parameters": YARN}, {"rope_parameters": BASE | YARN}),
    ],
)
def test_hf_overrides(tmp_path, stored, overrides, edited):
    model = write_llama(tmp_path / "stored", **stored)
    answer = generate(model, "--hf-overrides", json.dumps(overrides), "-tp", 2).stdout
    assert answer == generate(write_llama(tmp_path / "edited", **edited)).stdout
    assert answer != generate(model).stdout


def test_a_new_base_leaves_the_windowed_layers_alone(tmp_path):
    def write(name, base):
        full = {"rope_type": "proportional", "rope_theta": base, "partial_rotary_factor": 0.25}
        layers = {"full_attention": full, "sliding_attention": BASE}
        return write_family(tmp_path / name, "gemma4", rope_parameters=layers)

    model = write("stored", 1e6)
    answer = generate(model, "--hf-overrides.rope_theta", 9).stdout
    assert answer == generate(write("edited", 9)).stdout != generate(model).stdout


def test_a_nested_config_is_merged(tmp_path):
    wrapper = {"model_type": "mistral3", "text_config": TINY_LLAMA | {"model_type": "mistral"}}
    (tmp_path / "config.json").write_text(json.dumps(wrapper))
    flag = "--hf-overrides.text_config.max_position_embeddings"
    result = json.loads(lockstep("plan", tmp_path, "--json", flag, 99).stdout)
    assert (result["max_model_len"], result["ranks"][0]["mlp_width"]) == (99, 300)
    assert "with --hf-overrides" in lockstep("plan", tmp_path, flag, "many", status=2).stderr


def test_the_source_of_the_sampling_defaults(tiny_model, tmp_path):
    settings = {"temperature": 0.5, "top_k": 3, "frequency_penalty": 1.5}
    opinionated = with_settings(tiny_model, tmp_path / "a", **settings)
    greedy = with_settings(tiny_model, tmp_path / "b", do_sample=False)
    plain, chosen = texts(tiny_model, [BODY, BODY | settings])
    assert plain != chosen
    assert texts(opinionated, [BODY]) == [chosen]
    assert texts(opinionated, [BODY], "--generation-config", "vllm") == [plain]
    assert texts(greedy, [BODY], "--generation-config", opinionated) == [chosen]
    assert texts(greedy, [BODY], "--override-generation-config", json.dumps(settings)) == [chosen]


def test_the_users_max_new_tokens_bounds_every_request(tiny_model):
    bodies = [BODY, BODY | {"max_tokens": 3}, BODY | {"max_tokens": 100_000}]
    replies = batch(tiny_model, bodies, "--override-generation-config.max_new_tokens", 20)
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [20, 3, 20]


def test_bad_sampling_defaults_are_named_at_the_start(tiny_model):
    flag = "--override-generation-config"
    assert f"{flag}, top_p is 7" in generate(tiny_model, f"{flag}.top_p", 7, status=2).stderr
    assert "sets max_tokens, which is not" in generate(tiny_model, f"{flag}.max_tokens", 7).stderr
    error = generate(tiny_model, "--generation-config", "vlm", status=2).stderr
    assert "use auto, vllm, or a folder" in error


def test_a_seed_makes_a_run_repeat_itself(tiny_model):
    bodies = [{"prompt": "Hello"}, {"prompt": "Hello"}, BODY]
    first, again, other = (texts(tiny_model, bodies, "--seed", seed) for seed in (0, 0, -5))
    assert first == again
    assert len({*first[:2], *other[:2]}) == 4
    assert first[2] == other[2]


def test_a_tokenizer_from_a_folder_or_the_hub(tiny_model, tmp_path):
    bare, alone = shutil.copytree(tiny_model, tmp_path / "bare"), tmp_path / "alone"
    (bare / "tokenizer.json").unlink()
    alone.mkdir()
    write_tokenizer(alone, 300)
    edited = shutil.copytree(alone, shutil.copytree(bare, tmp_path / "edited"), dirs_exist_ok=True)
    answer = generate(edited).stdout
    assert generate(bare, "--tokenizer", alone).stdout == answer != generate(tiny_model).stdout
    assert "--tokenizer: " in generate(bare, "--tokenizer", tmp_path / "no", status=2).stderr

    hub = MockHub(tmp_path / "hub")
    try:
        hub.publish({path.name: path.read_bytes() for path in alone.iterdir()}, "words")
        hub.publish({path.name: path.read_bytes() for path in bare.iterdir()})
        flags = ["--tokenizer-revision", "words", "--download-dir", tmp_path / "downloads"]
        assert generate(MODEL, *flags, env=hub.env(), processes=2).stdout == answer
        assert generate(MODEL, *flags, env=hub.env(HF_HUB_OFFLINE=1)).stdout == answer
        assert list(tmp_path.glob("downloads/models--org--tiny/snapshots/*/model.safetensors"))
        assert not list(hub.cache.glob("models--*"))
    finally:
        hub.close()


@pytest.mark.parametrize(("word", "blocks", "length"), [("auto", 5, 80), ("-1", 600, 8192)])
def test_the_context_that_the_cache_holds(tiny_model, word, blocks, length):
    flags = ["--max-model-len", word, "--block-size", 16, "--num-blocks", blocks]
    result = json.loads(lockstep("plan", tiny_model, "--json", *flags).stdout)
    assert result["max_model_len"] == length
    (rank,) = result["ranks"]
    assert rank["cache_bytes_per_context"] == length * rank["cache_bytes_per_token"]
    log = generate(tiny_model, *flags).stderr
    assert f"auto is {length} tokens" in log
    assert "too few" not in log


@pytest.mark.parametrize(
    "flag",
    [
        "--hf-overrides.eos_token_id=7",
        "--override-generation-config.top_k=2",
        "--generation-config=vllm",
        "--default-chat-template-kwargs.brief=true",
    ],
)
def test_a_batch_is_made_again_under_another_override(tiny_model, tmp_path, flag):
    (tmp_path / "in").write_text(batch_line("a", BODY))
    run = ["batch", tiny_model, "-i", tmp_path / "in", "-o", tmp_path / "out", "--threads", 1]
    lockstep(*run)
    assert "already finished" not in lockstep(*run, flag).stderr
    assert "already finished" in lockstep(*run, flag).stderr
