import asyncio
import html
from contextlib import asynccontextmanager

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import trio_durable as durable
from tests.shop import HOSTILE
from trio_durable import aio
from trio_durable.web import create_app

from .conftest import BEARER, TOKEN, browser_of, go_ahead


@asynccontextmanager
async def visit(store, *, mount="", peer="127.0.0.1", **options):
    everyone = {"authorize": lambda _: True}
    async with durable.open_engine(store) as engine:
        app = Starlette(routes=[Mount(mount, create_app(engine, **options or everyone))])
        transport = httpx.ASGITransport(app, client=(peer, 1234))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            yield http, engine


async def test_pages_show_counts_search_and_reasons(filled):
    async with visit(filled) as (http, _):
        assert "<b>9</b> all" in (await http.get("/executions")).text
        found = (await http.get("/executions?prefix=+order-&status=suspended")).text
        assert "order-17" in found and "order-18" not in found
        page = html.unescape((await http.get("/execution?id=order-17")).text)
        assert "Waiting for promise 'approval'" in page and "<rect" in page
        assert (await http.get("/execution?id=nobody")).status_code == 404
        for path in ("/executions?status=stuck", "/execution", "/execution?id=pet&before=x"):
            assert (await http.get(path)).status_code == 400
        for path in ("/?period=year", "/value", "/schedules?after=%00", "/executions?after=a&at=z"):
            assert (await http.get(path)).status_code == 400


async def test_stored_text_stays_text(filled_lmdb):
    async with visit(filled_lmdb) as (http, _):
        for path, query in [
            ("/executions", {}),
            ("/executions", {"prefix": HOSTILE}),
            ("/execution", {"id": HOSTILE}),
        ]:
            page = (await http.get(path, params=query)).text
            assert "&lt;img src=x" in page and "<img" not in page


async def test_a_bad_value_is_explained_and_kept(filled_lmdb):
    async with visit(filled_lmdb, mount="/ops") as (http, engine):
        url = "/ops/execution?id=order-17&action=resolve&name=approval"
        refused = await http.post(url, data={"value": "Yes"})
        assert refused.status_code == 400
        assert "isn&#39;t JSON" in refused.text and 'value="Yes"' in refused.text
        assert 'href="/ops/page.css"' in refused.text
        done = await http.post(url, data={"value": "true"})
        assert done.headers["location"].startswith("/ops/execution?id=order-17&did=resolve")
        assert await (await engine.get("order-17")).status() == "queued"


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "evil.example"},
        {"host": "localhost.evil.example"},
        {"host": "[broken"},
        {"origin": "http://evil.example"},
        {"origin": "http://localhost:9999"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
    ],
)
async def test_other_hosts_and_origins_are_refused(filled_lmdb, headers):
    async with visit(filled_lmdb) as (http, engine):
        response = await http.post("/execution?id=pet&action=cancel", headers=headers)
        assert response.status_code == 403
        assert not (await (await engine.get("pet")).describe()).cancel_requested


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "either token="),
        ({"hosts": ["ops"]}, "either token="),
        ({"token": TOKEN, "authorize": bool}, "either token="),
        ({"token": "x"}, "16 characters"),
        ({"token": " " * 20}, "16 characters"),
        ({"authorize": True}, "must be a function"),
    ],
)
async def test_a_page_that_would_be_open_is_refused(filled_lmdb, options, text):
    async with durable.open_engine(filled_lmdb) as engine:
        with pytest.raises((TypeError, ValueError), match=text):
            create_app(engine, **options)


async def test_the_application_can_check_each_request(filled_lmdb):
    async def authorize(request):
        return request.headers.get("x-user") == "staff" or "only staff may"

    async with visit(filled_lmdb, authorize=authorize) as (http, engine):
        assert (await http.get("/", headers={"x-user": "staff"})).is_success
        for path in ("/", "/page.js", "/?token="):
            assert (await http.get(path)).status_code == 403
        for path in ("/execution?id=pet&action=cancel", "/login"):
            assert (await http.post(path)).status_code == 403
        assert not (await (await engine.get("pet")).describe()).cancel_requested


async def test_a_link_with_the_token_signs_in(filled_lmdb):
    async with visit(filled_lmdb, token=TOKEN) as (http, _):
        for path in ("/", "/?token=", "/?token=wrong"):
            assert (await http.get(path)).status_code == 401
        page = await http.get("/", params={"token": TOKEN}, follow_redirects=True)
        assert page.is_success and TOKEN not in f"{page.url} {page.text} {http.cookies}"


async def test_visitors_need_the_token(filled_lmdb):
    async with visit(filled_lmdb, peer="192.0.2.1", token=TOKEN, hosts=["ops"]) as (http, _):
        assert (await http.get("/", headers={"host": "ops:80"})).status_code == 401
        assert (await http.post("/execution?id=pet&action=cancel")).status_code == 401
        assert (await http.get("/", headers=BEARER)).is_success
        assert (await http.post("/login", data={"token": "sésame"})).status_code == 401
        assert (await http.post("/login", data={"token": TOKEN}, follow_redirects=True)).is_success


def test_it_acts_under_asyncio(filled_lmdb):
    async def main():
        async with aio.open_engine(filled_lmdb) as engine, browser_of(engine) as http:
            url = "/execution?id=order-17&action=resolve&name=approval"
            assert (await http.post(url, data={"value": "true"})).status_code == 303
            confirm = (await http.get("/bulk?action=terminate&function=adopt")).text
            assert "1 execution terminated" in (await go_ahead(http, confirm)).text

    asyncio.run(main())
