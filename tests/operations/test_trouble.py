"""The page and the command line tell the truth about what failed, and where time went."""

import html
import re

import pydantic
import pytest
import trio

import trio_durable as durable
from tests import shop
from tests.world import START, crash

from . import day, desk
from .conftest import browser_of, go_ahead, link, prepare
from .test_cli import cli, data
from .test_web import visit


async def words(http, address):
    """A page as it reads, without its markup."""
    response = await http.get(address)
    assert response.is_success, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())


def bars(page, call):
    """The state and width of each piece of a call's bar."""
    row = page.partition(f'id="call-{call}"')[2].partition("</svg>")[0]
    pieces = re.findall(r'<rect class="(\w+)" x="[^"]*" width="([\d.]+)%"', row)
    return [(state, float(width)) for state, width in pieces if state != "cut"]


@durable.function
async def doomed(ctx: durable.Context, seconds: float, fault: str) -> None:
    await ctx.sleep(seconds)
    raise {"key": KeyError, "value": ValueError}[fault](shop.HOSTILE)


async def test_one_cause_is_retried_and_the_others_are_left(world):
    async with world.engine([doomed]) as engine:
        for id, fault in zip("abcde", ["key", "value", "key", "value", "key"], strict=True):
            await engine.start(id, doomed, 1, fault)
        await trio.sleep(60)
    async with world.engine() as engine, browser_of(engine) as http:
        front = await words(http, "/")
        assert "No worker is up" in front and "5 rejected" in front and "Failed 5" in front
        assert re.search(r"3 doomed KeyError .*2 doomed ValueError", front)
        page = (await http.get("/failures")).text
        assert "<img" not in page + (await http.get("/?period=week")).text
        confirm = (await http.get(link(page, r"e\w+-retry"))).text
        assert "3 executions retried" in (await go_ahead(http, confirm)).text
        assert [each.id async for each in engine.executions(status="rejected")] == ["b", "d"]
        assert "3 with no worker" in await words(http, "/")
        await trio.sleep(7200)
        assert "rejected in the last hour" not in (await words(http, "/?period=hour")).lower()


async def test_the_rejected_are_listed_by_ending_and_a_page_outlives_its_place(world, monkeypatch):
    monkeypatch.setattr("trio_durable._web.pages._PAGE", 2)
    async with world.engine([doomed]) as engine, browser_of(engine) as http:
        for id, seconds in {"old": 900, "first": 1, "second": 2, "third": 3}.items():
            await engine.start(id, doomed, seconds, "key")
        await trio.sleep(1000)

        def ids(page):
            return re.findall(r'class="id"><a href="[^"]*id=(\w+)', page)

        page = (await http.get("/executions?status=rejected")).text
        assert ids(page) == ["old", "third"]
        assert ids((await http.get(link(page, "next"))).text) == ["second", "first"]
        page = (await http.get("/executions?status=rejected&order=oldest")).text
        await engine.purge(older_than=500)
        assert ids((await http.get(link(page, "next"))).text) == ["old"]
        mistyped = (await http.get("/executions?status=rejected&since=yesterday")).text
        assert 'name="status" type="hidden" value="rejected"' in mistyped


async def test_work_with_no_worker_leads_to_itself_and_not_to_all_that_is_queued(world):
    async with world.engine([shop.approve]) as engine, browser_of(engine) as http:
        await engine.start("lost", shop.approve).target("warehouse")
        await engine.start("other", "unlisted")
        page = (await http.get("/failures")).text
        searches = re.findall(r'class="size unserved" href="([^"]*)"', page)
        found = [await words(http, html.unescape(each)) for each in searches]
        assert sorted(("lost" in each, "other" in each) for each in found) == [(0, 1), (1, 0)]


async def test_attention_says_when_it_stops_early(world, monkeypatch):
    monkeypatch.setattr("trio_durable._inspect.listing.EXAMINED", 2)
    async with world.engine(shop.functions) as engine, browser_of(engine) as http:
        for id in "abc":
            await engine.start(id, shop.careless)
        await trio.sleep(10)
        page = await words(http, "/failures")
        assert "Blocked 2+" in page and "There may be others" in page and "use ctx.sleep" in page
        for id in "def":
            await engine.start(id, shop.careless).target("nowhere")
        counts = await words(http, "/executions?function=careless")
        assert "2+ queued" in counts and "3 blocked" in counts and "0 resolved" in counts


async def test_an_agents_run_is_drawn_to_scale_and_its_text_reads_as_text(world):
    async with world.engine(day.functions) as engine, browser_of(engine) as http:
        await engine.start("chat", day.agent, "Where?")
        await trio.sleep(20)
        running = await words(http, "/execution?id=chat")
        assert "Running now Attempt 2 of step 'search' has been running for 2.0 s" in running
        await trio.sleep(86_400)
        await engine.resolve("chat", "approval", True)
        await trio.sleep(60)
        page = (await http.get("/execution?id=chat")).text
        [(_, short)], [(_, long)] = bars(page, "0.2"), bars(page, "0.6")
        assert long > 30 and short < 0.5
        assert [state for state, _ in bars(page, "0.3")] == ["rejected", "backoff", "resolved"]
        assert page.count(html.escape(day.REPLY)) == 2
        shown = await words(http, "/execution?id=chat")
        assert "ask_model ×2 48 s" in shown  # noqa: RUF001
        assert 'Slowest calls ask_model question="and the refund?"' in shown


async def test_a_retry_leaves_out_the_days_that_it_lay_rejected(world, monkeypatch):
    async with world.engine(desk.functions) as engine, browser_of(engine) as http:
        await engine.start("job", desk.job, 1)
        await engine.start("late", desk.compensated)
        await trio.sleep(3 * 86_400)
        monkeypatch.setenv("MENDED", "1")
        await (await engine.retry("job")).result()
        assert "attempt 2 1 0 ms" in await words(http, "/execution?id=job")

        page = await words(http, "/execution?id=late")
        assert "can't be retried" in page and "Retry it" not in page and "Start the fork" in page
        form = {"before": "0.1", "new_id": "mended", "key": "k"}
        for _ in range(2):
            assert (await http.post("/execution?id=late&action=fork", data=form)).is_redirect
        assert await (await engine.get("mended")).result() is None


@durable.function
async def inbox(ctx: durable.Context) -> list[str]:
    first = await ctx.receive("notes", str)
    await ctx.close_mailbox("notes", str)
    await ctx.promise("done", None)
    return [first]


async def test_lines_are_kept_and_a_closed_mailbox_offers_no_form(world):
    async with world.engine([inbox]) as engine, browser_of(engine) as http:
        handle = await engine.start("it", inbox)
        await trio.sleep(10)
        form = {"value": "one\r\ntwo", "format": "text"}
        await http.post("/execution?id=it&action=send&name=notes", data=form)
        await trio.sleep(10)
        page = (await http.get("/execution?id=it")).text
        assert "takes no more messages" in page and "action=send" not in page
        await engine.resolve("it", "done", None)
        assert await handle.result() == ["one\ntwo"]


async def test_schedules_workers_and_limits_show_their_trouble(world):
    async with world.engine([day.export, shop.approve, holder]) as engine:
        await engine.schedule("failing", "* * * * *", day.export)
        await engine.schedule("endless", "* * * * *", shop.approve)
        for n in range(25):
            await engine.start(f"holder-{n}", holder)
        await trio.sleep(200)
        async with browser_of(engine) as http:
            front = await words(http, "/")
            assert re.search(r"failing: Its last \d ticks failed", front)
            assert re.search(r"endless: It has dropped \d ticks", front)
            assert ", and 5 more" in await words(http, "/limits")
            year = START.year + 1
            asked = await words(http, f"/backfill?name=failing&start=10m&end={year}-01-01")
            assert re.search(r"[67] ticks would run", asked) and "into the future" in asked


@durable.function
async def holder(ctx: durable.Context) -> None:
    async with ctx.limit("seats", 30):
        await ctx.promise("done", None)


async def test_a_full_worker_and_a_dead_one_are_marked(world):
    async with world.engine() as client, browser_of(client) as http:
        async with world.engine(day.functions, concurrency=1) as engine:
            await engine.start("chat", day.agent, "Where?")
            await trio.sleep(1)
            assert " full " in await words(http, "/workers")
            crash(engine)
            await trio.sleep(1)
        await trio.sleep(120)
        assert "no other has taken over its 1 execution" in await words(http, "/workers")
        async with world.engine(day.functions):
            await trio.sleep(120)
            assert "1 dead worker" in await words(http, "/")


async def test_pausing_and_priorities_on_the_page(world):
    async def statuses():
        return {each.id: (each.status, each.priority) async for each in engine.executions()}

    async def in_bulk(action, **fields):
        page = (await http.get("/executions?function=approve")).text
        await go_ahead(http, (await http.get(link(page, f"bulk-{action}"))).text, **fields)
        await trio.sleep(10)

    async with world.engine(shop.functions) as engine, browser_of(engine) as http:
        for id in "ab":
            await engine.start(id, shop.approve)
        await trio.sleep(10)
        await http.post("/execution?id=a&action=pause", data={"key": "k"})
        await http.post("/execution?id=a&action=set_priority", data={"priority": "9"})
        assert await statuses() == {"a": ("paused", 9), "b": ("suspended", 5)}
        assert "Paused: nothing starts" in await words(http, "/execution?id=a")
        refused = await http.post("/execution?id=a&action=set_priority", data={"priority": "11"})
        assert refused.status_code == 400

        await in_bulk("pause")
        await in_bulk("set_priority", priority="0")
        assert set((await statuses()).values()) == {("paused", 0)}
        await in_bulk("resume")
        await http.post("/execution?id=a&action=pause", data={"key": "k"})  # A late repeat.
        assert set((await statuses()).values()) == {("suspended", 0)}


def test_pausing_priorities_and_failures_on_the_command_line(troubled):
    assert data(troubled, "pause", "audit")["status"] == "paused"
    assert len(data(troubled, "list", "--status=paused")) == 2
    cli(troubled, "set-priority", "audit", "8")
    assert {each["priority"] for each in data(troubled, "list", "--status=paused")} == {8}
    assert data(troubled, "pause", "--function=hog", "--yes")["done"] == 2
    assert data(troubled, "set-priority", "0", "--function=hog", "--yes")["done"] == 2
    assert data(troubled, "resume", "--status=paused", "--roots", "--yes")["done"] >= 2
    assert data(troubled, "resume", "nap", "--trust-history")["status"] == "queued"
    assert data(troubled, "list", "--status=paused") == []

    assert re.search(r"job +ValueError +3 .*job-", cli(troubled, "failures").stdout)
    assert len(data(troubled, "list", "--error=ValueError", "--finished-since=1h")) == 5
    assert [each["id"] for each in data(troubled, "list", "--target=warehouse")] == ["order-19"]
    assert sum(each["rejected"] for each in data(troubled, "activity")) == 5
    assert "REJECTED" in cli(troubled, "activity", "--since=5m").stdout
    cli(troubled, "terminate", "pet")
    assert "terminated" in cli(troubled, "list", "--status=cancelled").stdout


async def test_a_read_only_page_shows_everything_and_refuses_every_action(filled_lmdb):
    async with visit(filled_lmdb, authorize=lambda _: True, read_only=True) as (http, engine):
        for path in ("", "failures", "execution?id=order-17", "execution?id=nap", "schedules"):
            page = await http.get(f"/{path}")
            assert page.is_success and 'method="post"' not in page.text
        for path in ("execution?id=pet&action=terminate", "schedules?action=pause", "bulk"):
            assert (await http.post(f"/{path}")).status_code == 403
        assert await (await engine.get("pet")).status() == "suspended"


class Login(pydantic.BaseModel):
    cents: int
    token: pydantic.SecretStr


@durable.function
async def pass_on(info: durable.Info, login: Login) -> Login:
    await info.publish(login)
    return login


@durable.function
async def vault(ctx: durable.Context, login: Login) -> None:
    await ctx.set_state("login", await ctx.run(pass_on, login))
    await ctx.promise("given", Login)
    await ctx.promise("again", Login)


@pytest.fixture
def secrets_store(tmp_path):
    async def work(engine):
        login = {"cents": 1, "token": "hunter2"}
        await engine.start("it", "vault", login)
        await engine.resolve("it", "given", login)
        await engine.send("it", "unread", Login(**login))
        await trio.sleep(60)

    return prepare(str(tmp_path), [vault], work)


async def test_a_secret_is_masked_wherever_it_is_shown(secrets_store):
    for options in ([], ["--json"]):
        shown = await trio.to_thread.run_sync(cli, secrets_store, "show", "it", *options)
        assert "hunter2" not in shown.stdout and "*****" in shown.stdout
    async with visit(secrets_store) as (http, engine):
        handle, page = await engine.get("it"), (await http.get("/execution?id=it")).text
        assert "hunter2" not in f"{page} {await handle.describe()} {await handle.history()}"
        for query in ("argument=login", "state=login", "call=0.1", "entry=1", "topic=unread"):
            assert "*****" in await words(http, f"/value?id=it&{query}")


async def test_a_number_with_a_comma_is_refused_for_a_pydantic_int(secrets_store):
    async with visit(secrets_store) as (http, engine):
        form = {"value": '{"cents": "1,500", "token": ""}'}
        refused = await http.post("/execution?id=it&action=resolve&name=again", data=form)
        assert refused.status_code == 400 and "$.cents" in refused.text
        assert await (await engine.get("it")).status() == "suspended"


async def test_a_retry_with_no_worker_says_so(world):
    async with world.engine(desk.functions, linger=0) as engine:
        await engine.start("caller", desk.caller)
        await trio.sleep(5)
    async with world.engine() as engine, browser_of(engine) as http:
        for _ in ("before it is due", "after"):
            assert "no worker is up" in await words(http, "/executions?retrying=on")
            await trio.sleep(100)


async def test_input_for_a_type_that_a_deploy_has_changed_is_taken(world):
    @durable.function(name="approve")
    async def approve(ctx: durable.Context) -> str:
        return await ctx.promise("approval", str)

    url, form = "/execution?id=it&action=resolve&name=approval", {"value": '"yes"'}
    async with world.engine([shop.approve]) as engine, browser_of(engine) as http:
        await engine.start("it", shop.approve)
        await trio.sleep(60)
        assert (await http.post(url, data=form)).status_code == 400
    async with world.engine([approve]) as engine, browser_of(engine) as http:
        await trio.sleep(60)
        assert "unchecked" in (await http.post(url, data=form)).headers["location"]
        assert await (await engine.get("it")).result() == "yes"


async def test_the_overview_lists_the_latest_executions(world):
    async with world.engine([shop.echo]) as engine, browser_of(engine) as http:
        for n in range(20):
            await engine.run(f"run-{n:02}", shop.echo, n)
        latest = (await words(http, "/")).partition("Latest executions")[2]
        assert re.findall(r"run-(\d+)", latest) == [str(n) for n in range(19, 11, -1)]


@durable.function
async def branching(ctx: durable.Context) -> str:
    async def tools(*orders):
        for order in orders:
            await ctx.run(shop.echo, {"order": order})

    await ctx.publish({"event": "<i>tool</i>", "<i>": "<i>" * 100})
    async with ctx.open_nursery() as nursery:
        nursery.start_soon(tools, 1)
        nursery.start_soon(tools, 2, 3)
    await ctx.publish({"text": "Refund it?", "cents": 1990})
    return "<i>Done.\nGoodbye."


async def test_events_read_as_fields_and_a_branch_of_one_call_takes_one_row(world):
    async with world.engine([branching]) as engine, browser_of(engine) as http:
        await engine.run("it", branching)
        page = (await http.get("/execution?id=it")).text
        assert "<i>" not in page and 'title="event">&lt;i&gt;tool' in page
        [whole] = re.findall(r'href="([^"]*entry=1)"', page)
        assert (await http.get(html.unescape(whole))).json()["<i>"] == "<i>" * 100
        assert re.findall(r'class="name depth-(\d)', page) == list("000110")
        assert page.count('id="branch-') == 1 and ">order=3<" in page
        assert "Done.\nGoodbye." in page
        assert "Refund it? cents 1990" in await words(http, "/execution?id=it")


async def test_work_that_a_deploy_left_behind_is_cancelled_without_the_new_versions(world):
    async def body(ctx: durable.Context) -> None:
        await ctx.run(day.search, "slow", 1000)

    old, new = (durable.function(name="job", version=n)(body) for n in (1, 2))
    async with world.engine([new], concurrency=1) as engine, browser_of(engine) as http:
        for id, function in {"busy": new, "behind": old, "next": new}.items():
            await engine.start(id, function)
            await trio.sleep(1)
        assert [each.id async for each in engine.executions(status="queued")] == ["behind", "next"]
        confirm = (await http.get(link((await http.get("/failures")).text, r"e\w+-cancel"))).text
        assert "1 execution asked to cancel" in (await go_ahead(http, confirm)).text
        assert await (await engine.get("next")).status() == "queued"
        assert "whole number" in (await http.get("/executions?version=v1")).text
