import pytest
import trio

from .support import Log
from .world import World


@pytest.fixture(params=["lmdb", "postgres"])
def location(request, tmp_path):
    """A fresh store of each kind, for `open_engine` and for other processes."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return str(tmp_path / "store")


@pytest.fixture
def world(location, autojump_clock):
    """A fresh store of each kind, in virtual time."""
    with World(location, autojump_clock) as world:
        yield world


@pytest.fixture
def log():
    return Log()


def _run_on_worlds_clock(test, *, clock, instruments):
    return trio.run(test, clock=test.keywords["world"].clock, instruments=instruments)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    # pytest-trio uses a clock only if the test itself names it.
    for item in items:
        if "world" in getattr(item, "fixturenames", ()) and item.get_closest_marker("trio"):
            item.own_markers = [mark for mark in item.own_markers if mark.name != "trio"]
            item.add_marker(pytest.mark.trio(run=_run_on_worlds_clock))
