"""The page under a path prefix: behind a real nginx with TLS, and mounted in an application."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.operations import desk
from tests.operations.conftest import fill
from tests.programs import line_with, require, running, until

from .conftest import browse, button, command, serve

CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    server {
        listen 127.0.0.1:%(port)d ssl;
        ssl_certificate certificate.pem;
        ssl_certificate_key key.pem;
        location /ops/ {
            proxy_pass %(upstream)s;
            proxy_set_header Host %(host)s;
        }
    }
}
"""


@contextmanager
def nginx(directory, upstream, host):
    certify = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    files = ["-keyout", "key.pem", "-out", "certificate.pem"]
    subprocess.run([require("openssl"), *certify.split(), *files], cwd=directory, check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"port": port, "upstream": upstream, "host": host}
    (directory / "nginx.conf").write_text(CONFIGURATION % settings)
    with running(require("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "stderr") as process:

        def listening():
            assert process.poll() is None, process.stdout.read()
            return (directory / "nginx.pid").exists()

        until(listening)
        yield f"https://localhost:{port}/ops/"


@pytest.mark.parametrize("host", ["$host", "$http_host"])
def test_signing_in_and_acting_through_a_proxy(store, tmp_path, host):
    with (
        serve(store, TRIO_DURABLE_TOKEN="open-sesame-open-sesame") as server,
        nginx(tmp_path, server.url, host) as url,
        browse(url, ignore_https_errors=True) as page,
    ):
        assert page.request.get("", headers={"authorization": "bearer open-sesame-open-sesame"}).ok
        page.goto("execution?id=order-17")
        page.get_by_label("Token").fill("open-sesame-open-sesame")
        button(page, "Sign in").click()
        button(page, "Resolve with true").click()
        expect(page.locator("#notice")).to_contain_text("is resolved")
        [cookie] = page.context.cookies()
        assert (cookie["secure"], cookie["httpOnly"], cookie["path"]) == (True, True, "/ops")

        page.get_by_role("link", name="Overview").click()
        assert urlsplit(page.url).path == "/ops/"
        button(page, "Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in")
        assert page.context.cookies() == []


def test_from_the_overview_to_a_remedy_when_mounted(location):
    with running(sys.executable, "-m", "tests.browser.mounted", fill(location, desk)) as server:
        url = line_with(server, "Serving").split()[-1]
        with browse(url) as page:
            assert page.goto("./").status == 403
            page.context.add_cookies([{"name": "role", "value": "staff", "url": url}])
            page.goto("./")
            expect(page.locator("#no-worker")).to_be_visible()
            expect(page.locator("#chart-failed figcaption")).to_contain_text("Failed 5")
            page.get_by_role("link", name="Hour").click()
            assert page.locator("#chart-failed rect.rejected").first.bounding_box()["height"] > 10
            group = page.locator(".group", has_text="job ValueError")
            group.get_by_role("link", name="Retry all").click()
            button(page, "Retry 3 executions").click()
            expect(page.locator("#progress")).to_contain_text("3 executions retried")

            page.goto("execution?id=order-17")
            button(page, "Pause").click()
            expect(page.locator("h1 .badge")).to_have_text("paused")
            button(page, "Priority").click()
            page.get_by_role("combobox", name="Priority").select_option("9")
            button(page, "Set it").click()
            expect(page.locator("#facts")).to_contain_text("priority 9")
            button(page, "Resume").click()
            expect(page.locator("h1 .badge")).to_have_text("queued")

            page.goto("execution?id=compensated")
            button(page, "Fork").click()
            page.get_by_label("New id").fill("second-try")
            button(page, "Start the fork").click()
            expect(page.locator("#notice")).to_contain_text("the fork of compensated")
            page.wait_for_url("**/staff/ops/execution?id=second-try")
    assert {each["function"] for each in command(location, "failures")} == {"fail", "compensated"}
