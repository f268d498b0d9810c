from __future__ import annotations

import dataclasses
import functools
import threading
from typing import TYPE_CHECKING, NotRequired, TypedDict, Unpack

import pytest

from trio_durable._errors import SerializationError
from trio_durable._values import same_untyped_arguments

from .support import Line, codec, round_trip

if TYPE_CHECKING:
    from fractions import Fraction


@dataclasses.dataclass
class Team:
    members: list[Person]


@dataclasses.dataclass
class Person:
    leads: Team | None = None


@dataclasses.dataclass
class Share:
    part: Fraction


class Options(TypedDict):
    line: Line
    rush: NotRequired[bool]


def signature(fn, skip_first=False):
    return codec.signature(fn, skip_first=skip_first, name=fn.__name__)


def ship(line: Line, tags: frozenset[int] = frozenset(), *, rush: bool = False) -> Line:
    return line


def test_every_kind_of_parameter_receives_its_argument():
    def everything(a: int, /, b: bytes, *c: Line, d: tuple[int], e: int = 5, **f: set[int]):
        return a, b, c, d, e, f

    args, kwargs = (1, b"2", Line("x"), Line("y")), {"d": (3,), "a": {4}}
    stored = signature(everything).encode(args, kwargs)
    new_args, new_kwargs = signature(everything).decode(stored)
    assert everything(*new_args, **new_kwargs) == everything(*args, **kwargs)


def test_unpacked_keywords_have_their_own_types():
    def send(**options: Unpack[Options]): ...

    stored = signature(send).encode((), {"line": Line("a")})
    assert signature(send).decode(stored) == ([], {"line": Line("a")})


def test_a_skipped_first_parameter_need_not_be_storable():
    def step(info: threading.Thread, count: int): ...

    assert signature(step, skip_first=True).encode((1,), {}) == b'{"count":1}'


def test_annotations_are_read_through_a_decorator():
    wrapper = functools.wraps(ship)(lambda *args, **kwargs: None)
    assert signature(wrapper).result.decode(b'{"sku": "a"}') == Line("a")


def test_postponed_annotations_may_refer_to_each_other():
    team = Team([Person(Team([Person()]))])
    assert round_trip(Team, team) == team


def unstorable_parameter(count: int, worker: threading.Thread): ...
def unstorable_result() -> threading.Thread: ...
def type_checking_import(part: Fraction): ...
def type_checking_field(shares: list[Share]): ...


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (unstorable_parameter, "parameter 'worker' of unstorable_parameter"),
        (unstorable_result, "the result of unstorable_result"),
        (type_checking_import, "parameter 'part'.*Fraction.*TYPE_CHECKING"),
        (type_checking_field, r"parameter 'shares'.*Share\.part.*Fraction"),
    ],
)
def test_a_bad_annotation_is_named_before_any_call(fn, message):
    with pytest.raises(SerializationError, match=message):
        signature(fn)


def test_without_annotations_only_plain_json_passes():
    def bare(value): ...

    assert signature(bare).encode(({"a": [1]},), {}) == b'{"value":{"a":[1]}}'
    with pytest.raises(SerializationError, match="argument 'value'"):
        signature(bare).encode(((1, 2),), {})
    with pytest.raises(SerializationError, match="the result of bare"):
        signature(bare).result.encode(Line("a"))


def test_a_wrong_argument_is_refused_with_its_path():
    with pytest.raises(SerializationError, match=r"of ship: at line\.sku, expected str, got None"):
        signature(ship).encode((Line(None),), {})


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "missing.*'line'"),
        ((Line("a"), frozenset(), True), {}, "too many"),
        ((Line("a"),), {"line": Line("a")}, "multiple values.*'line'"),
        ((Line("a"),), {"hurry": True}, "unexpected.*'hurry'"),
    ],
)
def test_a_call_that_python_would_refuse_is_a_type_error(args, kwargs, message):
    with pytest.raises(TypeError, match=message):
        signature(ship).encode(args, kwargs)


def test_keyword_and_positional_spellings_are_stored_alike():
    encode, line, tags = signature(ship).encode, Line("a"), frozenset({1})
    assert encode((line, tags), {}) == encode((), {"tags": tags, "line": line})


@pytest.mark.parametrize(
    ("stored", "same"),
    [
        (b'{"line": {"sku": "a", "quantity": 1}, "tags": [8, 0]}', True),
        (b'{"line": {"sku": "a"}, "tags": [0, 8], "rush": false}', True),
        (b'{"0": {"sku": "a"}, "1": [0, 8]}', True),
        (b'{"line": {"sku": "b"}, "tags": [0, 8]}', False),
        (b'{"line": {"sku": "a"}, "tags": [0, 8], "rush": true}', False),
        (b'{"line": {"sku": "a"}}', False),
    ],
)
def test_calls_are_the_same_if_the_function_would_get_the_same_values(stored, same):
    current = signature(ship).encode((Line("a"), frozenset({0, 8})), {})
    assert signature(ship).same(stored, current) is same


def test_a_call_by_name_is_read_by_the_functions_annotations():
    stored = codec.encode_untyped_arguments([Line("a"), [1]], {"rush": True})
    assert signature(ship).decode(stored) == ([Line("a"), frozenset({1})], {"rush": True})


def test_a_call_by_name_matches_the_same_call_by_function():
    typed = signature(ship).encode((Line("a"),), {})
    assert same_untyped_arguments(typed, codec.encode_untyped_arguments([Line("a")], {}))
    assert not same_untyped_arguments(typed, codec.encode_untyped_arguments([Line("b")], {}))


@pytest.mark.parametrize("stored", [b"{}", b"[]", b'{"line": 1}', b'{"0": {"sku": "a"}, "x": 1}'])
def test_stored_arguments_that_no_longer_fit_are_refused(stored):
    with pytest.raises(SerializationError, match="fit ship"):
        signature(ship).decode(stored)
