"""The instruments."""

from collections.abc import Callable

from opentelemetry import metrics

from ..scheduling import JobEvent
from ._counts import count_executions

_SECONDS = [0.0001, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600]


def _timer(meter: metrics.Meter, name: str, description: str) -> metrics.Histogram:
    return meter.create_histogram(
        name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS
    )


class Instruments:
    """The metrics that every engine records to."""

    def __init__(self, provider: metrics.MeterProvider | None) -> None:
        meter = metrics.get_meter("trio_durable", meter_provider=provider)
        self.step_time = _timer(meter, "durable.step.duration", "One attempt of a step")
        self.commit_time = _timer(
            meter, "durable.commit.duration", "One batch, until it is flushed"
        )
        self.commit_size = meter.create_histogram("durable.commit.size", "{write}", "One batch")
        meter.create_observable_gauge(
            "durable.executions", [count_executions], "{execution}", "Those stored, by status"
        )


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
