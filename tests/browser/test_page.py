import os
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.operations.conftest import fill
from tests.programs import COMMAND, line_with, require, running, worker
from tests.shop import HOSTILE

expect.set_options(timeout=30_000)


@pytest.fixture
def store(tmp_path):
    return fill(str(tmp_path / "store"))


@contextmanager
def browse(store, **variables):
    with (
        running(*COMMAND, "ui", "--port=0", "--store", store, **variables) as server,
        sync_playwright() as playwright,
    ):
        url = line_with(server, "Serving").split()[-1]
        browser = playwright.chromium.launch(executable_path=require("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 700})
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on(
            "console", lambda line: "Content Security" in line.text and errors.append(line.text)
        )
        page.goto(url)
        yield page
        browser.close()
        server.terminate()
        assert server.wait() == 0
    assert errors == [] and all(request.startswith(url) for request in requests)


def shoot(page, name):
    """With SCREENSHOTS=directory, keep a picture. That is how the docs get theirs."""
    if directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{name}.png", full_page=True)


def test_search_inspect_and_resolve_while_the_page_follows(store):
    with browse(store) as page:
        shoot(page, "list")
        page.get_by_label("Id begins with").fill("order-17")
        page.get_by_role("button", name="Search").click()
        expect(page.locator("tbody tr")).to_have_count(1)
        page.get_by_role("link", name="order-17").click()
        expect(page.locator("#why")).to_contain_text("Waiting for promise 'approval'")
        shoot(page, "execution")

        page.locator("summary", has_text="charge").click()
        page.get_by_label("approval").fill("true")
        for _ in range(2):
            page.wait_for_event("requestfinished")
        expect(page.locator("details[open]")).to_contain_text("cents=2450")
        page.get_by_role("button", name="Resolve").click()
        expect(page.locator("h1 .badge")).to_have_text("queued")
        with worker(store, "tests.shop:functions"):
            expect(page.locator("h1 .badge")).to_have_text("resolved")
        expect(page.locator("#why")).to_contain_text('"shipped"')


def test_resume_and_cancel_behind_a_token(store):
    with browse(store, TRIO_DURABLE_TOKEN="sesame") as page:
        assert page.request.post(f"{page.url}login", form={"token": "x" * 5000}).status == 413
        page.get_by_label("Token").fill("sesame")
        page.get_by_role("button", name="Sign in").click()
        page.get_by_role("link", name="1 blocked").click()
        page.get_by_role("link", name="nap").click()
        page.get_by_role("button", name="Resume").click()
        expect(page.locator("h1 .badge")).to_have_text("queued")
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_role("button", name="Cancel")).to_have_count(0)


def test_markup_is_shown_and_not_obeyed(store):
    with browse(store) as page:
        page.get_by_role("link", name=HOSTILE[:20]).click()
        for part in ("h1", "#why", "#inputs", "#progress", "#calls"):
            expect(page.locator(part)).to_contain_text("<img src=x onerror=alert(1)>")
        assert page.locator("img").count() == 0
        page.set_viewport_size({"width": 390, "height": 700})
        page.emulate_media(color_scheme="dark")
        shoot(page, "narrow")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
