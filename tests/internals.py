"""The engine's inside, as tests of its behaviour reach it. When that moves, only this changes."""

from trio_durable._api.engine import inspector_of, runtime_of
from trio_durable._api.runtime import open_runtime
from trio_durable._commit.writer import Writer
from trio_durable._core.run import Run
from trio_durable._stores.interface import ORPHANS, WORK, CommitInDoubt, Unavailable
from trio_durable._stores.lmdb import LmdbStore
from trio_durable._stores.location import is_url, open_store
from trio_durable._transitions import lifecycle
from trio_durable.testing._engine import options_for_tests

__all__ = [
    "ORPHANS",
    "WORK",
    "CommitInDoubt",
    "LmdbStore",
    "Run",
    "Unavailable",
    "Writer",
    "inspector_of",
    "is_url",
    "open_runtime",
    "open_store",
    "options_for_tests",
    "runtime_of",
]


def claims(engine):
    """The executions that an engine has in memory, by id."""
    return runtime_of(engine).worker.claims


def run_of(ctx):
    return ctx._workflow.run


def take_from_owner(store, id):
    """Queue a running execution, as a worker does that takes its owner for dead."""
    store.write(lambda txn: lifecycle.release(txn, txn.execution(id), crashed=False))
