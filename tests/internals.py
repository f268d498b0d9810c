"""The engine's inside, as tests of its behaviour reach it. When that moves, only this changes."""

from trio_durable._api.engine import inspector_of, runtime_of
from trio_durable._api.runtime import open_runtime
from trio_durable._commit import batcher
from trio_durable._commit.writer import Writer
from trio_durable._core.run import Run
from trio_durable._functions.retry import delay_after
from trio_durable._inspect.views import objection, stored_schedules
from trio_durable._records import keys
from trio_durable._records.items import decode_handlers
from trio_durable._steps import attempt
from trio_durable._steps.step import Step
from trio_durable._stores.interface import ORPHANS, WORK, CommitInDoubt, Unavailable
from trio_durable._stores.lmdb import LmdbStore
from trio_durable._stores.location import is_url, open_store
from trio_durable._transitions import asks, held, lifecycle, queries, signals
from trio_durable._values import Expectation
from trio_durable._worker.options import Options
from trio_durable.testing._engine import options_for_tests

__all__ = [
    "ORPHANS",
    "WORK",
    "CommitInDoubt",
    "Expectation",
    "LmdbStore",
    "Options",
    "Run",
    "Step",
    "Unavailable",
    "Writer",
    "asks",
    "attempt",
    "batcher",
    "decode_handlers",
    "delay_after",
    "held",
    "inspector_of",
    "is_url",
    "keys",
    "objection",
    "open_runtime",
    "open_store",
    "options_for_tests",
    "queries",
    "runtime_of",
    "signals",
    "stored_schedules",
]


def claims(engine):
    """The executions that an engine has in memory, by id."""
    return runtime_of(engine).worker.claims


def run_of(ctx):
    return ctx._workflow.run


def take_from_owner(store, id):
    """Queue a running execution, as a worker does that takes its owner for dead."""
    store.write(lambda txn: lifecycle.release(txn, txn.execution(id), crashed=False))
