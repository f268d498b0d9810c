"""The health port: ``/livez``, ``/readyz`` and ``/metrics``, for all of a worker's processes.

Each process that works gives a `Pulse` about once a second, from its event loop. The port is served
on threads, so it still answers while a loop is stuck, which it then knows by the silence.
"""

import contextlib
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

import trio

from ._api.engine import Engine, runtime_of
from ._inspect.inspector import Gauge
from ._processes.supervisor import sendable
from ._records.execution import Status
from ._steps.loops import STUCK_SECONDS, stuck_seconds
from ._stores.interface import Reader

if TYPE_CHECKING:
    from prometheus_client import Metric

DEAD_SECONDS = 30
_PULSE_SECONDS = 1
_STORE_SECONDS = 2
_TEXT = "text/plain; charset=utf-8"


class Pulse(NamedTuple):
    """What a process says of itself."""

    problems: list[str]
    # How long one of its other loops has been stuck.
    stuck_seconds: float


async def pulse_of(engine: Engine) -> Pulse:
    """The pulse of this process's engine."""
    return Pulse([*map(sendable, (await engine.health()).problems)], stuck_seconds())


class Probes:
    """What the port answers. Its tables are replaced whole, so that any thread may read them."""

    def __init__(self) -> None:
        # The latest pulse of each process that is at work, and when it came.
        self._pulses: dict[int, tuple[Pulse, float]] = {}
        self._gauge: Gauge[_Measures] | None = None

    @contextlib.contextmanager
    def serving(self, host: str, port: int) -> Iterator[str]:
        """Serve the three paths for the length of the block, which is told where."""
        try:
            server = _ProbeServer(host, port, self)
        except OSError as error:
            raise ValueError(
                f"the health port can't listen on {host}, port {port}: {error.strerror}; give "
                "another --health-port or --health-host"
            ) from None
        with server:
            threading.Thread(target=server.serve_forever, name="health port", daemon=True).start()
            try:
                yield f"{host}, port {server.server_address[1]}"
            finally:
                server.shutdown()

    async def follow(self, pid: int, ask: Callable[[], Awaitable[Pulse | None]]) -> None:
        """Count a process as working until this is cancelled, or the process gives None."""
        pulse: Pulse | None = Pulse(["The worker is starting."], 0)
        try:
            while pulse is not None:
                first = pid not in self._pulses
                self._pulses = {**self._pulses, pid: (pulse, monotonic())}
                await trio.sleep(0 if first else _PULSE_SECONDS)
                pulse = await ask()
        finally:
            self._pulses = {key: value for key, value in self._pulses.items() if key != pid}

    @contextlib.contextmanager
    def measuring(self, engine: Engine) -> Iterator[None]:
        """Have ``/metrics`` describe this engine's store."""
        self._gauge = gauge = Gauge(runtime_of(engine).batcher.store, _measure)
        with contextlib.closing(gauge):
            yield

    def _now(self) -> dict[int, Pulse]:
        now, pulses = monotonic(), {}
        for pid, (pulse, at) in self._pulses.items():
            silence = now - at - _PULSE_SECONDS
            if silence >= STUCK_SECONDS:
                problem = f"The event loop of process {pid} has been stuck for {silence:.0f} s."
                pulse = Pulse([problem], max(silence, pulse.stuck_seconds))
            pulses[pid] = pulse
        return pulses

    def not_alive(self) -> list[str]:
        """Why the worker should be restarted, if it should."""
        return [
            f"An event loop of process {pid} has been stuck for {pulse.stuck_seconds:.0f} s."
            for pid, pulse in self._now().items()
            if pulse.stuck_seconds >= DEAD_SECONDS
        ]

    def not_ready(self) -> list[str]:
        """Why no process can do work, if none can."""
        pulses = self._now().values()
        if not pulses:
            return ["The worker is starting or stopping."]
        if all(pulse.problems for pulse in pulses):
            return sorted({problem for pulse in pulses for problem in pulse.problems})
        return []

    def collect(self) -> "Iterator[Metric]":
        """The metrics, for Prometheus's client. Those of a silent store are left out, not zero."""
        from prometheus_client.core import GaugeMetricFamily as Family

        pulses = self._now().values()
        ready = sum(not pulse.problems for pulse in pulses)
        stuck = max((pulse.stuck_seconds for pulse in pulses), default=0)
        measured = None if self._gauge is None else self._gauge.read(_STORE_SECONDS)
        yield Family("durable_processes_ready", "This worker's processes that can work", ready)
        yield Family("durable_loop_stuck_seconds", "The longest that a loop is now stuck", stuck)
        yield Family("durable_store_up", "Whether the store answered", measured is not None)
        if measured is None:
            return
        counts, queues = measured
        stored = Family("durable_executions", "Executions in the store", labels=["status"])
        for status in Status:
            stored.add_metric([status.value], counts.get(status, 0))
        labels = ["function", "target"]
        depth = Family("durable_queue_depth", "Executions that wait for a worker", labels=labels)
        age = Family("durable_queue_age_seconds", "The longest wait among them", labels=labels)
        for function_and_target, (count, seconds) in sorted(queues.items()):
            depth.add_metric(function_and_target, count)
            age.add_metric(function_and_target, seconds)
        yield from (stored, depth, age)


_Measures = tuple[dict[Status, int], dict[tuple[str, str], tuple[int, float]]]


def _measure(reader: Reader) -> _Measures:
    """The counts by status, and the depth and age of each function's queue at each target."""
    queues: dict[tuple[str, str], tuple[int, float]] = {}
    for route, (waiting, since) in reader.queues().items():
        count, seconds = queues.get(key := (route.function, route.target), (0, 0))
        queues[key] = count + waiting, max(seconds, reader.now - since)
    return reader.counts(), queues


class _ProbeServer(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int, probes: Probes) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.probes = probes
        super().__init__((host, port), _ProbeRequest)


class _ProbeRequest(BaseHTTPRequestHandler):
    server: _ProbeServer
    timeout = 10

    def do_GET(self) -> None:
        status, kind, body = self._answer(self.path.partition("?")[0].rstrip("/"))
        with contextlib.suppress(ConnectionError):  # The prober gave up.
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_GET

    def _answer(self, path: str) -> tuple[int, str, bytes]:
        probes = self.server.probes
        if path in ("/livez", "/readyz"):
            problems = probes.not_alive() if path == "/livez" else probes.not_ready()
            return 503 if problems else 200, _TEXT, "\n".join([*(problems or ["ok"]), ""]).encode()
        if path != "/metrics":
            return 404, _TEXT, b"There are /livez, /readyz and /metrics.\n"
        try:
            import prometheus_client as client
        except ImportError:
            return 501, _TEXT, b"Install trio-durable[prometheus] for metrics.\n"
        # The default registry has this process's own figures, and any metrics of the user's.
        body = client.generate_latest(probes) + client.generate_latest(client.REGISTRY)
        return 200, f"{_TEXT}; version=0.0.4", body

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and would drown the log."""
