"""The stored description of a type agrees with the type."""

import datetime as dt
import enum
from dataclasses import dataclass, make_dataclass
from typing import Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.shop import Cat, Dog
from tests.values.test_generated import json_values, kinds, places, seeded
from trio_durable import SerializationError
from trio_durable._values import Codec, Expectation, expectation_of
from trio_durable._values.data import from_json, to_json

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


class Shorthand(pydantic.BaseModel):
    cents: int

    @pydantic.model_validator(mode="before")
    @classmethod
    def expand(cls, data):
        return {"cents": data} if isinstance(data, int) else data


def expectation(annotation):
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
        (Left, '{"next": ' * 90 + "5" + "}" * 90, "got int 5"),
    ],
)
def test_a_misfit_is_refused_with_its_place(annotation, text, message):
    assert not passes(codec.shape(annotation).decode, text.encode())
    with pytest.raises(SerializationError) as refusal:
        expectation(annotation).check(text.encode(), "it")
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
