"""Attaching spans and metrics to engines."""

import logging
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

from opentelemetry import metrics, trace

from .._core.run import Run
from .._functions.function import AnyFunction
from .._inspect import observing
from .._records.journal import Kind, Settled
from .._records.requests import Append, Continue, Finish
from .._steps.info import Info
from .._stores.interface import Store
from . import _counts
from ._metrics import Instruments
from ._spans import Spans

logger = logging.getLogger("trio_durable")


class _Telemetry:
    """One engine's `Observer`."""

    def __init__(self, store: Store, spans: Spans, instruments: Instruments) -> None:
        self._store = store
        self._spans = spans
        self._instruments = instruments
        _counts.watch(store)

    def committed(self, operations: int, seconds: float) -> None:
        self._instruments.commit_size.record(operations)
        self._instruments.commit_time.record(seconds)

    def flushed(self, run: Run, request: Append) -> None:
        calls = run.settled_calls or {}
        try:
            for entry in request.entries:
                if isinstance(entry, Settled):
                    call = calls.pop(entry.called, None)
                    if call is not None and call.kind is not Kind.STEP:
                        self._spans.call(run.execution, call, entry)
            if isinstance(request.exit_reason, Finish | Continue):
                times = run.began_at, self._store.now()
                self._spans.execution(run.execution, times, request.exit_reason)
        except Exception:
            logger.exception("a span could not be recorded")  # It must not stop the engine.

    async def attempt(self, fn: AnyFunction, info: Info, code: Callable[[], Awaitable[Any]]) -> Any:
        began, outcome = perf_counter(), "cancelled"
        try:
            with self._spans.attempt(fn.name, info):
                try:
                    value = await code()
                except Exception:
                    outcome = "error"
                    raise
                outcome = "value"
                return value
        finally:
            labels = {"durable.function": fn.name, "durable.outcome": outcome}
            self._instruments.step_time.record(perf_counter() - began, labels)

    def close(self) -> None:
        _counts.forget(self._store)


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Trace and measure each engine that opens from now on, by default to the global providers."""
    instruments = Instruments(meter_provider)
    observing.make_observer = lambda store: _Telemetry(
        store, Spans(tracer_provider or trace.get_tracer_provider()), instruments
    )


def uninstrument() -> None:
    """Undo `instrument`, for the engines that open from now on."""
    observing.make_observer = None
