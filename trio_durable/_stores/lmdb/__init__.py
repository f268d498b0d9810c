"""The store for one host: an LMDB file that any number of processes share."""

from .store import LmdbStore

__all__ = ["LmdbStore"]
