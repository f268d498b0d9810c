"""A small program that ends a supervisor's children if the supervisor is killed.

A thread in each child couldn't do it, because a long call into C can hold the GIL. This file is
run as a script, and imports only the standard library. Its argument is the supervisor's id, and
each line of its input lists the children that are alive. Each child leads a process group.
"""

import contextlib
import os
import select
import signal
import sys
import time

POLL_SECONDS = 0.2
ORPHAN_GRACE_SECONDS = 2


def children_at_death(supervisor: int) -> list[int]:
    """Wait until the supervisor has gone, and give the last list that it sent."""
    latest = partial = b""
    while True:
        # The end of the input isn't enough: a fork of the supervisor would keep the pipe open.
        orphaned = os.getppid() != supervisor
        if select.select([0], [], [], 0 if orphaned else POLL_SECONDS)[0]:
            if not (more := os.read(0, 65536)):
                break
            *_, latest, partial = (latest + b"\n" + partial + more).split(b"\n")
        elif orphaned:
            break
    return [int(pid) for pid in latest.split()]


def signal_group(leader: int, number: int) -> bool:
    """Send a signal to a process group, and say whether it still exists."""
    try:
        os.killpg(leader, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def main() -> None:
    """Ask the orphans to stop, then kill what is left of their groups."""
    # A service manager signals every process at once, and the watch must outlast that.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    orphans = children_at_death(int(sys.argv[1]))
    for pid in orphans:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + ORPHAN_GRACE_SECONDS
    while orphans and time.monotonic() < deadline:
        time.sleep(0.05)
        orphans = [pid for pid in orphans if signal_group(pid, 0)]
    for pid in orphans:
        signal_group(pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
