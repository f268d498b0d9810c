"""Temporal as a contender: its development server on a SQLite file, and one worker."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from . import orders
from .contender import STEP_SECONDS, TIMEOUT_SECONDS, serve
from .values import Order


@activity.defn
async def amend(order: Order) -> Order:
    await asyncio.sleep(STEP_SECONDS)
    return orders.changed(order)


@activity.defn
def amend_in_thread(order: Order) -> Order:
    time.sleep(STEP_SECONDS)
    return orders.changed(order)


@activity.defn
async def increment(n: int) -> int:
    return n + 1


async def in_turn(step, value, length):
    """Not local activities, whose results aren't stored before the next one starts."""
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    for _ in range(length):
        value = await workflow.execute_activity(step, value, start_to_close_timeout=timeout)
    return value


@workflow.defn
class AsyncSteps:
    @workflow.run
    async def run(self, order: Order, length: int) -> Order:
        return await in_turn(amend, order, length)


@workflow.defn
class DefSteps:
    @workflow.run
    async def run(self, order: Order, length: int) -> Order:
        return await in_turn(amend_in_thread, order, length)


@workflow.defn
class Children:
    @workflow.run
    async def run(self, order: Order, length: int) -> Order:
        for _ in range(length):
            order = await workflow.execute_child_workflow(AsyncSteps.run, args=[order, 1])
        return order


@workflow.defn
class Integers:
    @workflow.run
    async def run(self, n: int, length: int) -> int:
        return await in_turn(increment, n, length)


WORKFLOWS = {
    "async_steps": AsyncSteps,
    "def_steps": DefSteps,
    "children": Children,
    "integers": Integers,
}


@contextlib.contextmanager
def server(program, file):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        *(program, "server", "start-dev", "--headless", "--log-level=never"),
        *("--ip=127.0.0.1", f"--port={port}", f"--db-filename={file}"),
        "--sqlite-pragma=journal_mode=WAL",
        "--dynamic-config-value=frontend.enableServerVersionCheck=false",
    ]
    settings = {"TEMPORAL_VERSION_CHECK_DISABLED": "true", "HOME": str(Path(file).parent)}
    with subprocess.Popen(command, env=settings, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline(), "Temporal's server didn't start"
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


async def main(address):
    client = await Client.connect(address, data_converter=pydantic_data_converter)
    async with Worker(
        client,
        task_queue="bench",
        workflows=WORKFLOWS.values(),
        activities=[amend, amend_in_thread, increment],
        activity_executor=ThreadPoolExecutor(100),
        workflow_runner=UnsandboxedWorkflowRunner(),
    ):
        options = {"task_queue": "bench", "request_eager_start": True}
        await serve(
            lambda name, *args: client.execute_workflow(
                WORKFLOWS[name].run, args=args, id=uuid4().hex, **options
            )
        )


if __name__ == "__main__":
    with server(*sys.argv[1:]) as address:
        asyncio.run(main(address))
