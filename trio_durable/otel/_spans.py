"""Spans whose ids follow from the store, so that any process can add to an execution's trace."""

import contextvars
import struct
from collections.abc import Container
from contextlib import AbstractContextManager
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from .._records import keys
from .._records.execution import Execution
from .._records.journal import Called, Kind, OutcomeKind, Settled
from .._records.requests import Continue, Finish
from .._values import describe_error

# `Execution.trace` begins with the trace id. If a span was current at the start, its id and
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


def current_origin() -> bytes:
    """The current span in the form of `Execution.trace`, or nothing if there is none."""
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


class Spans:
    """A step's attempt is a live span. Any other is made once, when its end reaches the disk."""

    def __init__(self, provider: trace.TracerProvider) -> None:
        self.provider = provider
        self._tracer = provider.get_tracer("trio_durable")
        # The API has no way to choose a span's id, or to ask the sampler, but the SDK's tracer has.
        if hasattr(self._tracer, "id_generator"):
            self._tracer.id_generator = _Ids()
        self._sampler = getattr(self._tracer, "sampler", None)

    def attempt(
        self, execution: Execution, call: Called, number: int, workflows: Container[str]
    ) -> AbstractContextManager[trace.Span]:
        """The current span while a step runs, so that the step's own spans nest in it."""
        return self._tracer.start_as_current_span(
            f"step {call.name}",
            self._under(execution, _enclosing(execution, call.id, workflows)),
            attributes={
                "durable.execution_id": execution.id,
                "durable.call_id": call.id,
                "durable.attempt": number,
            },
        )

    def call(
        self, execution: Execution, call: Called, settled: Settled, workflows: Container[str]
    ) -> None:
        """Make the span of a call that isn't a step."""
        # A child knows its own id, and not the call that started it.
        own = f"start of {call.child}" if call.kind is Kind.RPC else call.id
        self._record(
            execution,
            f"{call.kind} {call.name}",
            _span_id(own, execution.token),
            self._under(execution, _enclosing(execution, call.id, workflows)),
            (call.at, settled.at),
            settled,
            {"durable.call_id": call.id},
        )

    def execution(
        self, execution: Execution, times: tuple[float, float], exit_reason: Finish | Continue
    ) -> None:
        """Make the span of a whole execution, or of its run up to ``continue_as_new``."""
        if (parent := execution.origin.parent) is None:
            context = _origin(execution)
        else:
            context = self._under(execution, _span_id(f"start of {execution.id}", parent.token))
        self._record(
            execution,
            f"execution {execution.function}",
            _span_id("execution", execution.token),
            context,
            times,
            exit_reason if isinstance(exit_reason, Finish) else None,
            {"durable.version": execution.version, "durable.target": execution.target},
        )

    def _record(
        self,
        execution: Execution,
        name: str,
        id: int,
        context: Context,
        times: tuple[float, float],
        end: Settled | Finish | None,
        attributes: dict[str, Any],
    ) -> None:
        outcome = "continued" if end is None else end.ending.name.lower()
        attributes |= {"durable.execution_id": execution.id, "durable.outcome": outcome}
        reset = _chosen.set((_trace_id(execution), id))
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
        if self._sampler is None:
            return _context_of(trace.SpanContext(trace_id, parent, False))
        # The execution's own span comes last, so ask now what the sampler will say of it.
        verdict = self._sampler.should_sample(_origin(execution), trace_id, "execution")
        flags = trace.TraceFlags(int(verdict.decision.is_sampled()))
        return _context_of(trace.SpanContext(trace_id, parent, False, flags, verdict.trace_state))
