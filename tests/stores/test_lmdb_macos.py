"""What can be tried on Linux of how the store works on macOS."""

import ctypes
import os
import struct

import lmdb

from trio_durable._stores.lmdb.locks import WriteSemaphore

from .test_lmdb_support import child, opened, put

WITHOUT_LINUX_CALLS = """
import fcntl, os, select, sys
for module, names in [
    (os, "eventfd eventfd_read eventfd_write posix_fallocate memfd_create fdatasync pipe2 O_PATH"),
    (fcntl, "F_OFD_GETLK F_OFD_SETLK F_OFD_SETLKW"),
    (select, "poll epoll"),
]:
    for name in names.split():
        vars(module).pop(name, None)
sys.platform = "darwin"
def refuse_proc(event, arguments):
    assert not (event == "open" and str(arguments[0]).startswith("/proc")), arguments
sys.addaudithook(refuse_proc)
fcntl.F_FULLFSYNC, flush, flushes = 51, os.fsync, []
del os.fsync
def full_flush_only(fd, command):
    assert command == fcntl.F_FULLFSYNC
    flushes.append(flush(fd))
fcntl.fcntl = full_flush_only
"""


def test_the_store_needs_no_call_that_macos_lacks(tmp_path):
    first = """
import queue
store, heard = LmdbStore(path), queue.SimpleQueue()
store.listen(heard.put)
say(bool(flushes))
say(heard.get())
wait()
say(heard.get(), [each.id for each in store.write(lambda txn: txn.orphans())])
store.backup(path + "2")
store.close()
"""
    second = """
store = LmdbStore(path)
add(store, execution(1, owner=store.register()))
store.write(lambda txn: txn.topics.add(6))
store.write(lambda txn: (say("writing"), wait()))
"""
    with child(tmp_path / "store", WITHOUT_LINUX_CALLS + first) as survivor:
        assert survivor.hear() == "True"
        with child(tmp_path / "store", WITHOUT_LINUX_CALLS + second) as victim:
            assert (victim.hear(), survivor.hear()) == ("writing", "{6}")
        survivor.tell()
        assert survivor.hear() == "{1} ['x1']"
        assert survivor.wait() == 0


def test_a_semaphore_that_a_dead_writer_holds_is_freed_and_its_commit_adopted(tmp_path):
    with opened(tmp_path / "store") as store:
        put(store, b"key", b"value")
    with lmdb.open(str(tmp_path / "store"), readonly=True) as env:
        commit = env.info()["last_txnid"]
    libc, name = ctypes.CDLL(None), b"/MDBw%d" % os.getpid()
    libc.sem_open.restype = ctypes.c_void_p
    taken = ctypes.c_void_p(libc.sem_open(name, os.O_CREAT, 0o600, 0))
    head = struct.Struct("=8x 32s Q 16x 32s")
    (tmp_path / "lock").write_bytes(head.pack(b"/MDBr", commit - 1, name))
    with open(tmp_path / "lock", "r+b") as lock, open(tmp_path / "store/data.mdb") as data:
        semaphore = WriteSemaphore.find(lock.fileno(), data.fileno())
        libc.sem_unlink(name)
        semaphore.recover()
        semaphore.recover()
        semaphore.close()
    assert [libc.sem_trywait(taken), libc.sem_trywait(taken)] == [0, -1]
    assert head.unpack((tmp_path / "lock").read_bytes())[1] == commit
