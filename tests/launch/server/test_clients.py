"""The official client and LangChain, against a published model on 2 ranks."""

import json
import typing

import openai
import pydantic
import pytest

from tests.support.server import PATIENCE, Server

QUESTION = "What is the weather in Paris?"
GREEDY = {"model": "smol", "temperature": 0, "max_tokens": 150}


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)


class Weather(pydantic.BaseModel):
    """Gets the weather at a place."""

    place: Place
    unit: typing.Literal["celsius", "fahrenheit"]


@pytest.fixture(scope="module")
def smol(real_model):
    with Server(real_model, "--served-model-name", "smol", "--max-model-len", 1024) as running:
        yield running


def test_the_parse_helper(smol):
    messages = [{"role": "user", "content": QUESTION}]
    reply = smol.client().chat.completions.parse(
        messages=messages, response_format=Weather, **GREEDY
    )
    assert reply.choices[0].message.parsed.place.city == "Paris"


def test_a_round_trip(smol):
    chat = smol.client().chat.completions
    messages = [{"role": "user", "content": QUESTION}]
    asked = {"tools": [openai.pydantic_function_tool(Weather)], **GREEDY}
    [choice] = chat.parse(messages=messages, tool_choice="required", **asked).choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert call.function.parsed_arguments.place.city == "Paris"

    with chat.stream(messages=messages, tool_choice="required", **asked) as stream:
        pieces = [e.arguments_delta for e in stream if e.type.endswith("arguments.delta")]
    assert len(pieces) > 2
    assert "".join(pieces) == call.function.arguments

    result = json.dumps({"sky": "sunny", "degrees": 23})
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answer = chat.create(messages=messages, **asked).choices[0].message
    assert "23" in answer.content


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchain_gets_structured_output(smol, method):
    from langchain_openai import ChatOpenAI

    url = f"{smol.url}/v1"
    model = ChatOpenAI(base_url=url, api_key="unused", max_retries=0, timeout=PATIENCE, **GREEDY)
    # In json_mode, only the prompt tells the model of the schema.
    prompt = 'Which city is the capital of France? Answer in JSON, as {"city": "..."}.'
    assert model.with_structured_output(Place, method=method).invoke(prompt) == Place(city="Paris")
