"""The engine, for applications that run asyncio."""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import ParamSpec

from ._api import engine as on_trio
from ._api.engine import Engine
from ._portal import hosted

__all__ = ["open_engine"]

P = ParamSpec("P")

_Opener = Callable[P, AbstractAsyncContextManager[Engine]]


def _for_asyncio(open_on_trio: _Opener[P]) -> _Opener[P]:
    """Derive the asyncio form, so that its options and their types can't drift from trio's."""

    def open_engine(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[Engine]:
        """`trio_durable.open_engine` for asyncio, with the same options, calls and errors.

        ``loop`` is ``"asyncio"`` by default, and such steps run on the application's own loop.
        Leaving the block gives running steps their ``grace``, even if its task is cancelled. A
        step that ignores its cancellation holds that up, and one that raises `SystemExit`, or a
        ``CancelledError`` that the engine didn't cause, blocks its execution.

        Trio runs as a guest of the loop, and leaves signal handlers alone. A thread holds one such
        run, so a second open engine gets a thread of its own; its steps still run on the loop.
        """
        kwargs.setdefault("loop", "asyncio")
        return hosted(open_on_trio(*args, **kwargs))

    signature = inspect.signature(open_on_trio)
    parameters = [
        each.replace(default="asyncio") if each.name == "loop" else each
        for each in signature.parameters.values()
    ]
    vars(open_engine)["__signature__"] = signature.replace(parameters=parameters)
    open_engine.__qualname__ = open_engine.__name__
    return open_engine


open_engine = _for_asyncio(on_trio.open_engine)
