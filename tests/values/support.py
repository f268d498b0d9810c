"""Types and checks that the tests of stored values share."""

import collections
import dataclasses
import datetime as dt
import enum
from decimal import Decimal
from typing import Generic, NamedTuple, NotRequired, TypedDict, TypeVar

import attrs

from trio_durable._values import Codec

T = TypeVar("T")

codec = Codec()


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


class Corner(enum.Enum):
    ORIGIN = (0, 0)
    FAR = (1, 1)


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@attrs.frozen
class Line:
    sku: str
    quantity: int = 1


@dataclasses.dataclass
class Order:
    lines: list[Line]
    total: Decimal
    due: dt.date | None = None


@attrs.frozen
class Cat:
    name: str


@attrs.frozen
class Dog:
    name: str


@attrs.frozen
class Puppy(Dog):
    weeks: int


class Point(NamedTuple):
    x: int
    y: float = 0.0


class Address(TypedDict):
    city: str
    floor: NotRequired[int]


@dataclasses.dataclass(frozen=True)
class Box(Generic[T]):
    item: T


@attrs.frozen
class Tree:
    children: "tuple[Tree, ...]" = ()


def round_trip(annotation, value, using=codec):
    shape = using.shape(annotation)
    return shape.decode(shape.encode(value))


def anatomy(value):
    """Something to compare that, unlike ==, tells 1 from True and finds NaN equal to NaN."""
    cls = type(value)
    if isinstance(value, dict):
        return cls, tuple((anatomy(key), anatomy(item)) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return cls, frozenset(map(anatomy, value))
    if isinstance(value, list | tuple | collections.deque):
        return cls, tuple(map(anatomy, value))
    if attrs.has(cls):
        return cls, anatomy(attrs.astuple(value, recurse=False))
    if dataclasses.is_dataclass(cls):
        return cls, anatomy(vars(value))
    if cls in (dt.datetime, dt.time):
        zone = getattr(value.tzinfo, "key", None)
        return cls, value.replace(tzinfo=None), value.utcoffset(), zone, value.fold
    return cls, repr(value) if cls in (float, complex, Decimal) else value
