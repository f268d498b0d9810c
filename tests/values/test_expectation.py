"""The stored description of a type agrees with the type."""

import dataclasses
import datetime as dt
import enum
from dataclasses import dataclass, make_dataclass
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.shop import Cat, Dog
from tests.values.test_generated import json_values, kinds, places, seeded
from trio_durable import SerializationError, make_converter
from trio_durable._values import Codec, Expectation, bytes_in, changed_bytes, expectation_of
from trio_durable._values.tags import from_json, to_json

codec = Codec()


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


@dataclass
class Parcel:
    speed: Speed
    due: dt.date
    inside: "list[Parcel]"
    note: str | None = None


@dataclass
class Left:
    next: "Left | Right | None"


@dataclass
class Right:
    next: "Left | Right | None"
    flag: bool = False


class Refund(pydantic.BaseModel):
    cents: int
    reason: str = pydantic.Field(alias="why")


class Line(pydantic.BaseModel, extra="forbid", str_strip_whitespace=True):
    sku: str = pydantic.Field(pattern="^[A-Z]+$")
    count: int = pydantic.Field(1, ge=1)
    price: Annotated[int, pydantic.BeforeValidator(lambda text: str(text).replace(",", ""))] = 0
    speed: Literal["slow", "fast"] | None = None
    parts: "list[Line]" = []


class Basket(pydantic.BaseModel):
    lines: list[Line] = pydantic.Field(min_length=1)
    due: dt.datetime | None = None
    refund: Refund | None = None
    token: pydantic.SecretStr = None


class Shorthand(pydantic.BaseModel):
    cents: int

    @pydantic.model_validator(mode="before")
    @classmethod
    def expand(cls, data):
        return {"cents": data} if isinstance(data, int) else data


def expectation(annotation, codec=codec):
    return Expectation(expectation_of(codec.shape(annotation)))


def passes(check, *arguments):
    try:
        check(*arguments)
    except SerializationError:
        return False
    return True


@seeded
@given(kinds, kinds, json_values, st.data())
def test_nothing_that_the_type_accepts_is_refused(declared, other, odd, data):
    shape, expected = codec.shape(declared.annotation), expectation(declared.annotation)

    def compare(stored):
        assert passes(expected.check, stored, "it") or not passes(shape.decode, stored), stored

    for value in (odd, data.draw(other.values), data.draw(declared.values)):
        try:
            stored = codec.encode_untyped(value)
        except SerializationError:
            continue
        compare(stored)
        root = [from_json(stored)]
        for holder, key in list(places(root))[:20]:
            original = holder[key]
            for holder[key] in (None, True, 1, 0.5, "1", "NaN", [], [1], {}, {"name": "Rex"}):
                compare(to_json(root[0]))
            holder[key] = original


@pytest.mark.parametrize(
    ("annotation", "text", "message"),
    [
        (bool, '"yes"', "expected bool, got str 'yes'"),
        (bool, "1", "expected bool"),
        (int, "5.5", "expected int, got float 5.5"),
        (int | None, '"5"', "expected int | None"),
        (Speed, '"SLOW"', 'one of "slow", "fast"'),
        (dict[int, str], '{"one": "1"}', "key of type int"),
        (tuple[int, str], "[1]", "got 1 items"),
        (Parcel, '{"speed": "slow", "inside": []}', "at $.due, this field of Parcel is missing"),
        (Parcel, '{"sped": "slow"}', "no field 'sped'"),
        (list[Parcel], '[{"inside": [{"due": "31/01/2030"}]}]', "at $[0].inside[0].due"),
        (Cat | Dog, '{"name": "Rex"}', "could be Cat or Dog"),
        (Cat | Dog, '{"$pytype": "Fish", "name": "Rex"}', "class 'Fish'"),
        (Cat | Dog, '{"$pytype": "Dog", "name": 5}', "at $.name"),
        (Refund, '{"cent": 5, "why": ""}', "at $.cents, this field of Refund is missing"),
        (Refund, "5", "expected Refund"),
        (Refund, '{"cents": "1,500", "why": ""}', "at $.cents, Refund refused it: Input should be"),
        (Refund | None, '{"cents": 5}', "at $.why"),
        (Basket, '{"lines": []}', "at least 1 item"),
        (Basket, '{"lines": [{"sku": "A", "count": "0"}]}', "at $.lines[0].count"),
        (Basket, '{"lines": [{"sku": "a"}]}', "should match pattern"),
        (Basket, '{"lines": [{"sku": "A", "speed": "warp"}]}', "'slow' or 'fast'"),
        (Basket, '{"lines": [{"sku": "A", "cuont": 2}]}', "at $.lines[0].cuont"),
        (Basket, '{"lines": [{"sku": "A"}], "due": "soon"}', "at $.due"),
        (int, "5.0", "expected int"),
        (Left, '{"next": ' * 90 + "5" + "}" * 90, "got int 5"),
    ],
)
def test_a_misfit_is_refused_with_its_place(annotation, text, message):
    assert not passes(codec.shape(annotation).decode, text.encode())
    with pytest.raises(SerializationError) as refusal:
        # A converter names a union's members in the order in which it first met them.
        expectation(annotation, Codec(make_converter())).check(text.encode(), "it")
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "annotation", [Parcel, Refund, Cat | Dog, list[int], tuple[float, dt.time], Left]
)
def test_the_example_fits(annotation):
    codec.shape(annotation).decode(to_json(expectation(annotation).example()))


@pytest.mark.parametrize(
    ("annotation", "text"), [(Refund, b'{"cents": "5", "why": "", "more": 1}'), (Shorthand, b"5")]
)
def test_what_pydantic_would_convert_passes(annotation, text):
    assert codec.shape(annotation).decode(text).cents == 5
    expectation(annotation).check(text, "it")


def test_nothing_that_a_model_accepts_is_refused():
    shape, expected = codec.shape(Basket), expectation(Basket)
    line = {"sku": " A ", "count": "2", "price": "1,500", "speed": None, "parts": [{"sku": "B"}]}
    root = [{"lines": [line], "due": 0, "refund": {"cents": 1, "reason": ""}, "token": "t"}]
    odd = [None, True, 1, 1.0, 0.5, "1", "A", "slow", "2030-06-01", [], {}, float("nan")]
    odd += [Line(sku="A"), pydantic.SecretStr("A"), dt.datetime.now(ZoneInfo("Europe/Paris"))]
    verdicts = set()
    for holder, key in list(places(root)):
        original = holder[key]
        for holder[key] in [*odd, original]:
            stored = codec.encode_untyped(root[0])
            verdicts.add((passes(expected.check, stored, "it"), passes(shape.decode, stored)))
    assert verdicts == {(True, True), (True, False), (False, False)}


def test_an_instance_passes_though_a_deploy_has_changed_its_fields():
    later = make_dataclass("Dog", ["nickname"])("Rex")
    expectation(Cat | Dog).check(codec.encode_untyped(later), "it")
    assert not passes(expectation(Cat).check, codec.encode_untyped(later), "it")


def test_what_format_2_stored_is_understood():
    old = Expectation(
        b'[["record","Order",{"tags":1,"at":2,"pay":3,"by":4},["by"],true,false],'
        b'["mapping","dict[int, Speed]",5,6],["row","tuple[date]",[7]],'
        b'["model","Refund",{"cents":5},["cents"]],["union","list[Any] | int",[8,5]],'
        b'["scalar","int"],["choice","Speed",["slow"]],["scalar","date"],["list","list[Any]",9],'
        b'["any","Any"]]'
    )
    good = {"tags": {}, "at": ["2030-06-01"], "pay": {"cents": 0}, "by": []}
    assert (old.label, old.example()) == ("Order", good)
    old.check(to_json(good | {"tags": {"1": "slow"}, "by": 1}), "it")
    wrong = {"tags": [{"x": "slow"}, {"1": "fast"}], "at": [[], ["x"]], "pay": [{}], "by": ["1"]}
    for key, values in wrong.items():
        assert not any(passes(old.check, to_json(good | {key: each}), "it") for each in values)
    assert Expectation(b'[["scalar","bool"]]').choices() == [True, False]


def test_choices_and_text():
    assert expectation(bool).choices() == [True, False]
    assert set(expectation(Speed | Literal[3] | None).choices()) == {"slow", "fast", 3, None}
    assert expectation(int).choices() is None
    assert expectation(dt.date).is_text() and not expectation(str | int).is_text()


def test_a_huge_type_is_described_in_part():
    wide = make_dataclass("Wide", [(f"field_{n}", int) for n in range(1000)])
    outer = make_dataclass("Outer", [("wide", wide), ("count", int)])
    assert len(expectation_of(codec.shape(outer))) < 5000
    expectation(outer).check(b'{"wide": "anything", "count": 1}', "it")
    assert not passes(expectation(outer).check, b'{"wide": {}, "count": "1"}', "it")


def _holder(cls):
    return dataclasses.make_dataclass("Holder", [("name", str), ("body", cls)])


@pytest.mark.parametrize(
    ("then", "now", "is_misread"),
    [
        (bytes, str, True),
        (str, bytes, True),
        (bytes, Any, True),
        (bytes | None, bytes | str, True),
        (list[bytes], list[str] | None, True),
        (dict[str, tuple[int, bytes]], dict[str, tuple[int, str]], True),
        (_holder(bytes), _holder(str), True),
        (bytes, bytearray | None, False),
        (bytes, int, False),
        (_holder(bytes), _holder(bytes | None), False),
        (list[bytes] | dict[str, str], list[bytes] | dict[str, str] | None, False),
    ],
)
def test_bytes_that_would_be_read_as_text_or_text_as_bytes_are_noticed(then, now, is_misread):
    assert bool(changed_bytes(expectation_of(codec.shape(then)), codec.shape(now))) == is_misread
    if then is str:
        assert bytes_in(codec.shape(then)) == b""
    else:
        assert bool(changed_bytes(bytes_in(codec.shape(then)), codec.shape(now))) == is_misread
