"""What a page reads must not grow with the history or the store."""

import re
from datetime import UTC, datetime

import pytest
import trio

import trio_durable as durable
from tests import shop
from tests.benchmarks.listing import filled
from trio_durable._inspect import history
from trio_durable._stores.postgres.reader import PostgresReader
from trio_durable._transitions import queries

from .conftest import browser_of, link


@pytest.fixture
def entries_read(monkeypatch):
    """Every journal entry that is read, with limits that a short history exceeds."""
    read, stored_entries = [], queries.stored_entries

    def counting(*arguments):
        for each in stored_entries(*arguments):
            read.append(each)
            yield each

    monkeypatch.setattr(queries, "stored_entries", counting)
    monkeypatch.setattr(history, "REACH_ENTRIES", 500)
    return read


@durable.function
async def busy(ctx: durable.Context, calls: int) -> None:
    try:
        await ctx.run(shop.fail, "the needle")
    except ValueError:
        await ctx.gather(*(ctx.run(shop.echo, n) for n in range(10)))
    for _ in range(calls // 100):
        await ctx.gather(*(ctx.run(shop.echo, n) for n in range(100)))


@durable.function
async def wrapped(ctx: durable.Context, calls: int) -> None:
    await ctx.run(busy, calls)


@durable.function
async def watchful(ctx: durable.Context, calls: int) -> None:
    await ctx.gather(ctx.promise("stop", bool), ctx.run(busy, calls))


@durable.function(retry=durable.Retry(on=OSError, attempts=1000, initial=0))
async def ring(info: durable.Info, times: int) -> None:
    if info.attempt <= times:
        raise OSError(f"no answer to ring {info.attempt}")


async def test_no_view_of_a_long_history_reads_all_of_it(world, entries_read):
    async with world.engine([wrapped]) as engine, browser_of(engine) as http:
        await engine.run("long", wrapped, 1500)
        entries_read.clear()
        first = (await http.get("/execution?id=long&before=400")).text
        assert len(entries_read) < 1500
        # The sub-workflow's end is out of reach, and mustn't be taken for one that never came.
        assert "see later calls" in first and "cancelled" not in first

        address = "/execution?id=long&failed=on"
        while True:
            entries_read.clear()
            page = (await http.get(address)).text
            assert len(entries_read) < 1500 and "None has failed." not in page
            if "the needle" in page:
                break
            address = link(page, "earlier-calls")


@pytest.mark.slow
async def test_a_step_that_keeps_failing_shows_its_latest_errors(world, monkeypatch):
    monkeypatch.setattr(history, "REACH_ENTRIES", 10)
    async with world.engine([ring]) as engine, browser_of(engine) as http:
        await engine.run("it", ring, 420)
        page = (await http.get("/execution?id=it")).text
    numbered = re.findall(r'<li [^>]*value="(\d+)">.*?ring (\d+)', page, re.DOTALL)
    assert numbered[-1] == ("420", "420") and all(n == ring for n, ring in numbered)
    assert int(numbered[0][0]) > 1 and "earlier attempts" in page


async def test_the_check_of_an_open_wait_reads_no_history(world, entries_read):
    async with world.engine([watchful]) as engine:
        await engine.start("it", watchful, 1000)
        await trio.sleep(60)
        async with browser_of(engine) as http:
            entries_read.clear()
            done = await http.post(
                "/execution?id=it&action=resolve&name=stop", data={"value": "true", "key": "k"}
            )
        assert "unchecked" not in done.headers["location"] and len(entries_read) < 100


async def test_schedules_come_in_pages(world, monkeypatch):
    monkeypatch.setattr("trio_durable._web.pages._PAGE", 2)
    monkeypatch.setattr("trio_durable._web.pages._SCHEDULES_EXAMINED", 2)
    async with world.engine() as engine, browser_of(engine) as http:
        for name in "abc":
            await engine.schedule(f"every-{name}", "0 0 1 1 *", shop.echo, 1)
        first = (await http.get("/schedules")).text
        assert "every-b" in first and "every-c" not in first
        second = (await http.get(link(first, "next"))).text
        [pause] = re.findall(r'action="([^"]*action=pause[^"]*)"', second)
        paused = await http.post(pause.replace("&amp;", "&"), follow_redirects=True)
        assert ">paused<" in paused.text and "every-a" not in paused.text

        world.set_time(datetime(2040, 1, 1, tzinfo=UTC))
        attention = (await http.get("/")).text
        assert "Only the first 2" in attention and "No worker is up" in attention
        assert 'href="./schedules?after=every-a"><bdi>every-b' in attention


async def test_a_search_makes_no_round_trip_for_each_record(postgres_url, monkeypatch):
    trips, run = [], PostgresReader.run
    monkeypatch.setattr(PostgresReader, "run", lambda *it: trips.append(it) or run(*it))
    async with durable.open_engine(filled(postgres_url, 400)) as engine, browser_of(engine) as http:
        for search in ("function=common", "finished_since=1d", "target=default&order=oldest"):
            trips.clear()
            assert "<bdi>n" in (await http.get(f"/executions?{search}")).text
            assert len(trips) < 100
