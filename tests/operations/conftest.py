import time
from datetime import UTC, datetime

import pytest
import trio
import trio.testing

from tests import shop
from tests.world import World


def fill(location):
    clock = trio.testing.MockClock(autojump_threshold=0)

    async def main():
        with World(location, clock) as world:
            world.set_time(datetime.fromtimestamp(time.time() - 100, UTC))
            async with world.engine(shop.functions) as engine:
                await shop.fill(engine)

    trio.run(main, clock=clock)
    return location


@pytest.fixture
def filled(location):
    """A store of each kind with the shop's executions, and no worker."""
    return fill(location)


@pytest.fixture
def filled_lmdb(tmp_path):
    return fill(str(tmp_path / "store"))
