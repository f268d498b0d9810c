import ctypes
import pickle
import subprocess
import sys

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from trio_durable.scheduling import Arena, ArenaFull, Pool, current_arena, open_scheduler

from .support import seeded


@seeded
@given(st.lists(st.tuples(st.integers(1, 100), st.sampled_from([1, 8, 64, 4096])), max_size=20))
def test_allocations_are_aligned_and_never_overlap(requests):
    with Arena(1 << 17) as arena:
        views = [arena.alloc(n, align) for n, align in requests]
        for index, view in enumerate(views):
            view[:] = bytes([index]) * len(view)
        for index, (view, (n, align)) in enumerate(zip(views, requests, strict=True)):
            assert view == bytes([index]) * n
            assert ctypes.addressof(ctypes.c_char.from_buffer(view)) % align == 0


def test_a_reset_invalidates_only_what_came_after_the_mark():
    arena = Arena(64)
    kept = arena.alloc(3)
    mark = arena.mark()
    freed = arena.alloc(8)
    arena.reset(mark)
    kept[:] = b"abc"
    with pytest.raises(ValueError, match="released"):
        freed[0] = 1
    assert arena.mark() == 3


def test_a_full_arena_says_what_is_left_and_is_unchanged():
    arena = Arena(16)
    arena.alloc(8)
    with pytest.raises(ArenaFull, match=r"9 bytes .* 8 of 16"):
        arena.alloc(9)
    assert len(arena.alloc(8)) == 8


def test_bytes_that_another_object_holds_are_not_freed():
    arena = Arena(64)
    holder = pickle.PickleBuffer(arena.alloc(8))
    arena.alloc(8)
    with pytest.raises(BufferError, match="still held"):
        arena.reset()
    assert arena.mark() == 8
    holder.release()
    arena.reset()
    assert arena.mark() == 0


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda arena: Arena(0), "1 or more"),
        (lambda arena: Arena(1e6), "whole number"),
        (lambda arena: arena.alloc(-1), "0 or more"),
        (lambda arena: arena.alloc(1.5), "whole number"),
        (lambda arena: arena.alloc(1, align=3), "power of two"),
        (lambda arena: arena.reset(8), "mark"),
        (lambda arena: arena.view(60, 8), "outside"),
        (lambda arena: Arena.attach(arena.name), "shared=True"),
        (lambda arena: arena.close() or arena.alloc(0), "closed"),
    ],
)
def test_misuse_of_an_arena_is_named(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(Arena(64))


def test_other_processes_read_and_write_a_shared_arena():
    child = (
        "import sys; from trio_durable.scheduling import Arena\n"
        "view = Arena.attach(sys.argv[1]).view(0, 5); view[:] = bytes(view).upper()"
    )
    with Arena(64, shared=True) as arena:
        view = arena.alloc(5)
        view[:] = b"hello"
        subprocess.run([sys.executable, "-c", child, arena.name], check=True, timeout=60)
        assert view == b"HELLO"
        assert Arena.attach(arena.name).view(0, 5) == b"HELLO"


def test_a_closed_arenas_name_does_not_reach_its_successor():
    with Arena(64, shared=True) as arena:
        pass
    with Arena(64, shared=True), pytest.raises(FileNotFoundError, match="is gone"):
        Arena.attach(arena.name)


async def test_a_jobs_arena_ends_with_it_and_the_next_job_starts_afresh():
    async def job():
        return current_arena(), current_arena().mark(), current_arena().alloc(64)

    async with open_scheduler(arena_size=64) as scheduler:
        first, _, view = await scheduler.run(job)
        with pytest.raises(ValueError, match="released"):
            view[0]
        assert first.closed
        assert (await scheduler.run(job))[1] == 0


@pytest.mark.parametrize("shared", [False, True])
async def test_no_job_sees_the_bytes_of_another(shared):
    async def job(text):
        view = current_arena().alloc(6)
        found, view[:] = bytes(view), text
        return found, view[:]

    async with open_scheduler(shared_arenas=shared) as scheduler:
        _, kept = await scheduler.run(job, b"secret")
        found, _ = await scheduler.run(job, b"public")
    assert (found, bytes(kept)) == (bytes(6), b"secret")


async def test_a_job_that_ends_leaves_its_neighbours_bytes_alone(autojump_clock):
    async def job(text, start, seconds):
        await trio.sleep(start)
        view = current_arena().alloc(1)
        view[:] = text
        await trio.sleep(seconds)
        return bytes(view)

    async with open_scheduler() as scheduler:
        plans = [(b"a", 0, 2), (b"b", 1, 9), (b"c", 3, 1)]
        jobs = [scheduler.spawn(job, *plan) for plan in plans]
    assert [await job.result() for job in jobs] == [b"a", b"b", b"c"]


async def test_an_arena_that_is_still_held_goes_to_no_other_job():
    async def job(text):
        view = current_arena().alloc(1)
        view[:] = text
        return pickle.PickleBuffer(view)

    async with open_scheduler() as scheduler:
        held = await scheduler.run(job, b"a")
        await scheduler.run(job, b"b")
    assert bytes(held) == b"a"


async def test_jobs_can_have_shared_arenas():
    async def job():
        current_arena().alloc(2)[:] = b"hi"
        return bytes(Arena.attach(current_arena().name).view(0, 2))

    async with open_scheduler(shared_arenas=True) as scheduler:
        assert await scheduler.run(job) == b"hi"


def test_a_pool_resets_and_reuses_an_object_even_after_an_error():
    pool = Pool(list, reset=list.clear)
    with pytest.raises(KeyError), pool.lease() as first:
        first.append(1)
        raise KeyError
    assert pool.acquire() is first
    assert first == []
    assert pool.acquire() is not first


def test_a_double_or_foreign_release_is_an_error():
    pool = Pool(list)
    pool.release(obj := pool.acquire())
    for wrong in (obj, []):
        with pytest.raises(RuntimeError, match="already released, or is not from this pool"):
            pool.release(wrong)
    assert pool.statistics().idle == 1


def test_an_object_whose_reset_fails_is_not_reused():
    pool = Pool(list, reset=list.pop)
    with pytest.raises(IndexError):
        pool.release(obj := pool.acquire())
    assert pool.acquire() is not obj


def test_a_pool_keeps_no_more_than_max_idle():
    pool = Pool(object, max_idle=2)
    for obj in [pool.acquire() for _ in range(5)]:
        pool.release(obj)
    statistics = pool.statistics()
    assert (statistics.created, statistics.leased, statistics.idle) == (5, 0, 2)
