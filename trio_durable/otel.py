"""OpenTelemetry traces and metrics. It needs ``trio-durable[otel]``.

The ids of spans follow from the store, so that any process can add to an execution's trace.
"""

import contextlib
import contextvars
import functools
import logging
import os
import struct
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import trio
from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from ._inspect import inspector
from ._portal import running_asyncio_loop
from ._records import keys
from ._records.execution import Execution, Status
from ._records.journal import Called, Kind, OutcomeKind, Settled
from ._records.requests import Continue, ExitReason, Finish
from ._stores.interface import Store
from ._values import describe_error
from .scheduling import JobEvent

__all__ = ["instrument", "scheduler_tracer", "uninstrument"]

logger = logging.getLogger("trio_durable")


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Trace and measure each engine and client that opens from now on.

    By default that is to the global providers, which may be set before or after.

    An execution follows the sampling decision of the span that started it. Any other, such as a
    detached or scheduled one, has a trace of its own. An execution, and each call but a step, gets
    its span when its outcome reaches the disk, so a terminated one has no root span.

    ``durable.executions`` is left out if the store doesn't answer in 2 s, or in 0.25 s when you
    collect on an event loop's thread. Engines never wait for a collection.
    """
    meter = metrics.get_meter("trio_durable", meter_provider=meter_provider)
    histograms = (
        _timer(meter, "durable.step.duration", "One attempt of a step"),
        _timer(meter, "durable.commit.duration", "One batch, until it is flushed"),
        meter.create_histogram("durable.commit.size", "{write}", "One batch"),
    )
    meter.create_observable_gauge(
        "durable.executions", [_count_executions], "{execution}", "Those stored, by status"
    )
    inspector.make_observer = lambda store: _Telemetry(store, tracer_provider, histograms)
    inspector.find_trace = _current_origin


def uninstrument() -> None:
    """Undo `instrument`, for the engines that open from now on."""
    inspector.make_observer = inspector.find_trace = None


# Spans.

# `Origin.trace` begins with the trace id. If a span was current at the start, its id and
# flags follow, and then its trace state as W3C's header has it.
_ORIGIN = struct.Struct(">16sQB")
_MAX_STATE_BYTES = 512

# The trace and span id that the next span must have.
_chosen: contextvars.ContextVar[tuple[int, int] | None] = contextvars.ContextVar(
    "ids", default=None
)


class _Ids(RandomIdGenerator):
    def generate_trace_id(self) -> int:
        return super().generate_trace_id() if (ids := _chosen.get()) is None else ids[0]

    def generate_span_id(self) -> int:
        return super().generate_span_id() if (ids := _chosen.get()) is None else ids[1]


@functools.lru_cache(maxsize=8)
def _tracer_of(provider: trace.TracerProvider) -> trace.Tracer:
    tracer = provider.get_tracer("trio_durable")
    # The API has no way to choose a span's id, or to ask the sampler, but the SDK's tracer has.
    if hasattr(tracer, "id_generator"):
        tracer.id_generator = _Ids()
    return tracer


def _current_origin() -> bytes:
    """The current span in the form of `Origin.trace`, or nothing if there is none."""
    span = trace.get_current_span().get_span_context()
    if not span.is_valid:
        return b""
    state = span.trace_state.to_header().encode()
    origin = _ORIGIN.pack(span.trace_id.to_bytes(16), span.span_id, span.trace_flags)
    return origin + state if len(state) <= _MAX_STATE_BYTES else origin


def _trace_id(execution: Execution) -> int:
    return int.from_bytes(execution.origin.trace[:16])


def _origin(execution: Execution) -> Context:
    """The context of the request that started this execution or its first ancestor."""
    if len(execution.origin.trace) < _ORIGIN.size:
        return Context()
    _, span_id, flags = _ORIGIN.unpack_from(execution.origin.trace)
    state = trace.TraceState.from_header([execution.origin.trace[_ORIGIN.size :].decode()])
    span = trace.SpanContext(_trace_id(execution), span_id, True, trace.TraceFlags(flags), state)
    return _context_of(span)


def _context_of(span: trace.SpanContext) -> Context:
    return trace.set_span_in_context(trace.NonRecordingSpan(span), Context())


def _span_id(name: str, seed: bytes) -> int:
    return int.from_bytes(keys.digest(f"span {name}", seed)[:8])


def _enclosing(execution: Execution, call_id: str, workflows: Container[str]) -> int:
    """The span of the innermost sub-workflow around a call, or else that of the execution."""
    # A call's id extends that of its branch, which may be a sub-workflow or a plain task.
    while call_id := call_id.rpartition(".")[0]:
        if call_id in workflows:
            return _span_id(call_id, execution.token)
    return _span_id("execution", execution.token)


class _Telemetry:
    """One engine's `Observer`.

    A step's attempt is a live span. Any other is made once, when its end reaches the disk.
    """

    def __init__(
        self,
        store: Store,
        provider: trace.TracerProvider | None,
        histograms: Sequence[metrics.Histogram],
    ) -> None:
        self._store, self._provider = store, provider
        self._step_time, self._commit_time, self._commit_size = histograms
        self._counts = inspector.Gauge(store, lambda reader: reader.counts())
        _counts.append(self._counts)

    @property
    def _tracer(self) -> trace.Tracer:
        # The application may set the global provider late.
        return _tracer_of(self._provider or trace.get_tracer_provider())

    def committed(self, operations: int, seconds: float) -> None:
        self._commit_size.record(operations)
        self._commit_time.record(seconds)

    def close(self) -> None:
        with contextlib.suppress(ValueError):  # A forked child has forgotten it already.
            _counts.remove(self._counts)
            self._counts.close()

    @contextmanager
    def attempt(
        self, execution: Execution, call: Called, number: int, workflows: Container[str]
    ) -> Iterator[None]:
        began, outcome = perf_counter(), "cancelled"
        context = self._under(execution, _enclosing(execution, call.id, workflows))
        ids = {"durable.execution_id": execution.id, "durable.call_id": call.id}
        attributes: dict[str, Any] = {**ids, "durable.attempt": number}
        try:
            with self._tracer.start_as_current_span(
                f"step {call.name}", context, attributes=attributes
            ):
                yield
            outcome = "value"
        except Exception:
            outcome = "error"
            raise
        finally:
            labels = {"durable.function": call.name, "durable.outcome": outcome}
            self._step_time.record(perf_counter() - began, labels)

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
                    self._call(execution, call, end, workflows)
            if isinstance(exit_reason, Finish | Continue):
                self._execution(execution, (began_at, self._store.now()), exit_reason)
        except Exception:
            logger.exception("a span could not be recorded")  # It must not stop the engine.

    def _call(
        self, execution: Execution, call: Called, end: Settled, workflows: Container[str]
    ) -> None:
        # A child knows its own id, and not the call that started it.
        own = f"start of {call.child}" if call.kind is Kind.RPC else call.id
        context = self._under(execution, _enclosing(execution, call.id, workflows))
        name, attributes = f"{call.kind} {call.name}", {"durable.call_id": call.id}
        self._record(execution, name, own, context, (call.at, end.at), end, attributes)

    def _execution(
        self, execution: Execution, times: tuple[float, float], exit_reason: Finish | Continue
    ) -> None:
        """Make the span of a whole execution, or of its run up to ``continue_as_new``."""
        if (parent := execution.origin.parent) is None:
            context = _origin(execution)
        else:
            context = self._under(execution, _span_id(f"start of {execution.id}", parent.token))
        end = exit_reason if isinstance(exit_reason, Finish) else None
        name = f"execution {execution.function}"
        attributes = {"durable.version": execution.version, "durable.target": execution.target}
        self._record(execution, name, "execution", context, times, end, attributes)

    def _record(
        self,
        execution: Execution,
        name: str,
        own: str,
        context: Context,
        times: tuple[float, float],
        end: Settled | Finish | None,
        attributes: dict[str, Any],
    ) -> None:
        outcome = "continued" if end is None else end.ending.name.lower()
        attributes |= {"durable.execution_id": execution.id, "durable.outcome": outcome}
        reset = _chosen.set((_trace_id(execution), _span_id(own, execution.token)))
        try:
            span = self._tracer.start_span(
                name, context, attributes=attributes, start_time=int(times[0] * 1e9)
            )
        finally:
            _chosen.reset(reset)
        if end is not None and end.ending is OutcomeKind.ERROR:
            error = describe_error(end.data)
            span.set_status(trace.StatusCode.ERROR, f"{error.type}: {error.message}")
        elif end is not None and end.ending is OutcomeKind.TIMED_OUT:
            span.set_status(trace.StatusCode.ERROR, "timed out")
        span.end(int(max(times) * 1e9))

    def _under(self, execution: Execution, parent: int) -> Context:
        """The context for a child of one of our spans, which may not have been made yet."""
        trace_id = _trace_id(execution)
        if (sampler := getattr(self._tracer, "sampler", None)) is None:
            return _context_of(trace.SpanContext(trace_id, parent, False))
        # The execution's own span comes last, so ask now what the sampler will say of it.
        verdict = sampler.should_sample(_origin(execution), trace_id, "execution")
        flags = trace.TraceFlags(int(verdict.decision.is_sampled()))
        return _context_of(trace.SpanContext(trace_id, parent, False, flags, verdict.trace_state))


# Metrics.

_SECONDS = [0.0001, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600]


# How long a collection waits for a database. An application that serves its own metrics page
# collects on its event loop, where only the time of a healthy query can be spared.
_WAIT_SECONDS = 2.0
_WAIT_SECONDS_ON_A_LOOP = 0.25

# One for each open engine.
_counts: list[inspector.Gauge[dict[Status, int]]] = []
os.register_at_fork(after_in_child=_counts.clear)


def _count_executions(options: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    """If a store doesn't answer it reports nothing, not too low a sum."""
    on_a_loop = trio.lowlevel.in_trio_run() or running_asyncio_loop() is not None
    wait = _WAIT_SECONDS_ON_A_LOOP if on_a_loop else _WAIT_SECONDS
    answers = []
    for gauge in {each.store: each for each in _counts[:]}.values():
        if (answer := gauge.read(min(wait, options.timeout_millis / 2000))) is None:
            return []
        answers.append(answer)
    return [
        metrics.Observation(sum(it.get(each, 0) for it in answers), {"durable.status": each.value})
        for each in (Status if answers else ())
    ]


def _timer(meter: metrics.Meter, name: str, description: str) -> metrics.Histogram:
    return meter.create_histogram(
        name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS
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
