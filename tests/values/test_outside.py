"""JSON from outside can neither pick a class of its own nor skip a check."""

import dataclasses
import json
from collections.abc import Callable
from typing import Annotated, Any

import pydantic
import pytest

from trio_durable import Lenient, SerializationError
from trio_durable._operator.typed import read_json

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


class Declined(Exception):
    pass


class Expired(Declined):
    pass


class Unrelated(Exception):
    def __new__(cls, *args):
        pytest.fail("an exception that no annotation names was made")

    def __str__(self):
        pytest.fail("an exception that no annotation names was printed")


def error_json(cls, **more):
    return {"module": cls.__module__, "name": cls.__name__, "message": "", **more}


OBJECT = ["object", [__name__, "Undeclared", "", {}]]


def readers(annotation):
    def report(error): ...

    report.__annotations__["error"] = annotation
    signature = codec.signature(report, skip_first=False, name="report")

    def as_argument(data):
        args, _, completed = signature.decode_completed(codec.encode_untyped_arguments([data], {}))
        assert type(signature.decode(completed)[0][0]) is type(args[0])
        return args[0]

    return lambda data: codec.shape(annotation).decode(codec.encode_untyped(data)), as_argument


@pytest.mark.parametrize("read", readers(Declined))
def test_json_for_an_exception_picks_only_the_declared_class_or_a_subclass(read):
    assert type(read(error_json(Expired))) is Expired
    disguised = {"module": "nowhere", "name": "X", "bases": [[__name__, "Declined"]]}
    for data in (error_json(Unrelated), error_json(KeyError), error_json(Declined) | disguised):
        with pytest.raises(SerializationError, match="expected Declined"):
            read(data)


@pytest.mark.parametrize("read", readers(Declined))
def test_nor_can_it_name_another_class_in_any_part_of_one(read):
    other = error_json(Unrelated)
    inside = {"a": OBJECT, "b": ["list", [OBJECT]], "c": ["error", other], "code": 402}
    bases = [[__name__, "Unrelated"]]
    error = read(error_json(Expired, attributes=inside, cause=other, context=other, bases=bases))
    assert (error.code, error.__cause__, error.__context__) == (402, None, None)
    assert not {"a", "b", "c"} & vars(error).keys()
    assert type(read(error_json(Declined, args=[OBJECT])).args[0]) is not Undeclared
    with pytest.raises(SerializationError, match="expected Declined"):
        read(error_json(Declined, exceptions=[other]))


@pytest.mark.parametrize("read", readers(Declined))
def test_an_exception_that_a_program_sends_keeps_its_objects(read):
    assert read(Expired(Note(1))).args == (Note(1),)


def test_so_does_one_that_format_2_stored_as_a_result_or_an_argument():
    def report(error: Declined) -> Declined: ...

    signature = codec.signature(report, skip_first=False, name="report")
    stored = json.dumps(
        error_json(Declined, args=[["object", [__name__, "Note", "", {"about": 1}]]])
    )
    assert signature.result.decode(stored.encode()).args == (Note(1),)
    assert signature.decode(b'{"error":%b}' % stored.encode())[0][0].args == (Note(1),)
