"""The upgrades fill in what earlier formats didn't store."""

from msgspec.structs import replace

from trio_durable._records import keys
from trio_durable._records.execution import Status, encode_record
from trio_durable._records.items import Cleanup, Limiter, LimiterWaiter
from trio_durable._records.journal import Called, Kind, OutcomeKind, Retried
from trio_durable._stores import format2, format3
from trio_durable._transitions import basics, limiters, signals
from trio_durable._transitions.find import Filter, find
from trio_durable._transitions.rerun import fork

from .support import acquire, finish, start, start_child, write

DOOR = keys.LIMIT + keys.digest("door")
KEY = keys.reply("0.1")


def store_as_format_1(txn):
    for id in ("holder", "waiter"):
        start(txn, id, id)
        write(txn, id, entries=[Called(0, "0.1", Kind.LIMIT, "door", b'{"n":1}')])
    place = b"\5" + keys.number(txn.tickets.take(txn.now)) + txn.tickets.salt
    basics.add_cleanup(txn, txn.execution("holder"), KEY, Cleanup(limiter=DOOR))
    basics.add_cleanup(txn, txn.execution("waiter"), KEY, Cleanup(limiter=DOOR, place=place))
    txn.put(DOOR + keys.QUEUE + place, encode_record(LimiterWaiter("waiter", KEY, 1)))
    txn.put(DOOR, encode_record(Limiter(1, None, [int(n == 5) for n in range(11)], used=1)))
    start_child(txn, "holder", "child", "0.2")
    step = Called(0, "0.1", Kind.STEP, "charge", b"{}")
    write(txn, "child", entries=[step, Retried(0, "0.1", 1, 1, b"{}", 9)])
    fork(txn, "child", "fork", "0.1", b"token")
    for id in ("child", "fork"):
        it = txn.execution(id)
        origin = replace(it.origin, started_by=None, forked_from=None)
        txn.save(replace(it, origin=origin, calls=replace(it.calls, retrying=0)))
    txn.clear(keys.INDEX)


def test_old_executions_are_listed_and_old_waiters_keep_their_place(world):
    def check(txn):
        def ids(**filters):
            return [each.id for each in find(txn, Filter(**filters))]

        assert ids(function="flow") == ["child", "fork"] and ids(retrying=True) == ["child"]
        assert ids(roots=True) == ["holder", "waiter", "fork"]
        assert txn.execution("child").origin.started_by == "holder"
        assert txn.execution("fork").origin.forked_from == "child"
        assert limiters.in_use(txn) == [("door", 1, None, 1, 1, ["holder"], ["waiter"])]
        start(txn, "new")
        acquire(txn, "new", fair_by="tenant")
        for id, following in [("holder", "waiter"), ("waiter", "new")]:
            finish(txn, id)
            assert limiters.usage(txn, "door").holders == [following]

    world.store.write(store_as_format_1)
    world.store.write(lambda txn: list(format2.upgrade(txn)))
    world.store.write(lambda txn: list(format3.upgrade(txn)))
    world.store.write(check)


def test_format_2s_turns_go_on_behind_those_of_format_1(world):
    def store(txn):
        first_turn = txn.tickets.take(txn.now)
        tickets = [keys.number(txn.tickets.take(txn.now)) + txn.tickets.salt for _ in range(3)]
        places = [*tickets[:2], keys.number(first_turn) + tickets[2]]
        start(txn, "holder")
        basics.add_cleanup(txn, txn.execution("holder"), KEY, Cleanup(limiter=DOOR))
        for id, place in zip("abc", [b"\5" + each for each in places], strict=True):
            start(txn, id)
            basics.add_cleanup(txn, txn.execution(id), KEY, Cleanup(limiter=DOOR, place=place))
            txn.put(DOOR + keys.QUEUE + place, encode_record(LimiterWaiter(id, KEY, 1)))
        waiting = [3 * (n == 5) for n in range(11)]
        record = [1, None, waiting, 1, 0, 0, None, 0, "door", {}, {5: first_turn}, first_turn, b""]
        txn.put(DOOR, encode_record(record))

    def check(txn):
        start(txn, "d")
        acquire(txn, "d")
        finish(txn, "b")
        for id, following in [("holder", "a"), ("a", "c"), ("c", "d")]:
            finish(txn, id)
            assert limiters.usage(txn, "door").holders == [following]

    world.store.write(store)
    world.store.write(lambda txn: list(format3.upgrade(txn)))
    world.store.write(check)


def test_old_messages_get_their_topics_and_replaced_failures_are_relisted(world):
    def store(txn):
        start(txn, "reader")
        write(txn, "reader", entries=[Called(0, "0.1", Kind.RECEIVE, "known", b"{}")])
        it = txn.execution("reader")
        it.mail = replace(it.mail, messages=2)
        txn.save(it)
        for number, topic in enumerate(["known", "unknown"], 1):
            key = keys.of(it.serial, keys.mailbox(topic) + keys.number(number))
            txn.put(key, encode_record([0, 0, b"1"]))
        start(txn, "rows")
        finish(txn, "rows", OutcomeKind.TIMED_OUT)
        old = txn.execution("rows")
        txn.put(keys.of(old.serial, keys.REPLACED), encode_record(old))
        basics.remove_from_lists(txn, old)
        txn.remove(old)

    def check(txn):
        topics = signals.unread(txn, txn.execution("reader"))
        assert list(topics) == [f"#{keys.digest('unknown').hex()}", "known"]
        [failed] = find(txn, Filter(function="flow", status=Status.REJECTED))
        assert failed.own_id == "rows" and failed.id.startswith("rows~")

    world.store.write(store)
    world.store.write(lambda txn: list(format3.upgrade(txn)))
    world.store.write(check)
