"""An order saga behind an ASGI service on Hypercorn, which changes an address across a kill.

Run it with ``python docs/examples/checkout_service.py``. It needs ``trio-durable[examples]``.

    PUT  /orders/{id}          {"item": "kettle", "address": "1 Elm St"}  Place an order.
    PUT  /orders/{id}/address  {"address": "2 Oak St"}                    Until it is approved.
    GET  /orders/{id}                                                     Say how it stands.
    POST /webhooks/approval    {"order": "id", "approved": true}          Signed by the approver.

Each is safe to repeat; a change of address needs an Idempotency-Key header for that.
A VIP's request gets the event loop first, and then their order gets a worker first.
"""

import hmac
import json
import secrets
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import httpx
import trio
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

import trio_durable as durable
from checkout import Client, NotApproved, Order, Partners, Simulation, ask, read_all, say
from loopback import serve
from trio_durable.scheduling import Scheduler, current_job, open_scheduler

# The application

VIP, REGULAR = 9, 5
STATUS_OF_ERROR = {
    durable.NotFound: 404,
    durable.Conflict: 409,
    durable.LimitExceeded: 413,
    durable.SerializationError: 422,
    ValueError: 422,
    durable.Blocked: 503,
}


@durable.function
async def fulfil(ctx: durable.Context, order: Order, address: str) -> str:
    """The saga of ``checkout.py``, which also shows how it stands and takes a new address."""

    async def change_address(new: str) -> str:
        nonlocal address
        if new.upper().startswith("PO BOX"):
            raise ValueError("we can't deliver to a PO box")  # The order itself goes on.
        quote = await ctx.run(ask, f"quote {new}", order)
        address = new
        await ctx.set_state("address", address)
        return quote

    await ctx.set_state("address", address)
    async with ctx.compensation() as undo:
        undo.push(ctx.set_state, "phase", "undone")
        async with ctx.serve(change_address):
            await ctx.set_state("phase", "paying")
            undo.push(ask, "release", order)
            await ctx.run(ask, "reserve", order)
            undo.push(ask, "refund", order)
            await ctx.run(ask, "charge", order)

            await ctx.set_state("phase", "awaiting approval")
            if not await ctx.promise("approval", bool).timeout(timedelta(days=3)):
                raise NotApproved(order.id)

        # The block has waited for any change that had begun, so the address is now final.
        shipment = await ctx.run(ask, f"ship to {address}", order)
    await ctx.set_state("phase", "shipped")
    return shipment


def make_api(engine: durable.Engine, webhook_secret: bytes) -> ASGIApp:
    async def place(request: Request) -> Response:
        id = request.path_params["id"]
        order = Order(id, await field(request, "item", str))
        address = await field(request, "address", str)
        # The id makes a repeated request harmless, and the order is on disk before the reply.
        await engine.start(id, fulfil, order, address).priority(current_job().priority)
        return JSONResponse({"id": id}, 202)

    async def move(request: Request) -> Response:
        address = await field(request, "address", str)
        change = engine.ask(request.path_params["id"], "change_address", address)
        if key := request.headers.get("idempotency-key"):
            change.key(key)
        return JSONResponse({"quote": await change})

    async def show(request: Request) -> Response:
        handle = await engine.get(request.path_params["id"])
        about = await handle.describe()
        return JSONResponse(
            {
                **await handle.state(),
                "status": about.status,
                "priority": about.priority,
                "shipment": about.result,
                "error": about.error and about.error.type,
            }
        )

    async def approval(request: Request) -> Response:
        expected = sign(webhook_secret, await request.body())
        if not hmac.compare_digest(request.headers.get("signature", "").encode(), expected):
            raise HTTPException(401, "the signature doesn't match the body")
        id, approved = await field(request, "order", str), await field(request, "approved", bool)
        # Webhooks come early, late and twice. Only one that contradicts the first is refused.
        await engine.resolve(id, "approval", approved, hold=timedelta(days=1))
        return Response(status_code=204)

    return Starlette(
        routes=[
            Route("/orders/{id}", place, methods=["PUT"]),
            Route("/orders/{id}", show),
            Route("/orders/{id}/address", move, methods=["PUT"]),
            Route("/webhooks/approval", approval, methods=["POST"]),
        ],
        exception_handlers=dict.fromkeys(STATUS_OF_ERROR, refuse),
    )


async def field(request: Request, name: str, kind: type) -> Any:
    body = await request.json()
    if not isinstance(body, dict) or not isinstance(body.get(name), kind):
        raise ValueError(f"the body must be a JSON object whose {name!r} is a {kind.__name__}")
    return body[name]


async def refuse(request: Request, error: Exception) -> Response:
    status = next(code for kind, code in STATUS_OF_ERROR.items() if isinstance(error, kind))
    return JSONResponse({"error": str(error)}, status)


def sign(secret: bytes, body: bytes) -> bytes:
    return hmac.new(secret, body, "sha256").hexdigest().encode()


def prioritized(app: ASGIApp, scheduler: Scheduler, vip_keys: Collection[str]) -> ASGIApp:
    """Run each request as a job, so that its priority applies at every await inside it."""

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        vip = scope["type"] == "http" and Headers(scope=scope).get("api-key") in vip_keys
        await scheduler.run(app, scope, receive, send, priority=VIP if vip else REGULAR)

    return handle


@asynccontextmanager
async def open_shop(
    store: str, partners: Partners, webhook_secret: bytes, vip_keys: Collection[str]
) -> AsyncIterator[ASGIApp]:
    """The engine goes around the server, so orders resume before the first request comes."""
    async with (
        durable.open_engine(store, [fulfil], dependencies=[partners]) as engine,
        open_scheduler() as scheduler,
    ):
        yield prioritized(make_api(engine, webhook_secret), scheduler, vip_keys)


# The demonstration


async def run_service(store: str, partners_port: int) -> None:
    """The service's process. It reads its secrets from stdin, and prints its URL."""
    secret, vip_key = sys.stdin.read().split()
    shop = open_shop(store, Client(partners_port), secret.encode(), {vip_key})
    async with shop as app, serve(app) as http:
        print(http.base_url, flush=True)
        await trio.sleep_forever()


class Stage:
    """Plays the partners, and starts and kills the service's process."""

    def __init__(self, store: str, nursery: trio.Nursery) -> None:
        self.store, self.nursery = store, nursery
        self.partners = Simulation()
        self.secret, self.vip_key = secrets.token_hex(), secrets.token_hex()
        self.kill_on_quote = True

    async def answer(self, stream: trio.SocketStream) -> None:
        action, order_id, key = json.loads(await read_all(stream))
        reply = await self.partners.request(action, order_id, key)
        if action.startswith("quote") and self.kill_on_quote:
            self.kill_on_quote = False
            say("demo", f"kill -9 {self.process.pid}, before the service hears the quote")
            self.process.kill()
            await self.process.wait()
        else:
            await stream.send_all(reply.encode())

    async def start_service(self) -> httpx.AsyncClient:
        [listener] = await self.nursery.start(
            partial(trio.serve_tcp, self.answer, 0, host="127.0.0.1")
        )
        command = [sys.executable, __file__, self.store, str(listener.socket.getsockname()[1])]
        stdin = f"{self.secret} {self.vip_key}".encode()
        self.process = await self.nursery.start(
            partial(trio.run_process, command, stdin=stdin, stdout=subprocess.PIPE, check=False)
        )
        url = (await self.process.stdout.receive_some()).decode().strip()
        return httpx.AsyncClient(base_url=url, trust_env=False, timeout=30)

    async def webhook(self, http: httpx.AsyncClient, id: str, approved: bool) -> None:
        body = json.dumps({"order": id, "approved": approved}).encode()
        headers = {"signature": sign(self.secret.encode(), body).decode()}
        response = await http.post("/webhooks/approval", content=body, headers=headers)
        say("approver", f"POST /webhooks/approval for {id}: {response.status_code}")


async def put_address(http: httpx.AsyncClient, id: str, address: str, key: str) -> None:
    path = f"/orders/{id}/address"
    try:
        response = await http.put(path, json={"address": address}, headers={"idempotency-key": key})
        say("client", f"PUT {path} {address}: {response.status_code} {response.text}")
    except httpx.TransportError:
        say("client", f"PUT {path} {address}: no answer")


async def until_phase(http: httpx.AsyncClient, id: str, phase: str) -> None:
    while (await http.get(f"/orders/{id}")).json().get("phase") != phase:
        await trio.sleep(0.02)


async def demonstrate(store: str) -> None:
    async with durable.open_engine(store) as client, trio.open_nursery() as nursery:
        stage = Stage(store, nursery)
        async with await stage.start_service() as http:
            print("1. An order is turned down before it is placed. A VIP's order is sent twice.")
            await stage.webhook(http, "order-1", False)
            order, vip = {"item": "kettle", "address": "1 Elm St"}, {"api-key": stage.vip_key}
            for id, headers in [("order-1", {}), ("order-2", vip), ("order-2", vip)]:
                response = await http.put(f"/orders/{id}", json=order, headers=headers)
                say("client", f"PUT /orders/{id}: {response.status_code}")
            await until_phase(http, "order-1", "undone")
            await until_phase(http, "order-2", "awaiting approval")

            print("\n2. The VIP moves. The service is killed in the middle of the change.")
            await put_address(http, "order-2", "PO Box 9", key="a")
            await put_address(http, "order-2", "2 Oak St", key="b")
        say("store", f"with no service up: {await (await client.get('order-2')).state()}")

        print("\n3. The service restarts, and the client repeats its request.")
        async with await stage.start_service() as http:
            await put_address(http, "order-2", "2 Oak St", key="b")
            say("order-2", (await http.get("/orders/order-2")).text)

            print("\n4. The order is approved, and then it is too late to move.")
            await stage.webhook(http, "order-2", True)
            await until_phase(http, "order-2", "shipped")
            await put_address(http, "order-2", "3 Ash St", key="c")

            print("\n5. How they ended.")
            for id, actions in sorted(stage.partners.ledger.items()):
                say(id, (await http.get(f"/orders/{id}")).text)
                say("", ", ".join(actions))
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            with tempfile.TemporaryDirectory(prefix="checkout-") as directory:
                trio.run(demonstrate, directory)
        case [store, port]:
            trio.run(run_service, store, int(port))
        case _:
            sys.exit("This demonstration takes no arguments.")
