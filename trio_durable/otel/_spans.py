"""Spans whose ids follow from the store, so that any process can add to an execution's trace."""

import contextvars
from contextlib import AbstractContextManager
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from .._records import keys
from .._records.execution import Execution
from .._records.journal import Called, Kind, OutcomeKind, Settled
from .._records.requests import Continue, Finish
from .._steps.info import Info
from .._values import describe_error

# The trace and span id that the next span must have.
_chosen: contextvars.ContextVar[tuple[int, int] | None] = contextvars.ContextVar(
    "ids", default=None
)


class _Ids(RandomIdGenerator):
    def generate_trace_id(self) -> int:
        return super().generate_trace_id() if (ids := _chosen.get()) is None else ids[0]

    def generate_span_id(self) -> int:
        return super().generate_span_id() if (ids := _chosen.get()) is None else ids[1]


def _span_id(name: str, seed: bytes) -> int:
    return int.from_bytes(keys.digest(f"span {name}", seed)[:8])


class Spans:
    """A step's attempt is a live span. Any other is made once, when its end reaches the disk."""

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._tracer = provider.get_tracer("trio_durable")
        if hasattr(self._tracer, "id_generator"):
            self._tracer.id_generator = _Ids()
        self._sampler = getattr(self._tracer, "sampler", None)

    def attempt(self, name: str, info: Info) -> AbstractContextManager[trace.Span]:
        """The current span while a step runs, so that the step's own spans nest in it."""
        execution = info._run.execution
        attributes: dict[str, Any] = {
            "durable.call_id": info._call_id,
            "durable.attempt": info.attempt,
        }
        return self._tracer.start_as_current_span(
            f"step {name}",
            self._under(execution, _span_id("execution", execution.token)),
            attributes={"durable.execution_id": execution.id, **attributes},
        )

    def call(self, execution: Execution, call: Called, settled: Settled) -> None:
        """Make the span of a call that isn't a step."""
        # A child knows its own id, and not the call that started it.
        own = f"start of {call.child}" if call.kind is Kind.RPC else call.id
        self._record(
            execution,
            f"{call.kind} {call.name}",
            _span_id(own, execution.token),
            _span_id("execution", execution.token),
            (call.at, settled.at),
            settled,
            {"durable.call_id": call.id},
        )

    def execution(
        self, execution: Execution, times: tuple[float, float], exit_reason: Finish | Continue
    ) -> None:
        """Make the span of a whole execution, or of its run up to ``continue_as_new``."""
        parent = execution.parent
        self._record(
            execution,
            f"execution {execution.function}",
            _span_id("execution", execution.token),
            None if parent is None else _span_id(f"start of {execution.id}", parent.token),
            times,
            exit_reason if isinstance(exit_reason, Finish) else None,
            {"durable.version": execution.version, "durable.target": execution.target},
        )

    def _record(
        self,
        execution: Execution,
        name: str,
        id: int,
        parent: int | None,
        times: tuple[float, float],
        end: Settled | Finish | None,
        attributes: dict[str, Any],
    ) -> None:
        outcome = "continued" if end is None else end.ending.name.lower()
        attributes |= {"durable.execution_id": execution.id, "durable.outcome": outcome}
        context = Context() if parent is None else self._under(execution, parent)
        reset = _chosen.set((int.from_bytes(execution.trace), id))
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
        trace_id = int.from_bytes(execution.trace)
        # The root span comes last, so ask now what the sampler will say of it.
        sampled = self._sampler is not None and (
            self._sampler.should_sample(Context(), trace_id, "execution").decision.is_sampled()
        )
        span = trace.SpanContext(trace_id, parent, False, trace.TraceFlags(int(sampled)))
        return trace.set_span_in_context(trace.NonRecordingSpan(span), Context())
