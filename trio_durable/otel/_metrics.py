"""The instruments."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable

from opentelemetry import metrics

from .._errors import StoreError
from .._records.execution import Status
from .._stores.interface import Store
from ..scheduling import JobEvent

_SECONDS = [0.0001, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600]

# A store is here once for each engine that has it open. The lock keeps it open while it is read.
_stores: list[Store] = []
_lock = threading.Lock()


def _count_executions(options: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    counts: Counter[Status] = Counter()
    with _lock:
        if not _stores:
            return []
        try:
            for store in set(_stores):
                counts.update(store.read(lambda reader: reader.counts()))
        except StoreError:
            return []
    return [metrics.Observation(counts[each], {"durable.status": each.value}) for each in Status]


def _timer(meter: metrics.Meter, name: str, description: str) -> metrics.Histogram:
    return meter.create_histogram(
        name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS
    )


class Instruments:
    """Those of the engines."""

    def __init__(self, provider: metrics.MeterProvider | None) -> None:
        meter = metrics.get_meter("trio_durable", meter_provider=provider)
        self.step_time = _timer(meter, "durable.step.duration", "One attempt of a step")
        self.commit_time = _timer(
            meter, "durable.commit.duration", "One batch, until it is flushed"
        )
        self.commit_size = meter.create_histogram("durable.commit.size", "{write}", "One batch")
        meter.create_observable_gauge(
            "durable.executions", [_count_executions], "{execution}", "Those stored, by status"
        )

    def watch(self, store: Store) -> None:
        """Count this store's executions, until `forget`."""
        with _lock:
            _stores.append(store)

    def forget(self, store: Store) -> None:
        """The store is about to close."""
        with _lock:
            _stores.remove(store)


def scheduler_tracer(
    meter_provider: metrics.MeterProvider | None = None,
) -> Callable[[JobEvent], None]:
    """A ``tracer`` for :func:`~trio_durable.scheduling.open_scheduler` that records metrics."""
    meter = metrics.get_meter("trio_durable", meter_provider=meter_provider)
    waited = _timer(meter, "durable.scheduler.wait", "From a job's wake-up to its turn")
    ran = _timer(meter, "durable.scheduler.run", "One turn of a job")
    events = meter.create_counter("durable.scheduler.events", "{event}", "Changes in jobs' states")

    def tracer(event: JobEvent) -> None:
        priority = {"durable.priority": event.priority}
        if event.kind == "step":
            waited.record(event.waited, priority)
            ran.record(event.ran, priority)
        else:
            events.add(1, {**priority, "durable.event": event.kind})

    return tracer
