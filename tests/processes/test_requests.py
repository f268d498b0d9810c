"""Requests between processes, on an encrypted store."""

import base64
import os
import signal

import pytest
import trio

import trio_durable as durable

KEYS = [base64.b64encode(bytes(range(32))).decode()]


@durable.function
async def notebook(ctx: durable.Context) -> list[str]:
    notes = [await ctx.receive("notes", str)]

    async def note(text: str) -> int:
        notes.append(text)
        await ctx.set_state("latest", text)
        return len(notes)

    async with ctx.serve(note):
        await ctx.promise("end", None)
    return notes


functions = [notebook]


@pytest.mark.slow
async def test_each_request_is_applied_once_across_a_kill(location):
    answers = {}
    if on_postgres := str(location).startswith("postgres"):
        location += "&lease=2"

    async def ask(number):
        answers[number] = await client.ask("it", "note", f"secret {number}")
        if len(answers) == 10:
            os.kill(pool.pids[0], signal.SIGKILL)

    async def lane(first):
        for number in range(first, 100, 10):
            await ask(number)

    async with (
        durable.open_engine(location, keys=KEYS) as client,
        durable.open_worker_pool(location, f"{__name__}:functions", size=1, keys=KEYS) as pool,
    ):
        await client.send("it", "notes", "secret held", hold=60)
        handle = await client.start("it", notebook).reuse()
        async with trio.open_nursery() as nursery:
            for first in range(10):
                nursery.start_soon(lane, first)
        await client.resolve("it", "end", None)
        notes = await handle.result()
        assert await handle.state() == {"latest": notes[-1]}
        await client.start("it", "another").reuse()
        assert await handle.result() == notes
    assert notes == ["secret held", *(f"secret {n}" for n in sorted(answers, key=answers.get))]
    assert sorted(answers.values()) == list(range(2, 102))
    if not on_postgres:
        assert b"secret" not in await trio.Path(location, "data.mdb").read_bytes()
