"""What the function that makes a type's form may ask of the compiler."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..annotations import Scope
from .form import Form


class Builder(Protocol):
    @property
    def untyped(self) -> Form:
        """Writes any value by its class at run time."""

    def form(self, annotation: Any) -> Form:
        """The complete form of a type that is met at run time."""

    def inside_class(self, inside: bool) -> AbstractContextManager[None]:
        """Says whether the parts that are built in the block lie in a class's field."""

    def any(self) -> Form:
        """The form of ``Any`` here."""

    def part(self, annotation: Any, scope: Scope) -> Form:
        """The form of a part. A recursive part can't be used until the whole is built."""

    def union(self, members: Sequence[Callable[..., Form]], label: str | None = None) -> Form:
        """The union of the forms that these functions make, without those that they can't."""

    def hooked(
        self, annotation: Any, write: Callable[[Any], Any], read: Callable[[Any, Any], Any]
    ) -> Form:
        """The form that these two hooks give a type."""


Build = Callable[[Builder, Any, Scope], Form]
