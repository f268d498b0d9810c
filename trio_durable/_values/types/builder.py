"""What the function that makes a type's form may ask of the compiler."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ..annotations import Scope
from .form import Form


class Builder(Protocol):
    @property
    def untyped(self) -> Form:
        """Writes any value by its class at run time."""

    def form(self, annotation: Any) -> Form:
        """The complete form of a type that is met at run time."""

    def part(self, annotation: Any, scope: Scope) -> Form:
        """The form of a part. A recursive part can't be used until the whole is built."""

    def union(self, members: Sequence[Callable[..., Form]], label: str | None = None) -> Form:
        """The union of the forms that these functions make, without those that they can't."""

    def hooked(
        self, annotation: Any, write: Callable[[Any], Any], read: Callable[[Any, Any], Any]
    ) -> Form:
        """The form that these two hooks give a type."""


Build = Callable[[Builder, Any, Scope], Form]
