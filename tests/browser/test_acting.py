"""Giving values and steering, by mouse and by keyboard."""

import json

from playwright.sync_api import expect

from tests.operations.conftest import fill_queue
from tests.programs import worker

from .conftest import NARROW, browse, button, command, refreshed, serve, shoot

FUNCTIONS = "tests.operations.desk:functions"


def test_an_approval_is_acknowledged_with_no_worker_and_then_followed(store):
    with serve(store) as server, browse(server.url) as page:
        page.goto("executions")
        page.get_by_label("Id begins with").fill("order-17")
        page.keyboard.press("Enter")
        expect(page.locator("tbody tr")).to_have_count(1)
        page.get_by_role("link", name="order-17").click()
        expect(page.locator("#why")).to_contain_text("Waiting for promise 'approval'")
        shoot(page, "execution")

        page.locator("#calls summary", has_text="charge").first.click()
        refreshed(page)
        expect(page.locator("details[open]")).to_contain_text("the bank hung up")
        behind = button(page, "Resolve with false")
        behind.scroll_into_view_if_needed()
        button(page, "Cancel").click()
        behind.click(force=True)
        expect(button(page, "Cancel it")).to_be_hidden()
        button(page, "Resolve with true").click()
        expect(page.locator("#notice")).to_contain_text("Promise 'approval' is resolved")
        expect(page.locator("#why")).to_contain_text("is settled")
        expect(page.locator("#inputs form")).to_have_count(0)
        shoot(page, "acknowledged")
        with worker(store, FUNCTIONS):
            expect(page.locator("h1 .badge")).to_have_text("resolved")
        expect(page.locator("#why")).to_contain_text('"shipped"')


def test_each_type_has_its_control_and_a_misfit_changes_nothing(store):
    with serve(store) as server, browse(server.url, viewport=NARROW) as page:
        page.goto("execution?id=survey")
        field = page.get_by_role("textbox", name="address")
        address = json.loads(field.input_value()) | {"street": "Mill Lane", "floor": "two"}
        field.fill(json.dumps(address))
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("#problem")).to_contain_text("at $.floor, expected int")
        shoot(page, "misfit")
        refreshed(page)
        assert "Mill Lane" in field.input_value()
        assert command(store, "show", "survey")["status"] == "suspended"

        field.fill(json.dumps(address | {"floor": 2}))
        page.get_by_role("textbox", name="note").fill('say "yes"')
        page.get_by_role("combobox", name="speed").select_option(label="fast")
        page.get_by_role("textbox", name="note").press("Enter")
        expect(page.locator("#notice")).to_contain_text("Promise 'note' is resolved")
        expect(page.get_by_role("form", name="note")).to_have_count(0)
        for name in ("address", "speed"):
            button(page.get_by_role("form", name=name), "Resolve").click()
            expect(page.locator("#notice")).to_contain_text(f"Promise '{name}' is resolved")
        with worker(store, FUNCTIONS):
            expect(page.locator("h1 .badge")).to_have_text("resolved")
    speed, address, note = command(store, "show", "survey")["result"]
    assert (speed, note) == ("Speed.FAST", 'say "yes"') and "Mill Lane" in address


def test_a_double_click_or_a_lost_answer_delivers_once(store):
    with serve(store) as server, browse(server.url) as page:
        page.goto("execution?id=tally")
        field, send = page.get_by_role("textbox", name="numbers"), button(page, "Send")
        field.fill("5.5")
        send.click()
        expect(page.locator("#problem")).to_contain_text("expected int")

        network = page.context.new_cdp_session(page)
        slow = {"offline": False, "latency": 100, "downloadThroughput": -1, "uploadThroughput": -1}
        network.send("Network.emulateNetworkConditions", slow)
        field.fill("1")
        send.dblclick()
        expect(field).to_have_value("")

        def lose_the_answer(route):
            route.fetch(max_redirects=0)
            route.abort()

        page.route("**/*action=send*", lose_the_answer, times=1)
        field.fill("2")
        send.click()
        expect(page.locator("#problem")).to_contain_text("safe to press again")
        send.click()
        expect(field).to_have_value("")

        # The same value again is a new message. What is typed outlasts the workflow's pauses.
        field.fill("2")
        field.press("Enter")
        expect(field).to_have_value("")
        field.fill("0")
        with worker(store, FUNCTIONS):
            expect(page.locator("#calls summary", has_text="receive")).to_have_count(4)
            expect(field).to_be_focused()
            field.press("Enter")
            expect(page.locator("#why")).to_contain_text("[1, 2, 2]")


def test_a_request_is_answered_and_state_follows(store):
    with serve(store) as server, browse(server.url) as page:
        page.goto("execution?id=cart")
        expect(page.locator("#unread")).to_contain_text('1 message: ["SPRING"]')
        field = page.get_by_role("textbox", name="add")
        field.fill('{"item": 5}')
        button(page, "Ask").click()
        expect(page.locator("#problem")).to_contain_text("argument 'item' of 'add'")
        field.fill('{"item": "kettle", "count": 2}')
        button(page, "Ask").dblclick()
        expect(page.locator("#notice")).to_contain_text("has no answer yet")
        with worker(store, FUNCTIONS):
            expect(page.locator("#notice")).to_contain_text("is answered: 2")
            expect(page.locator("#state")).to_contain_text('["kettle", "kettle"]')
            shoot(page, "request")
            field.fill('{"item": "kettle", "count": 0}')
            button(page, "Ask").click()
            expect(page.locator("#notice")).to_contain_text("ValueError: add at least one")


def test_steering_is_confirmed_and_says_what_came_of_it(store):
    with serve(store) as server, browse(server.url) as page, worker(store, FUNCTIONS):
        page.goto("execution?id=nap")
        button(page, "Resume").click()
        expect(page.locator("#notice")).to_contain_text("blocked again")
        button(page, "Cancel").click()
        button(page, "Cancel it").click()
        expect(page.locator("#notice")).to_contain_text("cleanup can't run while it is blocked")

        button(page, "Terminate").focus()
        page.keyboard.press("Enter")
        refreshed(page)
        shoot(page, "confirm")
        expect(button(page, "Go back")).to_be_focused()
        page.keyboard.press("Escape")
        expect(button(page, "Terminate it")).to_be_hidden()
        for key in ("Enter", "Tab", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("h1 .badge")).to_have_text("terminated")

        page.goto("execution?id=job-0")
        button(page, "Retry").click()
        button(page, "Retry it").click()
        expect(page.locator("#notice")).to_contain_text("has failed again")
        expect(page.locator("#earlier li")).to_have_count(1)

        page.goto("schedules")
        button(page, "Pause").click()
        expect(page.locator("h2 .badge")).to_have_text("paused")
        expect(button(page, "Resume")).to_be_focused()
        page.get_by_role("link", name="Backfill").click()
        page.get_by_label("From").fill("2020-01-01")
        page.get_by_label("Up to").fill("2023-01-01")
        button(page, "Count the ticks").click()
        button(page, "Add 3 ticks").click()
        expect(page.locator("#notice")).to_contain_text("added 3 ticks")
        button(page, "Run now").click()
        button(page, "Start it").click()
        expect(page.locator("#notice")).to_contain_text("Started yearly@")
        shoot(page, "schedules")
        button(page, "Delete").click()
        button(page, "Delete it").click()
        expect(page.locator("main")).to_contain_text("No schedules")
        page.get_by_role("link", name="Workers").click()
        expect(page.locator("main")).to_contain_text("checkout v1")
        shoot(page, "workers")


def test_acting_on_a_whole_search(store):
    fill_queue(store, 1100)
    with serve(store) as server, browse(server.url) as page:
        page.goto("executions?tag=batch=7")
        page.get_by_role("link", name="Retry all").click()
        shoot(page, "bulk")
        button(page, "Retry 4 executions").dblclick()
        expect(page.locator("#progress")).to_contain_text("3 executions retried, and 1 skipped")
        expect(page.locator("#skipped")).to_contain_text("fork")

        page.goto("executions?tag=lot=1")
        page.get_by_role("link", name="Terminate all").click()
        command(store, "start", "latecomer", "unlisted", "--tag", "lot=1")
        button(page, "Terminate 1,100 executions").click()
        expect(page.locator("#progress")).to_contain_text("1,100 executions terminated")
    left = command(store, "list", "--tag", "lot=1", "--status", "queued")
    assert [each["id"] for each in left] == ["latecomer"]


def test_it_works_without_scripts(store):
    with serve(store) as server, browse(server.url, java_script_enabled=False) as page:
        page.goto("execution?id=crowded")
        button(page, "Resolve with false").click()
        expect(page.locator("#notice")).to_contain_text("Promise 'buried' is resolved")
        button(page, "Terminate").click()
        button(page, "Terminate it").click()
        expect(page.locator("h1 .badge")).to_have_text("terminated")


def test_the_keyboard_and_back_do_no_harm_on_a_phone(store):
    with serve(store) as server, browse(server.url, viewport=NARROW) as page:
        page.goto("execution?id=tally")
        page.get_by_role("textbox", name="numbers").fill("7")
        for _ in range(3):
            page.keyboard.down("Enter")
        page.keyboard.up("Enter")
        expect(page.locator("#unread")).to_contain_text("1 message: [7]")

        page.goto("execution?id=compensated")
        button(page, "Fork").click()
        for key in ["Tab"] * 5 + ["Shift+Tab"] * 5:
            page.keyboard.press(key)
            expect(page.locator("dialog[open] :focus")).to_have_count(1)
        page.get_by_label("New id").fill("tally")
        button(page, "Start the fork").click()
        expect(page.locator("dialog[open] .problem")).to_contain_text("tally")
        shoot(page, "fork")

        page.goto("executions?function=job")
        page.get_by_label("Function").fill("hog")
        page.keyboard.press("Enter")
        expect(page.locator("#bulk")).to_contain_text("hog")
        page.go_back()
        expect(page.locator("#bulk")).to_contain_text("job")
        expect(page.get_by_label("Function")).to_have_value("job")

        page.route("**/executions*", lambda route: route.abort())
        expect(page.locator("#warning")).to_be_visible()
        shoot(page, "stale")
        page.get_by_role("link", name="Failures").click()
        expect(page.locator("h1")).to_have_text("Failures")
    assert command(store, "show", "tally")["unread"] == {"numbers": [7]}
