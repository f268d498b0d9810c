"""The scheduler across real processes."""

import contextlib
import os
import random
import signal
import subprocess
import sys
from decimal import Decimal
from functools import partial

import pytest
import trio

import trio_durable as durable
from tests.processes.test_pool import is_gone
from tests.programs import environment, line_with, running, until
from trio_durable.scheduling import (
    Arena,
    Job,
    JobCancelled,
    WorkerDied,
    open_process_scheduler,
    open_scheduler,
)

from . import work

open_work = partial(open_process_scheduler, f"{work.__name__}:functions")


async def eventually(condition):
    await trio.to_thread.run_sync(until, condition, abandon_on_cancel=True)


async def begun(release):
    await eventually(release.with_suffix(".began").exists)


def words(log):
    return log.read_text().split() if log.exists() else []


async def test_values_cross_by_their_annotations():
    invoice = work.Invoice(Decimal("1.10"), ("tea",))
    async with open_work(size=1) as scheduler:
        job = scheduler.spawn("double", invoice)
        assert isinstance(job, Job) and job.name == "double"
        assert await job.result() == work.Invoice(Decimal("2.20"), ("tea", "tea"))
        assert await scheduler.run(partial(work.double, times=1), invoice) == invoice
        large = [scheduler.spawn(work.echo, bytes([n]) * 1_000_000) for n in range(3)]
        assert [await job.result() for job in large] == [bytes([n]) * 1_000_000 for n in range(3)]
        job = scheduler.spawn(work.whoami, priority=8)
        assert await job.result() == (job.id, 8, f"{work.__name__}.whoami")
        assert [await scheduler.run("pid", name="caf\udce9")] == scheduler.pids != [os.getpid()]


async def test_a_converter_adds_types():
    with pytest.raises(durable.SerializationError, match="secret"):
        async with open_process_scheduler(f"{work.__name__}:reverse"):
            pass
    async with open_process_scheduler(
        f"{work.__name__}:reverse", size=1, converter=f"{work.__name__}:converter"
    ) as scheduler:
        assert (await scheduler.run("reverse", work.Secret("abc"))).text == "cba"


async def test_mistakes_and_errors_reach_only_their_caller():
    def pid():
        pass

    async with open_work(size=1) as scheduler:
        pids = scheduler.pids
        for unlisted in ("os.system", print, pid):
            with pytest.raises(LookupError, match="is not listed"):
                scheduler.spawn(unlisted)
        with pytest.raises(TypeError, match="without calling it"):
            scheduler.spawn(work.echo(b""))
        with pytest.raises(TypeError, match="missing"):
            scheduler.spawn("echo")
        with pytest.raises(ValueError, match="priority"):
            scheduler.spawn("pid", priority=11)
        with pytest.raises(durable.SerializationError, match="data"):
            scheduler.spawn("echo", "text")
        with pytest.raises(durable.SerializationError, match="wrong_type"):
            await scheduler.run("wrong_type")
        for name in ("refuse", "refuse_async"):
            with pytest.raises(work.Refused) as caught:
                await scheduler.run(name)
            assert caught.value.args == ("no", 7) and name in "".join(caught.value.__notes__)
        for name in ("leave", "leave_async"):
            with pytest.raises(Exception, match="3"):
                await scheduler.run(name)
        assert [await scheduler.run("pid")] == pids and scheduler.statistics().jobs == 0
    with pytest.raises(RuntimeError, match="closed"):
        scheduler.spawn("pid")
    assert all(map(is_gone, pids))


@pytest.mark.parametrize(
    ("reference", "message"),
    [("no_such:functions", "no module"), ("os:sep", "is a str"), (":namesakes", "two functions")],
)
async def test_a_bad_list_is_refused(reference, message):
    with pytest.raises(ImportError, match=message):
        async with open_process_scheduler(reference.replace(":name", f"{work.__name__}:name")):
            pass


async def test_a_spawned_failure_cancels_the_rest_and_is_raised_once_in_a_group(tmp_path):
    with pytest.RaisesGroup(work.Refused):
        async with open_work(size=1) as scheduler:
            other = scheduler.spawn("wait", tmp_path / "never")
            await begun(tmp_path / "never")
            await scheduler.spawn("refuse").result()
    assert other.status == "cancelled" and (tmp_path / "never.ended").exists()


async def test_work_goes_to_the_least_loaded_process(tmp_path):
    go = tmp_path / "go"
    async with open_work(size=2) as scheduler:
        stuck = scheduler.spawn("hold", go)
        await begun(go)
        quick = [scheduler.spawn("pid") for _ in range(50)]
        [free] = {await job.result() for job in quick}
        go.touch()
        assert {free, await stuck.result()} == set(scheduler.pids)
        waiting = [scheduler.spawn("wait", go) for _ in range(20)]
        assert [await job.result() for job in waiting].count(free) == 10


async def test_jobs_that_were_sent_ahead_move_to_an_idle_process(tmp_path):
    async with open_work(size=2) as scheduler:
        for _ in range(30):  # It now counts as quick, so many are sent at once.
            await scheduler.run("hold", None)
        stuck = scheduler.spawn("hold", tmp_path / "go")
        behind = [scheduler.spawn("hold", None) for _ in range(20)]
        with trio.fail_after(60):
            for job in behind:
                await job.result()
        assert stuck.status == "running"
        (tmp_path / "go").touch()


@pytest.mark.parametrize("sent_ahead", [False, True])
async def test_a_late_urgent_job_overtakes_the_backlog(tmp_path, sent_ahead):
    log, go = tmp_path / "log", tmp_path / "go"
    async with open_work(size=1, boost=0) as scheduler:
        for _ in range(30 * sent_ahead):
            await scheduler.run("hold", None)
            await scheduler.run("note", tmp_path / "practice", "")
        scheduler.spawn("hold", go)
        backlog = [scheduler.spawn("note", log, str(n)) for n in range(600)]
        await begun(go)
        backlog[2].set_priority(8)
        backlog[0].cancel()
        backlog[1].pause()
        for _ in range(2):  # Round trips, in which the places that have come free are filled.
            await scheduler.run("echo", b"")
        scheduler.spawn("note", log, "urgent", priority=9)
        await scheduler.run("echo", b"")
        go.touch()
        await backlog[-1].result()
        backlog[1].resume()
    assert words(log) == ["urgent", *map(str, range(2, 600)), "1"]


async def test_an_urgent_async_job_overtakes_too(tmp_path):
    log = tmp_path / "log"
    async with open_work(size=1, boost=0) as scheduler:
        for n in range(300):
            scheduler.spawn("note_async", log, str(n))
        scheduler.spawn("note_async", log, "urgent", priority=9)
    assert words(log) == ["urgent", *map(str, range(300))]


async def test_a_running_job_is_paused_resumed_moved_and_cancelled(tmp_path):
    log = tmp_path / "log"
    async with open_work(size=1) as scheduler:
        job = scheduler.spawn("tick", log)
        changes = job.changes()
        await eventually(lambda: words(log))
        scheduler.job(job.id).pause()
        job.set_priority(2)
        await scheduler.run("pid")
        before = words(log)
        await trio.sleep(0.05)
        assert words(log) == before and scheduler.statistics().paused == 1
        job.resume()
        await eventually(lambda: "2" in words(log))
        job.pause()
        job.cancel()
        with pytest.raises(JobCancelled):
            await job.result()
        with pytest.raises(LookupError):
            scheduler.job(job.id)
    assert [s async for s in changes] == ["running", "paused", "running", "paused", "cancelled"]


async def test_what_a_job_does_to_itself_shows_in_the_parent():
    async with open_work(size=1) as scheduler:
        job = scheduler.spawn("step_aside")
        async for status in job.changes():
            if status == "paused":
                assert job.priority == 1
                job.resume()
        assert await job.result() == 1


async def test_children_follow_their_parent_and_fail_it(tmp_path):
    go, never = tmp_path / "go", tmp_path / "never"
    with pytest.RaisesGroup(pytest.RaisesGroup(work.Refused)):
        async with open_work(size=1) as scheduler:
            parent = scheduler.spawn("pid", priority=7)
            child = parent.spawn("wait", go)
            await begun(go)
            parent.pause()
            parent.set_priority(3)
            assert (parent.status, child.status, child.priority) == ("paused", "paused", 3)
            parent.resume()
            go.touch()
            assert await parent.result() == await child.result()

            parent = scheduler.spawn("wait", never)
            sibling = parent.spawn("wait", never)
            parent.spawn("refuse")
    assert (parent.status, sibling.status) == ("failed", "cancelled")


async def test_a_local_job_is_the_parent_of_what_it_runs(tmp_path):
    log = tmp_path / "log"
    async with open_work(size=1) as processes, open_scheduler() as scheduler:
        job = scheduler.spawn(processes.run, "tick", log, priority=9)
        await eventually(lambda: "9" in words(log))
        job.set_priority(4)
        await eventually(lambda: "4" in words(log))
        job.pause()
        assert processes.statistics().paused == 1
        job.cancel()
    assert job.status == "cancelled"


@pytest.mark.slow
async def test_a_plain_job_hears_its_cancellation_or_is_left_behind(tmp_path, caplog):
    async with open_work(size=1, grace=60) as scheduler:
        job = scheduler.spawn("hold_until_cancelled", tmp_path / "began")
        after = scheduler.spawn("pid")
        await eventually((tmp_path / "began").exists)
        job.cancel()
    assert (job.status, after.status, caplog.text) == ("cancelled", "completed", "")

    async with open_work(size=1, grace=0.05) as scheduler:
        pids = scheduler.pids
        job = scheduler.spawn("hold", tmp_path / "never")
        await begun(tmp_path / "never")
        scheduler.cancel_scope.cancel()
    assert job.status == "cancelled" and all(map(is_gone, pids))
    assert "'hold' has not ended 0.05 s after it was cancelled" in caplog.text


async def test_the_tracer_and_statistics_see_into_the_processes():
    events = []
    async with open_work(size=2, tracer=events.append) as scheduler:
        plain, nested = scheduler.spawn("pid", priority=1), scheduler.spawn("fan_out", priority=8)
        before = scheduler.statistics()
    assert (before.jobs, before.priorities[1].queued, before.priorities[8].queued) == (2, 1, 1)
    assert [e.kind for e in events if e.job_id == plain.id] == ["spawned", "step", "completed"]
    inner = [(e.job_name, e.kind) for e in events if e.parent_id == nested.id]
    assert sorted(inner) == sorted([("echo", k) for k in ("spawned", "step", "completed")] * 2)
    after = scheduler.statistics()
    steps = [e.priority for e in events if e.kind == "step"]
    assert [after.priorities[p].steps for p in (1, 8)] == [1, steps.count(8)]
    assert after.jobs == 0 and after.priorities[1].run_time > 0


async def test_a_dead_process_fails_its_own_jobs_and_is_replaced(tmp_path):
    async def run(*call):
        with pytest.raises(WorkerDied, match="signal 9"):
            await scheduler.run(*call)

    async with open_work(size=1) as scheduler:
        [first] = scheduler.pids
        async with trio.open_nursery() as callers:
            callers.start_soon(run, "wait", tmp_path / "never")
            await begun(tmp_path / "never")
            callers.start_soon(run, "die")
            await trio.testing.wait_all_tasks_blocked()
            unsent = scheduler.spawn("pid")
        assert [await unsent.result()] == scheduler.pids != [first]
        try:
            await run("die_leaving_a_fork", tmp_path / "go")
        finally:
            (tmp_path / "go").touch()


async def test_what_a_process_had_started_ends_with_it():
    async with open_work(size=1) as scheduler:
        program = await scheduler.run("start_a_program")
        with pytest.raises(WorkerDied):
            await scheduler.run("die")
        await eventually(lambda: is_gone(program))
        program = await scheduler.run("start_a_program")
    await eventually(lambda: is_gone(program))


async def test_each_process_has_a_watchdog_for_as_long_as_it_lives():
    def children():
        with subprocess.Popen(["ps", "-A", "-o", "pid=,ppid="], stdout=subprocess.PIPE) as ps:
            pairs = [tuple(map(int, line.split())) for line in ps.stdout]
        return {pid for pid, parent in pairs if parent == os.getpid() and pid != ps.pid}

    before = children()
    async with open_work(size=1) as scheduler:
        with pytest.raises(WorkerDied):
            await scheduler.run("die")
        worker = await scheduler.run("pid")
        [watchdog] = children() - before - {worker}
        os.kill(watchdog, signal.SIGKILL)
        await eventually(lambda: len(children() - before - {watchdog}) == 2)
    assert children() <= before


async def test_jobs_do_not_wait_for_a_process_that_cannot_restart(tmp_path, monkeypatch):
    module = tmp_path / "short_lived.py"
    module.write_text(f"from {work.__name__} import functions")
    monkeypatch.syspath_prepend(tmp_path)
    async with open_process_scheduler("short_lived:functions", size=1) as scheduler:
        module.write_text("import left_pad")
        with pytest.raises(WorkerDied):
            await scheduler.run("die")
        with pytest.raises(WorkerDied, match=r"(?s)no process is left.*left_pad"):
            await scheduler.run("pid")


async def test_processes_share_an_arena_and_allocate_from_it_at_once():
    async with open_work(size=2) as scheduler:
        with pytest.raises(durable.SerializationError, match="shared=True"):
            scheduler.spawn("fill", Arena(8), 0, 1)
        assert await scheduler.spawn("fill", Arena(8, shared=True), 0, 1).result() == [0]
        with Arena(1 << 20, shared=True) as arena:
            view = arena.alloc(8)
            view[:] = b"shouting"
            await scheduler.run("shout", arena, 0, 8)
            assert view == b"SHOUTING"
            jobs = [scheduler.spawn("fill", arena, byte, 5000) for byte in range(4)]
            for byte, offsets in enumerate([await job.result() for job in jobs]):
                assert {bytes(arena.view(offset, 8)) for offset in offsets} == {bytes([byte]) * 8}
            assert arena.mark() == 8 + 4 * 5000 * 8


SCRIPT = """
import sys, trio
from tests.scheduling.work import *
from trio_durable.scheduling import open_process_scheduler

class Mine(Exception):
    pass

def mine() -> None:
    raise Mine

functions.append(mine)

async def main():
    async with open_process_scheduler("__main__:functions", size=2, grace=0.1) as scheduler:
        try:
            await scheduler.run(mine)
        except Mine:
            with Arena(8, shared=True) as arena:
                await scheduler.run(fill, arena, 1, 1)
                print("pids", *scheduler.pids, flush=True)
        if "hold" in sys.argv:
            await scheduler.run(hold_the_gil)
        elif "wait" in sys.argv:
            await scheduler.run(wait, Path("never"))

if GUARD:
    try:
        trio.run(main)
    except KeyboardInterrupt:
        print("interrupted")
"""


def script(folder, guard="__name__ == '__main__'"):
    (folder / "app.py").write_text(SCRIPT.replace("GUARD", guard))
    return sys.executable, "app.py"


@pytest.mark.slow
def test_no_process_outlives_its_killed_parent(tmp_path):
    with running(*script(tmp_path), "hold", cwd=tmp_path) as parent:
        pids = line_with(parent, "pids").split()[1:]
        line_with(parent, "holding")
    assert len(pids) == 2 and until(lambda: all(map(is_gone, pids)))


def test_ctrl_c_comes_out_bare_once_the_job_has_unwound(tmp_path):
    with running(*script(tmp_path), "wait", cwd=tmp_path) as parent:
        pids = line_with(parent, "pids").split()[1:]
        until((tmp_path / "never.began").exists)
        parent.send_signal(signal.SIGINT)
        line_with(parent, "interrupted")
    assert (tmp_path / "never.ended").exists() and all(map(is_gone, pids))


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    with running(*script(tmp_path, "True"), cwd=tmp_path) as parent:
        line_with(parent, "if __name__ == '__main__'")
        assert parent.wait() == 1


WITHOUT_LINUX = """
import fcntl, os, sys

for module in (os, fcntl):
    for name in dir(module):
        if name.startswith(("memfd_", "eventfd", "pidfd_", "sched_", "pipe2", "O_TMP", "F_OFD_")):
            delattr(module, name)

def refuse(event, args):
    if event == "open" and str(args[0]).startswith(("/proc", "/dev/shm")):
        raise SystemError(args[0])
    if event == "ctypes.dlsym" and args[1] == "prctl":
        raise SystemError("prctl")

sys.addaudithook(refuse)
print("not linux", flush=True)
"""


def test_it_uses_nothing_that_only_linux_has(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LINUX)
    env = environment()
    env["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    done = subprocess.run(script(tmp_path), cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("not linux") == 3 and "pids" in done.stdout


async def test_any_number_of_async_jobs_wait_at_once():
    async with open_work(size=1) as scheduler:
        held = [scheduler.spawn("nap", 600) for _ in range(1000)]
        await scheduler.run("nap", 0)  # It is last in the backlog.
        assert {job.status for job in held} == {"running"}
        scheduler.cancel_scope.cancel()
    assert {job.status for job in held} == {"cancelled"}


async def test_under_any_controls_every_job_ends_and_the_processes_stay_usable():
    rng, ids = random.Random(0), []
    calls = [("pid",), ("nap", 0.005), ("hold", None), ("fan_out",), ("step_aside",)]

    def tracer(event):
        if event.kind == "spawned":
            ids.append(event.job_id)

    async def run(*call):
        with contextlib.suppress(JobCancelled):
            await scheduler.run(*call, priority=rng.randrange(11))

    async with open_work(size=2, tracer=tracer) as scheduler, trio.open_nursery() as callers:
        pids = scheduler.pids
        for _ in range(400):
            callers.start_soon(run, *rng.choice(calls))
            await trio.sleep(rng.choice([0, 0, 0.001]))
            for id in ids[-3:]:
                with contextlib.suppress(LookupError):
                    job = scheduler.job(id)
                    move = partial(job.set_priority, rng.randrange(11))
                    spawn = partial(job.spawn, *rng.choice(calls))
                    rng.choice([job.pause, job.resume, job.cancel, move, spawn])()
        while callers.child_tasks:
            for id in ids:
                with contextlib.suppress(LookupError):
                    scheduler.job(id).resume()
            await trio.sleep(0.01)
        assert (scheduler.statistics().jobs, scheduler.statistics().paused) == (0, 0)
        assert await scheduler.run("pid") in pids == scheduler.pids
