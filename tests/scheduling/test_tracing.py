import pytest
import trio

from trio_durable.scheduling import open_scheduler

from .support import compute, fail, give, note


async def test_statistics_count_queues_and_steps_by_priority():
    async with open_scheduler() as scheduler:
        jobs = [scheduler.spawn(note, [], None, 2, priority=level) for level in (1, 1, 1, 8)]
        jobs[0].pause()
        before = scheduler.statistics()
        jobs[0].resume()
    after = scheduler.statistics()
    assert (before.jobs, before.paused, after.jobs, after.paused) == (4, 1, 0, 0)
    assert [before.priorities[level].queued for level in (1, 5, 8)] == [2, 0, 1]
    assert [after.priorities[level].steps for level in (1, 5, 8)] == [9, 0, 3]


async def test_one_jobs_run_time_is_the_next_ones_wait():
    async def busy():
        compute(0.002)

    async with open_scheduler(boost=0) as scheduler:
        scheduler.spawn(give, 1, priority=1)
        scheduler.spawn(busy, priority=8)
    levels = scheduler.statistics().priorities
    assert levels[1].total_wait >= levels[1].max_wait >= levels[8].run_time >= 0.002


async def test_the_tracer_sees_a_jobs_whole_life():
    events = []
    async with open_scheduler(tracer=events.append) as scheduler:
        job = scheduler.spawn(note, [], None, name="report")
        job.pause()
        job.set_priority(7)
        job.resume()
    kinds = ["spawned", "paused", "reprioritized", "resumed", "step", "step", "completed"]
    assert [event.kind for event in events] == kinds
    assert (events[-1].job_id, events[-1].job_name, events[-1].priority) == (job.id, "report", 7)


async def test_the_tracer_tells_failure_from_cancellation():
    events = []
    with pytest.RaisesGroup(ValueError):
        async with open_scheduler(tracer=events.append) as scheduler:
            scheduler.spawn(fail)
            scheduler.spawn(trio.sleep_forever)
    assert {e.job_name: e.kind for e in events} == {"fail": "failed", "sleep_forever": "cancelled"}


async def test_a_broken_tracer_is_logged_once_and_harms_no_job(caplog):
    async with open_scheduler(tracer=lambda event: 1 / 0) as scheduler:
        assert await scheduler.run(give, 1) == 1
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


async def test_an_async_tracer_is_refused():
    with pytest.raises(TypeError, match="not async"):
        open_scheduler(tracer=give)


async def test_events_give_the_parent_and_the_virtual_time(autojump_clock):
    events = []
    async with open_scheduler(tracer=events.append) as scheduler:
        parent = scheduler.spawn(give, 1, 60)
        child = parent.spawn(give, 2, 10)
    ends = [(e.job_id, e.parent_id, e.time) for e in events if e.kind == "completed"]
    assert ends == [(child.id, parent.id, 10), (parent.id, None, 60)]
