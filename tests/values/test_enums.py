"""A stored member is still that member after a deploy has numbered its enum again."""

import enum
import re

import pytest
import trio

import trio_durable as durable
from tests.world import crash
from trio_durable import Blocked, Conflict, SerializationError
from trio_durable._values import Codec, digest_of, masked, plain, same_digest, same_plain

from .support import codec
from .test_changing_code import deploy

CLASSES = """
from typing import Annotated, Any, Literal

Speed = enum.Enum("Speed", {members!r})
Access = enum.IntFlag("Access", {members!r})
Other = enum.Enum("Other", "SLOW FAST")

class Model(pydantic.BaseModel):
    speed: Speed

@dataclasses.dataclass
class Holder:
    item: Any

@dataclasses.dataclass
class Slow:
    speed: Literal[Speed.SLOW]

@dataclasses.dataclass
class Fast:
    speed: Literal[Speed.FAST]
"""
BEFORE, AFTER = "SLOW FAST", "NEW FAST SLOW"


def release(members, more=""):
    return deploy(CLASSES.format(members=members) + more)


FLOW = """
@durable.function
async def choose(speed: Speed) -> tuple[Speed, Access]:
    calls.append(speed)
    return speed, Access.SLOW | Access.FAST

@durable.function
async def child(ctx: durable.Context, speeds: dict[Speed, int]) -> Model:
    return Model(speed=next(iter(speeds)))

@durable.function(retry=durable.Retry(on=OSError, initial=3600, maximum=3600, jitter=False))
async def resumed(info: durable.Info) -> Speed:
    if info.attempt == 1:
        await info.checkpoint(Speed.SLOW)
        raise OSError
    return info.last_checkpoint(Speed)

@durable.function
async def flow(ctx: durable.Context) -> list[Speed]:
    speed, access = await ctx.run(choose, Speed.SLOW)
    seen = [speed, (await ctx.rpc(child, {speed: 1})).speed]
    await ctx.rpc("child", {speed: 1})
    seen += [await ctx.promise(name, Speed) for name in ("member", "number")]
    seen += [await ctx.receive("speeds", Speed), await ctx.run(resumed)]
    assert access == Access.SLOW | Access.FAST
    return seen

calls = []
"""


async def begin(world):
    async with world.engine([(app := release(BEFORE, FLOW)).flow, app.child]) as engine:
        await engine.run("done", app.child, {app.Speed.SLOW: 1})
        await engine.start("x", app.flow)
        await engine.resolve("x", "member", app.Speed.SLOW)
        await engine.resolve("x", "number", app.Speed.SLOW.value)
        await engine.send("x", "speeds", app.Speed.SLOW, key="once")
        await trio.sleep(60)
        crash(engine)


async def test_an_execution_replays_with_the_members_that_it_recorded(world):
    await begin(world)
    async with world.engine([(app := release(AFTER, FLOW)).flow, app.child]) as engine:
        slow = app.Speed.SLOW
        assert await (await engine.get("x")).result() == [slow] * 6
        assert await engine.run("done", app.child, {slow: 1}) == app.Model(speed=slow)
        await engine.resolve("x", "member", slow)
        await engine.send("x", "speeds", slow, key="once")
        with pytest.raises(Conflict):
            await engine.send("x", "speeds", app.Speed.NEW, key="once")
    assert app.calls == []


async def test_a_member_that_is_gone_blocks_until_its_new_name_is_declared(world):
    await begin(world)
    renamed = FLOW.replace("SLOW", "LAZY")
    source = CLASSES.replace("Speed.SLOW", "Speed.LAZY").format(members="NEW FAST LAZY") + renamed
    async with world.engine([(app := deploy(source)).flow, app.child]) as engine:
        with pytest.raises(Blocked, match=re.escape("has no member 'SLOW'")):
            await (await engine.get("x")).result()
        for cls in (app.Speed, app.Access):
            durable.renamed(SLOW="LAZY")(cls)
        await engine.resume("x")
        assert await (await engine.get("x")).result() == [app.Speed.LAZY] * 6


# An annotation, a value, and what format 2 stored for it.
PLACES = [
    ("Speed", "Speed.SLOW", "1"),
    ("Access", "Access.SLOW | Access.FAST | 64", "67"),
    ("Speed | None", "Speed.SLOW", "1"),
    ("Speed | float", "Speed.SLOW", "1"),
    ("int | Speed", "Speed.SLOW", '{"$pytype":"Speed","$value":1}'),
    ("Literal[Speed.SLOW, Speed.FAST, 'no']", "Speed.SLOW", "1"),
    ("set[Speed]", "{Speed.SLOW}", "[1]"),
    ("dict[Speed, Speed]", "{Speed.FAST: Speed.SLOW, Speed.SLOW: Speed.FAST}", '{"2":1,"1":2}'),
    ("dict[tuple[Speed, int], int]", "{(Speed.SLOW, 5): 6}", '{"[1,5]":6}'),
    ("Model", "Model(speed=Speed.SLOW)", '{"$pytype":"#0","speed":1}'),
    ("Root[Speed]", "Root[Speed](Speed.SLOW)", '{"$pytype":"#0","$value":1}'),
    ("Slow | Fast", "Slow(Speed.SLOW)", '{"$pytype":"Slow","speed":1}'),
    ("Annotated[list[Speed], durable.Lenient]", "[Speed.SLOW]", "[1]"),
    ("Holder", "Holder(Speed.SLOW)", '{"item":{"$pytype":"class::release:Speed","$value":1}}'),
]


def place(members, annotation, value):
    names = vars(release(members))
    return Codec(durable.make_converter()).shape(eval(annotation, names)), eval(value, names)


@pytest.mark.parametrize(("annotation", "source", "bare"), PLACES)
def test_a_member_is_read_by_its_name_wherever_it_is(annotation, source, bare):
    shape, value = place(BEFORE, annotation, source)
    stored, bare = shape.encode(value), bare.encode()
    assert shape.decode(bare) == value
    assert plain(stored) == masked(stored) == plain(bare)
    assert same_plain(stored, bare) and same_digest(digest_of(stored), digest_of(bare))
    writings = [stored, shape.decode_completed(bare)[1]]
    if annotation != "Holder":  # An untyped sender's Any field arrives as plain JSON.
        writings.append(codec.encode_untyped(value))

    shape, value = place(AFTER, annotation, source)
    assert [shape.decode(each) for each in writings] == [value] * len(writings)
    again = shape.encode(value)
    assert same_plain(stored, again) and same_digest(digest_of(stored), digest_of(again))


@pytest.mark.parametrize("annotation", ["Speed", "Access", "Speed | float", "Speed | Other"])
def test_a_member_that_is_gone_is_never_read_as_another(annotation):
    shape, value = place(BEFORE, annotation, f"{annotation.split()[0]}.FAST")
    stored = shape.encode(value)
    others = {"Speed": enum.Enum("Speed", "A B"), "Access": enum.Flag("Access", "A B")}
    names = vars(release(BEFORE)) | others
    with pytest.raises(SerializationError, match="has no member 'FAST'"):
        codec.shape(eval(annotation, names)).decode(stored)


def test_pydantic_is_not_left_to_read_a_member_by_its_value():
    sent = codec.encode_untyped({"speed": release("GONE SLOW FAST").Speed.GONE})
    with pytest.raises(SerializationError, match="has no member 'GONE'"):
        codec.shape(release(BEFORE).Model).decode(sent)


def test_a_reader_that_declares_no_enum_gets_the_value():
    app = release(BEFORE)
    text = enum.StrEnum("Text", {"KEY": "speed"}).KEY
    for annotation, value, expected in [
        (int | None, app.Speed.FAST, 2),
        (float, app.Access.FAST, 2.0),
        (str, text, "speed"),
        (app.Literal[1, 2], app.Speed.FAST, 2),
        (dict[int, app.Any], {app.Speed.FAST: app.Speed.SLOW}, {2: 1}),
        (app.Slow, {text: 1}, app.Slow(app.Speed.SLOW)),
    ]:
        assert codec.shape(annotation).decode(codec.encode_untyped(value)) == expected


def test_a_replayed_call_matches_one_that_was_recorded_without_names():
    app = release(BEFORE, "def step(a: set[Speed], b: dict[Speed, int]): ...")
    args = set(app.Speed), {app.Speed.FAST: 1}
    signature = codec.signature(app.step, skip_first=False, name="step")
    typed, untyped = signature.encode(args, {}), codec.encode_untyped_arguments(args, {})
    for key, is_same in [(2, True), (1, False)]:
        assert signature.same(b'{"a":[1,2],"b":{"%d":1}}' % key, typed) is is_same
        assert codec.same_untyped(b'{"0":[1,2],"1":{"%d":1}}' % key, untyped) is is_same


def test_hooks_keep_the_name_if_they_can_read_it():
    def shape(members, read):
        app, converter = release(members), durable.make_converter()
        converter.register_unstructure_hook(app.Holder, lambda it: converter.unstructure(it.item))
        converter.register_structure_hook(
            app.Holder, lambda data, _: app.Holder(read(converter, data, app.Speed))
        )
        return Codec(converter).shape(app.Holder), app.Holder(app.Speed.SLOW)

    before, value = shape(BEFORE, lambda converter, data, cls: cls(data))
    assert before.encode(value) == b"1"
    (before, old), (after, new) = (
        shape(members, lambda converter, data, cls: converter.structure(data, cls))
        for members in (BEFORE, AFTER)
    )
    assert after.decode(before.encode(old)) == new
