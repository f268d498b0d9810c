"""Calls match by value, and a default that is generated can be kept."""

import dataclasses
import itertools
import uuid

import attrs
import pydantic
import pytest
import trio

import trio_durable as durable
from tests.world import crash
from trio_durable._values import Codec, make_converter

from .support import codec


@dataclasses.dataclass
class Plain:
    item: str
    key: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)
    tags: list[str] = dataclasses.field(default_factory=list)


@attrs.frozen
class Attrs:
    item: str
    key: uuid.UUID = attrs.Factory(uuid.uuid4)
    tags: list[str] = attrs.Factory(list)


class Model(pydantic.BaseModel):
    item: str
    key: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)
    tags: list[str] = []


def hooked_codec(dump=lambda model: model.model_dump(mode="json")):
    converter = make_converter()
    converter.register_unstructure_hook(pydantic.BaseModel, dump)
    converter.register_structure_hook(pydantic.BaseModel, lambda d, cls: cls.model_validate(d))
    return Codec(converter)


KINDS = pytest.mark.parametrize(
    ("cls", "using"), [(Plain, codec), (Attrs, codec), (Model, codec), (Model, hooked_codec())]
)


def signature_of(annotation, using):
    def buy(orders): ...

    buy.__annotations__["orders"] = annotation
    return using.signature(buy, skip_first=False, name="buy")


@KINDS
def test_data_that_omits_a_generated_default_is_completed_once(cls, using):
    shape = using.shape(dict[str, list[cls | None]])
    value, completed = shape.decode_completed(b'{"a": [null, {"item": "kettle"}]}')
    assert shape.decode_completed(completed) == (value, None)
    assert shape.decode_completed(shape.encode({"a": [cls(item="kettle")]}))[1] is None
    given = b'{"a": [{"item": "kettle", "key": "%b"}]}' % uuid.uuid4().hex.encode()
    assert b'"tags":[]' in shape.decode_completed(given)[1]


@KINDS
def test_arguments_are_completed_likewise(cls, using):
    signature = signature_of(cls, using)
    args, _, completed = signature.decode_completed(b'{"0": {"item": "kettle"}}')
    assert signature.decode_completed(completed) == (args, {}, None)


def test_a_field_that_a_constructor_fills_is_completed():
    @dataclasses.dataclass
    class Filled:
        key: uuid.UUID | None = None

        def __post_init__(self):
            self.key = self.key or uuid.uuid4()

    value, completed = codec.shape(Filled).decode_completed(b"{}")
    assert codec.shape(Filled).decode(completed) == value


@KINDS
def test_replay_passes_over_a_generated_field_that_was_added_since(cls, using):
    signature, stored = signature_of(cls, using), b'{"orders": {"item": "kettle"}}'

    def same(order, **options):
        typed = signature.same(stored, signature.encode((order,), {}), **options)
        assert (
            using.same_untyped(stored, using.encode_untyped({"orders": order}), **options) is typed
        )
        return typed

    assert same(cls(item="kettle"))
    assert not same(cls(item="toaster"))
    assert not same(cls(item="kettle", tags=["gift"]))
    assert not same(cls(item="kettle"), replay=False)
    assert signature.same(stored, b'{"0": {"item": "kettle"}}', replay=False)
    assert not signature.same(*(signature.encode((cls(item="kettle"),), {}) for _ in range(2)))


@pytest.mark.parametrize("way", ["start", "promise", "message"])
@pytest.mark.parametrize("cls", [Plain, Model])
async def test_json_that_omits_a_generated_default_gives_one_value_for_life(world, cls, way):
    keys, order = [], {"item": "kettle"}

    @durable.function
    async def reserve(order: cls) -> None: ...

    @durable.function(name="buy")
    async def buy(ctx: durable.Context, order: cls | None = None) -> None:
        if order is None:
            order = await (ctx.promise if way == "promise" else ctx.receive)("order", cls)
        keys.append(order.key)
        await ctx.run(reserve, order)
        await ctx.sleep(60)
        await ctx.sleep(60)

    async with world.engine([buy], linger=0) as engine:
        arguments = [order] if way == "start" else []
        await engine.start("x", "buy", *arguments)
        if way != "start":
            await (engine.resolve if way == "promise" else engine.send)("x", "order", order)
        await trio.sleep(90)
        await engine.run("x", "buy", *arguments)
    assert len(keys) >= 3 and len(set(keys)) == 1


@pytest.mark.parametrize("later", [Plain, Model])
async def test_a_generated_field_that_is_added_in_flight_gives_one_value_for_life(world, later):
    keys = []

    def deploy(cls):
        @durable.function(name="quote")
        async def quote(order: cls) -> cls:
            return cls(item=order.item)

        @durable.function(name="buy")
        async def buy(ctx: durable.Context, order: cls) -> None:
            quoted = await ctx.run(quote, order)
            await ctx.publish(quoted)
            await ctx.promise("go", None)
            keys.append((order.key, quoted.key))
            await ctx.run(quote, quoted)
            await ctx.sleep(60)

        return buy

    if later is Model:
        earlier = pydantic.create_model("Model", item=(str, ...))
    else:
        earlier = dataclasses.make_dataclass("Plain", [("item", str)])
    async with world.engine([buy := deploy(earlier)]) as engine:
        await engine.start("x", buy, earlier(item="kettle"))
        await trio.sleep(0.1)
        crash(engine)
    async with world.engine([deploy(later)], linger=0) as engine:
        await engine.resolve("x", "go", None)
        await (await engine.get("x")).result()
    assert len(keys) >= 2 and len(set(keys)) == 1


class Job(pydantic.BaseModel):
    nodes: set[str]


@dataclasses.dataclass
class Checked:
    job: Job

    def __post_init__(self):
        assert self.job.nodes


def test_equal_values_match_though_a_hook_writes_them_differently():
    turns = itertools.cycle([False, True, True])
    using = hooked_codec(lambda job: {"nodes": sorted(job.nodes, reverse=next(turns))})
    job, other = Job(nodes={"a", "b"}), Job(nodes={"a", "c"})
    signature = signature_of(Job, using)
    for encode, same in [
        (lambda job: signature.encode((job,), {}), signature.same),
        (lambda job: using.encode_untyped([Checked(job)]), using.same_untyped),
        (lambda job: using.encode_untyped_arguments([job], {}), using.same_untyped_arguments),
    ]:
        first, second = {encode(job) for _ in range(3)}
        assert same(first, second)
        assert not same(first, encode(other))
    assert all(using.shape(Checked).encode(Checked(job)) for _ in range(3))
