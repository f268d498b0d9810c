"""From format 1 to 2: the holders of limits, retrying steps, and who started whom."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from .._records import keys
from .._records.execution import FINAL, Execution, encode_record
from .._records.items import Holder, decode_cleanup, decode_limiter
from .._records.journal import Called, Kind, Retried, Settled, decode_entries
from . import damage
from .interface import Transaction

_PAGE = 500


def upgrade(txn: Transaction) -> Iterator[None]:
    """Bring every execution up to date, yielding after each page of them."""
    return each_execution(txn, _upgrade)


def each_execution(
    txn: Transaction, convert: Callable[[Transaction, Execution], None]
) -> Iterator[None]:
    """Convert every execution that can be read, yielding after each page of them."""
    after = None
    while page := [(each.id, each.serial) for each in txn.executions(limit=_PAGE, after=after)]:
        for id, _ in page:
            execution = txn.execution(id)
            if execution is not None and not damage.is_stand_in(execution):
                convert(txn, execution)
        after = page[-1]
        yield


def _upgrade(txn: Transaction, execution: Execution) -> None:
    if execution.origin.parent is not None:
        execution.origin = replace(execution.origin, started_by=execution.origin.parent.id)
    if execution.origin.fork_point is not None:
        execution.origin = replace(
            execution.origin,
            forked_from=_id_of(txn, bytes.fromhex(execution.origin.fork_point.split()[0])),
        )
    if execution.status not in FINAL:
        with damage.passed_over(keys.of(execution.serial, keys.JOURNAL)):
            _upgrade_open_calls(txn, execution)
    if execution.origin.started_by or execution.origin.forked_from or execution.calls.retrying:
        txn.save(execution)


def _id_of(txn: Transaction, serial: bytes) -> str | None:
    before = (int.from_bytes(serial) - 1).to_bytes(len(serial))
    found = txn.executions(limit=1, after=("", before))
    return found[0].id if found and found[0].serial == serial else None


def _upgrade_open_calls(txn: Transaction, execution: Execution) -> None:
    retrying: set[str] = set()
    limits: dict[bytes, Called] = {}
    journal, after = keys.of(execution.serial, keys.JOURNAL), None
    while chunks := txn.scan(journal, after=after, limit=16):
        after = chunks[-1][0]
        for entry in (entry for _, chunk in chunks for entry in decode_entries(chunk)):
            if isinstance(entry, Retried):
                retrying.add(entry.id)
            elif isinstance(entry, Settled):
                retrying.discard(entry.id)
            elif isinstance(entry, Called) and entry.kind is Kind.LIMIT:
                limits[keys.reply(entry.id)] = entry
    execution.calls = replace(execution.calls, retrying=len(retrying))
    if not execution.holds.cleanups:
        return
    for key, data in txn.scan(keys.of(execution.serial, keys.CLEANUP)):
        cleanup, call = decode_cleanup(data), limits.get(key)
        if call is None or not (stored := txn.get(cleanup.limiter)):
            continue
        limiter = decode_limiter(stored)
        limiter.name = call.name
        txn.put(cleanup.limiter, encode_record(limiter))
        if cleanup.place is None:
            holder = cleanup.limiter + keys.HOLDER + execution.serial + key
            txn.put(holder, encode_record(Holder(execution.id, call.id)))
