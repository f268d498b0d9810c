"""The store for many hosts. Importing it needs psycopg 3."""

from .store import PostgresStore

__all__ = ["PostgresStore"]
