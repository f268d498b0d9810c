"""Asking a workflow: what its handlers do, and what their askers get."""

import dataclasses
import uuid

import pytest
import trio

import trio_durable as durable
from tests.internals import Expectation, asks, decode_handlers, keys, queries
from tests.support import DAY, assert_blocked, status, work
from tests.world import crash
from trio_durable import Conflict
from trio_durable.testing import replay


@dataclasses.dataclass
class Total:
    value: int


class TooMuch(Exception):
    pass


@durable.function
async def counter(ctx: durable.Context, total: int = 0) -> int:
    """It serves until the promise "next" says how to go on."""

    async def add(amount: int, seconds: float = 0) -> Total:
        nonlocal total
        if amount > 100:
            raise TooMuch(amount)
        if seconds:
            await ctx.run(work, f"add {amount}", seconds)
        total += amount
        return Total(total)

    async def double() -> int:
        nonlocal total
        total *= 2
        return total

    async with ctx.serve(add, double):
        next = await ctx.promise("next", str)
        if next == "raise":
            raise KeyError(next)
        if next == "continue inside":
            await ctx.continue_as_new(total)
    if next == "continue":
        await ctx.continue_as_new(total)
    return total


class Askers:
    """Requests that are made in the background, in order, and what came of each."""

    def __init__(self, nursery):
        self.nursery = nursery
        self.got = []

    async def ask(self, request):
        async def wait(index):
            try:
                self.got[index] = await request
            except Exception as error:
                self.got[index] = error

        self.got.append("waiting")
        self.nursery.start_soon(wait, len(self.got) - 1)
        await trio.sleep(0.01)

    def errors(self):
        return [f"{type(each).__name__}: {each}" for each in self.got]


@pytest.fixture
def askers(nursery):
    return Askers(nursery)


def stored(world, part, id="it"):
    return world.store.read(lambda view: view.scan(keys.of(view.execution(id).key_space, part)))


@pytest.mark.parametrize("linger", [0, 5])
async def test_the_asker_gets_the_result_or_the_error(world, linger):
    async with world.engine([counter], linger=linger) as engine:
        handle = await engine.start("it", counter)
        assert await engine.ask("it", "add", 2) == {"value": 2}
        assert await engine.ask("it", "add", amount=3).returns(Total) == Total(5)
        with pytest.raises(TooMuch):
            await engine.ask("it", "add", 101)
        for wrong in [("one",), (), (1, 2, 3), ("\ud800",)]:
            with pytest.raises(durable.SerializationError, match=r"add|argument"):
                await engine.ask("it", "add", *wrong)
        with pytest.raises(durable.SerializationError):
            await engine.ask("it", "double").returns(str)
        with pytest.raises(durable.NotFound):
            await engine.ask("nobody", "add", 1)
        await engine.resolve("it", "next", "end")
        assert await handle.result() == 10
        await replay([counter], await handle.history())
        await replay([counter], (await handle.history()).export())


async def test_an_execution_that_only_serves_is_suspended(world):
    async with world.engine([counter]) as engine:
        await engine.start("it", counter)
        for total in (1, 2):
            await trio.sleep(DAY)
            assert await status(engine) == "suspended"
            assert await engine.ask("it", "add", 1) == {"value": total}


@pytest.mark.parametrize("worker_is_up", [True, False])
async def test_handlers_run_one_at_a_time_in_the_order_asked(world, log, askers, worker_is_up):
    # A run of one name that is longer than a fetch, and then the names in turn.
    names = ["add"] * 20 + ["double", "add"] * 20 + ["double"] * 20 + ["add"]
    expected, total = [], 0
    async with world.engine([counter] * worker_is_up, dependencies=[log]) as first:
        await first.start("it", counter)
        for index, name in enumerate(names):
            total = total + 1 if name == "add" else total * 2
            expected.append({"value": total} if name == "add" else total)
            await askers.ask(first.ask("it", name, *(1, 5 * (index == 0)) * (name == "add")))
        async with world.engine([counter], dependencies=[log]):
            await trio.sleep(10)
    assert askers.got == expected


async def test_a_key_gives_the_same_answer_during_and_after(world, log, askers):
    async with world.engine([counter], dependencies=[log]) as engine:
        handle = await engine.start("it", counter)
        for _ in range(2):
            await askers.ask(engine.ask("it", "add", 1, 5).key("a"))
        assert await engine.ask("it", "double").key("a") == 2
        await engine.resolve("it", "next", "continue")
        await trio.sleep(1)
        assert await engine.ask("it", "add", 1, 5).key("a") == {"value": 1}
        await engine.resolve("it", "next", "end")
        assert await handle.result() == 2
        assert await engine.ask("it", "add", 1, 5).key("a") == {"value": 1}
        with pytest.raises(Conflict, match="already resolved"):
            await engine.ask("it", "add", 1).key("b")
    assert askers.got == [{"value": 1}] * 2 and log.begun == ["add 1"]


async def test_giving_up_does_not_withdraw_a_request(world, log):
    async with world.engine() as client:
        await client.start("it", counter)
        with trio.move_on_after(1) as scope:
            await client.ask("it", "add", 7).key("a")
        assert scope.cancelled_caught
    async with world.engine([counter]) as engine:
        assert await engine.ask("it", "double") == 14
        assert await engine.ask("it", "add", 7).key("a") == {"value": 7}


async def test_a_crash_in_a_handler_applies_its_request_once(world, log, askers):
    async with world.engine() as client:
        async with world.engine([counter], dependencies=[log]) as engine:
            await engine.start("it", counter)
            await client.ask("it", "add", 1)
            await askers.ask(client.ask("it", "add", 2, 5))
            crash(engine)
        assert askers.got == ["waiting"]
        async with world.engine([counter], dependencies=[log]):
            assert await client.ask("it", "double") == 6
    assert askers.got == [{"value": 3}] and len(set(log.keys)) == 1


async def test_an_answer_is_not_seen_before_it_is_stored(world, askers):
    engines = []

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        async def draw() -> float:
            value = await ctx.random()
            if engines:
                trio.lowlevel.current_trio_token().run_sync_soon(crash, engines.pop())
            return value

        async with ctx.serve(draw):
            await ctx.promise("end", None)

    async with world.engine() as client:
        async with world.engine([flow]) as engine:
            handle = await client.start("it", flow)
            engines.append(engine)
            await askers.ask(client.ask("it", "draw"))
        assert askers.got == ["waiting"]
        async with world.engine([flow]):
            await trio.sleep(1)
        assert askers.got == [c.result for c in await handle.history() if c.kind == "handler"]


async def test_a_request_waits_for_a_block_that_serves_it(world, askers):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        async def early() -> str:
            return "early"

        async def late() -> str:
            return "late"

        for handler in (early, late):
            async with ctx.serve(handler):
                await ctx.sleep(10)

    async with world.engine([flow], linger=0) as engine:
        handle = await engine.start("it", flow)
        for name in ("late", "typo", "early"):
            await askers.ask(engine.ask("it", name))
        assert askers.got == ["waiting", "waiting", "early"]
        waiting = world.store.read(lambda view: asks.waiting(view, view.execution("it")))
        assert waiting == {"late": 1, "typo": 1}
        await handle.result()
        await trio.sleep(0.01)
    assert askers.got[0] == "late"
    assert "Conflict: execution 'it' ended without serving this request for 'typo'" in str(
        askers.errors()[1]
    )


@pytest.mark.parametrize("next", ["end", "continue"])
async def test_leaving_waits_for_the_handler_in_hand(world, log, askers, next):
    async with world.engine([counter], dependencies=[log]) as engine:
        await engine.start("it", counter)
        await askers.ask(engine.ask("it", "add", 1, 5))
        await askers.ask(engine.ask("it", "double"))
        await engine.resolve("it", "next", next)
        await trio.sleep(10)
    assert askers.got[0] == {"value": 1}
    assert askers.got[1] == 2 if next == "continue" else isinstance(askers.got[1], Conflict)


@pytest.mark.parametrize("how", ["cancel", "terminate", "raise", "timeout", "continue inside"])
async def test_no_asker_waits_on_a_block_that_is_cut_short(world, log, askers, how):
    async with world.engine([counter], dependencies=[log]) as engine, world.engine() as client:
        await engine.start("it", counter).timeout(2 if how == "timeout" else DAY)
        await askers.ask(client.ask("it", "add", 1, 5).key("a"))
        await askers.ask(client.ask("it", "double"))
        if how in ("cancel", "terminate"):
            await getattr(engine, how)("it")
        elif how != "timeout":
            await engine.resolve("it", "next", how)
        await trio.sleep(3)
        with pytest.raises(Conflict, match="cancelled before it answered"):
            await client.ask("it", "add", 1, 5).key("a")
    cut_off, behind = askers.errors()
    assert cut_off.startswith("Conflict: handler 'add'") and log.done == []
    assert behind == "int: 0" if how == "continue inside" else "without serving" in behind
    assert stored(world, keys.REQUEST) == stored(world, keys.RECEIPT) == []


async def test_handlers_obey_the_scopes_around_their_block(world, log, askers):
    @durable.function
    async def flow(ctx: durable.Context) -> str:
        async def slow() -> None:
            async with ctx.compensation() as undo:
                undo.push(work, "undo")
                await ctx.run(work, "slow", 100)

        async def impatient() -> None:
            with ctx.fail_after(1):
                await ctx.sleep(100)

        with ctx.move_on_after(10):
            async with ctx.serve(slow, impatient):
                await ctx.promise("never", None)
        return "went on"

    async with world.engine([flow], dependencies=[log]) as engine:
        handle = await engine.start("it", flow)
        await askers.ask(engine.ask("it", "impatient"))
        await askers.ask(engine.ask("it", "slow"))
        assert await handle.result() == "went on"
        await replay([flow], await handle.history())
        await trio.sleep(0.01)
    assert list(map(type, askers.got)) == [trio.TooSlowError, Conflict] and log.done == ["undo"]


async def test_a_handler_that_cancels_its_own_block_still_answers(world):
    @durable.function
    async def flow(ctx: durable.Context) -> str:
        async def stop() -> str:
            scope.cancel()
            return "stopping"

        with trio.CancelScope() as scope:
            async with ctx.serve(stop):
                await ctx.promise("never", None)
        await ctx.sleep(1)
        return "stopped"

    async with world.engine([flow], linger=0) as engine:
        handle = await engine.start("it", flow)
        assert await engine.ask("it", "stop") == "stopping"
        assert await handle.result() == "stopped"


async def test_two_blocks_may_share_a_name(world, askers):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        async def slow(number: int) -> int:
            await ctx.sleep(10)
            return number

        async with ctx.serve(slow), ctx.serve(slow, echo):
            await ctx.promise("end", None)

    async with world.engine([flow], linger=0) as engine:
        await engine.start("it", flow)
        for number in range(4):
            await askers.ask(engine.ask("it", "slow", number))
        await askers.ask(engine.ask("it", "echo", 4))
        await trio.sleep(21)
    assert askers.got == list(range(5))


async def test_a_request_in_time_beats_a_deadline_that_no_worker_saw(world, askers):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        with ctx.move_on_after(2 * DAY):
            async with ctx.serve(echo):
                await ctx.promise("never", None)

    async with world.engine([flow]) as engine:
        await engine.start("it", flow)
        await trio.sleep(10)
    async with world.engine() as client:
        for number in range(2):
            await trio.sleep(1.5 * DAY)
            await askers.ask(client.ask("it", "echo", number))
        async with world.engine([flow]):
            await trio.sleep(1)
    assert askers.got[0] == 0 and isinstance(askers.got[1], Conflict)


async def test_a_handler_that_misbehaves_fails_only_its_asker(world):
    @durable.function
    def fail() -> None:
        raise TooMuch

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        async def wrong_result() -> int:
            return "one"

        async def forget_a_failure() -> None:
            ctx.run(fail).spawn()

        async def start_over() -> None:
            await ctx.continue_as_new()

        async with ctx.serve(wrong_result, forget_a_failure, start_over):
            await ctx.promise("end", None)

    async with world.engine([flow]) as engine:
        handle = await engine.start("it", flow)
        for name, error in [
            ("wrong_result", durable.SerializationError),
            ("forget_a_failure", TooMuch),
            ("start_over", RuntimeError),
        ]:
            with pytest.raises(error):
                await engine.ask("it", name)
        await engine.resolve("it", "end", None)
        await handle.result()


async def test_serve_refuses_what_is_not_a_handler(world):
    async def fine() -> None: ...

    async def unstorable(lock: trio.Lock) -> None: ...

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        for handlers, error, message in [
            ((), TypeError, "at least one"),
            ((print,), TypeError, "async def"),
            ((work,), TypeError, "ctx.run"),
            ((fine(),), TypeError, "not a call"),
            ((fine, fine), ValueError, "two handlers"),
            ((unstorable,), durable.SerializationError, "lock"),
        ]:
            with pytest.raises(error, match=message):
                ctx.serve(*handlers)

    async with world.engine([flow]) as engine:
        await engine.run("it", flow)


def serving(*handlers):
    @durable.function(name="flow")
    async def flow(ctx: durable.Context) -> None:
        async with ctx.serve(*handlers):
            await ctx.promise("end", None)

    return flow


async def echo(value: int) -> int:
    return value


async def test_a_handler_may_be_added_but_not_taken_from_its_history(world, askers):
    async def other() -> None: ...

    async def narrowed(value: str) -> str: ...

    narrowed.__name__ = "echo"
    async with world.engine([serving(echo)]) as engine:
        await engine.start("it", "flow")
        await engine.ask("it", "echo", 1)
    async with world.engine() as client:
        await askers.ask(client.ask("it", "echo", 2).key("a"))
        await assert_blocked(world, serving(other), "Restore the handler")
        await assert_blocked(world, serving(narrowed), "no longer fits")
        assert isinstance(askers.got[0], durable.Blocked)
        with pytest.raises(durable.Blocked):
            await client.ask("it", "echo", 3)
    async with world.engine([serving(other, echo)]) as engine:
        assert await engine.ask("it", "other") is None
        assert await engine.ask("it", "echo", 2).key("a") == 2
        history = await (await engine.get("it")).history()
    assert [call.result for call in history if call.kind == "handler"] == [1, 2, None]


@dataclasses.dataclass
class Ticket:
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


async def test_a_generated_default_in_a_request_holds_on_replay(world):
    @durable.function
    async def flow(ctx: durable.Context) -> uuid.UUID:
        seen = []

        async def take(ticket: Ticket) -> uuid.UUID:
            seen.append(ticket.id)
            return ticket.id

        async with ctx.serve(take):
            await ctx.sleep(10)
        return seen[0]

    async with world.engine([flow], linger=0) as engine:
        handle = await engine.start("it", flow)
        assert await engine.ask("it", "take", {}).returns(uuid.UUID) == await handle.result()


async def test_a_block_records_what_its_handlers_take(world):
    async with world.engine([counter]) as engine:
        await engine.start("it", counter)
        await trio.sleep(1)
    calls = world.store.read(lambda view: queries.open_calls(view, view.execution("it")))
    [block] = [call for call, _ in calls if call.kind == "serve"]
    assert {
        name: [(p.name, p.required, Expectation(bytes(p.expects)).label) for p in parameters]
        for name, parameters in decode_handlers(block.expects).items()
    } == {"add": [("amount", True, "int"), ("seconds", False, "float")], "double": []}


async def test_a_fork_has_the_requests_in_its_history_and_no_others(world, log, askers):
    async with world.engine([counter], dependencies=[log]) as engine:
        handle = await engine.start("it", counter)
        await engine.ask("it", "add", 1)
        await askers.ask(engine.ask("it", "add", 2, 5))
        await askers.ask(engine.ask("it", "add", 10))
        [step] = [call for call in await handle.history() if call.kind == "step"]
        await engine.fork("it", "copy", before=step.id)
        assert await engine.ask("copy", "double") == 6
        await trio.sleep(1)
    assert askers.got == [{"value": 3}, {"value": 13}]
    assert len(stored(world, keys.ANSWER, "copy")) == 1


async def test_a_retry_finishes_the_handler_and_forgets_those_turned_away(world, log, askers):
    broken = [True]

    @durable.function
    async def ship() -> None:
        await trio.sleep(2 if broken else 20)
        if broken:
            raise TooMuch

    @durable.function
    async def flow(ctx: durable.Context) -> list[str]:
        notes = []

        async def note(text: str) -> int:
            if not text:
                raise TooMuch
            notes.append(await ctx.run(work, text, 5))
            return len(notes)

        async with ctx.serve(note):
            await ctx.run(ship)
        return notes

    async with world.engine([flow], dependencies=[log]) as engine:
        handle = await engine.start("it", flow)
        for text in ("", "in hand", "behind", "asked again"):
            await askers.ask(engine.ask("it", "note", text).key(text or "empty"))
        await trio.sleep(3)
        assert list(map(type, askers.got)) == [TooMuch, Conflict, Conflict, Conflict]
        broken.clear()
        await engine.retry("it")
        assert await engine.ask("it", "note", "asked again").key("asked again") == 2
        assert await engine.ask("it", "note", "in hand").key("in hand") == 1
        assert await handle.result() == ["in hand", "asked again"]


async def test_answers_expire_and_a_purge_leaves_none(world):
    async with world.engine([counter]) as engine:
        await engine.start("it", counter)
        await engine.ask("it", "add", 1).key("a")
        for _ in range(20):
            await engine.ask("it", "add", 0)
        await trio.sleep(29 * DAY)
        for _ in range(2):
            await engine.ask("it", "add", 0)
        assert len(stored(world, keys.ANSWER)) == len(stored(world, keys.EXPIRY)) == 3
        assert await engine.ask("it", "add", 1).key("a") == {"value": 1}
        await trio.sleep(2 * DAY)
        await engine.ask("it", "add", 0)
        assert await engine.ask("it", "add", 1).key("a") == {"value": 2}
        await engine.terminate("it")
        await engine.purge(older_than=0)
        assert world.store.read(lambda view: view.scan(keys.EXECUTION)) == []
        with pytest.raises(durable.NotFound):
            await engine.ask("it", "add", 1).key("a")


async def test_requests_that_nobody_serves_do_not_shut_out_the_rest(world, askers, monkeypatch):
    monkeypatch.setattr(asks, "MAX_WAITING", 5)
    monkeypatch.setattr(asks, "SHARE_OF_EACH_NAME", 2)
    async with world.engine([counter]) as engine:
        await engine.start("it", counter)
        for _ in range(6):
            await askers.ask(engine.ask("it", "typo"))
        assert askers.got[:5] == ["waiting"] * 5
        assert isinstance(askers.got[5], durable.LimitExceeded)
        assert await engine.ask("it", "add", 1) == {"value": 1}


async def test_a_damaged_request_or_receipt_stops_no_other(world, askers):
    def damage(txn):
        serial = txn.execution("it").serial
        txn.put(keys.of(serial, keys.request_queue("add") + keys.number(1)), b"\xc1")
        txn.put(keys.of(serial, keys.RECEIPT + keys.request_id("add", "b")), b"\xc1")

    async with world.engine() as client:
        await client.start("it", counter)
        for amount, key in enumerate("abc", 1):
            await askers.ask(client.ask("it", "add", amount).key(key))
        world.store.write(damage)
        async with world.engine([counter]):
            await trio.sleep(1)
            await client.resolve("it", "next", "end")
            await trio.sleep(1)
    assert isinstance(askers.got[0], Conflict) and askers.got[1:] == [{"value": 2}, {"value": 5}]


# From a workflow.


@durable.function
async def caller(ctx: durable.Context, seconds: float) -> list[int]:
    first = await ctx.ask("it", "add", 1, seconds).returns(Total)
    return [first.value, await ctx.ask("it", "double")]


@pytest.mark.parametrize("crash_at", [None, 1, 5.5])
async def test_a_workflow_asks_exactly_once(world, log, crash_at):
    async with world.engine([counter, caller], dependencies=[log], linger=0) as engine:
        await engine.start("it", counter)
        await engine.start("caller", caller, 5)
        await trio.sleep(0.5)
        assert await status(engine, "caller") == "suspended"
        if crash_at:
            await trio.sleep(crash_at)
            crash(engine)
    async with world.engine([counter, caller], dependencies=[log]) as engine:
        assert await engine.run("caller", caller, 5) == [1, 2]
        await replay([caller], await (await engine.get("caller")).history())
    assert stored(world, keys.ANSWER) == stored(world, keys.REPLY, "caller") == []


async def test_a_workflow_gets_the_errors_that_any_asker_would(world, log):
    @durable.function
    async def flow(ctx: durable.Context) -> list[str]:
        errors = []
        for ask in [
            lambda: ctx.ask("nobody", "add", 1),
            lambda: ctx.ask("it", "add", 101),
            lambda: ctx.ask("it", "add", "one"),
            lambda: ctx.ask("it", "double").returns(str),
            lambda: ctx.ask("it", "add", 1, 5).timeout(1),
            lambda: ctx.ask("it", "typo"),
            lambda: ctx.ask("it", "double"),
        ]:
            try:
                await ask()
            except Exception as error:
                errors.append(type(error).__name__)
        return errors

    async with world.engine([counter, flow], dependencies=[log], linger=0) as engine:
        served = await engine.start("it", counter)
        handle = await engine.start("asker", flow)
        await trio.sleep(10)
        await engine.resolve("it", "next", "end")
        assert await served.result() == 1
        unfit = ["SerializationError"] * 2
        ended = ["Conflict"] * 2
        assert await handle.result() == ["NotFound", "TooMuch", *unfit, "TooSlowError", *ended]


async def test_workflows_and_outsiders_share_a_key(world, log):
    @durable.function
    async def flow(ctx: durable.Context) -> Total:
        return await ctx.ask("it", "add", 1, 5).key("a").returns(Total)

    async with world.engine([counter, flow], dependencies=[log]) as engine:
        await engine.start("it", counter)
        handles = [await engine.start(id, flow) for id in "ab"]
        assert await engine.ask("it", "add", 1, 5).key("a") == {"value": 1}
        handles.append(await engine.start("c", flow))
        assert [await each.result() for each in handles] == [Total(1)] * 3
    assert log.begun == ["add 1"]


@pytest.mark.parametrize("pause", [0, 10])
async def test_a_retried_asker_does_not_ask_twice(world, log, pause):
    @durable.function
    async def flow(ctx: durable.Context) -> Total:
        return await ctx.ask("it", "add", 1, 5).returns(Total).timeout(3.5)

    async with world.engine([counter, flow], dependencies=[log]) as engine:
        await engine.start("it", counter)
        with pytest.raises(trio.TooSlowError):
            await engine.run("asker", flow)
        await trio.sleep(pause)
        assert await (await engine.retry("asker")).result() == Total(1)
        assert await engine.ask("it", "double") == 2
