"""Forms that take a value that the annotation doesn't allow, where refusing would do harm."""

from collections.abc import Collection, Sequence
from typing import Any

from ..data import TAG, UNCHECKED, envelope, untagged
from ..mismatch import Mismatch
from .form import Form, Walk, Wrapper
from .source import Direction, Shortcut


class Unchecked(Wrapper):
    """Stores what ``inner`` refuses as ``otherwise`` would, under a tag.

    A model's field needs this. pydantic checks neither defaults nor ``model_construct``, which is
    how the clients of web services build their answers, and a server's new enum value must not
    fail work that is done.
    """

    def __init__(self, inner: Form, otherwise: Form) -> None:
        super().__init__(inner)
        self._otherwise = otherwise

    def dump_refused(self, value: Any, walk: Walk, refusal: Mismatch) -> Any:
        try:
            return envelope(UNCHECKED, self._otherwise.dump(value, walk))
        except Mismatch:
            raise refusal from refusal.__cause__

    def load(self, data: Any) -> Any:
        if type(data) is dict and data.get(TAG) == UNCHECKED:
            return self._otherwise.load(untagged(data))
        return self.inner.load(data)


class Defaulted(Unchecked):
    """A type variable's default, or else whatever the variable allows.

    Format 1 ignored defaults, so its data may be of the second kind without having the tag.
    """

    def parts(self) -> Collection[Form]:
        return (self.inner, self._otherwise)

    def shortcuts(self, direction: Direction) -> Sequence[Shortcut]:
        return ()

    def dump_refused(self, value: Any, walk: Walk, refusal: Mismatch) -> Any:
        if not walk.names_classes:  # The reader may know the type argument, and expect no tag.
            raise refusal
        return super().dump_refused(value, walk, refusal)

    def load(self, data: Any) -> Any:
        try:
            return super().load(data)
        except Mismatch:
            return self._otherwise.load(data)
