"""The bound on one call's waiting. Every wait for the server goes through it."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from ..._errors import StoreError

T = TypeVar("T")

_logger = logging.getLogger("trio_durable")

# A wait is cut into slices, between which it sees that the store has been closed.
_SLICE = 0.25
# Parts of the whole timeout. One connection may not use it all up, since a new one may work.
_SILENCE = 2 / 3
_WARN_AFTER = 1 / 6
# An attempt that is getting answers goes on when the time is up, while each comes this soon.
_PROMPT_ANSWER = 2.0


class Timeout:
    """The seconds that one call may spend waiting.

    Only waiting counts, so a process that was busy or frozen has its time left. Until the first
    failure each answer restores the whole time, so a long job that makes progress isn't cut short.
    After it nothing does, or attempts that keep failing halfway would go on for ever.
    """

    def __init__(self, seconds: float, closing: threading.Event, *, warn: bool = False) -> None:
        self.seconds = self._usual = seconds
        self.waited = 0.0
        self._closing = closing
        self._warn_at = seconds * _WARN_AFTER if warn else math.inf
        self._failure: StoreError | None = None
        self._answering = False

    def extend(self, seconds: float) -> None:
        """Allow this much more than usual, however often it is asked."""
        self.seconds = self._usual + seconds

    def failed(self, failure: StoreError) -> None:
        """Note that an attempt has failed."""
        self._failure, self._answering = failure, False

    def wait(self, ready: Callable[[float], object], limit: float | None = None) -> bool:
        """Call ``ready(seconds)`` until it is true, for ``limit`` or else the time left."""
        left = self.seconds - self.waited if limit is None else limit
        while True:
            if self._closing.is_set():
                raise closed()
            began = time.monotonic()
            is_ready = ready(max(0.0, min(left, _SLICE)))
            # A slice that took far longer means that this process was stopped meanwhile.
            elapsed = min(time.monotonic() - began, _SLICE * 4)
            self.waited += elapsed
            left -= elapsed
            if self.waited >= self._warn_at:
                self._warn()
            if is_ready or left <= 0:
                return bool(is_ready)

    def wait_for_answer(self, ready: Callable[[float], object]) -> None:
        """Wait on a connection, and raise `TimeoutError` if it should be given up."""
        limit = max(self.seconds - self.waited, _PROMPT_ANSWER if self._answering else 0)
        limit = min(limit, self._usual * _SILENCE)
        if not self.wait(ready, limit):
            raise TimeoutError("the server didn't answer")
        self._answering = True
        if self._failure is None:
            self.waited = 0.0

    def call(self, work: Callable[[], T], discard: Callable[[T], object] = lambda _: None) -> T:
        """Run work that can't be interrupted on a thread, and abandon it if the time runs out."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="trio_durable connect", daemon=True).start()
        try:
            if not self.wait(lambda seconds: wait([future], seconds).done):
                raise TimeoutError("the server didn't answer")
        except BaseException:
            future.add_done_callback(lambda done: done.exception() or discard(done.result()))
            raise
        return future.result()

    def _warn(self) -> None:
        self._warn_at = math.inf
        _logger.warning(
            "A call has waited %.0f s for PostgreSQL, and gives up after %g s. %s",
            self.waited,
            self.seconds,
            self._failure or "The server hasn't answered it.",
        )


def closed() -> StoreError:
    """The error for any use of a closed store."""
    return StoreError("The PostgreSQL store is closed.")
