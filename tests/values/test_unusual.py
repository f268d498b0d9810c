"""Values that their libraries call ordinary come back equal and usable, or are refused."""

import dataclasses
import enum
import subprocess
import sys
from datetime import date
from typing import Annotated, Any, Generic, Literal, TypeVar

import ml_dtypes
import numpy as np
import pydantic
import pytest
import sqlmodel
from django.db.models import TextChoices
from django.utils.safestring import SafeString
from pydantic_core import MISSING
from typing_extensions import TypedDict

from trio_durable import SerializationError

from .support import Box, Colour, Line, anatomy, codec, round_trip

T = TypeVar("T")


class Item(pydantic.BaseModel):
    cents: int


class Fee(pydantic.BaseModel, extra="allow"):
    items: list[Item]
    notes: dict[str, list[str]] = {}
    _first: Item

    def model_post_init(self, context):
        for item in self.items:
            item.cents += 100
        self.notes.setdefault("seen", []).append("once")
        self.model_extra["tags"].append("once")
        self._first = self.items[0]


def test_what_model_post_init_changes_at_any_depth_comes_back_as_it_was():
    value = Fee(items=[Item(cents=1)], tags=[])
    copy = round_trip(list[Fee], [round_trip(Fee, value)])[0]
    assert copy == value and (copy.items[0].cents, copy.tags) == (101, ["once"])


def test_a_model_post_init_that_cannot_run_twice_is_refused_before_it_is_stored():
    class Once(pydantic.BaseModel):
        codes: list[int]

        def model_post_init(self, context):
            self.codes.pop()

    with pytest.raises(SerializationError, match="IndexError"):
        codec.shape(Once).encode(Once(codes=[1]))


class Team(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(default=None, primary_key=True)
    heroes: list["Hero"] = sqlmodel.Relationship()


class Hero(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(default=None, primary_key=True)
    team: int | None = sqlmodel.Field(default=None, foreign_key="team.id")
    born: date


def test_a_row_of_a_sqlmodel_table_can_be_added_changed_and_merged():
    database = sqlmodel.create_engine("sqlite://")
    sqlmodel.SQLModel.metadata.create_all(database)
    with sqlmodel.Session(database) as session:
        session.add(round_trip(Hero, Hero(born=date(2000, 1, 1))))
        session.commit()
        stored = session.get(Hero, 1)
        copy = round_trip(Hero, stored)
        assert copy == stored
        copy.born = date(2001, 1, 1)
        session.merge(copy)
        assert session.exec(sqlmodel.select(Hero.born)).all() == [date(2001, 1, 1)]
    database.dispose()
    with pytest.raises(SerializationError, match=r"\$\.heroes, a relationship"):
        codec.shape(Team).encode(Team(heroes=[copy]))


PAIR = np.dtype([("a", "i4"), ("b", "f8", 2)], align=True)


@pytest.mark.parametrize(
    "array",
    [
        *(np.arange(3).astype(getattr(ml_dtypes, n)) for n in ("bfloat16", "float8_e5m2", "int4")),
        np.ones(2, [("w", ml_dtypes.bfloat16, 2), ("n", "i2")]),
        np.ones(2, PAIR),
        np.ones(2, PAIR)[["b", "a"]],
        np.ones(2, PAIR)[["b"]],
        np.ones(2, [("outer", np.ones(1, PAIR)[["b", "a"]].dtype)]),
        np.ones(2, {"names": ["a", "b"], "formats": ["u2", "u1"], "offsets": [0, 0]}),
    ],
    ids=lambda array: str(array.dtype)[:30],
)
def test_an_array_keeps_any_dtype(array):
    copy = round_trip(np.ndarray, array)
    assert copy.dtype == array.dtype and repr(copy.tolist()) == repr(array.tolist())


def test_or_is_refused_if_nothing_describes_that():
    swapped = np.dtype(ml_dtypes.bfloat16).newbyteorder()
    with pytest.raises(SerializationError, match="astype"):
        codec.shape(np.ndarray).encode(np.zeros(1, swapped))


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


@dataclasses.dataclass
class Envelope:
    body: Any


def generics():
    """Nothing but this function ever gives `Page` these arguments."""
    item = Item(cents=1)
    return [
        Page[Item](items=[item]),
        Page[Page[date]](items=[{"items": [date.min]}]),
        Page[dict[str, tuple[Item, ...]] | None](items=[{"a": (item,)}, None]),
        Page[Literal["a"]](items=["a"]),
        Page[Annotated[Item, "note"]](items=[item]),
        Box(Line("a")),
        Box[date](date.min),
        KeyError(Page[Colour](items=[Colour.RED])),
    ]


def test_a_parametrised_generic_in_a_field_of_any_type_is_read_by_a_new_process():
    stored = codec.shape(Envelope).encode(Envelope(generics()))
    subprocess.run([sys.executable, "-c", READER], input=stored, check=True)


READER = f"""
import sys
from {__name__} import *
*values, error = codec.shape(Envelope).decode(sys.stdin.buffer.read()).body
*expected, expected_error = generics()
assert values == expected and error.args == expected_error.args
assert list(map(type, values[:3])) == list(map(type, expected[:3]))
"""


@pytest.mark.parametrize(
    "alias", ["from", "None", "__debug__", "content-type", "\ufb01le", pydantic.AliasChoices("in")]
)
def test_any_text_can_be_the_alias_of_a_field(alias):
    @pydantic.dataclasses.dataclass
    class Mail:
        sender: str = pydantic.Field(validation_alias=alias)

    mail = Mail(**{getattr(alias, "choices", [alias])[0]: "ada"})
    assert round_trip(Mail, mail) == mail


class Patch(pydantic.BaseModel, url_preserve_empty_path=True):
    name: str | MISSING | None = MISSING
    size: Item | dict[str, int] | MISSING = MISSING
    home: pydantic.HttpUrl | None = None


@pytest.mark.parametrize(
    "given",
    [{}, {"name": None}, {"name": "MISSING"}, {"size": {}}, {"home": "http://example.com"}],
)
def test_a_missing_field_stays_missing_and_an_empty_path_empty(given):
    patch = Patch(**given)
    for copy in round_trip(Patch, patch), codec.shape(Patch).decode(codec.encode_untyped(patch)):
        assert copy == patch and copy.model_dump_json() == patch.model_dump_json()


class Scores(TypedDict, Generic[T], extra_items=T):
    total: int


class Dated(Scores[date]):
    pass


class Closed(TypedDict, closed=True):
    total: int


def test_a_typed_dict_keeps_its_extra_items_and_checks_them():
    scores = {"ada": date.min, "total": 3}
    for annotation in (Scores[date], Dated, Dated | Closed | None):
        assert anatomy(round_trip(annotation, scores)) == anatomy(scores)
    for annotation, more in [(Dated, {"ada": 1}), (Dated, {1: date.min}), (Closed, {"ada": 1})]:
        with pytest.raises(SerializationError, match=r"ada|no field 1"):
            codec.shape(annotation).encode({"total": 3} | more)


class Status(TextChoices):
    PAID = "paid"


class Loud(str, enum.Enum):  # noqa: UP042
    PAID = "paid"


@pytest.mark.parametrize("value", [SafeString("paid"), Status.PAID, Loud.PAID])
@pytest.mark.parametrize("annotation", [str, str | None, Literal["paid"], Any])
def test_a_kind_of_str_is_stored_as_the_equal_str(annotation, value):
    assert anatomy(round_trip(annotation, value)) == anatomy("paid")
    assert anatomy(round_trip(dict[annotation, str], {value: value})) == anatomy({"paid": "paid"})
    assert codec.shape(annotation).decode(codec.encode_untyped(value)) == "paid"


def test_unless_its_class_can_be_kept():
    assert round_trip(str | Status, Status.PAID) is Status.PAID
    kept, plain = round_trip(Envelope, Envelope([Status.PAID, SafeString("a")])).body
    assert kept is Status.PAID and anatomy(plain) == anatomy("a")
