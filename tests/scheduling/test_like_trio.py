"""Code inside a job behaves as it does in a plain task."""

import asyncio
import contextvars
import queue
import signal
from functools import partial

import httpx
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from trio_durable.scheduling import current_job, open_scheduler

from .support import note, run_virtual, seeded

variable = contextvars.ContextVar("variable", default=None)

programs = st.recursive(
    st.tuples(st.sampled_from(["sleep", "checkpoint", "set", "fail"]), st.integers(1, 5)),
    lambda inner: st.tuples(
        st.sampled_from(["sequence", "nursery", "timeout", "shield", "cancelled", "cleanup"]),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=12,
)


async def interpret(program, path, log):
    """Run a generated program, logging how and when each part of it ends."""
    kind, argument = program
    # No two deadlines coincide, so that trio's own random order decides nothing.
    jitter = int("1" + "".join(map(str, path)), 4) ** 0.5 / 1000

    async def parts():
        for n, part in enumerate(argument):
            await interpret(part, (*path, n), log)

    outcome = "returned"
    try:
        match kind:
            case "sleep":
                await trio.sleep(argument + jitter)
            case "checkpoint":
                await trio.sleep(jitter)
                await trio.lowlevel.checkpoint()
            case "set":
                variable.set(argument)
            case "fail":
                await trio.sleep(argument + jitter)
                raise ValueError(path)
            case "sequence":
                await parts()
            case "nursery":
                async with trio.open_nursery() as nursery:
                    for n, part in enumerate(argument):
                        nursery.start_soon(interpret, part, (*path, n), log)
            case "timeout" | "shield":
                with trio.move_on_after(3.5 + jitter, shield=kind == "shield"):
                    await parts()
            case "cancelled":
                with trio.CancelScope() as scope:
                    scope.cancel()
                    await parts()
            case "cleanup":
                try:
                    await parts()
                finally:
                    with trio.CancelScope(shield=True):
                        await trio.sleep(1 + jitter)
    except BaseException as error:
        outcome = type(error).__name__
        raise
    finally:
        log[path] = (outcome, round(trio.current_time(), 9), variable.get())


def shape_of(error):
    if isinstance(error, BaseExceptionGroup):
        return sorted(map(shape_of, error.exceptions), key=repr)
    return repr(error)


@seeded
@given(st.lists(programs, min_size=1, max_size=3))
def test_scopes_nurseries_and_context_variables_match_plain_trio(tasks):
    async def main(gated):
        log = {}
        variable.set("inherited")
        try:
            with trio.move_on_after(9.25):
                async with open_scheduler() if gated else trio.open_nursery() as owner:
                    for n, program in enumerate(tasks):
                        start = partial(owner.spawn, priority=n) if gated else owner.start_soon
                        start(interpret, program, (n,), log)
        except ExceptionGroup as group:
            log["failed"] = shape_of(group)
        return log, variable.get()

    assert run_virtual(main, True) == run_virtual(main, False)


@seeded
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["pause", "resume", "cancel", "set_priority", "spawn"]),
            st.integers(0, 10),
            st.integers(0, 4),
        ),
        min_size=5,
        max_size=40,
    )
)
def test_under_any_controls_paused_jobs_stand_still_and_the_rest_finish(controls):
    cancelled = set()

    async def work():
        job = current_job()
        for n in range(12):
            assert job.status == "running" or job.unwinding
            await (trio.lowlevel.checkpoint() if n % 4 else trio.sleep(0.001))

    async def main():
        with trio.fail_after(100):
            async with open_scheduler() as scheduler:
                jobs = [scheduler.spawn(work) for _ in range(6)]
                family = {job: {job} for job in jobs}
                for action, number, ticks in controls:
                    job = jobs[number % len(jobs)]
                    if action == "set_priority":
                        job.set_priority(number)
                    elif action != "spawn":
                        getattr(job, action)()
                    elif job.status == "paused" and not family[job] & cancelled:
                        jobs.append(job.spawn(work))
                        family[jobs[-1]] = family[job] | {jobs[-1]}
                    if action == "cancel":
                        cancelled.add(job)
                    await (note([], None, ticks) if ticks < 4 else trio.sleep(0.001))
                for job in jobs:
                    job.resume()
        assert all(job.status == "completed" for job in jobs if not family[job] & cancelled)
        assert not any(level.queued for level in scheduler.statistics().priorities.values())

    run_virtual(main)


def test_ctrl_c_interrupts_a_jobs_own_code_at_once():
    log = []

    async def interrupted():
        await trio.lowlevel.checkpoint()
        signal.raise_signal(signal.SIGINT)
        log.append("carried on")

    async def main():
        async with open_scheduler() as scheduler:
            scheduler.spawn(trio.sleep_forever).pause()
            scheduler.spawn(interrupted)

    with pytest.RaisesGroup(KeyboardInterrupt):
        trio.run(main)
    assert log == []


def test_ctrl_c_inside_the_gate_goes_to_the_main_task_and_jobs_unwind():
    jobs, log = [], []

    def tracer(event):
        if event.kind == "step" and not log:
            signal.raise_signal(signal.SIGINT)
            log.append("carried on")

    async def main():
        async with open_scheduler(tracer=tracer) as scheduler:
            jobs.extend([scheduler.spawn(trio.sleep_forever) for _ in range(3)])

    with pytest.RaisesGroup(KeyboardInterrupt):
        trio.run(main)
    assert log == ["carried on"]
    assert [job.status for job in jobs] == ["cancelled"] * 3


def test_it_works_in_guest_mode_and_the_host_can_resume_a_job():
    host, outcomes, log = queue.Queue(), [], []

    async def main():
        async with open_scheduler(boost=0) as scheduler:
            for level in (1, 9, 5):
                scheduler.spawn(note, log, level, 2, priority=level)
            paused = scheduler.spawn(note, log, "resumed", priority=10)
            paused.pause()
            await trio.testing.wait_all_tasks_blocked()
            host.put(paused.resume)

    trio.lowlevel.start_guest_run(
        main, run_sync_soon_threadsafe=host.put, done_callback=outcomes.append
    )
    while not outcomes:
        host.get(timeout=30)()
    outcomes[0].unwrap()
    assert log == [9, 9, 5, 5, 1, 1, "resumed"]


async def test_an_httpx_request_can_be_paused_in_flight(nursery):
    answered = trio.Event()

    async def serve(stream):
        await stream.receive_some()
        job.pause()
        await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")
        answered.set()
        async for _ in stream:
            pass

    (listener,) = await nursery.start(partial(trio.serve_tcp, serve, 0, host="127.0.0.1"))
    async with httpx.AsyncClient(trust_env=False) as client, open_scheduler() as scheduler:
        job = scheduler.spawn(client.get, f"http://127.0.0.1:{listener.socket.getsockname()[1]}")
        await answered.wait()
        await trio.testing.wait_all_tasks_blocked(0.01)
        assert job.status == "paused"
        job.resume()
        assert (await job.result()).text == "hi"


async def test_a_thread_can_call_back_into_its_job():
    log = []

    def blocking():
        trio.from_thread.run(note, log, current_job().priority, 2)

    async with open_scheduler() as scheduler:
        await scheduler.run(trio.to_thread.run_sync, blocking, priority=7)
    assert log == [7, 7]


async def test_awaiting_asyncio_gets_trios_error_where_it_can_be_caught():
    async def job():
        with pytest.raises(TypeError, match="asyncio"):
            await asyncio.sleep(0)
        await trio.lowlevel.checkpoint()
        return "carried on"

    async with open_scheduler() as scheduler:
        assert await scheduler.run(job) == "carried on"


async def task_name(*_):
    return trio.lowlevel.current_task().name


async def test_a_jobs_task_is_named_as_trio_names_one():
    async with open_scheduler() as scheduler:
        assert await scheduler.run(task_name) == f"{__name__}.task_name"
        assert await scheduler.run(partial(task_name, 1)) == f"{__name__}.task_name"
        assert await scheduler.run(task_name, name="mine") == "mine"


def test_ctrl_c_comes_out_of_run_bare_while_the_job_waits():
    jobs = []

    async def waits():
        jobs.append(current_job())
        # Trio protects the callback, and so delivers the interrupt to the main task.
        trio.lowlevel.current_trio_token().run_sync_soon(signal.raise_signal, signal.SIGINT)
        await trio.sleep_forever()

    async def main():
        async with open_scheduler() as scheduler:
            await scheduler.run(waits)

    with pytest.raises(BaseException) as caught:
        trio.run(main)
    assert (caught.type, jobs[0].status) == (KeyboardInterrupt, "cancelled")
