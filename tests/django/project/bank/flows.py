import contextlib
import contextvars
import os
import signal
from datetime import timedelta

from django.db import connection
from django.db import transaction as django_transaction
from django.utils import crypto, timezone, translation

import trio_durable as durable
from trio_durable.django import start, transaction

from .models import Entry

tenant = contextvars.ContextVar("tenant", default="nobody")
seen_by_hook = []


@contextlib.contextmanager
def hook(info):
    seen_by_hook.append(info.function)
    yield


def atomic_hook(info):
    return django_transaction.atomic()


class Gateway:
    name = "gateway"


dependencies = [Gateway()]


@transaction
def note(text: str, *, times: int = 1) -> int:
    for _ in range(times):
        Entry.objects.create(text=text)
    return Entry.objects.count()


@transaction
def misbehave(info: durable.Info, how: str) -> int:
    note(f"{how} {info.attempt}")
    match how:
        case "raise":
            raise KeyError(how)
        case "misfit":
            return "three"
        case "commit":
            with contextlib.suppress(RuntimeError), connection.cursor() as cursor:
                cursor.execute("COMMIT")
        case "hook fails":
            django_transaction.on_commit(lambda: 1 / 0)
        case "start":
            start("from a step", note, "started")
        case "tenant":
            with connection.cursor() as cursor:
                cursor.execute("SET LOCAL search_path TO nowhere")
    return 7


@transaction
def die_once(moment: str) -> int:
    """The worker that has $DOOMED is killed, just before its commit or just after."""
    Entry.objects.create(text=str(os.getpid()))
    if "DOOMED" in os.environ:
        kill = lambda: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
        kill() if moment == "before" else django_transaction.on_commit(kill)
    return os.getpid()


@durable.function
def whose(info: durable.Info) -> list[str]:
    return [tenant.get(), info.dependency(Gateway).name, *seen_by_hook[-1:]]


@durable.function
def backend(seconds: float = 0) -> int:
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid(), pg_sleep(%s)", [seconds])
        return cursor.fetchone()[0]


@durable.function
async def burst(ctx: durable.Context, count: int) -> list[int]:
    return list(await ctx.gather(*(ctx.run(backend, 0.05) for _ in range(count))))


@durable.function
async def note_async(text: str) -> int:
    await Entry.objects.acreate(text=text)
    return await Entry.objects.acount()


@durable.function
async def collect(ctx: durable.Context, count: int) -> list[int]:
    return [await ctx.receive("numbers", int) for _ in range(count)]


@durable.function
async def remind(ctx: durable.Context) -> None:
    """Waits for a child, which waits for input, and notes each day that passes meanwhile."""

    async def daily(ctx):
        while True:
            await ctx.sleep(timedelta(days=1))
            await ctx.run(note, "reminder")

    async with ctx.open_nursery() as nursery:
        nursery.start_soon(daily, ctx)
        await ctx.rpc(collect, 1).target("elsewhere")
        nursery.cancel_scope.cancel()


@durable.function
async def endless(ctx: durable.Context) -> None:
    while True:
        await ctx.sleep(60)


@durable.function
async def throttled(ctx: durable.Context) -> None:
    for text in "abc":
        await ctx.run(note, text).throttle("hourly", 1, per=3600)


@durable.function
async def queries_by_itself(ctx: durable.Context) -> int:
    return Entry.objects.count()


MISTAKES = {
    "QuerySet.count, which uses a database": lambda: Entry.objects.count(),
    "uses a thread": lambda: Entry.objects.acount(),
    "django.localdate, which reads the clock": lambda: timezone.localdate(),
    "django.get_random_string, which is random": lambda: crypto.get_random_string(8),
}


async def errs(ctx: durable.Context, mistake: str) -> None:
    translation.gettext("Reading a catalogue is no mistake.")
    await MISTAKES[mistake]()


errs_on_trio = durable.function(errs, name="errs_on_trio")
errs_on_asyncio = durable.function(errs, name="errs_on_asyncio", loop="asyncio")

functions = [each for each in list(globals().values()) if isinstance(each, durable.Function)]
