"""`AsyncLLM`, against `transformers` and `LLM`."""

import asyncio
import os
import re
from dataclasses import replace

import pytest

from tests.support.greedy import greedy_text, greedy_tokens, tokenizer
from tests.support.tool_model import MESSAGES, TOOLS, write_tool_model

PROMPT = "The quick brown fox"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tool_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engine(lockstep, model):
    arguments = lockstep.AsyncEngineArgs(model=model, dtype="float32", tensor_parallel_size=2)
    return lockstep.AsyncLLM.from_engine_args(arguments)


@pytest.fixture(scope="module")
def llm(lockstep, model):
    return lockstep.LLM(model, dtype="float32")


@pytest.fixture(scope="module")
def endless(lockstep):
    """Far more work than a test waits for."""
    return lockstep.SamplingParams(n=256, max_tokens=None, ignore_eos=True)


async def listed(stream):
    return [output async for output in stream]


def collect(stream):
    return asyncio.run(listed(stream))


def ended(engine, reason):
    pattern = rf'request_success_total{{.*finished_reason="{reason}".*}} (\S+)'
    return sum(map(float, re.findall(pattern, engine.metrics())))


async def until(condition):
    for _ in range(6000):
        if condition():
            return
        await asyncio.sleep(0.01)
    pytest.fail("it never happened")


def test_outputs_grow_to_the_greedy_answer(lockstep, engine, model):
    outputs = collect(engine.generate(PROMPT, lockstep.SamplingParams(temperature=0), "a"))
    tokens = tokenizer(model).encode(PROMPT)
    (whole,) = outputs[-1].outputs
    assert whole.token_ids == greedy_tokens(model, tokens, 16)
    assert (whole.text, whole.finish_reason) == (greedy_text(model, PROMPT, 16), "length")
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    for output in outputs:
        assert (output.request_id, output.prompt, output.prompt_token_ids) == ("a", PROMPT, tokens)
        assert whole.text.startswith(output.outputs[0].text)


def test_each_kind_of_output_adds_up_to_the_offline_answer(lockstep, engine, llm):
    params = lockstep.SamplingParams(n=3, seed=5, max_tokens=60, logprobs=2, prompt_logprobs=1)
    (expected,) = llm.generate(PROMPT, params)
    kinds = lockstep.RequestOutputKind
    cumulative, deltas, (final,) = (
        collect(engine.generate(PROMPT, replace(params, output_kind=kind))) for kind in kinds
    )
    for output in (cumulative[-1], final, deltas[0]):
        assert output.prompt_logprobs == expected.prompt_logprobs
    assert all(output.prompt_logprobs is None for output in deltas[1:])
    for whole in expected.outputs:
        score = pytest.approx(whole.cumulative_logprob)
        for output in (cumulative[-1], final):
            assert output.outputs[whole.index] == replace(whole, cumulative_logprob=score)
        own = [each for output in deltas for each in output.outputs if each.index == whole.index]
        assert "".join(each.text for each in own) == whole.text
        assert [token for each in own for token in each.token_ids] == whole.token_ids
        assert own[-1].cumulative_logprob == score


def test_a_chats_calls_are_put_together(lockstep, engine, llm):
    params = lockstep.SamplingParams(temperature=0, max_tokens=200)
    tools = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    (expected,) = llm.chat(MESSAGES, params, **tools)[0].outputs[0].tool_calls
    (call,) = collect(engine.chat(MESSAGES, params, **tools))[-1].outputs[0].tool_calls
    assert call.id
    assert call == replace(expected, id=call.id)


def test_many_streams_share_one_descriptor_and_keep_their_answers(lockstep, engine, llm):
    params = [lockstep.SamplingParams(seed=seed, max_tokens=4) for seed in range(100)]

    async def run():
        before = len(os.listdir("/proc/self/fd"))
        streams = [engine.generate(PROMPT, each) for each in params]
        firsts = await asyncio.gather(*map(anext, streams))
        assert len(os.listdir("/proc/self/fd")) <= before + 1
        rests = await asyncio.gather(*map(listed, streams))
        return [[first, *rest][-1].outputs for first, rest in zip(firsts, rests, strict=True)]

    assert asyncio.run(run()) == [each.outputs for each in llm.generate([PROMPT] * 100, params)]


@pytest.mark.parametrize("how", ["cancel", "break", "close", "abort"])
def test_a_stream_that_is_given_up_aborts_its_request(engine, endless, how):
    aborted = ended(engine, "abort")

    async def run():
        if how == "break":
            async for _ in engine.generate(PROMPT, endless):
                break
        else:
            stream = engine.generate(PROMPT, endless, "long")
            assert not (await anext(stream)).finished
        if how == "cancel":
            task = asyncio.create_task(listed(stream))
            await asyncio.sleep(0)
            task.cancel()
        elif how == "close":
            await stream.aclose()
        elif how == "abort":
            await engine.abort(["long", "unknown"])
            last = (await listed(stream))[-1]
            assert last.finished
            assert "abort" in {choice.finish_reason for choice in last.outputs}
        await until(lambda: ended(engine, "abort") > aborted)

    asyncio.run(run())


def test_an_abort_stops_a_compile(lockstep, engine):
    # Left alone, it would be refused for its cost.
    form = lockstep.StructuredOutputsParams(regex="[ab]*a[ab]{40}")

    async def run():
        params = lockstep.SamplingParams(n=2, structured_outputs=form)
        task = asyncio.create_task(listed(engine.generate(PROMPT, params, "slow")))
        await asyncio.sleep(0)
        await engine.abort("slow")
        return await task

    (output,) = asyncio.run(run())
    assert [choice.finish_reason for choice in output.outputs] == ["abort", "abort"]


def test_bad_requests_leave_the_others_running(lockstep, engine, endless):
    async def run():
        running = engine.generate(PROMPT, endless, "taken")
        await anext(running)
        with pytest.raises(ValueError, match="still running"):
            await anext(engine.generate(PROMPT, None, "taken"))
        with pytest.raises(ValueError, match="temperature"):
            await anext(engine.generate(PROMPT, lockstep.SamplingParams(temperature=-1)))
        with pytest.raises(TypeError, match="SamplingParams"):
            await anext(engine.generate(PROMPT, {"n": 1}))
        assert not (await anext(running)).finished

    asyncio.run(run())


def test_shutdown_ends_the_streams(lockstep, model, endless):
    engine = lockstep.AsyncLLMEngine(model)

    async def run():
        stream = engine.generate(PROMPT, endless)
        await anext(stream)
        engine.shutdown()
        assert "abort" in {choice.finish_reason for choice in (await listed(stream))[-1].outputs}
        with pytest.raises(RuntimeError, match="shut down"):
            await anext(engine.generate(PROMPT))

    asyncio.run(run())


def test_a_script_may_exit_in_the_middle_of_a_stream(run_python, model):
    script = f"""
import asyncio, lockstep
engine = lockstep.AsyncLLM({str(model)!r})
stream = engine.generate("a", lockstep.SamplingParams(n=64, max_tokens=None, ignore_eos=True))
async def main():
    print((await anext(stream)).finished)
asyncio.run(main())
"""
    assert run_python(script) == "False\n"
