"""vLLM's `LoRARequest`."""

import asyncio

import pytest

from tests.support.loras import modules_flag, write_lora
from tests.support.program import batch

CHAT = [{"role": "user", "content": "Hello"}]
FLAGS = {"device": "cpu", "threads": 1, "enable_lora": True, "max_loras": 1, "max_lora_rank": 8}


@pytest.fixture(scope="module")
def paths(tiny_model, tmp_path_factory):
    return [write_lora(tmp_path_factory.mktemp("lora"), tiny_model, seed) for seed in range(2)]


@pytest.fixture(scope="module")
def expected(tiny_model, paths):
    """From `lockstep batch`: each adapter's completion, the base model's, and a chat."""
    common = {"max_tokens": 6, "temperature": 0, "return_token_ids": True}
    bodies = [common | {"prompt": "Hello", "model": name} for name in ("a", "b", "")]
    bodies.append(common | {"messages": CHAT, "model": "b"})
    replies = batch(tiny_model, bodies, "--device", "cpu", *modules_flag(a=paths[0], b=paths[1]))
    tokens = [reply["choices"][0]["token_ids"] for reply in replies]
    assert len(set(map(tuple, tokens))) == 4
    return tokens


def tokens_of(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def test_llm(lockstep, tiny_model, paths, expected):
    from lockstep import LoRARequest

    llm = lockstep.LLM(tiny_model, max_cpu_loras=4, **FLAGS)
    params = lockstep.SamplingParams(max_tokens=6, temperature=0)
    a, b = LoRARequest("a", 1, paths[0]), LoRARequest("b", 2, str(paths[1]))
    assert tokens_of(llm.generate(["Hello"] * 3, params, lora_request=[a, b, None])) == expected[:3]
    assert tokens_of(llm.chat(CHAT, params, lora_request=b)) == expected[3:]
    assert llm.list_loras() == {1, 2}

    # As a trainer does: one name, and a new id for each step.
    steps = [LoRARequest("a", 3, paths[1]), LoRARequest("a", 4, paths[0])]
    assert tokens_of(llm.generate(["Hello"] * 2, params, lora_request=steps)) == expected[1::-1]
    assert llm.list_loras() == {2, 4}
    assert [llm.remove_lora(2), llm.remove_lora(2)] == [True, False]
    assert [llm.add_lora(b), llm.add_lora(b)] == [True, False]

    for error, message, lora in [
        (ValueError, "no adapter named c", LoRARequest("c", 5)),
        (ValueError, "adapter_config.json", LoRARequest("c", 5, tiny_model)),
        (ValueError, "lora_request has 2", [a, b]),
        (TypeError, "must be a LoRARequest", "a"),
    ]:
        with pytest.raises(error, match=message):
            llm.generate("Hello", params, lora_request=lora)


def test_async_llm(lockstep, tiny_model, paths, expected):
    llm = lockstep.AsyncLLM(tiny_model, **FLAGS)
    params = lockstep.SamplingParams(max_tokens=6, temperature=0)
    a, b = (lockstep.LoRARequest(name, 1 + i, paths[i]) for i, name in enumerate("ab"))

    async def last(stream):
        return [output async for output in stream][-1]

    async def main():
        assert await llm.add_lora(a)
        streams = [llm.generate("Hello", params, lora_request=each) for each in (a, b, None)]
        streams.append(llm.chat(CHAT, params, lora_request=b))
        assert tokens_of(await asyncio.gather(*map(last, streams))) == expected
        assert await llm.remove_lora(1)
        assert await llm.list_loras() == {2}

    asyncio.run(main())
    llm.shutdown()
