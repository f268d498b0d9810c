import pytest
from trio.testing import wait_all_tasks_blocked

from trio_durable._worker import pacer


class Burst:
    """A hundred starts at once, in a process that has been idle for as long as a test says."""

    def __init__(self):
        self.admitted, self.idle_seconds, self.batch_wanted = [], 0, False

    def ask_for_batch(self):
        self.batch_wanted = True

    async def start(self, n):
        await self.pacer.admit()
        self.admitted.append(n)

    async def batch(self):
        """Make a batch, and say how many starts that let in."""
        assert self.batch_wanted
        before, self.batch_wanted = len(self.admitted), False
        self.pacer.refill()
        await wait_all_tasks_blocked()
        return len(self.admitted) - before


@pytest.fixture
async def burst(monkeypatch, nursery):
    burst = Burst()
    monkeypatch.setattr(pacer, "perf_counter", lambda: burst.idle_seconds)
    monkeypatch.setattr(pacer, "process_time", lambda: 0)
    burst.pacer = pacer.Pacer(burst.ask_for_batch)
    for n in range(100):
        nursery.start_soon(burst.start, n)
    await wait_all_tasks_blocked()
    return burst


async def test_a_busy_process_takes_fewer_starts_than_one_that_waits_for_its_disk(burst):
    busy = await burst.batch()
    burst.idle_seconds += 0.01
    assert 0 < busy < await burst.batch() < 100 - busy


async def test_batches_are_asked_for_until_every_start_is_in(burst):
    while len(burst.admitted) < 100:
        assert await burst.batch()
    assert sorted(burst.admitted) == list(range(100))


async def test_a_start_that_waits_from_one_check_to_the_next_is_let_in(burst):
    burst.pacer.admit_overdue()
    await burst.batch()
    assert len(burst.admitted) < 100
    burst.pacer.admit_overdue()
    await wait_all_tasks_blocked()
    assert len(burst.admitted) == 100
