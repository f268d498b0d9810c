"""Fuzz the decoding of stored values, arguments and exceptions.

Needs atheris: ``python -m tests.fuzz.values -max_total_time=60``. The first byte of an input
picks the reader and the rest is the stored data. Only the two documented errors may come out.
"""

import contextlib
import datetime as dt
import ipaddress
import math
import pathlib
import sys
import tempfile
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["trio_durable._values"]):
        import trio_durable._values  # noqa: F401

import numpy
import pydantic

from tests.values.support import (
    Access,
    Address,
    Box,
    Cat,
    Colour,
    Dog,
    Line,
    Order,
    Point,
    Tree,
    codec,
)
from trio_durable._errors import LimitExceeded, SerializationError
from trio_durable._values import Lenient, describe_error, plain, same_plain, same_untyped_arguments


class Pet(pydantic.BaseModel, extra="allow"):
    name: pydantic.SecretStr
    photo: bytes = b""
    about: Any = None
    _seen: int = 0


class Owner(pydantic.BaseModel):
    pets: list[Pet]
    age: int = 0


Names = pydantic.RootModel[list[str]]

VALUES = [
    (Any, {"a": [1, math.nan, 2**3000, None], "$pytype": "b"}),
    (list[int | float | str | None], [1, math.inf, "a", None, -(2**3000)]),
    (Order, Order([Line("a")], Decimal("1.5"), dt.date(2030, 1, 2))),
    (list[Cat | Dog | Address | Point], [Cat("a"), Dog("b"), {"city": "c"}, Point(1, 2.0)]),
    (Box[set[tuple[int, Colour]]], Box({(1, Colour.RED)})),
    (Tree, Tree((Tree(), Tree((Tree(),))))),
    (dict[int | str, dict[Point, Access]], {1: {Point(1): Access.READ}, "1": {}}),
    (dict[Decimal, Literal[1, "a"]], {Decimal(1): "a"}),
    (list[dt.datetime], [dt.datetime(2030, 1, 2, fold=1, tzinfo=ZoneInfo("Europe/Paris"))]),
    (tuple[dt.time, dt.timedelta, dt.tzinfo], (dt.time(1), dt.timedelta(1, 2, 3), dt.UTC)),
    (list[bytes | uuid.UUID | pathlib.Path], [b"a", uuid.UUID(int=1), pathlib.Path("a")]),
    (tuple[Fraction, complex], (Fraction(1, 3), 1j)),
    (ipaddress.IPv6Network, ipaddress.IPv6Network("2001:db8::/32")),
    (list[int | Exception], [1, KeyError("a")]),
    (Owner, Owner(pets=[Pet(name="a", about={"b": (Line("c"), {1: 2})}, more=1)])),
    (list[Owner | Names | Cat], [Owner.model_construct(pets=None), Names(["a"])]),
    (numpy.ndarray, numpy.ones(1, [("a", "u1", (2,))])),
    (Annotated[dict[int, list[Owner | Address]], Lenient], {1: [Owner(pets=[]), {"city": "a"}]}),
]


class Refused(LookupError):
    def __init__(self, order):
        super().__init__("refused", (1, {2: b"3"}))
        self.order, self.source, self.earlier = order, sys, KeyError(1)
        self.__cause__ = OSError(2, "missing", "a.txt")
        self.add_note("a note")


ERRORS = [
    Refused(Line("a")),
    ExceptionGroup("both", [ValueError(1), ExceptionGroup("inner", [StopIteration(2)])]),
    UnicodeDecodeError("ascii", b"a\xff", 1, 2, "bad"),
    UnicodeEncodeError("ascii", "a\xff", 1, 2, "bad"),
    SyntaxError("bad", ("a.py", 1, 2, "text")),
]


def call(first: int, /, second: Line, *rest: str, flag: bool = False, **more: float) -> None:
    pass


signature = codec.signature(call, skip_first=False, name="call")
ARGUMENTS = signature.encode((1, Line("a"), "b"), {"flag": True, "ratio": 0.5})


def value_reader(annotation):
    shape = codec.shape(annotation)

    def read(data):
        stored = shape.encode(shape.decode(data))
        assert shape.encode(shape.decode(stored)) == stored

    return read


def read_error(data):
    describe_error(data)
    error = codec.decode_error(data)
    assert isinstance(error, Exception)
    describe_error(codec.encode_error(error))


def read_arguments(data):
    same_untyped_arguments(data, ARGUMENTS)
    args, kwargs = signature.decode(data)
    call(*args, **kwargs)
    signature.same(data, ARGUMENTS)


def read_plain(data):
    same_plain(data, data + b" ")
    plain(data)


READERS_AND_SAMPLES = [
    *((value_reader(kind), codec.shape(kind).encode(value)) for kind, value in VALUES),
    *((read_error, codec.encode_error(error)) for error in ERRORS),
    (read_arguments, ARGUMENTS),
    (read_plain, codec.encode_untyped([value for _, value in VALUES[:4]])),
]


def check(data):
    if data:
        read, _ = READERS_AND_SAMPLES[data[0] % len(READERS_AND_SAMPLES)]
        with contextlib.suppress(SerializationError, LimitExceeded):
            read(data[1:])


def main():
    with tempfile.TemporaryDirectory() as corpus:
        for index, (_, sample) in enumerate(READERS_AND_SAMPLES):
            pathlib.Path(corpus, str(index)).write_bytes(bytes([index]) + sample)
        options = ["-timeout=10", f"-artifact_prefix={tempfile.gettempdir()}/"]
        atheris.Setup([sys.argv[0], *options, *sys.argv[1:], corpus], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
