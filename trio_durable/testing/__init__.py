"""Tools for testing workflows: virtual time, crashes at every commit, and replay of histories."""

from ._crash import crash_test
from ._engine import open_test_engine
from ._replay import replay

__all__ = ["crash_test", "open_test_engine", "replay"]
