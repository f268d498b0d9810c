"""Checked input, bulk commands, requests and schedules, from the command line and the page."""

import base64
import os
import re
import signal
import subprocess
import time

import pytest
import trio

import trio_durable as durable
from tests import shop
from tests.operations import desk
from tests.programs import COMMAND, worker
from trio_durable._api.engine import inspector_of, runtime_of
from trio_durable._operator.actions import Bulk
from trio_durable._operator.text import printable
from trio_durable._transitions.basics import chunk_key
from trio_durable._transitions.find import Filter

from .conftest import TOKEN, browser_of, fill_queue, go_ahead, link, prepare
from .test_cli import cli, data
from .test_web import visit


def ids(store, *filters):
    return [each["id"] for each in data(store, "list", *filters)]


def finish(store, *wanted):
    async def collect():
        async with durable.open_engine(store, desk.functions) as engine:
            handles = [await engine.get(id) for id in wanted]
            return [(await each.result(), await each.history()) for each in handles]

    return trio.run(collect)


def test_finding_and_showing(troubled):
    assert ids(troubled, "--tag", "batch=7", "--function=job", "--oldest-first") == [
        "job-0",
        "job-1",
        "job-2",
    ]
    assert ids(troubled, "--retrying") == ["caller"]
    assert len(ids(troubled, "--since", "1h")) == len(ids(troubled, "--roots")) + 1
    assert ids(troubled, "--until", "2020-01-01 09:30 UTC") == []
    assert re.search(r"tenant=acme +Step 'ring' failed", cli(troubled, "list", "--why").stdout)

    assert re.search(
        r"failure 1: .*ring 1\n.*failure 2: .*ring 2", cli(troubled, "show", "caller").stdout
    )
    assert "ring 3" in cli(troubled, "show", "caller", "--failed").stdout.partition("Calls")[2]
    assert "Held by hog-1" in cli(troubled, "show", "hog-2").stdout
    assert "promise 'buried': bool" in cli(troubled, "show", "crowded").stdout
    needle = cli(troubled, "show", "haystack", "--failed").stdout
    assert 'xxx… <50.0 kB>, last="the end"' in needle and needle.count("step ") == 1
    cart = cli(troubled, "show", "cart").stdout
    assert all(part in cart for part in ("add(item: str", 'phase: "shopping"', '["SPRING"]'))
    assert (
        data(troubled, "show", data(troubled, "show", "spawner")["result"])["started_by"]
        == "spawner"
    )


def test_a_misfit_is_refused_unless_forced(troubled):
    before = data(troubled, "show", "order-17")["updated_at"]
    for arguments, message in [
        (["resolve", "order-17", "approval", '"yes"'], "expected bool"),
        (["resolve", "crowded", "buried", "1"], "expected bool"),
        (["send", "tally", "numbers", "5.5", "--hold=1h"], "expected int"),
        (["send", "pet", "pet", '{"name": "Rex"}'], "could be Cat or Dog"),
    ]:
        assert message in cli(troubled, *arguments, code=1).stderr
    assert data(troubled, "show", "order-17")["updated_at"] == before
    assert data(troubled, "show", "tally")["unread"] == {}
    cli(troubled, "send", "tally", "numbers", "5.5", "--force")
    assert data(troubled, "show", "tally")["unread"] == {"numbers": [5.5]}


async def test_a_misfit_that_comes_before_its_wait_is_set_aside_and_shown(world):
    async with world.engine(shop.functions) as engine, browser_of(engine) as http:
        handle = await engine.start("late", shop.approve).delay(10)
        url = "/execution?id=late&action=resolve&name=approval"
        page = (await http.post(url, data={"value": '"yes"'}, follow_redirects=True)).text
        assert "wasn't checked" in page and "A promise that it hasn't waited on" in page
        await trio.sleep(60)
        page = (await http.get("/execution?id=late")).text
        assert "expected bool" in page.partition("Input that was set aside")[2]
        assert (await http.get("/value?id=late&aside=1")).text == "yes"
        await http.post(url, data={"value": "true"})
        assert await handle.result() is True


def test_retrying_a_filter_counts_first_and_says_what_it_skipped(troubled, monkeypatch):
    assert "matches 4 rejected" in cli(troubled, "retry", "--tag=batch=7", code=1).stderr
    assert len(ids(troubled, "--tag=batch=7", "--status=rejected")) == 4
    report = cli(troubled, "retry", "--tag=batch=7", "--yes").stdout
    assert re.search(r"Skipped compensated: .*fork.*\nRetried 3, skipped 1", report)
    assert data(troubled, "retry", "--tag=batch=7", "--yes")["done"] == 0

    monkeypatch.setenv("MENDED", "1")
    (_, _), (result, [call]) = finish(troubled, "job-0", "job-2")
    assert (result, call.error, [e.message for e in call.errors]) == (2, None, ["can't convert 2"])
    assert "earlier    ValueError: can't convert 2" in cli(troubled, "show", "job-2").stdout


def test_an_interrupted_bulk_command_is_finished_by_repeating_it(tmp_path, monkeypatch):
    def interrupt_the_batch(bulk, advance=Bulk.advance):
        signal.raise_signal(signal.SIGINT)
        return advance(bulk)

    store = fill_queue(str(tmp_path), 450)
    with monkeypatch.context() as patch:
        patch.setattr(Bulk, "advance", interrupt_the_batch)
        report = data(store, "terminate", "--tag=lot=1", "--yes", code=130)
    assert 0 < report["done"] == len(ids(store, "--status=cancelled")) < report["matched"] == 450
    assert data(store, "terminate", "--tag=lot=1", "--yes")["done"] == 450 - report["done"]


@pytest.mark.slow
def test_asking_and_holding(troubled):
    waited = cli(troubled, "ask", "cart", "ad", "--timeout=50ms", code=1).stderr
    assert "only 'add'" in waited and "no answer came" in waited
    assert data(troubled, "resolve", "early", "approval", "true", "--hold=1h")["status"] is None
    with worker(troubled, "tests.operations.desk:functions"):
        for _ in range(2):
            assert (
                data(troubled, "ask", "cart", "add", '"jug"', "--kwarg", "count", "2", "--key=a")
                == 2
            )
        assert (
            "add at least one" in cli(troubled, "ask", "cart", "add", '"jug"', "0", code=1).stderr
        )
        assert data(troubled, "start", "early", "approve", "--wait") is True
    assert data(troubled, "show", "cart")["state"] == {"items": ["jug", "jug"], "phase": "shopping"}


def test_schedules_and_their_check(filled):
    failed = cli(filled, "check", "tests.shop:checkout", code=1).stdout
    assert "schedule yearly: 'echo' isn't listed" in failed
    cli(filled, "pause-schedule", "yearly")
    assert "paused" in cli(filled, "schedules").stdout
    assert data(filled, "trigger", "yearly")["id"].startswith("yearly@")
    for added in (3, 0):
        assert data(filled, "backfill", "yearly", "2020-01-01", "2023-01-01") == {"added": added}
    cli(filled, "resume-schedule", "yearly")
    assert not data(filled, "schedules")[0]["paused"]
    cli(filled, "unschedule", "yearly")
    assert data(filled, "schedules") == []


def test_rekey_encrypts_a_plain_store(filled, monkeypatch):
    monkeypatch.setenv("TRIO_DURABLE_KEYS", base64.b64encode(bytes(range(32))).decode())
    assert data(filled, "rekey")["rewritten"] > 0
    assert "kettle" in cli(filled, "show", "order-17").stdout
    monkeypatch.delenv("TRIO_DURABLE_KEYS")
    assert "key" in cli(filled, "show", "order-17", code=1).stderr


async def test_every_page_opens_and_a_form_posted_twice_acts_once(troubled):
    async with visit(troubled) as (http, engine):
        for path in (
            "",
            "failures",
            "schedules",
            "workers",
            "limits",
            "bulk?action=retry&roots=on",
        ):
            page = await http.get(f"/{path}")
            assert page.is_success and "<img" not in page.text
        assert "<b>4</b> rejected" in (await http.get("/executions?tag=batch=7")).text
        assert "whole number" in (await http.get("/execution?id=pet&before=x")).text
        assert (await http.get("/value?id=cart&state=phase")).text == "shopping"
        assert (await http.get("/value?id=cart&call=9.9")).status_code == 404

        async def post(path, **form):
            assert (await http.post(path, data={"key": "k", **form})).status_code == 303

        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(post, "/schedules?action=trigger&name=yearly")
        assert len([each async for each in engine.executions(prefix="yearly@")]) == 1
    # The key of a message outlives the server.
    for value in ("1", "1", "2"):
        async with visit(troubled) as (http, engine):
            await post("/execution?id=tally&action=send&name=numbers", value=value)
            unread = (await (await engine.get("tally")).describe()).unread
    assert unread == {"numbers": [1, 2]}


@pytest.mark.parametrize(
    "next", ["//elsewhere.example", "https://elsewhere.example", "../x", "a\nb"]
)
async def test_signing_in_leads_only_to_our_own_pages(filled_lmdb, next):
    async with visit(filled_lmdb, token=TOKEN) as (http, _):
        response = await http.post("/login", params={"next": next}, data={"token": TOKEN})
        assert response.headers["location"] == "./"


async def test_a_damaged_journal_stops_only_its_own_execution(troubled):
    def damage(txn):
        for execution in map(txn.execution, ["pet", "job-1"]):
            txn.put(chunk_key(execution, execution.position), b"\xc1")

    async with visit(troubled) as (http, engine):
        await runtime_of(engine).batcher.write(damage, "pet")
        assert "order-17" in (await http.get("/executions")).text
        assert "Terminate it" in (await http.get("/execution?id=pet")).text
        await http.post("/execution?id=pet&action=terminate")
        assert await (await engine.get("pet")).status() == "cancelled"
        bulk = Bulk(engine, "retry", Filter(function="job"), time.time())
        await bulk.choose(10)
        await bulk.advance()
        assert bulk.done == 2 and "damaged" in bulk.skipped["job-1"]


def test_ordinary_text_is_left_alone_and_hidden_characters_are_not():
    assert [printable(id) for id in desk.ORDINARY] == desk.ORDINARY
    assert printable("a\u200db\u202ec\u200b\x1b") == r"a\u200db\u202ec\u200b\x1b"


@pytest.mark.parametrize(
    "tags", [{"tenant": "acme "}, {" tenant": "acme"}, {"a=b": "c"}, {"a\\": "b=c"}]
)
async def test_a_tag_leads_to_those_that_have_it_and_no_others(tmp_path, tags):
    async with durable.open_engine(tmp_path) as engine, browser_of(engine) as http:
        await engine.start("wanted", "unlisted").tags(**tags)
        await engine.start("bystander", "unlisted").tags(tenant="acme", a="b=c")
        page = (await http.get("/execution?id=wanted")).text
        found = (await http.get(re.search(r'class="tag" href="([^"]*)"', page)[1])).text
        assert "wanted" in found and "bystander" not in found
        confirm = (await http.get(link(found, "bulk-terminate"))).text
        await go_ahead(http, confirm)
        assert [each.id async for each in engine.executions(status="cancelled")] == ["wanted"]


async def test_a_bulk_action_touches_only_what_was_counted_and_still_matches(world):
    async with world.engine(shop.functions) as engine, browser_of(engine) as http:
        # As many match at the end as at the start, so counts alone would show no change.
        unseen = await engine.start("unseen", shop.approve).delay(100)
        stays, leaves = [await engine.start(id, "unlisted") for id in ("stays", "leaves")]
        await engine.start("arrives", "unlisted").delay(100)
        confirm = (await http.get("/bulk?action=cancel&status=queued")).text
        assert "Cancel 2 executions?" in confirm and "arrives" not in confirm
        await engine.terminate(leaves.id)
        await trio.sleep(200)
        report = (await go_ahead(http, confirm)).text
        assert "1 execution asked to cancel, and 1 skipped" in report
        assert "it is cancelled by now" in report
        assert await stays.status() == "cancelled" and await unseen.status() == "suspended"
        assert await (await engine.get("arrives")).status() == "queued"


def test_a_value_that_could_not_be_checked_says_so(filled_lmdb):
    typo = cli(filled_lmdb, "resolve", "order-17", "aproval", "true")
    assert "hasn't waited on 'aproval'" in typo.stderr
    assert cli(filled_lmdb, "resolve", "order-17", "approval", "true").stderr == ""


def test_check_names_a_damaged_journal_and_goes_on(filled):
    def damage(txn):
        execution = txn.execution("order-17")
        txn.put(chunk_key(execution, execution.position), b"\xc1")

    async def spoil():
        async with durable.open_engine(filled) as engine:
            await runtime_of(engine).batcher.write(damage, "order-17")

    trio.run(spoil)
    report = data(filled, "check", "tests.shop:functions", code=1)
    reasons = {each["id"]: each["reason"] for each in report["failures"]}
    assert "damaged" in reasons["order-17"] and "nap" in reasons


async def test_a_bulk_resume_trusts_no_history_that_has_stopped_being_held_up(world):
    async with world.engine(shop.functions) as engine, browser_of(engine) as http:
        for id in ("stays", "leaves"):
            await engine.start(id, shop.approve)
            await trio.sleep(60)
            await engine.pause(id)
        confirm = (await http.get("/bulk?action=resume&function=approve")).text
        await engine.resume("leaves")
        report = (await go_ahead(http, confirm, trust_history="on")).text
        stays, leaves = [await inspector_of(engine).record(id) for id in ("stays", "leaves")]
        assert stays.mending.trusted and not leaves.mending.trusted
        assert "it is no longer paused or blocked" in report


@pytest.mark.parametrize(("answer", "code", "cancelled"), [("y", 0, ["counted"]), ("n", 1, [])])
def test_at_a_terminal_a_bulk_command_asks_about_those_it_counted(
    tmp_path, answer, code, cancelled
):
    store = prepare(str(tmp_path), [], lambda engine: engine.start("counted", "unlisted"))
    ours, theirs = os.openpty()
    line = [*COMMAND, "cancel", "--function", "unlisted", "--store", store]
    with subprocess.Popen(line, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with open(ours, "r+b", buffering=0) as terminal:
            shown = b""
            while b"Go ahead?" not in shown:
                shown += terminal.read(1000)
            assert b"matches 1 unfinished execution" in shown
            cli(store, "start", "late", "unlisted")
            terminal.write(f"{answer}\n".encode())
            assert process.wait() == code
    assert ids(store, "--status", "cancelled") == cancelled
