"""numpy's arrays and scalars need no hooks."""

import dataclasses
import datetime as dt
from typing import Any, Literal

import numpy as np
import pytest
from numpy.typing import NDArray

from trio_durable._errors import LimitExceeded, SerializationError

from .support import anatomy, codec, round_trip

RECORD = [("id", ">i2"), ("at", [("xy", "f4", (2,))])]


@pytest.mark.parametrize(
    ("annotation", "array"),
    [
        (NDArray[np.int64], np.arange(6).reshape(2, 3).T),
        (NDArray[np.floating[Any]], np.array([np.nan, -0.0, 0.1], "f4")),
        (NDArray[np.int8 | np.bool_] | None, np.array(True)),
        (NDArray[np.str_], np.array(["a", "ñb"])),
        (NDArray[Any] | dict[str, int], np.zeros((0, 3))),
        (NDArray, np.array(["2030-06-01", "NaT"], "datetime64[ns]")),
        (np.ndarray, np.ones(2, RECORD)),
    ],
)
def test_an_array_comes_back_bit_for_bit(annotation, array):
    shape = codec.shape(annotation)
    for stored in (shape.encode(array), codec.encode_untyped(array)):
        copy = shape.decode(stored)
        assert (copy.dtype, copy.shape, copy.tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        )
        assert copy.flags.writeable


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (float, np.float64(0.1), 0.1),
        (float | None, np.float32(0.5), 0.5),
        (list[float], [np.int8(2), np.float64("nan")], [2.0, float("nan")]),
        (dict[int, bool], {np.uint64(2**63): np.True_}, {2**63: True}),
        (Literal["a"], np.str_("a"), "a"),
        (dt.date, np.datetime64("2030-06-01"), dt.date(2030, 6, 1)),
        (Any, {"mean": np.float64(1), "n": np.int64(1)}, {"mean": 1.0, "n": 1}),
        (np.float32, np.float32(0.1), np.float32(0.1)),
    ],
)
def test_a_scalar_passes_as_the_equal_builtin(annotation, value, expected):
    assert anatomy(round_trip(annotation, value)) == anatomy(expected)
    assert anatomy(codec.shape(annotation).decode(codec.encode_untyped(value))) == anatomy(expected)


@pytest.mark.parametrize(
    ("annotation", "value", "reason"),
    [
        (NDArray[np.int64], np.zeros(1), "array of float64"),
        (np.ndarray, np.array([None]), "Python objects"),
        (np.ndarray, np.ma.array([1]), "subclass"),
        (int, np.float64(1), "expected int"),
        (int, np.True_, "expected int"),
        (int, np.datetime64(1, "ns"), "expected int"),
    ],
)
def test_what_would_change_is_refused(annotation, value, reason):
    with pytest.raises(SerializationError, match=reason):
        codec.shape(annotation).encode(value)


def test_a_huge_view_is_refused_without_being_written_out():
    with pytest.raises(LimitExceeded):
        codec.shape(np.ndarray).encode(np.broadcast_to(0, (10**6, 10**6)))


def test_lists_from_outside_fill_an_array():
    array = codec.shape(NDArray[np.uint8]).decode(b"[[1, 2], [3, 4]]")
    assert (array.dtype, array.tolist()) == (np.uint8, [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    "stored",
    [
        b"[1.5]",
        b"[256]",
        b"[[1], [1, 2]]",
        b'["1"]',
        b"1",
        b'{"dtype": "|O", "shape": [1], "bytes": "AAAAAAAAAAA="}',
        b'{"dtype": "|u1", "shape": [1000000000000], "bytes": ""}',
    ],
)
def test_data_that_is_no_such_array_is_refused(stored):
    with pytest.raises(SerializationError):
        codec.shape(NDArray[np.uint8]).decode(stored)


def test_calls_that_pass_arrays_are_compared():
    @dataclasses.dataclass
    class Image:
        pixels: np.ndarray

    def blur(image: Image, radius: int = 1): ...

    signature = codec.signature(blur, skip_first=False, name="blur")
    zeros = signature.encode((Image(np.zeros(2)),), {})
    assert signature.same(zeros, signature.encode((Image(np.zeros(2)), 1), {}))
    assert not signature.same(zeros, signature.encode((Image(np.ones(2)),), {}))


def test_the_gaps_between_fields_are_stored_as_zeros_and_not_as_what_was_in_memory():
    dtype, shape = np.dtype("u1,f8", align=True), codec.shape(np.ndarray)
    clean, dirty = np.zeros(2, dtype), np.ndarray(2, dtype, bytearray(b"\xaa" * 32))
    dirty["f0"], dirty["f1"] = 0, 0
    assert shape.encode(dirty) == shape.encode(clean)
