import json
import os
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.operations import desk
from tests.operations.conftest import fill
from tests.programs import COMMAND, ROOT, line_with, require, running
from trio_durable._stores.lmdb import back_up

expect.set_options(timeout=30_000)

WIDE, NARROW = {"width": 1200, "height": 700}, {"width": 390, "height": 700}


@pytest.fixture(scope="module")
def desk_store(tmp_path_factory):
    return fill(str(tmp_path_factory.mktemp("desk")), desk)


@pytest.fixture
def store(desk_store, tmp_path):
    back_up(desk_store, copy := str(tmp_path / "store"))
    return copy


@contextmanager
def serve(store, *options, **variables):
    """The ``ui`` command, with its address in ``url``."""
    with running(*COMMAND, "ui", "--port=0", "--store", store, *options, **variables) as server:
        server.url = line_with(server, "Serving").split()[-1]
        yield server
        server.terminate()
        assert server.wait() == 0


@contextmanager
def browse(url, **options):
    """A page that must raise no error, and ask nothing of any other site."""
    link, url = url, url.partition("?")[0]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require("chromium"))
        page = browser.new_page(base_url=url, **{"viewport": WIDE, **options})
        if link != url:
            page.goto(link)
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on(
            "console", lambda line: "Content Security" in line.text and errors.append(line.text)
        )
        yield page
        browser.close()
    assert errors == [] and all(request.startswith(url) for request in requests)


def shoot(page, name):
    """With SCREENSHOTS=directory, keep a picture."""
    if directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{name}.png", full_page=True)


def refreshed(page):
    """Wait until an update that began after now has been applied."""
    for _ in range(2):
        page.wait_for_event("request")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def command(store, *arguments):
    line = [*COMMAND, *arguments, "--json", "--store", store]
    return json.loads(subprocess.check_output(line, cwd=ROOT))
