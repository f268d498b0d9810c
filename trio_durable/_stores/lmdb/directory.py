"""Creates, checks, opens and copies a store's directory. A refusal changes nothing in it."""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import lmdb

from ..._errors import StoreError
from ..._records.execution import FORMAT
from . import layout
from .datafile import find_damage
from .failures import MAP_SIZE_VARIABLE, damaged
from .presence import USERS, Presence, close_private, open_private

DATA = "data.mdb"
LOCK = "lock.mdb"
MARKER = "format"
# The marker's name until the data file is whole. Only an unfinished creation may be started over.
_CREATING = "format.creating"
_COPYING = "format.copying"
_MARKER_TEXT = f"trio-durable {FORMAT}\n"

# What a new volume, or a directory kept in Git, has in it while still meant as empty.
_CLUTTER = frozenset({"lost+found", ".gitkeep", ".gitignore", ".keep"})

_READER_SLOTS = 4096
_SLOT_BYTES = 64
_MIN_MAP = 2**16
_MAX_MAP = 2**46

# Opening a data file twice would drop the process's locks on the lock file.
_opened_by: dict[tuple[int, int], int] = {}


def locate(path: str | os.PathLike[str]) -> Path:
    """The absolute path that a user means."""
    text = os.fspath(path)
    if not text.strip() or "\0" in text:
        raise StoreError(
            f"The store's path, {text!r}, is empty or invalid. Name a directory, such as 'state'."
        )
    return Path(os.path.realpath(os.path.expanduser(text)))


class Directory:
    """An open store's files."""

    def __init__(self, path: Path, *, create: bool, throwaway: bool) -> None:
        self.path = path
        self._durable = not throwaway
        # Tests keep many stores open, and a process has room for only about 100 full-size maps.
        self._map_size = _map_size(default=2**36 if throwaway else 2**40)
        if not path.exists():
            if not create:
                raise _no_store(path)
            _make_directory(path, self._durable)
        _require_writable_directory(path)
        with _exclusively(path), ExitStack() as undo:
            if not (path / MARKER).exists():
                _require_vacant(path)
                if not create:
                    raise _no_store(path)
                self._create()
            _check_marker(path)
            self._identity = _check_files(path)
            self.presence = Presence(path / DATA)
            undo.callback(self.presence.close)
            self._check_data()
            self.env = self._open()
            undo.callback(self.env.close)
            self.env.reader_check()
            self.presence.hold(USERS)
            _opened_by[self._identity] = os.getpid()
            undo.pop_all()

    def copy(self, destination: Path) -> None:
        """Write one snapshot as a store in a new or empty directory."""
        if not destination.exists():
            _make_directory(destination, durable=True)
        _require_writable_directory(destination)
        with _exclusively(destination), ExitStack() as undo:
            if set(os.listdir(destination)) - _CLUTTER:
                raise StoreError(
                    f"{destination} is not empty. Back up into a new or empty directory."
                )
            undo.callback((destination / _COPYING).unlink, missing_ok=True)
            undo.callback((destination / DATA).unlink, missing_ok=True)
            _begin(destination, _COPYING, durable=True)
            with open(destination / DATA, "xb", opener=_for_owner) as file:
                # Only a compacting copy does without the write lock.
                self.env.copyfd(file.fileno(), compact=True)
            _finish(destination, _COPYING, durable=True)
            undo.pop_all()

    def close(self) -> None:
        """Close the files."""
        with ExitStack() as stack:
            # LMDB's last user destroys its mutexes, perhaps under a process that is just opening.
            with suppress(OSError):
                stack.enter_context(_exclusively(self.path))
            self.presence.close()
            self.env.close()
            del _opened_by[self._identity]

    def _create(self) -> None:
        for name in (DATA, LOCK):
            (self.path / name).unlink(missing_ok=True)
        _begin(self.path, _CREATING, self._durable)
        counts = bytes(layout.COUNTERS.size)
        with self._open_alone(readonly=False) as env, env.begin(write=True) as txn:
            txn.put(layout.SIGNATURE, layout.seal(layout.SIGNATURE, b""))
            txn.put(layout.COUNTS, layout.seal(layout.COUNTS, counts))
        _finish(self.path, _CREATING, self._durable)

    def _check_data(self) -> None:
        in_use = self.presence.held_elsewhere(USERS)
        if damage := find_damage(self.presence.fd, in_use=in_use):
            raise damaged(self.path, f"{DATA} {damage}")
        if in_use and self._shares_lock_file():
            return
        with self._open_alone(readonly=True) as env, env.begin() as txn:
            if txn.get(layout.SIGNATURE) is None:
                raise damaged(self.path, f"{DATA} is overwritten or another application's")

    def _shares_lock_file(self) -> bool:
        """Whether others use the lock file that is there now; False if they have all gone."""
        # A dying process loses its locks on the two files a moment apart.
        for _ in range(25):
            if _is_locked(self.path / LOCK):
                return True
            if not self.presence.held_elsewhere(USERS):
                return False
            time.sleep(0.01)
        raise StoreError(
            f"The lock file of the store at {self.path}, {LOCK}, was deleted or replaced while "
            "other processes have the store open, so writing now could corrupt it. Stop them all "
            "and open it again; nothing is lost."
        )

    def _open_alone(self, *, readonly: bool) -> lmdb.Environment:
        return lmdb.Environment(
            str(self.path),
            map_size=_MIN_MAP * 16,
            readonly=readonly,
            lock=False,
            sync=self._durable,
            create=False,
            mode=0o600,
            lib_version=0,
        )

    def _open(self) -> lmdb.Environment:
        if self._durable:
            # LMDB would leave it sparse, and touching a hole on a full disk is a SIGBUS.
            with open(self.path / LOCK, "ab", opener=_for_owner) as file:
                os.posix_fallocate(file.fileno(), 0, (_READER_SLOTS + 2) * _SLOT_BYTES)
        return lmdb.Environment(
            str(self.path),
            map_size=self._map_size,
            max_readers=_READER_SLOTS,
            sync=self._durable,
            create=False,
            mode=0o600,
        )


def _map_size(default: int) -> int:
    text = os.environ.get(MAP_SIZE_VARIABLE, "").strip()
    with suppress(ValueError):
        if _MIN_MAP <= (size := int(text or default)) <= _MAX_MAP:
            return size
    raise StoreError(
        f"{MAP_SIZE_VARIABLE} is {text!r}. Set it to a whole number of bytes "
        f"from {_MIN_MAP} to {_MAX_MAP}, or unset it."
    )


def _no_store(path: Path) -> StoreError:
    return StoreError(
        f"There is no store at {path}. Check the path, or open an engine there first."
    )


def _for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextmanager
def _exclusively(path: Path) -> Iterator[None]:
    """Keep out whoever else would create, open or close the store."""
    fd = open_private(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        close_private(fd)


def _is_locked(lock_file: Path) -> bool:
    # Each of LMDB's users has a shared lock on the first byte.
    try:
        with open(lock_file, "r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _require_writable(path: Path) -> None:
    # Root may write anywhere, but the mode still says what its owner wants.
    if not path.stat().st_mode & 0o222 or not os.access(path, os.W_OK, effective_ids=True):
        raise StoreError(
            f"{path} is read-only for this user, and a store has to write there. "
            "Make it writable, or choose another path."
        )


def _require_writable_directory(path: Path) -> None:
    if not path.is_dir():
        raise StoreError(
            f"{path} is a file, not a directory. A store is a directory, so name one instead."
        )
    _require_writable(path)


def _make_directory(path: Path, durable: bool) -> None:
    base = next(parent for parent in path.parents if parent.exists())
    _require_writable_directory(base)
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if durable:
        for parent in path.parents[1 : path.parents.index(base) + 1]:
            _sync(parent)


def _require_vacant(path: Path) -> None:
    names = set(os.listdir(path)) - _CLUTTER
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


def _begin(path: Path, draft: str, durable: bool) -> None:
    # A mounted volume may be writable without being ours. The files are private either way.
    with suppress(PermissionError):
        path.chmod(0o700)
    with open(path / draft, "w", encoding="ascii", opener=_for_owner) as file:
        file.write(_MARKER_TEXT)
    if durable:
        _sync(path / draft)
        _sync(path)


def _finish(path: Path, draft: str, durable: bool) -> None:
    if durable:
        _sync(path / DATA)
        _sync(path)
    (path / draft).rename(path / MARKER)
    if durable:
        _sync(path)
        # A parent that can't be listed can't be flushed, and was not made by us.
        with suppress(PermissionError):
            _sync(path.parent)


def _check_marker(path: Path) -> None:
    found = None
    if (path / MARKER).is_file():
        with open(path / MARKER, "rb") as file:
            found = re.match(rb"trio-durable ([1-9]\d*)\b", file.read(64))
    if found is None:
        if (path / DATA).exists():
            raise damaged(path, f"its file {MARKER!r} doesn't name a format")
        raise _something_else(path, MARKER)
    if int(found[1]) > FORMAT:
        raise StoreError(
            f"The store at {path} is in format {int(found[1])}, which is newer than the format "
            f"{FORMAT} that this release reads. Upgrade trio-durable."
        )


def _check_files(path: Path) -> tuple[int, int]:
    """Refuse files that can't be opened, and give the data file's identity."""
    if not (path / DATA).is_file():
        raise damaged(path, f"{DATA} is missing")
    _require_writable(path / DATA)
    if (path / LOCK).exists():
        _require_writable(path / LOCK)
    status = (path / DATA).stat()
    identity = (status.st_dev, status.st_ino)
    if _opened_by.get(identity) == os.getpid():
        raise StoreError(f"The store at {path} is already open in this process. Share that one.")
    if identity in _opened_by:
        raise forked(path)
    return identity


def forked(path: Path) -> StoreError:
    """The error for a process that has inherited an open store."""
    return StoreError(
        f"The store at {path} was open when this process was forked, and LMDB can't be used across "
        "a fork. Start the process with the 'spawn' method, or fork before opening the store."
    )
