"""Driving the transitions by hand, as workers would."""

from msgspec.structs import replace

from trio_durable._records import keys, requests
from trio_durable._records.execution import Origin, Parent, Route, Status, draft, new_token
from trio_durable._records.journal import OutcomeKind
from trio_durable._transitions import reuse
from trio_durable._transitions.append import append


def drafted(txn, id, function="flow", **fields):
    execution = draft(id, Route("default", function, 1), token=new_token(), priority=5, now=txn.now)
    for name, value in fields.items():
        if name in Origin.__struct_fields__:
            execution.origin = replace(execution.origin, **{name: value})
        else:
            setattr(execution, name, value)
    return execution


def start(txn, id, function="flow", **fields):
    reuse.start(txn, drafted(txn, id, function, **fields), b"{}", (), lambda *_: None)


def claim(txn, id):
    execution = txn.execution(id)
    execution.status, execution.owner = Status.RUNNING, "0" * 16
    execution.epoch += 1
    txn.save(execution)


def write(txn, id, *commands, entries=(), open_calls=(), exit=None):
    """Append to an execution, claiming it first if nobody has."""
    if txn.execution(id).status is not Status.RUNNING:
        claim(txn, id)
    it = txn.execution(id)
    head = id, it.token, it.epoch, it.position
    return append(
        txn, requests.Append(*head, entries, commands, {}, open_calls, len(open_calls), exit)
    )


def finish(txn, id, ending=OutcomeKind.VALUE):
    write(txn, id, exit=requests.Finish(ending, b"null"))


def start_child(txn, parent, id, call_id="0.1", function="flow", *, awaited=True):
    key = keys.reply(call_id)
    link = Parent(parent, txn.execution(parent).token, key) if awaited else None
    write(txn, parent, requests.StartChild(key, drafted(txn, id, function, parent=link), b"{}"))


def acquire(txn, id, call_id="0.1", *, n=1, fair_by=None, priority=5, name="door"):
    request = requests.Acquire(
        keys.reply(call_id), name, priority, n, fair_by=fair_by, call_id=call_id
    )
    return write(txn, id, request)


def record(world, id):
    return world.store.read(lambda reader: reader.execution(id))


def items(world, prefix):
    return world.store.read(lambda reader: reader.scan(prefix))
