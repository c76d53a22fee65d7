"""Agent libraries in their default modes, told only the server's address and key."""

import asyncio
import typing

import pydantic
import pytest

from tests.launch.server.forecaster import ANSWER, QUESTION


class Forecast(pydantic.BaseModel):
    sky: typing.Literal["sunny", "grey"]


@pytest.fixture
def asked():
    return []


@pytest.fixture
def weather(forecaster, monkeypatch, asked):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{forecaster.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", forecaster.url)
    monkeypatch.setenv("OPENAI_API_KEY", "first")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "first")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")

    def weather(city: str) -> str:
        """Looks at the sky."""
        asked.append(city)
        return "Sunny"

    return weather


def test_the_openai_agents_sdk(weather, asked):
    import agents

    agents.set_tracing_disabled(True)
    tools = [agents.function_tool(weather)]
    agent = agents.Agent(name="Ann", instructions="Be brief.", model="tiny", tools=tools)

    async def talk():
        result = await agents.Runner.run(agent, QUESTION)
        assert (result.final_output, asked) == (ANSWER, ["Zürich"])
        assert result.context_wrapper.usage.requests == 2
        assert result.context_wrapper.usage.output_tokens_details.reasoning_tokens > 0

        again = [*result.to_input_list(), {"role": "user", "content": "And now?"}]
        streamed = agents.Runner.run_streamed(agent, again)
        raw = [each.data async for each in streamed.stream_events() if hasattr(each, "data")]
        deltas = [each.delta for each in raw if each.type == "response.output_text.delta"]
        assert ("".join(deltas), streamed.final_output) == ("Well." + ANSWER, ANSWER)

        chained = await agents.Runner.run(
            agent, "And now?", previous_response_id=result.last_response_id
        )
        assert (chained.final_output, asked) == (ANSWER, ["Zürich"] * 3)
        sizes = [
            [each.usage.input_tokens for each in run.raw_responses] for run in (chained, streamed)
        ]
        assert sizes[0] == sizes[1]

        typed = await agents.Runner.run(agent.clone(tools=[], output_type=Forecast), QUESTION)
        assert typed.final_output == Forecast(sky="sunny")

    asyncio.run(talk())


@pytest.mark.parametrize("model", ["openai:tiny", "anthropic:tiny"])
def test_pydantic_ai(weather, asked, model):
    import pydantic_ai

    async def talk():
        agent = pydantic_ai.Agent(model, instructions="Be brief.", tools=[weather])
        result = await agent.run(QUESTION)
        assert (result.output, asked) == (ANSWER, ["Zürich"])
        assert result.usage.requests == 2

        async def listen(_, events):
            async for _ in events:
                pass

        history = result.all_messages()
        streamed = await agent.run("And now?", message_history=history, event_stream_handler=listen)
        assert (streamed.output, asked) == (ANSWER, ["Zürich"] * 2)
        kinds = [part.part_kind for part in streamed.new_messages()[1].parts]
        assert kinds == ["thinking", "text", "tool-call"]

        typed = await pydantic_ai.Agent(model, output_type=Forecast).run(QUESTION)
        assert isinstance(typed.output, Forecast)

    asyncio.run(talk())


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner(weather, asked, stream):
    import anthropic

    with anthropic.Anthropic() as client:
        runner = client.beta.messages.tool_runner(
            model="tiny",
            max_tokens=1000,
            tools=[anthropic.beta_tool(weather)],
            messages=[{"role": "user", "content": QUESTION}],
            stream=stream,
        )
        last = runner.until_done()
    assert (last.content[-1].text, last.stop_reason, asked) == (ANSWER, "end_turn", ["Zürich"])
