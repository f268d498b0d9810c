"""What a project's own tests can count on. `tests.django.test_testing` runs these."""

import asyncio
import os
from datetime import timedelta

import pytest
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.management import call_command
from django.db import connections
from django.db.transaction import atomic
from django.test import TestCase

import trio_durable as durable
from trio_durable import testing
from trio_durable.django import _testing, client, resolve, run_pending, send, start, with_options
from trio_durable.django.models import OutboxRow

from . import flows
from .models import Entry

pytestmark = pytest.mark.django_db


def entries():
    return list(Entry.objects.order_by("id").values_list("text", flat=True))


@pytest.mark.parametrize("text", ["first test", "second test"])
def test_steps_see_the_tests_transaction_and_each_test_has_its_own_store(text):
    Entry.objects.create(text="the test's")
    start("same id", flows.note, text, times=2)
    assert list(client().executions()) == []
    run_pending()
    assert (client().result("same id"), entries()) == (3, ["the test's", text, text])
    assert not os.path.exists(settings.TRIO_DURABLE["store"])


def test_a_call_is_rolled_back_with_its_block():
    start("one", flows.collect, 2)
    with pytest.raises(KeyError), atomic():
        send("one", "numbers", 9)
        start("two", flows.collect, 0)
        raise KeyError
    send("one", "numbers", 1)
    run_pending()
    assert [(each.id, each.status) for each in client().executions()] == [("one", "suspended")]
    with pytest.raises(TimeoutError):
        client().with_options(wait=0.01).result("one")
    client().send("one", "numbers", 2)
    run_pending()
    assert client().result("one") == [1, 2]


@pytest.mark.parametrize(
    "how, error",
    [("raise", KeyError), ("misfit", durable.SerializationError), ("commit", RuntimeError)],
)
def test_a_step_that_fails_leaves_nothing(how, error):
    start("one", flows.misbehave, how)
    run_pending()
    with pytest.raises(error):
        client().result("one")
    assert entries() == []


def test_what_a_step_starts_runs_too():
    start("one", flows.misbehave, "start")
    run_pending()
    assert entries() == ["start 1", "started"]


def test_options_context_dependencies_and_hooks_apply():
    token = flows.tenant.set("north")
    with_options(priority=9, delay=3600).with_options(tags={"a": "b"}).start("one", flows.whose)
    flows.tenant.reset(token)
    start("two", "whose")
    token = flows.tenant.set("the test's")
    run_pending()
    flows.tenant.reset(token)
    assert client().result("one") == ["north", "gateway", "whose"]
    assert client().result("two")[0] == "nobody"
    assert (client().describe("one").priority, client().describe("one").tags) == (9, {"a": "b"})


def test_bad_calls_are_refused_and_a_bad_row_is_set_aside(caplog):
    with pytest.raises(durable.SerializationError):
        start("one", flows.collect, "many")
    with pytest.raises(ValueError, match="priority"):
        with_options(priority=11)
    resolve("nobody", "approved", True)
    run_pending()
    [row] = OutboxRow.objects.all()
    assert row.error.startswith("NotFound") and row.failed_at >= row.created_at - timedelta(hours=1)
    assert "failed with NotFound" in caplog.text


def test_time_stands_still_for_a_workflow_whose_child_waits_for_input():
    start("one", flows.remind)
    run_pending()
    assert entries() == []
    run_pending(advance=timedelta(days=2))
    [child] = client().executions(function=flows.collect)
    send(child.id, "numbers", 1)
    run_pending()
    assert (client().status("one"), entries()) == ("resolved", ["reminder"] * 2)


def test_time_passes_for_a_throttle():
    start("one", flows.throttled)
    run_pending()
    assert entries() == ["a", "b", "c"]


def test_a_workflow_without_end_is_pointed_out(monkeypatch):
    monkeypatch.setattr(_testing, "_MOST_TIMERS", 5)
    start("one", flows.endless)
    with pytest.raises(RuntimeError, match="advance="):
        run_pending()


def test_a_function_that_no_worker_lists_is_pointed_out():
    with_options(target="another service").start("theirs", "unlisted")
    run_pending()
    start("ours", "unlisted")
    with pytest.raises(durable.NotFound, match="'ours'; add unlisted to"):
        run_pending()


@pytest.mark.parametrize("mistake", flows.MISTAKES)
@pytest.mark.parametrize("flow", [flows.errs_on_trio, flows.errs_on_asyncio])
def test_a_mistake_in_workflow_code_blocks_it(flow, mistake):
    start("one", flow, mistake)
    with pytest.raises(durable.Blocked, match=rf"flows\.py.*{mistake}"):
        run_pending()


def test_the_async_orm_sees_the_tests_transaction():
    Entry.objects.create(text="the test's")
    start("one", flows.note_async, "the step's")
    run_pending()
    assert client().result("one") == 2


def test_called_directly_a_step_is_atomic():
    assert flows.note(text="direct") == 1
    with pytest.raises(KeyError):
        flows.misbehave(testing.fake_info(), "raise")
    assert entries() == ["direct"]


def test_a_replacement_has_the_steps_own_parameters():
    start("one", flows.note, "real")
    run_pending(replace={flows.note: lambda text, times=1: len(text)})
    assert (client().result("one"), entries()) == (4, [])
    assert testing.run(flows.note, "no database", replace={flows.note: lambda text: 5}) == 5
    with pytest.raises(durable.Blocked, match="run_pending"):
        testing.run(flows.note, "no database")


def test_the_migration_matches_the_models():
    call_command("makemigrations", "trio_durable", check=True, dry_run=True)


class TestWithSharedData(TestCase):
    @classmethod
    def setUpTestData(cls):
        start("shared", flows.collect, 1)
        run_pending()

    def finish_with(self, number):
        client().send("shared", "numbers", number)
        run_pending()
        assert client().result("shared") == [number]

    def test_one(self):
        self.finish_with(1)

    def test_another_finds_the_store_as_it_was(self):
        self.finish_with(2)

    async def test_an_async_one(self):
        await sync_to_async(start)("one", flows.note_async, "text")
        await sync_to_async(run_pending)()
        assert await Entry.objects.acount() == 1


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("text", ["first test", "second test"])
def test_with_real_commits_from_asyncio(text):
    async def test():
        await sync_to_async(start)("same id", flows.note_async, text)
        await sync_to_async(start)("another", flows.misbehave, "hook fails")
        await sync_to_async(run_pending)()
        await sync_to_async(connections.close_all)()

    asyncio.run(test())
    assert sorted(entries()) == sorted([text, "hook fails 1"])
    assert client().result("another") == 7
