"""Who holds a limit's permits, and who waits for them."""

from itertools import chain, islice
from typing import NamedTuple

from .._records import keys
from .._records.execution import Execution
from .._records.items import Holder, decode_holder, decode_limiter, decode_limiter_waiter
from .._records.requests import Acquire
from .._stores.damage import load, load_all
from .._stores.interface import Reader, Transaction
from ..scheduling._policy import PRIORITIES
from . import limiters


class LimitUsage(NamedTuple):
    """A limit or, with ``per``, a throttle, which has no holders."""

    name: str
    capacity: float
    per: float | None
    used: float
    waiting: int
    # The ids of the first few, once for each permit or place. Higher priorities wait in front.
    holders: list[str]
    waiters: list[str]


def usage(reader: Reader, name: str, most: int = 20) -> LimitUsage | None:
    """The limit with this name, if it is in use, with up to ``most`` holders and waiters."""
    return _usage(reader, keys.LIMIT + keys.digest(name), most)


def in_use(reader: Reader, limit: int = 100, most: int = 20) -> list[LimitUsage]:
    """Up to ``limit`` of the limits and throttles that are in use, sorted by name."""
    found = chain(limiters.in_use(reader, keys.LIMIT), limiters.in_use(reader, keys.RATE))
    usages = (_usage(reader, key, most) for key in islice(found, limit))
    return sorted(filter(None, usages), key=lambda each: each.name)


def _usage(reader: Reader, key: bytes, most: int) -> LimitUsage | None:
    limiter = load(reader, key, decode_limiter)
    if limiter is None:
        return None
    waiters: list[str] = []
    for priority in sorted(PRIORITIES, reverse=True):
        if limiter.waiting[priority] and (room := most - len(waiters)):
            queue = key + keys.QUEUE + bytes([priority])
            places = load_all(reader, queue, decode_limiter_waiter, limit=room)
            waiters += [waiter.id for _, waiter in places if waiter]
    holders = [holder.id for holder in _holders(reader, key, most)]
    waiting = sum(limiter.waiting)
    return LimitUsage(
        limiter.name, limiter.capacity, limiter.per, limiter.used, waiting, holders, waiters
    )


def _holders(reader: Reader, key: bytes, most: int | None) -> list[Holder]:
    found = load_all(reader, key + keys.HOLDER, decode_holder, limit=most)
    return [holder for _, holder in found if holder]


def holders_that_wait(txn: Transaction, execution: Execution, request: Acquire) -> list[str]:
    """The holders of a limit that this request waits for, if they all may be waiting for it.

    That is so if each is the execution itself or an ancestor that awaits it. Branches that only
    queue behind their siblings don't count, because those give their permits back.
    """
    if execution.origin.parent is None and execution.holds.cleanups < 2:
        return []
    key = keys.LIMIT + keys.digest(request.name)
    line = _line_of(txn, execution)
    if not any(holder.id in line for holder in _holders(txn, key, 1)):
        return []
    cleanup = limiters.find_cleanup(txn, execution, request.key)
    if cleanup is None or cleanup.place is None:
        return []
    holders = _holders(txn, key, None)
    if all(holder.id in line for holder in holders) and any(
        holder.id != execution.id or _encloses(holder.call_id, request.call_id)
        for holder in holders
    ):
        return sorted({holder.id for holder in holders})
    return []


def _line_of(txn: Transaction, execution: Execution) -> set[str]:
    """The ids of an execution and of the ancestors that await it."""
    line = {execution.id}
    while (link := execution.origin.parent) and link.id not in line:
        parent = txn.execution(link.id)
        if parent is None or parent.token != link.token:
            break
        line.add(parent.id)
        execution = parent
    return line


def _encloses(holder: str, waiter: str) -> bool:
    """Whether one call was made later in another's branch, or in a branch that it then started."""
    if not holder or not waiter:
        return True
    branch, _, number = holder.rpartition(".")
    if not waiter.startswith(branch + "."):
        return False
    return int(waiter[len(branch) + 1 :].partition(".")[0]) > int(number)
