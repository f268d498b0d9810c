"""The form of ``Any`` in a class's field, where a value may carry its class's name.

Whoever passes an instance often didn't write its class, and so can't give the field a better
annotation. pydantic-ai, for one, keeps times and the results of tools in such fields.
"""

from collections.abc import Callable
from typing import Any

from ..classes import find_class, stored_name
from ..data import CLASS, TAG, drop_tag, envelope, untagged
from ..mismatch import Mismatch, Unstorable, brief
from .form import Form, Walk, as_builtin, runs_user_code
from .untyped import Plain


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
        module, name, script = stored_name(cls)
        tag = f"{CLASS}{script}:{module}:{name}"
        walk.charge(len(tag))
        return envelope(tag, data)

    def load_tagged(self, data: dict[str, Any]) -> Any:
        if not (tag := data[TAG]).startswith(CLASS) or tag.count(":") < 3:
            return drop_tag(data, self.load_tagged)
        _, script, module, name = tag.split(":", 3)
        if (cls := find_class((module, name), object, script)) is None:
            raise Mismatch(f"the class {brief(name)} isn't loaded; import {brief(module)} first")
        return self._form(cls)[0].load(untagged(data))
