"""Tags, and the filters of a listing."""

import random

import pytest

from trio_durable import LimitExceeded
from trio_durable._records import keys, requests
from trio_durable._records.execution import Status
from trio_durable._records.indexes import check_tags
from trio_durable._records.items import decode_signal
from trio_durable._records.journal import Called, Kind, OutcomeKind, Retried, Settled
from trio_durable._transitions import lifecycle, queries
from trio_durable._transitions.find import Filter, count, find
from trio_durable._transitions.purge import purge
from trio_durable._transitions.rerun import fork

from .support import finish, items, record, start, start_child, write

ODD = ["a", "", "a=b", "'; DROP TABLE items; --", "%_\\", "ünï😀", "\x1b[2J\n"]
STEP = Called(0, "0.1", Kind.STEP, "charge", b"{}")


def ids(world, **filters):
    return [each.id for each in world.store.read(lambda reader: find(reader, Filter(**filters)))]


def pages(reader, filter, size, newest_first):
    found, after = [], None
    while page := find(reader, filter, after, size, newest_first):
        assert len(page) <= size
        found += [each.id for each in page]
        after = page[-1].id, page[-1].serial
    return found


def test_every_mix_of_filters_agrees_with_a_plain_search(world):
    dice, facts, began = random.Random(1), [], world.now()
    world.store.write(lambda txn: start(txn, "root", "other"))
    facts.append(("root", "other", {}, True, False, began))

    def fill(txn, minute):
        dice, added = random.Random(minute), []
        for n in range(20):
            id, function = f"{dice.choice('abé')}{minute}-{n}", dice.choice("fgh")
            tags = {name: dice.choice(ODD[:3]) for name in dice.sample("xy", dice.randrange(3))}
            if root := dice.random() < 0.6:
                start(txn, id, function, tags=tags)
            else:
                start_child(txn, "root", id, f"0.{minute}.{n}", function)
                write(txn, id, requests.Tag(b"r", tags))
            if retrying := dice.random() < 0.2:
                write(txn, id, entries=[STEP, Retried(0, "0.1", 1, 1, b"{}", 9)])
            elif dice.random() < 0.6:
                finish(txn, id, dice.choice(list(OutcomeKind)))
            added.append((id, function, tags, root, retrying, began + minute * 60))
        return added

    for minute in range(1, 6):
        world.clock.jump(60)
        facts += world.store.write(lambda txn, minute=minute: fill(txn, minute))
    status = {each.id: each.status for each in world.store.read(lambda r: r.executions(limit=999))}
    matched = 0
    for _ in range(120):
        choices = {
            "status": dice.choice([Status.RESOLVED, Status.REJECTED, Status.RUNNING]),
            "function": dice.choice("fghz"),
            "prefix": dice.choice(["a", "é", "b3"]),
            "tags": {name: dice.choice(ODD[:3]) for name in "xy"[: dice.randrange(1, 3)]},
            "since": began + 60 * dice.randrange(4),
            "until": began + 60 * dice.randrange(2, 7),
            "roots": True,
            "retrying": True,
        }
        it = Filter(**dict(dice.sample(list(choices.items()), dice.randrange(4))))
        expected = [
            id
            for id, function, tags, root, retrying, at in facts
            if it.status in (None, status[id])
            and it.function in (None, function)
            and id.startswith(it.prefix)
            and all(tags.get(name) == value for name, value in it.tags.items())
            and (it.since or 0) <= at < (it.until or at + 1)
            and root >= it.roots
            and retrying >= it.retrying
        ]
        expected = sorted(expected, key=str.encode) if it.prefix else expected
        size, backwards = dice.choice([3, 50]), dice.random() < 0.5
        found, counted = world.store.read(
            lambda r, it=it, size=size, backwards=backwards: (
                pages(r, it, size, backwards),
                count(r, it, 30),
            )
        )
        assert found == (expected[::-1] if backwards else expected), it
        assert counted == min(len(expected), 30)
        matched += bool(found)
    assert matched > 80


class Counting:
    """A reader that counts the rows that it gives."""

    def __init__(self, reader):
        self.reader, self.rows = reader, 0

    def __getattr__(self, name):
        def counted(*args, **kwargs):
            result = getattr(self.reader, name)(*args, **kwargs)
            self.rows += 1 + (len(result) if isinstance(result, list) else 0)
            return result

        return counted


def test_a_page_reads_no_more_from_a_store_ten_times_as_large(world):
    def fill(txn, first, total):
        for n in range(first, first + total):
            place = n % (total // 5)
            tags = {"all": "yes"} | ({"rare": "yes"} if place == 1 else {})
            start(txn, f"n{n}", "rare" if place == 2 else "flow", tags=tags)
            if place == 3:
                lifecycle.cancel(txn, f"n{n}")

    filters = [
        Filter(tags={"rare": "yes"}, status=Status.QUEUED),
        Filter(tags={"all": "yes"}, status=Status.CANCELLED),
        Filter(tags={"all": "yes", "rare": "yes"}, roots=True),
        Filter(function="rare", status=Status.QUEUED),
        Filter(function="rare", prefix="n"),
        Filter(retrying=True, roots=True),
        Filter(until=world.now() - 1),
    ]

    def rows(reader):
        readers = [Counting(reader) for _ in filters]
        for counting, filter in zip(readers, filters, strict=True):
            find(counting, filter, None, 5, newest_first=True)
        return [counting.rows for counting in readers]

    world.store.write(lambda txn: fill(txn, 0, 100))
    small = world.store.read(rows)
    world.store.write(lambda txn: fill(txn, 100, 900), [f"n{n}" for n in range(100, 1000)])
    large = world.store.read(rows)
    assert all(after <= 2 * before for before, after in zip(small, large, strict=True))


def test_tags_are_any_text_and_never_in_a_key(world):
    def fill(txn):
        for n, text in enumerate(ODD):
            start(txn, str(n), tags=check_tags({"customer": text, text or "empty": "x"}))

    world.store.write(fill)
    for n, text in enumerate(ODD):
        assert ids(world, tags={"customer": text}) == ids(world, tags={text or "empty": "x"})
        assert ids(world, tags={"customer": text}) == [str(n)]
    assert not any(b"customer" in key for key, _ in items(world, b""))


@pytest.mark.parametrize(
    ("tags", "error"),
    [
        ({"a": 17}, TypeError),
        ({"a": None}, TypeError),
        (["a"], TypeError),
        ({"": "a"}, ValueError),
        ({"a": "\0"}, ValueError),
        ({"a": "x" * 257}, LimitExceeded),
        ({str(n): "" for n in range(21)}, LimitExceeded),
    ],
)
def test_bad_tags_are_refused(tags, error):
    with pytest.raises(error):
        check_tags(tags)


def test_tags_follow_children_continuations_and_forks_and_go_with_a_purge(world):
    def story(txn):
        start(txn, "it", tags={"customer": "old"})
        write(txn, "it", requests.Tag(keys.reply("0.1"), {"customer": "new", "region": "eu"}))
        start_child(txn, "it", "child", "0.2")
        start_child(txn, "it", "detached", "0.3", awaited=False)
        write(txn, "it", exit=requests.Continue(b"token", b"{}"))
        write(txn, "it", entries=[STEP, Retried(0, "0.1", 1, 1, b"{}", 9)])
        fork(txn, "it", "fork", "0.1", b"other")

    world.store.write(story)
    everyone = ["it", "child", "detached", "fork"]
    assert ids(world, tags={"customer": "new", "region": "eu"}) == everyone
    assert ids(world, tags={"customer": "old"}) == []
    assert ids(world, roots=True) == ["it", "detached", "fork"]
    assert [record(world, id).origin.started_by for id in everyone] == [None, "it", "it", None]
    assert record(world, "fork").origin.forked_from == "it"
    world.store.write(lambda txn: [lifecycle.terminate(txn, id) for id in everyone])
    world.store.write(lambda txn: purge(txn, txn.now))
    assert items(world, keys.INDEX) == items(world, keys.EXECUTION) == []


def test_a_tag_too_many_is_answered_with_an_error_and_changes_nothing(world):
    tags = {str(n): "" for n in range(20)}
    world.store.write(lambda txn: start(txn, "it", tags=tags))
    world.store.write(lambda txn: write(txn, "it", requests.Tag(b"r", {"0": "x", "more": "x"})))
    [(_, answer)] = items(world, keys.of(record(world, "it").serial, b"r"))
    assert decode_signal(answer).ending is OutcomeKind.ERROR
    assert record(world, "it").tags == tags and ids(world, tags={"0": ""}) == ["it"]


def test_an_execution_is_retrying_from_a_failed_attempt_until_the_step_ends(world):
    def add(*entries, open_calls=()):
        world.store.write(lambda txn: write(txn, "it", entries=entries, open_calls=open_calls))

    world.store.write(lambda txn: start(txn, "it"))
    add(Called(0, "0.0", Kind.PROMISE, "go", b"{}"), STEP, open_calls=(1, 2))
    assert ids(world, retrying=True) == []
    failed = [Retried(0, "0.1", 2, attempt, b"{}", 9) for attempt in (1, 2)]
    add(*failed, open_calls=(1, 4))
    assert ids(world, retrying=True) == ["it"]
    reason = world.store.read(lambda r: queries.open_calls(r, r.execution("it"), 1))
    assert reason == [(STEP, failed[1])]
    add(Settled(0, "0.1", 2, OutcomeKind.VALUE, b"1", 3), open_calls=(1,))
    assert ids(world, retrying=True) == [] and items(world, b"Iy") == []
