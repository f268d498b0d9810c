import runpy
from pathlib import Path

import pytest
import trio

from trio_durable.scheduling import open_scheduler, open_slot

from .support import fail, give, tick


async def test_a_slot_is_idle_until_started_and_then_keeps_the_result(autojump_clock):
    async with open_slot(give) as slot:
        await trio.sleep(1)
        assert (slot.status, slot.result, slot.error) == ("idle", None, None)
        await slot.start("hello").result()
        assert (slot.status, slot.result) == ("completed", "hello")


async def test_an_error_stays_in_the_slot_until_a_restart(autojump_clock):
    async with open_slot(fail, autostart=True) as slot:
        await trio.sleep(1)
        assert (slot.status, str(slot.error)) == ("failed", "broken")
        slot.start(100)
        assert (slot.status, slot.error) == ("running", None)


async def test_restarts_never_overlap_and_only_the_latest_runs(autojump_clock):
    log = []

    async def run(label):
        log.append(label)
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(5)
            log.append(f"{label} ended")

    async with open_slot(run) as slot:
        for label in "abc":
            slot.start(label)
            await trio.sleep(1)
        await trio.sleep(10)
    assert log == ["a", "a ended", "c", "c ended"]


async def test_leaving_the_block_ends_a_paused_run_for_good(autojump_clock):
    async with open_slot(trio.sleep_forever, autostart=True) as slot:
        await trio.sleep(1)
        slot.pause()
    assert slot.status == "cancelled"
    with pytest.raises(RuntimeError, match="closed"):
        slot.start()


async def test_the_owners_error_comes_out_as_itself(autojump_clock):
    with pytest.raises(KeyError):
        async with open_slot(trio.sleep_forever, autostart=True):
            raise KeyError


async def test_a_slot_uses_the_scheduler_around_it(autojump_clock):
    async with open_scheduler() as scheduler, open_slot(give, priority=2) as slot:
        slot.start(1)
        assert scheduler.statistics().priorities[2].queued == 1


async def test_a_slot_pauses_with_the_job_that_owns_it(autojump_clock):
    log = []

    async def owner():
        async with open_slot(tick) as slot:
            slot.start(log)
            await trio.sleep_forever()

    async with open_scheduler() as scheduler:
        job = scheduler.spawn(owner)
        await trio.sleep(0.5)
        job.pause()
        await trio.sleep(10)
        job.cancel()
    assert log == ["tick"]


async def test_the_polling_example_polls_only_while_shown(capsys, autojump_clock):
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/polling.py"))
    await example["main"]()
    await trio.sleep(10)
    polls = ["polled"] * 3
    assert capsys.readouterr().out.split() == ["shown", *polls, "hidden", "shown", *polls, "closed"]
