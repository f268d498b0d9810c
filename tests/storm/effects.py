"""The effect log: what really happened, written by every process and kept outside the store.

Each event is one append to one file, so the order of the lines is the order in time, and an event
outlives a process that is killed right after it.
"""

import json
import os
import threading
from types import SimpleNamespace


class EffectLog:
    def __init__(self, path):
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT)

    def close(self):
        os.close(self._descriptor)

    def add(self, kind, **fields):
        event = {"kind": kind, "pid": os.getpid(), "thread": threading.get_native_id(), **fields}
        # The newline goes first too, since a kill can cut a write short where it crosses a page.
        os.write(self._descriptor, f"\n{json.dumps(event)}\n".encode())

    def size(self):
        return os.fstat(self._descriptor).st_size

    def events(self, start=0):
        """Those that are whole, from this byte on."""
        lines = os.pread(self._descriptor, self.size() - start, start).splitlines()
        whole = (line for line in lines if line.startswith(b"{") and line.endswith(b"}"))
        return [SimpleNamespace(**json.loads(line)) for line in whole]
