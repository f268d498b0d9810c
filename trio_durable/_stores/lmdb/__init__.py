"""The store for one host: an LMDB file that any number of processes share."""

from .store import LmdbStore, back_up

__all__ = ["LmdbStore", "back_up"]
