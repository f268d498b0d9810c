import math
from functools import partial

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import wait_all_tasks_blocked

from trio_durable.scheduling import PriorityLimiter, open_scheduler

from .support import run_virtual, seeded


async def use(limiter, log, label):
    async with limiter:
        log.append(label)


async def test_waiters_are_served_by_priority_then_in_order(mock_clock):
    limiter, log = PriorityLimiter(1), []
    async with open_scheduler() as scheduler, limiter:
        for label, level in zip("abcde", (1, 5, 9, 5, 9), strict=True):
            scheduler.spawn(use, limiter, log, label, priority=level)
            await wait_all_tasks_blocked()
    assert log == list("cebda")


async def test_a_waiter_moves_with_its_jobs_priority(mock_clock):
    limiter, log = PriorityLimiter(1), []
    async with open_scheduler() as scheduler, limiter:
        jobs = [scheduler.spawn(use, limiter, log, label) for label in "abc"]
        await wait_all_tasks_blocked()
        jobs[2].set_priority(9)
    assert log == list("cab")


async def test_a_low_waiter_gets_its_share_without_a_scheduler(mock_clock):
    limiter, log = PriorityLimiter(1), []

    async def waiter(priority):
        await limiter.acquire(priority=priority)
        log.append(priority)
        limiter.release()

    async with trio.open_nursery() as nursery, limiter:
        for priority in [0] + [10] * 30:
            nursery.start_soon(waiter, priority)
            await wait_all_tasks_blocked()
    assert log.index(0) == 19


async def test_it_orders_threads(mock_clock):
    limiter, log = PriorityLimiter(1), []
    in_thread = partial(trio.to_thread.run_sync, limiter=limiter)
    async with open_scheduler() as scheduler, limiter:
        for level in (2, 8, 5):
            scheduler.spawn(in_thread, log.append, level, priority=level)
            await wait_all_tasks_blocked()
    assert (log, limiter.borrowed_tokens) == ([8, 5, 2], 0)


async def test_raising_the_total_admits_waiters():
    limiter, log = PriorityLimiter(0), []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(use, limiter, log, "in")
        await wait_all_tasks_blocked()
        assert limiter.statistics().tasks_waiting == 1
        limiter.total_tokens = math.inf
    assert log == ["in"]


async def test_a_borrower_holds_one_token_at_most():
    limiter = PriorityLimiter(1)
    limiter.acquire_nowait()
    with pytest.raises(RuntimeError, match="already holds"):
        await limiter.acquire()
    with pytest.raises(trio.WouldBlock):
        limiter.acquire_on_behalf_of_nowait("other")


async def test_releasing_without_a_token_is_an_error():
    with pytest.raises(RuntimeError, match="holds no token"):
        PriorityLimiter(1).release()


async def test_a_cancellation_just_after_the_grant_loses_no_token():
    limiter, log = PriorityLimiter(1), []
    async with open_scheduler(boost=0) as scheduler:
        user = scheduler.spawn(use, limiter, log, "in")

        async def cancel_it():
            assert limiter.borrowed_tokens == 1
            user.cancel()

        scheduler.spawn(cancel_it)
    assert (log, limiter.borrowed_tokens) == (["in"], 0)


@pytest.mark.parametrize("total", [-1, 1.5, "2"])
def test_a_bad_total_is_refused(total):
    with pytest.raises((TypeError, ValueError), match="total_tokens"):
        PriorityLimiter(total)


@seeded
@given(
    st.integers(1, 3),
    st.lists(st.tuples(st.integers(0, 10), st.integers(0, 3), st.integers(0, 6)), max_size=20),
)
def test_no_token_is_lost_or_doubled_under_cancellation(tokens, users):
    limiter, inside = PriorityLimiter(tokens), set()

    async def user(hold, patience):
        with trio.move_on_after(patience):
            async with limiter:
                inside.add(task := trio.lowlevel.current_task())
                try:
                    assert len(inside) <= tokens
                    await trio.sleep(hold)
                finally:
                    inside.remove(task)

    async def main():
        with trio.fail_after(1000):
            async with open_scheduler() as scheduler:
                jobs = [scheduler.spawn(user, *times, priority=level) for level, *times in users]
                scheduler.spawn(user, 1, math.inf, priority=0)
                for job in jobs[::3]:
                    job.pause()
                    await trio.sleep(1)
                    job.cancel()

    run_virtual(main)
    assert (limiter.available_tokens, limiter.statistics().tasks_waiting) == (tokens, 0)
