"""The thread that notices dead workers, and mends this process's locks and FIFO."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..._errors import StoreError
from ..interface import ORPHANS
from .presence import WORKERS, Presence
from .topics import Inbox, sweep

_logger = logging.getLogger("trio_durable")

_WATCH_SECONDS = 0.15


class Watcher:
    """Calls back, one call at a time, with the topics of other processes and with `ORPHANS`."""

    def __init__(
        self,
        store: Path,
        presence: Presence,
        has_orphans: Callable[[], bool],
        callback: Callable[[set[int]], None],
    ) -> None:
        self._store = store
        self._presence = presence
        self._has_orphans = has_orphans
        self._callback = callback
        self._calling = threading.Lock()
        self._stopped = threading.Event()
        self._workers = presence.others(WORKERS)
        self._inbox = Inbox(store, presence, self._deliver)
        self._thread = threading.Thread(
            target=self._watch, name="trio-durable watcher", daemon=True
        )
        self._thread.start()

    def stop(self, seconds: float) -> None:
        """Call back no more, and wait that long for each thread."""
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join(seconds)
        self._inbox.close(seconds)

    def _watch(self) -> None:
        while not self._stopped.wait(_WATCH_SECONDS):
            self._presence.repair()
            self._inbox.repair()
            # A store that can't be read says so to whoever uses it next.
            with suppress(StoreError, OSError):
                before, self._workers = self._workers, self._presence.others(WORKERS)
                if before - self._workers or self._has_orphans():
                    sweep(self._store, self._presence)
                    self._deliver({ORPHANS})

    def _deliver(self, topics: set[int]) -> None:
        with self._calling:
            try:
                if not self._stopped.is_set():
                    self._callback(topics)
            except Exception:
                _logger.exception("A listener of the store at %s failed", self._store)
