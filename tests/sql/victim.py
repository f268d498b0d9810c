"""A process that kills itself at one side of one commit. Usage: URL STORE ROLE MOMENT."""

import os
import signal
import sys

import sqlalchemy as sa
import trio
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import trio_durable as durable
from tests.sql.support import KEY, collect, make_engine, note, step_for, workflow_of
from trio_durable import sql
from trio_durable._steps.loops import run_on_asyncio


def paying(is_async):
    def pay(session: Session) -> int:
        note(session, str(os.getpid()))
        return os.getpid()

    return workflow_of(step_for(is_async, pay))


def die_at_commit(engine, statement, moment):
    """Die just before or just after the driver commits the transaction that has a statement."""
    engine = getattr(engine, "sync_engine", engine)
    commit, doomed = engine.dialect.do_commit, []

    @sa.event.listens_for(engine, "before_cursor_execute")
    def _(connection, cursor, text, *rest):
        if text.startswith(statement):
            doomed.append(connection.connection.dbapi_connection)

    def do_commit(connection):
        is_doomed = connection.dbapi_connection in doomed
        if not is_doomed or moment == "after":
            commit(connection)
        if is_doomed:
            os.kill(os.getpid(), signal.SIGKILL)

    engine.dialect.do_commit = do_commit


def request(db, session):
    note(session, "ordered")
    db.start(session, "one", collect, 3)
    db.send(session, "one", "numbers", 1)
    db.send(session, "one", "numbers", 2)
    session.commit()


async def main(url, store, role, moment):
    engine = make_engine(url)
    db, flow = sql.Database(engine, keys=[KEY]), paying(engine.dialect.is_async)
    statement = {"relay": "DELETE FROM durable_outbox"}.get(role, "INSERT INTO ledger")
    die_at_commit(engine, statement, moment)
    if role == "application" and engine.dialect.is_async:
        await run_on_asyncio(lambda: AsyncSession(engine).run_sync(lambda it: request(db, it)))
    elif role == "application":
        request(db, Session(engine))
    async with durable.open_engine(store, [flow], dependencies=[db], keys=[KEY]) as running:
        if role == "step":
            await running.start("one", flow)
        await trio.sleep(100)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
