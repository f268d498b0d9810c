"""The objects that an application gives its engine, for steps to use."""

from collections.abc import Iterable, Mapping
from typing import Any, get_origin

from typing_extensions import get_protocol_members, is_protocol


class Dependencies:
    """The objects that steps ask for by type."""

    def __init__(self, given: Iterable[object] | Mapping[Any, object]) -> None:
        if not isinstance(given, Iterable):
            raise TypeError(f"dependencies must be a list; write [{type(given).__name__}(...)]")
        pairs = given.items() if isinstance(given, Mapping) else [(type(it), it) for it in given]
        self._found: dict[Any, object] = {}
        for kind, dependency in pairs:
            if kind is type:
                raise TypeError(f"dependencies are objects, not classes; call {dependency!r}")
            if kind in self._found:
                raise ValueError(
                    f"two dependencies are of type {kind.__qualname__}, so a step couldn't say "
                    "which it wants; give each its own subclass"
                )
            self._found[kind] = dependency
        self.all = list(self._found.values())

    def find(self, kind: Any) -> object | None:
        """The dependency of exactly this type, or else the first that is an instance of it."""
        if kind not in self._found:
            self._found[kind] = next((it for it in self.all if _fits(it, kind)), None)
        return self._found[kind]


def _fits(dependency: object, kind: Any) -> bool:
    kind = get_origin(kind) or kind
    if is_protocol(kind):
        return all(hasattr(dependency, member) for member in get_protocol_members(kind))
    return isinstance(kind, type) and isinstance(dependency, kind)
