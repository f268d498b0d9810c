"""Keeps room in reserve, so that a full store can still be purged.

LMDB copies each page that it changes, so even deleting takes room. A write that would make the
data grow is therefore refused early: when the map, or the part of the disk that the data file
already has, would be left without a reserve. A write that adds no page may use the reserve.
"""

import mmap
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import lmdb

from ..._errors import StoreError
from .failures import MAP_SIZE_VARIABLE

_MIN_LIMIT = 2**16
_MAX_LIMIT = 2**46
_MIN_RESERVE = 64 * mmap.PAGESIZE
_MAX_RESERVE = 16 << 20
_ZEROS_PER_WRITE = 1 << 20


def configured_limit(default: int) -> int:
    """The most bytes that the data may take."""
    text = os.environ.get(MAP_SIZE_VARIABLE, "").strip()
    with suppress(ValueError):
        if _MIN_LIMIT <= (size := int(text or default)) <= _MAX_LIMIT:
            return size
    raise StoreError(
        f"{MAP_SIZE_VARIABLE} is {text!r}. Set it to a whole number of bytes "
        f"from {_MIN_LIMIT} to {_MAX_LIMIT}, or unset it."
    )


def with_reserve(size: int) -> int:
    """The room that so many bytes of data need."""
    return size + min(max(size // 8, _MIN_RESERVE), _MAX_RESERVE)


class Room:
    """Use it only while holding the `WriteLock`, since it changes the data file's length."""

    def __init__(self, env: lmdb.Environment, fd: int, limit: int, *, on_disk: bool) -> None:
        self._env = env
        self._fd = fd
        self._limit = limit
        self._on_disk = on_disk
        # Bytes that may be written before the next look. It is a small part of the reserve, since
        # every process has an allowance of its own.
        self._allowance = 0

    def require(self, txn: "lmdb.Transaction[bytes]", bytes_put: int) -> None:
        """Before a commit, raise `lmdb.MapFullError` or `OSError` if it would use the reserve."""
        # Pages are at least half full.
        self._allowance -= 2 * bytes_put
        if self._allowance >= 0:
            return
        self._allowance = 0
        used = _size(txn.stat())
        try:
            self._make_room(used)
        except (lmdb.MapFullError, OSError):
            if used > _size(self._env.stat()):
                raise
        else:
            self._allowance = min(self._limit - used, (with_reserve(used) - used) // 16)

    def _make_room(self, used: int) -> None:
        if used > self._limit:
            raise lmdb.MapFullError(f"the data would take {used} bytes of {self._limit}")
        needed = with_reserve(used)
        if not self._on_disk or (size := os.fstat(self._fd).st_size) >= needed:
            return
        # Somewhat more than is needed, so that most commits find the file long enough.
        end = min(needed + (needed - used) // 4, with_reserve(self._limit))
        end -= end % mmap.PAGESIZE
        try:
            at = size
            while at < end:
                at += os.pwrite(self._fd, bytes(min(end - at, _ZEROS_PER_WRITE)), at)
        except OSError:
            # A write that is refused must not take what is left of the disk.
            os.ftruncate(self._fd, size)
            raise


def _size(tree: Mapping[str, Any]) -> int:
    pages = tree["branch_pages"] + tree["leaf_pages"] + tree["overflow_pages"]
    return int(pages * tree["psize"])
