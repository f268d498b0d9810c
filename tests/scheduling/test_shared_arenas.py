"""Several holders of one arena, and what happens when one of them is killed."""

import os
import sys
import threading

import pytest

from tests.programs import line_with, running, until
from trio_durable.scheduling import Arena, ArenaFull, _memory


def test_holders_allocate_from_one_top_and_closing_frees_nothing():
    with Arena(24, shared=True) as arena:
        arena.alloc(8)
        with Arena.attach(arena.name) as other:
            other.alloc(8)[:] = b"attached"
            assert (arena.mark(), other.mark(), arena.mark()) == (8, 16, 16)
            with pytest.raises(ArenaFull, match="8 of 24"):
                other.alloc(9)
        assert (arena.mark(), arena.view(8, 8)) == (16, b"attached")


def test_a_holder_carries_on_after_the_creator_has_closed():
    with Arena(16, shared=True) as arena:
        arena.alloc(8)[:] = b"creator!"
        other = Arena.attach(arena.name)
    other.alloc(8)
    assert (other.mark(), other.view(0, 8)) == (16, b"creator!")


def test_a_reset_frees_for_every_holder():
    with Arena(8, shared=True) as arena, Arena.attach(arena.name) as other:
        stale = other.alloc(8)
        arena.reset()
        other.alloc(8)
        with pytest.raises(ValueError, match="released"):
            stale[0]


def test_holders_in_several_threads_never_overlap():
    offsets = []

    def allocate():
        for _ in range(200):
            with Arena.attach(arena.name) as mine:
                mine.alloc(8)
                offsets.append(mine.mark())

    with Arena(1 << 16, shared=True) as arena:
        threads = [threading.Thread(target=allocate) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(offsets) == list(range(8, 6401, 8))


# It stops inside an allocation, with the lock held and a fork of itself alive.
STUCK = """
import os, sys, time
from trio_durable.scheduling import Arena, _memory

def stick(top, end):
    if not os.fork():
        while os.path.exists(sys.argv[1]):
            time.sleep(0.01)
        os._exit(0)
    print("locked", flush=True)
    time.sleep(600)

arena = Arena.attach(sys.argv[1])
arena.alloc(8)
_memory.Top.write = stick
arena.alloc(8)
"""


def test_a_holder_that_is_stuck_or_killed_in_an_allocation_wedges_nobody(monkeypatch):
    with Arena(64, shared=True) as arena:
        with running(sys.executable, "-c", STUCK, arena.name) as holder:
            line_with(holder, "locked")
            monkeypatch.setattr(_memory, "LOCK_SECONDS", 0.05)
            with pytest.raises(TimeoutError, match="resume it or end it"):
                arena.alloc(8)
        arena.alloc(8)
        assert arena.mark() == 16


FORKS = """
import os, time
from trio_durable.scheduling import Arena

arena = Arena(1 << 20, shared=True)
child = os.fork()
for _ in range(5000):
    arena.alloc(8)
if not child:
    arena.close()
    os._exit(0)
os.waitpid(child, 0)
print("used", Arena.attach(arena.name).mark(), arena.name, flush=True)
time.sleep(600)
"""


def test_a_fork_is_a_holder_and_a_killed_creator_leaves_no_files(tmp_path):
    with running(sys.executable, "-c", FORKS, TMPDIR=tmp_path) as creator:
        _, used, name = line_with(creator, "used").split()
        assert int(used) == 80_000
        survivor = Arena.attach(name)
    until(lambda: not os.listdir(tmp_path))
    survivor.alloc(8)
    assert survivor.mark() == 80_008
    with pytest.raises(FileNotFoundError, match="is gone"):
        Arena.attach(name)
