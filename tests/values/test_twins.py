"""A result that is passed on unchanged isn't converted again, and nobody can tell."""

import contextlib
import dataclasses
import datetime as dt
from decimal import Decimal
from typing import Any

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trio_durable import LimitExceeded, SerializationError
from trio_durable._values import Codec, make_converter

from .support import Cat, Dog, Line, Order, Tree, anatomy, codec
from .test_generated import kinds, seeded


@dataclasses.dataclass
class Basket:
    order: Order | None
    notes: dict[str, list[str]]
    weight: float


class Form(pydantic.BaseModel):
    name: str = ""
    tags: list[str] = []


def passed_on(annotation, result, using=codec):
    """The signature of a step of this type, what a workflow gets from it, and the twin of that."""

    def step(first, second=None, count: int = 0): ...

    step.__annotations__ |= {"first": annotation, "second": annotation, "return": annotation}
    signature = using.signature(step, skip_first=False, name="step")
    data = signature.result.encode(result)
    value = signature.result.decode(data)
    return signature, value, signature.result.twin(value, data)


def basket():
    order = Order([Line("tea"), Line("pot", 2)], Decimal("1.0"), dt.date(2030, 1, 2))
    return Basket(order, {"a": ["x"], "b": []}, 1)


@seeded
@given(kinds, st.data())
def test_the_bytes_and_the_arguments_are_those_that_there_would_be_without_a_twin(kind, data):
    try:
        signature, value, twin = passed_on(kind.annotation, data.draw(kind.values))
    except SerializationError:
        return
    stored, decode = signature.encode_step((value,), {"count": 1}, twin)
    assert stored == signature.encode((value,), {"count": 1})
    assert anatomy(decode(stored)) == anatomy(signature.decode(stored))


@pytest.mark.parametrize("result", [basket(), Form(tags=["a"])], ids=["dataclass", "model"])
def test_the_twin_is_one_argument_of_one_attempt(result):
    signature, value, twin = passed_on(type(result), result)
    stored, decode = signature.encode_step((value, value), {}, twin)
    (first, second), _ = decode(stored)
    again, _ = decode(stored)[0]
    assert first is twin.value and first == second == again == value
    assert len({id(value), id(first), id(second), id(again)}) == 4


def test_what_the_workflow_changes_after_the_call_does_not_reach_the_step():
    signature, value, twin = passed_on(Basket, basket())
    stored, decode = signature.encode_step((value,), {}, twin)
    value.order.lines.clear()
    value.notes["a"].append("y")
    assert decode(stored) == ([basket()], {})


def test_other_recorded_arguments_are_decoded():
    signature, value, twin = passed_on(Basket, basket())
    _, decode = signature.encode_step((value,), {}, twin)
    other = Basket(None, {}, 2.0)
    assert decode(signature.encode((other,), {})) == ([other], {})


@pytest.mark.parametrize(
    ("result", "change"),
    [
        (basket(), "value.order.lines.pop()"),
        (basket(), "value.order.lines.reverse()"),
        (basket(), "value.order.lines = tuple(value.order.lines)"),
        (basket(), "object.__setattr__(value.order.lines[1], 'quantity', 3)"),
        (basket(), "value.order.lines[0] = Line('tea', True)"),
        (basket(), "value.order.total = Decimal('1.00')"),
        (basket(), "value.order = None"),
        (basket(), "del value.weight"),
        (basket(), "value.notes['a'] = value.notes.pop('a')"),
        (basket(), "value.notes['c'] = value.notes.pop('b')"),
        (basket(), "value.notes['b'].append('y')"),
        (basket(), "value.__class__ = type('Other', (Basket,), {})"),
        (Basket(None, {}, 1), "value.order = basket().order"),
        (Form(), "value.name = value.name"),
        (Form(), "value.tags.append('a')"),
        (Form(), "del value.name"),
    ],
)
def test_any_change_before_the_call_is_noticed(result, change):
    def outcome(twin):
        try:
            return signature.encode_step((value,), {}, twin)[0]
        except SerializationError as error:
            return str(error)

    signature, value, twin = passed_on(type(result), result)
    before = outcome(None)
    exec(change)
    assert twin is not None and outcome(twin) == outcome(None) != before
    with contextlib.suppress(SerializationError):
        assert signature.result.encode(value, twin) != twin.data


@pytest.mark.parametrize(
    ("annotation", "result"),
    [
        (list[bytearray], [bytearray(b"a")]),
        (list[Any], [[1]]),
        (list[Cat | Dog], [Cat("Tom")]),
        (Tree, Tree()),
        (Form, Form.model_construct(name=["not text"])),
        (list[str], ["x" * 100_000]),
    ],
)
def test_what_a_twin_cannot_follow_has_none(annotation, result):
    assert passed_on(annotation, result)[2] is None


def test_the_limit_counts_the_twin():
    small = Codec(make_converter(max_value_bytes=100))
    signature, value, twin = passed_on(list[str], ["x" * 95], small)
    with pytest.raises(LimitExceeded):
        signature.encode_step((value,), {}, twin)
