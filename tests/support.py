from dataclasses import dataclass, field

import pytest
import trio

import trio_durable as durable
from tests.world import crash

DAY = 86400


@dataclass
class Log:
    """What steps have done, as a dependency."""

    begun: list = field(default_factory=list)
    done: list = field(default_factory=list)
    keys: list = field(default_factory=list)


@durable.function
async def work(info: durable.Info, label: str, seconds: float = 0) -> str:
    log = info.dependency(Log)
    log.begun.append(label)
    log.keys.append(info.id)
    await trio.sleep(seconds)
    log.done.append(label)
    return label


async def start_and_crash(world, fn, *args, after, **options):
    """Start execution "it", and kill its worker so many virtual seconds later."""
    async with world.engine([fn], **options) as engine:
        await engine.start("it", fn, *args)
        await trio.sleep(after)
        crash(engine)


async def finish(world, fn, **options):
    async with world.engine([fn], **options) as engine:
        return await (await engine.get("it")).result()


async def assert_blocked(world, fn, reason, **options):
    with pytest.raises(durable.Blocked, match=reason):
        await finish(world, fn, **options)


async def status(engine, id="it"):
    return await (await engine.get(id)).status()
