import tracemalloc
from decimal import Decimal
from typing import Any, Literal, TypedDict

import attrs
import pydantic
import pytest
from typing_extensions import TypeAliasType

from trio_durable._errors import LimitExceeded, SerializationError
from trio_durable._values import Codec, make_converter, plain

from .support import Line, codec, round_trip

MIB = 2**20

Json = TypeAliasType("Json", "int | list[Json] | dict[int, Json] | tuple[Json, ...]")
Either = TypeAliasType("Either", "list[Either | int] | list[Either | str]")


@attrs.frozen
class Link:
    next: "Link | None"


class Add(TypedDict):
    left: "Add | Subtract | int"
    op: Literal["+"]


class Subtract(TypedDict):
    left: "Add | Subtract | int"
    op: Literal["-"]


def nested(wrap, depth, core=None):
    for _ in range(depth):
        core = wrap(core)
    return core


def memory_to_refuse(annotation, value):
    shape = codec.shape(annotation)
    tracemalloc.start()
    try:
        with pytest.raises(LimitExceeded, match="16,777,216 bytes"):
            shape.encode(value)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_value_may_take_exactly_16_mib():
    text = "a" * (16 * MIB - 2)
    assert round_trip(str, text) == text
    with pytest.raises(LimitExceeded, match="max_value_bytes"):
        codec.shape(str).encode(text + "a")


@pytest.mark.parametrize(
    ("annotation", "make"),
    [
        (str, lambda: "é" * 50 * MIB),
        (str, lambda: "\x01" * 15 * MIB),
        (list[str], lambda: ["\x01" * 1000] * 15_000),
        (dict[str, Line], lambda: {"\x01" * 15 * MIB: Line("")}),
        (list[Decimal], lambda: [Decimal("1" * MIB)] * 100_000),
        (bytes, lambda: bytes(50 * MIB)),
        (int, lambda: 1 << 400 * MIB),
        (list[None], lambda: [None] * 9 * MIB),
        (list[str], lambda: ["a" * MIB] * 100_000),
        (list[Line], lambda: [Line("a" * MIB)] * 100_000),
        (list[list[int]], lambda: [[2**62] * 1000] * 8000),
        (list[list[float]], lambda: [[1 / 3] * 1000] * 8000),
        (Any, lambda: nested(lambda inner: [inner, inner], 90)),
    ],
)
def test_a_value_far_over_the_limit_is_refused_without_being_written_out(annotation, make):
    assert memory_to_refuse(annotation, make()) < 32 * MIB


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, 12345),
        (bytes, b"abcd"),
        (list[int], [1] * 1000),
        (list[str], [""] * 9),
        (dict[str, int], {"": 1}),
        (dict[int, str], dict.fromkeys(range(500), "é\n")),
        (list[Line | None], [Line(""), None]),
        (list[list[int]], [[1] * 600] * 3),
        (Json, [(2**100,), {1: 2}]),
    ],
)
def test_a_configured_limit_is_exact(annotation, value):
    size = len(codec.shape(annotation).encode(value))
    assert round_trip(annotation, value, Codec(make_converter(max_value_bytes=size))) == value
    with pytest.raises(LimitExceeded):
        Codec(make_converter(max_value_bytes=size - 1)).shape(annotation).encode(value)


def test_the_limit_can_be_raised():
    text = "a" * 17 * MIB
    assert round_trip(str, text, Codec(make_converter(max_value_bytes=18 * MIB))) == text


def test_lowering_the_limit_leaves_stored_values_readable():
    assert Codec(make_converter(max_value_bytes=1)).shape(str).decode(b'"abc"') == "abc"


@pytest.mark.parametrize("limit", [0, -1, 1.5, "16", True, None])
def test_a_limit_must_be_a_positive_integer(limit):
    with pytest.raises(ValueError, match="positive integer"):
        make_converter(max_value_bytes=limit)


def test_the_arguments_of_a_call_share_one_limit():
    small = Codec(make_converter(max_value_bytes=100))
    signature = small.signature(lambda *parts: None, skip_first=False, name="join")
    assert signature.encode(("a" * 60,), {})
    with pytest.raises(LimitExceeded):
        signature.encode(("a" * 60, "b" * 60), {})
    with pytest.raises(LimitExceeded):
        small.encode_untyped_arguments(("a" * 60, "b" * 60), {})


NESTINGS = [
    (Any, lambda inner: [inner], 0),
    (Any, lambda inner: {"$pytype": inner}, 0),
    (Json, lambda inner: (inner,), 0),
    (Json, lambda inner: {1: inner}, 0),
    (Link, Link, None),
]


@pytest.mark.parametrize(("annotation", "wrap", "core"), NESTINGS)
def test_a_value_may_be_100_levels_deep(annotation, wrap, core):
    value, shape = nested(wrap, 100, core), codec.shape(annotation)
    assert shape.decode(shape.encode(value)) == value
    assert shape.decode(codec.encode_untyped(value)) is not None
    assert plain(shape.encode(value))


@pytest.mark.parametrize("depth", [101, 5000])
@pytest.mark.parametrize(("annotation", "wrap", "core"), NESTINGS)
def test_a_deeper_value_is_refused(annotation, wrap, core, depth):
    for encode in (codec.shape(annotation).encode, codec.encode_untyped):
        with pytest.raises(LimitExceeded, match="100 levels"):
            encode(nested(wrap, depth, core))


def test_a_value_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(LimitExceeded, match="contains itself"):
        codec.shape(Any).encode(loop)


@pytest.mark.parametrize("read", [plain, codec.shape(Any).decode, codec.shape(Json).decode])
def test_stored_data_far_too_deep_is_refused(read):
    with pytest.raises(SerializationError):
        read(b"[" * 10**6 + b"]" * 10**6)


def test_a_bad_leaf_under_overlapping_unions_does_not_try_every_combination():
    shape = codec.shape(Either)
    with pytest.raises(SerializationError):
        shape.encode(nested(lambda inner: [inner], 90, 1.5))
    with pytest.raises(SerializationError):
        shape.decode(b"[" * 90 + b"1.5" + b"]" * 90)


def test_a_good_value_under_overlapping_unions_does_not_try_every_combination():
    value = nested(lambda inner: [inner, "a"], 90, "a")
    assert round_trip(Either, value) == value
    assert codec.shape(Either).decode(codec.encode_untyped(value)) == value


def test_a_tree_of_typed_dicts_is_read_from_plain_json_without_trying_every_combination():
    tree = nested(lambda inner: {"left": inner, "op": "-"}, 90, 1)
    assert codec.shape(Add | Subtract).decode(codec.encode_untyped(tree)) == tree


def test_a_huge_exception_is_stored_in_bounded_space():
    stored = codec.encode_error(ValueError("start" + "a" * 50 * MIB + "end"))
    message = str(codec.decode_error(stored))
    assert len(stored) < MIB
    assert message.startswith("start") and message.endswith("end")


def test_a_huge_group_is_bounded_and_keeps_a_member_of_every_class():
    members = [ValueError("a" * 1000) for _ in range(30_000)]
    stored = codec.encode_error(ExceptionGroup("many", [*members, KeyError()]))
    assert len(stored) < 8 * MIB
    assert type(codec.decode_error(stored).exceptions[-1]) is KeyError


def test_a_very_deep_group_keeps_its_leaf():
    group = nested(lambda inner: ExceptionGroup("a", [inner]), 2000, KeyError())
    assert codec.decode_error(codec.encode_error(group)).subgroup(KeyError) is not None


class Branch(pydantic.BaseModel):
    children: "list[Branch | Twig] | None" = None


class Twig(pydantic.BaseModel):
    children: "list[Branch | Twig] | None"
    leaf: bool


def test_models_may_be_100_levels_deep_and_no_deeper():
    value = nested(lambda inner: Branch(children=[inner]), 49, Branch(children=[]))
    assert round_trip(Branch, value) == value
    with pytest.raises(LimitExceeded, match="100 levels"):
        codec.shape(Branch).encode(Branch(children=[value]))


def test_a_tree_of_models_is_read_from_plain_json_without_trying_every_combination():
    def tree(core):
        return codec.encode_untyped(
            nested(lambda inner: {"children": [inner], "leaf": False}, 40, core)
        )

    assert type(codec.shape(Branch | Twig).decode(tree({})).children[0]) is Twig
    with pytest.raises(SerializationError):
        codec.shape(Branch | Twig).decode(tree(1))
