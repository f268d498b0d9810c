"""Those who place orders during the storm, and know what each must come to."""

import contextlib

import trio

import trio_durable as durable

from .flows import RECEIPTS, Declined, purchase

_BLAMED = "its process died"


class Customers:
    def __init__(self, engine, log):
        self._engine = engine
        self._log = log
        self.closing = False
        self.violations = []
        # The recorded steps of each finished order, by label.
        self.calls = {}
        self.resumed = 0

    async def shop(self, name, chance):
        """Place one order after another, until closing."""
        placed = 0
        while not self.closing:
            placed += 1
            id = f"{name}-{placed}"
            with self._judging(id):
                await self._order(id, chance)

    async def resume_the_blamed(self):
        """An execution that gets nowhere through five deaths is blocked for them, by design."""
        while True:
            await trio.sleep(0.5)
            async for each in self._engine.executions(status="blocked"):
                if _BLAMED in (each.blocked_reason or ""):
                    self.resumed += 1
                    with contextlib.suppress(durable.Conflict):
                        await self._engine.resume(each.id)

    async def collect_walk_ins(self):
        """See to the orders that workers took, acknowledged or not."""
        ids = {event.order for event in self._log.events() if event.kind == "acknowledged"}
        ids |= {each.id async for each in self._engine.executions(prefix="walk-in")}
        for id in sorted(ids - set(self.calls)):
            with self._judging(id):
                await self._await_end(id)

    @contextlib.contextmanager
    def _judging(self, id):
        try:
            yield
        except durable.NotFound:
            self.violations.append(f"nothing acknowledged is lost: {id!r} is")
        except durable.DurableError as error:
            self.violations.append(f"everything finishes: {id!r} raised {error!r}")

    async def _order(self, id, chance):
        engine = self._engine
        await engine.start(id, purchase)
        self._log.add("acknowledged", order=id)
        notes = list(range(chance.randrange(4)))
        for note in [*notes, None]:
            await trio.sleep(chance.uniform(0, 0.1))
            for _ in range(chance.choice([1, 2])):
                await engine.send(id, "notes", note, key=str(note))
        expected = chance.choice(["resolved", "resolved", "rejected", "cancelled", "cancelled"])
        if expected == "cancelled":
            await engine.cancel(id)
        else:
            await engine.resolve(id, "approval", expected == "resolved")
        outcome, result = await self._await_end(id)
        if outcome != expected:
            self.violations.append(f"nothing acknowledged is lost: {id!r} was {outcome}")
        elif outcome == "resolved" and result != {"notes": notes, "receipts": RECEIPTS}:
            self.violations.append(f"each message arrives once, in order: {id!r} got {result}")

    async def _await_end(self, id):
        handle, outcome, result = await self._engine.get(id), None, None
        while outcome is None:
            try:
                outcome, result = "resolved", await handle.result()
            except Declined:
                outcome = "rejected"
            except durable.ExecutionCancelled:
                outcome = "cancelled"
            except durable.Blocked as error:
                if _BLAMED not in str(error):
                    raise
                await trio.sleep(0.1)
        self._log.add("ended", order=id, outcome=outcome)
        self.calls[id] = await self._steps_of(id)
        return outcome, result

    async def _steps_of(self, id):
        steps = {}
        for call in await (await self._engine.get(id)).history():
            if call.kind == "step":
                steps[call.arguments["label"]] = call
            elif call.kind == "rpc":
                steps |= await self._steps_of(call.child_id)
        return steps
