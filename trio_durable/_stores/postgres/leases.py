"""What a process can prove, with no round trip, about the leases of its own workers."""

import threading
import time
from collections.abc import Collection
from typing import NamedTuple

# The server's clock runs on while this host sleeps, so ours must too. Linux has a clock of its own
# for that, and on macOS CLOCK_MONOTONIC does it.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
# The part of a term that we rely on, which allows for clocks that run at different rates.
_TRUSTED = 0.99


def lease_clock() -> float:
    """Seconds on a clock that never goes back, and counts system sleep."""
    return time.clock_gettime(_CLOCK)


class _Lease(NamedTuple):
    tenure: int
    good_until: float


class Leases:
    """The leases that one open store renews.

    The server stamps a renewal after it was sent, so a lease is good for a term from the sending.
    Others see a renewal only once it has committed, so it continues a tenure only if its answer
    came while the previous one was still good. Otherwise the worker may have looked dead between.
    """

    def __init__(self, term: float) -> None:
        self._good_for = term * _TRUSTED
        # Replaced whole and never changed in place, so that reading it needs no lock.
        self._leases: dict[str, _Lease] = {}
        self._changing = threading.Lock()

    def workers(self) -> list[str]:
        """The workers to renew, in the order in which their rows are locked."""
        return sorted(self._leases)

    def tenure(self, worker: str) -> int | None:
        """See `Store.tenure`."""
        lease = self._leases.get(worker)
        return lease.tenure if lease and lease_clock() < lease.good_until else None

    def add(self, worker: str, sent_at: float) -> None:
        """Note a worker's first lease."""
        with self._changing:
            self._leases = self._leases | {worker: _Lease(1, sent_at + self._good_for)}

    def remove(self, worker: str) -> None:
        """Stop vouching for a worker."""
        with self._changing:
            self._leases = {name: each for name, each in self._leases.items() if name != worker}

    def renewed(self, workers: Collection[str], sent_at: float) -> bool:
        """Note a renewal that has committed, and say whether it came too late for any lease."""
        with self._changing:
            answered_at = lease_clock()
            leases = dict(self._leases)
            any_lapsed = False
            for worker in leases.keys() & workers:
                tenure, good_until = leases[worker]
                if answered_at >= good_until:
                    tenure, any_lapsed = tenure + 1, True
                leases[worker] = _Lease(tenure, sent_at + self._good_for)
            self._leases = leases
        return any_lapsed
