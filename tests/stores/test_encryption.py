"""Keys, what they hide, and changing them, on every store."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import ContextVar
from hashlib import blake2b

import pytest
import trio

import trio_durable as durable
from tests.world import Retimed
from trio_durable import StoreError
from trio_durable._records import indexes
from trio_durable._records import keys as layout
from trio_durable._records.execution import Crashes, Status
from trio_durable._records.keys import KEYRING
from trio_durable._stores import damage
from trio_durable._stores.bulk import migrate, rekey
from trio_durable._stores.cipher import KEYS_VARIABLE, Cipher, MissingKey
from trio_durable._stores.encryption import DecryptingReader, EncryptingTransaction, KeyedStore
from trio_durable._stores.interface import Damaged, Reader, Store, Transaction
from trio_durable._stores.location import open_raw_store, open_store

from .test_conformance import add, increment, put, sample
from .test_migrate import contents
from .test_postgres_opening import everything_said

KEY, NEW, OTHER = (base64.b64encode(bytes([n]) * 32).decode() for n in (251, 2, 3))
SECRET = "s3cr3t-marker"
ITEMS = {b"item %04d" % n: f"{SECRET} {n}".encode() for n in range(1200)}


def keyed(raw, *keys):
    """The store as a process with these keys has it."""
    return KeyedStore(raw, Cipher.from_keys(keys))


def with_keys(world, *keys):
    """Make a world's engines use keys."""
    store = keyed(getattr(world.store, "raw", world.store._store), *keys)
    world.store = world.writer.store = Retimed(store, world.now)
    return store


def fill(store):
    put(store, ITEMS)
    add(store, sample("blocked", status=Status.BLOCKED, blocked_reason=SECRET))
    add(store, sample("tagged", 1, tags={"who": SECRET}))


def is_whole(store):
    assert store.read(lambda reader: reader.execution("tagged")).tags == {"who": SECRET}
    items, blocked = store.read(lambda r: (r.scan(b"item"), r.execution("blocked")))
    return [value for _, value in items] == list(
        ITEMS.values()
    ) and blocked.blocked_reason == SECRET


@pytest.fixture
def raw(location):
    with closing(open_raw_store(location, create=True)) as store:
        yield store


@durable.function
async def tell(info: durable.Info, text: str) -> str:
    await info.publish(text)
    return text


@durable.function(retry=durable.Retry(on=ValueError, attempts=2))
async def fail(text: str) -> None:
    raise ValueError(text)


@durable.function
async def gossip(ctx: durable.Context, text: str) -> list[str]:
    with suppress(ValueError):
        await ctx.run(fail, text)
    heard = [await ctx.receive("mail", str), await ctx.promise("word", str)]
    return [*heard, await ctx.run(tell, text), await ctx.rpc(tell, text)]


@pytest.mark.parametrize("keys", [[], [KEY]], ids=["plain", "encrypted"])
async def test_no_value_reaches_the_store(world, shows, keys):
    with_keys(world, *keys)
    async with world.engine([tell, fail, gossip]) as engine:
        await engine.schedule("yearly", "0 0 1 1 *", tell, f"{SECRET} schedule")
        handle = await engine.start("visible-id", gossip, f"{SECRET} argument").tags(who=SECRET)
        await engine.send("visible-id", "mail", [f"{SECRET} of the wrong type"])
        await engine.send("visible-id", "mail", f"{SECRET} message")
        await engine.send("visible-id", "unread", f"{SECRET} unread")
        await trio.sleep(3600)
        await engine.resolve("visible-id", "word", f"{SECRET} promise")
        assert [each.split() for each in await handle.result()] == [
            [SECRET, kind] for kind in ("message", "promise", "argument", "argument")
        ]
        with pytest.raises(ValueError, match=SECRET):
            await engine.run("failed", fail, f"{SECRET} error")
        found = [each.tags async for each in engine.executions(tags={"who": SECRET})]
        assert found == [{"who": SECRET}] * 2
        # A repeated start compares arguments, which it must see plain.
        await engine.start("visible-id", gossip, f"{SECRET} argument").tags(who=SECRET)
        with pytest.raises(durable.Conflict):
            await engine.start("visible-id", gossip, "other")
    assert shows("visible-id")
    assert shows(SECRET) == (not keys)


@durable.function
async def throttled() -> None:
    pass


@durable.function
async def names_things(ctx: durable.Context) -> list[str]:
    async def answer() -> str:
        return "answer"

    async with ctx.limit(f"{SECRET} limit", 1, fair_by=f"{SECRET} tenant"):
        await ctx.set_state(f"{SECRET} state", 1)
        async with ctx.serve(answer), ctx.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(throttle_once, ctx)
            return [
                await ctx.promise(f"{SECRET} promise", str),
                await ctx.receive(f"{SECRET} topic", str),
            ]


@durable.function
async def refuse() -> None:
    raise type(SECRET, (Exception,), {})()


async def throttle_once(ctx):
    await ctx.run(throttled).throttle(f"{SECRET} throttle", 1, per=3600)


@pytest.mark.parametrize("when", ["from the start", "at the first write", "by a rekey"])
async def test_no_digest_in_the_store_confirms_a_guess(world, monkeypatch, when):
    digests = set()

    def recording(text, **options):
        if SECRET.encode() in text:
            digests.add(blake2b(text, **options).digest())
        return blake2b(text, **options)

    def exposed():
        stored = raw.read(lambda reader: reader.scan(b""))
        return [key for key, _ in stored if any(it in key for it in (*digests, SECRET.encode()))]

    monkeypatch.setattr(layout, "blake2b", recording)
    raw = with_keys(world, *[KEY] * (when == "from the start")).raw
    async with world.engine([names_things, throttled, refuse]) as engine:
        for id in "ab":
            await engine.start(id, names_things).tags(who=SECRET)
            await engine.send(id, f"{SECRET} topic", id, key=f"{SECRET} key")
            await trio.sleep(60)
        await engine.start("refused", refuse)
        await engine.resolve("b", f"{SECRET} promise", "early")
        await engine.ask("a", "answer").key(f"{SECRET} request")
    if when != "from the start":
        assert len(exposed()) >= 12
        store = with_keys(world, KEY)
        rekey(store) if when == "by a rekey" else store.write(increment)
    assert exposed() == []

    rekey(keyed(raw, NEW, KEY))
    with_keys(world, NEW)
    async with world.engine([names_things, throttled, refuse]) as engine:
        assert [each.id async for each in engine.executions(tags={"who": SECRET})] == ["a", "b"]
        assert await (await engine.get("a")).state() == {f"{SECRET} state": 1}
        await engine.send("b", f"{SECRET} topic", "b", key=f"{SECRET} key")
        await engine.resolve("a", f"{SECRET} promise", "late")
        handles = [await engine.get(id) for id in "ab"]
        assert [await each.result() for each in handles] == [["late", "a"], ["early", "b"]]
        assert not (await handles[1].describe()).unread
    assert exposed() == []


def test_two_stores_with_one_key_disguise_a_digest_differently(tmp_path, opened):
    stored = []
    for name in "ab":
        raw = opened(str(tmp_path / name))
        put(keyed(raw, KEY), {indexes.tag_list("who", SECRET): b""})
        stored += raw.read(lambda reader: reader.scan(layout.INDEX))
    assert len(set(stored)) == 2


@pytest.mark.parametrize("wait", [layout.promise, layout.mailbox, layout.request_queue])
def test_the_whole_digest_is_disguised_in_the_key_of_what_a_wait_accepts(tmp_path, opened, wait):
    raw, serial = opened(str(tmp_path / "store")), bytes(12)
    parts = wait(SECRET), layout.EXPECTED + wait(SECRET)
    put(keyed(raw, KEY), {layout.of(serial, part): b"" for part in parts})
    first, second = (key[-16:] for key, _ in raw.read(lambda it: it.scan(layout.of(serial))))
    assert first == second != wait(SECRET)[-16:]


def test_a_damaged_value_is_kept_and_still_reads_as_damaged_once_digests_are_keyed(
    tmp_path, opened
):
    key, path = layout.of(bytes(12), layout.promise("word")), tmp_path / "store"
    with closing(open_raw_store(path, create=True)) as raw:
        put(raw, {key: b"a distinctive value"})
    data = (path / "data.mdb").read_bytes()
    (path / "data.mdb").write_bytes(data.replace(b"distinctive", b"DISTINCTIVE"))
    rekey(store := keyed(opened(str(path)), KEY))
    for view, each in [(store, key), (store.raw, key)]:
        with pytest.raises(Damaged):
            view.read(lambda reader, each=each: reader.get(each))


def test_all_of_the_users_data_in_a_record_is_encrypted_and_rekeyed(raw, shows):
    data = SECRET.encode()
    fields = {"error": SECRET, "context": data, "crashes": Crashes(1, 2, data)}
    records = [sample(name, n, **{name: value}) for n, (name, value) in enumerate(fields.items())]
    add(keyed(raw, KEY), *records)
    assert rekey(keyed(raw, NEW, KEY)) == len(records)
    assert keyed(raw, NEW).read(lambda reader: reader.executions(limit=9)) == records
    assert not shows(SECRET)


def test_damaged_tags_are_kept_through_a_rekey_and_later_writes(raw, caplog):
    damage.report.cache_clear()

    def stored(store):
        return store.read(lambda reader: reader.execution("a"))

    add(keyed(raw, KEY), sample("a", tags={"who": SECRET}))
    record = stored(raw)
    record.sealed = damaged = record.sealed[:-1] + bytes([record.sealed[-1] ^ 1])
    add(raw, record)
    assert rekey(keyed(raw, NEW, KEY)) == 0
    assert stored(raw).sealed == damaged and "damaged" in caplog.text

    record = stored(keyed(raw, NEW))
    record.tags = {"new": "tag"}
    add(keyed(raw, NEW), record)
    rekey(keyed(raw, OTHER, NEW))
    record = stored(keyed(raw, OTHER))
    assert (record.tags, record.sealed) == ({"new": "tag"}, damaged)


def test_the_reason_for_a_block_is_never_written_plain(raw, shows):
    store = keyed(raw, KEY)
    add(store, sample("a"), sample("b", 1))

    def block(txn):
        for id in "ab":
            execution = txn.execution(id)
            execution.status, execution.blocked_reason = Status.BLOCKED, SECRET
            txn.save(execution)
            assert txn.executions(limit=9, prefix=id) == [execution]
            assert txn.execution(id) is execution
            execution.position = 7
        execution.blocked_reason = None

    store.write(block)
    found = store.read(lambda reader: reader.executions(limit=9))
    assert [(each.blocked_reason, each.position) for each in found] == [(SECRET, 7), (None, 7)]
    assert not shows(SECRET)


@pytest.mark.parametrize(
    ("keys", "message"), [([], "no key was given"), ([OTHER], "key that wasn't given")]
)
def test_opening_without_the_key_is_refused_and_harms_nothing(location, keys, message):
    with closing(open_store(location, create=True, keys=[KEY])) as store:
        fill(store)
        before = contents(store.raw)
    with pytest.raises(StoreError, match=message) as caught:
        open_store(location, create=True, keys=keys)
    assert not any(key[:20] in everything_said(caught.value) for key in (KEY, OTHER))
    with closing(open_store(location, create=True, keys=[KEY])) as store:
        assert contents(store.raw) == before and is_whole(store)


@pytest.mark.parametrize("keys", [[], [OTHER]])
def test_a_process_that_was_open_already_is_stopped_too(raw, keys, caplog):
    early = keyed(raw, *keys)
    fill(keyed(raw, KEY))
    before = contents(raw)
    for use in (early.read, early.write):
        for query in (lambda view: int(view.get(b"item 0000")), lambda view: view.salvage(b"")):
            with pytest.raises(MissingKey):
                use(query)
    with pytest.raises(MissingKey):
        early.write(increment)
    assert contents(raw) == before and not caplog.text


def test_a_worker_that_lacks_a_new_key_gives_up_its_executions(raw):
    early, late = keyed(raw, KEY), keyed(raw, NEW, KEY)
    worker = early.register()
    add(early, sample("job", status=Status.RUNNING, owner=worker))
    late.write(increment)
    with pytest.raises(MissingKey):
        early.write(increment)
    assert early.tenure(worker) is None
    assert late.write(lambda txn: [each.id for each in txn.orphans()]) == ["job"]


def test_the_first_key_waits_for_a_plain_write_in_progress(postgres_url, opened, postgres_cluster):
    plain, encrypted = keyed(opened(postgres_url)), keyed(opened(postgres_url), KEY)

    def change(txn):
        txn.try_lock(b"any")  # This opens the transaction on the server.
        write = pool.submit(put, encrypted, {b"other": b"value"})
        while not postgres_cluster.sql("SELECT 1 FROM pg_locks WHERE NOT granted"):
            assert not write.done()
        increment(txn)

    with ThreadPoolExecutor() as pool:
        plain.write(change)
    assert encrypted.write(increment) == 2


def test_keys_on_a_plain_store_change_nothing_until_they_write(raw, shows, caplog):
    fill(plain := keyed(raw))
    store = keyed(raw, KEY)
    assert is_whole(store) and is_whole(plain)
    put(store, {b"new": b"newer secret"})
    assert "rekey" in caplog.text
    assert is_whole(store) and not shows("newer secret")


@pytest.mark.parametrize("harm", ["flipped", "cut", "moved", "plain"])
def test_a_value_that_was_changed_is_damaged_and_spoils_no_other(raw, harm):
    put(store := keyed(raw, KEY), {b"a": b"first", b"b": b"second"})
    a, b = raw.read(lambda reader: reader.get_many([b"a", b"b"]))
    harms = {"flipped": a[:-1] + bytes([a[-1] ^ 1]), "cut": a[:9], "moved": b, "plain": b"first"}
    put(raw, {b"a": harms[harm]})
    with pytest.raises(Damaged):
        store.read(lambda reader: reader.get(b"a"))
    store = keyed(raw, NEW, KEY)
    assert rekey(store) == 1
    assert store.read(lambda reader: reader.salvage(b"", after=KEYRING)) == [
        (b"a", None),
        (b"b", b"second"),
    ]


def test_no_nonce_is_used_twice_with_one_derived_key(raw):
    store = keyed(raw, KEY)
    for batch in b"ab":
        put(store, {bytes([batch, n]): b"same" for n in range(50)})
    stored = raw.read(lambda reader: reader.scan(b"", after=KEYRING))
    assert len({value[:28] for _, value in stored}) == len(stored) == 100


@pytest.mark.parametrize("old", [[], [KEY]], ids=["plain", "encrypted"])
def test_an_interrupted_rekey_loses_nothing_and_goes_on(raw, old):
    fill(keyed(raw, *old))
    store = keyed(raw, NEW, *old)

    def interrupt(seen):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rekey(store, interrupt)
    assert is_whole(store)
    if old:
        with pytest.raises(MissingKey):
            keyed(raw, NEW)
    assert 0 < rekey(store) < len(ITEMS)
    assert rekey(store) == 0
    assert is_whole(keyed(raw, NEW))
    assert SECRET not in repr(contents(raw))
    with pytest.raises(MissingKey):
        keyed(raw, *old)


def test_a_rekey_beside_a_writer_that_prefers_the_old_key(raw, location, opened):
    fill(keyed(raw, KEY))
    writer = keyed(opened(location) if "://" in location else raw, KEY, NEW)
    done = threading.Event()
    counters = [b"item %04d n" % n for n in range(0, 1200, 100)]
    put(writer, dict.fromkeys(counters, b"0"))

    def count():
        rounds = 0
        while not done.wait(0.001) or not rounds:
            half = counters[rounds % 2 :: 2]
            writer.write(lambda txn, half=half: [increment(txn, key) for key in half])
            rounds += 1
        return rounds

    with ThreadPoolExecutor() as pool:
        counting = pool.submit(count)
        try:
            rekey(keyed(raw, NEW, KEY))
        finally:
            done.set()
    writer.write(increment)
    *counts, last = map(int, keyed(raw, NEW).read(lambda r: r.get_many([*counters, b"n"])))
    assert (sum(counts), last) == (counting.result() * len(counters) // 2, 1)


def test_a_rekey_that_is_overtaken_stops(raw):
    fill(keyed(raw, KEY))
    with pytest.raises(StoreError, match="Another rekey"):
        rekey(keyed(raw, NEW, KEY), lambda seen: rekey(keyed(raw, KEY, NEW)))
    assert is_whole(keyed(raw, KEY))


def test_a_rekey_needs_a_key(raw):
    with pytest.raises(StoreError, match=KEYS_VARIABLE):
        rekey(keyed(raw))


def test_a_backup_and_a_migration_need_no_key_and_stay_encrypted(tmp_path, postgres_url, opened):
    fill(keyed(source := opened(str(tmp_path / "source")), KEY))
    source.backup(tmp_path / "backup")
    migrate(source, opened(postgres_url))
    for copy in (opened(str(tmp_path / "backup")), opened(postgres_url)):
        assert is_whole(keyed(copy, KEY))
        with pytest.raises(MissingKey):
            keyed(copy)


async def test_a_propagated_variable_is_hidden_through_a_rekey_a_backup_and_a_migration(
    tmp_path, postgres_url, postgres_cluster, opened
):
    tenant, path = ContextVar("tenant"), tmp_path / "store"

    @durable.function
    def whose() -> str:
        return tenant.get()

    async with durable.open_engine(path, keys=[KEY], propagate=[tenant]) as client:
        token = tenant.set(SECRET)
        await client.start("it", whose)
        tenant.reset(token)
    assert SECRET.encode() not in (path / "data.mdb").read_bytes()
    rekey(store := keyed(opened(str(path)), NEW, KEY))
    store.raw.backup(tmp_path / "copy")
    migrate(opened(str(tmp_path / "copy")), opened(postgres_url))
    async with durable.open_engine(postgres_url, [whose], keys=[NEW], propagate=[tenant]) as engine:
        assert await (await engine.get("it")).result() == SECRET
    dump = postgres_cluster.dump(postgres_url)
    assert SECRET not in dump and SECRET.encode().hex() not in dump


@pytest.mark.parametrize(
    "text",
    [
        f"{KEY},{NEW}",
        f" {KEY} , {NEW},\n",
        f'"{KEY},{NEW}"',
        f"{KEY[:-1].replace('+', '-').replace('/', '_')},{NEW}",
    ],
)
def test_the_variable_may_be_typed_loosely(monkeypatch, text):
    monkeypatch.setenv(KEYS_VARIABLE, text)
    assert Cipher.from_keys(None).to_keys() == [KEY, NEW]
    assert not Cipher.from_keys([])


@pytest.mark.parametrize(
    "keys",
    [
        KEY,
        {KEY},
        [KEY[:-8]],
        [KEY + KEY],
        [f"{KEY[:-2]}é"],
        [KEY, ""],
        [KEY, None],
        [f"{KEY},{NEW}"],
    ],
)
def test_a_bad_key_is_refused_and_not_shown(tmp_path, keys):
    with pytest.raises((ValueError, TypeError), match="key") as caught:
        open_store(tmp_path / "store", create=True, keys=keys)
    assert KEY[:12] not in everything_said(caught.value) + repr(Cipher.from_keys([KEY]))
    assert not (tmp_path / "store").exists()


def test_a_cipher_serves_other_tables_too():
    old, both = Cipher.from_keys([KEY]), Cipher.from_keys([NEW, KEY])
    assert Cipher().encrypt(b"{}", b"row") == both.decrypt(b"{}", b"row") == b"{}"
    assert both.decrypt(old.encrypt(b"{}", b"row"), b"row") == b"{}"
    with pytest.raises(MissingKey):
        old.decrypt(both.encrypt(b"{}", b"row"), b"row")


@pytest.mark.parametrize(
    ("interface", "wrapper"),
    [(Store, KeyedStore), (Reader, DecryptingReader), (Transaction, EncryptingTransaction)],
)
def test_encryption_forwards_the_whole_interface(interface, wrapper):
    """An inherited default would bypass what the store below does."""
    methods = {name for name, value in vars(interface).items() if callable(value)}
    assert {name for name in methods if name[0] != "_"} - {"executions", "on_flush"} <= vars(
        wrapper
    ).keys()
