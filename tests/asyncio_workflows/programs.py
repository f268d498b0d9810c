"""Random asyncio programs, and a workflow that interprets them and traces all that they see.

``python -m tests.asyncio_workflows.programs FILE`` runs the histories in a file on from every
point, and fails if a trace differs from the one that was recorded.
"""

import asyncio
import contextlib
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import anyio
import trio
from trio.testing import MockClock

import trio_durable as durable
from tests.world import World
from trio_durable._records.execution import draft, new_token
from trio_durable._records.export import read_export
from trio_durable._transitions.basics import enqueue, write_entries
from trio_durable._transitions.lifecycle import insert
from trio_durable._workflow.asyncio_workflow import current_body

LEAVES = ["step", "step", "fail", "sleep", "yield", "put", "get", "set", "wait", "clock"]
BLOCKS = ["timeout", "wait_for", "anyio scope", "lock", "limit", "undo", "finally", "left", "sub"]
GROUPS = ["gather", "group", "anyio group", "first", "all", "as completed", "race"]

# By execution, what its latest run saw, each with how much of the journal came before it.
traces = defaultdict(list)


def generate(random, depth=3):
    """A list of statements, each of them a kind, some seconds, and the lists inside it."""

    def statement():
        kind = random.choice(random.choice([LEAVES, BLOCKS, GROUPS]) if depth else LEAVES)
        inside = 0 if kind in LEAVES else 1 if kind in BLOCKS else random.randint(2, 4)
        return [
            kind,
            random.choice([0, 1, 1, 2]),
            [generate(random, depth - 1) for _ in range(inside)],
        ]

    return [statement() for _ in range(random.randint(1, 2))]


@durable.function
async def step(path: str, seconds: int, fails: bool = False) -> str:
    await trio.sleep(seconds)
    if fails:
        raise OSError(path)
    return path


class Interpreter:
    def __init__(self, ctx):
        self.ctx, self.run = ctx, current_body().workflow.run
        self.queue, self.event, self.lock = asyncio.Queue(1), asyncio.Event(), asyncio.Lock()

    def see(self, path, what):
        if not current_body().closed:
            traces[self.ctx.id].append([self.run.journal.position, path, what])

    async def block(self, statements, path):
        for number, (kind, seconds, inside) in enumerate(statements):
            here = f"{path}/{number}"
            try:
                self.see(here, await self.statement(kind, seconds, inside, here))
            except TimeoutError:
                self.see(here, "timed out")
            except asyncio.CancelledError:
                self.see(here, "cancelled")
                raise
            except Exception as error:
                self.see(here, type(error).__name__)
                if seconds:
                    raise
        return path

    async def statement(self, kind, seconds, inside, path):
        ctx = self.ctx

        def part(number=0):
            return self.block(inside[number], f"{path}.{number}")

        def parts():
            return [part(number) for number in range(len(inside))]

        match kind:
            case "step" | "fail":
                return await ctx.run(step, path, seconds, kind == "fail")
            case "sleep" | "yield":
                await asyncio.sleep(seconds if kind == "sleep" else 0)
            case "put":
                await asyncio.wait_for(self.queue.put(path), 3)
            case "get":
                return await asyncio.wait_for(self.queue.get(), 3)
            case "set":
                self.event.set()
                self.event.clear()
            case "wait":
                await asyncio.wait_for(self.event.wait(), 3)
            case "clock":
                return asyncio.get_running_loop().time()
            case "timeout":
                async with asyncio.timeout(seconds):
                    await part()
            case "wait_for":
                await asyncio.wait_for(part(), seconds)
            case "anyio scope":
                with anyio.move_on_after(seconds) as scope:
                    await part()
                return scope.cancelled_caught
            case "lock" | "limit":
                lock = self.lock if kind == "lock" else ctx.limit("limit", 1)
                async with asyncio.timeout(5), lock:
                    await part()
            case "undo":
                async with ctx.compensation() as undo:
                    undo.push(step, f"undo {path}", seconds)
                    await part()
            case "finally":
                try:
                    await part()
                finally:
                    await ctx.run(step, f"finally {path}", seconds)
            case "left":
                asyncio.create_task(part())  # noqa: RUF006
            case "sub":
                await ctx.run(sub_workflow, inside[0], path)
            case "gather":
                await asyncio.gather(*parts())
            case "group":
                async with asyncio.TaskGroup() as group:
                    for each in parts():
                        group.create_task(each)
            case "anyio group":
                async with anyio.create_task_group() as group:
                    for number in range(len(inside)):
                        group.start_soon(part, number)
                    await asyncio.sleep(seconds)
                    group.cancel_scope.cancel()
            case "first" | "all":
                tasks = list(map(asyncio.create_task, parts()))
                when = asyncio.FIRST_COMPLETED if kind == "first" else asyncio.ALL_COMPLETED
                done, pending = await asyncio.wait(tasks, timeout=2, return_when=when)
                for task in pending:
                    task.cancel()
                return [tasks.index(task) for task in (*done, *pending)]
            case "as completed":
                return [await each for each in asyncio.as_completed(parts())]
            case "race":
                return await ctx.race(*parts())
        return None


@durable.function(loop="asyncio")
async def sub_workflow(ctx: durable.Context, program: list[Any], path: str) -> None:
    await Interpreter(ctx).block(program, path)


@durable.function(loop="asyncio")
async def interpret_asyncio(ctx: durable.Context, program: list[Any]) -> None:
    traces[ctx.id].clear()
    shared = Interpreter(ctx)
    blocks = [shared.block(each, str(number)) for number, each in enumerate(program)]
    await asyncio.gather(*blocks, return_exceptions=True)


async def ended(handle):
    """Wait for an execution, which may end in any way but by being blocked."""
    try:
        await handle.result()
    except durable.Blocked:
        raise
    except (OSError, ExceptionGroup, durable.ExecutionCancelled):
        pass
    return await handle.status()


@contextlib.contextmanager
def open_world():
    with tempfile.TemporaryDirectory() as path, World(path, MockClock(autojump_threshold=0)) as it:
        yield it


async def run_on_from_every_point(world, export, trace):
    execution, journal = read_export(export)
    copies = {length: f"{execution.id}/{length}" for length in range(1, len(journal))}

    def store(txn):
        for length, id in copies.items():
            txn.execution(id)
            copy = insert(
                txn, draft(id, execution.route, token=new_token(), priority=5, now=txn.now)
            )
            write_entries(txn, copy, journal[:length])
            enqueue(txn, copy)

    def upto(items, length):
        return [item for item in items if item[0] <= length]

    world.store.write(store, list(copies.values()))
    async with world.engine([interpret_asyncio], linger=1000) as engine:
        for length, id in copies.items():
            await ended(await engine.get(id))
            assert upto(traces.pop(id), length) == upto(trace, length), id
    return len(copies)


if __name__ == "__main__":
    points = 0
    for export, trace in json.loads(Path(sys.argv[1]).read_text()):
        with open_world() as world:
            points += trio.run(run_on_from_every_point, world, export, trace, clock=world.clock)
    print(points)
