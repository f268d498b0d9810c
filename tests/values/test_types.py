import collections
import dataclasses
import datetime as dt
import ipaddress
import math
import pathlib
import re
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, NewType, Self
from zoneinfo import ZoneInfo

import attrs
import pytest

from trio_durable._errors import SerializationError
from trio_durable._values import plain, same_plain

from .support import (
    Access,
    Address,
    Box,
    Cat,
    Colour,
    Corner,
    Dog,
    Line,
    Order,
    Point,
    Puppy,
    Size,
    Tree,
    anatomy,
    codec,
    round_trip,
)

PARIS = ZoneInfo("Europe/Paris")


@attrs.frozen
class Chain:
    _secret: int = attrs.field(validator=attrs.validators.ge(0))
    next: Self | None = None


STORABLE = [
    (None, None),
    (int, -(2**64)),
    pytest.param(int, 10**5000, id="big int"),
    (list[float], [math.nan, math.inf, -math.inf, -0.0, 1e-320]),
    (str, "naïve \0 \U0001f40d"),
    (bytes, bytes(range(4))),
    (Decimal, Decimal("1.10")),
    (Fraction, Fraction(-1, 3)),
    (uuid.UUID, uuid.UUID(int=7)),
    (pathlib.Path, pathlib.Path("a b/c")),
    (ipaddress.IPv4Address, ipaddress.IPv4Address("192.0.2.1")),
    (ipaddress.IPv4Interface, ipaddress.IPv4Interface("192.0.2.1/24")),
    (re.Pattern[str], re.compile("(?i)a+")),
    (dt.date, dt.date.min),
    (dt.time, dt.time(9, 30, tzinfo=PARIS)),
    (dt.datetime, dt.datetime(2030, 1, 2)),
    (dt.datetime, dt.datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=PARIS)),
    (dt.datetime, dt.datetime(2030, 3, 31, 2, 30, tzinfo=PARIS)),
    (list[dt.timedelta], [dt.timedelta.min, dt.timedelta.max, -dt.timedelta.resolution]),
    (list[dt.tzinfo], [PARIS, dt.UTC, dt.timezone(dt.timedelta(hours=-3.5))]),
    (tuple[Colour, Size, Corner], (Colour.RED, Size.LARGE, Corner.FAR)),
    (list[Access], [Access(0), Access.READ | Access.WRITE]),
    (list[Literal[1, True, "a", Colour.RED]], [1, True, "a", Colour.RED]),
    (Order, Order([Line("a", 2)], Decimal(3), dt.date(2030, 1, 2))),
    (Point, Point(1, 2.5)),
    (list[Address], [{"city": "Oslo"}, {"city": "Rome", "floor": 2}]),
    (Box[Box[bytes]], Box(Box(b"a"))),
    (Tree, Tree((Tree(), Tree((Tree(),))))),
    (Chain, Chain(1, Chain(2))),
    (tuple[int, ...], (1, 2)),
    (tuple[()], ()),
    (set[frozenset[int]], {frozenset(), frozenset({1, 2})}),
    (dict[int, str], {2: "b", 1: "a"}),
    (dict[int | str, int], {1: 1, "1": 2}),
    (dict[tuple[int, Cat], None], {(1, Cat("a")): None}),
    (dict[str, str], {"$pytype": "Cat", "$value": "a"}),
    (collections.Counter[str], collections.Counter("abb")),
    (collections.defaultdict[str, list[int]], collections.defaultdict(list, a=[1])),
    (collections.deque[int], collections.deque([1])),
    (list[Sequence[int]], [[1], (1,)]),
    (list[int] | Sequence[int], [1]),
    (Box[Sequence[int]] | Box[Sequence[str]], Box(["a"])),
    (Mapping[str, int], {"a": 1}),
    (list[Cat | Dog], [Cat("a"), Dog("a")]),
    (list[Dog | Puppy], [Dog("a"), Puppy("a", 3)]),
    (list[str | dt.date | Colour], ["2030-01-02", dt.date(2030, 1, 2), "red", Colour.RED]),
    (list[bool | int | float], [True, 1, 1.0]),
    (Annotated[int, {"unhashable": []}], 1),
    (NewType("UserId", int), 1),
    (Any, {"a": [1, 1.0, True, None, math.nan, "b"]}),
]


@pytest.mark.parametrize(("annotation", "value"), STORABLE)
def test_a_value_comes_back_equal_and_of_the_same_types(annotation, value):
    assert anatomy(round_trip(annotation, value)) == anatomy(value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, None),
        (bool, "false"),
        (int, 3.7),
        (int, 3.0),
        (int, "3"),
        (int, True),
        (bool, 1),
        (float, "3.7"),
        (list[str], "abc"),
        (list[int], {"1": 2}),
        (tuple[int, int], [1, 2, 3]),
        (Decimal, 0.1),
        (Literal[1], True),
        (Colour, "blue"),
        (Address, {"city": "Oslo", "flor": 2}),
        (Address, {}),
        (None, 0),
    ],
)
def test_nothing_is_coerced_in_either_direction(annotation, value):
    shape = codec.shape(annotation)
    with pytest.raises(SerializationError):
        shape.encode(value)
    with pytest.raises(SerializationError):
        shape.decode(codec.encode_untyped(value))


@pytest.mark.parametrize(
    ("annotation", "value", "reason"),
    [
        (Dog, Puppy("a", 3), "subclass"),
        (Cat | Dog, Puppy("a", 3), "got Puppy"),
        (int, Size.SMALL, "subclass"),
        (dt.date, dt.datetime(2030, 1, 2), "subclass"),
        (tuple[int, float], Point(1), "subclass"),
        (dict[str, int], collections.Counter("a"), "subclass"),
        (list[int], (1,), "got tuple"),
        (Line, {"sku": "a"}, "got dict"),
        (str, "\ud800", "surrogate"),
        (re.Pattern, re.compile("a", re.IGNORECASE), "flags"),
        (collections.deque[int], collections.deque(maxlen=2), "maxlen"),
        (collections.defaultdict[str, int], collections.defaultdict(lambda: 5), "factory"),
        (set[float], {float("nan"), float("nan")}, "stored alike"),
        (Any, (1, 2), "annotate it"),
        (Any, {1: "a"}, "key"),
        (Any, [Cat("a")], "annotate it"),
        (Any, threading.Lock(), "got lock"),
    ],
)
def test_a_value_that_would_change_is_refused_with_the_reason(annotation, value, reason):
    with pytest.raises(SerializationError, match=reason):
        codec.shape(annotation).encode(value)


@pytest.mark.parametrize("microseconds", [1, -999_999])
def test_an_offset_that_python_would_read_back_as_utc_is_refused(microseconds):
    zone = dt.timezone(dt.timedelta(microseconds=microseconds))
    for value in (dt.datetime(2030, 1, 2, tzinfo=zone), dt.time(tzinfo=zone), zone):
        with pytest.raises(SerializationError, match="less than a second"):
            codec.shape(type(value)).encode(value)


def test_an_int_declared_as_float_is_widened_only_if_nothing_is_rounded():
    assert anatomy(round_trip(list[float], [3, 2**53 + 1])) == anatomy([3.0, 2**53 + 1])


def test_an_int_stays_an_int_when_a_member_of_the_union_allows_it():
    assert anatomy(round_trip(list[float] | list[int], [1])) == anatomy([1])


def test_a_refusal_gives_the_path_to_the_bad_field():
    orders = {"june": Order([Line("a"), Line("b", "2")], Decimal(1))}
    with pytest.raises(SerializationError) as caught:
        codec.shape(dict[str, Order]).encode(orders)
    assert "$['june'].lines[1].quantity, expected int, got str '2'" in str(caught.value)


@pytest.mark.parametrize(
    "annotation",
    [Callable[[], int], Iterator[int], type[int], list[threading.Thread], Box[threading.Event]],
)
def test_an_annotation_that_cannot_be_stored_is_refused_without_a_value(annotation):
    with pytest.raises(SerializationError, match="can't store"):
        codec.shape(annotation)


def test_the_copy_shares_nothing_with_the_original_or_within_itself():
    inner = list(range(1000))
    first, second = round_trip(list[list[int]], [inner, inner])
    inner.clear()
    first.clear()
    assert second == list(range(1000))


def test_a_constructor_that_would_change_the_value_again_is_refused():
    @dataclasses.dataclass
    class Price:
        cents: int

        def __post_init__(self):
            self.cents *= 100

    with pytest.raises(SerializationError, match=r"\$\.cents, the value would come back changed"):
        codec.shape(Price).encode(Price(2))


@dataclasses.dataclass
class Meter:
    name: str

    def __post_init__(self):
        self.lock = threading.Lock()
        self.reading = 0


def test_an_attribute_that_is_not_a_field_is_left_to_the_constructor():
    meter = Meter("gas")
    assert round_trip(Meter, meter).lock is not meter.lock


def test_an_attribute_that_is_not_a_field_is_refused_if_equality_depends_on_it():
    class Compared(Meter):
        def __eq__(self, other):
            return self.reading == other.reading

    meter = Compared("gas")
    assert round_trip(Compared, meter) == meter
    meter.reading = 5
    with pytest.raises(SerializationError, match="make fields of lock, reading"):
        codec.shape(Compared).encode(meter)


def test_a_field_that_the_constructor_does_not_take_is_kept():
    @dataclasses.dataclass
    class Tally:
        count: int = dataclasses.field(init=False, default=0)

    tally = Tally()
    tally.count = 3
    assert round_trip(Tally, tally).count == 3


def test_a_set_is_stored_alike_whatever_its_order():
    assert list({0, 8}) != list({8, 0})
    assert codec.shape(set[int]).encode({0, 8}) == codec.shape(set[int]).encode({8, 0})


def test_reordering_a_union_does_not_change_what_comes_back():
    stored = codec.shape(list[Cat | Dog | str | bytes]).encode([Dog("a"), b"hi", "aGk="])
    assert codec.shape(tuple[bytes | str | Dog | Cat, ...]).decode(stored) == (
        Dog("a"),
        b"hi",
        "aGk=",
    )


def later_line(*fields):
    return codec.shape(dataclasses.make_dataclass("Line", [("sku", str), *fields]))


def test_a_new_field_with_a_default_reads_old_data():
    stored = codec.shape(Line).encode(Line("a", 2))
    line = later_line(("quantity", int), ("gift", bool, False)).decode(stored)
    assert dataclasses.astuple(line) == ("a", 2, False)


def test_a_new_required_field_is_named_and_the_data_can_still_be_listed():
    stored = codec.shape(Line).encode(Line("a", 2))
    with pytest.raises(SerializationError, match=r"\$\.gift, this field of Line is missing"):
        later_line(("quantity", int), ("gift", bool)).decode(stored)
    assert plain(stored) == {"sku": "a", "quantity": 2}


def test_a_removed_field_is_not_silently_dropped():
    with pytest.raises(SerializationError, match="no field 'quantity'"):
        later_line().decode(codec.shape(Line).encode(Line("a", 2)))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Cat | Dog, Dog("a")),
        (Order | None, Order([Line("a")], Decimal(1))),
        (Box[dt.date], Box(dt.date(2030, 1, 2))),
        (dict[int, set[Colour]], {1: {Colour.RED}}),
        (Point, Point(1, 2.0)),
    ],
)
def test_a_value_sent_without_its_annotation_is_read_by_the_receivers(annotation, value):
    assert anatomy(codec.shape(annotation).decode(codec.encode_untyped(value))) == anatomy(value)


def test_plain_json_from_outside_fills_a_class():
    data = b'{"lines": [{"sku": "a"}], "total": "1.50", "due": "2030-01-02"}'
    expected = Order([Line("a")], Decimal("1.50"), dt.date(2030, 1, 2))
    assert codec.shape(Order).decode(data) == expected


def test_plain_json_that_fits_two_classes_asks_which_is_meant():
    with pytest.raises(SerializationError, match="could be Cat or Dog"):
        codec.shape(Cat | Dog).decode(b'{"name": "a"}')


def test_one_class_is_not_read_as_another_of_the_same_shape():
    with pytest.raises(SerializationError, match="got a value of class 'Dog'"):
        codec.shape(Cat).decode(codec.encode_untyped(Dog("a")))


def test_a_stored_class_name_imports_nothing():
    with pytest.raises(SerializationError):
        codec.shape(Cat | Dog).decode(b'{"$pytype": "this.Zen", "name": "a"}')
    assert "this" not in sys.modules


def test_the_plain_view_hides_how_types_are_marked():
    stored = codec.shape(tuple[Cat | Dog, float, dict[int, bytes]]).encode(
        (Dog("a"), math.inf, {1: b"hi"})
    )
    assert plain(stored) == [{"name": "a"}, math.inf, {"1": "aGk="}]


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, True),
        (Cat("a"), {"name": "a"}, True),
        (Cat("a"), Dog("a"), False),
        ([1], [True], False),
        ([1, 2], [2, 1], False),
    ],
)
def test_stored_values_are_compared_as_data(a, b, same):
    assert same_plain(codec.encode_untyped(a), codec.encode_untyped(b)) is same


@dataclasses.dataclass
class Wired:
    parent: "Wired | Cat | None"
    thread: threading.Thread


def test_a_union_refuses_only_the_values_of_a_member_that_cannot_be_stored():
    assert round_trip(list[str | Wired | None], ["a", None]) == ["a", None]
    with pytest.raises(SerializationError, match=r"got Wired; .*Wired\.thread, Thread can't"):
        codec.shape(str | Wired).encode(Wired(None, threading.Thread()))
    for hopeless in (Wired, Wired | None, Wired | threading.Event):
        with pytest.raises(SerializationError, match="Thread can't be stored"):
            codec.shape(hopeless)


@pytest.mark.parametrize("slots", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_each_kind_of_class_comes_back_whole(slots, frozen):
    options = {"slots": slots, "frozen": frozen, "kw_only": True}
    fields = {"value": attrs.field(type=int), "_data": attrs.field(type=Decimal)}
    made = dataclasses.make_dataclass("Made", [("value", int), ("data", Decimal)], **options)
    for cls in (
        made,
        attrs.make_class("Made", fields, unsafe_hash=True, cache_hash=True, **options),
    ):
        value = cls(value=1, data=Decimal("1E+3"))
        copy = round_trip(cls, value)
        assert copy == value and (cls.__hash__ is None or hash(copy) == hash(value))


@dataclasses.dataclass
class Details:
    about: dict[str, Any]


def test_any_in_a_field_of_a_class_holds_whatever_can_be_stored():
    about = {
        "at": (dt.date.min, {Colour.RED}),
        "by": {1: 2, "1": 3, (4,): {5: 6}},
        "$pytype": [Cat("a"), math.nan, Details({"a": b""})],
    }
    stored = codec.shape(Details).encode(Details(about))
    assert anatomy(codec.shape(Details).decode(stored)) == anatomy(Details(about))
    assert plain(stored)["about"]["at"] == ["0001-01-01", ["red"]]
    for unstorable in (threading.Lock(), object()):
        with pytest.raises(SerializationError, match=r"\$\.about\['a'\]"):
            codec.shape(Details).encode(Details({"a": unstorable}))


def test_a_class_that_such_a_field_names_is_never_imported():
    with pytest.raises(SerializationError, match="'Zen' isn't loaded; import 'this'"):
        codec.shape(Details).decode(
            b'{"about": {"a": {"$pytype": "class::this:Zen", "$value": 1}}}'
        )
    assert "this" not in sys.modules


def test_such_a_field_of_a_value_sent_without_its_annotation_is_plain_json():
    details = Details({"a": Cat("b"), "on": dt.date.min})
    stored = codec.encode_untyped(details)
    assert codec.shape(Details).decode(stored) == Details({"a": {"name": "b"}, "on": "0001-01-01"})
    assert same_plain(stored, codec.shape(Details).encode(details))


def test_a_dict_from_outside_cannot_name_a_class():
    about = {"a": {"$pytype": "class::builtins:tuple", "$value": [1]}}
    assert codec.shape(Details).decode(codec.encode_untyped({"about": about})).about == about


@dataclasses.dataclass
class Scaled:
    held: Any
    factor: int = 1

    def __post_init__(self):
        self.factor *= self.factor


def test_constructors_in_such_a_field_are_checked_once_however_deep():
    value = None
    for _ in range(40):
        value = Scaled(value)
    assert round_trip(Details, Details({"a": value})) == Details({"a": value})
    with pytest.raises(SerializationError, match="would come back changed"):
        codec.shape(Details).encode(Details({"a": Scaled(None, 2)}))
