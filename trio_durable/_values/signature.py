"""A call's arguments to stored bytes and back.

They are stored as one object. A key is a parameter's name, a keyword that ``**kwargs`` takes,
or a position in digits: for ``*args``, and for any positional argument of a call by name.
"""

import inspect
import re
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import attrs

from .._errors import SerializationError
from .annotations import Scope, function_scope, resolve, show, signature_of
from .comparing import same_json, same_value
from .compiler import Compiler
from .data import (
    CALL,
    TAG,
    UNREADABLE,
    bare,
    from_json,
    parse,
    same_data,
    tag_of,
    tagged,
    to_json,
    unreadable,
)
from .form import Form, Walk, actual
from .mismatch import Mismatch, Unstorable, brief, describe, too_big
from .records import TypedKeys
from .scalars import SMALL_INT
from .shape import Shape, dump, load
from .untyped import PLAIN

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


@attrs.frozen
class _Parameter:
    shape: Shape
    default: Any = Parameter.empty


def check_keywords(kwargs: Mapping[str, Any]) -> None:
    for key in kwargs:
        if is_position(key) or key == TAG or not key.isprintable():
            raise SerializationError(f"{key!r} can't be stored as the name of an argument")


class Signature:
    """Stores the arguments and the result of one function."""

    result: Shape

    def __init__(
        self, fn: Callable[..., Any], compiler: Compiler, limit: int, *, skip_first: bool, name: str
    ) -> None:
        self._name = name
        self._limit = limit
        written = signature_of(fn)
        self._wrappers = wrappers_of(fn)
        self._skipped = int(skip_first)
        parameters = list(written.parameters.values())
        if skip_first and parameters and parameters[0].kind in _POSITIONAL:
            del parameters[0]
        self._positional = tuple(p.name for p in parameters if p.kind in _POSITIONAL)
        self._positional_only = {p.name for p in parameters if p.kind is p.POSITIONAL_ONLY}
        self._slots: dict[str, _Parameter] = {}
        self._more_args: _Parameter | None = None
        self._more_kwargs: _Parameter | None = None
        self._required: set[str] = set()
        scope = function_scope(fn)
        for parameter in parameters:
            self._add(parameter, compiler, scope)
        result = self._form("the result", written.return_annotation, compiler, scope)
        self.result = Shape(result, limit, f"the result of {name}")
        # The usual call passes every positional parameter by position, and nothing else.
        simple = self._required <= set(self._positional) and not self._wrappers
        self._usual = self._positional if simple else None
        self._usual_count = -1 if self._usual is None else len(self._usual)
        slots = *self._slots.values(), self._more_args, self._more_kwargs
        self._is_unsteady = any(slot and slot.shape.unsteady for slot in slots)
        self._in_order = [(key, self._slots[key]) for key in self._positional]

    def _form(
        self, what: str, annotation: Any, compiler: Compiler, scope: Scope, *, unpack: bool = False
    ) -> Form:
        if annotation is Parameter.empty:
            return PLAIN
        try:
            hint = resolve(annotation, scope)
            if isinstance(hint, typing.ParamSpecArgs | typing.ParamSpecKwargs):
                return PLAIN
            return compiler.form(typing.get_args(hint)[0] if unpack else hint, scope)
        except Unstorable as error:
            raise SerializationError(
                f"can't store {what} of {self._name}, annotated {show(annotation)}: {error}"
            ) from None

    def _add(self, parameter: Parameter, compiler: Compiler, scope: Scope) -> None:
        what = f"parameter {parameter.name!r}"
        annotation = parameter.annotation
        if parameter.kind is Parameter.VAR_KEYWORD and "Unpack[" in show(annotation):
            keys = actual(self._form(what, annotation, compiler, scope, unpack=True))
            if isinstance(keys, TypedKeys):
                self._slots |= {
                    key: _Parameter(Shape(field.form, self._limit))
                    for key, field in keys.fields.items()
                }
                self._required |= {key for key, field in keys.fields.items() if field.required}
                return
        slot = _Parameter(
            Shape(self._form(what, annotation, compiler, scope), self._limit), parameter.default
        )
        if parameter.kind is Parameter.VAR_POSITIONAL:
            self._more_args = slot
        elif parameter.kind is Parameter.VAR_KEYWORD:
            self._more_kwargs = slot
        else:
            self._slots[parameter.name] = slot
            if parameter.default is Parameter.empty:
                self._required.add(parameter.name)

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        """The arguments as one JSON object, without the defaults that were left out.

        :raises TypeError: if the function can't be called with them.
        :raises SerializationError: naming the parameter and the path that can't be stored.
        :raises LimitExceeded: if together they are too large, or one is too deep.
        """
        data, walk = {}, None
        if not kwargs and len(args) == self._usual_count:
            slots, values = self._in_order, args
        else:
            slots, values = self._bind_call(args, kwargs)
        for index, (key, slot) in enumerate(slots):
            value, shape = values[index], slot.shape
            if not (type(value) is shape.verbatim is int and abs(value) < SMALL_INT):
                walk = walk or Walk(self._limit)
                try:
                    value = dump(shape.form, value, walk, verify=shape.verify)
                except Mismatch as mismatch:
                    action = f"can't store argument {key!r} of {self._name}"
                    raise mismatch.explain(action, _root(key))  # noqa: B904
            data[key] = value
        if self._wrappers:
            data = tagged(call_tag(data, len(args), kwargs), data)
        if len(stored := to_json(data) if walk is None else walk.write(data)) > self._limit:
            raise too_big(self._limit)
        return stored

    def _bind_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[tuple[str, _Parameter]], tuple[Any, ...]]:
        check_keywords(kwargs)
        given = {str(index): value for index, value in enumerate(args)} | kwargs
        try:
            for key in self._positional_only.intersection(kwargs):
                if self._positional.index(key) >= len(args):
                    raise TypeError(f"argument {key!r} is positional-only")
            bound = self._bind(given)
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None
        slots = [(key, slot) for key, (slot, _) in bound.items()]
        return slots, tuple(value for _, value in bound.values())

    def _bind(self, given: dict[str, Any]) -> dict[str, tuple[_Parameter, Any]]:
        """Match arguments to slots, under the keys and in the order in which they are stored."""
        rest = dict(given)
        bound: dict[str, tuple[_Parameter, Any]] = {}
        for index, (name, slot) in enumerate(self._in_order):
            position = str(index)
            if position in rest and name in rest:
                if name not in self._positional_only or self._more_kwargs is None:
                    raise TypeError(f"argument {name!r} is given twice")
                bound[position] = slot, rest.pop(position)
            elif position in rest or name in rest:
                bound[name] = slot, rest.pop(position if position in rest else name)
            elif name in self._required:
                raise TypeError(f"argument {name!r} is missing")
        index = len(self._positional)
        while self._more_args is not None and str(index) in rest:
            bound[str(index)] = self._more_args, rest.pop(str(index))
            index += 1
        for name in list(self._slots)[len(self._positional) :]:
            if name in rest:
                bound[name] = self._slots[name], rest.pop(name)
            elif name in self._required:
                raise TypeError(f"argument {name!r} is missing")
        for name, value in rest.items():
            if is_position(name):
                raise TypeError(f"too many positional arguments (it takes {len(self._positional)})")
            if self._more_kwargs is None:
                raise TypeError(f"there is no parameter {brief(name)}")
            bound[name] = self._more_kwargs, value
        return bound

    def decode(self, data: bytes) -> tuple[Sequence[Any], dict[str, Any]]:
        """New positional and keyword arguments, from either stored form.

        :raises SerializationError: if they don't fit the function.
        """
        try:
            given = from_json(data)
        except UNREADABLE as error:
            raise unreadable(error) from None
        if type(given) is dict and tuple(given) == self._usual:
            args = []
            for key, slot in self._in_order:
                try:
                    item, shape = given[key], slot.shape
                    args.append(item if type(item) is shape.verbatim else load(shape.form, item))
                except Mismatch as mismatch:
                    raise self._misfit(key, mismatch)  # noqa: B904
            return args, {}
        tag, given = tag_of(given), bare(given)
        kwargs = {key: value for key, (_, value) in self._load(given).items()}
        count, keywords = how_passed(
            tag, list(given), self._positional, self._required, self._wrappers, self._skipped
        )
        args = []
        for index, (name, slot) in enumerate(self._in_order):
            if index < count or (name in self._positional_only and name in kwargs):
                # A parameter that the call left out gets its default, to keep the later in place.
                args += [skipped.default for _, skipped in self._in_order[len(args) : index]]
                args.append(kwargs.pop(str(index) if str(index) in kwargs else name, slot.default))
        while str(len(args)) in kwargs:
            args.append(kwargs.pop(str(len(args))))
        return args, {key: kwargs[key] for key in (*keywords, *kwargs) if key in kwargs}

    def _misfit(self, key: str, mismatch: Mismatch) -> SerializationError:
        return mismatch.explain(f"argument {key!r} doesn't fit {self._name}", _root(key))

    def _load(self, given: Any) -> dict[str, tuple[_Parameter, Any]]:
        try:
            if type(given) is not dict:
                raise TypeError(f"expected an object, got {describe(given)}")
            bound = self._bind(given)
        except TypeError as error:
            raise SerializationError(f"the arguments don't fit {self._name}: {error}") from None
        for key, (slot, data) in bound.items():
            try:
                bound[key] = slot, load(slot.shape.form, data)
            except Mismatch as mismatch:
                raise self._misfit(key, mismatch)  # noqa: B904
        return bound

    def decode_completed(self, data: bytes) -> tuple[Sequence[Any], dict[str, Any], bytes | None]:
        """The arguments and, if a default was generated for one, bytes that hold that too.

        Whoever needs the same arguments again must keep those bytes, and decode them instead.
        """
        completed = self._complete(data) if self._is_unsteady else None
        args, kwargs = self.decode(completed or data)
        return args, kwargs, completed

    def _complete(self, data: bytes) -> bytes | None:
        stored = parse(data)
        given, tag, changes = bare(stored), tag_of(stored), {}
        for name, (slot, value) in self._load(given).items():
            key = name if name in given else str(self._positional.index(name))
            if slot.shape.unsteady and (whole := slot.shape.complete(value, given[key])):
                changes[key] = whole
        if not changes:
            return None
        return to_json(given | changes if tag is None else tagged(tag, given | changes))

    def same(self, stored: bytes, current: bytes, *, replay: bool = True) -> bool:
        """Whether the function would receive equal values from both.

        :param replay: Whether the same code wrote both. Then a generated field that only
            ``current`` has was added to its class since, and doesn't count.
        :raises SerializationError: if either doesn't fit the function.
        """
        sides = bare(parse(stored)), bare(parse(current))
        old, new = map(self._load, sides)
        old_data, new_data = ({k: data for k, (_, data) in self._bind(s).items()} for s in sides)
        for key in old.keys() | new.keys():
            if key in old and key in new and same_json(old_data[key], new_data[key]):
                continue
            slot = (old.get(key) or new[key])[0]
            a, b = (side[key][1] if key in side else slot.default for side in (old, new))
            earlier = old_data.get(key) if replay else None
            if not same_value(slot.shape.form, self._limit, a, b, earlier):
                return False
        return True


def _root(key: str) -> str:
    return f"args[{key}]" if is_position(key) else key


def same_untyped_arguments(
    a: bytes, b: bytes, same_object: Callable[[Any, Any], bool] | None = None
) -> bool:
    """Whether two stored calls pass the same data. A position matches the name in its place."""
    ours, theirs = bare(parse(a)), bare(parse(b))
    if type(ours) is not dict or type(theirs) is not dict or len(ours) != len(theirs):
        return False
    their_keys = list(theirs)
    for index, (key, item) in enumerate(ours.items()):
        if key not in theirs:
            other = their_keys[index]
            if other in ours or str(index) not in (key, other):
                return False
            key = other
        if not same_data(item, theirs[key], same_object):
            return False
    return True


_CALL_TAG = re.compile(CALL + r"([0-9]{1,9}(?: [0-9]{1,9})*)")
_TAKES_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


def is_position(key: str) -> bool:
    return key.isascii() and key.isdigit()


def wrappers_of(fn: Callable[..., Any]) -> list[inspect.Signature]:
    """What each decorator's wrapper around a function really takes, outermost first."""
    layers: list[Any] = []
    inspect.unwrap(fn, stop=layers.append)
    if not layers and hasattr(fn, "__signature__"):
        layers.append(fn)
    return [
        signature_of(each, follow_wrapped=False) if inspect.isfunction(each) else _TAKES_ANYTHING
        for each in layers
    ]


def _takes(wrapper: inspect.Signature, count: int, keywords: list[str]) -> bool:
    try:
        wrapper.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def call_tag(keys: Iterable[str], count: int, keywords: Iterable[str]) -> str:
    """The tag of a call that passed ``count`` arguments by position, and then these keywords."""
    places = {key: index for index, key in enumerate(keys)}
    return CALL + " ".join([str(count), *(str(places[key]) for key in keywords)])


def how_passed(
    tag: str | None,
    keys: list[str],
    positional: Sequence[str],
    required: Collection[str],
    wrappers: list[inspect.Signature],
    skipped: int,
) -> tuple[int, list[str]]:
    """How many arguments to pass by position, and the order of the keywords.

    ``positional`` names the parameters that may be passed so, after the ``skipped`` first one
    that takes a Context or Info.
    """
    least = most = max((int(key) + 1 for key in keys if is_position(key)), default=0)
    while most < len(positional) and positional[most] in keys:
        most += 1
    if not wrappers:
        return most, keys
    if passed := _CALL_TAG.fullmatch(tag or ""):
        usual, *places = map(int, passed[1].split())
        order = [keys[place] for place in places if place < len(keys)]
    else:
        # The call was stored in format 1, or before its function had a wrapper. A wrapper looks
        # for what every call has in args, and for an option such as dry_run=True in kwargs.
        usual, order = sum(name in required for name in positional), keys
    # A wrapper that can't take the call so gets the nearest that it can. The last resort is every
    # parameter by position, defaults included, which wrappers written for format 1 may rely on.
    counts = sorted(range(least, most + 1), key=lambda count: abs(count - usual))
    for count in (*counts, max(most, len(positional))):
        keywords = [key for key in keys if not is_position(key) and key not in positional[:count]]
        if all(_takes(wrapper, skipped + count, keywords) for wrapper in wrappers):
            return count, order
    return counts[0], order
