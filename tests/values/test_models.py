"""pydantic's models and types need no hooks."""

import datetime as dt
import math
import subprocess
import sys
import threading
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, TypeVar
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from trio_durable._errors import LimitExceeded, SerializationError
from trio_durable._values import Codec, make_converter, plain

from .support import Colour, Line, codec, round_trip

T = TypeVar("T")


class Account(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", alias_generator=to_camel, frozen=True)

    user_name: str = Field(min_length=1)
    password: pydantic.SecretStr
    joined: pydantic.AwareDatetime
    avatar: bytes = b""
    notes: str = Field("", exclude=True)

    @pydantic.computed_field
    def initial(self) -> str:
        return self.user_name[0]


class Price(BaseModel):
    cents: int = Field(ge=0)

    @pydantic.field_validator("cents")
    @classmethod
    def from_whole(cls, whole):
        return whole * 100


class Cat(BaseModel):
    name: str
    lives: int = 9


class Dog(BaseModel):
    name: str


class Puppy(Dog):
    weeks: int


class Box(BaseModel, Generic[T]):
    item: T


class Tree(BaseModel):
    children: "list[Tree]" = []


class Open(BaseModel, extra="allow", use_enum_values=True):
    colour: Colour
    count: int = None


class Counted(BaseModel):
    seen: list[str]
    _day: dt.date = dt.date.min

    def model_post_init(self, context):
        self.seen.append("once")


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return self.cents == other.cents


def money(given):
    return given if isinstance(given, Money) else Money(given)


class Assorted(BaseModel, arbitrary_types_allowed=True):
    site: pydantic.HttpUrl
    key: pydantic.Base64Bytes
    parsed: pydantic.Json[list[int]]
    anything: pydantic.JsonValue
    pin: pydantic.Secret[int]
    ratio: float
    host: pydantic.IPvAnyAddress
    pet: Annotated[Cat | Dog, Field(json_schema_extra={"unhashable": []})]
    line: Line
    fee: Annotated[
        Money, pydantic.BeforeValidator(money), pydantic.PlainSerializer(lambda m: m.cents)
    ]


class Invoice(BaseModel, arbitrary_types_allowed=True):
    total: Money

    read = pydantic.field_validator("total", mode="plain")(money)
    write = pydantic.field_serializer("total")(lambda self, total: total.cents)


@pydantic.dataclasses.dataclass
class Parcel:
    weight: int = Field(alias="grams")


def counted():
    value = Counted(seen=[])
    value._day = dt.date.max
    return value


Numbers = pydantic.RootModel[list[Decimal]]
JOINED = dt.datetime(2030, 6, 1, tzinfo=ZoneInfo("Europe/Paris"))
ACCOUNT = Account(
    userName="ada", password=pydantic.SecretStr("x"), joined=JOINED, avatar=b"\xff\0", notes="a"
)
ASSORTED = Assorted(
    site="https://example.com",
    key=b"/wA=",
    parsed="[1]",
    anything={"a": [1, None]},
    pin=1234,
    ratio=math.inf,
    host="::1",
    pet=Dog(name="a"),
    line=Line("a"),
    fee=3,
)
VALUES = [
    (Account, ACCOUNT),
    (Price, Price(cents=2)),
    (
        list[Cat | Dog | Puppy | None],
        [Cat(name="a"), Dog(name="a"), Puppy(name="a", weeks=1), None],
    ),
    (Cat | dict[str, Any], Cat(name="a")),
    (Box[dt.date], Box[dt.date](item=dt.date.min)),
    (Box[dt.date] | Box[str], Box[dt.date](item=dt.date.min)),
    (Tree, Tree(children=[Tree(), Tree(children=[Tree()])])),
    (Open, Open(colour="red", more={"a": 1})),
    (Counted, counted()),
    (Numbers, Numbers([Decimal("1.10")])),
    (Numbers | Cat, Numbers([])),
    (Assorted, ASSORTED),
    (Invoice, Invoice(total=3)),
    (Parcel, Parcel(grams=3)),
    (Cat, Cat.model_construct(name=None)),
]


@pytest.mark.parametrize(("annotation", "value"), VALUES)
def test_a_model_comes_back_equal_with_or_without_its_annotation(annotation, value):
    shape = codec.shape(annotation)
    for stored in (shape.encode(value), codec.encode_untyped(value)):
        copy = shape.decode(stored)
        assert copy == value and repr(copy).split("0x")[0] == repr(value).split("0x")[0]
        assert getattr(copy, "model_fields_set", 0) == getattr(value, "model_fields_set", 0)


def test_a_time_that_pydantic_parsed_keeps_its_offset():
    parsed = Box[dt.datetime](item="2030-06-01T09:30:00+02:00")
    copy = round_trip(Box[dt.datetime], parsed)
    assert (copy, copy.item.utcoffset()) == (parsed, dt.timedelta(hours=2))


def test_copies_do_not_share_the_record_of_which_fields_are_set():
    first, second = round_trip(list[Cat], [Cat(name="a"), Cat(name="b")])
    first.lives = 1
    assert second.model_fields_set == {"name"}


def test_a_model_is_shown_as_its_fields():
    assert plain(codec.encode_untyped([Cat(name="a"), Numbers([1])])) == [
        {"name": "a", "lives": 9},
        ["1"],
    ]


class Locked(BaseModel):
    _lock: Any = pydantic.PrivateAttr(default_factory=threading.Lock)


@pytest.mark.parametrize(
    ("annotation", "value", "reason"),
    [
        (Dog, Puppy(name="a", weeks=1), "subclass.*Lenient"),
        (Dog, {"name": "a"}, "got dict"),
        (Box, Box(item=(1,)), r"\$\.item, expected a plain JSON"),
        (Dog, Dog.model_construct(), "isn't set"),
        (Locked, Locked(), r"\._lock, this private attribute"),
        (pydantic.Secret[int], pydantic.Secret("hunter2"), "other than int$"),
    ],
)
def test_a_model_that_would_change_is_refused(annotation, value, reason):
    with pytest.raises(SerializationError, match=reason):
        codec.shape(annotation).encode(value)


def test_a_model_that_contains_itself_is_refused():
    tree = Tree()
    tree.children.append(tree)
    with pytest.raises(LimitExceeded, match="contains itself"):
        codec.shape(Tree).encode(tree)


def from_outside(annotation, value):
    return codec.shape(annotation).decode(codec.encode_untyped(value))


def test_json_from_outside_is_validated_by_pydantic():
    assert from_outside(Price, {"cents": 2}).cents == 200
    assert from_outside(Numbers, ["1.10"]) == Numbers([Decimal("1.10")])
    assert from_outside(Box[Dog], {"item": Dog(name="a")}).item == Dog(name="a")
    for name in ("userName", "user_name"):
        given = {name: "ada", "password": "x", "joined": JOINED, "avatar": b"\xff\0", "notes": "a"}
        assert from_outside(Account, given) == ACCOUNT
    with pytest.raises(SerializationError, match=r"\$\[0\]\.cents, Price refused it: .*greater"):
        from_outside(list[Price], [{"cents": -1}])


def test_json_from_outside_cannot_pass_for_a_model_that_was_valid():
    with pytest.raises(SerializationError, match="greater"):
        from_outside(Price, {"$pytype": "#0", "cents": -1})


def test_json_from_outside_chooses_between_models_by_their_fields():
    class Yes(BaseModel):
        kind: Literal["yes"]

    class No(BaseModel):
        kind: Literal["no"]

    assert type(from_outside(Yes | No, {"kind": "no", "unknown": 1})) is No
    assert type(from_outside(Cat | Dog, {"name": "a", "lives": 1})) is Cat
    with pytest.raises(SerializationError, match="could be Cat or Dog"):
        from_outside(Cat | Dog, {"name": "a"})
    with pytest.raises(SerializationError, match="got a value of class 'Dog'"):
        from_outside(Cat, Dog(name="a"))


def test_a_model_may_be_renamed_or_gain_a_default_but_not_lose_a_field():
    stored = codec.shape(Dog).encode(Dog(name="a"))
    cat = codec.shape(Cat).decode(stored)
    assert (cat.lives, cat.model_fields_set) == (9, {"name"})
    with pytest.raises(SerializationError, match=r"\$\.weeks, this field of Puppy is missing"):
        codec.shape(Puppy).decode(stored)
    with pytest.raises(SerializationError, match="no field 'lives'"):
        codec.shape(Dog).decode(codec.shape(Cat).encode(cat))


def test_hooks_for_models_may_be_removed_or_added_in_flight():
    converter = make_converter()
    converter.register_unstructure_hook(BaseModel, lambda model: model.model_dump(mode="json"))
    converter.register_structure_hook(BaseModel, lambda data, cls: cls.model_validate(data))
    pets = [Cat(name="a"), Dog(name="b")]
    for writer, reader in [(Codec(converter), codec), (codec, Codec(converter))]:
        for annotation in (list[Cat | Dog], tuple[Cat, Dog]):
            stored = writer.shape(annotation).encode(annotation.__origin__(pets))
            assert list(reader.shape(annotation).decode(stored)) == pets


def test_neither_pydantic_nor_numpy_is_imported_first():
    code = """if True:
        import dataclasses, sys
        from trio_durable._values import Codec
        Point = dataclasses.make_dataclass("Point", [("x", float | None)])
        Codec().shape(list[Point]).encode([Point(1)])
        assert not {"pydantic", "numpy"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", code], check=True)
