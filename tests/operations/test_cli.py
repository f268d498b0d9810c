import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import trio
from click.testing import CliRunner

import trio_durable as durable
from tests import shop
from tests.programs import COMMAND, ROOT, environment, until, worker
from trio_durable._cli import main
from trio_durable.testing import replay

from .conftest import prepare


def cli(store, *arguments, input=None, code=0):
    result = CliRunner().invoke(
        main, arguments, input, {"TRIO_DURABLE_STORE": store}, catch_exceptions=False
    )
    assert result.exit_code == code, result.output
    return result


def data(store, *arguments, **options):
    return json.loads(cli(store, *arguments, "--json", **options).stdout)


def results(store, *ids):
    async def collect():
        async with durable.open_engine(store, shop.functions) as engine:
            return [await (await engine.get(id)).result() for id in ids]

    return trio.run(collect)


@pytest.mark.slow
def test_an_approval_wholly_from_the_shell(location):
    def shell(*arguments):
        command = [Path(sys.executable).with_name("trio-durable"), *arguments]
        return subprocess.check_output(
            command, env=environment(TRIO_DURABLE_STORE=location)
        ).decode()

    with worker(location, "tests.shop:functions") as process:
        assert shell("start", "order-1", "checkout", '"kettle"').startswith("order-1 is ")
        until(lambda: "Waiting for promise 'approval'" in shell("show", "order-1"))
        shell("resolve", "order-1", "approval", "true")
        assert shell("start", "order-1", "checkout", '"kettle"', "--wait") == '"shipped"\n'
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0


def test_show_draws_the_tree_and_says_why(filled):
    shown = cli(filled, "show", "order-17").stdout
    assert 'checkout(item="kettle", cents=2450)' in shown
    assert re.search(r"Waiting for promise 'approval'.*\n  Its fail_after expires in 3\.0 d", shown)
    assert re.search(
        r'├─ \S+ workflow pack\(item="kettle"\) resolved "shelf-6" .*for 400 ms', shown
    )
    assert re.search(r"│  ├─ \S+ step charge\(cents=2450\) .*attempt 2", shown)
    assert re.search(r"its child 'approve'.\n    \S+: Waiting", cli(filled, "show", "audit").stdout)
    assert "serves target 'warehouse'" in cli(filled, "show", "order-19").stdout
    assert re.search(r"Blocked: .*ctx.sleep", cli(filled, "show", "nap").stdout)
    assert "ValueError: no such item" in cli(filled, "show", "broken").stdout
    described = data(filled, "show", "order-17")
    assert described["status"] == "suspended" and described["calls"][-1]["function"] == "approval"


def test_list_filters_and_pages(filled):
    everything = [each["id"] for each in data(filled, "list")]
    assert len(everything) == 9 and everything[-1] == "order-17"
    paged = []
    while page := data(filled, "list", "--limit=4", *[f"--after={id}" for id in paged[-1:]]):
        paged += [each["id"] for each in page]
    assert paged == everything
    assert [each["id"] for each in data(filled, "list", "--status", "BLOCKED")] == ["nap"]
    assert len(data(filled, "list", "--prefix=order-", "--function=checkout")) == 3
    table = cli(filled, "list", "--limit=2", "--prefix=order")
    assert re.search(r"order-18 +checkout +resolved", table.stdout)
    assert "--after 'order-18'" in table.stderr
    assert data(filled, "schedules")[0]["cron"] in cli(filled, "schedules").stdout


def test_the_way_to_the_next_page_is_safe_to_paste(tmp_path):
    id = "it's $(echo not) `echo this`"
    with durable.connect(tmp_path) as client:
        client.start("older", "unlisted")
        client.start(id, "unlisted")
    pasted = cli(str(tmp_path), "list", "--limit=1").stderr.partition("--after")[2]
    assert subprocess.check_output(["sh", "-c", f"printf %s {pasted}"], text=True) == id


@pytest.mark.parametrize("together", [False, True])
def test_a_long_history_comes_in_pages(tmp_path, together):
    store = prepare(str(tmp_path), [shop.count], lambda e: e.run("long", shop.count, 700, together))
    page, seen = data(store, "show", "long"), {}
    assert len(page["calls"]) <= 400
    while True:
        seen |= {call["arguments"]["value"]: call["result"] for call in page["calls"]}
        assert all(call["state"] == "resolved" for call in page["calls"])
        if page["before"] is None:
            break
        page = data(store, "show", "long", f"--before={page['before']}")
    assert seen == {i: i for i in range(700)}
    assert len(data(store, "show", "long", "--all")["calls"]) == 700


def test_steering(filled):
    cli(filled, "send", "pet", "pet", '{"$pytype": "Dog", "name": "Rex"}', "--key=1")
    cli(filled, "reject", "order-17", "approval", "over budget")
    assert data(filled, "terminate", "order-19")["status"] == "cancelled"
    assert data(filled, "resume", "nap")["status"] == "queued"
    cli(filled, "cancel", "audit")
    call = data(filled, "show", "order-18")["calls"][-1]["id"]
    cli(filled, "fork", "order-18", "again", "--before", call)
    cli(filled, "resolve", "again", "approval", "false")
    cli(filled, "start", "minus", "echo", "-5", "--priority=9", "--timeout", "1h 30min")
    cli(filled, "start", "none", "echo", "--kwarg", "value", "null")
    assert results(filled, "pet", "again", "minus", "none") == ["Dog", "refused", -5, None]
    with pytest.raises(durable.RemoteError, match="over budget"):
        results(filled, "order-17")
    with pytest.raises(durable.ExecutionCancelled):
        results(filled, "audit")
    assert data(filled, "purge", "--older-than", "30 days") == {"deleted": 0}
    assert data(filled, "purge", "--older-than=0")["deleted"] >= 8


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_from_a_file_or_stdin(filled_lmdb, tmp_path, encoding):
    saved = '{\r\n "name": "Zoë"\r\n}\r\n'.encode(encoding)
    (path := tmp_path / "a value.json").write_bytes(saved)
    cli(filled_lmdb, "start", "file", "echo", f"@{path}")
    cli(filled_lmdb, "start", "stdin", "echo", "-", input=saved)
    assert results(filled_lmdb, "file", "stdin") == [{"name": "Zoë"}] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "order-99"], "order-99"),
        (["show"], "Missing argument"),
        (["resolve", "order-17", "approval", "True"], "isn't JSON"),
        (["resolve", "order-17", "approval", '{"a": 1, "a": 2}'], "key 'a' twice"),
        (["resolve", "order-17", "approval", "[1, ]"], "the comma"),
        (["resolve", "order-17", "approval", "// note\n1"], "the comment"),
        (["resolve", "order-17", "approval", "```json\n1\n```"], "around it"),
        (["resolve", "order-17", "approval", " "], "is empty"),
        (["resolve", "order-17", "approval", "1e999"], "too large"),
        (["resolve", "order-17", "approval", "1" * 5000], "too many digits"),
        (["resolve", "order-17", "approval", "[" * 100_000], "nesting"),
        (["resolve", "order-17", "approval", "@nowhere.json"], "can't read nowhere.json"),
        (["resolve", "order-18", "approval", "false"], "order-18"),
        (["start", "order-17", "checkout", '"toaster"'], "use another id"),
        (["start", "x", "echo", "1", "--priorty=3"], "No such option"),
        (["start", "", "echo", "1"], "id"),
        (["start", "broken", "fail", '"no such item"', "--wait"], "ValueError: no such item"),
        (["purge", "--older-than", "-1"], "isn't a duration"),
        (["purge", "--older-than", "1 month"], "isn't a duration"),
        (["list", "--status", "stuck"], "is not one of"),
        (["check", "tests.shopp:functions"], "no module 'tests.shopp'"),
        (["worker", "tests.shop"], "MODULE:NAME"),
        (["migrate", "elsewhere"], "postgresql://"),
        (["ui", "--token", "short"], "16 characters"),
        (["cancel", "--yes"], "either an ID or filters"),
        (["cancel", "pet", "--function=adopt"], "either an ID or filters"),
        (["terminate", "--prefix=", "--status=suspended", "--yes"], "a filter is empty"),
        (["list", "--tag=acme"], "name=value"),
        (["list", "--since=01/02/2030"], "such as 2030-01-31"),
        (["list", "--since=2030"], "such as 2030-01-31"),
        (["retry", "order-17"], "only a rejected one"),
        (["pause-schedule", "nightly"], "nightly"),
        (["send", "nobody", "topic", "1"], "nobody"),
        (["rekey"], "key"),
    ],
)
def test_a_mistake_is_one_line(filled_lmdb, arguments, message):
    result = CliRunner().invoke(main, ["--store", filled_lmdb, *arguments], catch_exceptions=False)
    assert result.exit_code and not result.stdout
    [line] = result.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("command", ["list", "start a b", "backup copy", "ui", "export a"])
def test_a_mistyped_store_is_not_made(tmp_path, command):
    assert "typo" in cli(str(tmp_path / "typo"), *command.split(), code=1).stderr
    assert list(tmp_path.iterdir()) == []


def test_escapes_come_out_as_text(filled_lmdb):
    for arguments in (["list"], ["show", shop.HOSTILE], ["export", shop.HOSTILE]):
        for form in ([], ["--json"]):
            # Without `color`, click would take the escapes out, as it doesn't for a terminal.
            line = [*arguments, *form, "--store", filled_lmdb]
            printed = CliRunner().invoke(main, line, color=True).stdout
            assert "[bold]:smile:" in printed
            assert printed.replace("\n", "").isprintable()


def test_check_passes_a_harmless_edit_and_fails_a_reordering(filled):
    before = data(filled, "list")
    passed = data(filled, "check", "tests.shop:checkout_edited", "--ignore-unlisted")
    assert passed == {"checked": 2, "skipped": 5, "failures": []}
    failed = cli(filled, "check", "tests.shop:checkout_reordered", "--ignore-unlisted", code=1)
    assert failed.stdout.startswith("order-17: the code no longer matches its history")
    assert "pet: 'adopt' isn't listed" in cli(filled, "check", "tests.shop:checkout", code=1).stdout
    assert data(filled, "list") == before


def test_export_feeds_replay(filled, tmp_path):
    cli(filled, "export", "order-17", "-o", str(path := tmp_path / "order.json"))
    trio.run(replay, [shop.checkout_edited], path)
    trio.run(replay, [shop.hostile], cli(filled, "export", shop.HOSTILE).stdout)
    with pytest.raises(AssertionError):
        trio.run(replay, [shop.checkout_reordered], path)


@pytest.mark.slow
def test_a_backup_under_load_opens_and_resumes(tmp_path):
    store, copy = str(tmp_path / "store"), str(tmp_path / "copy")
    started, stop = [], threading.Event()

    def load():
        while not stop.is_set() and len(started) < 200:
            started.append(client.start(f"load-{len(started)}", shop.count, 30))

    with worker(store, "tests.shop:functions"), durable.connect(store) as client:
        client.start("waiting", shop.approve)
        (thread := threading.Thread(target=load)).start()
        until(lambda: len(started) > 20)
        before = list(started)
        subprocess.check_output([*COMMAND, "backup", copy, "--store", store], cwd=ROOT)
        stop.set()
        thread.join()
    assert data(copy, "show", "waiting")["status"] != "resolved"
    cli(copy, "resolve", "waiting", "approval", "true")
    assert results(copy, "waiting") == [True]
    assert results(copy, *before) == [None] * len(before)
    assert "empty" in cli(store, "backup", copy, code=1).stderr


def test_migrate_carries_executions_in_flight(filled_lmdb, postgres_url):
    assert data(filled_lmdb, "migrate", postgres_url) == {"copied": 9}
    cli(postgres_url, "resolve", "order-17", "approval", "true")
    assert results(postgres_url, "order-17") == ["shipped"]
