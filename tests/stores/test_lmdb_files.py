"""Opening, refusing, damage, lack of room and backups."""

import os
import shutil
import signal
import stat
import struct
import zlib
from contextlib import suppress

import lmdb
import pytest

from trio_durable._errors import StoreError
from trio_durable._records.execution import FORMAT, Status, encode_record
from trio_durable._stores.lmdb import LmdbStore, layout

from .test_lmdb_support import add, child, execution, get, opened, put, snapshot, used_bytes

PAGE = os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


def fill(path):
    with opened(path) as store:
        add(store, *map(execution, range(300)))
        put(store, b"key", b"a distinctive value")


def overwrite(file, offset, data):
    with open(file, "r+b") as stream:
        stream.seek(offset)
        stream.write(data)


def foreign_lmdb(path):
    with lmdb.open(str(path)) as env, env.begin(write=True) as txn:
        txn.put(b"theirs", b"1")


def assert_refused(path, cause, **options):
    before = snapshot(path.parent)
    with pytest.raises(StoreError, match=cause):
        LmdbStore(path, **options)
    assert snapshot(path.parent) == before


@pytest.mark.parametrize("exists", [False, True])
def test_a_new_store_is_private_to_its_user(path, exists):
    if exists:
        path.mkdir(mode=0o755)
    with opened(path) as store:
        store.listen(print)
        modes = {stat.S_IMODE(each.stat().st_mode) for each in [path, *path.rglob("*")]}
    assert modes == {0o700, 0o600}


def test_a_tilde_means_home_and_parents_are_made(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    LmdbStore("~/a b/é").close()
    assert (tmp_path / "a b/é/data.mdb").exists()


@pytest.mark.parametrize(
    "name",
    ["lost+found", ".DS_Store", "._.DS_Store", "Icon\r", "Thumbs.db", "Desktop.ini", ".Trash-1000"],
)
def test_what_the_system_leaves_in_a_directory_counts_as_empty(path, tmp_path, name):
    for directory in (path, tmp_path / "copy"):
        directory.mkdir()
        (directory / name).write_text("theirs")
    with opened(path) as store:
        store.backup(tmp_path / "copy")
        assert get(store, b"key") is None
    assert (path / name).read_text() == "theirs"


@pytest.mark.parametrize("text", ["", "  ", "a\0b"])
def test_an_empty_path_is_refused(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="empty or invalid"):
        LmdbStore(text)
    assert not os.listdir()


@pytest.mark.parametrize("exists", [False, True])
def test_a_missing_store_is_not_created_unless_asked(path, exists):
    if exists:
        path.mkdir()
    assert_refused(path, "no store at", create=False)


def test_a_file_is_refused(path):
    path.write_text("notes")
    assert_refused(path, "is a file")
    with pytest.raises(StoreError, match="is a file"):
        LmdbStore(path / "below")


def test_a_read_only_directory_is_refused(path):
    path.mkdir(mode=0o555)
    assert_refused(path, "read-only")
    assert_refused(path / "below", "read-only")


@pytest.mark.parametrize("name", ["photo.jpg", ".bashrc", "format", "lock.mdb"])
def test_a_directory_of_something_else_is_refused(path, name):
    path.mkdir()
    (path / name).write_text("mine")
    assert_refused(path, f"other files, such as '{name}'")


def test_another_applications_lmdb_is_refused(path):
    foreign_lmdb(path)
    assert_refused(path, "another application's")


def test_another_applications_data_file_in_a_store_is_refused(path, tmp_path):
    fill(path)
    foreign_lmdb(tmp_path / "theirs")
    shutil.copy(tmp_path / "theirs/data.mdb", path)
    assert_refused(path, "another application's")


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: (path / "format").write_text("trio-durable 99\n"), "format 99.*Upgrade"),
        (lambda path: (path / "format").write_text(""), "damaged.*'format'"),
        (lambda path: (path / "format").unlink(), "lost its file 'format'"),
        (lambda path: (path / "data.mdb").chmod(0o400), "read-only"),
        (lambda path: (path / "data.mdb").unlink(), "missing.*backup"),
        (lambda path: os.truncate(path / "data.mdb", 0), "empty.*backup"),
        (lambda path: os.truncate(path / "data.mdb", 100), "truncated"),
        (lambda path: os.truncate(path / "data.mdb", PAGE), "truncated"),
        (lambda path: os.truncate(path / "data.mdb", 5 * PAGE), "truncated"),
        (lambda path: os.truncate(path / "data.mdb", used_bytes(path) - 1), "truncated"),
        (lambda path: overwrite(path / "data.mdb", 0, bytes(64)), "no valid LMDB header"),
        (lambda path: overwrite(path / "data.mdb", PAGE, bytes(64)), "no valid LMDB header"),
        (lambda path: overwrite(path / "data.mdb", 146, b"\1"), "headers that disagree"),
    ],
)
def test_a_newer_or_damaged_store_is_refused_untouched(path, harm, cause):
    fill(path)
    (path / "lock.mdb").unlink()
    harm(path)
    assert_refused(path, cause)


def test_a_sound_file_that_lmdb_left_short_opens(path):
    def come_and_go(txn):
        for number in range(size):
            txn.put(b"%06d" % number, bytes(9000))
        txn.clear(b"0")

    with opened(path) as store:
        put(store, b"key", b"value")
        for size in (10, 100, 1000):  # noqa: B007
            store.write(come_and_go)
    with lmdb.open(str(path), readonly=True) as env:
        assert (path / "data.mdb").stat().st_size < (env.info()["last_pgno"] + 1) * PAGE
    with opened(path) as store:
        assert get(store, b"key") == b"value"


def test_a_lost_lock_file_is_remade_when_nobody_has_the_store_open(path):
    fill(path)
    (path / "lock.mdb").unlink()
    with opened(path) as store:
        assert get(store, b"key") == b"a distinctive value"


@pytest.mark.parametrize("replaced", [False, True])
def test_a_lost_lock_file_is_refused_until_its_users_have_gone(path, replaced):
    with child(
        path, "store = LmdbStore(path); put(store, b'k', b'v'); say('open'); wait()"
    ) as user:
        assert user.hear() == "open"
        (path / "lock.mdb").unlink()
        if replaced:
            (path / "lock.mdb").touch()
        assert_refused(path, r"lock\.mdb.*deleted or replaced.*Stop them all", timeout=0.2)
    with opened(path) as store:
        assert get(store, b"k") == b"v"


def test_a_second_opening_in_one_process_is_refused_and_harmless(path):
    with opened(path):
        with pytest.raises(StoreError, match="already open"):
            LmdbStore(path)
        with child(path, "LmdbStore(path); say('open')") as other:
            assert other.hear() == "open"


def test_a_closed_store_says_so(path):
    store = LmdbStore(path)
    store.close()
    store.close()
    for use in (store.read, store.write):
        with pytest.raises(StoreError, match="closed"):
            use(lambda view: None)


@pytest.mark.parametrize("flush", range(1, 7))
def test_a_creation_that_was_killed_is_started_over(path, flush):
    code = f"""
        flushes = iter(range({flush} - 1))
        os.fsync = lambda fd: next(flushes, None) is None and die()
        LmdbStore(path)
    """
    with child(path, code) as creator:
        assert creator.wait() == -signal.SIGKILL
    with opened(path) as store:
        put(store, b"key", b"value")
        assert get(store, b"key") == b"value"
    assert sorted(os.listdir(path)) == ["data.mdb", "format", "lock.mdb", "presence"]


@pytest.mark.parametrize("size", ["1GB", "0", "-5", "9" * 30])
def test_a_bad_map_size_is_refused(path, monkeypatch, size):
    monkeypatch.setenv("TRIO_DURABLE_MAP_SIZE", size)
    assert_refused(path, "TRIO_DURABLE_MAP_SIZE.*number of bytes")


def test_a_full_map_refuses_the_write_and_takes_it_once_enlarged(path, monkeypatch):
    def too_much(txn):
        txn.execution("x1")
        txn.save(execution(1))
        txn.put(b"big", bytes(2**21))

    monkeypatch.setenv("TRIO_DURABLE_MAP_SIZE", str(2**20))
    with opened(path) as store:
        with pytest.raises(StoreError, match=r"map is full.*TRIO_DURABLE_MAP_SIZE"):
            store.write(too_much)
        add(store, execution(2))
        assert store.read(lambda view: view.counts())[Status.QUEUED] == 1
    monkeypatch.delenv("TRIO_DURABLE_MAP_SIZE")
    with opened(path) as store:
        store.write(too_much)
        assert get(store, b"big") == bytes(2**21)


def test_a_full_map_is_reported_even_if_the_change_catches_it(path, monkeypatch):
    def careless(txn):
        txn.put(b"big", bytes(2**21))
        with suppress(Exception):
            txn.scan(b"")

    monkeypatch.setenv("TRIO_DURABLE_MAP_SIZE", str(2**20))
    with opened(path) as store, pytest.raises(StoreError, match="map is full"):
        store.write(careless)


def test_a_full_disk_refuses_the_write_and_takes_it_once_there_is_room(path):
    code = """
        from resource import RLIMIT_FSIZE, getrlimit, setrlimit
        store = LmdbStore(path)
        usual = getrlimit(RLIMIT_FSIZE)
        setrlimit(RLIMIT_FSIZE, (2**20, usual[1]))
        try:
            put(store, b"refused", bytes(2**21))
        except StoreError as error:
            say(type(error).__name__, error)
        setrlimit(RLIMIT_FSIZE, usual)
        put(store, b"taken", bytes(2**21))
    """
    with child(path, code) as writer:
        assert writer.hear().startswith(
            f"StoreError The store at {path} can't be used: the disk is"
        )
        assert writer.wait() == 0
    with opened(path) as store:
        assert store.read(lambda view: view.scan(b"")) == [(b"taken", bytes(2**21))]


def test_a_backup_taken_under_writes_is_one_commit(path, tmp_path):
    code = """
        store = LmdbStore(path)
        for number in range(10**9):
            store.write(lambda txn: [txn.put(b"%d" % key, b"%d" % number) for key in range(2000)])
            if number == 0:
                say("writing")
    """
    with child(path, code) as writer, opened(path) as store:
        assert writer.hear() == "writing"
        store.backup(tmp_path / "copy")
    with opened(tmp_path / "copy", create=False) as copy:
        values = [value for _, value in copy.read(lambda view: view.scan(b""))]
        put(copy, b"more", b"")
    assert values == values[:1] * 2000 != []


def test_a_backup_refuses_a_destination_with_anything_in_it(path, tmp_path):
    fill(tmp_path / "copy")
    before = snapshot(tmp_path / "copy")
    with opened(path) as store, pytest.raises(StoreError, match="not empty"):
        store.backup(tmp_path / "copy")
    assert snapshot(tmp_path / "copy") == before


def test_a_backup_that_was_killed_is_not_taken_for_a_store(path, tmp_path):
    with child(
        path, "store = LmdbStore(path); os.rename = die; store.backup(path + '2')"
    ) as copier:
        assert copier.wait() == -signal.SIGKILL
    assert_refused(tmp_path / "store2", "unfinished backup")


def test_the_files_are_as_documented(path):
    queued, running = execution(1), execution(2, owner="0123456789abcdef")
    with opened(path) as store:
        add(store, queued, running)
        put(store, b"key", b"value")
    route = bytes.fromhex("ea36ee009bd2f7820d82a7dee13f0a01")
    expected = {
        b"!trio-durable": layout.signature(FORMAT)[:-4],
        b"c": struct.pack(">2Q", 1, 1).ljust(8 * len(Status), b"\0"),
        b"ex1": encode_record(queued),
        b"ex2": encode_record(running),
        b"kkey": b"value",
        b"o0123456789abcdef\0" + running.serial: b"x2",
        b"q" + route + b"\5" + (1).to_bytes(8) + b"x1": b"x1",
        b"s0" + queued.serial: b"x1",
    }
    assert (path / "format").read_text() == f"trio-durable {FORMAT}\n"
    with lmdb.open(str(path), readonly=True) as env, env.begin() as txn:
        assert dict(iter(txn.cursor())) == {
            key: value + zlib.crc32(key + value).to_bytes(4) for key, value in expected.items()
        }
