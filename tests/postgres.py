"""A pytest plugin: a throwaway PostgreSQL cluster, and a proxy that breaks connections to it."""

import importlib.util
import itertools
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

USER = "durable"
PASSWORD = "cluster-s3cret"


def find_binaries():
    """The directory that TRIO_DURABLE_POSTGRES names, or that of the newest installed server."""
    if named := os.environ.get("TRIO_DURABLE_POSTGRES"):
        return Path(named).resolve()
    debian = sorted(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3])
    )
    initdb = debian[-1] if debian else shutil.which("initdb")
    return Path(initdb).resolve().parent if initdb else None


def find_pgbouncer():
    """The program, without which a test skips."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    return program or _unavailable("pgbouncer isn't installed")


class Cluster:
    """A server of our own on loopback, with the usual durability."""

    def __init__(self, binaries):
        self._binaries = binaries
        self._process = None
        self._schemas = itertools.count()
        # Not under pytest's directory, which the postgres user can't enter.
        self._directory = Path(tempfile.mkdtemp(prefix="trio-durable-postgres-"))
        self._as_owner = {"cwd": self._directory}
        if os.geteuid() == 0:
            shutil.chown(self._directory, "postgres", "postgres")
            self._as_owner |= {"user": "postgres", "group": "postgres", "extra_groups": []}
        # Bound but never listening, so that nothing else is given the port during a restart.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self.url = f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    @property
    def pid(self):
        return self._process.pid

    def create(self):
        password = self._directory / "password"
        password.write_text(PASSWORD)
        password.chmod(0o644)
        options = ["--no-sync", "--encoding=UTF8", "--locale=C", "--auth=password"]
        done = subprocess.run(
            [self._binaries / "initdb", "-D", "data", "-U", USER, "--pwfile=password", *options],
            capture_output=True,
            text=True,
            **self._as_owner,
        )
        assert done.returncode == 0, done.stderr
        self.start()

    def start(self):
        """Start the server unless it is running, and wait until it answers."""
        import psycopg

        if self._process:
            return
        settings = ["listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories="]
        with (self._directory / "log").open("a") as log:
            self._process = subprocess.Popen(
                [self._binaries / "postgres", "-D", "data", *[f"--{each}" for each in settings]],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._as_owner,
            )
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):
                return self.sql("SELECT 1")
            time.sleep(0.02)
        raise RuntimeError(f"PostgreSQL didn't start:\n{self.log()}")

    def stop(self, *, crash=False):
        """Stop the server. After a ``crash`` it must recover from its write-ahead log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait(60)
            self._process = None

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    @contextmanager
    def as_standby(self):
        """Restart as a standby that follows nobody, and as the primary afterwards."""
        marker = self._directory / "data" / "standby.signal"
        marker.touch()
        shutil.chown(marker, self._as_owner.get("user", os.geteuid()))
        try:
            self.restart()
            yield
        finally:
            marker.unlink(missing_ok=True)  # A promotion removes it.
            self.restart()

    @contextmanager
    def pgbouncer(self, mode="transaction"):
        """A PgBouncer. It gives a function that routes a store's URL through it."""
        program = find_pgbouncer()
        with socket.socket() as reservation:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            port = reservation.getsockname()[1]
            (self._directory / "users").write_text(f'"{USER}" "{PASSWORD}"\n')
            (self._directory / "pgbouncer.ini").write_text(
                f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
                f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
                f"pool_mode = {mode}\nauth_type = plain\nauth_file = users\n"
                # So that a client's next transaction gets another session.
                "server_round_robin = 1\n"
            )
            with subprocess.Popen([program, "-q", "pgbouncer.ini"], **self._as_owner) as process:
                try:
                    while not _is_listening(port):
                        assert process.poll() is None, "PgBouncer didn't start"
                        time.sleep(0.02)
                    yield lambda url: url.replace(f":{self.port}/", f":{port}/")
                finally:
                    process.kill()

    def dump(self, url):
        """A store's schema as SQL."""
        schema = f"--schema={url.rpartition('schema=')[2].partition('&')[0]}"
        command = [self._binaries / "pg_dump", schema, "--inserts", "--no-owner", self.url]
        lines = subprocess.check_output(command, text=True).splitlines()
        return "\n".join(line for line in lines if line and not line.startswith(("--", "\\")))

    def log(self):
        return (self._directory / "log").read_text()

    def sql(self, command, parameters=None):
        """Run one command on a connection of its own, and give any rows."""
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(command, parameters)
            return cursor.fetchall() if cursor.description else None

    def new_url(self):
        """The URL of a store that nobody has opened. Add options with ``&``."""
        return f"{self.url}?schema=store_{next(self._schemas)}"

    def destroy(self):
        self.stop(crash=True)
        self._reservation.close()
        shutil.rmtree(self._directory)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Proxy:
    """Relays connections to the cluster, and breaks them when asked. A context manager."""

    # Every commit calls this function, in one statement with the check of what it read.
    _EDIT = b" edit($"
    _COMMIT = b"\0COMMIT\0"
    _COMMITTED = b"C\0\0\0\x0bCOMMIT\0"

    def __init__(self, cluster):
        self._server = ("127.0.0.1", cluster.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._lock = threading.Lock()
        self._sockets = []
        self._threads = []
        self._plan = None
        self._refusing = False
        self._hanging = False
        self._stalling = False
        self._hung = set()
        self._ended = threading.Event()
        self.port = self._listener.getsockname()[1]
        self.round_trips = 0
        """How often a client has spoken, on any connection, after having all its answers."""
        self.cuts = 0
        """How many commits have been cut."""
        self.cut = threading.Event()
        """Set when the planned cut has happened."""
        self.release = threading.Event()
        """Set this to let a delayed commit go on to the server."""
        self.released = threading.Event()
        """Set when the server has answered a delayed commit."""

    def __enter__(self):
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *exc_info):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self.release.set()
        self._ended.set()
        self.disconnect()
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def route(self, url):
        """The same store's URL, by way of this proxy."""
        direct = f":{self._server[1]}/"
        assert direct in url
        return url.replace(direct, f":{self.port}/") + "&sslmode=disable&gssencmode=disable"

    def cut_after_commit(self, *, then_refuse=False):
        """Let the next write commit, then cut its connection before the answer."""
        self._arm("after", then_refuse)

    def cut_before_commit(self, *, then_refuse=False):
        """Cut the next write's connection before the server sees its commit."""
        self._arm("before", then_refuse)

    def delay_commit(self, *, then_refuse=False):
        """Cut off the next write's client, and keep its batch from the server until `release`."""
        self._arm("delay", then_refuse)

    def stall_in_large_message(self):
        """Relay half of the next large message, as its sender would if frozen, until `release`."""
        self._stalling = True

    def disconnect(self, *, refuse=False):
        """Cut every connection, and perhaps refuse new ones until `resume`."""
        with self._lock:
            self._refusing = refuse
            for each in self._sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def hang(self, *, new_too=True):
        """Relay nothing more on any connection, and perhaps on new ones until `resume`."""
        with self._lock:
            self._hanging = new_too
            self._hung.update(self._sockets)

    def hang_after_commit(self):
        """Let the next write commit, then `hang` before the answer."""
        self._arm("hang", False)

    def resume(self):
        self._refusing = self._hanging = False

    def _arm(self, when, then_refuse):
        self.cut.clear()
        self._plan = when, then_refuse

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                thread = threading.Thread(target=self._serve, args=[client], daemon=True)
                self._threads.append(thread)
                thread.start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection(self._server) as server:
            with self._lock:
                if self._refusing:
                    return
                self._sockets += [client, server]
                if self._hanging:
                    self._hung.add(client)
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._relay(client, server)

    def _relay(self, client, server):
        poller = select.poll()
        for each in (client, server):
            poller.register(each, select.POLLIN)
        unsent = _receive(client, int.from_bytes(size := _receive(client, 4)) - 4)
        server.sendall(size + unsent)
        unanswered = 1
        is_idle = False
        while True:
            readable = dict(poller.poll())
            if client in self._hung:
                return self._ended.wait()
            if client.fileno() not in readable:
                message = _message(server)
                if message.startswith(b"Z"):
                    unanswered -= 1
                    is_idle = not unanswered
                client.sendall(message)
                continue
            message = _message(client)
            unanswered += message.startswith(b"S")
            self.round_trips, is_idle = self.round_trips + is_idle, False
            if message.startswith(b"P") and self._EDIT in message:
                with self._lock:
                    plan, self._plan = self._plan, None
                if plan:
                    return self._break(client, server, message, *plan)
            if self._stalling and len(message) > 100_000:
                self._stalling = False
                server.sendall(message[:50_000])
                message = message[50_000:]
                self.cut.set()
                self.release.wait()
            server.sendall(message)

    def _break(self, client, server, rest, when, then_refuse):
        while self._COMMIT not in rest or not rest.endswith(b"S\0\0\0\x04"):
            rest += _message(client)
        if when in ("after", "hang"):
            self._finish_commit(server, rest)
        if when == "hang":
            self.hang()
            self.cut.set()
            self._ended.wait()
        if then_refuse:
            self._sockets.remove(server)  # A delayed commit has yet to go there.
            self.disconnect(refuse=True)
        self.cuts += 1
        self.cut.set()
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)
        if when == "delay":
            self.release.wait()
            try:
                self._finish_commit(server, rest)
            finally:
                self.released.set()

    def _finish_commit(self, server, rest):
        server.sendall(rest)
        while (answer := _message(server)) != self._COMMITTED and not answer.startswith(b"E"):
            pass


def _receive(source, size):
    data = source.recv(size, socket.MSG_WAITALL) if size else b""
    if len(data) < size:
        raise ConnectionError
    return data


def _message(source):
    header = _receive(source, 5)
    return header + _receive(source, int.from_bytes(header[1:]) - 4)


def _unavailable(reason):
    if os.environ.get("TRIO_DURABLE_NO_SKIP"):
        pytest.fail(f"{reason}, and TRIO_DURABLE_NO_SKIP is set", pytrace=False)
    pytest.skip(reason)


def need_psycopg():
    """Skip, or fail, a test that can't run without the driver."""
    if importlib.util.find_spec("psycopg") is None:
        _unavailable("psycopg isn't installed (install the postgres extra)")


@pytest.fixture(scope="session")
def postgres_cluster():
    """This process's own cluster."""
    need_psycopg()
    binaries = find_binaries()
    if binaries is None:
        _unavailable("no PostgreSQL server is installed (initdb wasn't found)")
    cluster = Cluster(binaries)
    try:
        cluster.create()
        yield cluster
    finally:
        cluster.destroy()


@pytest.fixture
def postgres_url(postgres_cluster):
    """The URL of a fresh store, which the first to open it makes. Add options with ``&``."""
    postgres_cluster.start()
    return postgres_cluster.new_url()


@pytest.fixture
def postgres_proxy(postgres_cluster):
    """A `Proxy` in front of the cluster. Open ``postgres_proxy.route(postgres_url)``."""
    with Proxy(postgres_cluster) as proxy:
        yield proxy
