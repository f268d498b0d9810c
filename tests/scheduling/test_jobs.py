"""Outcomes, children, pausing and cancelling."""

import weakref
from functools import partial

import pytest
import trio

from trio_durable.scheduling import (
    JobCancelled,
    PriorityLimiter,
    current_arena,
    current_job,
    gather,
    open_scheduler,
    race,
    yield_now,
)

from .support import fail, give, note, tick


async def test_the_block_waits_for_its_jobs(autojump_clock):
    async with open_scheduler() as scheduler:
        job = scheduler.spawn(give, "done", 10)
    assert (job.status, await job.result()) == ("completed", "done")


async def test_a_failure_cancels_the_rest_and_is_raised_once_in_a_group(autojump_clock):
    with pytest.RaisesGroup(ValueError):
        async with open_scheduler() as scheduler:
            other = scheduler.spawn(trio.sleep_forever)
            failing = scheduler.spawn(fail)
            await failing.result()
    assert (failing.status, other.status) == ("failed", "cancelled")
    with pytest.raises(ValueError, match="broken"):
        await failing.result()


async def test_an_error_of_the_body_comes_out_as_itself(autojump_clock):
    with pytest.raises(KeyError):
        async with open_scheduler() as scheduler:
            scheduler.spawn(trio.sleep_forever)
            raise KeyError


async def test_a_group_from_the_body_gains_no_layer(autojump_clock):
    with pytest.RaisesGroup(ValueError):
        async with open_scheduler(), trio.open_nursery() as nursery:
            nursery.start_soon(fail)


async def test_a_job_that_fails_as_it_is_cancelled_leaks_no_cancellation(autojump_clock):
    async def bad_cleanup():
        try:
            await trio.sleep_forever()
        finally:
            raise ValueError("broken")

    async def job():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(bad_cleanup)
            current_job().cancel()
            await trio.sleep_forever()

    async with open_scheduler() as scheduler:
        with pytest.RaisesGroup(ValueError):
            await scheduler.run(job)


async def test_an_error_under_run_reaches_only_its_caller(autojump_clock):
    async with open_scheduler() as scheduler:
        other = scheduler.spawn(give, 1, 10)
        with pytest.raises(ValueError, match="broken"):
            await scheduler.run(fail)
    assert other.status == "completed"


async def test_cancelling_the_caller_of_run_cancels_only_its_job(autojump_clock):
    async with open_scheduler() as scheduler:
        other = scheduler.spawn(give, 1, 10)
        with trio.move_on_after(1) as scope:
            await scheduler.run(trio.sleep_forever)
        assert scope.cancelled_caught
        assert scheduler.statistics().jobs == 1
    assert other.status == "completed"


async def test_a_job_under_run_can_outlive_the_block(autojump_clock):
    log = []
    async with trio.open_nursery() as handlers, open_scheduler() as scheduler:

        async def handler():
            log.append(await scheduler.run(give, "answer", 10))

        handlers.start_soon(handler)
        await trio.sleep(1)
    assert log == ["answer"]


async def test_a_job_under_run_can_outlive_the_job_that_started_its_caller(autojump_clock):
    log = []

    async def handler():
        log.append(await scheduler.run(give, "answer", 10))

    async def accept():
        handlers.start_soon(handler)
        await trio.sleep(1)

    async with open_scheduler() as scheduler, trio.open_nursery() as handlers:
        await scheduler.run(accept)
        assert log == []
    assert log == ["answer"]


async def test_the_result_of_a_cancelled_job_is_an_error(autojump_clock):
    async with open_scheduler() as scheduler:
        job = scheduler.spawn(trio.sleep_forever)
        job.cancel()
        with pytest.raises(JobCancelled, match="sleep_forever"):
            await job.result()


async def test_a_paused_job_takes_no_step_until_it_is_resumed(autojump_clock):
    log = []
    async with open_scheduler() as scheduler:
        job = scheduler.spawn(tick, log)
        await trio.sleep(1.5)
        job.pause()
        await trio.sleep(100)
        assert len(log) == 2
        job.resume()
        await trio.sleep(0.5)
        assert len(log) == 3
        job.cancel()


async def test_a_job_paused_before_its_first_step_does_not_begin(autojump_clock):
    log = []
    async with open_scheduler() as scheduler:
        job = scheduler.spawn(note, log, "ran")
        job.pause()
        await trio.sleep(1)
        assert log == []
        job.resume()
    assert log == ["ran"]


@pytest.mark.parametrize("wait", [trio.lowlevel.checkpoint, yield_now])
async def test_a_job_that_pauses_itself_stops_at_its_next_await(wait, autojump_clock):
    async def work():
        current_job().pause()
        await wait()
        return trio.current_time()

    async with open_scheduler() as scheduler:
        job = scheduler.spawn(work)
        await trio.sleep(10)
        job.resume()
    assert await job.result() == 10


async def test_a_value_that_arrives_during_a_pause_is_kept(autojump_clock):
    send, receive = trio.open_memory_channel(0)
    async with open_scheduler() as scheduler:
        job = scheduler.spawn(receive.receive)
        await trio.sleep(1)
        job.pause()
        await send.send("kept")
        await trio.sleep(1)
        job.resume()
    assert await job.result() == "kept"


async def test_a_jobs_own_timeout_does_not_end_its_pause(autojump_clock):
    async def impatient():
        with trio.move_on_after(5):
            await trio.sleep(2)
        return trio.current_time()

    async with open_scheduler() as scheduler:
        job = scheduler.spawn(impatient)
        await trio.sleep(1)
        job.pause()
        await trio.sleep(99)
        job.resume()
    assert await job.result() == 100


@pytest.mark.parametrize("shield", [False, True])
@pytest.mark.parametrize("how", ["job", "scheduler", "outer scope"])
async def test_a_paused_job_can_be_cancelled_and_cleans_up(how, shield, autojump_clock):
    log = []

    async def work():
        try:
            with trio.CancelScope(shield=shield):
                await trio.sleep(2)
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await note(log, "cleanup", 2)

    with trio.CancelScope() as outer:
        async with open_scheduler() as scheduler:
            job = scheduler.spawn(work)
            await trio.sleep(1)
            job.pause()
            await trio.sleep(5)
            {"job": job, "scheduler": scheduler.cancel_scope, "outer scope": outer}[how].cancel()
    assert (job.status, log) == ("cancelled", ["cleanup"] * 2)


async def test_a_paused_job_keeps_its_token(autojump_clock):
    limiter = PriorityLimiter(1)

    async def hold():
        async with limiter:
            await trio.sleep(2)

    async with open_scheduler() as scheduler:
        job = scheduler.spawn(hold)
        await trio.sleep(1)
        job.pause()
        await trio.sleep(10)
        assert limiter.available_tokens == 0
        job.resume()


async def test_changes_gives_every_status_to_a_slow_reader(autojump_clock):
    async with open_scheduler() as scheduler:
        job = scheduler.spawn(trio.sleep_forever)
        changes = job.changes()
        job.pause()
        job.resume()
        job.pause()
        job.cancel()
    assert [s async for s in changes] == ["running", "paused", "running", "paused", "cancelled"]


async def test_a_job_waits_for_its_children(autojump_clock):
    async with open_scheduler() as scheduler:
        parent = scheduler.spawn(give, "parent")
        parent.spawn(give, "child", 10)
        assert (await parent.result(), trio.current_time()) == ("parent", 10)


async def test_a_failing_child_fails_its_parent(autojump_clock):
    async def parent():
        current_job().spawn(fail)
        await trio.sleep_forever()

    async with open_scheduler() as scheduler:
        with pytest.RaisesGroup(ValueError):
            await scheduler.run(parent)


async def test_cancelling_a_job_cancels_its_descendants(autojump_clock):
    async with open_scheduler() as scheduler:
        parent = scheduler.spawn(trio.sleep_forever)
        grandchild = parent.spawn(trio.sleep_forever).spawn(trio.sleep_forever)
        grandchild.pause()
        await trio.sleep(1)
        parent.cancel()
    assert grandchild.status == "cancelled"


async def test_children_pause_with_their_parent_and_remember_their_own_pause(autojump_clock):
    log = []
    async with open_scheduler() as scheduler:
        parent = scheduler.spawn(trio.sleep_forever)
        parent.spawn(tick, log, "paused itself").pause()
        parent.pause()
        parent.spawn(tick, log, "follows")
        await trio.sleep(5)
        assert log == []
        parent.resume()
        await trio.sleep(0.5)
        parent.cancel()
        assert log == ["follows"]


async def test_children_follow_the_parents_priority_unless_they_have_their_own(autojump_clock):
    async with open_scheduler() as scheduler:
        parent = scheduler.spawn(give, 1, priority=8)
        heir, own = parent.spawn(give, 2), parent.spawn(give, 3, priority=1)
        assert heir.priority == 8
        parent.set_priority(3)
        assert (heir.priority, own.priority) == (3, 1)


async def test_gather_gives_results_in_argument_order(autojump_clock):
    async with open_scheduler() as scheduler:
        results = await scheduler.run(gather, partial(give, "a", 2), partial(give, "b", 1))
    assert (results, trio.current_time()) == (["a", "b"], 2)


async def test_a_failure_under_gather_cancels_the_rest(autojump_clock):
    async with open_scheduler() as scheduler:
        with pytest.RaisesGroup(ValueError):
            await scheduler.run(gather, trio.sleep_forever, fail)


async def test_race_returns_once_the_losers_have_unwound(autojump_clock):
    async def loser():
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(5)

    async with open_scheduler() as scheduler:
        winner = await scheduler.run(race, loser, partial(give, "won", 1))
    assert (winner, trio.current_time()) == ("won", 6)


async def test_race_raises_a_failure_that_comes_first(autojump_clock):
    async with open_scheduler() as scheduler:
        with pytest.raises(ValueError, match="broken"):
            await scheduler.run(race, partial(give, 1, 2), fail)


async def test_a_race_of_nothing_is_refused(autojump_clock):
    async with open_scheduler() as scheduler:
        with pytest.raises(ValueError, match="at least one"):
            await scheduler.run(race)


@pytest.mark.parametrize("fn", [current_job, current_arena])
async def test_asking_for_the_job_outside_one_names_the_remedy(fn, autojump_clock):
    with pytest.raises(RuntimeError, match=r"scheduler\.spawn"):
        fn()


async def test_spawn_refuses_what_is_not_an_async_function_and_carries_on(autojump_clock):
    async with open_scheduler() as scheduler:
        with pytest.raises(TypeError, match="without calling it"):
            scheduler.spawn(give(1))
        with pytest.raises(TypeError, match="to_thread"):
            scheduler.spawn(len, "abc")
        with pytest.raises(TypeError, match="missing 1 required"):
            scheduler.spawn(give)
        assert await scheduler.run(give, 1) == 1
        assert scheduler.statistics().jobs == 0


async def test_nothing_can_be_spawned_after_the_end(autojump_clock):
    async with open_scheduler() as scheduler:
        job = scheduler.spawn(give, 1)
    with pytest.raises(RuntimeError, match="closed"):
        scheduler.spawn(give, 1)
    with pytest.raises(RuntimeError, match="finished"):
        job.spawn(give, 1)


async def test_waiting_for_ones_own_result_is_an_error(autojump_clock):
    async def job():
        await current_job().result()

    async with open_scheduler() as scheduler:
        with pytest.raises(RuntimeError, match="its own result"):
            await scheduler.run(job)


async def test_an_unfinished_job_is_found_by_its_id_on_its_own_scheduler(autojump_clock):
    async with open_scheduler() as scheduler, open_scheduler() as other:
        child = scheduler.spawn(give, 1).spawn(give, 2)
        assert scheduler.job(child.id) is child
        for where, id in [(other, child.id), (scheduler, str(child.id))]:
            with pytest.raises(LookupError):
                where.job(id)
        await child.result()
        with pytest.raises(LookupError, match="no unfinished job"):
            scheduler.job(child.id)


async def test_an_error_in_a_losers_cleanup_is_logged(autojump_clock, caplog):
    async def loser():
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("not saved")

    async with open_scheduler() as scheduler:
        await scheduler.run(race, loser, lambda: trio.sleep(1))
    assert [str(record.exc_info[1]) for record in caplog.records] == ["not saved"]


async def test_a_reader_of_changes_that_has_gone_is_not_kept(autojump_clock):
    async with open_scheduler() as scheduler:
        job = scheduler.spawn(trio.sleep_forever)
        reader = weakref.ref(job.changes())
        job.pause()
        assert reader() is None
        job.cancel()
    assert [status async for status in job.changes()] == ["cancelled"]
