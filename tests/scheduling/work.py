"""Functions for a process scheduler. They meet the tests through files."""

import dataclasses
import os
import re
import signal
import subprocess
import sys
import time
from decimal import Decimal
from functools import partial
from pathlib import Path

import trio

import trio_durable as durable
from trio_durable.scheduling import Arena, current_job, gather


@dataclasses.dataclass
class Invoice:
    total: Decimal
    lines: tuple[str, ...]


class Refused(Exception):
    pass


def pid() -> int:
    return os.getpid()


def double(invoice: Invoice, *, times: int = 2) -> Invoice:
    return Invoice(invoice.total * times, invoice.lines * times)


async def echo(data: bytes) -> bytes:
    return data


def refuse() -> None:
    raise Refused("no", 7)


async def refuse_async() -> None:
    raise Refused("no", 7)


def leave() -> None:
    sys.exit(3)


async def leave_async() -> None:
    sys.exit(3)


def wrong_type() -> int:
    return "seven"


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def start_a_program() -> int:
    return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid


def die_leaving_a_fork(release: Path) -> None:
    if not os.fork():
        hold(release)
        os._exit(0)
    die()


def hold(release: Path | None) -> int:
    """Make ``release.began``, and wait for ``release``."""
    if release is not None:
        release.with_suffix(".began").touch()
        while not release.exists():
            time.sleep(0.002)
    return os.getpid()


def hold_until_cancelled(began: Path) -> None:
    began.touch()
    while True:
        trio.from_thread.check_cancelled()
        time.sleep(0.002)


def hold_the_gil() -> None:
    print("holding", flush=True)
    re.match("(a+)+b", "a" * 100)


async def wait(release: Path) -> int:
    try:
        release.with_suffix(".began").touch()
        while not release.exists():
            await trio.sleep(0.002)
        return os.getpid()
    finally:
        release.with_suffix(".ended").touch()


async def nap(seconds: float) -> None:
    await trio.sleep(seconds)


def note(log: Path, word: str) -> None:
    with log.open("a") as file:
        print(word, file=file)


async def note_async(log: Path, word: str) -> None:
    note(log, word)


async def tick(log: Path) -> None:
    while True:
        note(log, str(current_job().priority))
        await trio.sleep(0.002)


async def whoami() -> tuple[int, int, str]:
    return current_job().id, current_job().priority, trio.lowlevel.current_task().name


async def step_aside() -> int:
    current_job().set_priority(1)
    current_job().pause()
    await trio.lowlevel.checkpoint()
    return current_job().priority


async def fan_out() -> list[bytes]:
    return await gather(partial(echo, b"a"), partial(echo, b"b"))


def shout(arena: Arena, offset: int, n: int) -> None:
    view = arena.view(offset, n)
    view[:] = bytes(view).upper()


def fill(arena: Arena, byte: int, count: int) -> list[int]:
    offsets = []
    for _ in range(count):
        arena.alloc(8)[:] = bytes([byte]) * 8
        offsets.append(arena.mark() - 8)
    return offsets


class Secret:
    def __init__(self, text):
        self.text = text


def reverse(secret: Secret) -> Secret:
    return Secret(secret.text[::-1])


def converter():
    hooks = durable.make_converter()
    hooks.register_unstructure_hook(Secret, lambda secret: secret.text)
    hooks.register_structure_hook(Secret, lambda text, _: Secret(text))
    return hooks


functions = [
    *(pid, double, echo, refuse, refuse_async, leave, leave_async, wrong_type, die),
    *(die_leaving_a_fork, hold, hold_until_cancelled, hold_the_gil, wait, note, note_async),
    *(nap, tick, whoami, step_aside, fan_out, shout, fill, start_a_program),
]
namesakes = [pid, lambda: 1, lambda: 2]
