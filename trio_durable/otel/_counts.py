"""Counting the executions in the open stores, without letting a slow database hold anything up."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future

import trio
from opentelemetry import metrics

from .._errors import StoreError
from .._portal import running_asyncio_loop
from .._records.execution import Status
from .._stores.interface import Reader, Store

# How long a collection waits for a database. An application that serves its own metrics page
# collects on its event loop, where only the time of a healthy query can be spared.
_WAIT_SECONDS = 2.0
_WAIT_SECONDS_ON_A_LOOP = 0.25

# Engines take this lock on their event loop, so it is never held while a database is asked. It is
# held while a local store is read, which takes microseconds, so that none closes under the read.
_lock = threading.Lock()
# A store is here once for each engine that has it open.
_stores: list[Store] = []
# The databases that have yet to answer. None is asked again meanwhile, or threads would pile up.
_asked: set[Store] = set()


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _stores.clear()
    _asked.clear()


os.register_at_fork(after_in_child=_forget_parent)


def watch(store: Store) -> None:
    """Count this store's executions, until `forget`."""
    with _lock:
        _stores.append(store)


def forget(store: Store) -> None:
    """The store is about to close."""
    with _lock, contextlib.suppress(ValueError):  # A forked child has forgotten it already.
        _stores.remove(store)


def count_executions(options: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    """The gauge's callback. If a store doesn't answer it reports nothing, not too low a sum."""
    on_a_loop = trio.lowlevel.in_trio_run() or running_asyncio_loop() is not None
    wait = _WAIT_SECONDS_ON_A_LOOP if on_a_loop else _WAIT_SECONDS
    deadline = time.monotonic() + min(wait, options.timeout_millis / 2000)
    total: Counter[Status] = Counter()
    try:
        with _lock:
            stores = set(_stores)
            if not stores or stores & _asked:
                return []
            answers = [_ask(store) for store in stores]
        for answer in answers:
            total.update(answer.result(deadline - time.monotonic()))
    except (StoreError, TimeoutError):
        return []
    return [metrics.Observation(total[each], {"durable.status": each.value}) for each in Status]


def _counts(reader: Reader) -> dict[Status, int]:
    return reader.counts()


def _ask(store: Store) -> Future[dict[Status, int]]:
    answer: Future[dict[Status, int]] = Future()

    def read() -> None:
        try:
            try:
                counts = store.read(_counts)
            finally:
                with _lock:
                    _asked.discard(store)
        except Exception as error:
            answer.set_exception(error)
        else:
            answer.set_result(counts)

    if store.local:
        answer.set_result(store.read(_counts))
    else:
        threading.Thread(target=read, name="trio-durable metrics", daemon=True).start()
        _asked.add(store)
    return answer
