"""A worker says when it is stuck, out of touch or stopping, and refuses bad settings by name."""

import contextvars
import socket
import sys
import threading

import httpx
import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

import trio_durable as durable
from tests.programs import COMMAND, line_with, running, until
from trio_durable._pool import check_settings
from trio_durable._steps import loops

JOBS = """
import contextlib, contextvars, logging, logging.config, os, sys, time
import trio_durable as durable

{set_up}
tenant = contextvars.ContextVar("tenant")

@contextlib.contextmanager
def hook(info):
    logging.getLogger("shop").warning("%s for %s", info.function, tenant.get(None))
    yield

def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)

@durable.function
async def freeze() -> None:
    wait_for("thaw")

@durable.function
def linger() -> None:
    wait_for("finish")

@durable.function
def leave() -> None:
    sys.exit(3)

@durable.function
async def flags() -> str:
    return f"{{sys.flags.optimize}} {{sys.flags.utf8_mode}} {{sys.warnoptions}}"

@durable.function
async def departure(ctx: durable.Context) -> None:
    ctx.logger.warning("about to go")
    await ctx.run(leave)

@durable.function
def refuse(text: str) -> None:
    raise ValueError(text)

functions = [freeze, linger, departure, flags, refuse]
"""

# The worker's command, with half a minute made short.
IMPATIENT = (
    "from trio_durable import _probes as probes; from trio_durable._cli import main;"
    "probes.STUCK_SECONDS, probes.DEAD_SECONDS, probes._PULSE_SECONDS = 1, 2, 0.05; main()"
)
WORKER = ("worker", "jobs:functions", "--store=state")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "jobs.py").write_text(JOBS.format(set_up=""))
    return tmp_path


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--processes=2"]], ids=["alone", "pool"])
def test_the_health_port_follows_a_workers_life(folder, options):
    command = (sys.executable, "-c", IMPATIENT, *WORKER, "--health-port=0", "--grace=1m", *options)
    with running(*command, cwd=folder) as process:
        port = line_with(process, "ready").split()[-1]
        with (
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
            durable.connect(folder / "state") as client,
        ):
            until(lambda: metrics(http)["durable_processes_ready",] == 1 + len(options))
            assert [http.get(path).status_code for path in ("/livez", "/readyz")] == [200, 200]
            for id in "abc":
                client.with_options(target='far "away"').start(id, "linger")
            client.start("frozen", "freeze")
            until(lambda: http.get("/livez").status_code == 503)
            assert "stuck" in http.get("/livez").text
            assert http.get("/readyz").status_code == (200 if options else 503)
            found = metrics(http)
            assert found["durable_queue_depth", "linger", 'far "away"'] == 3
            assert found["durable_queue_age_seconds", "linger", 'far "away"'] >= 2
            assert found["durable_executions", "running"] == found["durable_store_up",] == 1
            assert found["durable_loop_stuck_seconds",] >= 2

            (folder / "thaw").touch()
            until(lambda: http.get("/livez").status_code == http.get("/readyz").status_code == 200)
            client.start("last", "linger")
            until(lambda: len(client.history("last")) == 1)
            process.terminate()
            until(lambda: "stopping" in http.get("/readyz").text)
            assert http.get("/livez").status_code == 200
            (folder / "finish").touch()
            assert process.wait(60) == 0


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
async def test_a_stuck_loop_is_logged_with_its_stack(tmp_path, monkeypatch, caplog, loop):
    monkeypatch.setattr(loops, "_LOOK_SECONDS", 0.01)
    monkeypatch.setattr(loops, "STUCK_SECONDS", 0.2)

    @durable.function(loop=loop)
    async def hold_the_loop() -> None:
        until(lambda: "in hold_the_loop" in caplog.text)

    async with durable.open_engine(tmp_path, [hold_the_loop]) as engine:
        await engine.run("it", hold_the_loop)
        await trio.to_thread.run_sync(until, lambda: "goes on, after" in caplog.text)
    assert caplog.text.count("has been stuck") == 1
    until(lambda: "trio-durable loop watch" not in [each.name for each in threading.enumerate()])


@durable.function
async def nothing() -> None:
    pass


async def test_health_tells_of_a_silent_database_and_of_stopping(postgres_url, postgres_proxy):
    async with durable.open_engine(postgres_proxy.route(postgres_url), [nothing]) as engine:
        assert await engine.health() == durable.Health(True, [])
        postgres_proxy.hang()
        for _ in range(2):
            with trio.fail_after(10):
                health = await engine.health()
            assert not health.ok and "store gave no answer" in health.problems[0]
        postgres_proxy.resume()
        postgres_proxy.disconnect()
        while not (await engine.health()).ok:
            await trio.sleep(0.05)
    assert (await engine.health()).problems == ["The engine is stopping."]


@pytest.mark.parametrize(
    "set_up",
    [
        "",
        "logging.basicConfig(level='INFO')",
        "logging.config.dictConfig({'version': 1, 'root': {'handlers': ['h'], 'level': 'INFO'},"
        " 'handlers': {'h': {'class': 'logging.StreamHandler'}}})",
        "logging.getLogger('shop').addHandler(logging.StreamHandler())",
        "logging.getLogger('trio_durable').addHandler(logging.StreamHandler());"
        "logging.getLogger('trio_durable').setLevel('INFO')",
    ],
    ids=["none", "basicConfig", "dictConfig", "the user's logger", "our logger"],
)
def test_each_line_is_logged_once_however_logging_is_set_up(folder, set_up):
    (folder / "jobs.py").write_text(JOBS.format(set_up=set_up))
    options = ("--propagate=jobs:tenant", "--around-step=jobs:hook")
    tenant = contextvars.ContextVar("tenant")
    tenant.set("acme")
    with (
        durable.connect(folder / "state", propagate=[tenant]) as client,
        running(*COMMAND, *WORKER, *options, cwd=folder) as process,
    ):
        client.start("it", "departure")
        until(lambda: client.status("it") == "blocked")
        process.terminate()
        log = process.stdout.read()
    lines = "ready", "about to go", "leave for acme", "is blocked"
    assert [log.count(words) for words in lines] == [1] * 4, log


def test_the_log_spells_out_what_a_terminal_would_obey(folder):
    with (
        durable.connect(folder / "state") as client,
        running(*COMMAND, *WORKER, cwd=folder) as process,
    ):
        client.start("it", "refuse", "\x1b[31m\rvoil\xe0\x9b")
        until(lambda: client.status("it") == "rejected")
        process.terminate()
        log = process.stdout.read()
    assert "\nValueError: \\x1b[31m\\rvoil\xe0\\x9b\n" in log
    assert "\x1b" not in log


def test_a_pool_has_its_parents_interpreter_flags(folder):
    flags = ("-O", "-X", "utf8", "-W", "error::UserWarning")
    with (
        durable.connect(folder / "state") as client,
        running(sys.executable, *flags, *COMMAND[1:], *WORKER, "--processes=1", cwd=folder),
    ):
        client.start("it", "flags")
        assert client.result("it", timeout=60) == "1 1 ['error::UserWarning']"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--propagate=jobs:hook", "jobs:hook won't do: propagate must be a list of ContextVars"),
        ("--around-step=jobs:tenant", "jobs:tenant won't do: around_step must be"),
        ("--around-step=jobs:hok", "has no 'hok'"),
        ("--health-port={taken}", "give another --health-port"),
    ],
)
def test_a_bad_setting_stops_the_start_and_is_named(folder, option, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        option = option.format(taken=taken.getsockname()[1])
        with running(*COMMAND, *WORKER, option, cwd=folder) as process:
            output = process.stdout.read()
            assert process.wait() == 1
    assert message in output and "Traceback" not in output
    assert not (folder / "state").exists()


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match="no option 'concurency'; did you mean 'concurrency'"):
        check_settings("state", "jobs:functions", concurency=5)
