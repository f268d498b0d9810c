import pytest
from sqlalchemy.orm import Session

import trio_durable as durable
from trio_durable._appdb import keys
from trio_durable._stores.cipher import Cipher

from .support import KEY, OTHER_KEY, RECEIPTS, collect, eventually, in_session, result_of


async def test_both_tables_are_encrypted_with_the_engines_keys(app, store, caplog):
    @app.step
    def echo(session: Session, text: str) -> str:
        return text

    async with durable.open_engine(store, [echo], dependencies=[app.db], keys=[KEY]) as engine:
        app.commit((app.db.start, "one", echo, "secret"), (app.db.start, "one", echo, "secret 2"))
        assert await result_of(engine, "one") == "secret"
        await eventually(lambda: "Conflict" in caplog.text)
    stored = app.query("SELECT * FROM durable_outbox") + app.query(f"SELECT * {RECEIPTS}")
    assert len(stored) == 2
    assert "secret" not in repr(list(map(tuple, stored)))


@pytest.mark.parametrize("given_by", ["argument", "environment"])
async def test_a_process_with_no_engine_has_keys_too(sqlite_app, tmp_path, monkeypatch, given_by):
    app = sqlite_app
    if given_by == "environment":
        monkeypatch.setenv("TRIO_DURABLE_KEYS", KEY)
    db = app.database(keys=[KEY] if given_by == "argument" else None)
    app.commit((db.start, "one", collect, 0))
    assert b"collect" not in app.query("SELECT payload FROM durable_outbox")[0][0]
    options = {"dependencies": [app.db], "keys": [OTHER_KEY, KEY]}
    async with durable.open_engine(tmp_path / "store", [collect], **options) as engine:
        assert await result_of(engine, "one") == []


async def test_an_engine_with_no_functions_lends_its_keys_at_once(sqlite_app, tmp_path):
    app = sqlite_app
    async with durable.open_engine(tmp_path / "store", dependencies=[app.db], keys=[KEY]):
        app.commit((app.db.start, "one", collect, 0))
        assert b"collect" not in app.query("SELECT payload FROM durable_outbox")[0][0]


@pytest.mark.parametrize("level", [{}, {"isolation_level": "SERIALIZABLE"}], ids=["usual", "ser"])
async def test_a_process_with_no_keys_is_refused_while_the_engines_have_some(app, tmp_path, level):
    def write_with(db, *, flush=True):
        def calls(session):
            db.start(session, "one", collect, 0)
            return flush

        # An async session can be asked nothing until it flushes.
        return in_session(db, calls)

    await write_with(app.database(**level))
    async with durable.open_engine(
        tmp_path / "s", [collect], dependencies=[app.db], keys=[KEY]
    ) as e:
        keyless = app.database(**level)
        with pytest.raises(durable.StoreError, match="TRIO_DURABLE_KEYS"):
            await write_with(keyless, flush=app.is_async)
        assert await result_of(e, "one") == []  # The row from before there were keys.
        await eventually(lambda: app.count("outbox") == 0)
    with pytest.raises(durable.StoreError, match="TRIO_DURABLE_KEYS"):
        await write_with(keyless)
    assert app.count("outbox") == 0
    async with durable.open_engine(tmp_path / "plain", dependencies=[app.database()]):
        await eventually(lambda: not app.query("SELECT * FROM durable_receipts"))
    await write_with(keyless)


async def test_rekey_brings_every_row_under_the_first_key(app, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(keys, "_PAGE", 2)

    @app.step
    def echo(session: Session, text: str) -> str:
        return text

    async with durable.open_engine(tmp_path / "plain", [echo], dependencies=[app.db]) as engine:
        for id in "abc":
            await engine.run(id, echo, "secret")
        app.commit((app.db.start, "a", echo, "another secret"))
        await eventually(lambda: "Conflict" in caplog.text)
    with pytest.raises(ValueError, match="no key"):
        app.db.rekey()
    old = app.database(keys=[KEY])
    app.commit(*[(old.start, id, echo, "secret") for id in ("garbled", "one", "two")])
    assert (old.rekey(), old.rekey()) == (4, 0)
    stored = app.query("SELECT * FROM durable_outbox") + app.query(f"SELECT * {RECEIPTS}")
    assert "secret" not in repr(list(map(tuple, stored)))

    with pytest.raises(durable.StoreError, match="a key that this process lacks"):
        app.database(keys=[OTHER_KEY]).rekey()
    app.query("UPDATE durable_outbox SET execution_id = 'moved' WHERE execution_id = 'garbled'")
    assert app.database(keys=[OTHER_KEY, KEY]).rekey() == 6
    assert "is damaged, and is left" in caplog.text
    for call, result in app.query(f"SELECT call, result {RECEIPTS}"):
        place = f"{call}\0echo".encode()
        assert Cipher.from_keys([OTHER_KEY]).decrypt(result, place) == b'"secret"'
    new = {"dependencies": [app.db], "keys": [OTHER_KEY]}
    async with durable.open_engine(tmp_path / "encrypted", [echo], **new) as engine:
        assert await result_of(engine, "two") == "secret"
