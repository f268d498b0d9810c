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

from .conftest import browser_of, link


@asynccontextmanager
async def visit(store, *, mount="", peer="127.0.0.1", **options):
    async with durable.open_engine(store) as engine:
        app = Starlette(routes=[Mount(mount, create_app(engine, **options))])
        transport = httpx.ASGITransport(app, client=(peer, 1234))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            yield http, engine


async def test_pages_show_counts_search_and_reasons(filled):
    async with visit(filled) as (http, _):
        assert "<b>9</b> all" in (await http.get("/")).text
        found = (await http.get("/?prefix=+order-&status=suspended")).text
        assert "order-17" in found and "order-18" not in found
        page = html.unescape((await http.get("/execution?id=order-17")).text)
        assert "Waiting for promise 'approval'" in page and "<rect" in page
        assert (await http.get("/execution?id=nobody")).status_code == 404
        for path in ("/?status=stuck", "/execution", "/execution?id=pet&before=x"):
            assert (await http.get(path)).status_code == 400


async def test_stored_text_stays_text(filled_lmdb):
    async with visit(filled_lmdb) as (http, _):
        for path, query in [("/", {}), ("/", {"prefix": HOSTILE}), ("/execution", {"id": HOSTILE})]:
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
        assert done.headers["location"] == "/ops/execution?id=order-17"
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


async def test_other_machines_need_the_token(filled_lmdb):
    async with visit(filled_lmdb, peer="192.0.2.1") as (http, _):
        assert (await http.get("/")).status_code == 403
    async with visit(filled_lmdb, peer="192.0.2.1", token="sesame", hosts=["ops"]) as (http, _):
        assert (await http.get("/", headers={"host": "ops:80"})).status_code == 401
        assert (await http.post("/execution?id=pet&action=cancel")).status_code == 401
        assert (await http.get("/", headers={"authorization": "Bearer sesame"})).is_success
        assert (await http.post("/login", data={"token": "sésame"})).status_code == 401
        assert (
            await http.post("/login", data={"token": "sesame"}, follow_redirects=True)
        ).is_success


def test_it_acts_under_asyncio(filled_lmdb):
    async def main():
        async with aio.open_engine(filled_lmdb) as engine, browser_of(engine) as http:
            url = "/execution?id=order-17&action=resolve&name=approval"
            assert (await http.post(url, data={"value": "true"})).status_code == 303
            confirm = (await http.get("/bulk?action=terminate&function=adopt")).text
            assert "1 execution terminated" in (await http.post(link(confirm, "go"))).text

    asyncio.run(main())
