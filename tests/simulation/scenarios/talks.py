"""Requests to a workflow that continues and then ends, and messages that race with two endings."""

import contextlib

import trio

import trio_durable as durable
from trio_durable._transitions import signals
from trio_durable._values import plain

from ..scenario import Scenario, persist

REQUESTS = 4
NOTES = 5
JOBS = 3
PAUSES = [0, 0.005, 0.5, 2]
# Far longer than the faults last.
PATIENCE = 10_000


@durable.function
async def ledger(ctx: durable.Context, entries: list[int], last: bool) -> list[list[int]]:
    enough = ctx.semaphore(0)

    async def enter(number: int) -> int:
        await ctx.set_state("entering", number)
        entries.append(number)
        enough.release()
        return len(entries)

    async with ctx.serve(enter):
        await enough.acquire()
        await enough.acquire()
    if not last:
        await ctx.continue_as_new(entries, True)
    notes = await ctx.close_mailbox("notes", int)
    await ctx.sleep(2)
    return [entries, notes]


@durable.function
async def clerk(ctx: durable.Context, number: int) -> int | None:
    with contextlib.suppress(durable.Conflict):
        return await ctx.ask("ledger", "enter", number).returns(int)


@durable.function
def do_job(info: durable.Info, number: int) -> None:
    info.dependency(Talks).jobs.setdefault(info.id, number)


@durable.function
async def odd_job(ctx: durable.Context) -> None:
    await ctx.run(do_job, await ctx.receive("jobs", int))


class Talks(Scenario):
    functions = (ledger, clerk, odd_job)

    def __init__(self, simulation):
        super().__init__(simulation)
        self.answers, self.notes, self.jobs = {}, [], {}

    async def drive(self):
        client = self.client
        await self.send_note(-1)  # It is held, as the ledger has yet to start.
        await persist(lambda: client.start("ledger", ledger, [], False))
        await persist(lambda: client.start("clerk", clerk, REQUESTS))
        async with trio.open_nursery() as nursery:
            for number in range(REQUESTS):
                nursery.start_soon(self.ask, number)
            nursery.start_soon(self.send_notes)
            for number in range(JOBS):
                await trio.sleep(self.random.choice(PAUSES))
                await persist(lambda number=number: self.send_job(number))

    def send_job(self, number):
        start = self.client.start("odd job", odd_job).reuse()
        return start.with_message("jobs", number, key=str(number))

    async def ask(self, number):
        def request():
            return self.client.ask("ledger", "enter", number).key(str(number))

        await trio.sleep(self.random.choice(PAUSES))
        with trio.move_on_after(PATIENCE) as scope, contextlib.suppress(durable.Conflict):
            while number not in self.answers:
                try:
                    self.answers[number] = first = await persist(request)
                    again = await persist(request)
                    self.expect(again == first, "each request is applied once", first, again)
                except durable.Blocked:
                    await trio.sleep(100)
                    await self.simulation.resume_suspects()
        self.expect(not scope.cancelled_caught, "no asker waits for ever", number)

    async def send_notes(self):
        with contextlib.suppress(durable.Conflict):
            for number in range(NOTES):
                await trio.sleep(self.random.choice(PAUSES))
                await self.send_note(number)

    async def send_note(self, number):
        topic = "other" if number % 3 == 0 else "notes"
        await persist(lambda: self.client.send("ledger", topic, number, key=str(number), hold=1e6))
        self.notes.append(number)

    def unread(self, id):
        store = self.simulation.writer.store
        found = store.read(lambda view: signals.unread(view, view.execution(id)))
        return [plain(value) for each in found.values() for value in each.values]

    async def result(self, id):
        return (await (await self.client.get(id)).describe()).result

    async def judge(self):
        jobs = list(self.jobs.values())
        self.expect(jobs == list(range(JOBS)), "reuse leaves no message unread", jobs)
        if (ended := await self.result("ledger")) is None:
            return
        entries, read = ended
        if (place := await self.result("clerk")) is not None:
            self.answers[REQUESTS] = place
        applied = [(number, place) for place, number in enumerate(entries, 1)]
        once = sorted(applied) == sorted(self.answers.items())
        self.expect(once, "each request is applied once", entries, self.answers)
        shown = sorted(read + self.unread("ledger"))
        self.expect(shown == self.notes, "each message is read or shown as unread", shown)
