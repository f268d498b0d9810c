"""Stores that a release wrote must open, and resume, in every later release."""

import pytest
import trio

import trio_durable as durable
from tests.stores.test_encryption import KEY, with_keys
from tests.world import World
from trio_durable._stores.rekey import rekey

from .stored_app import DAY, INVOICE, Declined, functions


@pytest.mark.parametrize("encryption", ["plain", "from now on", "rekeyed"])
async def test_executions_in_every_state_resume(kept, autojump_clock, encryption):
    await trio.sleep(60)
    with World(kept, autojump_clock) as world:
        if encryption != "plain":
            store = with_keys(world, KEY)
            if encryption == "rekeyed":
                assert rekey(store)
        async with world.engine() as client:
            assert {each.status async for each in client.executions()} == set(durable.Status)
            await client.send("everything", "mail", "a repeat", key="once")
            await client.resolve("waiter", "go", "second")

        options = {"dependencies": ["supplied"], "targets": ["default", "far"]}
        async with world.engine(functions, **options) as engine:

            async def result(id):
                return await (await engine.get(id)).result()

            for id in ("resolved", "delayed", "by name"):
                assert await result(id) == INVOICE
            assert await result("blocked") == await result("parent") == "supplied"
            assert await result("everything") == ["letter", "answer"]
            for id, error in [
                ("rejected", Declined),
                ("retrying", Declined),
                ("cancelling", durable.ExecutionCancelled),
                ("cancelled", durable.ExecutionCancelled),
            ]:
                with pytest.raises(error):
                    await result(id)

            first_key, second_key = [entry.value async for entry in engine.subscribe("running")]
            assert first_key == second_key
            assert await (await engine.get("waiter")).status() == "suspended"
            await engine.resolve("holder", "go", "first")
            assert [await result("holder"), await result("waiter")] == ["first", "second"]
            await trio.sleep(366 * DAY)
            assert await result("yearly@2031-01-01T00:00:00Z") == INVOICE
