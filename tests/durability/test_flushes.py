"""The page cache survives kill -9, so only the order of system calls speaks for a power cut."""

import re
import subprocess
import sys

from tests.programs import environment, require

SCRIPT = """
import os, sys, trio, trio_durable as durable

def mark(word):
    os.write(1, b"MARK %s\\n" % word.encode())

@durable.function
async def step() -> None:
    mark("step")

@durable.function
async def flow(ctx: durable.Context) -> None:
    await ctx.promise("go", None)
    for _ in range(20):
        await ctx.run(step)

async def main():
    async with durable.open_engine(sys.argv[1], [flow]) as engine:
        mark("open")
        handle = await engine.start("it", flow)
        mark("started")
        await engine.send("it", "topic", 1)
        mark("sent")
        await engine.resolve("it", "go", None)
        mark("resolved")
        await handle.result()
        mark("result")

trio.run(main)
"""


def system_calls(tmp_path):
    """Each call once it has returned, with the files behind its descriptors."""
    log = tmp_path / "strace"
    watched = "trace=openat,write,writev,pwrite64,pwritev,fsync,fdatasync"
    subprocess.run(
        [require("strace"), "-fyo", log, "-e", watched, sys.executable, "-c", SCRIPT, "store"],
        cwd=tmp_path,
        env=environment(),
        check=True,
        capture_output=True,
    )
    unfinished = {}
    for line in log.read_text().splitlines():
        thread, call = line.split(maxsplit=1)
        if call.endswith("<unfinished ...>"):
            unfinished[thread] = call
        else:
            yield unfinished.pop(thread, "") + call


def test_a_flush_comes_before_each_step_and_each_acknowledgement(tmp_path):
    story, synchronous = "", set()
    for call in system_calls(tmp_path):
        if mark := re.search(r'"MARK (\w+)', call):
            story += f" {mark[1]} "
        elif opened := re.match(r"openat.*O_D?SYNC.*= (\d+)<.*data.mdb", call):
            synchronous.add(opened[1])
        elif on_store := re.match(r"(\w+)\((\d+)<[^>]*data.mdb", call):
            name, descriptor = on_store.groups()
            story += "F" if "sync" in name else "M" if descriptor in synchronous else "w"

    # A commit writes pages, flushes them, then writes the meta page through O_DSYNC.
    pieces = re.split(r" (\w+) ", story.partition(" open ")[2])
    before = list(zip(pieces[1::2], pieces[::2], strict=False))
    assert sorted(mark for mark, _ in before) == sorted(
        ["started", "sent", "resolved", "result", *["step"] * 20]
    )
    for mark, calls in before:
        assert "wFM" in calls, f"nothing was flushed before {mark!r}: {story}"
