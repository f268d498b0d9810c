"""Generated asyncio programs replay as they ran. Set EXAMPLES for a longer search."""

import contextlib
import json
import os
import random
import subprocess
import sys

import pytest
import trio

import trio_durable as durable

from .programs import ended, generate, interpret_asyncio, open_world, traces


async def record(world, seed):
    chance, id = random.Random(seed), f"seed-{seed}"
    async with world.engine([interpret_asyncio], linger=chance.choice([0, 1000])) as engine:
        handle = await engine.start(
            id, interpret_asyncio, [generate(chance, depth) for depth in (2, 1 + seed % 3)]
        )
        if chance.random() < 0.3:
            await trio.sleep(chance.choice([0.5, 1, 2]))
            with contextlib.suppress(durable.Conflict):
                await engine.cancel(id)
        with trio.fail_after(10_000):
            await ended(handle)
        return (await handle.history()).export(), traces.pop(id)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:coroutine 'Interpreter.block' was never awaited")
def test_they_run_on_from_every_point_in_a_process_with_another_hash_seed(tmp_path):
    with open_world() as world:
        seeds = range(int(os.environ.get("EXAMPLES", 25)))
        recorded = [trio.run(record, world, seed, clock=world.clock) for seed in seeds]
    (file := tmp_path / "histories.json").write_text(json.dumps(recorded))
    other = subprocess.run(
        [sys.executable, "-W", "ignore", "-m", "tests.asyncio_workflows.programs", file],
        env=os.environ | {"PYTHONHASHSEED": str(hash("this process's") % 1000 + 1)},
        capture_output=True,
        text=True,
    )
    assert other.returncode == 0, other.stderr[-3000:]
    assert int(other.stdout) > 10 * len(seeds)
