"""Tools for testing workflows: virtual time, crashes at every commit, and replay of histories."""

from ._engine import open_test_engine

__all__ = ["open_test_engine"]
