"""The far end of a pool: a worker process that reports its start, and dies with its parent."""

import json
import os
import signal
import sys
import threading
import time
from typing import Any

from .._errors import DurableError, StoreError
from .loading import users_traceback
from .serving import WorkerSettings, serve

# The settings come through stdin, because a command line would show the store's password.
BOOTSTRAP = (
    "import json, sys; orders = json.loads(sys.stdin.readline()); sys.path[:] = orders['path']; "
    f"from {__name__} import main; main(orders)"
)

_WATCH_SECONDS = 0.2
_ORPHAN_GRACE_SECONDS = 2

# True while this process is a pool's child that has yet to start working.
starting = False


def main(orders: dict[str, Any]) -> None:
    """Work, after writing one line to the report pipe: null, or why it can't."""
    global starting
    starting = True
    threading.Thread(target=_outlive_nobody, args=(orders["parent"],), daemon=True).start()
    os.set_inheritable(orders["report"], False)

    def report(problem: object) -> None:
        global starting
        starting = False
        with open(orders["report"], "w") as pipe:
            print(json.dumps(problem), file=pipe)

    try:
        serve(WorkerSettings(**orders["settings"]), lambda: report(None))
    except Exception as error:
        if not starting:
            raise
        text = str(error) if isinstance(error, DurableError) else users_traceback(error)
        report({"store": isinstance(error, StoreError), "message": text})
        sys.exit(1)


def _outlive_nobody(parent: int) -> None:
    # A pipe wouldn't do: a fork of the parent would keep it open.
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_GRACE_SECONDS)
    os._exit(1)
