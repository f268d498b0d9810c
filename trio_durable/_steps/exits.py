"""Telling a process that is being stopped from code that merely raised a `BaseException`."""

import signal
import subprocess
import traceback
from typing import Any

from .._errors import leaves


def stops_process(error: BaseException) -> bool:
    """Whether it is Ctrl-C, or came from a signal handler that interrupted the user's code."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {_code_of(each) for each in handlers if callable(each)}
    return any(
        isinstance(leaf, KeyboardInterrupt)
        or any(frame.f_code in codes for frame, _ in traceback.walk_tb(leaf.__traceback__))
        for leaf in leaves(error)
    )


def _code_of(handler: Any) -> object:
    called = getattr(handler, "func", handler)
    return getattr(called, "__code__", None) or getattr(called.__call__, "__code__", None)


def program_was_stopped(error: BaseException) -> bool:
    """Whether it says that a program got a signal by which a whole process group is stopped."""
    # A shell reports its command's signal as 128 plus the number.
    statuses = [status for n in (signal.SIGINT, signal.SIGTERM) for status in (-n, 128 + n)]
    return any(
        isinstance(leaf, subprocess.CalledProcessError) and leaf.returncode in statuses
        for leaf in leaves(error)
    )


def exit_reason(who: str, error: BaseException) -> str:
    """The reason to block code that raised something like `SystemExit`."""
    frames = traceback.extract_tb(error.__traceback__)
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return (
        f"{who} raised {type(error).__name__}({error!s:.200}){where}, which is neither a "
        "result nor an ordinary exception. Catch it there, then resume the execution"
    )
