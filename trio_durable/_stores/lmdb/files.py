"""Creates, checks and copies a store's files. A refusal changes nothing in the directory."""

import fcntl
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

import lmdb

from ..._errors import StoreError
from ..._records.execution import FORMAT
from . import layout
from .faults import DATA, damaged, too_new
from .locks import locked

LOCK = "lock.mdb"
MARKER = "format"
_MARKER_TEXT = b"trio-durable %d\n"
# The marker's name until the data file is whole. Only an unfinished creation may be started over.
_CREATING = "format.creating"
_COPYING = "format.copying"

_BYTES_PER_COMMIT = 16 << 20
# Roughly what Python spends on an item, apart from its bytes.
_ITEM_OVERHEAD = 128

# What file systems, file managers and version control leave in a directory that is meant as empty.
_CLUTTER = re.compile(
    r"""lost\+found | \.snapshots? | \.zfs | \.nfs\w+ | \.fuse_hidden\w+ | @eaDir | \.stfolder
    | \.DS_Store | \._.* | \.localized | Icon\r | \.fseventsd | \.Spotlight-V100 | \.Trash(es|-\d+)?
    | \.TemporaryItems | \.DocumentRevisions-V100 | \.metadata_never_index | \.VolumeIcon\.icns
    | (eh)?thumbs\.db | desktop\.ini | \$RECYCLE\.BIN | System\ Volume\ Information | \.directory
    | \.(git|hg)?keep | \.(git|hg|docker)ignore | \.gitattributes | \.empty | \.placeholder""",
    re.IGNORECASE | re.VERBOSE,
)


def locate(path: str | os.PathLike[str]) -> Path:
    """The absolute path that a user means."""
    text = os.fspath(path)
    if not text.strip() or "\0" in text:
        raise StoreError(
            f"The store's path, {text!r}, is empty or invalid. Name a directory, such as 'state'."
        )
    return Path(os.path.realpath(os.path.expanduser(text)))


def data_identity(path: Path) -> tuple[int, int] | None:
    """The device and inode of the data file that is in a directory now, if there is one."""
    try:
        status = os.stat(f"{path}/{DATA}")
    except OSError:
        return None
    return status.st_dev, status.st_ino


def ensure_store(path: Path, *, create: bool, durable: bool, timeout: float) -> None:
    """Make sure that a directory has a marker, by making a store there if need be."""
    if create or path.exists():
        _make_directory(path, durable)
        if (path / MARKER).exists():
            return
        with locked(path, timeout, "creating it or backing up into it"):
            if (path / MARKER).exists():
                return
            _require_vacant(path)
            if create:
                return _create(path, durable)
    raise StoreError(f"There is no store at {path}. Check the path, or open an engine there first.")


def back_up(env: lmdb.Environment, format: int, destination: Path, timeout: float) -> None:
    """Write one snapshot as a store in a new or empty directory."""
    _make_directory(destination, durable=True)
    with locked(destination, timeout, "writing in that directory"), ExitStack() as undo:
        if _contents(destination):
            raise StoreError(f"{destination} is not empty. Back up into a new or empty directory.")
        undo.callback((destination / _COPYING).unlink, missing_ok=True)
        undo.callback((destination / DATA).unlink, missing_ok=True)
        with _drafting(destination, _COPYING, format, durable=True) as copy:
            _copy_items(env, copy)
        undo.pop_all()


def open_alone(path: Path, *, readonly: bool) -> lmdb.Environment:
    """Open the database without its lock file, and without flushes. Nobody else may be using it."""
    return lmdb.Environment(
        str(path),
        map_size=2**20,
        readonly=readonly,
        lock=False,
        sync=False,
        create=False,
        mode=0o600,
        lib_version=0,
    )


def read_marker(path: Path) -> int:
    """The format that the marker names, if this release can use it."""
    found = None
    if (path / MARKER).is_file():
        with open(path / MARKER, "rb") as file:
            found = re.match(rb"trio-durable ([1-9]\d*)\b", file.read(64))
    if found is None:
        if (path / DATA).exists():
            raise damaged(path, f"its file {MARKER!r} doesn't name a format")
        raise _something_else(path, MARKER)
    if int(found[1]) > FORMAT:
        raise too_new(path, int(found[1]))
    return int(found[1])


def write_marker(path: Path, format: int) -> None:
    """Change the marker in place, since it bears a lock. One short write is whole or absent."""
    with open(path / MARKER, "r+b", buffering=0) as file:
        file.write(_MARKER_TEXT % format)
        file.truncate()
    _sync(path / MARKER)


def require_usable_files(path: Path) -> None:
    """Refuse a store whose files can't be opened."""
    if not (path / DATA).is_file():
        raise damaged(path, f"{DATA} is missing")
    _require_writable(path / DATA)
    if (path / LOCK).exists():
        _require_writable(path / LOCK)


def _copy_items(source: lmdb.Environment, copy: lmdb.Environment) -> None:
    """LMDB's own copy takes whole pages, whose gaps still hold what was deleted or plain."""
    with source.begin() as snapshot:
        cursor = snapshot.cursor()
        more = cursor.first()
        while more:
            batch, size = [], 0
            while more and size < _BYTES_PER_COMMIT:
                batch.append(item := cursor.item())
                size += len(item[0]) + len(item[1]) + _ITEM_OVERHEAD
                more = cursor.next()
            # A value may take nearly twice its size, and the tree's own pages take some more.
            pages = copy.info()["last_pgno"] + 4 * size // mmap.PAGESIZE + 256
            copy.set_mapsize(pages * max(mmap.PAGESIZE, copy.stat()["psize"]))
            with copy.begin(write=True) as txn:
                given, taken = txn.cursor().putmulti(batch, append=True)
            if taken != given:
                raise damaged(Path(source.path()), "its keys are out of order")


def _create(path: Path, durable: bool) -> None:
    for name in (DATA, LOCK):
        (path / name).unlink(missing_ok=True)
    with _drafting(path, _CREATING, FORMAT, durable) as env, env.begin(write=True) as txn:
        txn.put(layout.SIGNATURE, layout.signature(FORMAT))
        txn.put(layout.COUNTS, layout.seal(layout.COUNTS, layout.pack_counts({})))


@contextmanager
def _drafting(path: Path, draft: str, format: int, durable: bool) -> Iterator[lmdb.Environment]:
    """A new database to fill. The marker has the name ``draft`` until that is whole on the disk."""
    # A mounted volume may be writable without being ours. The files are private either way.
    with suppress(PermissionError):
        path.chmod(0o700)
    (path / draft).touch(0o600)
    (path / draft).write_bytes(_MARKER_TEXT % format)
    if durable:
        _sync(path / draft, path)
    with open_alone(path, readonly=False) as env:
        yield env
    if durable:
        _sync(path / DATA, path)
    (path / draft).rename(path / MARKER)
    if durable:
        _sync(path)
        # A parent that can't be listed can't be flushed, and was not made by us.
        with suppress(PermissionError):
            _sync(path.parent)


def _sync(*paths: Path) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            # On macOS, fsync leaves the data in the drive's cache.
            if full_flush := getattr(fcntl, "F_FULLFSYNC", None):
                fcntl.fcntl(fd, full_flush)
            else:
                os.fsync(fd)
        finally:
            os.close(fd)


def _require_writable(path: Path) -> None:
    # Root may write anywhere, but the mode still says what its owner wants.
    if not path.stat().st_mode & 0o222 or not os.access(path, os.W_OK, effective_ids=True):
        raise StoreError(
            f"{path} is read-only for this user, and a store has to write there. "
            "Make it writable, or choose another path."
        )


def _make_directory(path: Path, durable: bool) -> None:
    """Make sure that there is a directory in which this user may write."""
    missing = list(takewhile(lambda each: not each.exists(), [path, *path.parents]))
    base = missing[-1].parent if missing else path
    if not base.is_dir():
        raise StoreError(
            f"{base} is a file, not a directory. A store is a directory, so name one instead."
        )
    _require_writable(base)
    if missing:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_writable(path)
    if durable:
        _sync(*(each.parent for each in missing[1:]))


def _contents(path: Path) -> set[str]:
    return {name for name in os.listdir(path) if not _CLUTTER.fullmatch(name)}


def _require_vacant(path: Path) -> None:
    names = _contents(path)
    if not names or (_CREATING in names and names <= {_CREATING, DATA, LOCK}):
        return
    if _COPYING in names:
        raise StoreError(f"{path} holds an unfinished backup. Delete it and back up again.")
    if DATA in names:
        raise StoreError(
            f"{path} holds another application's LMDB database, or a store that has lost its "
            f"file {MARKER!r}. Choose a new or empty directory, or put that file back."
        )
    raise _something_else(path, min(names))


def _something_else(path: Path, example: str) -> StoreError:
    return StoreError(
        f"{path} is not a store and is not empty: it holds other files, such as {example!r}. "
        "Choose a new or empty directory."
    )
