import html
import re
import secrets
import time
from datetime import UTC, datetime

import httpx
import pytest
import trio
import trio.testing

from tests import shop
from tests.operations import desk
from tests.world import World
from trio_durable._stores.lmdb import back_up
from trio_durable.web import create_app

TOKEN = secrets.token_urlsafe()
BEARER = {"authorization": f"Bearer {TOKEN}"}


def browser_of(engine):
    transport = httpx.ASGITransport(create_app(engine, token=TOKEN))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=BEARER)


def link(page, id):
    """Where the link or form with this id leads."""
    return html.unescape(re.search(f'id="{id}"[^>]* (?:href|action)="([^"]*)"', page)[1])


async def go_ahead(http, page, id="go", **fields):
    """Post the form with this id, with its hidden fields."""
    form = page[page.index(f'id="{id}"') :].partition("</form>")[0]
    hidden = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', form)
    return await http.post(link(page, id), data=dict(hidden) | fields, follow_redirects=True)


def prepare(location, functions, work, ago=100):
    """Run ``work(engine)`` in virtual time, beginning some seconds ago."""
    clock = trio.testing.MockClock(autojump_threshold=0)

    async def main():
        with World(location, clock) as world:
            world.set_time(datetime.fromtimestamp(time.time() - ago, UTC))
            async with world.engine(functions) as engine:
                await work(engine)

    trio.run(main, clock=clock)
    return location


def fill(location, app=shop):
    return prepare(location, app.functions, app.fill)


@pytest.fixture
def filled(location):
    """A store of each kind with the shop's executions, and no worker."""
    return fill(location)


def fill_queue(location, count):
    """Add executions that no worker lists, tagged lot=1."""

    async def start(engine, id):
        await engine.start(id, "unlisted").tags(lot="1")

    async def start_all(engine):
        async with trio.open_nursery() as nursery:
            for n in range(count):
                nursery.start_soon(start, engine, f"queued-{n}")

    return prepare(location, [], start_all)


@pytest.fixture
def troubled(location):
    """A store of each kind with the desk's executions too, and no worker."""
    return fill(location, desk)


@pytest.fixture(scope="module")
def shop_store(tmp_path_factory):
    return fill(str(tmp_path_factory.mktemp("shop")))


@pytest.fixture
def filled_lmdb(shop_store, tmp_path):
    back_up(shop_store, copy := str(tmp_path / "store"))
    return copy
