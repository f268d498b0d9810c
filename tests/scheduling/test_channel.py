import attrs
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from trio_durable.scheduling import open_channel, open_scheduler

from .support import run_virtual, seeded

overflows = ["block", "slide", "drop"]


@pytest.mark.parametrize(("overflow", "kept"), [("slide", [3, 4]), ("drop", [0, 1])])
async def test_a_lossy_buffer_keeps_its_end_and_counts_the_rest(overflow, kept):
    send, receive = open_channel[int](2, overflow=overflow)
    with send:
        for n in range(5):
            await send.send(n)
    assert [n async for n in receive] == kept
    assert send.statistics().dropped == receive.statistics().dropped == 3


async def test_a_fixed_buffer_makes_the_sender_wait(nursery):
    send, receive = open_channel(1)
    send.send_nowait(1)
    with pytest.raises(trio.WouldBlock):
        send.send_nowait(2)
    nursery.start_soon(send.send, 2)
    await trio.testing.wait_all_tasks_blocked()
    assert send.statistics().tasks_waiting_send == 1
    assert [await receive.receive(), await receive.receive()] == [1, 2]


async def test_sliding_works_after_the_first_receiver_closes():
    send, first = open_channel(1, "slide")
    with first:
        second = first.clone()
    send.send_nowait("old")
    send.send_nowait("new")
    assert second.receive_nowait() == "new"


@pytest.mark.parametrize("overflow", overflows)
async def test_sending_to_no_receiver_is_an_error(overflow):
    send, receive = open_channel(1, overflow)
    await send.send(1)
    await receive.aclose()
    with pytest.raises(trio.BrokenResourceError):
        await send.send(2)


async def test_the_channel_ends_when_the_last_sender_closes():
    send, receive = open_channel(1)
    async with send:
        clone = send.clone()
    with clone, pytest.raises(trio.WouldBlock):
        receive.receive_nowait()
    with pytest.raises(trio.EndOfChannel):
        await receive.receive()


@pytest.mark.parametrize("overflow", overflows)
async def test_a_send_that_has_delivered_is_not_cancelled(overflow):
    send, receive = open_channel(1, overflow)
    async with open_scheduler(boost=0) as scheduler:
        sender = scheduler.spawn(send.send, "item")

        async def cancel_it():
            assert receive.receive_nowait() == "item"
            sender.cancel()

        scheduler.spawn(cancel_it)
    assert sender.status == "completed"


@pytest.mark.parametrize(
    ("size", "overflow", "message"),
    [(1, "sliding", "'slide'"), (0, "slide", "1 or more"), (-1, "block", "max_buffer_size")],
)
def test_bad_options_are_refused(size, overflow, message):
    with pytest.raises(ValueError, match=message):
        open_channel(size, overflow)


@seeded
@given(
    st.sampled_from(overflows),
    st.integers(1, 3),
    st.lists(st.tuples(st.booleans(), st.integers(0, 10), st.integers(0, 4)), max_size=12),
)
def test_no_item_is_lost_or_doubled_under_cancellation(overflow, size, users):
    send, receive = open_channel(size, overflow)
    sent, received = [], []

    async def user(name, sends, patience):
        for n in range(5):
            with trio.move_on_after(patience):
                if sends:
                    await send.send((name, n))
                    sent.append((name, n))
                else:
                    received.append(await receive.receive())

    async def main():
        async with open_scheduler() as scheduler:
            jobs = [
                scheduler.spawn(user, name, sends, patience, priority=level)
                for name, (sends, level, patience) in enumerate(users)
            ]
            for job in jobs[::3]:
                job.pause()
                await trio.sleep(1)
                job.cancel()
        send.close()
        received.extend([item async for item in receive])

    run_virtual(main)
    assert len(set(received)) == len(received) == len(sent) - send.statistics().dropped
    assert set(received) <= set(sent)


def test_statistics_have_all_that_trios_have():
    (ours, receive), (trios, theirs) = open_channel(3), trio.open_memory_channel(3)
    for send in (ours, ours, trios, trios):
        send.send_nowait(None)
    receive.receive_nowait()
    theirs.receive_nowait()
    assert attrs.asdict(ours.statistics()) == attrs.asdict(trios.statistics()) | {"dropped": 0}
    assert ours.statistics().peak_buffer_used == 2
