"""LMDB's data file from the outside: whether it is whole, and the room that it keeps in reserve.

It is checked with plain reads, since a mapped page that isn't there is a SIGBUS.
"""

import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import lmdb

from ..._errors import StoreError
from .failures import MAP_SIZE_VARIABLE

_MIN_LIMIT = 2**16
_MAX_LIMIT = 2**46
_MIN_RESERVE = 64 * mmap.PAGESIZE
_MAX_RESERVE = 16 << 20
_ZEROS_PER_WRITE = 1 << 20

# LMDB 0.9 on a 64-bit machine. Each page opens with 16 bytes of header.
_HEADER = 16
_META = struct.Struct("=16x II 16x I36xQ 40xQ QQ")
_PAGE = struct.Struct("=10x HH")
_NODE = struct.Struct("=IHH")
_WORD = struct.Struct("=Q")
_MAGIC = 0xBEEFC0DE
_BRANCH = 1
_OVERFLOWS = 1
_PAGE_SIZES = frozenset(2**power for power in range(9, 17))
_NO_PAGE = 2**64 - 1


class _Meta(NamedTuple):
    magic: int
    version: int
    page_size: int
    free_root: int
    root: int
    last_page: int
    commit: int


def find_damage(fd: int, *, in_use: bool) -> str | None:
    """What is wrong with the data file's head or length, if anything."""
    for _ in range(10):
        before = _metas(fd)
        damage = _judge(fd, before, in_use)
        if damage is None or _metas(fd) == before:
            return damage
    # Another process keeps committing, which it couldn't to a ruined file.
    return None


def last_commit(fd: int) -> int:
    """The number of the newest commit whose header has been written."""
    return max((meta.commit for meta in _metas(fd)), default=0)


def _metas(fd: int) -> list[_Meta]:
    """Those of the two meta pages that are valid, up to the first that isn't."""
    metas: list[_Meta] = []
    offset = 0
    while len(metas) < 2 and len(data := os.pread(fd, _META.size, offset)) == _META.size:
        meta = _Meta(*_META.unpack(data))
        if (meta.magic, meta.version) != (_MAGIC, 1) or meta.page_size not in _PAGE_SIZES:
            break
        metas.append(meta)
        offset = meta.page_size
    return metas


def _judge(fd: int, metas: list[_Meta], in_use: bool) -> str | None:
    size = os.fstat(fd).st_size
    if size == 0:
        return "is empty"
    if len(metas) < 2:
        short = size < (2 * metas[0].page_size if metas else _META.size)
        return f"is truncated to {size} bytes" if short else "has no valid LMDB header"
    first, second = metas
    # The two pages take turns, but a live writer can get ahead between our reads of them.
    in_turn = in_use or abs(first.commit - second.commit) <= 1
    if not in_turn or first.page_size != second.page_size:
        return "has two headers that disagree"
    meta = max(metas, key=lambda each: each.commit)
    present = size // meta.page_size
    missing = meta.last_page + 1 - present
    if missing <= 0:
        return None
    # LMDB never writes a page that one transaction both took and freed, so a sound file can be
    # short, but only of free pages.
    try:
        free = {page for page in _free_pages(fd, meta) if present <= page <= meta.last_page}
    except (struct.error, ValueError, OverflowError):
        free = set()
    if len(free) == missing:
        return None
    return f"is truncated to {size} of its {(meta.last_page + 1) * meta.page_size} bytes"


def _free_pages(fd: int, meta: _Meta) -> Iterator[int]:
    size = os.fstat(fd).st_size

    def read(offset: int, length: int) -> bytes:
        if offset + length > size:
            raise ValueError("past the end of the file")
        return os.pread(fd, length, offset)

    waiting = [] if meta.free_root == _NO_PAGE else [meta.free_root]
    seen = set()
    while waiting:
        if (number := waiting.pop()) in seen:
            raise ValueError("not a tree")
        seen.add(number)
        page = read(number * meta.page_size, meta.page_size)
        kind, end = _PAGE.unpack_from(page)
        for (node,) in struct.iter_unpack("=H", page[_HEADER:end]):
            length, flags, key_length = _NODE.unpack_from(page, node)
            if kind & _BRANCH:
                waiting.append(length | flags << 32)
                continue
            start = node + _NODE.size + key_length
            if flags & _OVERFLOWS:
                data = read(_WORD.unpack_from(page, start)[0] * meta.page_size + _HEADER, length)
            else:
                data = page[start : start + length]
            count, *pages = (word for (word,) in _WORD.iter_unpack(data))
            yield from pages[:count]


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
    """Keeps room in reserve, so that a full store can still be purged.

    LMDB copies each page that it changes, so even deleting takes room. A write that would make the
    data grow is therefore refused early: when the map, or the part of the disk that the data file
    already has, would be left without a reserve. A write that adds no page may use the reserve.
    Use it only while holding the `WriteLock`, since it changes the data file's length.
    """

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
