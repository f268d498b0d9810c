"""Starting real processes that the test owns, and waiting for what they do."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
COMMAND = (sys.executable, "-m", "trio_durable")


def environment(**more):
    return {**os.environ, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in more.items()}}


@contextlib.contextmanager
def running(*command, cwd=ROOT, **variables):
    """A process whose output is in ``stdout``, and which is killed if it outlasts the block."""
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**variables),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def line_with(process, text):
    seen = []
    for line in process.stdout:
        if text in line:
            return line
        seen.append(line)
    raise AssertionError(f"the process ended without printing {text!r}:\n{''.join(seen)}")


@contextlib.contextmanager
def worker(store, functions, *options, **variables):
    with running(*COMMAND, "worker", functions, "--store", store, *options, **variables) as process:
        line_with(process, "ready")
        yield process


def until(condition):
    """Poll what only another process can change. The limit is there to end a hang."""
    deadline = time.monotonic() + 90
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def require(program):
    if (path := shutil.which(program)) is None:
        give_up = pytest.fail if os.environ.get("TRIO_DURABLE_NO_SKIP") else pytest.skip
        give_up(f"{program} is not installed")
    return path
