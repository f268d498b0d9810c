"""How many Python calls one more step makes, on every thread and with trio's own included."""

import itertools
import sys
import tempfile
import threading

import trio

import trio_durable as durable

from .support import chain, each

WORKFLOWS = 200


def calls(steps):
    counter = itertools.count()

    def count(frame, event, argument):
        if event == "call":
            next(counter)

    async def work(store):
        async with durable.open_engine(store, [chain]) as engine:
            await each(WORKFLOWS, lambda n: engine.run(str(n), chain, steps))

    with tempfile.TemporaryDirectory() as store:
        threading.setprofile(count)
        sys.setprofile(count)
        try:
            trio.run(work, store)
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
    return next(counter)


def main():
    calls(1)  # The first run compiles the codecs.
    per_step = (calls(30) - calls(10)) / (20 * WORKFLOWS)
    print(f"Python calls for each further step of {WORKFLOWS} workflows: {per_step:.0f}")
