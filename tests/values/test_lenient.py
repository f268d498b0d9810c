"""``Lenient`` converts a value to its annotation, where it would otherwise be refused."""

import dataclasses
import datetime as dt
import threading
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np
import pydantic
import pytest
from typing_extensions import TypeAliasType

from trio_durable._errors import LimitExceeded, SerializationError
from trio_durable._values import Lenient

from .support import Address, Cat, Colour, Dog, Line, Point, Puppy, Size, anatomy, codec, round_trip


class Flat(pydantic.BaseModel):
    city: str
    floor: int | None = None
    rent: int = 0


class Loft(Flat):
    skylights: int


class Price(pydantic.BaseModel):
    cents: Annotated[int, pydantic.AfterValidator(lambda whole: whole * 100)]


class Offer(Price):
    until: str


@dataclasses.dataclass
class Guarded:
    sku: str
    lock: Any


class Name(str):
    def __str__(self):
        return "overridden"


class Moment(dt.datetime):
    pass


class Named(TypedDict):
    name: str
    weeks: NotRequired[int]


class Nameless(TypedDict):
    name: str


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Dog, Puppy("a", 3), Dog("a")),
        (list[Cat | Dog], [Puppy("a", 3), Cat("b")], [Dog("a"), Cat("b")]),
        (Address, Flat(city="Oslo", floor=2), {"city": "Oslo", "floor": 2}),
        (dict[int, Address], {1: Flat(city="Oslo")}, {1: {"city": "Oslo"}}),
        (Flat, Loft(city="Oslo", skylights=2), Flat(city="Oslo")),
        (Price, Offer(cents=2, until="June"), Price(cents=2)),
        (Price, {"cents": 2, "other": 1}, Price(cents=2)),
        (Line, Guarded("a", threading.Lock()), Line("a")),
        (Nameless | Named, Puppy("a", 3), {"name": "a", "weeks": 3}),
        (tuple[int, float], Point(1), (1, 0.0)),
        (list[int], {Size.LARGE, 1}, [1, 2]),
        (list[list[float]], np.eye(1), [[1.0]]),
        (list[str], [Name("a"), Colour.RED], ["a", "red"]),
        (dt.datetime, Moment(2030, 6, 1), dt.datetime(2030, 6, 1)),
        (Any, {"a": (Cat("b"), dt.date.min)}, {"a": [{"name": "b"}, "0001-01-01"]}),
    ],
)
def test_a_value_is_read_as_its_annotation(annotation, value, expected):
    assert anatomy(round_trip(Annotated[annotation, Lenient], value)) == anatomy(expected)
    optional = Annotated[annotation, Lenient] | None
    assert anatomy(round_trip(list[optional], [value, None])) == anatomy([expected, None])


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (list[Dog], [Puppy("a", 3)], [Dog("a")]),
        (dict[int, Line], {1: {"sku": "a", "unknown": 1}}, {1: Line("a")}),
        (Address | None, Flat(city="Oslo"), {"city": "Oslo"}),
        (Price, Offer(cents=2, until="June"), Price(cents=2)),
    ],
)
def test_a_value_from_outside_is_read_likewise(annotation, value, expected):
    shape = codec.shape(Annotated[annotation, Lenient])
    assert shape.decode(codec.encode_untyped(value)) == expected


@pytest.mark.parametrize(
    ("annotation", "value", "reason"),
    [
        (list[int], [1, 3.7], r"\$\[1\], expected int"),
        (Puppy, Dog("a"), r"\$\.weeks, this field of Puppy is missing"),
        (Cat | Dog, {"name": "a"}, "could be Cat or Dog"),
        (Flat, {"city": None}, r"\$\.city, expected str"),
    ],
)
def test_what_cannot_be_read_as_the_annotation_is_still_refused(annotation, value, reason):
    with pytest.raises(SerializationError, match=reason):
        codec.shape(Annotated[annotation, Lenient]).encode(value)


Either = TypeAliasType("Either", "list[Either | int] | list[Either | str]")


def test_deep_and_endless_values_end_quickly():
    shape, value = codec.shape(Annotated[Either, Lenient]), ("a",)
    for _ in range(40):
        value = (value, "a")
    assert shape.encode(value)
    loop = []
    loop.append((loop,))
    with pytest.raises(LimitExceeded):
        shape.encode(loop)


@dataclasses.dataclass
class Node:
    next: "Annotated[Node | None, Lenient]"


def test_a_bad_leaf_under_many_lenient_fields_is_refused_quickly():
    value = 1
    for _ in range(50):
        value = Node(value)
    with pytest.raises(SerializationError):
        codec.shape(Node).encode(value)
    with pytest.raises(SerializationError):
        codec.shape(Node).decode(b'{"next":' * 50 + b"1" + b"}" * 50)


@dataclasses.dataclass
class Scratch:
    notes: list[str]
    seen: set[type] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class Report:
    total: int
    _scratch: Scratch = dataclasses.field(compare=False)


@pytest.mark.parametrize("seen", [set(), {int}])
def test_what_private_state_cannot_store_comes_back_as_its_default(seen):
    report = Report(3, Scratch(["a"], seen))
    copy = round_trip(Report, report)
    assert (copy, copy._scratch) == (report, Scratch(["a"]))
    with pytest.raises(SerializationError, match=r"Scratch\.seen"):
        codec.shape(Scratch)
