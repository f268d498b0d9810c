"""Random workflow programs, as plain data, and the workflow that interprets them.

Every branch appends to one shared list, and every step's argument is a digest of that list, so
any change in the order of turns shows. Every wait is bounded, so every program ends.
"""

import zlib
from collections import Counter, defaultdict
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial

import attrs
import trio
from hypothesis import strategies as st

import trio_durable as durable
from tests.internals import run_of

TOPICS = ("a", "b")
LOSSY = ("slide", "drop")

# Few and small, so that ties are common.
seconds = st.integers(0, 3)
topics = st.sampled_from(TOPICS)


def node(name, *parts):
    return st.tuples(st.just(name), *parts).map(list)


MANNERS = [
    "plain",
    "plain",
    "deferred",
    "stubborn",
    "slow to stop",
    "flaky",
    "failing",
    "throttled",
]
_steps = node("step", st.sampled_from(MANNERS), seconds, st.none() | seconds)
_leaves = st.one_of(
    _steps,
    node("spawn", st.sampled_from(MANNERS), seconds),
    node("rivals", st.sampled_from(MANNERS), seconds, seconds),
    node("sleep", seconds),
    node("mark"),
    node("fail"),
    node("join"),
    node("cancel", st.integers(0, 2)),
    node("random"),
    node("put", seconds),
    node("take", seconds),
    node("spill", st.sampled_from(LOSSY), st.integers(1, 3)),
    node("scoop", st.sampled_from(LOSSY), seconds),
    node("receive", topics, seconds),
    node("post", topics),
    node("promise", seconds),
)


@cache
def blocks(depth):
    if not depth:
        return st.lists(_leaves, min_size=1, max_size=2)
    block = blocks(depth - 1)
    branches = st.lists(block, min_size=2, max_size=3)
    compound = st.one_of(
        node("nursery", branches),
        node("gather", branches, st.none() | st.integers(1, 2), st.booleans()),
        node("race", branches),
        node("deadline", seconds, st.booleans(), block),
        node("catch", block),
        node("cleanup", block, block),
        node("compensate", block, block),
        node("call", st.sampled_from(["run", "rpc", "spawn"]), st.none() | seconds, block),
        node("semaphore", seconds, block),
        node("limit", seconds, block),
    )
    statement = st.integers(0, 3).flatmap(lambda n: compound if n else _leaves)
    return st.lists(statement, min_size=1, max_size=2)


# Several lines at once, each surviving its own failures, so that a program rarely ends early.
programs = st.lists(blocks(2) | blocks(3), min_size=1, max_size=3).map(
    lambda lines: [["nursery", [[["catch", line]] for line in lines]], ["step", "plain", 0, None]]
)


@attrs.define
class Trace:
    """One run of the code: the shared list, each item with the journal's length at the time."""

    stored: int
    items: list = attrs.Factory(list)
    unwound: bool = False

    def upto(self, position):
        return [item for item in self.items if item[0] <= position]


@attrs.define
class Seen:
    """What a test sees from outside."""

    traces: dict = attrs.Factory(lambda: defaultdict(list))
    attempts: Counter = attrs.Factory(Counter)


seen = Seen()


class Failure(Exception):
    pass


async def _work(info, manner, duration, digest):
    seen.attempts[info.id, info.attempt] += 1
    try:
        with trio.CancelScope(shield=manner == "stubborn"):
            await trio.sleep(duration)
    finally:
        if manner == "slow to stop":
            with trio.CancelScope(shield=True):
                await trio.sleep(1)
    if manner == "failing" or (manner == "flaky" and info.attempt < 3):
        raise (Failure if manner == "failing" else ConnectionError)(digest)
    return digest


@durable.function(retry=durable.Retry(on=ConnectionError, initial=1, factor=1, jitter=False))
async def strict(info: durable.Info, manner: str, duration: int, digest: int) -> int:
    return await _work(info, manner, duration, digest)


@durable.function(durability="deferred")
async def deferred(info: durable.Info, manner: str, duration: int, digest: int) -> int:
    return await _work(info, manner, duration, digest)


_interpreter = ContextVar("interpreter")


@durable.function
async def interpret(ctx: durable.Context, block: list, address: str) -> int:
    interpreter = Interpreter(ctx, address)
    _interpreter.set(interpreter)
    await interpreter.block(block, "p", ())
    return interpreter.digest


@durable.function
async def nested(ctx: durable.Context, block: list, path: str) -> int:
    interpreter = _interpreter.get()
    await interpreter.block(block, path, ())
    return interpreter.digest


def outline(error):
    if isinstance(error, BaseExceptionGroup):
        return [outline(each) for each in error.exceptions]
    return repr(error) if isinstance(error, Failure) else type(error).__name__


def is_engines_own(error):
    """Whether this is the engine unwinding the code, rather than something that happened to it."""
    return not isinstance(error, Exception | trio.Cancelled | BaseExceptionGroup)


def is_expected(error):
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_expected, error.exceptions))
    return isinstance(
        error, Failure | trio.TooSlowError | trio.Cancelled | durable.ExecutionCancelled
    )


class Interpreter:
    """Each ``do_`` method is a statement. ``scopes`` are the cancel scopes around it."""

    def __init__(self, ctx, address):
        self.ctx = ctx
        self.address = address
        self.trace = Trace(run_of(ctx).execution.position)
        seen.traces[ctx.id].append(self.trace)
        self.digest = 0
        self.futures = []
        self.sender, self.receiver = ctx.open_channel(1)
        self.lossy = {policy: ctx.open_channel(1, overflow=policy) for policy in LOSSY}
        self.semaphore = ctx.semaphore(1)

    def log(self, path, what, value=None):
        if not self.trace.unwound:
            self.trace.items.append((run_of(self.ctx).journal.position, path, what, value))
            self.digest = zlib.crc32(repr((path, what, value)).encode(), self.digest)

    async def block(self, block, path, scopes):
        for index, (name, *parts) in enumerate(block):
            here = f"{path}.{index}"
            try:
                value = await getattr(self, f"do_{name}")(here, scopes, *parts)
            except BaseException as error:
                self.trace.unwound |= is_engines_own(error)
                self.log(here, "raised" if is_expected(error) else "BUG", outline(error))
                raise
            self.log(here, name, value)
        return path

    def branches(self, blocks, path, scopes):
        return [partial(self.block, each, f"{path}/{n}", scopes) for n, each in enumerate(blocks)]

    def step(self, manner, duration):
        fn = deferred if manner == "deferred" else strict
        call = self.ctx.run(fn, manner, duration, self.digest)
        return call.throttle("api", 1) if manner == "throttled" else call

    async def do_step(self, path, scopes, manner, duration, timeout):
        digest, call = self.digest, self.step(manner, duration)
        assert await (call if timeout is None else call.timeout(timeout)) == digest

    async def do_spawn(self, path, scopes, manner, duration):
        self.futures.append(self.step(manner, duration).spawn())

    async def do_rivals(self, path, scopes, manner, duration, nap):
        self.futures.append(step := self.step(manner, duration).spawn())
        return await self.ctx.race(step, self.ctx.sleep(nap).spawn())

    async def do_join(self, path, scopes):
        # A future may be that of the sub-workflow that this is in.
        with self.ctx.move_on_after(5):
            return await self.futures.pop(0) if self.futures else None

    async def do_sleep(self, path, scopes, duration):
        await self.ctx.sleep(duration)

    async def do_mark(self, path, scopes):
        pass

    async def do_fail(self, path, scopes):
        raise Failure(path)

    async def do_cancel(self, path, scopes, outward):
        if scopes:
            scopes[-1 - outward % len(scopes)].cancel()

    async def do_random(self, path, scopes):
        return await self.ctx.random()

    async def do_put(self, path, scopes, patience):
        with self.ctx.move_on_after(patience):
            await self.sender.send(path)
            self.log(path, "channel sent", path)

    async def do_take(self, path, scopes, patience):
        with self.ctx.move_on_after(patience):
            self.log(path, "channel gave", await self.receiver.receive())

    async def do_spill(self, path, scopes, policy, count):
        sender, _ = self.lossy[policy]
        for number in range(count):
            await sender.send(f"{path} {number}")
        return sender.statistics().dropped

    async def do_scoop(self, path, scopes, policy, patience):
        with self.ctx.move_on_after(patience):
            return await self.lossy[policy][1].receive()

    async def do_receive(self, path, scopes, topic, patience):
        try:
            self.log(path, f"mail {topic}", await self.ctx.receive(topic, int).timeout(patience))
        except trio.TooSlowError:
            return "nothing"

    async def do_post(self, path, scopes, topic):
        with suppress(durable.Conflict):
            await self.ctx.send(self.address, topic, -1)

    async def do_promise(self, path, scopes, patience):
        with self.ctx.move_on_after(patience):
            return await self.ctx.promise("answer", int)

    async def do_nursery(self, path, scopes, blocks):
        async with self.ctx.open_nursery() as nursery:
            *children, body = self.branches(blocks, path, (*scopes, nursery.cancel_scope))
            for child in children:
                nursery.start_soon(child)
            await body()
        return nursery.cancel_scope.cancelled_caught

    async def do_gather(self, path, scopes, blocks, limit, keep_errors):
        branches = self.branches(blocks, path, scopes)
        results = await self.ctx.gather(*branches, limit=limit, return_exceptions=keep_errors)
        for number, result in enumerate(results):
            assert isinstance(result, Exception) or result == f"{path}/{number}"
        return [outline(each) for each in results]

    async def do_race(self, path, scopes, blocks):
        return await self.ctx.race(*self.branches(blocks, path, scopes))

    async def do_deadline(self, path, scopes, duration, fail, block):
        with (self.ctx.fail_after if fail else self.ctx.move_on_after)(duration) as scope:
            await self.block(block, path, (*scopes, scope))
        return scope.cancelled_caught

    async def do_catch(self, path, scopes, block):
        try:
            await self.block(block, path, scopes)
        except* (Failure, trio.TooSlowError, durable.ExecutionCancelled) as group:
            self.log(path, "caught", outline(group))

    async def do_cleanup(self, path, scopes, block, cleanup):
        try:
            await self.block(block, path, scopes)
        finally:
            with trio.CancelScope(shield=True) as scope:
                await self.block(cleanup, f"{path}!", (*scopes, scope))

    async def do_compensate(self, path, scopes, block, undo):
        async with self.ctx.compensation() as compensation:
            compensation.push(strict, "plain", 1, self.digest)
            compensation.push(self.block, undo, f"{path}!", scopes)
            await self.block(block, path, scopes)

    async def do_call(self, path, scopes, how, timeout, block):
        if how == "rpc":
            call = self.ctx.rpc(interpret, block, self.address)
        else:
            call = self.ctx.run(nested, block, path)
        call = call if timeout is None else call.timeout(timeout)
        if how != "spawn":
            return await call
        self.futures.append(call.spawn())

    async def do_semaphore(self, path, scopes, patience, block):
        await self.hold(self.semaphore, "semaphore", path, scopes, patience, block)

    async def do_limit(self, path, scopes, patience, block):
        await self.hold(self.ctx.limit("limit", 1), "limit", path, scopes, patience, block)

    async def hold(self, lock, name, path, scopes, patience, block):
        with self.ctx.move_on_after(patience):
            async with lock:
                self.log(path, f"{name} held", 1)
                try:
                    await self.block(block, path, scopes)
                finally:
                    self.log(path, f"{name} held", -1)
