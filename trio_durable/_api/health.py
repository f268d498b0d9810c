"""How an engine and its store are doing, told quickly even when the store doesn't answer."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from typing import Generic, TypeVar

import attrs
import trio

from .._errors import StoreError
from .._steps.loops import STUCK_SECONDS, stuck_seconds
from .._stores.interface import Reader, Store
from .runtime import Runtime

T = TypeVar("T")

_ANSWER_SECONDS = 1.5


@attrs.frozen
class Health:
    """What `Engine.health` found."""

    ok: bool
    """Whether there are no problems."""

    problems: list[str]
    """A sentence for each."""


async def health_of(runtime: Runtime) -> Health:
    """Ask the store, and look at the event loops."""
    problems = ["The engine is stopping."] if runtime.stopping else await _store_problems(runtime)
    if (seconds := stuck_seconds()) >= STUCK_SECONDS:
        problems.append(f"An event loop has been stuck for {seconds:.0f} s; the log has its stack.")
    return Health(not problems, problems)


async def _store_problems(runtime: Runtime) -> list[str]:
    batcher, worker = runtime.batcher, runtime.worker
    try:
        with trio.fail_after(_ANSWER_SECONDS):
            await batcher.peek(lambda reader: reader.counts())
            # It stores nothing, but waits behind whatever holds real writes up.
            await batcher.write(lambda txn: None)
    except trio.TooSlowError:
        return [f"The store gave no answer within {_ANSWER_SECONDS} s."]
    except StoreError as error:
        return [f"The store failed: {str(error).rstrip('.')}."]
    except trio.ClosedResourceError:
        return ["The engine is stopping."]
    if worker is not None and batcher.store.tenure(worker.name) is None:
        return ["The worker's lease may have lapsed, so it starts no steps."]
    return []


class Gauge(Generic[T]):
    """One query for metrics. Any thread may read it, and it needs none of the engine's loops."""

    def __init__(self, store: Store, query: Callable[[Reader], T]) -> None:
        self.store = store
        self._query = query
        # Never held while a database is asked. It is held while a local store is read, so that
        # the store isn't closed under the read.
        self._lock = threading.Lock()
        self._closed = False
        # The latest query, and when it began. While it is unanswered no other is made.
        self._answer: Future[T] | None = None
        self._asked_at = 0.0

    def read(self, seconds: float) -> T | None:
        """The answer, or None if the store fails, or hasn't given it so long after being asked."""
        with self._lock:
            if self._closed:
                return None
            if (answer := self._answer) is None or answer.done():
                answer = self._answer = Future()
                self._asked_at = monotonic()
                if self.store.local:
                    self._ask(answer)
                else:
                    name = "trio-durable metrics"
                    threading.Thread(
                        target=self._ask, args=[answer], name=name, daemon=True
                    ).start()
        try:
            return answer.result(self._asked_at + seconds - monotonic())
        except (StoreError, TimeoutError):
            return None

    def _ask(self, answer: Future[T]) -> None:
        try:
            answer.set_result(self.store.read(self._query))
        except Exception as error:
            answer.set_exception(error)

    def close(self) -> None:
        """The store is about to close."""
        with self._lock:
            self._closed = True
