"""Which store a path or a URL names."""

import os
import re

from .._errors import StoreError
from .interface import Store
from .lmdb import LmdbStore

Location = str | os.PathLike[str]


def is_url(location: Location) -> bool:
    """Whether a location names a PostgreSQL store rather than a directory."""
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"store must be a path or a postgresql:// URL, got {type(location)}")
    scheme = re.match(r"\s*([A-Za-z][\w+.-]+):/", os.fspath(location))
    if scheme is None:
        return False
    if scheme[1].lower() not in ("postgres", "postgresql") or not isinstance(location, str):
        raise StoreError(
            f"the store begins with {scheme[1]}:, and only a str that begins with postgresql:// is "
            "a store's URL; give that, or the path of a directory"
        )
    return True


def open_store(location: Location, *, create: bool) -> Store:
    """Open the kind of store that a location names."""
    if not is_url(location):
        return LmdbStore(location, create=create)
    try:
        from .postgres import PostgresStore
    except ImportError as error:
        raise StoreError(
            f"a PostgreSQL store needs psycopg ({error}); install trio-durable[postgres]"
        ) from error
    return PostgresStore(os.fspath(location), create=create)
