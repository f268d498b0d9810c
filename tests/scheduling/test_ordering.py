"""Who gets the next turn."""

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import wait_all_tasks_blocked

from trio_durable.scheduling import current_job, open_scheduler, yield_every, yield_now

from .support import compute, note, run_virtual, seeded

priorities = st.integers(0, 10)


@seeded
@given(st.lists(priorities, max_size=40), st.integers(1, 8))
def test_strict_priorities_run_highest_first_and_in_turn(levels, steps):
    log = []

    async def main():
        async with open_scheduler(boost=0) as scheduler:
            for n, level in enumerate(levels):
                scheduler.spawn(note, log, n, steps, priority=level)

    run_virtual(main)
    expected = []
    for level in reversed(range(11)):
        expected += [n for n, own in enumerate(levels) if own == level] * steps
    assert log == expected


@seeded
@given(st.lists(priorities, max_size=60), st.integers(1, 8))
def test_a_level_is_first_in_first_out_while_others_age_past_it(levels, steps):
    log, clock = [], trio.testing.MockClock()

    async def slow(n):
        for _ in range(steps):
            clock.jump(0.02)
            await note(log, n)

    async def main():
        async with open_scheduler() as scheduler:
            for n, level in enumerate(levels):
                scheduler.spawn(slow, n, priority=level)

    trio.run(main, clock=clock)
    for level in range(11):
        members = [n for n, own in enumerate(levels) if own == level]
        assert [n for n in log if levels[n] == level] == members * steps


@seeded
@given(st.integers(1, 30), st.lists(st.integers(0, 9), min_size=1, max_size=6))
def test_nothing_starves_under_endless_top_priority_load(hogs, levels):
    log = []

    async def main():
        async with open_scheduler() as scheduler:
            for n, level in enumerate(levels):
                scheduler.spawn(note, log, n, 1000, priority=level)
            for _ in range(hogs):
                scheduler.spawn(note, log, "hog", 10_000, priority=10)
            while len(log) < 3 * bound:
                await trio.lowlevel.checkpoint()
            scheduler.cancel_scope.cancel()

    bound = 20 * len(levels) + hogs
    run_virtual(main)
    for n in range(len(levels)):
        assert log[: 3 * bound].count(n) >= 2


async def test_waiting_lifts_a_job_over_a_higher_one(mock_clock):
    log = []

    async def slow():
        for _ in range(10):
            mock_clock.jump(0.1)
            await note(log, "high")

    async with open_scheduler(boost=5, rate=2) as scheduler:
        scheduler.spawn(note, log, "low", priority=2)
        scheduler.spawn(slow, priority=5)
    assert log.index("low") == 5  # The boost passes 3 after 0.46 seconds.


@pytest.mark.parametrize("wait", ["event", "sleep"])
async def test_priority_orders_jobs_that_plain_trio_wakes_together(wait, autojump_clock):
    log, event = [], trio.Event()

    async def waiter():
        await (event.wait() if wait == "event" else trio.sleep(2))
        log.append(current_job().priority)

    async with open_scheduler() as scheduler:
        for level in (3, 9, 0, 10, 5, 7, 1):
            scheduler.spawn(waiter, priority=level)
        await trio.sleep(1)
        event.set()
    assert log == [10, 9, 7, 5, 3, 1, 0]


async def test_a_socket_reader_is_served_ahead_of_a_long_queue(mock_clock):
    log = []
    ours, theirs = trio.socket.socketpair()

    async def reader():
        log.append(await ours.recv(1))

    async def busy():
        compute(0.0002)
        log.append("busy")

    with ours, theirs:
        async with open_scheduler() as scheduler:
            scheduler.spawn(reader, priority=9)
            await wait_all_tasks_blocked()
            for _ in range(300):
                scheduler.spawn(busy)
            await theirs.send(b"!")
    assert log.index(b"!") < 30


async def test_plain_tasks_get_a_tick_after_each_time_slice():
    log = []

    async def busy():
        for _ in range(5):
            await trio.lowlevel.checkpoint()  # Cheap steps, to widen the window.
        compute(0.0011)
        log.append("b")

    async with open_scheduler() as scheduler:
        for _ in range(50):
            scheduler.spawn(busy)
        while log.count("b") < 50:
            await note(log, ".")
    assert "bbb" not in "".join(log)


async def test_set_priority_moves_a_queued_job():
    log = []
    async with open_scheduler(boost=0) as scheduler:
        jobs = [scheduler.spawn(note, log, label) for label in "abcd"]
        jobs[0].set_priority(1)
        jobs[3].set_priority(9)
    assert log == list("dbca")


async def test_yield_now_keeps_the_turn_while_nothing_is_more_urgent(monkeypatch):
    monkeypatch.setattr("trio_durable.scheduling._gate.SLICE", 1000)
    log = []

    async def loop(label):
        for _ in range(3):
            log.append(label)
            await yield_now()

    async with open_scheduler() as scheduler:
        scheduler.spawn(loop, "a")
        scheduler.spawn(loop, "b")
    assert log == list("aaabbb")


async def test_yield_now_gives_way_to_something_more_urgent(mock_clock):
    log = []

    async def low():
        current_job().spawn(note, log, "urgent", priority=9)
        await yield_now()
        log.append("low")

    async with open_scheduler() as scheduler:
        scheduler.spawn(low)
    assert log == ["urgent", "low"]


async def test_yield_now_gives_way_once_the_slice_is_spent():
    log = []

    async def slow():
        compute(0.0011)
        await yield_now()
        log.append("slow")

    async with open_scheduler() as scheduler:
        scheduler.spawn(slow)
        scheduler.spawn(note, log, "peer")
    assert log == ["peer", "slow"]


async def test_yield_now_raises_a_pending_cancellation():
    async def job():
        with trio.CancelScope() as scope:
            scope.cancel()
            await yield_now()
        return scope.cancelled_caught

    async with open_scheduler() as scheduler:
        assert await scheduler.run(job)


async def test_yield_now_outside_a_job_is_a_checkpoint():
    with trio.testing.assert_checkpoints():
        await yield_now()


async def test_yield_every_gives_up_the_turn_after_n_items():
    log = []

    async def loop(items):
        async for item in yield_every(2, items):
            log.append(item)

    async def letters():
        for letter in "ABCDE":
            yield letter

    async with open_scheduler() as scheduler:
        scheduler.spawn(loop, "abcde")
        scheduler.spawn(loop, letters())
    assert "".join(log) == "abABcdCDeE"


@pytest.mark.parametrize("n", [0, -1, 1.5])
def test_yield_every_refuses_a_bad_count(n):
    with pytest.raises((TypeError, ValueError), match="1 or more"):
        yield_every(n, [])


async def test_the_fair_share_is_kept_across_windows_and_interruptions(mock_clock):
    log = []

    async def busy(label):
        while len(log) < 4000:
            if len(log) % 37 == 0:  # It throws the planned turns away, and changes no order.
                scheduler.spawn(note, [], None, priority=0).pause()
            await note(log, label)
        scheduler.cancel_scope.cancel()

    async with open_scheduler() as scheduler:
        for label, priority in [("high", 8)] * 100 + [("low", 2)] * 100:
            scheduler.spawn(busy, label, priority=priority)
    turns = [n for n, label in enumerate(log) if label == "low"]
    assert turns[:100] == list(range(119, 2100, 20))
