"""JSON from outside can neither pick a class of its own nor skip a check."""

import dataclasses
import json
from collections.abc import Callable
from typing import Annotated, Any

import pydantic
import pytest

from trio_durable import Lenient, SerializationError
from trio_durable._operator.json_input import read_json

from .support import codec, round_trip


@dataclasses.dataclass(frozen=True)
class Note:
    about: Any


@dataclasses.dataclass
class Undeclared:
    def __post_init__(self):
        pytest.fail("a class that no annotation names was instantiated")


class Payment(pydantic.BaseModel, frozen=True):
    cents: int = pydantic.Field(ge=0)


NAMED = {"$pytype": f"class::{__name__}:Undeclared", "$value": {}}
FORGED = [
    (Note, {"about": NAMED}),
    (Note, {"about": {"$pytype": "key-value", "$value": [["a", [NAMED]]]}}),
    (Annotated[Note, Lenient], {"about": NAMED, "more": 1}),
    (Payment, {"$pytype": "#0", "cents": -1}),
    (Payment | Note, {"$pytype": "Payment#0", "cents": -1}),
    (Payment, {"$pytype": 'Payment["#0', "cents": -1}),
    (Payment, {"cents": {"$pytype": "not-as-declared", "$value": "many"}}),
]


@pytest.mark.parametrize(("annotation", "data"), FORGED)
def test_a_tag_that_only_the_codec_writes_is_refused_in_typed_json(annotation, data):
    typed = read_json(json.dumps(data), "the value")
    with pytest.raises(SerializationError, match="name a class of the declared type"):
        codec.encode_untyped(typed)
    with pytest.raises(SerializationError, match="name a class of the declared type"):
        codec.encode_untyped_arguments([], {"value": typed})


@pytest.mark.parametrize(("annotation", "data"), FORGED)
def test_it_is_refused_in_the_text_of_a_key(annotation, data):
    key = json.dumps(data).replace("$", r"\u0024")
    with pytest.raises(SerializationError, match=r"misused|expected"):
        codec.shape(dict[annotation, int]).decode(codec.encode_untyped({key: 1}))


@pytest.mark.parametrize(
    "annotation", [pydantic.ImportString, pydantic.ImportString[Callable] | None]
)
def test_a_model_that_would_import_by_name_is_refused(annotation):
    with pytest.raises(SerializationError, match="import a module by a stored name"):
        codec.shape(pydantic.create_model("Plugin", entry=(annotation, ...)))


def test_in_a_programs_own_dict_it_is_only_data():
    assert codec.shape(Note).decode(codec.encode_untyped({"about": NAMED})) == Note(NAMED)


def test_keys_that_need_such_a_tag_come_back():
    value = {Payment(cents=1): 1, Note((1, 2)): 2}
    assert round_trip(dict[Payment | Note, int], value) == value
