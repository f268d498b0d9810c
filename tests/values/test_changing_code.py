"""After a deploy an execution has the input that it began with, or it blocks."""

import dataclasses
import datetime as dt
import enum
import random
import re
import sys
import types
from typing import Annotated, Generic, NamedTuple, TypeVar

import attrs
import pydantic
import pytest
import trio
from typing_extensions import TypedDict

import trio_durable as durable
from tests.world import crash
from trio_durable import Blocked, SerializationError

from .support import codec, round_trip

PRELUDE = """
import dataclasses, datetime, decimal, enum, typing, attrs, pydantic, typing_extensions
import trio_durable as durable
"""


T = TypeVar("T")


class Root(pydantic.RootModel[T], Generic[T], frozen=True):
    pass


def deploy(source):
    """A module of its own, as one release of a program would have."""
    module = sys.modules["release"] = types.ModuleType("release")
    module.Root = Root
    exec(PRELUDE + source, vars(module))
    return module


# Each type's values as source. Many are the same JSON, which a changed annotation could misread.
VALUES = {
    "int": ["1", "2", "3"],
    "float": ["1.0", "2.5"],
    "int | None": ["1", "None"],
    "str": ["'aGk='", "'2030-06-01'", "'12'", "'NaN'"],
    "bytes": ["b'hi'", "b''"],
    "datetime.date": ["datetime.date(2030, 6, 1)", "datetime.date.min"],
    "datetime.date | str": ["datetime.date(2030, 6, 1)", "'2030-06-01'"],
    "decimal.Decimal": ["decimal.Decimal(12)", "decimal.Decimal(1)"],
    "tuple[int, ...]": ["(1, 1)", "()"],
    "frozenset[int]": ["frozenset({1})", "frozenset()"],
    "tuple[bytes, str]": ["(b'hi', 'aGk=')"],
    "tuple[str, bytes]": ["('aGk=', b'hi')"],
    "Root[str]": ["Root[str]('aGk=')"],
    "Root[bytes]": ["Root[bytes](b'hi')"],
    "Speed": ["Speed.SLOW", "Speed.FAST"],
    "typing.Literal[Speed.SLOW, Speed.FAST]": ["Speed.SLOW", "Speed.FAST"],
}
HEADS = {
    "dataclass": "@dataclasses.dataclass(frozen=True, kw_only=True)\nclass Order:",
    "attrs": "@attrs.frozen(kw_only=True)\nclass Order:",
    "model": "class Order(pydantic.BaseModel):",
    "open model": "class Order(pydantic.BaseModel, extra='allow'):",
    "typed dict": "class Order(typing_extensions.TypedDict, total=False):",
}


@attrs.define
class Slot:
    """A field or a parameter. Its id stays the same through a rename."""

    id: str
    name: str
    type: str
    default: str | None

    def source(self, has_default=True):
        return f"{self.name}: {self.type}" + f" = {self.default}" * bool(
            self.default and has_default
        )


@attrs.define
class Program:
    kind: str
    fields: list[Slot]
    parameters: list[Slot]
    members: list[str]
    takes_more: bool
    lenient: bool
    declared: dict[str, dict[str, str | None]] = attrs.Factory(dict)
    post_init: str = ""
    suffix: str = ""

    def source(self):
        def declaration(target):
            return f"@durable.renamed(**{self.declared.get(target, {})})"

        order = "typing.Annotated[Order, durable.Lenient]" if self.lenient else "Order"
        parameters = sorted(self.parameters, key=lambda slot: slot.default is not None)
        written = [f"order: {order}", *(slot.source() for slot in parameters)]
        lines = [
            declaration("members"),
            "class Speed(enum.Enum):",
            *(f"    {name} = enum.auto()" for name in self.members),
            declaration("fields"),
            HEADS[self.kind],
            *(f"    {slot.source(self.kind != 'typed dict')}" for slot in self.fields),
            f"    {self.post_init or 'pass'}",
            declaration("parameters"),
            f"def flow({', '.join(written + ['**more: int'] * self.takes_more)}): return locals()",
        ]
        source = "\n".join(lines).replace("Speed.SLOW", f"Speed.{self.slow}")
        return re.sub(r"\b(Order|Speed)\b", rf"\g<0>{self.suffix}", source)

    @property
    def slow(self):
        return "SLOW" if "SLOW" in self.members else "LAZY"

    def run(self, module, signature, data):
        """What the code sees, by each slot's id, and what a journal would keep."""
        args, kwargs, completed = signature.decode_completed(data)
        seen = module.flow(*args, **kwargs)
        order = seen["order"]
        order = (
            order if type(order) is dict else {s.name: getattr(order, s.name) for s in self.fields}
        )
        found = {slot.id: order[slot.name] for slot in self.fields if slot.name in order}
        found |= {slot.id: seen[slot.name] for slot in self.parameters}
        names = {self.slow: "SLOW"}
        return {
            id: ("Speed", names.get(value.name, value.name))
            if isinstance(value, enum.Enum)
            else value
            for id, value in found.items()
        }, completed or data


def new_slot(rng, id, *, optional=False):
    type = rng.choice(list(VALUES))
    return Slot(id, id, type, rng.choice(VALUES[type]) if optional or rng.random() < 0.6 else None)


def new_program(rng):
    return Program(
        rng.choice(list(HEADS)),
        [new_slot(rng, f"f{n}") for n in range(rng.randint(1, 3))],
        [new_slot(rng, f"p{n}") for n in range(rng.randint(1, 3))],
        ["SLOW", "FAST"],
        takes_more=rng.random() < 0.3,
        lenient=rng.random() < 0.2,
    )


def change(rng, program, serial):
    """Make one edit, and say whether executions are promised to go on after it."""
    target = rng.choice(["fields", "parameters"])
    slots, declares = getattr(program, target), rng.random() < 0.5
    slot = rng.choice(slots)
    if rng.random() < 0.2:  # The classes get other names too, which needs no declaration.
        program.suffix = f"V{serial}"
    match rng.choice(["default", "add", "rename", "remove", "reorder", "type", "members", "init"]):
        case "default":
            slot.default = rng.choice(VALUES[slot.type])
        case "add":
            slots.insert(rng.randint(0, len(slots)), new_slot(rng, f"n{serial}", optional=True))
        case "reorder":
            rng.shuffle(slots)
        case "rename" | "remove" as edit if edit == "rename" or len(slots) > 1:
            old, new = slot.name, f"r{serial}" if edit == "rename" else None
            names = program.declared.get(target, {})
            names = {k: new if v == old else v for k, v in names.items()} | (
                {old: new} if declares else {}
            )
            program.declared[target] = names
            if new is None:
                slots.remove(slot)
            else:
                slot.name, slot.default = new, rng.choice(VALUES[slot.type])
            return declares
        case "type":
            slot.type = rng.choice(list(VALUES))
            slot.default = slot.default and rng.choice(VALUES[slot.type])
            return False
        case "members":
            program.members.insert(0, f"NEW{serial}")
            rng.shuffle(program.members)
            if "SLOW" in program.members and rng.random() < 0.5:
                program.members[program.members.index("SLOW")] = "LAZY"
                program.declared["members"] = {"SLOW": "LAZY"} if declares else {}
                return declares
        case "init" if program.kind == "dataclass":
            program.post_init = (
                "def __post_init__(self): "
                "vars(self).update({k: v * 2 for k, v in vars(self).items() if type(v) is int})"
            )
            return False
    return True


def start(rng, program, module, signature):
    def value(slot):
        return eval(rng.choice(VALUES[slot.type]), vars(module))

    def is_given(slot):
        return slot.default is None or rng.random() < 0.5

    fields = {slot.name: value(slot) for slot in program.fields if is_given(slot)}
    args, kwargs, is_gap = [module.Order(**fields)], {}, False
    for slot in sorted(program.parameters, key=lambda slot: slot.default is not None):
        given = is_given(slot)
        is_gap = is_gap or not given or rng.random() < 0.3
        if given and is_gap:
            kwargs[slot.name] = value(slot)
        elif given:
            args.append(value(slot))
    way = rng.choice(["function", "name", "json"])
    if way == "function":
        return signature.encode_input(tuple(args), kwargs)
    return codec.encode_untyped_arguments([fields if way == "json" else args[0], *args[1:]], kwargs)


def release(program):
    module = deploy(program.source())
    return module, codec.signature(module.flow, skip_first=False, name="flow")


@pytest.mark.parametrize("seeds", [range(150), range(150, 300)], ids=str)
def test_no_change_of_classes_or_signatures_gives_an_input_another_value(seeds):
    outcomes = set()
    for seed in seeds:
        rng = random.Random(seed)
        program = new_program(rng)
        module, signature = release(program)
        first, data = program.run(module, signature, start(rng, program, module, signature))
        is_safe = True
        for serial in range(3):
            before = program.source()
            is_safe &= change(rng, program, serial)
            report = f"seed {seed}\n{before}\n\n{program.source()}\n\n{data}"
            try:
                seen, data = program.run(*release(program), data)
            except SerializationError as error:
                assert not is_safe, f"{report}\n{error}"
                outcomes.add("blocked")
                break
            shared = first.keys() & seen.keys()
            assert {id: seen[id] for id in shared} == {id: first[id] for id in shared}, report
            kept = {slot.id for slot in (*program.fields, *program.parameters)}
            assert first.keys() & kept <= seen.keys(), report
            first = seen | first
            outcomes.add("went on")
    assert outcomes == {"blocked", "went on"}


ORDERS = """
@durable.function
async def charge(cents: int, currency: str) -> str:
    return f"{cents} {currency}"

@durable.function
async def order(ctx: durable.Context, cents: int, currency: str = CURRENCY) -> str:
    await ctx.sleep(3600)
    return await ctx.run(charge, cents, currency)

@durable.function
async def parent(ctx: durable.Context, way: str) -> str:
    call = ctx.run if way == "inline" else ctx.rpc
    return await call("order" if way == "named child" else order, 100)

@durable.function
async def again(ctx: durable.Context, last: bool, currency: str = CURRENCY) -> str:
    if not last:
        await ctx.continue_as_new(True)
    await ctx.sleep(3600)
    return f"100 {currency}"

@durable.function(retry=durable.Retry(on=OSError, initial=3600, maximum=3600, jitter=False))
async def step(info: durable.Info, cents: int, currency: str = CURRENCY) -> str:
    if info.attempt == 1:
        raise OSError
    return f"{cents} {currency}"

functions = [order, parent, again, step]
"""


def orders(currency):
    return deploy(ORDERS.replace("CURRENCY", repr(currency)))


STARTS = {
    "function": lambda engine, app: engine.start("x", app.order, 100),
    "delayed": lambda engine, app: engine.start("x", app.order, 100).delay(1000),
    "name": lambda engine, app: engine.start("x", "order", 100),
    "child": lambda engine, app: engine.start("x", app.parent, "child"),
    "named child": lambda engine, app: engine.start("x", app.parent, "named child"),
    "inline": lambda engine, app: engine.start("x", app.parent, "inline"),
    "continued": lambda engine, app: engine.start("x", app.again, False),
    "step": lambda engine, app: engine.start("x", app.step, 100),
}


@pytest.mark.parametrize("way", STARTS)
async def test_an_execution_keeps_the_default_that_it_began_with(world, way):
    async with world.engine((app := orders("USD")).functions) as engine:
        await STARTS[way](engine, app)
        await trio.sleep(60)
        crash(engine)
    async with world.engine((app := orders("EUR")).functions) as engine:
        repeated = await STARTS[way](engine, app)
        assert await repeated.result() == "100 USD"
        assert await engine.run("new", app.order, 100) == "100 EUR"


async def test_each_tick_of_a_schedule_keeps_the_default_that_it_first_ran_with(world):
    async with world.engine((app := orders("USD")).functions) as engine:
        await engine.schedule("daily", "1 0 * * *", app.order, 100)
        await trio.sleep(120)
    async with world.engine(orders("EUR").functions) as engine:
        await trio.sleep(86400 + 7200)
        ticks = [await engine.get(each.id) async for each in engine.executions()]
        assert [await tick.result() for tick in ticks] == ["100 USD", "100 EUR"]


GROWING = """
@dataclasses.dataclass
class Order:
    item: str
    {field}

@durable.function
async def flow(ctx: durable.Context, order: Order, currency: str = "USD"{parameter}) -> list:
    more = await ctx.promise("more", Order)
    for _ in range(3):
        await ctx.receive("go", None)
    return [vars(order), vars(more), currency, locals().get("rush")]
"""


async def run_releases(world, *releases):
    for number, source in enumerate(releases):
        async with world.engine([deploy(source).flow], linger=0) as engine:
            if number == 0:
                await engine.start("x", "flow", {"item": "a"})
                await engine.resolve("x", "more", {"item": "b"})
            await engine.send("x", "go", None)
            await trio.sleep(1)
            if number == len(releases) - 1:
                return await (await engine.get("x")).result()


FIRST = GROWING.format(field="note: str = ''", parameter="")


def growing(default):
    field = f"note: str = ''; gift: bool = {default}"
    return GROWING.format(field=field, parameter=f", rush: bool = {default}")


async def test_a_default_that_is_added_in_flight_stays_as_it_was_first_read(world):
    order, more, _, rush = await run_releases(world, FIRST, growing(False), growing(True))
    assert (order["gift"], more["gift"], rush) == (False, False, False)


async def test_the_release_that_added_it_can_be_rolled_back(world):
    order, more, *_ = await run_releases(world, FIRST, growing(False), FIRST)
    assert (order, more) == ({"item": "a", "note": ""}, {"item": "b", "note": ""})


BEFORE = """
class Speed(enum.StrEnum):
    SLOW = enum.auto()

class Order(pydantic.BaseModel, extra="allow"):
    qty: int = 1
    coupon: str = ""
    speed: Speed = Speed.SLOW

@durable.function
async def price(order: Order, tax: int) -> Order:
    calls.append("price")
    return order

@durable.function
async def buy(ctx: durable.Context, order: Order, who: str = "ada") -> Order:
    order = await ctx.run(price, order, tax=2)
    await ctx.promise("paid", None)
    return order

calls = []
"""
RENAMES = {
    "field": ({"qty": "quantity"}, "class Order", '@durable.renamed(qty="quantity")'),
    "member": ({"SLOW": "SLOWLY"}, "class Speed", '@durable.renamed(slow="SLOWLY")'),
    "parameter": ({"who": "buyer"}, "async def buy", '@durable.renamed(who="buyer")'),
    "parameter of a step": ({"tax": "vat"}, "async def price", '@durable.renamed(tax="vat")'),
    "step": (
        {"def price": "def quote", "run(price": "run(quote"},
        "@durable.function\nasync def quote",
        "@durable.function(aliases=['price'])",
    ),
}


@pytest.mark.parametrize("what", RENAMES)
async def test_the_reason_for_a_block_names_the_declaration_that_mends_it(world, what):
    edits, place, declaration = RENAMES[what]
    after = BEFORE
    for old, new in edits.items():
        after = after.replace(old, new)
    async with world.engine([(app := deploy(BEFORE)).buy], linger=0) as engine:
        for id in ("done", "waiting"):
            await engine.start(id, app.buy, app.Order(qty=3, note="extra"))
        await engine.resolve("done", "paid", None)
        await trio.sleep(1)
    async with world.engine([deploy(after).buy]) as engine:
        await engine.resolve("waiting", "paid", None)
        with pytest.raises(Blocked, match=re.escape(declaration)):
            await (await engine.get("waiting")).result()
    app = deploy(after.replace(place, f"{declaration}\n{place.removeprefix('@durable.function')}"))
    async with world.engine([app.buy]) as engine:
        await engine.resume("waiting")
        expected = app.Order(**{edits.get("qty", "qty"): 3}, note="extra")
        for id in ("done", "waiting"):
            assert await (await engine.get(id)).result() == expected
    assert app.calls == []


async def test_the_executions_calls_and_schedules_of_an_alias_are_its_functions(world):
    async with world.engine((app := orders("USD")).functions) as engine:
        await engine.run("done", app.order, 1)
        await engine.start("waiting", app.order, 2)
        await engine.start("parent", app.parent, "child")
        await engine.start("by name", app.parent, "named child")
        await engine.schedule("daily", "0 2 * * *", app.order, 3)
        await trio.sleep(1)
    source = re.sub(r"\border\b", "purchase", ORDERS.replace("CURRENCY", "'USD'"))
    app = deploy(source.replace("\nasync def purchase", "(aliases=['order'])\nasync def purchase"))
    async with world.engine(app.functions) as engine:
        assert await engine.run("done", app.purchase, 1) == "1 USD"
        assert await engine.run("waiting", "purchase", 2) == "2 USD"
        assert await engine.run("old client", "order", 4) == "4 USD"
        await trio.sleep(7200)
        ticks = [each.id async for each in engine.executions() if each.id.startswith("daily")]
        results = [await (await engine.get(id)).result() for id in ("parent", "by name", *ticks)]
    assert results == ["100 USD", "100 USD", "3 USD"]


async def test_an_alias_that_is_another_listed_functions_name_is_refused(world):
    @durable.function(aliases="order")
    async def purchase() -> None: ...

    for functions in ([purchase, orders("USD").order], [orders("USD").order, purchase]):
        with pytest.raises(ValueError, match=r"named 'order'.*drop the alias"):
            await world.engine(functions).__aenter__()


async def test_a_workflow_that_calls_two_steps_of_one_name_blocks_before_the_second(world):
    sent = []

    @durable.function(name="notify")
    async def by_mail() -> None:
        sent.append("mail")

    @durable.function(name="notify")
    async def by_phone() -> None:
        sent.append("phone")

    @durable.function
    async def flow(ctx: durable.Context, ways: list[int]) -> None:
        for way in ways:
            await ctx.run([by_mail, by_phone][way])

    async with world.engine([flow]) as engine:
        with pytest.raises(Blocked, match=r"named 'notify', at .*changing_code.py:\d+ and .*name="):
            await engine.run("both", flow, [0, 1])
        await engine.run("one", flow, [1, 1])
    assert sent == ["mail", "phone", "phone"]


declared = durable.renamed(qty="quantity", coupon=None)


@declared
@dataclasses.dataclass
class Above(Generic[T]):
    quantity: T


@attrs.frozen
@declared
class Below:
    quantity: int


@declared
class Row(NamedTuple):
    quantity: int


@declared
class Keys(TypedDict):
    quantity: int


class MoreKeys(Keys):
    pass


@declared
class Model(pydantic.BaseModel):
    quantity: int = 1


class Submodel(Model):
    pass


class Basket(pydantic.BaseModel):
    lines: list[Model]


@pytest.mark.parametrize("cls", [Above[int], Below, Row, Keys, MoreKeys, Model, Submodel])
def test_every_kind_of_class_reads_its_earlier_names(cls):
    stored = b'{"qty": 3, "coupon": "X"}'
    for annotation in (cls, cls | Basket | None, Annotated[cls, durable.Lenient]):
        assert codec.shape(annotation).decode(stored) == cls(quantity=3)
    with pytest.raises(SerializationError, match="'quantity' is given twice"):
        codec.shape(cls).decode(b'{"qty": 3, "quantity": 4}')


def test_so_does_a_model_inside_json_that_pydantic_validates():
    assert codec.shape(Basket).decode(b'{"lines": [{"qty": 3}]}').lines == [Model(quantity=3)]


def test_a_class_can_be_declared_after_it_has_been_used():
    theirs = dataclasses.make_dataclass("Theirs", [("quantity", int)])
    assert round_trip(theirs, theirs(3)) == theirs(3)
    assert declared(theirs) is theirs
    assert codec.shape(theirs).decode(b'{"qty": 3}') == theirs(3)


def test_a_model_that_gains_a_field_keeps_its_real_extras():
    before = pydantic.create_model("Open", __config__={"extra": "allow"}, a=int)
    after = pydantic.create_model("Open", __config__={"extra": "allow"}, a=int, b=(int, 2))
    stored = codec.shape(before).encode(before(a=1, note="x"))
    assert codec.shape(after).decode(stored) == after(a=1, note="x")


def test_flags_are_kept_by_their_names():
    def signature(names):
        def flow(access): ...

        flow.__annotations__["access"] = cls = enum.Flag("Access", names)
        return cls, codec.signature(flow, skip_first=False, name="flow")

    (old, before), (new, after) = signature("READ WRITE"), signature("LIST READ ADMIN WRITE")
    stored = before.encode_input((old.READ | old.WRITE,), {})
    assert after.decode(stored) == ([new.READ | new.WRITE], {})


UNSET = object()


def test_a_default_is_the_functions_own_while_it_is_the_same_even_if_it_cannot_be_stored():
    def signature(first, second):
        def flow(when: dt.date = first, *rest: int, how=second): ...

        return codec.signature(flow, skip_first=False, name="flow")

    stored = signature(None, UNSET).encode_input((), {})
    assert signature(None, UNSET).decode(stored) == ([], {})
    assert signature(dt.date.min, UNSET).decode(stored) == ([None], {})
    with pytest.raises(SerializationError, match=r"'how'.*default has changed"):
        signature(None, 5).decode(stored)


def test_a_parameter_that_is_added_before_star_args_takes_none_of_them():
    def before(a: int, *rest: int): ...
    def after(a: int, b: int = 0, *rest: int): ...

    before, after = (codec.signature(f, skip_first=False, name="f") for f in (before, after))
    assert after.decode(before.encode_input((1, 2, 3), {})) == ([1, 0, 2, 3], {})


@pytest.mark.parametrize(
    ("target", "names", "message"),
    [
        (Below, {"qty": "quantty"}, "no field 'quantty'.*one of quantity"),
        (Below, {"quantity": None}, "still has the field 'quantity'"),
        (enum.Enum("Speed", "SLOW"), {"FAST": None}, "read as some member"),
        (lambda a: None, {"b": "c"}, "no parameter 'c'"),
        (Below(1), {}, "on a class or a function"),
    ],
)
def test_a_declaration_that_cannot_be_meant_is_refused(target, names, message):
    with pytest.raises(TypeError, match=message):
        durable.renamed(**names)(target)


FETCHING = """
@dataclasses.dataclass
class Scan:
    pages: list[TYPE]

@durable.function
async def fetch() -> Scan:
    return Scan([b"hi"])

@durable.function
async def flow(ctx: durable.Context) -> str:
    scan = await SOURCE
    await ctx.promise("go", None)
    return repr(scan.pages)
"""


@pytest.mark.parametrize(
    "source",
    ["ctx.run(fetch)", "ctx.rpc(fetch)", "ctx.promise('scan', Scan)", "ctx.receive('scan', Scan)"],
)
async def test_recorded_bytes_block_rather_than_be_read_as_text(world, source):
    def engine_for(type):
        app = deploy(FETCHING.replace("SOURCE", source).replace("TYPE", type))
        return world.engine([app.flow, app.fetch], linger=0)

    async with engine_for("bytes") as engine:
        await engine.start("x", "flow")
        await engine.resolve("x", "scan", {"pages": ["aGk="]})
        await engine.send("x", "scan", {"pages": ["aGk="]})
        await trio.sleep(1)
    async with engine_for("str") as engine:
        await engine.resolve("x", "go", None)
        with pytest.raises(Blocked, match=r"Scan\.pages\[0\] was declared as bytes, and would now"):
            await (await engine.get("x")).result()
    async with engine_for("bytes | None") as engine:
        await engine.resume("x")
        assert await (await engine.get("x")).result() == "[b'hi']"


async def test_a_step_that_failed_as_bytes_can_be_mended_to_text(world):
    def engine_for(type):
        source = FETCHING.replace("SOURCE", "ctx.run(fetch)").replace('b"hi"', '"hi"')
        app = deploy(source.replace("TYPE", type))
        return world.engine([app.flow], linger=0)

    async with engine_for("bytes") as engine:
        with pytest.raises(SerializationError):
            await engine.run("x", "flow")
    async with engine_for("str") as engine:
        await engine.retry("x")
        await trio.sleep(1)
        await engine.resolve("x", "go", None)  # So it replays the result.
        assert await (await engine.get("x")).result() == "['hi']"


async def test_bytes_that_a_retry_has_kept_block_rather_than_be_read_as_text(world):
    def flow_for(type):
        @durable.function
        async def scan() -> type:
            await trio.sleep(1)
            return b"hi"

        @durable.function
        async def fail() -> None:
            raise OSError

        @durable.function(name="flow")
        async def flow(ctx: durable.Context) -> None:
            _, error = await ctx.gather(ctx.run(scan), ctx.run(fail), return_exceptions=True)
            raise error

        return flow

    async with world.engine([flow_for(bytes)]) as engine:
        with pytest.raises(OSError):
            await engine.run("x", "flow")
    async with world.engine([flow_for(str)]) as engine:
        await engine.retry("x")
        with pytest.raises(Blocked, match="was declared as bytes"):
            await (await engine.get("x")).result()
