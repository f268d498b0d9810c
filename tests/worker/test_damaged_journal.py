"""A journal that has lost entries must not pass for the history of an execution that did less."""

import pytest
import trio

import trio_durable as durable
from tests.internals import keys
from tests.support import assert_blocked, finish, start_and_crash, work


@durable.function
async def chain(ctx: durable.Context) -> str:
    done = [await ctx.run(work, label) for label in "aaaa"]
    await ctx.sleep(100)
    return "".join([*done, await ctx.run(work, "z")])


@pytest.mark.parametrize(
    "damage",
    [lambda data: None, lambda data: b"", lambda data: data[:-3], lambda data: b"\xc1" + data],
    ids=["missing", "empty", "cut short", "garbled"],
)
@pytest.mark.parametrize("which", [0, 2, -1])
async def test_it_blocks_reruns_nothing_and_goes_on_once_restored(world, log, damage, which):
    await start_and_crash(world, chain, after=1, dependencies=[log])
    prefix = keys.of(world.store.read(lambda view: view.execution("it")).serial, keys.JOURNAL)
    key, data = world.store.read(lambda view: list(view.scan(prefix)))[which]
    key = prefix + key

    def store(value):
        world.store.write(lambda txn: txn.delete(key) if value is None else txn.put(key, value))

    store(damage(data))
    await assert_blocked(world, chain, "journal|history", dependencies=[log])
    await trio.sleep(1000)
    assert log.begun == ["a"] * 4
    store(data)
    assert await finish(world, chain, dependencies=[log]) == "aaaaz"
    assert log.begun == list("aaaaz")
