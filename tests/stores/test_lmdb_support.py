"""What the tests of the LMDB store share: records, snapshots and other processes."""

import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import closing, contextmanager
from pathlib import Path

import lmdb

from trio_durable._records.execution import Execution, Status
from trio_durable._stores.lmdb import LmdbStore

PATIENCE = 30

_PREAMBLE = """
import os, signal, sys
from trio_durable._errors import StoreError
from trio_durable._stores.cipher import Cipher
from trio_durable._stores.lmdb import LmdbStore
from tests.stores.test_lmdb_support import add, child, execution, put
path = sys.argv[1]
def say(*words): print(*words, flush=True)
def die(*_, **__): os.kill(os.getpid(), signal.SIGKILL)
def wait(): sys.stdin.readline()
"""


def opened(path, **options):
    return closing(LmdbStore(path, **options))


def execution(number, **fields):
    defaults = {
        "id": f"x{number}",
        "serial": number.to_bytes(12),
        "token": b"t" * 16,
        "function": "f",
        "version": 1,
        "target": "default",
        "priority": 5,
        "status": Status.RUNNING if fields.get("owner") else Status.QUEUED,
        "created_at": 1.0,
        "starts_at": 1.0,
        "updated_at": 1.0,
        "ticket": number,
    }
    return Execution(**defaults | fields)


def add(store, *executions):
    def change(txn):
        for each in executions:
            txn.execution(each.id)
            txn.save(each)

    store.write(change)


def put(store, key, value):
    store.write(lambda txn: txn.put(key, value))


def get(store, key):
    return store.read(lambda reader: reader.get(key))


def used_bytes(path):
    """How far into the data file of a closed store LMDB has written. The rest is its reserve."""
    with lmdb.open(str(path), readonly=True, lock=False) as env:
        return (env.info()["last_pgno"] + 1) * env.stat()["psize"]


def snapshot(root):
    """Every name under a directory, with its mode and bytes."""
    return {
        path: (path.stat().st_mode, path.read_bytes() if path.is_file() else None)
        for path in [root, *root.rglob("*")]
    }


class Child(subprocess.Popen):
    def hear(self):
        return self.stdout.readline().strip()

    def tell(self):
        print(file=self.stdin, flush=True)

    def end(self):
        self.kill()
        self.wait()


def unshare(*options):
    """A prefix that runs a command in namespaces of its own. The test is skipped if it can't."""
    prefix = ["unshare", "--user", "--map-root-user", *options]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        # Not at the top, since every child process imports this file.
        import pytest

        pytest.skip("this user can't make namespaces")
    return prefix


@contextmanager
def child(path, code, prefix=()):
    """Another process that runs some code, and is killed at the end of the block."""
    with Child(
        [*prefix, sys.executable, "-c", _PREAMBLE + textwrap.dedent(code), os.fspath(path)],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
