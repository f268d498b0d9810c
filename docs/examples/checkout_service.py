"""The saga of ``checkout.py`` behind an ASGI service on Hypercorn.

Run it with ``python docs/examples/checkout_service.py``. It needs ``trio-durable[examples]``.

    PUT  /orders/{id}        {"item": "kettle"}                  Place an order. Safe to repeat.
    GET  /orders/{id}                                            Say how it stands.
    POST /webhooks/approval  {"order": "id", "approved": true}   Signed by the approver.

A VIP's request gets the event loop first, and then their order gets a worker first.
"""

import hmac
import json
import secrets
import tempfile
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

import trio
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

import trio_durable as durable
from checkout import NotApproved, Order, Partners, Simulation, checkout, say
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
}


def make_api(engine: durable.Engine, webhook_secret: bytes) -> ASGIApp:
    async def place(request: Request) -> Response:
        id = request.path_params["id"]
        order = Order(id, await field(request, "item", str))
        # The id makes a repeated request harmless, and the order is on disk before the reply.
        await engine.start(id, checkout, order).priority(current_job().priority)
        return JSONResponse({"id": id}, 202)

    async def show(request: Request) -> Response:
        about = await (await engine.get(request.path_params["id"])).describe()
        return JSONResponse(
            {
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
        await engine.resolve(id, "approval", approved)
        return Response(status_code=204)

    return Starlette(
        routes=[
            Route("/orders/{id}", place, methods=["PUT"]),
            Route("/orders/{id}", show),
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
) -> AsyncIterator[tuple[ASGIApp, durable.Engine]]:
    """The engine goes around the server, so orders resume before the first request comes."""
    async with (
        durable.open_engine(store, [checkout], dependencies=[partners]) as engine,
        open_scheduler() as scheduler,
    ):
        yield prioritized(make_api(engine, webhook_secret), scheduler, vip_keys), engine


# The demonstration


async def demonstrate(store: str) -> None:
    partners, secret, vip_key = Simulation(), secrets.token_bytes(), secrets.token_hex()

    print("1. Two orders come in. The second is a VIP's, and is sent twice.")
    async with open_shop(store, partners, secret, {vip_key}) as (app, _), serve(app) as http:
        vip = {"api-key": vip_key}
        for id, headers in [("order-1", {}), ("order-2", vip), ("order-2", vip)]:
            response = await http.put(f"/orders/{id}", json={"item": "kettle"}, headers=headers)
            say("client", f"PUT /orders/{id}: {response.status_code}")

    print("\n2. The service restarts. Webhooks turn down one order and approve the other.")
    async with open_shop(store, partners, secret, {vip_key}) as (app, engine), serve(app) as http:
        for id, approved in [("order-1", False), ("order-2", True)]:
            body = json.dumps({"order": id, "approved": approved}).encode()
            headers = {"signature": sign(secret, body).decode()}
            response = await http.post("/webhooks/approval", content=body, headers=headers)
            say("approver", f"POST /webhooks/approval for {id}: {response.status_code}")
            try:
                await (await engine.get(id)).result()
            except NotApproved:
                say("service", f"{id} is undone")

        print("\n3. How they ended.")
        for id, actions in sorted(partners.ledger.items()):
            say(id, (await http.get(f"/orders/{id}")).text)
            say("", ", ".join(actions))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="checkout-") as directory:
        trio.run(demonstrate, directory)
