"""The form of ``Any`` in a class's field, where a value may carry its class's name.

Whoever passes an instance often didn't write its class, and so can't give the field a better
annotation. pydantic-ai, for one, keeps times and the results of tools in such fields.
"""

from collections.abc import Callable
from typing import Any

from ..classes import MAIN, find_class, main_module_name, name_of, remember
from ..data import (
    BIG_INT,
    CLASS,
    NON_FINITE,
    PAIRS,
    TAG,
    envelope,
    key_text,
    tag_of,
    to_json,
    untagged,
)
from ..mismatch import Mismatch, Unstorable, brief
from .form import Form, Walk, as_builtin, runs_user_code
from .untyped import PLAIN, Plain

_TAG_BYTES = TAG.encode()


class Described(Plain):
    def __init__(self, form_of: Callable[[type], Form]) -> None:
        super().__init__()
        self._form_of = form_of
        self._known: dict[type, tuple[Form, bool]] = {}

    def _form(self, cls: type) -> tuple[Form, bool]:
        if cls not in self._known:
            try:
                form = self._form_of(cls)
            except Unstorable as error:
                raise Mismatch(str(error)) from None
            self._known[cls] = form, runs_user_code(form)
        return self._known[cls]

    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is dict and not {str}.issuperset(map(type, value)):
            return self.dump_other(value, walk)
        return super().dump(value, walk)

    def dump_other(self, value: Any, walk: Walk) -> Any:
        if (builtin := as_builtin(value)) is not value:
            return self.dump(builtin, walk)
        cls = type(value)
        if cls is object or not walk.names_classes:
            raise self.unexpected(value)
        form, has_user_code = self._form(cls)
        walk.met_user_code |= has_user_code
        data = form.dump(value, walk)
        remember(cls)
        script = main_module_name() if cls.__module__ in MAIN else ""
        tag = CLASS + ":".join((script, *name_of(cls)))
        walk.charge(len(tag))
        return envelope(tag, data)

    def load(self, data: Any) -> Any:
        is_plain = type(data) not in (list, dict) or _TAG_BYTES not in to_json(data)
        return data if is_plain else self._load_tagged(data)

    def _load_tagged(self, data: Any) -> Any:
        if type(data) is list:
            return [self._load_tagged(item) for item in data]
        if type(data) is not dict:
            return data
        if (tag := tag_of(data)) is None:
            return {key: self._load_tagged(item) for key, item in data.items()}
        if tag in (NON_FINITE, BIG_INT):
            return PLAIN.load(data)
        if tag == PAIRS:
            PLAIN.load(data)  # Refuses pairs that are malformed.
            return {key_text(PLAIN.load(k)): self._load_tagged(v) for k, v in untagged(data)}
        if not tag.startswith(CLASS) or tag.count(":") < 3:
            return self._load_tagged(untagged(data))
        _, script, module, name = tag.split(":", 3)
        if (cls := find_class((module, name), object, script)) is None:
            raise Mismatch(f"the class {brief(name)} isn't loaded; import {brief(module)} first")
        return self._form(cls)[0].load(untagged(data))
