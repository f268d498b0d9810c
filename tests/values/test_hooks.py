"""The ways that cattrs documents for customizing a converter work on ours."""

import datetime as dt
import math
from typing import Annotated, NewType

import attrs
import cattrs
import pydantic
import pytest
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override
from cattrs.strategies import configure_tagged_union, include_subclasses, use_class_methods

from trio_durable._errors import LimitExceeded, SerializationError
from trio_durable._values import Codec, make_converter, plain

from .support import Cat, Corner, Dog, Line, Order, Puppy, Tree, anatomy, round_trip


class Money:
    def __init__(self, cents):
        self.cents = cents


class Customer(pydantic.BaseModel):
    name: str
    joined: dt.date


class Member(Customer):
    level: int


@pytest.fixture
def converter():
    return make_converter()


def add_money(converter):
    converter.register_unstructure_hook(Money, lambda money: money.cents)
    converter.register_structure_hook(Money, lambda cents, _: Money(cents))
    return Codec(converter)


def add_pydantic(converter):
    converter.register_unstructure_hook(pydantic.BaseModel, lambda m: m.model_dump(mode="json"))
    converter.register_structure_hook(pydantic.BaseModel, lambda d, cls: cls.model_validate(d))
    return Codec(converter)


def stored_as(converter, annotation, value):
    shape = Codec(converter).shape(annotation)
    stored = shape.encode(value)
    assert shape.decode(stored) == value
    return plain(stored)


def test_hooks_apply_inside_containers_and_unions(converter):
    copy = round_trip(list[Money | int], [Money(1), 1], add_money(converter))
    assert (copy[0].cents, copy[1]) == (1, 1)


def test_hooks_belong_to_their_own_converter(converter):
    add_money(converter).shape(Money)
    with pytest.raises(SerializationError, match="register hooks"):
        Codec(make_converter()).shape(Money)


def test_hooks_can_be_registered_as_decorators(converter):
    @converter.register_unstructure_hook
    def write(money: Money) -> int:
        return money.cents

    @converter.register_structure_hook
    def read(cents: int, _) -> Money:
        return Money(cents)

    assert round_trip(Money, Money(3), Codec(converter)).cents == 3


def test_pydantic_models_come_back(converter):
    people = [Customer(name="a", joined=dt.date.min), Member(name="b", joined=dt.date.max, level=1)]
    assert round_trip(list[Customer | Member], people, add_pydantic(converter)) == people


def test_a_pydantic_subclass_is_refused_where_its_base_is_declared(converter):
    with pytest.raises(SerializationError, match="Member"):
        add_pydantic(converter).shape(Customer).encode(
            Member(name="b", joined=dt.date.max, level=1)
        )


def test_a_pydantic_model_can_be_sent_without_its_annotation(converter):
    codec, customer = add_pydantic(converter), Customer(name="a", joined=dt.date.min)
    assert codec.shape(Customer | None).decode(codec.encode_untyped(customer)) == customer


def test_hooks_that_lose_something_are_refused(converter):
    converter.register_unstructure_hook(Money, lambda money: money.cents // 100)
    converter.register_structure_hook(Money, lambda whole, _: Money(whole * 100))
    with pytest.raises(SerializationError, match="must give back an equal one"):
        Codec(converter).shape(Money).encode(Money(150))


def test_one_hook_of_a_pair_is_refused_before_any_value_is_seen(converter):
    converter.register_unstructure_hook(Money, lambda money: money.cents)
    with pytest.raises(SerializationError, match="no structure hook"):
        Codec(converter).shape(Money)


def test_a_hooks_own_error_is_the_cause(converter):
    with pytest.raises(SerializationError, match=r"\$\[0\], the structure hook") as caught:
        add_pydantic(converter).shape(list[Customer]).decode(b"[{}]")
    assert isinstance(caught.value.__cause__, pydantic.ValidationError)


def test_a_hook_for_a_new_type_leaves_its_base_alone(converter):
    Hex = NewType("Hex", int)
    converter.register_unstructure_hook(Hex, hex)
    converter.register_structure_hook(Hex, lambda text, _: int(text, 16))
    assert stored_as(converter, tuple[Hex, int], (255, 255)) == ["0xff", 255]


def test_a_predicate_hook_overrides_a_built_in_type(converter):
    def is_date(annotation):
        return annotation is dt.date

    converter.register_unstructure_hook_func(is_date, dt.date.toordinal)
    converter.register_structure_hook_func(is_date, lambda day, cls: cls.fromordinal(day))
    assert stored_as(converter, dt.date, dt.date.min) == 1


def test_generated_hooks_can_rename_a_field(converter):
    rename = {"sku": override(rename="SKU")}
    converter.register_unstructure_hook(Line, make_dict_unstructure_fn(Line, converter, **rename))
    converter.register_structure_hook(Line, make_dict_structure_fn(Line, converter, **rename))
    assert stored_as(converter, Line, Line("a")) == {"SKU": "a", "quantity": 1}


def test_generated_hooks_stay_strict(converter):
    converter.register_structure_hook(Line, make_dict_structure_fn(Line, converter))
    with pytest.raises(SerializationError):
        Codec(converter).shape(Line).decode(b'{"sku": "a", "quantity": 3.7}')


def test_hook_factories_work_on_recursive_classes(converter):
    converter.register_unstructure_hook_factory(attrs.has, make_dict_unstructure_fn)
    converter.register_structure_hook_factory(attrs.has, make_dict_structure_fn)
    assert stored_as(converter, Tree, Tree((Tree(),))) == {"children": [{"children": []}]}


def test_the_tagged_union_strategy_works(converter):
    configure_tagged_union(Cat | Dog, converter)
    assert stored_as(converter, Cat | Dog, Dog("a")) == {"name": "a", "_type": "Dog"}


@pytest.mark.parametrize("union_strategy", [None, configure_tagged_union])
def test_the_subclass_strategy_lets_a_subclass_pass_for_its_base(converter, union_strategy):
    include_subclasses(Dog, converter, union_strategy=union_strategy)
    dogs = [Dog("a"), Puppy("b", 3)]
    assert round_trip(list[Dog], dogs, Codec(converter)) == dogs


def test_the_class_method_strategy_works(converter):
    class Code(Money):
        def write(self):
            return self.cents

        @classmethod
        def read(cls, cents):
            return cls(cents)

    use_class_methods(converter, "read", "write")
    assert round_trip(Code, Code(3), Codec(converter)).cents == 3


def test_a_hook_applies_through_annotated(converter):
    assert round_trip(Annotated[Money, "net"], Money(3), add_money(converter)).cents == 3


def test_the_converter_is_strict_when_called_directly(converter):
    assert converter.structure(converter.unstructure(Corner.FAR), Corner) is Corner.FAR
    with pytest.raises(SerializationError, match=r"\$\.lines"):
        converter.structure({"lines": "abc", "total": "1"}, Order)


def test_a_copy_keeps_the_hooks_and_the_limit():
    original = make_converter(max_value_bytes=10)
    add_money(original)
    shape = Codec(original.copy()).shape(list[Money])
    assert shape.encode([Money(1)]) == b"[1]"
    with pytest.raises(LimitExceeded):
        shape.encode([Money(10**10)])


def test_an_ordinary_converter_is_refused():
    with pytest.raises(TypeError, match="make_converter"):
        Codec(cattrs.Converter())


@pytest.mark.parametrize(
    "output", [[1.0, math.nan], {"a": -math.inf}, 2**3000, {1: "a", "1": "b", (1, 2): math.inf}]
)
def test_a_structure_hook_gets_what_json_cannot_say_as_it_was_given(converter, output):
    assert anatomy(round_trip(Money, Money(output), add_money(converter)).cents) == anatomy(output)


def test_a_hook_can_hand_such_values_on_to_the_converter(converter):
    held = dict[int | str | tuple[int, int], float]
    converter.register_unstructure_hook(Money, lambda m: converter.unstructure(m.cents, held))
    converter.register_structure_hook(Money, lambda d, _: Money(converter.structure(d, held)))
    cents = {1: math.nan, "1": 1.0, (1, 2): math.inf}
    assert anatomy(round_trip(Money, Money(cents), Codec(converter)).cents) == anatomy(cents)
