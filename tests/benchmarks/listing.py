"""What the web page costs as a store grows, and what the counting behind its charts costs a worker.

Run ``python -m tests.benchmarks.listing [SIZE [POSTGRESQL_URL]]``. A page reads up to fixed points,
so its cost rises only until the store has that much to show, which one of 1,000 hasn't and one of
30,000 has. Counting may take 3% of CPU time.
"""

import secrets
import sys
import tempfile
import time
import uuid
from contextlib import AsyncExitStack, ExitStack, closing
from functools import partial
from unittest.mock import patch

import httpx
import trio
from msgspec.structs import replace

import trio_durable as durable
from tests.transitions.support import drafted
from trio_durable._records.execution import Status
from trio_durable._records.journal import Finished, OutcomeKind, Started
from trio_durable._stores.location import open_store
from trio_durable._transitions import activity, basics, lifecycle
from trio_durable._values import Codec
from trio_durable.web import create_app

from .support import chain, each

SMALLER, BATCH = (1000, 30_000), 5000
ERRORS = [(it.__name__, Codec().encode_error(it("no"))) for it in (KeyError, OSError, ValueError)]
PAGES = [
    "/",
    "/?period=week",
    "/failures",
    "/executions",
    "/executions?status=rejected",
    "/executions?function=common",
    "/executions?function=rare",
    "/executions?tag=customer=rare&status=resolved",
    "/executions?error=KeyError&finished_since=1d",
    "/executions?target=default&order=oldest",
    "/executions?prefix=n&tag=customer=rare",
    "/execution?id=n500",
    "/workers",
]


def fill(txn, numbers, size):
    """Of any store 15% is rejected, 2% queued and 1% blocked. It has 50 of each rare thing.

    Each is written as it would end up, which is several times quicker than taking it there.
    """
    template, started = drafted(txn, "", "common"), Started(txn.now, b"{}")
    for n in numbers:
        rare, share = n % (size // 50), n % 100
        it = replace(template, id=f"n{n}", serial=lifecycle.new_serial(txn), ticket=n)
        it.function = "rare" if rare == 1 else "common"
        it.tags = {"customer": "rare"} if rare == 0 else {}
        entries = [started]
        if share < 82:
            it.status = Status.RESOLVED
            entries.append(Finished(txn.now, OutcomeKind.VALUE, b"null"))
        elif share < 97:
            it.status, (it.error, data) = Status.REJECTED, ERRORS[n % 3]
            entries.append(Finished(txn.now, OutcomeKind.ERROR, data))
        elif share < 98:
            it.status, it.blocked_reason = Status.BLOCKED, "the code no longer matches its history"
        basics.write_entries(txn, it, entries)
        txn.save(it)
        basics.add_to_lists(txn, it)
        if share < 97:
            basics.list_ending(txn, it)


def filled(location, size):
    with closing(open_store(location, create=True)) as store:
        for first in range(0, size, BATCH):
            numbers = range(first, min(first + BATCH, size))
            store.write(partial(fill, numbers=numbers, size=size), [f"n{n}" for n in numbers])
    return location


def browser(engine):
    app = create_app(engine, token=(token := secrets.token_urlsafe()))
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(app),
        base_url="http://localhost",
        headers={"authorization": token},
    )


async def compare_pages(stores, clock):
    async def cost(http, page):
        began = clock()
        (await http.get(page)).raise_for_status()
        return clock() - began

    async with AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(durable.open_engine(it)) for it in stores]
        browsers = list(map(browser, engines))
        for page in PAGES:
            # By turns, as the machine's speed drifts.
            rounds = [[await cost(http, page) for http in browsers] for _ in range(10)]
            *bases, seconds = map(min, zip(*rounds, strict=True))
            ratios = ", ".join(f"{seconds / base:.1f}" for base in bases)
            print(f"  {page}: {seconds * 1000:.1f} ms, {ratios}")


async def share_of_counting(location, steps):
    """Timed call by call, since two whole runs differ by more than counting takes."""
    spent = 0

    def timed(function):
        def call(*arguments, **keywords):
            nonlocal spent
            began = time.thread_time()
            function(*arguments, **keywords)
            spent += time.thread_time() - began

        return call

    async with durable.open_engine(location, [chain]) as engine:
        with patch.object(activity, "count", timed(activity.count)):
            began = time.process_time()
            await each(2000, lambda n: engine.run(f"run-{n}", chain, steps), at_once=200)
            return spent / (time.process_time() - began)


def main(size="1000000", url=None):
    def fresh():
        if url:
            return f"{url}?schema=listing_{uuid.uuid4().hex}"
        return stack.enter_context(tempfile.TemporaryDirectory())

    with ExitStack() as stack:
        for steps in (1, 5):
            share = trio.run(share_of_counting, fresh(), steps)
            print(f"Counting, in the CPU time of workflows of {steps} steps: {share:.1%}")
        stores = [filled(fresh(), each) for each in (*SMALLER, int(size))]
        print(f"A page from {int(size):,} executions, and its ratios to one from {SMALLER}")
        # With PostgreSQL much of the work is another process's.
        trio.run(compare_pages, stores, time.perf_counter if url else time.process_time)


if __name__ == "__main__":
    main(*sys.argv[1:])
