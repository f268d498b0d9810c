"""The form of an exception that is passed or returned, as ``return_exceptions`` gives them."""

from collections.abc import Callable
from typing import Any

import msgspec

from ..data import from_json, tag_of, to_json, untagged
from ..mismatch import Mismatch
from ..types.form import Form, Walk
from .reader import read_error
from .record import ErrorRecord, check_depth
from .writer import write_error


class ErrorForm(Form):
    kinds = frozenset({dict})

    def __init__(self, cls: type[BaseException], form_of: Callable[[type], Form]) -> None:
        self.label = cls.__name__
        self._cls = cls
        self._form_of = form_of

    def dump(self, value: Any, walk: Walk) -> Any:
        if not isinstance(value, self._cls) or not isinstance(value, Exception):
            raise self.unexpected(value)
        text = to_json(write_error(value, self._form_of))
        walk.charge(len(text) - 1)
        return from_json(text)

    def load(self, data: Any) -> Any:
        try:
            content = untagged(data) if tag_of(data) else data
            record = check_depth(msgspec.convert(content, ErrorRecord))
        except (ValueError, msgspec.ValidationError):
            raise self.unexpected(data) from None
        error = read_error(record, self._form_of)
        if not isinstance(error, self._cls):
            raise Mismatch(f"expected {self.label}, got {record.name}")
        return error
