"""Generated programs, with messages, promises and cancels from outside."""

import contextlib

import trio

import trio_durable as durable
from tests.generated.programs import MANNERS, TOPICS, interpret, seen

from ..scenario import Scenario, persist


def program(random):
    lines = [[["catch", _block(random, 2)]] for _ in range(random.randint(1, 3))]
    return [["nursery", lines], ["step", "plain", 0, None]]


def _block(random, depth):
    return [_statement(random, depth) for _ in range(random.randint(1, 2))]


def _statement(random, depth):
    pick, seconds = random.choice, random.randint(0, 3)
    if not depth or random.random() < 0.25:
        step = ["step", pick(MANNERS), seconds, pick([None, None, 2])]
        return pick(
            [
                *[step] * 4,
                ["spawn", pick(MANNERS), seconds],
                ["rivals", pick(MANNERS), seconds, 1],
                ["receive", pick(TOPICS), seconds],
                ["post", pick(TOPICS)],
                *([name, seconds] for name in ("sleep", "cancel", "put", "take", "promise")),
                *([name] for name in ("fail", "join")),
            ]
        )
    one, other = _block(random, depth - 1), _block(random, depth - 1)
    return pick(
        [
            *([name, [one, other]] for name in ("nursery", "race")),
            *([name, one, other] for name in ("cleanup", "compensate")),
            *([name, seconds, one] for name in ("semaphore", "limit")),
            ["gather", [one, other], pick([None, 1]), pick([True, False])],
            ["deadline", seconds, pick([True, False]), one],
            ["call", pick(["run", "rpc", "rpc", "spawn"]), pick([None, seconds]), one],
        ]
    )


class Programs(Scenario):
    functions = (interpret,)

    async def drive(self):
        async with trio.open_nursery() as nursery:
            for number in range(self.random.randint(1, 3)):
                nursery.start_soon(self.run_program, f"program-{number}")

    async def run_program(self, id):
        client, random, lines = self.client, self.random, program(self.random)
        await persist(lambda: client.start(id, interpret, lines, id))
        for n in range(random.randint(0, 3)):
            await trio.sleep(random.choice([0, 0.5, 2]))
            send = lambda n=n: client.send(id, TOPICS[n % 2], n, key=str(n))  # noqa: E731
            requests = [send, send, lambda: client.resolve(id, "answer", 42)]
            with contextlib.suppress(durable.Conflict):
                await persist(random.choice([*requests, lambda: client.cancel(id)]))

    async def judge(self):
        bugs = [i for runs in seen.traces.values() for r in runs for i in r.items if i[2] == "BUG"]
        self.expect(not bugs, "no fault shows in workflow code", bugs[:1])
