"""Tools for testing workflows on trio, on asyncio or with no loop: virtual time, fakes, crashes."""

from ._crash import crash_test, run
from ._engine import FakeInfo, advance, fake_info, open_test_engine
from ._replay import replay

__all__ = ["FakeInfo", "advance", "crash_test", "fake_info", "open_test_engine", "replay", "run"]
