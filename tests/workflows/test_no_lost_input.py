"""Input that comes before an execution, as it ends, and after it; and its state."""

import dataclasses
import uuid

import pytest
import trio

import trio_durable as durable
from tests.internals import held, keys
from tests.support import DAY, Log, status, work
from tests.world import crash
from trio_durable import Conflict
from trio_durable._transitions import signals
from trio_durable.testing import crash_test, replay


async def unread(world):
    async with world.engine() as client:
        return (await (await client.get("it")).describe()).unread


def stored(world, *prefixes):
    return world.store.read(lambda view: [item for each in prefixes for item in view.scan(each)])


@durable.function
async def once(ctx: durable.Context, seconds: float = 0) -> int:
    number = await ctx.receive("n", int)
    await ctx.set_state("last", number)
    await ctx.run(work, str(number), seconds)
    return number


# Unread messages.


@pytest.mark.parametrize("how", ["return", "cancel", "terminate"])
async def test_messages_left_unread_are_logged_and_shown(world, log, caplog, how):
    async with world.engine([once], dependencies=[log]) as engine:
        await engine.start("it", once, 5).with_message("n", 1)
        for topic, value in [("n", 2), ("other", {"a": 1}), ("n", 3)]:
            await engine.send("it", topic, value)
        await trio.sleep(1)
        for _ in range(2 * (how != "return")):
            await getattr(engine, how)("it")
        await trio.sleep(10)
    assert await unread(world) == {"n": [2, 3], "other": [{"a": 1}]}
    [line] = [each for each in caplog.messages if "unread" in each]
    assert "'it' ended with unread messages: 2 on 'n', 1 on 'other'" in line


async def test_a_long_backlog_is_shown_in_part(world, monkeypatch):
    monkeypatch.setattr(signals, "MOST_PER_TOPIC", 10)
    async with world.engine() as client:
        start = client.start("it", once).with_message("short", 0)
        for n in range(11):
            start.with_message("n", n)
        await start
    found = world.store.read(lambda view: signals.unread(view, view.execution("it")))
    assert {t: (len(each.values), each.more) for t, each in found.items()} == {
        "n": (10, True),
        "short": (1, False),
    }


# close_mailbox.


@durable.function
async def closer(ctx: durable.Context) -> list[int]:
    first = await ctx.receive("n", int)
    await ctx.run(work, "busy", 1)
    rest = await ctx.close_mailbox("n", int)
    await ctx.sleep(1)
    return [first, *rest]


@pytest.mark.parametrize("linger", [0, 5])
async def test_each_send_is_either_read_or_refused(world, log, caplog, linger):
    acknowledged = []
    async with world.engine([closer], dependencies=[log], linger=linger) as engine:
        handle = await engine.start("it", closer)
        with pytest.raises(Conflict, match="closed its mailbox 'n'"):
            for n in range(200):
                await engine.send("it", "n", n, key=str(n))
                acknowledged.append(n)
                await trio.sleep(0.025)
        await engine.send("it", "n", 0, key="0")
        assert await handle.result() == acknowledged and len(acknowledged) > 30
        await replay([closer], await handle.history())
    assert await unread(world) == {} and "unread" not in caplog.text


async def test_closing_sets_a_misfit_aside_and_leaves_other_topics_open(world, log):
    async with world.engine([closer], dependencies=[log]) as engine:
        handle = await engine.start("it", closer)
        for value in (1, 2, "three", 4):
            await engine.send("it", "n", value)
        await trio.sleep(1.5)
        await engine.send("it", "other", 5)
        assert await handle.result() == [1, 2, 4]
    assert await unread(world) == {"other": [5]}
    assert set_aside(world) == [("receive", "n", b'"three"')]


@pytest.mark.parametrize("clock_goes_back", [False, True])
async def test_closing_beside_a_receiver_gives_each_message_to_one(world, clock_goes_back):
    @durable.function
    async def flow(ctx: durable.Context) -> list[int]:
        heard = []

        async def listen() -> None:
            with ctx.move_on_after(DAY):
                while True:
                    heard.append(await ctx.receive("n", int))

        async def close() -> None:
            heard.extend(await ctx.close_mailbox("n", int))

        await ctx.gather(listen, close, close)
        return heard

    async with world.engine() as client:
        start = client.start("it", flow)
        for n in range(40):
            start.with_message("n", n)
        handle = await start
        if clock_goes_back:
            # The close then counts as earlier than the message that the receiver is offered.
            world._origin -= 60
        async with world.engine([flow]):
            assert await handle.result() == list(range(40))


async def test_a_mailbox_stays_closed_in_a_fork_and_a_continuation(world):
    @durable.function
    async def flow(ctx: durable.Context, again: bool) -> None:
        if again:
            await ctx.close_mailbox("n", int)
            await ctx.sleep(10)
            await ctx.continue_as_new(False)
        await ctx.promise("end", None)

    async with world.engine([flow]) as engine:
        await engine.start("it", flow, True)
        await trio.sleep(1)
        await engine.fork("it", "after", before="0.2")
        await engine.fork("it", "before", before="0.1")
        await trio.sleep(20)
        for id in ("it", "after", "before"):
            with pytest.raises(Conflict, match="closed"):
                await engine.send(id, "n", 1)


# with_message and reuse.


async def test_a_start_and_its_message_happen_together_or_not_at_all(world, log):
    async with world.engine([once], dependencies=[log]) as engine:
        with pytest.raises(durable.SerializationError):
            engine.start("it", once).with_message("n", object())
        handle = await engine.start("it", once, 5).with_message("n", 1, key="a")
        await engine.start("it", once, 5).with_message("n", 1, key="a").with_message("n", 2)
        with pytest.raises(Conflict, match="arguments"):
            await engine.start("it", once, 6).with_message("n", 3)
        assert await handle.result() == 1
        assert await engine.run("it", once, 5).with_message("n", 1, key="a") == 1
        with pytest.raises(Conflict, match="already resolved"):
            await engine.start("it", once, 5).with_message("n", 4)
    assert await unread(world) == {"n": [2]}


@pytest.mark.parametrize("crash_at", [None, 20])
async def test_reuse_loses_no_message_however_sends_fall(world, log, caplog, crash_at):
    async def send(engine, numbers):
        for n in numbers:
            for again in {n, n // 2}:
                start = engine.start("it", once, 1).reuse()
                handle = await start.with_message("n", again, key=str(again))
            await trio.sleep([0, 0.5, 1, 3][n % 4])
        return handle

    async with world.engine([once], dependencies=[log]) as engine:
        await send(engine, range(20))
        if crash_at:
            crash(engine)
    async with world.engine([once], dependencies=[log]) as engine:
        assert await (await send(engine, range(20, 41))).result() == 40
    assert log.done == [str(n) for n in range(41)] and len(set(log.keys)) == 41
    assert "unread" not in caplog.text


async def test_one_that_reads_nothing_or_fails_ends_and_hands_its_messages_on(world, log):
    @durable.function
    async def deaf(ctx: durable.Context) -> None:
        await ctx.sleep(1)

    @durable.function
    async def failing(ctx: durable.Context) -> None:
        raise KeyError(await ctx.receive("n", int))

    async with world.engine([deaf, failing, once], dependencies=[log]) as engine:
        await engine.run("it", deaf).reuse().with_message("n", 1).with_message("n", 2)
        assert await unread(world) == {"n": [1, 2]}
        with pytest.raises(KeyError, match="1"):
            await engine.run("it", failing).reuse()
        assert await engine.run("it", once).reuse().with_message("n", 3) == 3
    assert log.done == ["2", "3"]


async def test_each_pass_has_the_whole_timeout_and_an_open_mailbox(world, log):
    @durable.function
    async def flow(ctx: durable.Context) -> int:
        number = await ctx.receive("n", int)
        await ctx.sleep(2)
        await ctx.close_mailbox("notes", str)
        return number

    async with world.engine([flow]) as engine:
        start = engine.start("it", flow).reuse().timeout(3)
        handle = await start.with_message("n", 1).with_message("n", 2)
        await trio.sleep(3)
        await engine.send("it", "notes", "open again")
        assert await handle.result() == 2


async def test_a_reused_id_is_listed_once_and_its_old_handle_lasts_until_a_purge(world, log):
    async with world.engine([once], dependencies=[log]) as engine:
        handles = []
        for n in range(3):
            start = engine.start("it", once).reuse().tags(round=str(n))
            handles.append(await start.with_message("n", n, key=str(n)))
            await trio.sleep(DAY)
        assert [await each.result() for each in handles] == [0, 1, 2]
        assert await handles[0].state() == {"last": 0}
        assert (await handles[0].describe()).result == 0
        assert [call.result for call in await handles[1].history()] == [1, None, "1"]
        assert len([each async for each in engine.executions(function=once)]) == 1
        assert [each async for each in engine.executions(tags={"round": "0"})] == []
        assert await engine.purge(older_than=1.5 * DAY) == 0
        with pytest.raises(durable.NotFound, match="purged"):
            await handles[0].result()
        assert await engine.run("it", once).reuse().with_message("n", 0, key="0") == 2
        assert await engine.purge(older_than=0) == 1
    assert stored(world, keys.EXECUTION, keys.INDEX, keys.FINISHED, keys.TRASH) == []


@durable.function
async def insert(info: durable.Info, source: str, row: int) -> int:
    log = info.dependency(Log)
    log.begun.append(row)
    if log.begun.count(row) == 1 and row < 0:
        raise OSError("the database is down")
    log.done.append((source, row))
    return row


@durable.function
async def through_a_child(ctx: durable.Context, source: str) -> int:
    return await ctx.rpc(insert, source, await ctx.receive("n", int))


@pytest.mark.parametrize("id", ["it", "é" * 128], ids=["short", "longest"])
async def test_a_failure_that_a_reuse_replaced_is_listed_and_can_be_retried(world, log, id):
    @durable.function
    async def flow(ctx: durable.Context) -> int:
        row = await ctx.rpc(insert, ctx.id, await ctx.receive("n", int))
        await ctx.sleep(1)
        return row

    async with world.engine([flow, insert], dependencies=[log]) as engine:
        handles = []
        for row in (-1, -2, 3):
            start = engine.start(id, flow).reuse().tags(row=str(row))
            handles.append(await start.with_message("n", row, key=str(row)))
            await trio.sleep(10)
        failed = [each async for each in engine.executions(status="rejected", function=flow)]
        assert [each.tags["row"] for each in failed] == ["-1", "-2"]
        assert len({id, *(each.id for each in failed)}) == 3
        assert (await handles[0].describe()).id == failed[0].id
        with pytest.raises(OSError, match="down"):
            await handles[0].result()
        await engine.retry(failed[0].id)
        assert await handles[0].result() == -1
        [child] = [e async for e in engine.executions(tags={"row": "-1"}, function=insert)]
        assert child.parent_id == failed[0].id
        assert await (await engine.retry(failed[1].id)).result() == -2
        assert log.done == [(id, 3), (id, -1), (id, -2)]
        assert await engine.purge(older_than=0) == 6
    assert stored(world, keys.EXECUTION, keys.INDEX, keys.FINISHED, keys.TRASH) == []


async def test_purging_a_relisted_failure_leaves_the_keys_of_its_id(world, log):
    async with world.engine([through_a_child, insert], dependencies=[log]) as engine:
        for row in (1, -2, 3, -2):
            start = engine.start("it", through_a_child, "").reuse()
            await start.with_message("n", row, key=str(row))
            await trio.sleep(DAY)
            await engine.purge(older_than=1.5 * DAY * (1 + (row < 0)))
    assert log.begun == [1, -2, 3]


async def test_a_late_answer_reaches_an_asker_that_has_been_relisted(world, log):
    @durable.function
    async def server(ctx: durable.Context) -> None:
        async def slow() -> str:
            return await ctx.run(work, "served", 10)

        async with ctx.serve(slow):
            await ctx.sleep(DAY)

    @durable.function
    async def asker(ctx: durable.Context) -> str:
        return await ctx.ask("server", "slow").timeout(1)

    async with world.engine([server, asker, once], dependencies=[log]) as engine:
        await engine.start("server", server)
        with pytest.raises(trio.TooSlowError):
            await engine.run("it", asker)
        await engine.start("it", once).reuse()
        await trio.sleep(20)
        [failed] = [each.id async for each in engine.executions(status="rejected")]
        assert await (await engine.retry(failed)).result() == "served"
    assert log.begun == ["served"]


# Input that doesn't fit.


@durable.function
async def approval(ctx: durable.Context) -> bool:
    return await ctx.promise("approval", bool)


def set_aside(world):
    found = world.store.read(lambda view: signals.set_aside(view, view.execution("it")))
    return [(each.kind, each.name, each.data) for each in found]


@pytest.mark.parametrize("linger", [0, DAY])
async def test_the_sender_is_refused_while_the_code_that_waits_is_known(world, linger):
    async with world.engine([approval], linger=linger) as engine, world.engine() as client:
        handle = await engine.start("it", approval)
        await trio.sleep(1)
        with pytest.raises(durable.SerializationError, match="promise 'approval'"):
            await client.resolve("it", "approval", "yes")
        await client.resolve("it", "approval", True)
        assert await handle.result() is True
    assert set_aside(world) == []


async def test_after_a_deploy_it_is_the_new_code_that_judges(world):
    @durable.function(name="approval")
    async def widened(ctx: durable.Context) -> bool | str:
        return await ctx.promise("approval", bool | str)

    async with world.engine([approval]) as engine:
        await engine.start("it", approval)
        await trio.sleep(60)
    async with world.engine([widened]) as engine:
        await engine.resolve("it", "approval", 17)
        await trio.sleep(60)
        assert set_aside(world) == [("promise", "approval", b"17")]
        with pytest.raises(durable.SerializationError):
            await engine.resolve("it", "approval", 17)
        await engine.resolve("it", "approval", "yes")
        assert await (await engine.get("it")).result() == "yes"


async def test_a_message_that_was_set_aside_can_be_corrected_under_its_key(world, log):
    async with world.engine([once], dependencies=[log]) as engine:
        handle = await engine.start("it", once).reuse().with_message("n", "1,500", key="k")
        await trio.sleep(60)
        await engine.send("it", "n", 1500, key="k")
        assert await handle.result() == 1500
        await engine.run("it", once).reuse().with_message("n", 2)
    assert set_aside(world) == [("receive", "n", b'"1,500"')]


async def test_a_promise_that_is_never_read_is_shown_when_the_history_ends(world, caplog):
    @durable.function
    async def flow(ctx: durable.Context, again: bool) -> None:
        if again:
            await ctx.promise("read", int)
            with ctx.move_on_after(1):
                await ctx.promise("late", int)
            await ctx.sleep(10)
            await ctx.continue_as_new(False)

    async with world.engine([flow]) as engine:
        await engine.resolve("it", "held", 0, hold=DAY)
        handle = await engine.start("it", flow, True)
        await engine.resolve("it", "read", 1)
        await trio.sleep(5)
        await engine.resolve("it", "late", 2)
        await handle.result()
    assert sorted(set_aside(world)) == [("promise", "held", b"0"), ("promise", "late", b"2")]
    assert caplog.text.count("continued as new without reading it") == 1


async def test_held_input_that_is_dropped_is_logged(world, caplog):
    async with world.engine([once]) as engine:
        await engine.send("typo", "n", 1, hold=60)
        await trio.sleep(61)
    assert "1 inputs held for 'typo' are dropped" in caplog.text


# Keys.


async def test_a_send_key_with_another_value_is_refused_wherever_the_first_is(world, log):
    async def refused(engine):
        before = stored(world, keys.EXECUTION, keys.HELD)
        with pytest.raises(Conflict, match="under the key 'k'"):
            await engine.send("it", "n", 999, key="k", hold=DAY)
        with pytest.raises(Conflict, match="under the key 'k'"):
            await engine.start("it", once).reuse().with_message("n", 5).with_message("n", 999, "k")
        assert stored(world, keys.EXECUTION, keys.HELD) == before
        await engine.send("it", "n", 10.0, key="k", hold=DAY)

    async with world.engine() as client:
        with pytest.raises(Conflict, match="under the key 'j'"):
            await client.start("it", once).with_message("n", 1, "j").with_message("n", 2, "j")
        await client.send("it", "n", 10, key="k", hold=DAY)
        await refused(client)  # It is held.
        await client.start("it", once)
        await refused(client)  # It is unread.
    async with world.engine([once], dependencies=[log]) as engine:
        assert await engine.run("it", once) == 10
        await refused(engine)  # Its execution has ended.
        assert await engine.run("it", once).reuse().with_message("n", 2) == 2
        await refused(engine)  # Its id has been reused.
    assert log.done == ["10", "2"]


async def test_a_request_key_with_other_arguments_is_refused(world, log):
    @durable.function
    async def till(ctx: durable.Context) -> None:
        async def pay(cents: int, notes: dict[str, int]) -> int:
            await ctx.run(work, str(cents), 10)
            return cents

        async with ctx.serve(pay):
            await ctx.sleep(DAY)

    @durable.function
    async def payer(ctx: durable.Context, cents: int) -> int:
        return await ctx.ask("till", "pay", cents, {"a": 1, "b": 2}).key("k")

    async with world.engine([till, payer], dependencies=[log]) as engine:
        await engine.start("till", till)
        await engine.start("first", payer, 10)
        for when in ("while it is served", "once it is answered"):
            await trio.sleep(1)
            with pytest.raises(Conflict, match="other arguments"):
                await engine.ask("till", "pay", 999, {"a": 1, "b": 2}).key("k")
            with pytest.raises(Conflict, match="other arguments"):
                await engine.run(when, payer, 999)
            assert await engine.ask("till", "pay", 10, notes={"b": 2, "a": 1}).key("k") == 10
    assert log.begun == ["10"]


async def test_an_action_with_a_key_is_taken_once_across_restarts(world, log):
    @durable.function
    async def doomed(ctx: durable.Context) -> None:
        await ctx.run(fail)

    @durable.function
    async def fail(info: durable.Info) -> None:
        info.dependency(Log).begun.append("try")
        raise KeyError

    for key, tries in [("a", 2), ("a", 2), ("b", 3), ("a", 3)]:
        async with world.engine([doomed], dependencies=[log]) as engine:
            with pytest.raises(KeyError):
                await engine.run("it", doomed)
            with pytest.raises(KeyError):
                await (await engine.retry("it", key=key)).result()
        assert len(log.begun) == tries


@pytest.mark.parametrize("action", ["cancel", "terminate"])
async def test_a_repeated_stop_spares_the_next_holder_of_the_id(world, action):
    async with world.engine() as client:
        for expected in ("cancelled", "queued"):
            await client.start("it", once).reuse()
            await getattr(client, action)("it", key="click")
            assert await status(client) == expected


async def test_a_keyed_answer_outlasts_a_reuse(world):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        async def draw() -> float:
            return await ctx.random()

        async with ctx.serve(draw):
            await ctx.sleep(1)

    async with world.engine([flow]) as engine:
        answers = set()
        for _ in range(3):
            await engine.start("it", flow).reuse()
            answers.add(await engine.ask("it", "draw").key("a"))
            await trio.sleep(2)
    assert len(answers) == 1


# hold.


@durable.function
async def webhooks(ctx: durable.Context) -> list:
    heard = await ctx.close_mailbox("n", int)
    try:
        heard.append(await ctx.promise("paid", str).timeout(0))
    except (KeyError, trio.TooSlowError) as error:
        heard.append(type(error).__name__)
    return heard


@pytest.mark.parametrize("how", ["here", "queued", "with a message", "scheduled"])
async def test_held_input_is_handed_over_at_the_start(world, how):
    id = "it"
    if how == "scheduled":
        async with world.engine() as client:
            await client.schedule("hourly", "0 * * * *", webhooks)
            id = (await client.trigger("hourly")).id
            await client.unschedule("hourly")
            await client.terminate(id)
            await client.purge(older_than=0)
    async with world.engine([webhooks]) as engine, world.engine() as client:
        with pytest.raises(durable.NotFound):
            await client.send(id, "n", 0)
        for _ in range(2):
            await client.send(id, "n", 1, key="a", hold=DAY)
            await client.send(id, "n", 2, hold=DAY)
            await client.resolve(id, "paid", "yes", hold=DAY)
        with pytest.raises(Conflict):
            await client.resolve(id, "paid", "no", hold=DAY)
        assert [each async for each in client.executions()] == []
        if how == "scheduled":
            await client.schedule("hourly", "0 * * * *", webhooks)
            handle = await client.trigger("hourly")
            await client.unschedule("hourly")
        elif how == "with a message":
            handle = await engine.start(id, webhooks).with_message("n", 1, key="a")
        else:
            handle = await (engine if how == "here" else client).start(id, webhooks)
        assert await handle.result() == [1, 2, 2, "yes"]
        await client.send(id, "n", 1, key="a", hold=DAY)
        await client.resolve(id, "paid", "yes", hold=DAY)
        with pytest.raises(Conflict):
            await client.send(id, "n", 3, hold=DAY)
    assert stored(world, keys.HELD, keys.ALARM) == []


@pytest.mark.parametrize("worker_is_up", [True, False])
async def test_held_input_expires(world, worker_is_up):
    async with world.engine([once] * worker_is_up) as engine:
        await engine.send("never", "n", 0, hold=1)
        await engine.send("it", "n", 1, hold=1)
        await engine.resolve("it", "paid", "yes", hold=1)
        for hold in (1, 100, 1):
            await engine.send("it", "n", 2, key="a", hold=hold)
        await trio.sleep(10)
        assert len(stored(world, keys.HELD)) == (2 if worker_is_up else 6)
        await engine.reject("it", "paid", KeyError(), hold=1)
        await engine.start("it", webhooks)
    async with world.engine([webhooks]) as engine:
        assert await engine.run("it", webhooks) == [2, "KeyError"]
    assert stored(world, keys.HELD, keys.ALARM) == []


async def test_holding_has_limits(world, monkeypatch):
    monkeypatch.setattr(held, "MAX_INPUTS", 2)
    async with world.engine() as client:
        with pytest.raises(durable.LimitExceeded, match="365 days"):
            await client.send("it", "n", 0, hold=366 * DAY)
        with pytest.raises(TypeError, match="hold"):
            await client.send("it", "n", 0, hold=True)
        for n in range(2):
            await client.send("it", "n", n, hold=DAY)
        with pytest.raises(durable.LimitExceeded, match="already held"):
            await client.send("it", "n", 2, hold=DAY)


@dataclasses.dataclass
class Payment:
    tags: set[str]
    id: uuid.UUID


async def test_a_repeated_resolve_is_compared_by_value(world):
    async with world.engine() as client:
        await client.start("it", once)
        id = uuid.uuid4()
        for tags in (["a", "b", "c"], ["c", "b", "a"]):
            await client.resolve("it", "paid", Payment(set(tags), id))
        with pytest.raises(Conflict):
            await client.resolve("it", "paid", Payment({"a"}, id))


# State.


@durable.function
async def phases(ctx: durable.Context, first: bool) -> None:
    if first:
        await ctx.set_state("owner", {"name": "Ada"})
        await ctx.set_state("phase", "new")
        await ctx.continue_as_new(False)
    for phase in ("packing", "shipped"):
        await ctx.set_state("phase", phase)
        await ctx.promise(phase, None)


async def test_state_is_read_with_no_worker_and_after_the_end(world):
    owner = {"owner": {"name": "Ada"}}
    async with world.engine() as client:
        handle = await client.start("it", phases, True)
        assert await handle.state() == {}
        async with world.engine([phases]) as engine:
            await trio.sleep(1)
            crash(engine)
        assert await handle.state() == owner | {"phase": "packing"}
        async with world.engine([phases]):
            for phase in ("packing", "shipped"):
                await client.resolve("it", phase, None)
            await handle.result()
        assert await handle.state() == owner | {"phase": "shipped"}
        fork = await client.fork("it", "copy", before="0.2")
        assert await status(client, "copy") == "queued"
        assert await fork.state() == owner | {"phase": "packing"}


# A crash at every commit.


async def test_requests_state_and_closing_survive_every_crash(log, autojump_clock):
    @durable.function
    async def till(ctx: durable.Context) -> list[int]:
        sales = []

        async def sell(cents: int) -> int:
            await ctx.run(work, str(cents))
            sales.append(cents)
            await ctx.set_state("total", sum(sales))
            return sum(sales)

        async with ctx.serve(sell):
            await ctx.promise("closing", None)
        return sales + await ctx.close_mailbox("late", int)

    @durable.function
    async def customer(ctx: durable.Context, id: str) -> int:
        return await ctx.ask(id, "sell", 30)

    async def drive(engine, id):
        assert await engine.ask(id, "sell", 1) == 1
        with pytest.raises(durable.SerializationError):
            await engine.ask(id, "sell", "two")
        assert await engine.run("customer", customer, id) == 31
        assert await (await engine.get(id)).state() == {"total": 31}
        await engine.send(id, "late", 5)
        await engine.resolve(id, "closing", None)

    await crash_test(
        till, drive=drive, functions=[customer], check=[1, 30, 5].__eq__, dependencies=[log]
    )


async def test_reuse_survives_every_crash(log, autojump_clock):
    async def drive(engine, id):
        for n in range(3):
            await engine.start(id, once).reuse().with_message("n", n)

    def check(result):
        assert result == 2 and list(dict.fromkeys(log.done)) == ["0", "1", "2"]

    await crash_test(once, drive=drive, setup=log.done.clear, check=check, dependencies=[log])
