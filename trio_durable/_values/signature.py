"""A call's arguments to stored bytes and back.

They are stored as one object. A key is a parameter's name, a keyword that ``**kwargs`` takes, or a
position in digits: for ``*args``, and for any positional argument of a call by name.

A decorator's wrapper can tell a position from a keyword, so the object's tag may say how the call
was written: "call 2 3 2" is two arguments by position, then the stored keys 3 and 2 as keywords.

An execution's *input* must not change with the code. It has the object as its content, with every
argument whole and under its name. Beside that are the defaults that the call left out, and the
`Outline` of its types. Only the content is shown.
"""

import re
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from inspect import Parameter
from typing import Any, get_args

import attrs
import typing_extensions
from msgspec import Raw

from .._errors import LimitExceeded, SerializationError
from . import tags
from .annotations import Scope, function_scope, resolve, show, signature_of
from .compiler import Compiler
from .expectation import expectation_of
from .form import Form, Reading, Unchecked, Walk, actual, load
from .outline import Outline, check_constructors
from .records import TypedKeys
from .refusals import Mismatch, Unstorable, describe
from .renames import Renames, apply_renames, remedy, renames_of
from .shape import Shape, dump, same_value
from .tags import CONTENT, TAG, bare, envelope, parse, tag_of, tagged, to_json, untagged
from .twins import Twin
from .untyped import PLAIN

#: Arguments, or their data, under their stored keys.
_Keyed = dict[str, Any]
Arguments = tuple[Sequence[Any], dict[str, Any]]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC: dict[Any, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
_UNPACK = (typing.Unpack, typing_extensions.Unpack)
_PARAM_SPEC = (typing.ParamSpecArgs, typing.ParamSpecKwargs)
_CALL_TAG = re.compile(tags.CALL + r"([0-9]{1,9}(?: [0-9]{1,9})*)")

# In an input: the keys that ``**kwargs`` took, so that it can't swallow a renamed parameter.
_KEYWORDS = "$keywords"
_OUTLINE = "$types"
# The tags of a default that can't be stored, and of an argument that can be read but not stored.
_NOT_STORED, _AS_SENT = "not-stored", "as-sent"
# Holds a parameter's place in a call that passes a later one by position.
_LEFT_OUT = object()


class _Storage:
    """How one parameter's arguments and its default are stored."""

    def __init__(self, form: Form, default: Any, compiler: Compiler) -> None:
        self.shape, self.default = Shape(form, compiler.limit), default
        #: Nothing makes a default fit its annotation, as ``count: int = None`` shows.
        self.default_shape = Shape(Unchecked(form, compiler.described), compiler.limit)

    @cached_property
    def default_data(self) -> Any:
        try:
            return parse(self.default_shape.encode(self.default))
        except (SerializationError, LimitExceeded):
            named = self.default if hasattr(self.default, "__qualname__") else type(self.default)
            return envelope(_NOT_STORED, str(named.__qualname__))


@attrs.define
class _StoredCall:
    """Stored arguments, under today's names and in the order of the parameters."""

    given: dict[str, Any]
    defaults: dict[str, Any]
    #: How many came by position, and the order of the keywords, if that was stored.
    count: int | None
    keywords: list[str]
    is_input: bool
    #: Whether its sender may not have known the annotations.
    is_untyped: bool
    #: An input's outline, if it isn't today's.
    outline: dict[str, Any] | None

    def reading(self) -> Reading:
        return Reading(not self.is_untyped, self.is_input)


class Signature:
    """Stores the arguments and the result of one function."""

    def __init__(
        self, compiler: Compiler, fn: Any, skip_first: bool, name: str, aliases: Sequence[str]
    ) -> None:
        #: Its name and its aliases.
        self.names = frozenset({name, *aliases})
        self._fn, self._name, self._limit = fn, name, compiler.limit
        self._is_wrapped = hasattr(fn, "__wrapped__") or hasattr(fn, "__signature__")
        written, scope = signature_of(fn), function_scope(fn)
        parameters = list(written.parameters.values())
        if skip_first and parameters and parameters[0].kind in _POSITIONAL:
            del parameters[0]
        self._binder = written.replace(parameters=parameters)
        self._positional = tuple(p.name for p in parameters if p.kind in _POSITIONAL)
        self._positional_only = {p.name for p in parameters if p.kind is p.POSITIONAL_ONLY}
        self._named: dict[str, _Storage] = {}
        self._variadic: dict[str, _Storage] = {}
        self._unpacked: TypedKeys | None = None
        for p in parameters:
            form = self._form(f"parameter {p.name!r}", p.annotation, compiler, scope)
            group = self._variadic if p.kind in _VARIADIC else self._named
            group[_VARIADIC.get(p.kind, p.name)] = _Storage(form, p.default, compiler)
        keywords: dict[str, Form] = self._unpacked.forms if self._unpacked else {}
        self._named |= {key: _Storage(f, Parameter.empty, compiler) for key, f in keywords.items()}
        result = self._form("the result", written.return_annotation, compiler, scope)
        self.result = Shape(result, self._limit, f"the result of {name}", is_ours=True)
        self._optional = [key for key, p in self._named.items() if p.default is not Parameter.empty]
        # The usual call passes every positional parameter by position, and nothing else.
        needs_keyword = self._named.keys() - {*self._positional, *self._optional}
        is_simple = not (needs_keyword or self._unpacked or self._is_wrapped)
        self._usual = self._positional if is_simple else None

    def _form(self, what: str, annotation: Any, compiler: Compiler, scope: Scope) -> Form:
        """The form of an annotation or, if it unpacks a TypedDict, that of any other keyword."""
        try:
            hint = annotation if annotation is Parameter.empty else resolve(annotation, scope)
            if hint is Parameter.empty or isinstance(hint, _PARAM_SPEC):
                return PLAIN
            if typing.get_origin(hint) not in _UNPACK:
                return compiler.form(hint, scope)
            if not isinstance(keys := actual(compiler.form(get_args(hint)[0], scope)), TypedKeys):
                raise Unstorable("only a TypedDict can be unpacked")
        except Unstorable as error:
            problem = f"can't store {what} of {self._name}, annotated {show(annotation)}: {error}"
            raise SerializationError(problem) from None
        self._unpacked = keys
        return keys.extra or PLAIN

    def describe(self) -> list[tuple[str, bool, bytes]]:
        """Each parameter's name, whether it is required, and its `Expectation`."""
        return [
            (key, each.default is each.empty, expectation_of(self._named[key].shape))
            for key, each in self._binder.parameters.items()
            if each.kind not in _VARIADIC
        ]

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments under their stored keys. Raises TypeError, as the call would."""
        bound: dict[str, Any] = {}
        for name, value in self._binder.bind(*args, **kwargs).arguments.items():
            kind = self._binder.parameters[name].kind
            if kind is Parameter.VAR_POSITIONAL:
                bound |= {str(at): item for at, item in enumerate(value, len(self._positional))}
            elif kind is Parameter.VAR_KEYWORD:
                known = self._unpacked.fields if self._unpacked else ()
                bound |= {key: value[key] for key in (*known, *value) if key in value}
            elif value is not _LEFT_OUT:
                # ``**kwargs`` may take a keyword that is named like a positional-only parameter.
                is_taken = kind is Parameter.POSITIONAL_ONLY and name in kwargs
                bound[str(self._positional.index(name)) if is_taken else name] = value
        if self._unpacked is not None:
            more = {key: 0 for key in kwargs if key not in self._binder.parameters}
            try:
                self._unpacked.check_keys(more)
            except Mismatch as mismatch:
                raise TypeError(str(mismatch.explain("the keywords don't fit"))) from None
        return bound

    def _parameter(self, key: str, call: Mapping[str, Any]) -> _Storage:
        """The parameter that takes one of a bound call's keys."""
        if is_position(key):
            is_named = int(key) < len(self._positional)
            return self._named[self._positional[int(key)]] if is_named else self._variadic["*"]
        is_shadowed = key in self._positional and str(self._positional.index(key)) in call
        return self._named[key] if key in self._named and not is_shadowed else self._variadic["**"]

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        """The arguments as one JSON object, without the defaults that were left out.

        :raises TypeError: if the function can't be called with them.
        :raises SerializationError: naming the parameter and the path that can't be stored.
        :raises LimitExceeded: if together they are too large, or one is too deep.
        """
        return self.encode_step(args, kwargs, None)[0]

    def encode_step(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], twin: Twin | None
    ) -> tuple[bytes, Callable[[bytes], Arguments]]:
        """What `encode` gives, and a `decode`. Both are quicker if an argument is as a twin is.

        A twin may be given only once, since the function may change it.
        """
        data, walk, key = self._dump(args, kwargs, None if self._is_wrapped else twin)
        if self._is_wrapped:
            data = tagged(call_tag(data, len(args), kwargs), data)
        encoded = walk.write(data)
        if key is None:
            return encoded, self.decode
        ready = [parse(to_json(data | {key: None})) | {key: twin}]

        def decode(stored: bytes) -> Arguments:
            return self._decode(ready.pop() if ready and stored == encoded else parse(stored))

        return encoded, decode

    def encode_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        """`encode` for code that is replayed, and so must get the same defaults every time."""
        data, walk, _ = self._dump(args, kwargs, None)
        tag = call_tag(data, len(args), kwargs)
        return self._input(tag, data, walk.write(data), {})

    def _input(self, tag: str, given: Collection[str], content: bytes, kept: _Keyed) -> bytes:
        defaults = {k: self._named[k].default_data for k in self._optional if k not in given}
        whole = {TAG: tag, CONTENT: Raw(content), tags.DEFAULTS: defaults | kept}
        if not self._outline.is_same({}):
            whole[_OUTLINE] = self._outline.stored_with(content)
        if self._variadic and (keywords := self._unnamed(given)):
            whole[_KEYWORDS] = keywords
        return to_json(whole)

    @cached_property
    def _outline(self) -> Outline:
        return Outline({name: p.shape.form for name, p in (self._named | self._variadic).items()})

    @cached_property
    def _frame(self) -> list[bytes]:
        """What today's code puts before and after the usual input, if loading is all its check."""
        shapes = [parameter.shape for parameter in self._named.values()]
        if self._usual is None or any(s.verify or s.has_hooks for s in shapes):
            return []
        return self._input(call_tag((), len(self._usual), ()), self._usual, b"\0", {}).split(b"\0")

    def _renames(self) -> Renames:
        unpacked = renames_of(self._unpacked.declared_by) if self._unpacked else {}
        return {**unpacked, **renames_of(self._fn)}

    def _unnamed(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if key not in self._named and not is_position(key)]

    def _dump(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], twin: Twin | None
    ) -> tuple[dict[str, Any], Walk, str | None]:
        """The data, its walk, and the key of the argument that is as the twin is."""
        if is_usual := not kwargs and self._usual is not None and len(args) == len(self._usual):
            data = dict(zip(self._positional, args))  # noqa: B905
        else:
            check_keywords(kwargs)
            try:
                data = self._bind(args, kwargs)
            except TypeError as error:
                raise TypeError(f"{self._name}(): {error}") from None
        walk, twinned = Walk(self._limit), None
        for key, value in data.items():
            shape = (self._named[key] if is_usual else self._parameter(key, data)).shape
            if twin is not None and twin.stands_for(shape.form, value):
                data[key], twinned, twin = Raw(twin.data), key, None
                continue
            try:
                data[key] = dump(shape.form, value, walk, verify=shape.verify)
            except Mismatch as mismatch:
                action = f"can't store argument {key!r} of {self._name}"
                raise mismatch.explain(action, _root(key))  # noqa: B904
        return data, walk, twinned

    def _read(self, stored: Any) -> _StoredCall:
        """Match stored arguments of any form to the parameters."""
        given, is_input = bare(stored), _is_input(stored)
        if type(given) is not dict:
            raise self._unfit(f"expected an object, got {describe(given)}")
        count, keywords = None, []
        if passed := _CALL_TAG.fullmatch(tag_of(stored) or ""):
            (count, *places), keys = map(int, passed[1].split()), list(given)
            keywords = [keys[place] for place in places if place < len(keys)]
        is_untyped = not is_input and (count is not None or "0" in given)
        defaults = stored[tags.DEFAULTS] if is_input else {}
        if renames := self._renames():
            try:
                given = apply_renames(given, renames, self._named)
                defaults = apply_renames(defaults, renames, self._named)
            except Mismatch as mismatch:
                raise self._unfit(mismatch.problem) from None
            keywords = [renames.get(key) or key for key in keywords]
        outline = stored.get(_OUTLINE, {})
        if not is_input or self._outline.is_same(outline):
            outline = None
        call = _StoredCall(given, defaults, count, keywords, is_input, is_untyped, outline)
        if tuple(given) != self._usual:
            call.given = self._rebind(call)
        if is_input and self._variadic:
            taken = stored.get(_KEYWORDS, ())
            self._refuse_unknown(call, [key for key in self._unnamed(given) if key not in taken])
        return call

    def _rebind(self, call: _StoredCall) -> dict[str, Any]:
        args, kwargs = [], dict(call.given)
        for index, name in enumerate(self._positional):
            # In an input, the only positions are those of ``*args``, wherever those began.
            is_shadowed = "**" in self._variadic and name in self._positional_only & kwargs.keys()
            if str(index) in kwargs and (is_shadowed or not call.is_input):
                args.append(kwargs.pop(str(index)))
            elif name in kwargs or name in self._optional or name in call.defaults:
                args.append(kwargs.pop(name, _LEFT_OUT))
            else:
                break
        rest = [kwargs.pop(key) for key in list(kwargs) if is_position(key)]
        args += rest if len(args) == len(self._positional) else ()
        kwargs = {key: _LEFT_OUT for key in call.defaults if key in self._named} | kwargs
        for name in self._positional[: len(args)]:
            if kwargs.get(name) is _LEFT_OUT:
                del kwargs[name]
        try:
            return self._bind(args, kwargs)
        except TypeError as error:
            raise self._unfit(f"{error}{self._remedy(call, self._unnamed(call.given))}") from None

    def _remedy(self, call: _StoredCall, unknown: list[str]) -> str:
        filled = [name for at, name in enumerate(self._positional) if str(at) in call.given]
        absent = [key for key in self._named if key not in {*call.given, *call.defaults, *filled}]
        unknown = list(dict.fromkeys([*unknown, *self._unnamed(call.defaults)]))
        return remedy(self._name, unknown, absent) if unknown else ""

    def _refuse_unknown(self, call: _StoredCall, unknown: list[str]) -> None:
        if unknown:
            raise self._unfit(f"there is no parameter {unknown[0]!r}{self._remedy(call, unknown)}")

    def _unfit(self, problem: str) -> SerializationError:
        return SerializationError(f"the arguments don't fit {self._name}: {problem}")

    def _load(
        self, key: str, shape: Shape, item: Any, context: Reading, call: _StoredCall | None = None
    ) -> Any:
        """An argument's value. With ``call``, an input is checked to be what it was."""
        if type(item) is shape.verbatim and (call is None or call.outline is None):
            return item
        if type(item) is Twin:
            return item.value
        try:
            if call is None or not call.is_input:
                return load(shape.form, item, context)
            if (tag := tag_of(item)) == _AS_SENT:
                return load(shape.form, untagged(item), Reading())
            if tag == _NOT_STORED:
                raise Mismatch("its default has changed, and the old one couldn't be stored")
            value = load(shape.form, item, context)
            if shape.verify or call.outline is not None:
                self._check_unchanged(call, key, shape.form, value, item, context)
            return value
        except Mismatch as mismatch:
            action = f"argument {key!r} doesn't fit {self._name}"
            raise mismatch.explain(action, _root(key))  # noqa: B904

    def _check_unchanged(
        self, call: _StoredCall, key: str, form: Form, value: Any, item: Any, context: Reading
    ) -> None:
        try:
            again = dump(form, value, Walk(2 * self._limit), verify=False)
        except (Mismatch, LimitExceeded):
            return  # A new field's default can't be stored.
        if call.outline is not None:
            name = key if key in self._named else "*" if is_position(key) else "**"
            self._outline.check(call.outline, name, self._renames(), form, again, item)
        if again != item:
            check_constructors(form, 2 * self._limit, again, item, context)

    def _items(self, call: _StoredCall) -> dict[str, tuple[Shape, Any]]:
        """What must be passed: the arguments, and each stored default that isn't today's."""
        self._refuse_unknown(call, self._unnamed(call.defaults))
        given = call.given
        items = {key: (self._parameter(key, given).shape, item) for key, item in given.items()}
        for key, item in call.defaults.items():
            parameter = self._named[key]
            is_todays = key in self._optional and tags.same_json(item, parameter.default_data)
            if not is_todays or (call.outline is not None and tag_of(item) != _NOT_STORED):
                items.setdefault(key, (parameter.default_shape, item))
        return items

    def _arguments(self, call: _StoredCall, values: dict[str, Any]) -> Arguments:
        """The call as it was written for a wrapper, and else with all that it can by position."""
        if tuple(values) == self._usual:
            return list(values.values()), {}
        count = call.count if self._is_wrapped else None
        keys = [str(at) if str(at) in values else name for at, name in enumerate(self._positional)]
        rest = [key for key in values if is_position(key) and key not in keys]
        most = next((at for at, key in enumerate(keys) if key not in values), len(keys))
        end = len(keys) if rest else most if count is None else min(count, most)
        for at, name in enumerate(self._positional):
            if keys[at] in values and name in self._positional_only:
                end = max(end, at + 1)
        # A parameter that the call left out gets its default, to keep the later ones in place.
        defaults = [self._named[name].default for name in self._positional]
        args = [*map(values.pop, keys[:end], defaults), *map(values.pop, rest)]
        return args, {key: values[key] for key in (*call.keywords, *values) if key in values}

    def decode(self, data: bytes) -> Arguments:
        """New positional and keyword arguments, from any stored form.

        :raises SerializationError: if they don't fit the function.
        """
        return self._decode(parse(data))

    def _decode(self, stored: Any) -> Arguments:
        if type(stored) is dict and tuple(stored) == self._usual:
            return self._load_usual(stored, Reading(is_ours=True)), {}
        call = self._read(stored)
        context, items = call.reading(), self._items(call)
        values = {key: self._load(key, *each, context, call) for key, each in items.items()}
        return self._arguments(call, values)

    def _load_usual(self, given: _Keyed, context: Reading) -> list[Any]:
        return [self._load(key, self._named[key].shape, given[key], context) for key in given]

    def decode_completed(self, data: bytes) -> tuple[Sequence[Any], dict[str, Any], bytes | None]:
        """The arguments and, if today's code had a say in them, an input that settles that.

        Whoever needs the same arguments again must keep those bytes, and decode them instead.
        """
        if (frame := self._frame) and data.startswith(frame[0]) and data.endswith(frame[1]):
            given, context = parse(data[len(frame[0]) : -len(frame[1])]), Reading(True, True)
            is_usual = type(given) is dict and tuple(given) == self._usual
            if is_usual and _AS_SENT.encode() not in data:
                args = self._load_usual(given, context)
                if not context.incomplete:
                    return args, {}, None
        call = self._read(parse(data))
        values, changes = {}, {}
        for key, (shape, item) in self._items(call).items():
            values[key] = value = self._load(key, shape, item, context := call.reading(), call)
            if not call.is_input or call.outline is not None:
                changes[key] = _settled(shape, value, item)
            elif (whole := shape.complete(value, item, context)) is not None:
                changes[key] = whole
        is_whole = all(key in call.given or key in call.defaults for key in self._optional)
        if is_whole and not changes:
            return *self._arguments(call, values), None
        given = {key: changes.get(key, item) for key, item in call.given.items()}
        kept = {key: changes.get(key, item) for key, item in call.defaults.items()}
        count = len(self._positional) if call.count is None else call.count
        tag = call_tag(given, count, [key for key in call.keywords if key in given])
        return *self.decode(completed := self._input(tag, given, to_json(given), kept)), completed

    def same(self, stored: bytes, current: bytes, *, replay: bool = True) -> bool:
        """Whether two calls give the function equal values, or leave them to its defaults.

        :param replay: Whether the same code wrote both. Then a generated field that only
            ``current`` has was added to its class since, and doesn't count.
        :raises SerializationError: if either doesn't fit the function.
        """
        old, new = calls = self._read(parse(stored)), self._read(parse(current))
        for key in old.given.keys() | new.given.keys():
            parameter = self._parameter(key, old.given if key in old.given else new.given)
            a, b = (self._value_at(key, parameter, call) for call in calls)
            is_in_both = key in old.given and key in new.given
            if is_in_both and tags.same_json(old.given[key], new.given[key]):
                continue
            earlier = old.given.get(key) if replay else None
            if not same_value(parameter.shape.form, self._limit, a, b, earlier):
                return False
        return True

    def _value_at(self, key: str, parameter: _Storage, call: _StoredCall) -> Any:
        context = call.reading()
        context.is_input = False  # A call that is only compared may be read as other types.
        if key in call.given:
            item = call.given[key]
            item = untagged(item) if tag_of(item) == _AS_SENT else item
            return self._load(key, parameter.shape, item, context)
        if key in call.defaults and tag_of(call.defaults[key]) != _NOT_STORED:
            return self._load(key, parameter.default_shape, call.defaults[key], context)
        return parameter.default


def _settled(shape: Shape, value: Any, sent: Any) -> Any:
    """The data of a value that was read from what another sent."""
    try:
        return parse(shape.encode(value))
    except (SerializationError, LimitExceeded):
        return sent if tag_of(sent) == _AS_SENT else envelope(_AS_SENT, sent)


def _root(key: str) -> str:
    return f"args[{key}]" if is_position(key) else key


def is_position(key: str) -> bool:
    return key.isascii() and key.isdigit()


def check_keywords(kwargs: Mapping[str, Any]) -> None:
    for key in kwargs:
        if is_position(key) or key == TAG or not key.isprintable():
            raise SerializationError(f"{key!r} can't be stored as the name of an argument")


def call_tag(keys: Iterable[str], count: int, keywords: Iterable[str]) -> str:
    """The tag of a call that passed ``count`` arguments by position, and then these keywords."""
    if not keywords:
        return f"{tags.CALL}{count}"
    places = {key: index for index, key in enumerate(keys)}
    return tags.CALL + " ".join([str(count), *(str(places[key]) for key in keywords)])


def _is_input(stored: Any) -> bool:
    return bool(tag_of(stored)) and CONTENT in stored and type(stored.get(tags.DEFAULTS)) is dict


def as_written(arguments: bytes) -> bytes:
    """An input without its defaults, which each execution of it then takes from its own code."""
    stored = parse(arguments)
    return to_json(stored | {tags.DEFAULTS: {}}) if _is_input(stored) else arguments


def with_defaults_of(arguments: bytes, recorded: bytes) -> bytes:
    """An input with the defaults of an earlier one that the same call recorded."""
    if arguments == recorded or not _is_input(stored := parse(arguments)):
        return arguments
    if _is_input(earlier := parse(recorded)) and earlier[CONTENT] == stored[CONTENT]:
        return recorded
    return to_json(stored | {tags.DEFAULTS: earlier[tags.DEFAULTS] if _is_input(earlier) else {}})


def same_untyped_arguments(
    a: bytes, b: bytes, same: Callable[[Any, Any], bool] = tags.same_data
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
        if not same(item, theirs[key]):
            return False
    return True
