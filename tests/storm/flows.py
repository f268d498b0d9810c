"""The application under the storm, and a worker process that runs it.

Every run of a step logs itself and returns a stamp that no other run has, which the workflow hands
to the next step. So the log shows which run's result each later step was built on.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import random
import time
import uuid

import trio

import trio_durable as durable

from .effects import EffectLog

THREADS = 2
RECEIPTS = [0, 1, 2]


class Declined(Exception):
    pass


def stamp(info, order, label, after, *, strict=True):
    mark = uuid.uuid4().hex[:12]
    call = {"order": order, "label": label, "after": after, "strict": strict}
    info.dependency(EffectLog).add("step", **call, key=info.id, attempt=info.attempt, stamp=mark)
    return mark


def a_moment():
    return random.uniform(0, 0.02)


@durable.function
async def on_trio(info: durable.Info, order: str, label: str, after: str) -> str:
    mark = stamp(info, order, label, after)
    await trio.sleep(a_moment())
    return mark


@durable.function(loop="asyncio")
async def on_asyncio(info: durable.Info, order: str, label: str, after: str) -> str:
    mark = stamp(info, order, label, after)
    await asyncio.sleep(a_moment())
    return mark


@durable.function
def in_thread(info: durable.Info, order: str, label: str, after: str) -> str:
    mark = stamp(info, order, label, after)
    time.sleep(a_moment())
    info.dependency(EffectLog).add("returning")
    return mark


@durable.function(durability="deferred")
async def deferred(info: durable.Info, order: str, label: str, after: str) -> str:
    return stamp(info, order, label, after, strict=False)


@durable.function(retry=durable.Retry(on=ConnectionError, initial=0.01))
async def flaky(info: durable.Info, order: str, label: str, after: str) -> str:
    mark = stamp(info, order, label, after)
    if info.attempt == 1:
        raise ConnectionError
    return mark


@durable.function
async def parcel(ctx: durable.Context, order: str, after: str, tell: bool) -> str:
    for n, step in enumerate([on_trio, deferred, deferred, in_thread]):
        after = await ctx.run(step, order, f"pack {n}", after)
    for receipt in RECEIPTS * tell:
        await ctx.send(order, "receipts", receipt)
    return after


@durable.function
async def purchase(ctx: durable.Context) -> dict[str, list[int]]:
    """It ends when its customer says so: by a last note, by declining, or by a cancel."""
    order, notes, receipts = ctx.id, [], []
    async with ctx.compensation() as undo:
        undo.push(on_trio, order, "undo reserve", "")
        last = await ctx.run(on_asyncio, order, "reserve", "")
        undo.push(in_thread, order, "undo charge", "")
        last = await ctx.run(flaky, order, "charge", last)
        # More than there are threads, so that some are always in the queue.
        stamps = await ctx.gather(
            ctx.rpc(parcel, order, last, tell=True),
            *(ctx.run(in_thread, order, f"book {n}", last) for n in range(4 * THREADS)),
        )
        last = await ctx.run(on_trio, order, "confirm", "".join(stamps))
        with contextlib.suppress(trio.TooSlowError):
            while len(receipts) <= len(RECEIPTS):
                receipts.append(await ctx.receive("receipts", int).timeout(0))
        while (note := await ctx.receive("notes", int | None)) is not None:
            last = await ctx.run(deferred, order, f"note {len(notes)}", last)
            notes.append(note)
            await ctx.sleep(0.01)
        if not await ctx.promise("approval", bool):
            raise Declined
        await ctx.run(on_trio, order, "ship", last)
    return {"notes": notes, "receipts": receipts}


async def _serve(store, log):
    options = {"dependencies": [log], "threads": THREADS, "linger": random.choice([0, 5])}
    async with durable.open_engine(store, [purchase, parcel], **options) as engine:
        # It takes orders too, so that some are acknowledged by a process that is then killed.
        while True:
            id = f"walk-in {uuid.uuid4().hex[:12]}"
            await engine.start(id, parcel, id, "", tell=False)
            log.add("acknowledged", order=id)
            with trio.move_on_after(2):
                await trio.lowlevel.wait_readable(multiprocessing.parent_process().sentinel)
                os._exit(1)  # The storm itself was killed.


def work(store, directory, bug):
    """Be a worker until killed."""
    logging.basicConfig(filename=directory / "workers.log", format="%(process)d %(message)s")
    if bug is not None:
        import pytest

        from tests.simulation.bugs import BUGS

        BUGS[bug][0](pytest.MonkeyPatch())
    trio.run(_serve, store, EffectLog(directory / "effects"))
