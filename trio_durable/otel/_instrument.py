"""Attaching spans and metrics to engines."""

import logging
from collections.abc import Awaitable, Callable, Container, Sequence
from time import perf_counter
from typing import Any

from opentelemetry import metrics, trace

from .._inspect import observing
from .._records.execution import Execution
from .._records.journal import Called, Kind, Settled
from .._records.requests import Continue, ExitReason, Finish
from .._stores.interface import Store
from . import _counts
from ._metrics import Instruments
from ._spans import Spans, current_origin

logger = logging.getLogger("trio_durable")


class _Telemetry:
    """One engine's `Observer`."""

    def __init__(
        self, store: Store, provider: trace.TracerProvider | None, instruments: Instruments
    ) -> None:
        self._store = store
        self._instruments = instruments
        self._latest_spans = Spans(provider or trace.get_tracer_provider())
        _counts.watch(store)

    @property
    def _spans(self) -> Spans:
        # Until the application sets the global provider, which it may do late, this is a stand-in.
        waiting = isinstance(self._latest_spans.provider, trace.ProxyTracerProvider)
        if waiting and (provider := trace.get_tracer_provider()) is not self._latest_spans.provider:
            self._latest_spans = Spans(provider)
        return self._latest_spans

    def trace(self) -> bytes:
        return current_origin()

    def committed(self, operations: int, seconds: float) -> None:
        self._instruments.commit_size.record(operations)
        self._instruments.commit_time.record(seconds)

    def flushed(
        self,
        execution: Execution,
        began_at: float,
        settled: Sequence[tuple[Called, Settled]],
        exit_reason: ExitReason | None,
        workflows: Container[str],
    ) -> None:
        try:
            for call, end in settled:
                if call.kind is not Kind.STEP:
                    self._spans.call(execution, call, end, workflows)
            if isinstance(exit_reason, Finish | Continue):
                self._spans.execution(execution, (began_at, self._store.now()), exit_reason)
        except Exception:
            logger.exception("a span could not be recorded")  # It must not stop the engine.

    async def attempt(
        self,
        execution: Execution,
        call: Called,
        number: int,
        code: Callable[[], Awaitable[Any]],
        workflows: Container[str],
    ) -> Any:
        began, outcome = perf_counter(), "cancelled"
        try:
            with self._spans.attempt(execution, call, number, workflows):
                try:
                    value = await code()
                except Exception:
                    outcome = "error"
                    raise
                outcome = "value"
                return value
        finally:
            labels = {"durable.function": call.name, "durable.outcome": outcome}
            self._instruments.step_time.record(perf_counter() - began, labels)

    def close(self) -> None:
        _counts.forget(self._store)


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Trace and measure each engine and client that opens from now on.

    By default that is to the global providers, which may be set before or after.
    """
    instruments = Instruments(meter_provider)
    observing.make_observer = lambda store: _Telemetry(store, tracer_provider, instruments)


def uninstrument() -> None:
    """Undo `instrument`, for the engines that open from now on."""
    observing.make_observer = None
