"""Each token's experts, against the routers of `transformers`."""

import asyncio
import base64
import io

import numpy as np
import pytest

from tests.launch.server.faulty_link import FaultyLink
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import write_family
from tests.support.front import Front
from tests.support.program import batch
from tests.support.server import Server

FLAGS = {"device": "cpu", "threads": 1, "dtype": "float32", "enable_return_routed_experts": True}
PROMPT = np.random.default_rng(0).integers(3, 400, 37).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With a window, a gated shared expert, and two layers of experts after a dense one."""
    return write_family(tmp_path_factory.mktemp("moe"), "qwen2_moe", num_hidden_layers=3)


@pytest.fixture(scope="module")
def router_logits(model, torch):
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def of(tokens):
        with torch.no_grad():
            result = reference(torch.tensor([tokens[:-1]]), output_router_logits=True)
        return torch.stack(result.router_logits, 1).numpy()

    return of


def check(experts, logits, start=0, tolerance=1e-4):
    """They are the best three in order, but for near ties."""
    assert (experts.dtype, experts.shape) == (np.uint8, (len(logits) - start, 2, 3))
    best = -np.sort(-logits[start:], axis=-1)[..., :3]
    chosen = np.take_along_axis(logits[start:], experts.astype(int), -1)
    np.testing.assert_allclose(chosen, best, atol=tolerance)


def check_all(results, router_logits, start=0):
    for result in results:
        for choice in result.outputs:
            logits = router_logits(result.prompt_token_ids + choice.token_ids)
            check(choice.routed_experts, logits, min(start, len(logits)))


def counter(llm, name):
    return sum(
        float(line.split()[-1])
        for line in llm.metrics().splitlines()
        if line.startswith(f"lockstep_{name}")
    )


def test_accepted_drafts_have_their_own_experts(lockstep, model, router_logits):
    config = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
    llm = lockstep.LLM(model, speculative_config=config, **FLAGS)
    params = lockstep.SamplingParams(n=2, max_tokens=40, allowed_token_ids=[40, 41])
    results = llm.generate([PROMPT], params)
    check_all(results, router_logits)
    assert counter(llm, "spec_decode_num_accepted_tokens_total") > 0
    (again,) = llm.generate({"prompt_token_ids": PROMPT + results[0].outputs[0].token_ids}, params)
    assert again.num_cached_tokens == 64
    check_all([again], router_logits)


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (2, 3)])
def test_with_chunks_choices_prefix_hits_and_preemption(
    lockstep, model, router_logits, ranks, stages
):
    layout = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages}
    llm = lockstep.LLM(model, num_blocks=8, max_num_batched_tokens=16, **layout, **FLAGS)
    params = lockstep.SamplingParams(n=2, max_tokens=40, ignore_eos=True)
    check_all(llm.generate([PROMPT, PROMPT[::-1], PROMPT[:5]], params), router_logits)
    assert counter(llm, "num_preemptions_total") > 0
    for start, tokens in [(0, 3), (20, 3), (37, 1), (0, 0)]:
        params = lockstep.SamplingParams(n=2, max_tokens=tokens, routed_experts_prompt_start=start)
        results = llm.generate([PROMPT], params)
        check_all(results, router_logits, start)
    assert results[0].num_cached_tokens == 32


@pytest.mark.parametrize("stages", [1, 2])
def test_with_drafts_that_are_accepted_and_rejected(lockstep, model, router_logits, stages):
    drafts = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 4}
    llm = lockstep.LLM(model, speculative_config=drafts, pipeline_parallel_size=stages, **FLAGS)
    params = lockstep.SamplingParams(max_tokens=60, allowed_token_ids=[7, 8], temperature=0.5)
    results = llm.generate([[7, 8, 8] * 5, [8, 7] * 6], params)
    check_all(results, router_logits)
    accepted = counter(llm, "spec_decode_num_accepted_tokens_total")
    assert 0 < accepted < counter(llm, "spec_decode_num_draft_tokens_total")
    again = llm.generate([results[0].prompt_token_ids + results[0].outputs[0].token_ids], params)
    assert again[0].num_cached_tokens == 64
    check_all(again, router_logits)


def test_an_answer_that_is_aborted_or_put_to_sleep(lockstep, model, router_logits):
    async def answer(mode):
        llm = lockstep.AsyncLLM(model, **FLAGS)
        params = lockstep.SamplingParams(max_tokens=200, ignore_eos=True)
        stream = llm.generate(PROMPT, params)
        first = await anext(stream)
        await llm.sleep(1, mode)
        await llm.wake_up()
        return [first, *[each async for each in stream]][-1]

    check_all([asyncio.run(answer(mode)) for mode in ("abort", "keep")], router_logits)


def test_a_stop_string_ends_them_with_the_tokens(lockstep, model, router_logits):
    llm, params = lockstep.LLM(model, **FLAGS), lockstep.SamplingParams(seed=1, max_tokens=20)
    params.stop = llm.generate([PROMPT], params)[0].outputs[0].text[12:14]
    results = llm.generate([PROMPT], params)
    assert results[0].outputs[0].finish_reason == "stop"
    check_all(results, router_logits)


def test_what_is_refused(lockstep, model, tiny_model):
    with pytest.raises(ValueError, match="has no experts"):
        lockstep.LLM(tiny_model, **FLAGS)
    llm = lockstep.LLM(model, device="cpu")
    assert llm.generate([PROMPT])[0].outputs[0].routed_experts is None
    with pytest.raises(ValueError, match="routed_experts_prompt_start is 38"):
        llm.generate([PROMPT], lockstep.SamplingParams(routed_experts_prompt_start=38))


def decoded(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"], validate=True)))


def test_more_than_256_experts_take_two_bytes(lockstep, tmp_path):
    model = write_family(tmp_path, "qwen2_moe", num_experts=300, moe_intermediate_size=8)
    body = {"prompt": PROMPT, "max_tokens": 1}
    reply = batch(model, [body], "--dtype", "float32", "--enable-return-routed-experts")[0]
    result = lockstep.LLM(model, **FLAGS).generate([PROMPT], lockstep.SamplingParams(max_tokens=1))
    experts = result[0].outputs[0].routed_experts
    assert experts.max() > 255
    np.testing.assert_array_equal(decoded(reply["choices"][0]), experts, strict=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_emulator)])
def test_in_replies(model, router_logits, device):
    body = {"prompt": PROMPT[:9], "max_tokens": 4, "n": 3, "routed_experts_prompt_start": 2}
    flags = ["--device", device, "--max-num-batched-tokens", 6, "--max-num-seqs", 4]
    flags += ["--dtype", "float16" if device == "cuda" else "float32", "--enable-sleep-mode"]
    body |= {"seed": 0, "return_token_ids": True}
    reply = batch(model, [body], *flags, "--enable-return-routed-experts", env=emulated())[0]
    for choice in reply["choices"]:
        logits = router_logits(body["prompt"] + choice["token_ids"])
        check(decoded(choice), logits, 2, 0.05 if device == "cuda" else 1e-4)


def test_from_a_server_and_through_a_front_that_resumes(model, router_logits):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "n": 2, "seed": 0}
    body |= {"return_token_ids": True, "ignore_eos": True}
    flags = ["--device", "cpu", "--dtype", "float32", "--enable-return-routed-experts"]
    with Server(model, *flags, processes=0) as server, FaultyLink(server) as link:
        reply = server.complete(**body)
        for choice in reply["choices"]:
            check(decoded(choice), router_logits(reply["prompt_token_ids"] + choice["token_ids"]))
        expected = [choice["routed_experts"] for choice in reply["choices"]]
        events = server.request("/v1/chat/completions", body | {"stream": True}).events()
        pieces = [choice for event in events for choice in event["choices"]]
        assert [each["routed_experts"] for each in pieces if "routed_experts" in each] == expected
        # The last break comes when one choice has finished, and only the journal has its experts.
        with Front([link.url]) as front:
            for link.frames in (3, 7):
                link.orders.clear()
                resumed = front.complete(**body)["choices"]
                assert [choice["routed_experts"] for choice in resumed] == expected
                assert len(link.orders) > 1
