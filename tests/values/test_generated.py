"""Generated types, and values for them, come back as they were or are refused."""

import collections
import contextlib
import datetime as dt
import functools
import operator
import pathlib
import uuid
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.fuzz.values import READERS_AND_SAMPLES
from trio_durable._errors import LimitExceeded, SerializationError
from trio_durable._values.tags import from_json, to_json

from .support import (
    Access,
    Address,
    Box,
    Cat,
    Colour,
    Corner,
    Dog,
    Point,
    Size,
    anatomy,
    codec,
    round_trip,
)

seeded = settings(
    max_examples=200,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


class Kind(NamedTuple):
    annotation: Any
    values: st.SearchStrategy


# Text that the stored form reserves, or that reads as a value of another type.
TRICKY = ["$pytype", "$value", "key-value", "Cat", "NaN", "1", "null", "red", "2030-01-02", "aGk="]
text = st.sampled_from(TRICKY) | st.text(max_size=4)
integers = st.integers(-2, 2) | st.integers() | st.integers(-2, 2).map(lambda n: n << 3000)
offsets = st.integers(-86_399, 86_399).map(lambda seconds: dt.timezone(dt.timedelta(0, seconds)))
zones = st.none() | offsets | st.timezones()
json_values = st.recursive(
    st.none() | st.booleans() | integers | st.floats() | text,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(text, inner, max_size=2),
    max_leaves=4,
)

HASHABLE = [
    Kind(type(None), st.none()),
    Kind(bool, st.booleans()),
    Kind(int, integers),
    Kind(float, st.floats()),
    Kind(str, text),
    Kind(bytes, st.binary(max_size=4)),
    Kind(Decimal, st.decimals().filter(lambda number: not number.is_snan())),
    Kind(Fraction, st.fractions()),
    Kind(complex, st.complex_numbers()),
    Kind(uuid.UUID, st.uuids()),
    Kind(pathlib.Path, text.map(pathlib.Path)),
    Kind(dt.date, st.dates()),
    Kind(dt.datetime, st.datetimes(timezones=zones)),
    Kind(dt.time, st.times(timezones=zones)),
    Kind(dt.timedelta, st.timedeltas()),
    Kind(Literal[1, "1", False], st.sampled_from([1, "1", False])),
    *(Kind(cls, st.sampled_from(cls)) for cls in (Colour, Size, Corner, Access)),
    *(Kind(cls, st.builds(cls, text)) for cls in (Cat, Dog)),
    Kind(Point, st.builds(Point, integers, st.floats())),
]
UNHASHABLE = [
    Kind(Any, json_values),
    Kind(Address, st.fixed_dictionaries({"city": text}, optional={"floor": integers})),
]


def union(members):
    annotation = functools.reduce(operator.or_, [member.annotation for member in members])
    return Kind(annotation, st.one_of([member.values for member in members]))


def several(generic, build, item):
    return Kind(generic[item.annotation], st.lists(item.values, max_size=6).map(build))


def mapping(generic, build, key, item):
    pairs = st.lists(st.tuples(key.values, item.values), max_size=3)
    return Kind(generic[key.annotation, item.annotation], pairs.map(build))


def row(items):
    annotation = tuple[tuple(item.annotation for item in items)]
    return Kind(annotation, st.tuples(*[item.values for item in items]))


def immutable(inner):
    return st.one_of(
        st.lists(inner, min_size=2, max_size=4).map(union),
        st.lists(inner, max_size=2).map(row),
        inner.map(lambda item: Kind(Box[item.annotation], item.values.map(Box))),
    )


hashable = st.recursive(st.sampled_from(HASHABLE), immutable, max_leaves=4)


def containers(inner):
    return st.one_of(
        immutable(inner),
        st.builds(several, st.just(list), st.just(list), inner),
        st.builds(several, st.just(Sequence), st.sampled_from([list, tuple]), inner),
        *(st.builds(several, st.just(cls), st.just(cls), hashable) for cls in (set, frozenset)),
        st.builds(mapping, st.sampled_from([dict, Mapping]), st.just(dict), hashable, inner),
        st.builds(mapping, *[st.just(collections.OrderedDict)] * 2, hashable, inner),
    )


kinds = st.recursive(st.sampled_from(HASHABLE + UNHASHABLE), containers, max_leaves=8)


def assert_alike(copy, value):
    # An int where a float is declared is the one thing that changes type.
    assert anatomy(copy) == anatomy(value) or widened(anatomy(copy)) == widened(anatomy(value))


def widened(part):
    if type(part) not in (tuple, frozenset):
        return part
    if type(part) is tuple and part[:1] == (int,) and abs(part[1]) < 2**1023:
        return (float, repr(float(part[1]))) if float(part[1]) == part[1] else part
    return type(part)(map(widened, part))


@seeded
@given(kinds, st.data())
def test_a_value_of_its_declared_type_comes_back(kind, data):
    value = data.draw(kind.values)
    try:
        copy = round_trip(kind.annotation, value)
    except SerializationError as error:
        assert "would be stored alike" in str(error) and "nan" in repr(value).lower()
    else:
        assert_alike(copy, value)


@seeded
@given(kinds, kinds, st.data())
def test_a_value_of_any_type_comes_back_or_is_refused_before_it_is_stored(declared, actual, data):
    shape, value = codec.shape(declared.annotation), data.draw(actual.values)
    try:
        stored = shape.encode(value)
    except SerializationError:
        return
    assert_alike(shape.decode(stored), value)


def places(data):
    keys = data if type(data) is dict else range(len(data)) if type(data) is list else ()
    for key in keys:
        yield data, key
        yield from places(data[key])


@pytest.mark.parametrize(("read", "sample"), READERS_AND_SAMPLES, ids=lambda _: "")
def test_stored_data_with_any_part_replaced_is_read_or_refused(read, sample):
    read(sample)
    odd = [None, True, -1, 2**70, 0.5, "", "Cat", [], [[]], {}, {"$pytype": 1}]
    odd += [{"$pytype": tag, "$value": [[[], 1]]} for tag in ("key-value", "big-int", "Cat")]
    root = [from_json(sample)]
    for holder, key in list(places(root)):
        original = holder[key]
        for holder[key] in odd:
            with contextlib.suppress(SerializationError, LimitExceeded):
                read(to_json(root[0]))
        holder[key] = original
