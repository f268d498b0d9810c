"""Forms of pydantic 2's own types."""

import datetime as dt
import ipaddress
import json
from collections.abc import Collection
from typing import Any, get_args, get_origin

import pydantic

from ..annotations import Scope, show
from ..compiler import Compiler
from ..mismatch import Mismatch, Unstorable
from ..types.form import JSON_KINDS, Form, Walk
from .models import model_form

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
    cls = get_origin(annotation) or annotation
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
        except Unstorable as error:
            if not _has_serializers(cls):
                raise error from None
    elif isinstance(cls, type) and (held := _secret_type(annotation)) is not None:
        return Secret(cls, compiler.part(held, scope))
    return _by_pydantic(compiler, annotation)


def _imports(annotation: Any) -> bool:
    is_it = annotation is pydantic.ImportString or type(annotation) is pydantic.ImportString
    return is_it or any(map(_imports, get_args(annotation)))


def _has_serializers(cls: type[pydantic.BaseModel]) -> bool:
    own = cls.__pydantic_decorators__
    return bool(
        own.field_serializers or own.model_serializers or "json_encoders" in cls.model_config
    )


def _by_pydantic(compiler: Compiler, annotation: Any) -> Form:
    """pydantic's own JSON, checked as hooks are, for a type that only it knows how to write."""
    is_class = isinstance(annotation, type)
    try:
        config = None if is_class else pydantic.ConfigDict(arbitrary_types_allowed=True)
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(annotation, config=config)
    except Exception as error:
        raise Unstorable(f"pydantic can't handle {show(annotation)} ({error})") from None

    def write(value: Any) -> Any:
        return adapter.dump_python(
            value, mode="json", by_alias=True, round_trip=True, warnings="error"
        )

    def read(data: Any, _: Any) -> Any:
        return adapter.validate_json(json.dumps(data))

    return compiler.hooked(annotation, write, read)


def _secret_type(annotation: Any) -> Any:
    cls = get_origin(annotation) or annotation
    if issubclass(cls, pydantic.SecretStr | pydantic.SecretBytes):
        return str if issubclass(cls, pydantic.SecretStr) else bytes
    if not issubclass(cls, pydantic.Secret):
        return None
    bases = (annotation, *getattr(cls, "__orig_bases__", ()))
    return next((get_args(base)[0] for base in bases if get_args(base)), Any)


class Secret(Form):
    """The real value, since a workflow that resumes needs it."""

    def __init__(self, cls: type, held: Form) -> None:
        self.label = cls.__name__
        self.classes = (cls,)
        self.kinds = getattr(held, "kinds", JSON_KINDS)
        self._held = held

    def parts(self) -> Collection[Form]:
        return (self._held,)

    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) not in self.classes:
            raise self.unexpected(value)
        try:
            return self._held.dump(value.get_secret_value(), walk)
        except Mismatch:  # Its message would show the secret.
            raise Mismatch(
                f"this {self.label} holds something other than {self._held.label}"
            ) from None

    def load(self, data: Any) -> Any:
        return self.classes[0](self._held.load(data))
