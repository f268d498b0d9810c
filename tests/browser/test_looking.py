"""Finding what is in trouble, and a page that stays usable while it updates."""

import signal

import pytest
from playwright.sync_api import expect

from tests.operations.desk import LONG_ID, ORDINARY
from tests.shop import HOSTILE

from .conftest import NARROW, WIDE, browse, button, command, refreshed, serve, shoot

# The least ratio of contrast among the elements that a selector finds. A canvas reads any colour.
CONTRAST = """selector => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const light = (colour) => {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((c) => c / 255)
      .map((c) => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  return Math.min(...[...document.querySelectorAll(selector)].map((each) => {
    const style = getComputedStyle(each);
    const ratio = light(style.color) / light(style.backgroundColor);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def test_finding_the_trouble(store):
    with serve(store) as server, browse(server.url) as page:
        page.goto("failures")
        shoot(page, "attention")
        expect(page.locator("#blocked")).to_contain_text("nap")
        expect(page.locator("#unserved")).to_contain_text("serves target 'warehouse'")
        expect(page.locator("#retrying .group")).to_have_count(1)
        page.get_by_role("link", name="caller").last.click()
        page.locator("#calls summary").first.click()
        expect(page.locator(".errors")).to_contain_text("no answer to ring 1")
        expect(page.locator(".errors")).to_contain_text("no answer to ring 2")
        shoot(page, "retrying")
        page.get_by_role("link", name="tenant=acme").click()
        expect(page.locator("#count-all")).to_have_text("1 all")

        page.goto("execution?id=haystack")
        expect(page.locator("#facts")).to_contain_text('last="the end"')
        page.get_by_role("link", name="Only failed calls").click()
        page.locator("#calls summary", has_text="the needle").first.click()
        page.get_by_role("link", name="Show among its neighbours").click()
        expect(page.locator(".call:target")).to_be_in_viewport()
        expect(page.locator(".call:target")).to_contain_text("the needle")
        page.get_by_role("link", name="Open all 50.0 kB").click()
        assert page.locator("body").inner_text().strip() == "x" * 50_000

        page.goto("limits")
        shoot(page, "limits")
        page.get_by_role("link", name="hog-2").click()
        expect(page.locator("#why")).to_contain_text("Held by hog-1")


def test_updates_keep_focus_clicks_selection_and_drafts(store):
    with serve(store) as server, browse(server.url) as page:
        page.goto("executions")
        (link := page.get_by_role("link", name="pet", exact=True)).focus()
        command(store, "start", "newcomer", "echo", "1")
        expect(page.get_by_role("link", name="newcomer")).to_be_visible()
        expect(link).to_be_focused()

        link.hover()
        page.mouse.down()
        page.wait_for_event("requestfinished")
        page.mouse.up()
        expect(page.locator("h1")).to_contain_text("pet")

        (draft := page.locator("#inputs textarea")).fill("half a thou")
        page.locator("#why p").first.select_text()
        command(store, "terminate", "pet")
        expect(page.locator("h1 .badge")).to_have_text("terminated")
        expect(page.locator("#held")).to_be_visible()
        assert "Waiting for a message" in page.evaluate("getSelection().toString()")
        page.locator("h1").click()
        expect(page.locator("#held")).to_be_hidden()
        expect(page.locator("#why")).not_to_contain_text("Waiting")
        expect(draft).to_have_value("half a thou")


def test_signing_in_and_out_and_a_server_that_hangs(store):
    with (
        serve(store, TRIO_DURABLE_TOKEN="open-sesame-open-sesame") as server,
        browse(server.url) as page,
    ):
        assert page.request.post("login", form={"token": "x" * 5000}).status == 413
        page.goto("execution?id=order-17")
        for token in ("wrong", "open-sesame-open-sesame"):
            page.get_by_label("Token").fill(token)
            button(page, "Sign in").click()
        expect(page.locator("h1")).to_contain_text("order-17")

        server.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#warning")).to_contain_text("No answer from the server")
            shoot(page, "hung")
        finally:
            server.send_signal(signal.SIGCONT)
        expect(page.locator("#warning")).to_be_hidden()

        page.context.clear_cookies()
        expect(page.locator("#warning")).to_contain_text("sign-in has expired")
        page.get_by_role("link", name="Sign in again").click()
        page.get_by_label("Token").fill("open-sesame-open-sesame")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_contain_text("order-17")
        button(page, "Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in")
        assert page.request.get("workers").status == 401


@pytest.mark.parametrize(("viewport", "scheme"), [(WIDE, "light"), (NARROW, "dark")])
def test_any_text_is_legible_at_either_width(store, viewport, scheme):
    with serve(store) as server, browse(server.url, viewport=viewport, color_scheme=scheme) as page:
        page.goto("executions")
        shoot(page, f"list-{scheme}")
        for id in [*ORDINARY, LONG_ID]:
            assert (
                page.locator("td.id a")
                .filter(has_text=id[-2:])
                .filter(has_text=id[:2])
                .text_content()
                == id
            )
        widths = [cell.bounding_box()["width"] for cell in page.locator("td.function").all()]
        assert min(widths) > 100
        assert page.evaluate(CONTRAST, ".badge, .tag") >= 4.5
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]

        page.get_by_role("link", name=HOSTILE[:20]).first.click()
        refreshed(page)
        for part in ("h1", "#why", "#inputs", "#progress", "#calls"):
            expect(page.locator(part)).to_contain_text("<img src=x onerror=alert(1)>")
        assert page.locator("img").count() == 0
        expect(page.locator(".outcome", has_text="ValueError")).to_be_visible()
        shoot(page, f"hostile-{scheme}")
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
