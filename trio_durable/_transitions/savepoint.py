"""A part of a transaction that is whole or absent. The stores have no savepoints of their own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from msgspec.structs import astuple

from .._records.execution import Execution
from .._stores.interface import Transaction

Items = Sequence[tuple[bytes, bytes | None]]


@contextmanager
def savepoint(txn: Transaction) -> Iterator[Transaction]:
    """Give a view whose changes reach ``txn`` only if the block ends without an exception.

    The block must get each execution that it changes from the view's `execution`. The view's
    queries of many executions, such as `queued`, don't see the block's changes.
    """
    view = _HeldBack(txn)
    try:
        yield cast(Transaction, view)
    except BaseException:
        view.undo()
        raise
    view.apply()


class _HeldBack:
    def __init__(self, txn: Transaction) -> None:
        self.topics: set[int] = set()
        self._txn = txn
        # None marks what is deleted.
        self._items: dict[bytes, bytes | None] = {}
        self._saved: dict[str, Execution | None] = {}
        # Executions are changed in place, as the caller may hold them too, so `undo` needs these.
        self._originals: dict[str, tuple[Execution, tuple[Any, ...]]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._txn, name)

    def apply(self) -> None:
        txn = self._txn
        for id, execution in self._saved.items():
            if execution is not None:
                txn.save(execution)
            elif id in self._originals:
                txn.remove(self._originals[id][0])
        for key, value in self._items.items():
            if value is None:
                txn.delete(key)
            else:
                txn.put(key, value)
        txn.topics |= self.topics

    def undo(self) -> None:
        for execution, values in self._originals.values():
            for field, value in zip(execution.__struct_fields__, values, strict=True):
                setattr(execution, field, value)

    def execution(self, id: str) -> Execution | None:
        if id in self._saved:
            return self._saved[id]
        execution = self._txn.execution(id)
        if execution is not None and id not in self._originals:
            self._originals[id] = execution, astuple(execution)
        return execution

    def save(self, execution: Execution) -> None:
        self._saved[execution.id] = execution

    def remove(self, execution: Execution) -> None:
        self.execution(execution.id)
        self._saved[execution.id] = None

    def put(self, key: bytes, value: bytes) -> None:
        self._items[key] = value

    def delete(self, key: bytes) -> None:
        self._items[key] = None

    def clear(self, prefix: bytes, limit: int | None = None) -> int:
        found = self.salvage(prefix, limit=limit)
        for key, _ in found:
            self.delete(prefix + key)
        return len(found)

    def get(self, key: bytes) -> bytes | None:
        return self._items[key] if key in self._items else self._txn.get(key)

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [self.get(key) for key in keys]

    def scan(self, prefix: bytes, **options: Any) -> Items:
        return self._merged(self._txn.scan, prefix, **options)

    def salvage(self, prefix: bytes, **options: Any) -> Items:
        return self._merged(self._txn.salvage, prefix, **options)

    def salvage_many(self, wanted: Sequence[tuple[bytes, int | None]]) -> list[Items]:
        return [self.salvage(prefix, limit=limit) for prefix, limit in wanted]

    def _merged(
        self,
        scan: Callable[..., Items],
        prefix: bytes,
        *,
        after: bytes | None = None,
        limit: int | None = None,
        **options: Any,
    ) -> Items:
        backwards = options.get("backwards", False)
        changed = {k[len(prefix) :]: v for k, v in self._items.items() if k.startswith(prefix)}
        if after is not None:
            changed = {k: v for k, v in changed.items() if (k < after if backwards else k > after)}
        enough = None if limit is None else limit + len(changed)
        stored = scan(prefix, after=after, limit=enough, **options)
        items = [item for item in stored if item[0] not in changed]
        items += [item for item in changed.items() if item[1] is not None]
        return sorted(items, reverse=backwards)[:limit]
