"""Which store a path or a URL names."""

import os
import re
from collections.abc import Sequence

from .._errors import StoreError
from .cipher import Cipher
from .encryption import KeyedStore
from .interface import Store

Location = str | os.PathLike[str]

_LONGEST_PATH = 4096
_SCHEME = re.compile(r"\s*([A-Za-z][\w+.-]+):/")
_QUOTES = "[\"'`\u2018\u201c<]"
_SETTING = r"(?:host|hostaddr|port|dbname|user|password|service|sslmode|server|database|uid|pwd)"
# Ways in which a database's address is often written. Taken for a path, each would make a new
# local store that accepts work which no other host ever sees. None matches after a leading ./ or /.
_MISTAKES = [
    (rf"\s*\\?{_QUOTES}\s*[a-z][\w+.:-]+:/", "a URL in quotes"),
    (r"\s*jdbc:", "a JDBC URL"),
    (r"[^/]*\bpostgres(?:ql)?(?:\+\w+)?:/", "a PostgreSQL URL with something before it"),
    (
        # But for a partitioned directory, such as user=ann/state.
        rf"\s*{_QUOTES}?(?:\w[\w ]*=(?:.*[\s;])?)?{_SETTING}\s*=(?!\w+/[^\s;]*$)",
        "a connection string of key=value settings",
    ),
]


def is_url(location: Location) -> bool:
    """Whether a location names a PostgreSQL store rather than a directory.

    :raises StoreError: if it is some other address of a database. The error doesn't quote it.
    """
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"store must be a path or a postgresql:// URL, got {type(location)}")
    text = os.fspath(location)
    if scheme := _SCHEME.match(text):
        if scheme[1].lower() in ("postgres", "postgresql") and isinstance(location, str):
            return True
        raise StoreError(
            f"the store begins with {scheme[1]}:, and only a str that begins with postgresql:// is "
            "a store's URL; give that, or the path of a directory"
        )
    for pattern, mistake in _MISTAKES:
        if re.match(pattern, text[:_LONGEST_PATH], re.IGNORECASE):
            raise StoreError(
                f"the store looks like {mistake} (it isn't shown, as it may hold a password). "
                "Write a PostgreSQL store as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, or put "
                "./ before the name if you do mean a directory"
            )
    return False


def canonical(location: Location) -> str:
    """One spelling for all the ways to name a directory, or else the URL."""
    if is_url(location):
        return os.fspath(location)
    from .lmdb.files import locate

    return os.fspath(locate(location))


def file_identity(location: Location) -> tuple[int, int] | None:
    """What tells the store in a directory from others that have been there. None for a URL."""
    if is_url(location):
        return None
    from .lmdb.files import data_identity, locate

    return data_identity(locate(location))


def open_store(
    location: Location,
    *,
    create: bool,
    keys: Sequence[str] | Cipher | None = None,
    upgrade: bool = False,
) -> Store:
    """Open the store that a location names, with these keys or else the environment's.

    :param upgrade: Whether to upgrade a store of an older format, or else refuse it.
    """
    cipher = Cipher.from_keys(keys)
    raw = open_raw_store(location, create=create, upgrade=cipher if upgrade else None)
    try:
        return KeyedStore(raw, cipher)
    except BaseException:
        raw.close()
        raise


def open_raw_store(location: Location, *, create: bool, upgrade: Cipher | None = None) -> Store:
    """Open a store without keys, to copy its values as they are.

    :param upgrade: The keys with which to upgrade an older format. With None it is refused.
    """
    # Each kind is imported when it is first opened, so that importing the package loads neither.
    if not is_url(location):
        from .lmdb import LmdbStore

        return LmdbStore(location, create=create, upgrade=upgrade)
    try:
        from .postgres import PostgresStore
    except ImportError as error:
        raise StoreError(
            f"a PostgreSQL store needs psycopg ({error}); install trio-durable[postgres]"
        ) from error
    return PostgresStore(os.fspath(location), create=create, upgrade=upgrade)
