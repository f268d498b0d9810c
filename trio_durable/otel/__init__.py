"""OpenTelemetry traces and metrics. It needs ``trio-durable[otel]``."""

from ._instrument import instrument, uninstrument
from ._metrics import scheduler_tracer

__all__ = ["instrument", "scheduler_tracer", "uninstrument"]
