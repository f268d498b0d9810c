"""Real kills on both sides of each commit in the application's database."""

import os
import signal
import sqlite3
import sys
import traceback

import pytest
import trio

import trio_durable as durable
from tests.programs import running

from .support import KEY, collect, eventually, result_of
from .victim import paying

pytestmark = [pytest.mark.slow]
both_sides = pytest.mark.parametrize("moment", ["before", "after"])


def with_short_lease(store):
    return f"{store}&lease=1" if store.startswith("postgres") else store


def kill(app, store, role, moment):
    arguments = app.url, with_short_lease(store), role, moment
    with running(sys.executable, "-m", "tests.sql.victim", *arguments) as victim:
        assert victim.wait(100) == -signal.SIGKILL, victim.stdout.read()
    return victim.pid


def reopen(store, fn, db):
    return durable.open_engine(store, [fn], dependencies=[db], keys=[KEY])


@both_sides
async def test_a_step_takes_effect_once(app, store, moment):
    victim = kill(app, store, "step", moment)
    assert len(app.ledger()) == (moment == "after")
    async with reopen(store, paying(app.is_async), app.db) as engine:
        winner = victim if moment == "after" else os.getpid()
        assert await result_of(engine, "one") == winner
    assert app.ledger() == [str(winner)]


@both_sides
async def test_the_outbox_follows_the_applications_commit(app, store, moment):
    kill(app, store, "application", moment)
    committed = moment == "after"
    app.commit((app.db.start, "last", collect, 0))
    async with reopen(store, collect, app.db) as engine:
        await result_of(engine, "last")
        assert [each.id async for each in engine.executions()] == ["one"] * committed + ["last"]
    assert app.ledger() == ["ordered"] * committed


@both_sides
async def test_a_row_is_carried_out_once(app, store, moment):
    db = app.db
    app.commit((db.start, "one", collect, 3), *[(db.send, "one", "numbers", n) for n in (1, 2)])
    kill(app, store, "relay", moment)
    assert app.count("outbox") == (3 if moment == "before" else 0)
    async with reopen(store, collect, db) as engine:
        await eventually(lambda: app.count("outbox") == 0)
        await engine.send("one", "numbers", 3)
        assert await result_of(engine, "one") == [1, 2, 3]


async def test_a_rerun_waits_for_a_database_that_is_still_down(sqlite_app, location, tmp_path):
    app = sqlite_app
    victim = kill(app, location, "step", "after")
    refused_steps, is_up = [], trio.Event()

    def connect():
        if not is_up.is_set():
            refused_steps.append(
                any(frame.name == "try_once" for frame in traceback.extract_stack())
            )
            raise sqlite3.OperationalError("unable to open database file")
        return sqlite3.connect(tmp_path / "app.db", check_same_thread=False)

    async with reopen(location, paying(False), app.database(creator=connect)) as engine:
        await eventually(lambda: sum(refused_steps) > 1)
        is_up.set()
        assert await result_of(engine, "one") == victim
