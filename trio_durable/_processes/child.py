"""The start of a supervised process: it reads its orders, and reports whether it could begin."""

import json
import pkgutil
import socket
import sys
from typing import Any

from .._errors import DurableError, StoreError
from .loading import LoadError, importing, users_traceback

# The orders come through stdin, because a command line would show passwords and keys to anyone.
# If there are none, the supervisor died before it could send them.
BOOTSTRAP = (
    "import json, sys; orders = json.loads(sys.stdin.readline() or sys.exit(1)); "
    f"sys.path[:] = orders['path']; from {__name__} import main; main(orders)"
)

# True while this process is a supervised one that has yet to report.
_starting = False


class ParentLink:
    """A child's connection to its supervisor, which is the child's to use after `report_ready`."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)

    def report_ready(self) -> None:
        """Say that the work has begun."""
        self._report(None)

    def report_failure(self, error: Exception) -> None:
        """Say why the work can't begin."""
        text = str(error) if isinstance(error, DurableError) else users_traceback(error)
        self._report({"store": isinstance(error, StoreError), "message": text})

    def _report(self, problem: object) -> None:
        global _starting
        _starting = False
        self.socket.sendall(json.dumps(problem).encode() + b"\n")


def main(orders: dict[str, Any]) -> None:
    """Call the function that the orders name, with their settings and the `ParentLink`."""
    global _starting
    _starting = True
    parent = ParentLink(int(sys.argv.pop()))
    with parent.socket:
        try:
            pkgutil.resolve_name(orders["entry"])(orders["settings"], parent)
        except Exception as error:
            if not _starting:
                raise
            parent.report_failure(error)
            sys.exit(1)


def refuse_during_import(what: str) -> None:
    """Stop a script with no main guard from starting processes without end."""
    if _starting and importing:
        raise LoadError(
            f"the module opens {what} as it is imported, and each worker imports it; put "
            "that under `if __name__ == '__main__':`"
        )
