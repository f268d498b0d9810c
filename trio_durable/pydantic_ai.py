"""Durable pydantic-ai agents: each model request and each tool call is a step."""

import copy
import dataclasses
import json
import uuid
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar, NamedTuple, TypeVar

import attrs
import pydantic_ai
from pydantic import JsonValue, TypeAdapter
from pydantic_ai import (
    Agent,
    AgentRunResult,
    RunContext,
    RunUsage,
    UserError,
    durable_exec,
    messages,
)
from pydantic_ai._utils import override_now_utc  # Its hook for engines, which it doesn't export.
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import WrapRunHandler
from pydantic_ai.durable_exec import DurabilityEngineSpec, DurableOperation, ExternalEventError
from pydantic_ai.models import Model
from pydantic_core import to_jsonable_python

from ._api.decorator import function
from ._checks import Duration, check_timeout, shown
from ._core.recorder import Unwind
from ._functions.function import definition_of
from ._functions.retry import Retry
from ._steps.attempt import Info
from ._workflow import checks, hazards
from ._workflow.asyncio_loop import INLINE
from ._workflow.asyncio_workflow import AsyncioBody, current_body
from ._workflow.calls import Call, StepCall

__all__ = ["Durability", "current_info"]

Deps = TypeVar("Deps")

_info: ContextVar[Info] = ContextVar("trio_durable.pydantic_ai.info")
# Set in a model request's own step. An agent that a tool runs doesn't publish its text.
_replying: ContextVar[Info] = ContextVar("trio_durable.pydantic_ai.replying")
_USAGE = TypeAdapter(RunUsage)


def current_info() -> Info:
    """The `Info` of the step that a tool is running as, for its idempotency key and dependencies.

    :raises RuntimeError: Outside such a step.
    """
    if (info := _info.get(None)) is None:
        raise RuntimeError(
            "current_info() works only in a tool of an agent that has Durability(), while that "
            'runs in a loop="asyncio" workflow'
        )
    return info


class _Limits(NamedTuple):
    retry: Retry | None
    timeout: float | None


class Durability(durable_exec.BaseDurabilityCapability[Deps]):
    """The capability that makes an agent durable in a ``loop="asyncio"`` workflow.

    Outside a workflow the agent runs as usual. In one, ``run_stream`` and ``iter`` give a reply's
    events once its step has ended. An agent that a tool runs is part of that tool's step, unless
    the tool has ``durable=False``. A handler of deferred calls that takes a resume token runs as a
    step: split the token at its last slash, for the execution and the promise to `Engine.resolve`.

    :param model_retry: For each model request. Without it there is one attempt. A provider's
        ``Retry-After`` is heeded, and errors that pydantic-ai knows to be permanent aren't retried.
    :param model_timeout: For one attempt of a model request. The workflow sees `TimeoutError`.
    :param tool_retry: For each tool call, and each listing of a server's tools.
    :param tool_timeout: For one attempt of those.
    :param stream: Publish the model's text and the tool events as the execution's progress.
    :param models: By id, the `Model` objects that a run may use besides the agent's own.
    :param event_stream_handler: It is given each event, inside a step.
    :param name: What its steps are named after; by default the agent's name.
    """

    engine_spec: ClassVar[DurabilityEngineSpec] = DurabilityEngineSpec(
        engine_name="trio-durable",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=durable_exec.JSON_CODEC,
        serialization_failure=lambda error: UserError(f"a step's result can't be stored: {error}"),
        # A connection belongs to the loop of the step that opened it, so each opens its own.
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        thread_wakeable_loop=False,
    )

    def __init__(
        self,
        *,
        model_retry: Retry | None = None,
        model_timeout: Duration | None = None,
        tool_retry: Retry | None = None,
        tool_timeout: Duration | None = None,
        stream: bool = False,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[Deps] | None = None,
        name: str | None = None,
    ) -> None:
        self._progress = _TextPublisher(event_stream_handler) if stream else None
        handler = event_stream_handler if self._progress is None else self._progress
        super().__init__(models=models, event_stream_handler=handler, name=name)
        self._for_models = _limits(model_retry, model_timeout, "model")
        self._for_tools = _limits(tool_retry, tool_timeout, "tool")

    @property
    def in_durable_context(self) -> bool:
        """Whether the calling code is an asyncio workflow's.

        :meta private:
        """
        if current_body() is not None:
            return True
        if (workflow := checks.running()) is not None:
            workflow.run.block(
                f"workflow code at {hazards.here()} runs agent {self.name!r}, which is asyncio "
                'code; declare the workflow with @durable.function(loop="asyncio")'
            )
            raise Unwind
        return False

    def get_durable_operation_backend(self) -> durable_exec.DurableOperationBackend[Any]:
        """:meta private:"""
        return _Backend(self.name, self._for_models, self._for_tools, self._progress)

    def get_default_run_id(self) -> str | None:
        """:meta private:"""
        return None if (body := current_body()) is None else _recorded_id(body)

    def get_default_conversation_id(self, run_id: str) -> str | None:
        """:meta private:"""
        return durable_exec.conversation_id_from_run_id(run_id) if self.in_durable_context else None

    def get_run_clock(self) -> Callable[[], datetime] | None:
        """:meta private:"""
        return None if (body := current_body()) is None else _clock(body)

    def external_event_waiter(self) -> durable_exec.ExternalEventWaiter:
        """:meta private:"""
        return _Promises(self.name, self._for_tools)

    async def wrap_run(
        self, ctx: RunContext[Deps], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        """:meta private:"""
        if (body := current_body()) is None:
            return await handler()
        # On a terminal its banner starts a thread to look for updates, which would block the run.
        pydantic_ai.BANNER_ENABLED = False
        with (
            override_now_utc(_clock(body)),
            durable_exec.replay_scope(is_replaying=lambda: body.workflow.silent),
            # Plain `def` instructions and validators are workflow code.
            Agent.using_thread_executor(INLINE),
        ):
            return await super().wrap_run(ctx, handler=handler)


def _limits(retry: Retry | None, timeout: Duration | None, what: str) -> _Limits:
    seconds = check_timeout(timeout, f"{what}_timeout")
    if retry is None:
        return _Limits(None, seconds)
    if not isinstance(retry, Retry):
        raise TypeError(f"{what}_retry must be a durable.Retry(on=...), got {shown(retry)}")
    rule, maximum = retry.on, retry.maximum

    def on(error: Exception) -> bool | Duration | None:
        if durable_exec.is_non_retryable(error):
            return False
        verdict = isinstance(error, rule) if isinstance(rule, type | tuple) else rule(error)
        asked = (
            durable_exec.model_error_retry_after(error, maximum=maximum)
            if verdict is True
            else None
        )
        return verdict if asked is None else asked

    return _Limits(attrs.evolve(retry, on=on), seconds)


def _clock(body: AsyncioBody) -> Callable[[], datetime]:
    loop = body.loop
    return lambda: datetime.fromtimestamp(loop.time(), UTC)


def _recorded_id(body: AsyncioBody) -> str:
    """A random id that every replay gets too."""
    body.check_caller()
    fresh = json.dumps(str(uuid.uuid4())).encode()
    id: str = json.loads(body.workflow.recorder.first(body.loop.next_id(), fresh))
    return id


@function(loop="asyncio")
async def _template(info: Info, given: dict[str, Any]) -> Any:
    """Every step of an agent has this signature. ``given`` is only for the history."""


async def _step(
    name: str, given: dict[str, Any], limits: _Limits, code: Callable[[], Awaitable[object]]
) -> Any:
    """Run a closure as a step. Replay makes the closure again, so only ``given`` is recorded."""
    body = current_body()
    assert body is not None

    async def attempt(info: Info, given: dict[str, Any]) -> object:
        _info.set(info)
        with durable_exec.durable_unit_scope():
            return await code()

    template = definition_of(_template)
    signature = template.signature(body.workflow.codec)
    fn = attrs.evolve(template, name=name, plain=attempt, **limits._asdict())
    return await StepCall(body.workflow, fn, signature, signature.encode((given,), {}))


class _Unchanged:
    """Hands parameters over as they are."""

    def dump(self, params: Any) -> Any:
        return params

    def load(self, payload: Any, *, runtime: object) -> Any:
        return payload


class _Transports(durable_exec.ParameterTransports):
    """With its own transports, the workflow would hold a toolset open that a step had entered."""

    def dynamic_get_tools(self, toolset: Any) -> Any:
        return _Unchanged()

    dynamic_call = dynamic_get_tools


@attrs.frozen(slots=False)
class _Backend(durable_exec.DurableOperationBackend[_Limits]):
    """Runs each of an agent's operations as a step."""

    agent: str
    for_models: _Limits
    for_tools: _Limits
    progress: "_TextPublisher | None"

    parameter_transports = _Transports()

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> Any:
        return _Operation(self, operation)

    def config_for_tool(self, operation: object, **_: object) -> _Limits:
        return self.for_tools

    def registrations(self) -> tuple[()]:
        return ()

    def execution_attempt(self) -> int:
        return 1 if (info := _info.get(None)) is None else info.attempt


@attrs.frozen
class _Operation:
    backend: _Backend
    operation: DurableOperation[Any, Any, Any]

    async def __call__(self, params: Any, *, config: object = None) -> Any:
        operation, backend, progress = self.operation, self.backend, self.backend.progress
        if (body := current_body()) is None:
            return await operation.handler(params)
        if progress is not None and isinstance(params, durable_exec.EventStreamHandlerParams):
            if (value := _tool_event(params.event)) is not None:
                await body.context.publish(value)
            if progress.handler is None:
                return None

        agent, id = backend.agent, operation.operation_id
        limits = backend.for_models if operation.config_role == "model" else backend.for_tools
        if isinstance(id, durable_exec.ToolsetCallToolId):
            return await self._call_tool(f"{agent}.tool:{params.name}", params, limits)
        # Replay compares the name and what is given, so those have no times and no ids.
        if is_request := isinstance(id, durable_exec.ModelRequestId):
            name, given = f"{agent}.model:{id.model_name}", {"prompts": _new_prompts(params)}
        else:
            name = durable_exec.JournalOperationNamer(agent).operation_name(id).replace("__", ".")
            given = {}

        async def code() -> object:
            if is_request and progress is not None:
                _replying.set(info := current_info())
                await info.publish({"event": "reply", "reply": info.id})
            return operation.result_codec.dump(await operation.handler(params))

        return operation.result_codec.load(await _step(name, given, limits, code))

    async def _call_tool(self, name: str, params: Any, limits: _Limits) -> Any:
        """A tool that runs another agent adds to the run's usage, which replay must do too."""
        codec, usage = self.operation.result_codec, params.ctx.usage

        async def code() -> object:
            run, before = copy.copy(params.ctx), copy.copy(usage)
            run.usage = copy.copy(before)
            result = await self.operation.handler(dataclasses.replace(params, ctx=run))
            added = _USAGE.dump_python(run.usage - before, mode="json", exclude_defaults=True)
            return {"result": codec.dump(result), "usage": added}

        recorded = await _step(name, _as_the_model_sent(params.ctx), limits, code)
        usage.incr(_USAGE.validate_python(recorded["usage"]))
        return codec.load(recorded["result"])


def _new_prompts(params: durable_exec.ModelRequestParams) -> list[str]:
    """The user's text that no earlier request had. The rest is in earlier steps' results."""
    return [
        text
        for part in params.messages[-1].parts
        if isinstance(part, messages.UserPromptPart)
        for text in ([part.content] if isinstance(part.content, str) else part.content)
        if isinstance(text, str)
    ]


def _as_the_model_sent(run: RunContext[Any]) -> dict[str, Any]:
    """A tool's arguments before validation, which may have generated defaults."""
    for message in reversed(run.messages):
        if isinstance(message, messages.ModelResponse):
            calls = {call.tool_call_id: call for call in message.tool_calls}
            call = calls.get(run.tool_call_id or "")
            return {} if call is None else call.args_as_dict()
    return {}


@attrs.frozen
class _TextPublisher:
    """Publishes a model's text from inside its step, on its way to the user's own handler."""

    handler: EventStreamHandler[Any] | None

    async def __call__(
        self, ctx: RunContext[Any], events: AsyncIterable[messages.AgentStreamEvent]
    ) -> None:
        async def passing() -> AsyncIterable[messages.AgentStreamEvent]:
            async for event in events:
                if (text := _text_of(event)) and (info := _replying.get(None)) is not None:
                    await info.publish({"event": "text", "reply": info.id, "text": text})
                yield event

        stream = passing()
        if self.handler is not None:
            await self.handler(ctx, stream)
        async for _ in stream:
            pass


def _text_of(event: messages.AgentStreamEvent) -> str:
    match event:
        case messages.PartStartEvent(part=messages.TextPart(content=text)):
            return text
        case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
            return text
    return ""


def _tool_event(event: messages.AgentStreamEvent) -> dict[str, Any] | None:
    if isinstance(event, messages.FunctionToolCallEvent):
        kind, details = "tool_call", {"arguments": event.part.args_as_dict()}
    elif isinstance(event, messages.FunctionToolResultEvent):
        result = to_jsonable_python(event.part.content, bytes_mode="base64", fallback=str)
        kind, details = "tool_result", {"result": result}
    else:
        return None
    return {"event": kind, "tool": event.part.tool_name, "call": event.tool_call_id, **details}


@attrs.frozen
class _Promises(durable_exec.ExternalEventWaiter):
    """A wait for an outside event is a promise. Its token is ``"EXECUTION/PROMISE"``."""

    agent: str
    limits: _Limits

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        if (body := current_body()) is None:
            raise UserError("a step can't wait for a person; give the tool requires_approval=True")
        ctx, promise = body.context, _recorded_id(body)
        token = f"{ctx.id}/{promise}"
        answer: JsonValue = await _step(
            f"{self.agent}.ask:{name}", {}, self.limits, lambda: ask(token)
        )
        if answer is not None:
            return answer
        try:
            call: Call[JsonValue] = ctx.promise(promise, Any)
            answer = await (call if timeout is None else call.timeout(timeout))
        except TimeoutError:
            raise ExternalEventError(f"No answer came within {timeout}.") from None
        except Exception as error:
            raise ExternalEventError(str(error)) from error
        return answer
