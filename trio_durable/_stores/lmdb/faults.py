"""What can go wrong with a store's files: damage, lack of room, and the errors that say so.

The data file is checked with plain reads, since a mapped page that isn't there is a SIGBUS.
"""

import errno
import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import lmdb

from ..._errors import StoreError
from ..._records.execution import FORMAT

DATA = "data.mdb"
MAP_SIZE_VARIABLE = "TRIO_DURABLE_MAP_SIZE"

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DAMAGE = (
    lmdb.CorruptedError,
    lmdb.PageNotFoundError,
    lmdb.InvalidError,
    lmdb.CursorFullError,
    lmdb.IncompatibleError,
)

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


def damaged(path: Path, detail: object) -> StoreError:
    """The error for a store whose files aren't as they were written."""
    return StoreError(f"The store at {path} is damaged: {detail}. Restore it from a backup.")


def too_new(path: Path, found: int) -> StoreError:
    """The error for a store that a later release has made or upgraded."""
    return StoreError(
        f"The store at {path} is in format {found}, which is newer than the format {FORMAT} that "
        "this release reads. Upgrade trio-durable."
    )


def forked(path: Path) -> StoreError:
    """The error for a process that has inherited an open store."""
    return StoreError(
        f"The store at {path} was open when this process was forked, and LMDB can't be used across "
        "a fork. Start the process with the 'spawn' method, or fork before opening the store."
    )


def is_lack_of_room(error: lmdb.Error) -> bool:
    """Whether LMDB found no page to write to, in its map or on the disk."""
    code = getattr(error, "code", None)
    return isinstance(error, lmdb.MapFullError) or code in (*_DISK_FULL, errno.EIO)


def explain(path: Path, error: lmdb.Error | OSError) -> StoreError:
    """The error, with a cause and a remedy, to raise in place of a low-level one."""
    if isinstance(error, _DAMAGE):
        return damaged(path, error)
    code = error.errno if isinstance(error, OSError) else getattr(error, "code", None)
    if isinstance(error, lmdb.MapFullError | lmdb.MapResizedError):
        advice = (
            f"its map is full. Purge finished executions, or raise or unset {MAP_SIZE_VARIABLE} "
            "and open the store again"
        )
    elif isinstance(error, lmdb.ReadersFullError):
        advice = "too many reads are under way at once. Try again with fewer"
    elif isinstance(error, lmdb.PanicError):
        advice = "an earlier write to the disk failed. Check the disk and open the store again"
    elif code in _DISK_FULL:
        advice = (
            "the disk is full, or a limit on files is reached. Purge finished executions or make "
            "room, and try again"
        )
    elif code == errno.EIO:
        # LMDB reports a short write, the usual sign of a full disk, as an I/O error.
        advice = "the disk is full or failing. Make room, or check the disk, and try again"
    elif code == errno.ENOMEM:
        advice = (
            f"memory or address space ran out. Set {MAP_SIZE_VARIABLE} to fewer bytes, "
            "or raise `ulimit -v`"
        )
    elif code in (errno.EACCES, errno.EPERM, errno.EROFS):
        advice = "it is read-only or another user's. Run as its owner, or choose another path"
    else:
        return StoreError(f"The store at {path} can't be used: {error}")
    return StoreError(f"The store at {path} can't be used: {advice}. ({error})")


class _Meta(NamedTuple):
    magic: int
    version: int
    page_size: int
    free_root: int
    root: int
    last_page: int
    commit: int


def check_data(path: Path, fd: int, *, in_use: bool) -> None:
    """Refuse a store if the head or the length of its data file is wrong."""
    # Unless another process keeps committing, which it couldn't to a ruined file.
    for _ in range(10):
        before = _metas(fd)
        if (damage := _judge(fd, before, in_use)) is None:
            return
        if _metas(fd) == before:
            raise damaged(path, f"{DATA} {damage}")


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
    missing = range(size // meta.page_size, meta.last_page + 1)
    # LMDB never writes a page that one transaction both took and freed, so a sound file can be
    # short, but only of free pages.
    with suppress(struct.error, ValueError, OverflowError):
        free = {page for page in _free_pages(fd, meta) if page in missing} if missing else ()
        if len(free) == len(missing):
            return None
    return f"is truncated to {size} of its {missing.stop * meta.page_size} bytes"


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


@attrs.define
class Room:
    """Keeps room in reserve, so that a full store can still be purged.

    LMDB copies each page that it changes, so even deleting takes room. A write that would make the
    data grow is therefore refused early: when the map, or the part of the disk that the data file
    already has, would be left without a reserve. A write that adds no page may use the reserve.
    Use it only while holding the `WriteLock`, since it changes the data file's length.
    """

    _env: lmdb.Environment
    _fd: int
    _limit: int
    _on_disk: bool
    # Bytes that may be written before the next look. It is a small part of the reserve, since every
    # process has an allowance of its own.
    _allowance: int = 0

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
