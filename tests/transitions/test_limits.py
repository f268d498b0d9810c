"""Taking turns at a limit, naming its holders, and noticing a wait that may never end."""

from trio_durable._records import keys, requests
from trio_durable._transitions import lifecycle, limiters

from .support import acquire, finish, items, start, start_child, write


def holders(txn):
    usage = limiters.usage(txn, "door")
    return usage.holders if usage else []


def join(txn, *ids):
    """Queue each id under its first letter. One that begins with "-" has no key."""
    for id in ids:
        start(txn, id)
        acquire(txn, id, fair_by=None if id[0] == "-" else id[0])


def drain(txn):
    order = []
    while held := holders(txn):
        order += held
        finish(txn, held[0])
    return order


def test_keys_take_turns_and_leave_nothing_behind(world):
    world.store.write(lambda txn: join(txn, "a1", "a2", "a3", "a4", "-1", "-2", "b1", "b2", "c1"))
    world.store.write(lambda txn: lifecycle.terminate(txn, "a4"))
    assert world.store.write(drain) == ["a1", "-1", "b1", "c1", "a2", "-2", "b2", "a3"]
    assert items(world, keys.LIMIT) == []


def test_a_stream_of_new_keys_starves_no_backlog(world):
    def story(txn):
        join(txn, "a1", "a2", "a3", "b")
        order = []
        for letter in "cdefghijklmnop":
            join(txn, letter)
            order += holders(txn)
            finish(txn, order[-1])
        return order

    assert {"a2", "a3"} <= set(world.store.write(story))


def test_priority_comes_before_turns(world):
    def story(txn):
        join(txn, "a1", "b1")
        start(txn, "a2")
        acquire(txn, "a2", fair_by="a", priority=9)
        return drain(txn)

    assert world.store.write(story) == ["a1", "a2", "b1"]


def test_limits_in_use_are_listed_with_names_holders_and_waiters(world):
    def story(txn):
        for id in "abcd":
            start(txn, id)
            acquire(txn, id, n=2, priority=9 if id == "d" else 5)
        acquire(txn, "a", "0.2", name="<b>é")
        write(txn, "b", requests.Acquire(b"r", "tokens", 5, 10, per=60, cost=3))

    world.store.write(story)
    assert world.store.read(limiters.in_use) == [
        ("<b>é", 1, None, 1, 0, ["a"], []),
        ("door", 2, None, 2, 2, ["a", "b"], ["d", "c"]),
        ("tokens", 10, 60, 3, 0, [], []),
    ]


def test_a_wait_for_permits_held_by_itself_or_its_ancestors_is_reported(world):
    def story(txn):
        start(txn, "top")
        acquire(txn, "top", n=2)
        start_child(txn, "top", "middle", "0.2")
        start_child(txn, "middle", "leaf")
        assert not acquire(txn, "leaf", n=2).self_waits
        return acquire(txn, "leaf", "0.2.1", n=2).self_waits

    assert world.store.write(story) == [("door", ["leaf", "top"])]


def test_a_wait_behind_sibling_branches_or_strangers_is_not_reported(world):
    def story(txn):
        start(txn, "it")
        start(txn, "stranger")
        acquire(txn, "it", "0.1.1")
        behind_sibling = acquire(txn, "it", "0.2.1")
        acquire(txn, "it", "0.1.2", name="gate", n=2)
        acquire(txn, "stranger", name="gate", n=2)
        behind_stranger = acquire(txn, "it", "0.1.3", name="gate", n=2)
        nested = acquire(txn, "it", "0.1.4")
        return [list(ack.self_waits) for ack in (behind_sibling, behind_stranger, nested)]

    assert world.store.write(story) == [[], [], [("door", ["it"])]]
