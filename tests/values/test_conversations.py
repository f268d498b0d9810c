"""A conversation that is passed to every step takes room for what is new, not for each pass."""

import random

import pytest
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart

import trio_durable as durable
from trio_durable._values import plain

from .support import codec

TURNS = 200


def text_of(turn):
    """2,040 characters that don't compress, so that the conversation ends at 408 kB."""
    return random.Random(turn).randbytes(1020).hex()


def as_dict(text):
    return {"role": "assistant", "content": text}


def as_message(text):
    return ModelResponse([TextPart(text)])


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [(dict[str, str], as_dict), pytest.param(ModelMessage, as_message, marks=pytest.mark.slow)],
)
async def test_200_turns_leave_files_under_3_mb_and_a_whole_history(tmp_path, kind, wrap):
    messages = [wrap(text_of(turn)) for turn in range(TURNS)]

    @durable.function
    async def ask(conversation: list[kind]) -> kind:
        return messages[len(conversation)]

    @durable.function
    async def agent(ctx: durable.Context) -> None:
        conversation = []
        for _ in range(TURNS):
            conversation.append(await ctx.run(ask, conversation))

    async with durable.open_engine(tmp_path, [agent]) as engine:
        await engine.run("chat", agent)
        history = await (await engine.get("chat")).history()
    shown = plain(codec.shape(list[kind]).encode(messages))
    assert [call.arguments["conversation"] for call in history] == [shown[:n] for n in range(TURNS)]
    assert [call.result for call in history] == shown
    assert 408_000 < sum(file.stat().st_size for file in tmp_path.iterdir()) < 3_000_000
