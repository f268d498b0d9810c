"""A function gets the call that its author wrote."""

import asyncio
import dataclasses
import datetime as dt
import functools
import json
import sys
from decimal import Decimal
from typing import Annotated, Generic, Self

import pydantic
import pytest
import trio
from typing_extensions import TypeAliasType, TypeVar

import trio_durable as durable
from tests.world import crash
from trio_durable._values import describe_error, plain, same_untyped_arguments

from .support import anatomy, codec, round_trip

CALLS = [
    (("a",), {}),
    (("a", 2), {}),
    (("a",), {"dry_run": True}),
    ((), {"dry_run": True, "name": "a"}),
    (("a", 2, True), {}),
]


def spy(seen):
    def decorate(fn):
        @functools.wraps(fn)
        async def wrapper(*args, **kwargs):
            given = tuple(arg for arg in args if not isinstance(arg, durable.Context))
            seen.append((given, list(kwargs.items())))
            return await fn(*args, **kwargs)

        return wrapper

    return decorate


async def erase(name: str, depth: int = 1, dry_run: bool = False) -> None: ...


async def erase_all(
    ctx: durable.Context, name: str, depth: int = 1, dry_run: bool = False
) -> None: ...


def signature(fn):
    return codec.signature(fn, skip_first=False, name="erase")


async def test_a_wrapper_sees_each_call_as_it_was_written(world):
    seen = []
    step, flow = durable.function(spy(seen)(erase)), durable.function(spy(seen)(erase_all))

    @durable.function
    async def parent(ctx: durable.Context) -> None:
        for args, kwargs in CALLS:
            await ctx.run(step, *args, **kwargs)
            await ctx.run(flow, *args, **kwargs)
            await ctx.rpc(flow, *args, **kwargs)
            await ctx.rpc("erase_all", *args, **kwargs)

    async with world.engine([parent, step, flow]) as engine:
        await engine.run("parent", parent)
        assert seen == [(args, list(kwargs.items())) for args, kwargs in CALLS for _ in range(4)]
        for number, (args, kwargs) in enumerate(CALLS):
            for fn in (step, flow):
                seen.clear()
                await engine.run(f"{fn.name}-{number}", fn, *args, **kwargs)
                assert seen == [(args, list(kwargs.items()))]


async def test_a_wrapper_sees_a_scheduled_call_as_it_was_written(world):
    seen = []
    flow = durable.function(spy(seen)(erase_all))
    async with world.engine([flow]) as engine:
        await engine.schedule("nightly", "* * * * *", flow, "a", dry_run=True)
        await trio.sleep(90)
    assert seen == [(("a",), [("dry_run", True)])]


async def test_replay_and_a_repeated_start_match_however_arguments_are_passed(world):
    seen, steps = [], []
    step = durable.function(spy(steps)(erase))

    @durable.function
    @spy(seen)
    async def flow(ctx: durable.Context, name: str, dry_run: bool = False) -> None:
        await (ctx.run(step, name) if len(seen) == 1 else ctx.run(step, name=name))
        await ctx.promise("go", None)

    async with world.engine([flow]) as engine:
        await engine.start("x", flow, "a", dry_run=True)
        await trio.sleep(0.1)
        crash(engine)
    async with world.engine([flow]) as engine:
        await engine.resolve("x", "go", None)
        await engine.run("x", flow, "a", True)
        described = await (await engine.get("x")).describe()
    assert described.arguments == {"name": "a", "dry_run": True}
    assert seen == [(("a",), [("dry_run", True)])] * 2
    assert len(steps) == 1


def test_how_a_call_was_written_is_neither_shown_nor_compared():
    stored = signature(spy([])(erase)).encode(("a",), {"depth": 2})
    assert plain(stored) == {"name": "a", "depth": 2}
    assert same_untyped_arguments(stored, codec.encode_untyped_arguments(["a", 2], {}))
    assert signature(erase).decode(stored) == (["a", 2], {})


def test_arguments_that_were_stored_before_there_was_a_wrapper_come_by_position():
    wrapped = signature(spy([])(erase))
    assert wrapped.decode(b'{"name":"a","depth":2}') == (["a", 2], {})
    assert wrapped.decode(b'{"name":"a","dry_run":true}') == (["a"], {"dry_run": True})


def test_a_method_is_refused_and_pointed_to_dependencies():
    class Mailer:
        def send(self, to: str) -> None: ...
        def typed(self: Self) -> None: ...
        def named(self: "Mailer") -> None: ...
        async def flow(self, ctx: durable.Context) -> None: ...
        @classmethod
        def make(cls) -> None: ...

    for name in ("send", "typed", "named", "flow", "make"):
        with pytest.raises(TypeError, match=r"is a method.*dependencies=.*dependency\(Mailer\)"):
            durable.function(vars(Mailer)[name])


@dataclasses.dataclass
class Till:
    cents: int

    def add(self, more: int) -> int:
        return self.cents + more

    @durable.function
    @staticmethod
    def double(n: int) -> int:
        return 2 * n

    @staticmethod
    @durable.function
    def triple(n: int) -> int:
        return 3 * n


async def test_a_method_that_needs_no_unstorable_self_is_a_step(world):
    add = durable.function(Till(1).add)
    async with world.engine([add, Till.double, Till.triple]) as engine:
        assert await engine.run("a", add, 2) == 3
        assert await engine.run("c", Till.double, 3) == 6
        assert await engine.run("d", Till.triple, 3) == 9


Ctx = TypeAliasType("Ctx", durable.Context)
Noted = TypeAliasType("Noted", "Annotated[Ctx, 'note']")


@pytest.mark.parametrize(
    "annotation",
    [Ctx, Noted, "Noted", Annotated[durable.Context, "note"], "Annotated[hidden.Context, 'note']"],
)
async def test_a_context_is_found_behind_aliases_and_annotated(world, annotation):
    async def step(info: Annotated[durable.Info, "note"]) -> int:
        return info.attempt

    async def flow(ctx) -> int:
        return await ctx.run(durable.function(step))

    flow.__annotations__["ctx"] = annotation
    flow = durable.function(flow)
    async with world.engine([flow]) as engine:
        assert await engine.run("x", flow) == 1


Amount = TypeVar("Amount", default=Decimal)


@dataclasses.dataclass
class Price(Generic[Amount]):
    amount: Amount


def test_a_type_variable_without_an_argument_stands_for_its_default():
    Prices = TypeAliasType("Prices", list[Amount], type_params=(Amount,))
    assert type(round_trip(Price, Price(Decimal(1))).amount) is Decimal
    assert type(round_trip(Prices, [Decimal(1)])[0]) is Decimal
    assert type(round_trip(Price[int], Price(1)).amount) is int

    class Model(pydantic.BaseModel, Generic[Amount]):
        amounts: list[Amount]

    assert type(round_trip(Model, Model(amounts=[1])).amounts[0]) is Decimal


@pytest.mark.parametrize("amount", [1.5, None, True, "free", [1], {"a": 1}])
def test_a_bare_generic_reads_what_format_1_stored_without_regard_to_its_default(amount):
    stored = json.dumps({"amount": amount}).encode()
    assert anatomy(codec.shape(Price).decode(stored)) == anatomy(Price(amount))


@pytest.mark.parametrize("amount", [1, 1.5, "12", {"a": 1}])
def test_a_bare_generic_still_takes_plain_json(amount):
    assert anatomy(round_trip(Price, Price(amount))) == anatomy(Price(amount))
    sent = codec.encode_untyped(Price(amount))
    assert codec.shape(Price[type(amount)]).decode(sent) == Price(amount)


@pytest.mark.parametrize("default", [trio.Lock, "Unimported"])
def test_a_default_that_cannot_be_stored_is_passed_over(default):
    Item = TypeVar("Item", default=default)
    assert round_trip(TypeAliasType("Items", list[Item], type_params=(Item,)), [1]) == [1]


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (erase, {"loop": "curio"}, ValueError, "'trio'.*'asyncio'"),
        (erase, {"heartbeat": 0}, ValueError, "more than 0"),
        (erase, {"heartbeat": "1"}, TypeError, "heartbeat must be seconds"),
        (signature, {"loop": "trio"}, TypeError, "plain def"),
        (erase_all, {"heartbeat": 1}, TypeError, "for steps"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(fn, options, error, message):
    with pytest.raises(error, match=message):
        durable.function(fn, **options)


async def test_a_step_runs_with_its_loop_and_its_heartbeat(tmp_path):
    @durable.function(loop="asyncio")
    async def on_asyncio() -> bool:
        return asyncio.current_task() is not None

    @durable.function(heartbeat=dt.timedelta(milliseconds=10))
    async def silent() -> None:
        await trio.sleep_forever()

    async with durable.open_engine(tmp_path / "store", [on_asyncio, silent]) as engine:
        assert await engine.run("a", on_asyncio)
        with pytest.raises(trio.TooSlowError):
            await engine.run("b", silent)


LAZY = """
@durable.function
async def total(ctx: durable.Context, order: Later) -> int: ...

@dataclasses.dataclass
class Later:
    log: ClassVar[Unimported]
    n: int

@dataclasses.dataclass
class Hidden:
    n: Unimported
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_lazy_annotations_are_read_as_postponed_ones_are():
    names = globals() | {"ClassVar": __import__("typing").ClassVar}
    exec(LAZY, names)
    total = codec.signature(names["total"].__wrapped__, skip_first=True, name="total")
    assert total.decode(total.encode((names["Later"](1),), {})) == ([names["Later"](1)], {})
    with pytest.raises(durable.SerializationError, match=r"Hidden\.n.*Unimported.*TYPE_CHECKING"):
        codec.shape(names["Hidden"])


async def test_a_stored_traceback_holds_only_the_users_frames(world):
    @durable.function
    def fail() -> None:
        raise KeyError(1)

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        await ctx.run(fail)

    async with world.engine([flow]) as engine:
        with pytest.raises(KeyError) as caught:
            await engine.run("x", flow)
    report = describe_error(codec.encode_error(caught.value.with_traceback(None))).traceback
    frames = [line.rpartition(" ")[2] for line in report.splitlines() if line.startswith("  File")]
    assert frames == ["flow", "fail"]
