"""Drafts from a smaller model."""

import json

import pytest

from tests.runtime.test_families import PROMPT, choices, request
from tests.support.checkpoints import write_llama
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import write_family
from tests.support.loras import modules_flag, write_lora
from tests.support.program import lockstep
from tests.support.server import Server

NO_DRAFTS = ("--speculative-config", '{"method": "none"}')
ADMIN = ("--admin-key", "secret")
SAMPLING = {"temperature": 1, "top_k": 50, "top_p": 0.95, "seed": 3, "ignore_eos": True}
SAMPLING |= {"repetition_penalty": 1.2, "frequency_penalty": -0.3, "logit_bias": {"7": 3}}


def drafted_by(model, **keys):
    config = {"model": str(model), "num_speculative_tokens": 3, "adaptive": False} | keys
    return "--speculative-config", json.dumps(config)


def drafted_and_accepted(server):
    return [server.metric(f"spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")]


def as_admin(server, path, status=200, **body):
    response = server.request(path, body, {"Authorization": "Bearer secret"})
    text = response.read().decode()
    assert response.status == status, text
    return text


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """Unlike `tiny_model` in every size. It has too few heads for 3 ranks, and a short context."""
    sizes = {"hidden_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 24}
    sizes |= {"num_hidden_layers": 3, "vocab_size": 448, "max_position_embeddings": 100}
    return write_llama(tmp_path_factory.mktemp("small"), seed=1, **sizes)


# With the same bits and the same noise, a model that drafts for itself is never wrong, unless one
# of its keys is missing or stale.
@pytest.mark.parametrize(
    ("family", "flags", "keys", "processes"),
    [
        ("gemma3", ("-tp", 2), {}, 0),
        ("gemma4-edge", ("-tp", 2), {"draft_tensor_parallel_size": 1}, 0),
        ("phi3", ("--quantization", "int8"), {}, 0),
        ("deepseek_v32", ("-pp", 2), {}, 4),
    ],
)
def test_a_model_accepts_all_of_its_own_drafts(tmp_path, family, flags, keys, processes):
    model = write_family(tmp_path, family)
    flags += ("--num-blocks", 8, "--max-num-batched-tokens", 21, *drafted_by(model, **keys))
    with Server(model, *flags, processes=processes) as server:
        first = server.complete(
            prompt=PROMPT[:20], max_tokens=30, return_token_ids=True, **SAMPLING
        )
        longer = PROMPT[:20] + first["choices"][0]["token_ids"]
        server.complete(prompt=longer, max_tokens=30, n=2, **SAMPLING)
        assert server.metric("prefix_cache_hits_total") >= 48
        server.complete(prompt=[PROMPT[i : i + 9] for i in range(6)], max_tokens=50, **SAMPLING)
        assert server.metric("num_preemptions_total") > 0
        drafted, accepted = drafted_and_accepted(server)
    assert accepted == drafted > 150


def test_it_sleeps_and_wakes_with_the_model(tmp_path, tiny_model):
    draft = write_llama(tmp_path)
    flags = ("-tp", 2, "--num-blocks", 8, *ADMIN, *drafted_by(draft))
    with Server(tiny_model, *flags, processes=0) as server:
        as_admin(server, "/sleep")
        as_admin(server, "/wake_up")
        server.complete(prompt=PROMPT, max_tokens=20, **SAMPLING)
        drafted, accepted = drafted_and_accepted(server)
        assert accepted == drafted > 0

        (draft / "model.safetensors").write_bytes(b"")
        refusal = as_admin(server, "/update_weights_from_disk", 400, model_path=str(tiny_model))
        assert "has been written to since it was loaded" in refusal
        server.complete(prompt=PROMPT, max_tokens=20, **SAMPLING)


def test_it_drafts_for_an_adapter_without_it(tmp_path, tiny_model):
    flags = ("--num-blocks", 16, *modules_flag(tuned=write_lora(tmp_path, tiny_model)))
    body = {"model": "tuned", "prompt": PROMPT, "max_tokens": 30, "logprobs": 1, **SAMPLING}
    (expected,) = choices(tiny_model, [body], *flags, *NO_DRAFTS)
    with Server(tiny_model, *flags, *drafted_by(tiny_model), processes=0) as server:
        assert server.complete(**body)["choices"] == expected
        drafted, accepted = drafted_and_accepted(server)
    assert accepted < drafted


@pytest.mark.parametrize("flags", [(), ("-tp", 3), ("-tp", 2, "-pp", 2)])
def test_another_model_changes_no_bit(tiny_model, small_model, flags):
    bodies = [request("llama", PROMPT[:length], temperature=3) for length in (1, 33, 90)]
    bodies.append(request("llama", echo=False, n=2, **SAMPLING))
    bodies.append(
        request("llama", PROMPT[:5], ignore_eos=False, structured_outputs={"regex": "[a-z ]{30}"})
    )
    flags += ("--num-blocks", 11, "--max-num-batched-tokens", 13, *drafted_by(small_model))
    assert choices(tiny_model, bodies, *flags) == choices(tiny_model, bodies, *NO_DRAFTS)


def test_a_model_with_a_recurrent_state_has_one_too(tmp_path, small_model):
    model = write_family(tmp_path, "nemotron_h")
    bodies = [request("nemotron_h", PROMPT[:length], temperature=3) for length in (1, 33)]
    assert choices(model, bodies, *drafted_by(small_model)) == choices(model, bodies, *NO_DRAFTS)


@needs_emulator
@pytest.mark.parametrize(("processes", "keys"), [(0, {}), (2, {"draft_tensor_parallel_size": 1})])
def test_under_the_cuda_emulator(tiny_model, processes, keys):
    flags = ("--device", "cuda", "--deterministic", "--num-blocks", 8, "--max-num-seqs", 2)
    flags += ("--max-num-batched-tokens", 16, "--max-model-len", 64)
    body = {"prompt": PROMPT[:18], "max_tokens": 9, "n": 2, "logprobs": 1, **SAMPLING}
    (expected,) = choices(tiny_model, [body], *flags, *NO_DRAFTS, env=emulated())
    flags += drafted_by(tiny_model, **keys)
    with Server(tiny_model, *flags, processes=processes, env=emulated()) as server:
        assert server.complete(**body)["choices"] == expected
        drafted, accepted = drafted_and_accepted(server)
    assert accepted == drafted > 0


def test_plan_and_the_pool_count_it(tiny_model):
    flags = ("-pp", 2, "--kv-cache-memory-bytes", 1 << 20)

    def plan(*more):
        return json.loads(lockstep("plan", tiny_model, "--json", *more).stdout)

    (whole,) = plan()["ranks"]
    plain, drafting = plan(*flags), plan(*flags, *drafted_by(tiny_model))
    for key in ("weight_bytes", "cache_bytes_per_token"):
        added = [b[key] - a[key] for a, b in zip(plain["ranks"], drafting["ranks"], strict=True)]
        assert added == [whole[key], 0]
    assert drafting["num_blocks"] == plain["num_blocks"] // 3
    with Server(tiny_model, *flags, *drafted_by(tiny_model), processes=0) as server:
        assert f"of {drafting['num_blocks']} blocks" in server.log


def test_what_cannot_draft_is_refused(tmp_path, tiny_model):
    def complaint(draft, **keys):
        return lockstep("plan", tiny_model, *drafted_by(draft, **keys), status=2).stderr

    wide = write_llama(tmp_path / "wide", vocab_size=1000)
    assert "draft model of --speculative-config: it has 1000 tokens" in complaint(wide)
    assert "keeps a recurrent state" in complaint(write_family(tmp_path / "m", "nemotron_h"))
    assert "t5 is an encoder-decoder" in complaint(write_family(tmp_path / "t5", "t5"))
    assert "draft_tensor_parallel_size 2" in complaint(tiny_model, draft_tensor_parallel_size=2)
    missing = lockstep(
        "generate", tiny_model, "--prompt", "Hi", *drafted_by(tmp_path / "none"), status=2
    )
    assert "the draft model of --speculative-config" in missing.stderr
