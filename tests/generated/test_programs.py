"""Generated programs replay exactly as they ran. Set EXAMPLES for a longer, unseeded search."""

import contextlib
import os
import tempfile
from itertools import accumulate, count

import pytest
import trio
import trio.testing
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import trio_durable as durable
from tests.world import World, crash
from trio_durable._inspect.history import records_of
from trio_durable._records.execution import draft, new_token
from trio_durable._transitions.basics import enqueue, write_entries
from trio_durable._transitions.lifecycle import insert

from .programs import TOPICS, interpret, is_expected, node, outline, programs, seen, topics

pytestmark = pytest.mark.slow

# Virtual seconds. The clock gets there only if everything is stuck.
FOR_EVER = 100_000

_numbers = count()

_event = st.one_of(node("send", topics), node("send", topics), node("resolve"), node("cancel"))
outsiders = st.lists(st.tuples(st.sampled_from([0, 0.5, 1, 2, 3]), _event), max_size=5)
lingers = st.sampled_from([0, 1000])


def examples(quick):
    return settings(
        max_examples=int(os.environ.get("EXAMPLES", quick)),
        derandomize="EXAMPLES" not in os.environ,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )


@contextlib.contextmanager
def lmdb_world():
    with (
        tempfile.TemporaryDirectory() as path,
        World(path, trio.testing.MockClock(autojump_threshold=0)) as world,
    ):
        yield world


def run(world, check, *args):
    async def bounded():
        with trio.fail_after(FOR_EVER):
            await check(world, f"run-{next(_numbers)}", *args)

    seen.traces.clear()
    seen.attempts.clear()
    trio.run(bounded, clock=world.clock)


async def interfere(client, id, events):
    for number, (pause, (action, *topic)) in enumerate(events):
        await trio.sleep(pause)
        with contextlib.suppress(durable.Conflict):
            if action == "send":
                await client.send(id, *topic, number)
            elif action == "resolve":
                await client.resolve(id, "answer", 42)
            else:
                await client.cancel(id)


async def ending(handle):
    """How an execution ended. A blocked one, or an error that no program makes, fails the test."""
    try:
        return await handle.result()
    except Exception as error:
        if not is_expected(error):
            raise
        return outline(error)


async def play(world, id, program, events, work):
    """Run a program to its end, on whatever workers ``work`` opens, and give its history."""
    async with world.engine() as client, trio.open_nursery() as nursery:
        handle = await client.start(id, interpret, program, id)
        nursery.start_soon(interfere, client, id, events)
        nursery.start_soon(work)
        await ending(handle)
        nursery.cancel_scope.cancel()
        with trio.CancelScope(shield=True):
            return await handle.history()


async def serve(world, linger):
    async with world.engine([interpret], linger=linger):
        await trio.sleep_forever()


async def serve_and_crash(world, linger, downtime, stride):
    """Kill the worker after every ``stride`` commits that carry a journal further."""
    write = world.store.write

    def journals(reader):
        return [(each := reader.execution(id)) and each.position for id in seen.traces]

    def write_and_die(change, ids=()):
        before = world.store.read(journals)
        result = write(change, ids)
        if world.store.read(journals) != before and next(commits) % stride == 0 and engines:
            trio.lowlevel.current_trio_token().run_sync_soon(crash, engines.pop())
        return result

    commits, engines = count(1), []
    world.store.write = write_and_die
    try:
        while True:
            async with world.engine([interpret], linger=linger) as engine:
                engines.append(engine)
                await trio.sleep_forever()
            await trio.sleep(downtime)
    finally:
        del world.store.write


def values(trace, what):
    return [value for _, _, kind, value in trace.items if kind == what]


def check_runs_agree():
    """Each run of each execution saw what the last did, as far as its journal reached the disk."""
    for *earlier, last in seen.traces.values():
        assert not last.unwound
        assert not values(last, "BUG")
        for trace, following in zip(earlier, [*earlier, last][1:], strict=True):
            kept = trace.upto(following.stored)
            assert kept == last.items[: len(kept)]


def check_primitives(id, events):
    last = seen.traces[id][-1]
    for lock in ("semaphore", "limit"):
        assert set(accumulate(values(last, f"{lock} held"))) <= {0, 1}
    sent, given = values(last, "channel sent"), values(last, "channel gave")
    assert len(set(given)) == len(given) and set(given) <= set(sent)
    assert len(sent) - len(given) <= 1  # The buffer.
    for topic in TOPICS:
        mailed = [n for n, (_, event) in enumerate(events) if event == ["send", topic]]
        received = [n for n in values(last, f"mail {topic}") if n >= 0]
        assert received == mailed[: len(received)]


async def start_from_prefixes(world, id, history):
    """Store a copy of an execution for each prefix of its journal."""
    execution, journal = records_of(history)
    route = execution.route

    def store(txn):
        for length, copy_id in copies.items():
            txn.execution(copy_id)
            new = draft(copy_id, route, token=new_token(), priority=5, now=txn.now)
            copy = insert(txn, new)
            write_entries(txn, copy, journal[:length])
            enqueue(txn, copy)

    copies = {length: f"{id}/{length}" for length in range(1, len(journal))}
    world.store.write(store, list(copies.values()))
    return copies


async def replay_every_prefix(world, id, program, events, linger):
    history = await play(world, id, program, events, lambda: serve(world, linger))
    if id not in seen.traces:
        return  # It was cancelled before it began.
    live = seen.traces[id][-1]
    check_primitives(id, events)
    assert set(seen.attempts.values()) <= {1}
    copies = await start_from_prefixes(world, id, history)
    async with world.engine([interpret], linger=1000) as engine:
        endings = [await ending(await engine.get(each)) for each in copies.values()]
        assert endings[-1] == await ending(await engine.get(id))
    for length, copy_id in copies.items():
        assert seen.traces[copy_id][0].upto(length) == live.upto(length)
    check_runs_agree()


async def crash_all_the_way(world, id, program, events, linger, downtime, stride):
    await play(world, id, program, events, lambda: serve_and_crash(world, linger, downtime, stride))
    check_runs_agree()
    if id in seen.traces:
        check_primitives(id, events)
    async with world.engine([interpret]) as engine:
        await engine.run(f"{id}/after", interpret, [["limit", 1, [["mark"]]]], id)
    assert values(seen.traces[f"{id}/after"][-1], "limit held"), "a permit has leaked"


@examples(25)
@given(programs, outsiders, lingers)
def test_replay_from_every_journal_prefix_is_identical_to_the_live_run(program, events, linger):
    with lmdb_world() as world:
        run(world, replay_every_prefix, program, events, linger)


crashes = (programs, outsiders, lingers, st.sampled_from([0, 0, 0.5, 4]), st.integers(1, 3))


@examples(60)
@given(*crashes)
def test_runs_agree_across_crashes_and_suspensions(program, events, linger, downtime, stride):
    with lmdb_world() as world:
        run(world, crash_all_the_way, program, events, linger, downtime, stride)


def test_runs_agree_across_crashes_and_suspensions_on_postgres(postgres_url):
    @examples(5)
    @given(*crashes)
    def check(program, events, linger, downtime, stride):
        run(world, crash_all_the_way, program, events, linger, downtime, stride)

    with World(postgres_url, trio.testing.MockClock(autojump_threshold=0)) as world:
        check()
