"""Today's code against yesterday's history."""

import os
from collections.abc import Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import cattrs
import msgspec

from .._errors import NotFound, SerializationError
from .._functions.function import AnyFunction
from .._functions.registry import Registry
from .._inspect.history import History
from .._records.export import read_export
from .._records.requests import Block
from .._steps.contexts import Contexts
from .._values import Codec
from .._workflow.execute import dry_replay
from ._crash import WouldBlock
from ._engine import refuse_set_order
from ._time import call_from_either


async def replay(
    functions: Iterable[AnyFunction],
    history: History | str | bytes | os.PathLike[str] | dict[str, Any],
    *,
    converter: cattrs.Converter | None = None,
    propagate: Iterable[ContextVar[Any]] = (),
) -> None:
    """Run workflow code against a recorded history. No step runs, and nothing is stored.

    :param history: From `Handle.history`, or what ``trio-durable export`` wrote: the JSON, parsed
        or not, or the `~pathlib.Path` of its file.
    :param propagate: As for :func:`~trio_durable.open_engine`, if workflow code reads them.
    :raises AssertionError: If the code would diverge. It is also a :exc:`~trio_durable.Blocked`.
        Also if a workflow depends on the order of a set.
    :raises NotFound: If ``functions`` lacks the history's function at its version.
    """
    functions = list(functions) if isinstance(functions, Iterable) else functions
    registry = Registry(functions, Codec(converter))
    refuse_set_order(functions)
    execution, journal = read_export(_export_of(history))
    fn = registry.functions.get((execution.function, execution.version))
    if fn is None:
        raise NotFound(
            f"the history of {execution.id!r} needs function {execution.function!r}, version "
            f"{execution.version}; add it to the functions"
        )
    contexts = Contexts(propagate)
    exit_reason = await call_from_either(
        lambda: dry_replay(registry, fn, execution, journal, contexts)
    )
    if isinstance(exit_reason, Block):
        raise WouldBlock(f"execution {execution.id!r} would be blocked: {exit_reason.reason}")


def _export_of(history: object) -> str:
    if isinstance(history, History):
        return history.export()
    if isinstance(history, dict):
        return msgspec.json.encode(history).decode()
    if isinstance(history, os.PathLike):
        history = Path(history).read_bytes()
    if isinstance(history, bytes):
        try:
            return history.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise SerializationError(f"the history isn't UTF-8 ({error}); save it so") from None
    if isinstance(history, str):
        return history.removeprefix("\ufeff")
    raise TypeError(f"history must be a History, its export or a Path, got {type(history)}")
