"""Turns what LMDB and the system report into errors that name a cause and a remedy."""

import errno
from pathlib import Path

import lmdb

from ..._errors import StoreError
from ..._records.execution import FORMAT
from ..interface import Damaged, Unavailable

MAP_SIZE_VARIABLE = "TRIO_DURABLE_MAP_SIZE"

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_DAMAGE = (
    lmdb.CorruptedError,
    lmdb.PageNotFoundError,
    lmdb.InvalidError,
    lmdb.CursorFullError,
    lmdb.IncompatibleError,
)


def damaged(path: Path, detail: object) -> StoreError:
    """The error for a store whose files aren't as they were written."""
    return StoreError(f"The store at {path} is damaged: {detail}. Restore it from a backup.")


def damaged_value(path: Path, key: bytes) -> Damaged:
    """The error for one value that isn't as it was written."""
    return Damaged(
        f"The store at {path} is damaged: the value under {key!r} fails its checksum. Restore it "
        "from a backup, or remove what the value belongs to."
    )


def too_new(path: Path, found: int) -> StoreError:
    """The error for a store that a later release has made or upgraded."""
    return StoreError(
        f"The store at {path} is in format {found}, which is newer than the format {FORMAT} that "
        "this release reads. Upgrade trio-durable."
    )


def displaced(path: Path) -> Unavailable:
    """The error for a store whose path no longer leads to it."""
    return Unavailable(
        f"The store at {path} was deleted, moved or replaced while this process had it open. "
        "Nothing was stored. Open it again, or move it back."
    )


def forked(path: Path) -> StoreError:
    """The error for a process that has inherited an open store."""
    return StoreError(
        f"The store at {path} was open when this process was forked, and LMDB can't be used across "
        "a fork. Start the process with the 'spawn' method, or fork before opening the store."
    )


def is_lack_of_room(error: lmdb.Error) -> bool:
    """Whether LMDB found no page to write to, in its map or on the disk."""
    return isinstance(error, lmdb.MapFullError) or getattr(error, "code", None) in _NO_ROOM


def explain(path: Path, error: lmdb.Error | OSError) -> StoreError:
    """The error to raise in place of a low-level one."""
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
    elif code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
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
