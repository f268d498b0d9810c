"""The batcher, as the manual has it, through a failed insert and a kill -9."""

import os
import re
import signal
import sqlite3
from contextlib import closing

import pytest

import trio_durable as durable
from tests.programs import ROOT, until, worker

ROWS = range(30)
FAILS, KILLS = 4, 13


def database():
    return closing(sqlite3.connect(os.environ["ROWS"], isolation_level=None, timeout=30))


@durable.function
def insert(rows: list[int]) -> None:
    with database() as db:
        for row in {FAILS, KILLS} & set(rows):
            if db.execute("insert or ignore into mishaps values (?)", [row]).rowcount:
                if row == KILLS:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError("the database is down")
        db.executemany("insert into rows values (?)", [[row] for row in rows])


exec(
    re.search(
        r"@durable.function\nasync def batch\(.*?\n\n",
        (ROOT / "docs/patterns.md").read_text(),
        re.S,
    )[0]
)
functions = [globals()["batch"]]


@pytest.mark.slow
def test_no_row_is_lost(location, tmp_path_factory, monkeypatch):
    def send(rows):
        for row in rows:
            adding = client.with_options(reuse=True, with_message=("rows", row, str(row)))
            adding.start("rows", "batch")

    monkeypatch.setenv("ROWS", str(tmp_path_factory.mktemp("application") / "rows.db"))
    with database() as db:
        db.executescript("create table rows (n); create table mishaps (n primary key)")
    if str(location).startswith("postgres"):
        location += "&lease=2"
    with durable.connect(location) as client:
        with worker(location, f"{__name__}:functions") as first:
            send(ROWS[:9])
            until(lambda: client.status("rows") == "rejected")
            send(ROWS[9:20])
            assert first.wait(60) == -signal.SIGKILL
        send(ROWS[15:])
        with worker(location, f"{__name__}:functions"):
            client.result("rows", timeout=60)
            [failed] = client.executions(status="rejected")
            client.result(client.retry(failed.id), timeout=60)
    with database() as db:
        assert [n for (n,) in db.execute("select n from rows order by n")] == list(ROWS)
