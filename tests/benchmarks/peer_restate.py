"""Restate as a contender: its server, and a Python service on Hypercorn, both on loopback."""

import asyncio
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import hypercorn.asyncio
import restate

from tests.programs import until

from .support import answer

service = restate.Service("bench")
connections = threading.local()


async def increment(n: int) -> int:
    return n + 1


@service.handler()
async def chain(ctx: restate.Context, steps: int) -> int:
    n = 0
    for _ in range(steps):
        n = await ctx.run_typed("increment", increment, n=n)
    return n


@service.handler()
async def fan_out(ctx: restate.Context, width: int) -> int:
    futures = [ctx.run_typed("increment", increment, n=0) for _ in range(width)]
    return sum([await future for future in futures])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


NODE, INGRESS, ADMIN, SERVICE = (free_port() for _ in range(4))


def post(connection, path, body):
    connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
    response = connection.getresponse()
    body = response.read()
    return response.status < 300 and json.loads(body)


def call(handler, n):
    if not hasattr(connections, "ingress"):
        connections.ingress = HTTPConnection("127.0.0.1", INGRESS)
    began = time.perf_counter()
    assert post(connections.ingress, f"/bench/{handler}", n) == n
    return time.perf_counter() - began


def measure(workload):
    vars(connections).clear()
    match workload:
        case "many":
            began = time.perf_counter()
            with ThreadPoolExecutor(100) as threads:
                list(threads.map(call, ["chain"] * 1000, [10] * 1000))
            return time.perf_counter() - began
        case "chain":
            return call("chain", 1000)
        case "fan-out":
            return call("fan_out", 1000)
        case "one":
            return statistics.median(call("chain", 1) for _ in range(200))


def serve():
    config = hypercorn.Config.from_mapping(
        bind=f"127.0.0.1:{SERVICE}",
        loglevel="ERROR",
        h2_max_concurrent_streams=10_000,
        keep_alive_max_requests=2**31,
        keep_alive_timeout=3600,
    )
    app = restate.app([service])
    asyncio.run(hypercorn.asyncio.serve(app, config, shutdown_trigger=asyncio.Future))


def is_up():
    with contextlib.suppress(OSError):
        deployment = {"uri": f"http://127.0.0.1:{SERVICE}"}
        return post(HTTPConnection("127.0.0.1", ADMIN), "/deployments", deployment) and post(
            HTTPConnection("127.0.0.1", INGRESS), "/bench/chain", 1
        )


if __name__ == "__main__":
    settings = {
        "RESTATE_BASE_DIR": sys.argv[1],
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_LISTEN_MODE": "tcp",
        "RESTATE_BIND_IP": "127.0.0.1",
        "RESTATE_BIND_ADDRESS": f"127.0.0.1:{NODE}",
        "RESTATE_ADVERTISED_ADDRESS": f"http://127.0.0.1:{NODE}",
        "RESTATE_INGRESS__BIND_ADDRESS": f"127.0.0.1:{INGRESS}",
        "RESTATE_ADMIN__BIND_ADDRESS": f"127.0.0.1:{ADMIN}",
        "RESTATE_LOG_FILTER": "error",
    }
    threading.Thread(target=serve, daemon=True).start()
    command = [os.environ["RESTATE_SERVER"], "--no-logo"]
    with subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL) as server:
        try:
            until(is_up)
            answer(measure)
        finally:
            server.terminate()
