"""What the real clients of language models return works as results, arguments and history."""

import asyncio
import dataclasses
import datetime as dt
import io
from typing import Annotated

import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
import trio
from anthropic.types import Message, MessageParam, ParsedMessage
from openai.types.chat import ChatCompletion, ChatCompletionMessageParam, ParsedChatCompletion
from openai.types.responses import ParsedResponse, Response, ResponseInputParam
from pydantic_ai.messages import ModelMessage, ModelRequest, UserPromptPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import trio_durable as durable

from . import stand_in
from .support import codec, round_trip

QUESTION = {"role": "user", "content": "Weather?"}


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture
def server():
    with stand_in.serve() as server:
        yield server


def client(cls, transport, server):
    # Without trust_env=False, a proxy in the environment would get the requests.
    return cls(base_url=server.url, api_key="none", http_client=transport(trust_env=False))


@pytest.fixture
def gpt(server):
    with client(openai.OpenAI, openai.DefaultHttpxClient, server) as gpt:
        yield gpt


@pytest.fixture
def claude(server):
    with client(anthropic.Anthropic, anthropic.DefaultHttpxClient, server) as claude:
        yield claude


async def resumed(location, ask, extend):
    """Ask, extend the history with the answer, and ask again after the engine is replaced."""

    @durable.function
    async def converse(ctx: durable.Context) -> None:
        history = [QUESTION]
        history += extend(await ctx.run(ask, history))
        await ctx.run(ask, history)
        await ctx.promise("go", None)
        answers.append(await ctx.run(ask, history))

    answers = []
    async with durable.open_engine(location, [converse], linger=0) as engine:
        handle = await engine.start("x", converse)
        while await handle.status() in ("queued", "running"):
            await trio.sleep(0.01)
    async with durable.open_engine(location, [converse]) as engine:
        await engine.resolve("x", "go", None)
        await engine.run("x", converse)
    return answers[0]


async def test_a_conversation_with_openais_chat_resumes(location, gpt, server):
    @durable.function
    def ask(
        history: Annotated[list[ChatCompletionMessageParam], durable.Lenient],
    ) -> ChatCompletion:
        return gpt.chat.completions.create(model="small", messages=history)

    def extend(answer):
        message = answer.choices[0].message
        return [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"}]

    assert (await resumed(location, ask, extend)).choices[0].message.content == "Cold."
    assert len(server.requests) == 3
    assert server.requests[2]["messages"][1]["tool_calls"][0]["function"]["name"] == "weather"


async def test_a_conversation_with_openais_responses_resumes(location, gpt, server):
    @durable.function
    def ask(history: Annotated[ResponseInputParam, durable.Lenient]) -> Response:
        return gpt.responses.create(model="small", input=history)

    def extend(answer):
        return [
            *answer.output,
            {"type": "function_call_output", "call_id": "call_1", "output": "3"},
        ]

    assert (await resumed(location, ask, extend)).output_text == "Cold."
    kinds = [item.get("type") for item in server.requests[2]["input"]]
    assert kinds == [None, "reasoning", "function_call", "function_call_output"]


async def test_a_conversation_with_anthropic_resumes(location, claude, server):
    @durable.function
    def ask(history: Annotated[list[MessageParam], durable.Lenient]) -> Message:
        return claude.messages.create(model="small", max_tokens=9, messages=history)

    def extend(answer):
        result = {"type": "tool_result", "tool_use_id": answer.content[-1].id, "content": "3"}
        return [
            {"role": "assistant", "content": answer.content},
            {"role": "user", "content": [result]},
        ]

    assert (await resumed(location, ask, extend)).content[0].text == "Cold."
    blocks = server.requests[2]["messages"][1]["content"]
    assert [block["type"] for block in blocks] == ["thinking", "text", "tool_use"]
    assert blocks[2]["input"] == {"city": "Oslo"}


def test_answers_come_back_equal_and_would_be_sent_on_alike(gpt, claude):
    chat = gpt.chat.completions
    for annotation, answer in [
        (ChatCompletion, chat.create(model="small", messages=[QUESTION])),
        (ChatCompletion, chat.create(model="careless", messages=[QUESTION])),
        (
            ParsedChatCompletion[Place],
            chat.parse(model="small", messages=[QUESTION], response_format=Place),
        ),
        (Response, gpt.responses.create(model="small", input=[QUESTION])),
        (Message, claude.messages.create(model="small", max_tokens=9, messages=[QUESTION])),
    ]:
        copy = round_trip(annotation, answer)
        assert copy == answer
        assert copy.to_dict(warnings=False) == answer.to_dict(warnings=False)


@pytest.mark.parametrize("parsed", [None, Place])
def test_the_final_object_of_a_stream_comes_back_equal(gpt, claude, parsed):
    def final(stream, method, option, **request):
        with stream(model="small", **request, **({option: parsed} if parsed else {})) as events:
            return getattr(events, f"get_final_{method}")()

    turns = [QUESTION, QUESTION]
    output = [{"type": "function_call_output"}]
    chat = final(gpt.chat.completions.stream, "completion", "response_format", messages=turns)
    response = final(gpt.responses.stream, "response", "text_format", input=output)
    message = final(
        claude.messages.stream, "message", "output_format", messages=turns, max_tokens=9
    )
    for generic, base, answer in [
        (ParsedChatCompletion, ChatCompletion, chat),
        (ParsedResponse, Response, response),
        (ParsedMessage, Message, message),
    ]:
        for annotation in [generic[parsed]] if parsed else [generic, generic[None]]:
            copy = round_trip(annotation, answer)
            assert copy == answer
            assert copy.to_dict(warnings=False) == answer.to_dict(warnings=False)
        assert type(round_trip(Annotated[base, durable.Lenient], answer)) is base


def test_a_history_of_parameters_may_hold_the_answers_own_blocks(claude):
    answer = claude.messages.create(model="small", max_tokens=9, messages=[QUESTION])
    history = [QUESTION, {"role": "assistant", "content": answer.content}]
    assert round_trip(list[MessageParam], history) == history


def test_only_a_message_that_holds_a_file_is_refused():
    def picture(data):
        source = {"type": "base64", "media_type": "image/png", "data": data}
        return [{"role": "user", "content": [{"type": "image", "source": source}]}]

    assert round_trip(list[MessageParam], picture("aGk=")) == picture("aGk=")
    with pytest.raises(durable.SerializationError, match=r"source\.data, .*got BytesIO"):
        codec.shape(list[MessageParam]).encode(picture(io.BytesIO()))


@dataclasses.dataclass
class Forecast:
    day: dt.date


def run_agent(server, history, forecast, **options):
    def weather(city: str):
        return forecast

    async def run():
        async with client(openai.AsyncOpenAI, openai.DefaultAsyncHttpxClient, server) as gpt:
            model = OpenAIChatModel("small", provider=OpenAIProvider(openai_client=gpt))
            agent = pydantic_ai.Agent(model, tools=[weather], instructions="Be brief.", **options)
            return await agent.run("Weather?", message_history=history)

    return asyncio.run(run())


def test_an_agents_run_comes_back_equal(server):
    result = run_agent(server, [], {"degrees": 3})
    copy = round_trip(pydantic_ai.AgentRunResult[str], result)
    assert (copy, copy.all_messages(), copy.usage) == (result, result.all_messages(), result.usage)
    parsed = run_agent(server, [], None, output_type=pydantic_ai.NativeOutput(Place))
    assert round_trip(pydantic_ai.AgentRunResult[Place], parsed).output == Place(city="Oslo")


def test_an_agents_pictures_come_back_equal():
    content = [
        "Look.",
        pydantic_ai.BinaryContent(b"\xff\x00", media_type="image/png", identifier="mine"),
        pydantic_ai.ImageUrl("https://example.com/a", media_type="image/png"),
        pydantic_ai.BinaryImage(b"\xff\x01", media_type="image/png"),
    ]
    history = [ModelRequest([UserPromptPart(content)])]
    copy = round_trip(list[ModelMessage], history)
    assert copy == history
    assert [part.media_type for part in copy[0].parts[0].content[1:]] == ["image/png"] * 3
    assert copy[0].parts[0].content[1].identifier == "mine"


async def test_an_agents_history_goes_from_step_to_step(location, server):
    @durable.function
    def turn(history: list[ModelMessage]) -> list[ModelMessage]:
        return run_agent(server, history, Forecast(dt.date(2030, 6, 1))).all_messages()

    @durable.function
    async def converse(ctx: durable.Context) -> list[ModelMessage]:
        history = await ctx.run(turn, await ctx.run(turn, []))
        await ctx.sleep(0.01)
        return history

    async with durable.open_engine(location, [converse], linger=0) as engine:
        history = await engine.run("x", converse)
    assert (len(history), len(server.requests)) == (8, 4)
    assert history[2].parts[0].content == Forecast(dt.date(2030, 6, 1))
