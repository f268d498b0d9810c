import math
from random import Random

from trio_durable._core.events import TimerHeap


def test_a_heap_gives_what_a_sorted_list_would():
    random, heap, model, timers = Random(0), TimerHeap(), [], []
    for number in range(5000):
        if (roll := random.random()) < 0.5:
            model.append((at := random.randint(0, 50), number))
            timers.append((heap.add(at, number), model[-1]))
        elif roll < 0.9 and timers:
            timer, item = random.choice(timers[-300:])  # Perhaps taken or cancelled already.
            heap.cancel(timer)
            model = [each for each in model if each != item]
        elif model:
            model.remove(first := min(model))
            assert heap.take() == first[1]
        assert heap.first_at == min(model, default=(math.inf,))[0]


def test_cancelled_timers_are_not_kept():
    heap = TimerHeap()
    heap.add(0, print)
    for at in range(1, 10_000):
        heap.cancel(heap.add(at, print))
    assert len(heap._heap) < 100
