"""A step's result that the store has no room for. The step has had its effect, so it is kept."""

import pytest
import trio

import trio_durable as durable
from tests.internals import claims
from tests.support import Log, status, work

from .support import eventually

LARGE = 1_500_000


@durable.function
async def large(info: durable.Info) -> str:
    info.dependency(Log).done.append(info.execution_id)
    return "x" * LARGE


@durable.function
async def measure(ctx: durable.Context) -> int:
    text = await ctx.run(large)
    await ctx.run(work, "afterwards")
    return len(text)


@durable.function
async def neighbour(ctx: durable.Context) -> list[str]:
    await ctx.sleep(0.01)
    return [await ctx.rpc(work, label) for label in "ab"]


FUNCTIONS = [large, measure, neighbour, work]


class Room:
    """Stands for the disk under either store, which while ``short`` takes no large value."""

    short = True

    def __init__(self, store, monkeypatch):
        write = store.write

        def checked(change):
            def within_room(txn):
                put = type(txn).put

                def put_if_it_fits(txn, key, value):
                    if self.short and len(value) >= LARGE:
                        raise durable.StoreError("the disk is full")
                    put(txn, key, value)

                with monkeypatch.context() as patch:
                    patch.setattr(type(txn), "put", put_if_it_fits)
                    return change(txn)

            return within_room

        monkeypatch.setattr(store, "write", lambda change, ids=(): write(checked(change), ids))


@pytest.fixture
def room(world, monkeypatch):
    return Room(world.store, monkeypatch)


@pytest.mark.parametrize("concurrency", [1, 1000])
async def test_it_runs_once_and_waits_while_others_go_on(world, room, caplog, concurrency):
    log = Log()
    async with world.engine(FUNCTIONS, dependencies=[log], concurrency=concurrency) as engine:
        with pytest.raises(durable.StoreError, match="full"):
            await engine.run("it", measure)
        await trio.sleep(100)
        with trio.fail_after(0.02):
            assert await engine.run("neighbour", neighbour) == ["a", "b"]
        assert log.done == ["it", "a", "b"]
        room.short = False
        await trio.sleep(10.1)
        assert await status(engine) == "resolved"
        assert await engine.run("it", measure) == LARGE
    assert log.done == ["it", "a", "b", "afterwards"]
    assert caplog.text.count("'it' waits until it can be written") == 1


async def test_it_can_be_terminated_while_it_waits(world, room):
    log = Log()
    async with world.engine(FUNCTIONS, dependencies=[log]) as engine:
        await engine.start("it", measure)
        await trio.sleep(100)
        await engine.terminate("it")
        await trio.sleep(10.1)
        assert await status(engine) == "cancelled" and not claims(engine)
    assert log.done == ["it"]


async def test_purging_a_real_full_store_lets_it_be_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIO_DURABLE_MAP_SIZE", str(LARGE * 5 // 3 // 4096 * 4096))
    log = Log()
    async with durable.open_engine(tmp_path, FUNCTIONS, dependencies=[log]) as engine:
        await engine.run("old", measure)
        with pytest.raises(durable.StoreError, match="full"):
            await engine.run("it", measure)
        assert await engine.run("neighbour", neighbour) == ["a", "b"]
        await engine.purge(older_than=0)
        await eventually(lambda: log.done.count("afterwards") == 2)
        assert await engine.run("it", measure) == LARGE
    assert log.done == ["old", "afterwards", "it", "a", "b", "afterwards"]
