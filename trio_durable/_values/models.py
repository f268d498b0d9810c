"""Forms of pydantic's models and types. It is imported only once the user has imported pydantic.

pydantic's own JSON loses things: it masks secrets, leaves out excluded fields, and runs validators
again on what they have already changed. So a model is stored field by field, like a dataclass, and
put together again without validation. The mark in its tag tells such data from JSON from outside,
which pydantic does validate, and says which fields were unset.
"""

import contextlib
import copy
import datetime as dt
import functools
import ipaddress
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

import pydantic
from pydantic.fields import FieldInfo

from . import tags
from .annotations import (
    Field,
    Scope,
    annotations_of,
    bind,
    class_scope,
    generic_origin,
    is_generator,
    is_relative,
    origin_of,
    show,
    substitute,
    written_in,
)
from .compiler import Compiler, Hooked, alike
from .form import Form, Unchecked, Walk, all_parts, reading
from .records import Fields, Record, dict_source
from .refusals import Mismatch, Unstorable, brief, raised_by, refused_by_pydantic
from .renames import apply_renames, renames_of
from .scalars import Binary, EnumChoice, is_json_scalar
from .tags import CONTENT, TAG, envelope, from_json, tag_of, to_json, untagged
from .unions import Union
from .untyped import PLAIN

# The tag of a URL that a model kept without the slash that pydantic would otherwise add.
_EMPTY_PATH = "empty-path"

# These only name a check. Their values are of another class.
_CHECKS: dict[Any, Any] = {
    pydantic.AwareDatetime: dt.datetime,
    pydantic.NaiveDatetime: dt.datetime,
    pydantic.PastDatetime: dt.datetime,
    pydantic.FutureDatetime: dt.datetime,
    pydantic.PastDate: dt.date,
    pydantic.FutureDate: dt.date,
    pydantic.EmailStr: str,
    pydantic.Json: Any,
    pydantic.IPvAnyAddress: ipaddress.IPv4Address | ipaddress.IPv6Address,
    pydantic.IPvAnyInterface: ipaddress.IPv4Interface | ipaddress.IPv6Interface,
    pydantic.IPvAnyNetwork: ipaddress.IPv4Network | ipaddress.IPv6Network,
}


def pydantic_form(compiler: Compiler, annotation: Any, scope: Scope) -> Form:
    """The form of a class, or an ``Annotated``, that tells pydantic how to handle it."""
    cls = origin_of(annotation)
    fields = getattr(cls, "model_fields", {}).values()
    if _imports(annotation) or any(_imports(info.rebuild_annotation()) for info in fields):
        raise Unstorable("an ImportString would import a module by a stored name; declare a str")
    if cls in _CHECKS:
        return compiler.part(_CHECKS[cls], scope)
    if cls is pydantic.BaseModel:
        raise Unstorable("a BaseModel could be any model; declare its class, or a union")
    if isinstance(cls, type) and issubclass(cls, pydantic.BaseModel):
        try:
            return model_form(compiler, cls)
        except Unstorable:
            own = cls.__pydantic_decorators__
            serializers = own.field_serializers or own.model_serializers
            if not serializers and "json_encoders" not in cls.model_config:
                raise
    elif isinstance(cls, type) and (held := _secret_type(annotation)) is not None:
        return Secret(cls, compiler.part(held, scope))
    return _by_pydantic(compiler, annotation)


def _imports(annotation: Any) -> bool:
    is_it = annotation is pydantic.ImportString or type(annotation) is pydantic.ImportString
    return is_it or any(map(_imports, get_args(annotation)))


def _by_pydantic(compiler: Compiler, annotation: Any) -> Form:
    """pydantic's own JSON, checked as hooks are, for a type that only it knows how to write."""
    is_class = isinstance(annotation, type)
    try:
        config = None if is_class else pydantic.ConfigDict(arbitrary_types_allowed=True)
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(annotation, config=config)
    except Exception as error:
        raise Unstorable(f"pydantic can't handle {show(annotation)} ({error})") from None

    def write(value: Any) -> Any:
        data = adapter.dump_python(
            value, mode="json", by_alias=True, round_trip=True, warnings="error"
        )
        is_changed = isinstance(value, pydantic.AnyUrl) and str(read(data, None)) != data
        return envelope(_EMPTY_PATH, data) if is_changed else data

    def read(data: Any, _: Any) -> Any:
        if tag_of(data) == _EMPTY_PATH:
            config = pydantic.ConfigDict(url_preserve_empty_path=True)
            return pydantic.TypeAdapter(annotation, config=config).validate_python(untagged(data))
        return adapter.validate_json(json.dumps(tags.by_value(data)))

    return Hooked(compiler, annotation, write, read)


def _secret_type(annotation: Any) -> Any:
    cls = origin_of(annotation)
    if issubclass(cls, pydantic.SecretStr | pydantic.SecretBytes):
        return str if issubclass(cls, pydantic.SecretStr) else bytes
    if not issubclass(cls, pydantic.Secret):
        return None
    bases = (annotation, *getattr(cls, "__orig_bases__", ()))
    return next((get_args(base)[0] for base in bases if get_args(base)), Any)


class Secret(Form):
    """The real value, since a workflow that resumes needs it, under a tag that hides it."""

    is_secret = True

    def __init__(self, cls: type, held: Form) -> None:
        super().__init__(cls.__name__, [cls], held.kinds, [held])
        self._held = held

    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) not in self.classes:
            raise self.unexpected(value)
        try:
            return envelope(tags.SECRET, self._held.dump(value.get_secret_value(), walk))
        except Mismatch:  # Its message would show the secret.
            problem = f"this {self.label} holds something other than {self._held.label}"
            raise Mismatch(problem) from None

    def load(self, data: Any) -> Any:
        if not (is_hidden := tag_of(data) == tags.SECRET):
            reading.get().incomplete = True
        try:
            return self.classes[0](self._held.load(untagged(data) if is_hidden else data))
        except Mismatch:
            raise Mismatch(f"expected {self.label}, which holds {self._held.label}") from None


_SLOTS = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
_set_fields, _set_given, _set_extra, _set_private = (
    vars(pydantic.BaseModel)[slot].__set__ for slot in _SLOTS
)


def model_form(compiler: Compiler, cls: Any) -> Form:
    if any(is_relative(info.annotation) for info in cls.model_fields.values()):
        cls.model_rebuild(raise_errors=False)
    fields = []
    defaults = bind(cls.__pydantic_generic_metadata__["parameters"], (), class_scope(cls, cls))
    for name, info in cls.model_fields.items():
        scope = class_scope(written_in(cls, name), cls)
        try:
            form = compiler.part(substitute(info.rebuild_annotation(), defaults), scope)
        except Unstorable as error:
            raise Unstorable(f"in {cls.__name__}.{name}, {error}") from None
        generated = is_generator(info.default_factory)
        fields.append(Field(name, info.is_required(), name, generated, form=Unchecked(form, PLAIN)))
    others: dict[str, Form] = {}
    for name in (*cls.__private_attributes__, "__pydantic_extra__"):
        author = written_in(cls, name)
        try:
            form = compiler.part(annotations_of(author).get(name, Any), class_scope(author, cls))
        except Unstorable:
            form = compiler.described
        others[name] = Unchecked(getattr(form, "item", form) if name[1] == "_" else form, PLAIN)
    extra = others.pop("__pydantic_extra__")
    return Model(cls, fields, others, extra if cls.model_config.get("extra") == "allow" else None)


def _keys_of(name: str, info: FieldInfo) -> Iterator[str]:
    """The keys under which pydantic looks for a field, the usual one first."""
    alias = info.validation_alias or info.alias
    for choice in getattr(alias, "choices", [alias]):
        if choice is not None:
            yield choice if isinstance(choice, str) else choice.path[0]
    yield name


_mark_of_some = functools.lru_cache(maxsize=1024)(tags.mark_for)


@functools.lru_cache(maxsize=1024)
def _given_by(label: str, tag: str, *keys: str) -> set[str] | None:
    data = dict.fromkeys(keys) | {TAG: tag}
    is_own = tags.has_mark(data) and tags.short_name(tag_of(data) or "") in (
        "",
        tags.short_name(label),
    )
    return tags.read_mark(data)[0] if is_own else None


class Model(Record):
    validates = True
    read = "{}.__dict__[{!r}]"

    def __init__(
        self, cls: Any, fields: Sequence[Field], private: dict[str, Form], extra: Form | None
    ) -> None:
        # pydantic sets private attributes up in a model_post_init of its own.
        post_init = cls.__pydantic_post_init__ and cls.model_post_init.__module__
        self.runs_user_code = bool(post_init) and post_init.partition(".")[0] != "pydantic"
        super().__init__(cls.__name__, cls, fields, extra)
        self._private = private
        self.forms |= private
        self.parts = [*self.parts, *private.values()]
        self.is_root = cls.__pydantic_root_model__
        self._has_own_eq = cls.__eq__ not in (pydantic.BaseModel.__eq__, pydantic.RootModel.__eq__)
        #: For a table of SQLModel's, which needs the state that its constructor gives it.
        self._mapper = getattr(cls, "__mapper__", None)
        self._is_usual = not (self.is_root or post_init or self._has_own_eq or self._mapper)
        keys = {name: list(_keys_of(name, info)) for name, info in cls.model_fields.items()}
        self.outside_keys = {name: options[0] for name, options in keys.items()}
        self._names = {key: name for name, options in keys.items() for key in options}
        self._all = set(self.fields)

    @functools.cached_property
    def dump_contents(self) -> Any:
        if not self._is_usual:
            return self.dump_slowly
        unusual = "type(value) is not cls or value.__pydantic_extra__"
        result = dict_source(self.fields, f"{TAG!r}: mark(value.__pydantic_fields_set__), ")
        return self._generate("dump", unusual, result, mark=self._mark)

    def _mark(self, given: set[str]) -> str:
        return "#0" if given == self._all else _mark_of_some(tuple(self.fields), frozenset(given))

    @functools.cached_property
    def constructor(self) -> str | None:
        return f"self._new({dict_source(self.fields)}, given)" if self._is_usual else None

    @functools.cached_property
    def load(self) -> Any:
        if self.constructor is None:
            return self.load_slowly
        unusual = "(given := self._given(data)) is None"
        return self._generate("load", unusual, self.constructor)

    def _given(self, data: dict[str, Any]) -> set[str] | None:
        """The fields that were set, or None unless data has this class's mark and size."""
        if len(data) != len(self._all) + 1 or type(tag := data.get(TAG)) is not str:
            return None
        return self._all if tag == "#0" else _given_by(self.label, tag, *data)

    def _new(self, state: dict[str, Any], given: set[str]) -> Any:
        model = self.cls.__new__(self.cls)
        _set_fields(model, state)
        _set_given(model, given.copy())
        if not self.is_root:
            _set_extra(model, self.extra and {})
            _set_private(model, None)
        return model

    def dump_slowly(self, value: Any, walk: Walk) -> Any:
        if generic_origin(type(value)) is not generic_origin(self.cls):
            raise self.unexpected(value)
        state = vars(value)
        for name in self.fields:
            if name not in state:
                raise Mismatch("the field isn't set").at_field(name)
        for name in self._mapper.relationships.keys() if self._mapper else ():
            if state.get(name):
                problem = "a relationship isn't stored with its row; pass the related rows apart"
                raise Mismatch(problem).at_field(name)
        extras = value.__pydantic_extra__ or {}
        for key in extras:
            if self.extra is None or key in (TAG, CONTENT, *self.fields, *self._private):
                raise Mismatch("an extra field can't be stored under this name").at_field(key)
        extras = {PLAIN.dump(key, walk): item for key, item in extras.items()}
        data = self.convert({name: state[name] for name in self.fields} | extras, walk)
        private = getattr(value, "__pydantic_private__", None) or {}
        for name, item in private.items():
            with contextlib.suppress(Mismatch, KeyError):
                data[name] = walk.attempt(self._private[name], item)
        lost = [name for name in private if name not in data]
        mark = tags.mark_for(data, value.__pydantic_fields_set__, extras)
        is_bare_root = self.is_root and len(data) == 1
        data = envelope(mark, data["root"]) if is_bare_root else {TAG: mark, **data}
        if lost and self.load(from_json(to_json(data))) != value:
            problem = "this private attribute can't be stored, and == looks at it"
            raise Mismatch(problem).at_field(lost[0])
        if self._has_own_eq:
            self._check_others(value, data)
        return data

    def load_slowly(self, data: Any) -> Any:
        if type(data) is not dict or TAG not in data or tag_of(data) in tags.ESCAPES:
            return self._load_from_outside(data)
        if tags.has_mark(data) or not self.is_root:
            self.check_name(data)
        if not tags.has_mark(data):
            return self._load_from_outside(untagged(data))
        if self.is_root and CONTENT in data:
            data = {TAG: data[TAG], "root": untagged(data)}
        given, extras = tags.read_mark(data)
        fields = {key: item for key, item in data.items() if key != TAG}
        if renames := renames_of(self.cls):
            fields = apply_renames(fields, renames, self.fields)
            given = {*apply_renames(dict.fromkeys(given), renames, self.fields)}
        public = {key: item for key, item in fields.items() if key not in self._private}
        unknown = [key for key in public if key not in self.fields and key not in extras]
        if unknown and self.extra is not None and not self._all <= fields.keys():
            # It would be kept as an extra, while the field that it has become took its default.
            problem = f"{self.label} has no field {brief(unknown[0])}"
            raise Mismatch(problem + self.remedy(unknown, fields))
        self.check_stored_keys(public)
        return self.assemble(self.convert(fields), given)

    def assemble(self, values: dict[str, Any], given: set[str]) -> Any:
        """A model with these fields, extras and private attributes, which were valid once."""
        if not values.keys() >= {*self.fields, *self._private}:
            reading.get().incomplete = True
        try:
            state: dict[str, Any] = {}
            for name, info in self.cls.model_fields.items():
                if name in values:
                    state[name] = values[name]
                else:
                    state[name] = info.get_default(call_default_factory=True, validated_data=state)
            private = {key: values[key] for key in self._private if key in values}
            extra = {key: values[key] for key in values if key not in state and key not in private}
            stored = {name: item for name, item in (state | extra).items() if name in values}
            # A model_post_init may set up what isn't stored. What is stored shows its effect.
            before = copy.deepcopy(stored) if self.runs_user_code else {}
            if self._mapper:
                model = self.cls(**state)  # A table's constructor doesn't validate.
            else:
                model = self._new(state, given)
                if extra:
                    _set_extra(model, extra)
                if self.cls.__pydantic_post_init__:
                    model.model_post_init(None)
            for name, item in before.items():
                holder = vars(model) if name in self.fields else extra
                if name not in holder or not alike(holder[name], item):
                    holder[name] = item
            (getattr(model, "__pydantic_private__", None) or {}).update(private)
            _set_given(model, set(given))
        except Exception as error:
            raise raised_by(f"building {self.label}", error) from error
        return model

    def _load_from_outside(self, data: Any) -> Any:
        """Validate as pydantic would JSON, but for the parts that only our forms can read."""
        items = {"root": data} if self.is_root else tags.as_object(data)
        if type(items) is dict and (renames := renames_of(self.cls)):
            data = items = apply_renames(items, renames, self._names)
        if type(items) is not dict or TAG in items or not self._has_our_parts(items):
            return self._validate(self.cls.model_validate_json, json.dumps(tags.without_tags(data)))
        values = {}
        for key, item in items.items():
            try:
                is_ours = key in self._names and not self._decodes_itself(self._names[key])
                values[key] = (self.fields[self._names[key]].form if is_ours else PLAIN).load(item)
            except Mismatch as mismatch:
                if self._names.get(key) in self._overlapping or self._goes_by_name(key, item):
                    mismatch.at_field(key)
                    raise
                values[key] = PLAIN.load(item)
        return self.build(values)

    def _goes_by_name(self, key: str, item: Any) -> bool:
        """Whether pydantic, which knows only their values, could take members for others."""
        field = self.fields.get(self._names.get(key, ""))
        return bool(
            field and tags.has_members(item) and any(p.has_names for p in all_parts(field.form))
        )

    def _has_our_parts(self, items: dict[str, Any]) -> bool:
        # In our JSON bytes are base64. pydantic would take that text for the bytes themselves.
        classes = self._classes_inside
        if self._overlapping or tags.has_tags(items) or not classes.isdisjoint((bytes, bytearray)):
            return True
        return any(map(renames_of, classes))

    def describe(self, index: Callable[[Form], int]) -> list[Any]:
        """Its part of an `Expectation`, with those of its checks that need none of its code."""
        if self.is_root:
            return ["any", self.label]
        inner = {key: index(self.declared_form(name)) for name, key in self.outside_keys.items()}
        part = ["model", self.label, inner]
        checks = _portable(self.cls.__pydantic_core_schema__, {}, ())
        if checks["type"] == "any" or renames_of(self.cls):
            return [*part, None]
        fields = checks["fields"].items()
        required = [name for name, it in fields if it["required"] and "validation_alias" not in it]
        return [*part, required] if self._has_our_parts({}) else [*part, required, checks]

    @functools.cached_property
    def _classes_inside(self) -> set[type]:
        parts = all_parts(self) - {self}
        records = {part.declared_by for part in parts if isinstance(part, Fields)}
        return records | {part.cls for part in parts if isinstance(part, EnumChoice | Binary)}

    @functools.cached_property
    def _overlapping(self) -> set[str]:
        """The fields that lead back to this model through a choice between classes.

        pydantic would try every combination of those. But a model with validators may expect to
        see its raw input, so it is left to pydantic.
        """
        own = self.cls.__pydantic_decorators__
        checks = [*own.model_validators.values(), *own.field_validators.values()]
        if any(check.info.mode != "after" for check in checks):
            return set()
        return {
            name
            for name, field in self.fields.items()
            if self in (parts := all_parts(field.form))
            and any(
                isinstance(part, Union) and sum(isinstance(m, Record) for m in part.members) > 1
                for part in parts
            )
        }

    def _decodes_itself(self, name: str) -> bool:
        info = self.cls.model_fields[name]
        notes = [*info.metadata]
        notes += [n for arg in get_args(info.annotation) for n in getattr(arg, "__metadata__", ())]
        return any(isinstance(note, pydantic.EncodedBytes | pydantic.Json) for note in notes)

    def build(self, values: dict[str, Any]) -> Any:
        return self._validate(self.cls.model_validate, values["root"] if self.is_root else values)

    def _validate(self, validate: Any, given: Any) -> Any:
        reading.get().incomplete = True  # The validators and defaults are today's.
        try:
            return validate(given, by_name=True, by_alias=True)
        except pydantic.ValidationError as error:
            raise refused_by_pydantic(self.label, error) from None
        except Exception as error:
            raise raised_by(f"validating {self.label}", error) from error

    def has_keys_of(self, data: dict[str, Any]) -> bool:
        try:
            self.load(data)
        except Mismatch:
            return False
        return True

    def resembles(self, data: Any) -> bool:
        known = {TAG, *self._names, *renames_of(self.cls)}
        knows = type(data) is dict and (self.is_root or data.keys() <= known)
        return knows and self.has_keys_of(data)


_ANYTHING = {"type": "any"}
_LEAVES = ("none", "bool", "int", "float", "decimal", "str", "uuid", "date", "time", "datetime")
_CHILDREN = {"nullable": "schema", "list": "items_schema", "dict": "values_schema"}


def _portable(core: Any, definitions: dict[str, Any], within: tuple[int, ...]) -> dict[str, Any]:
    """A core schema as JSON, which takes at least what it does. Code that could mend input, such
    as a validator that runs first, makes its part take anything.
    """
    if core is None or id(core) in within or len(within) > 12:
        return _ANYTHING
    kind = core["type"]
    definitions = definitions | {each["ref"]: each for each in core.get("definitions", ())}
    inner = functools.partial(_portable, definitions=definitions, within=(*within, id(core)))
    if kind == "definition-ref":
        return inner(definitions.get(core["schema_ref"]))
    if kind in ("definitions", "function-after") or (kind == "default" and "on_error" not in core):
        return inner(core["schema"])
    if kind in _LEAVES:
        return _settings(core)
    if kind in _CHILDREN:
        return _settings(core) | {_CHILDREN[kind]: inner(core.get(_CHILDREN[kind]))}
    if kind == "enum" and core.get("sub_type") == "str" and "missing" not in core:
        return {"type": "literal", "expected": [member.value for member in core["members"]]}
    if kind == "literal" and all(type(each) is str for each in core["expected"]):
        return {"type": kind, "expected": core["expected"]}
    if kind != "model" or core.get("custom_init") or core["schema"]["type"] != "model-fields":
        return _ANYTHING
    fields = {
        name: {
            "type": "typed-dict-field",
            "schema": inner(field["schema"]),
            "required": field["schema"]["type"] != "default",
            **{key: field[key] for key in ["validation_alias"] if key in field},
        }
        for name, field in core["schema"]["fields"].items()
    }
    return {"type": "typed-dict", "fields": fields, "config": _settings(core.get("config", {}))}


def _settings(core: dict[str, Any]) -> dict[str, Any]:
    """Those that JSON can hold, and that mean the same at any time."""
    scalars = {key: item for key, item in core.items() if is_json_scalar(item)}
    return {key: item for key, item in scalars.items() if key not in ("ref", "title", "now_op")}
