"""Signals to a worker, to its forks and to the programs that its steps run."""

import contextlib
import os
import signal
import subprocess

import pytest
import trio

import trio_durable as durable
from tests.programs import COMMAND, ROOT, environment, line_with, running, until
from trio_durable._processes import supervisor

from .test_pool import is_gone

FUNCTIONS = "tests.processes.stubborn:functions"
either_kind = pytest.mark.parametrize("options", [[], ["--processes=1"]], ids=["alone", "pool"])


@contextlib.contextmanager
def worker_and_client(store, *options):
    """The worker leads a process group, as it does under a shell or a service manager."""
    with subprocess.Popen(
        [*COMMAND, "worker", FUNCTIONS, "--store", store, *options],
        cwd=ROOT,
        env=environment(),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            line_with(process, "ready")
            with durable.connect(store) as client:
                yield process, client
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


@either_kind
def test_a_steps_forks_have_ordinary_signals(tmp_path, options):
    expected = {
        "leave_a_pool": "left",
        "terminate_in_thread": [-signal.SIGTERM] * 5,
        "terminate_on_loop": [-signal.SIGTERM] * 5,
        "signals_of_a_fork": True,
    }
    with worker_and_client(tmp_path / "store", *options) as (process, client):
        for name, result in expected.items():
            client.start(name, name)
            assert client.result(name, timeout=60) == result
        process.terminate()
        assert process.wait() == 0
        assert "ended with status" not in process.stdout.read()


@pytest.mark.slow
@either_kind
def test_a_worker_exits_while_steps_wait_on_executors(tmp_path, effects, options):
    with worker_and_client(tmp_path / "store", "--grace=0.1", *options) as (process, client):
        for name in ("wait_on_threads", "wait_on_processes"):
            client.start(name, name)
        until(lambda: len(effects()) == 2)
        process.terminate()
        assert process.wait(60) == 0
        assert client.status("wait_on_threads") == client.status("wait_on_processes") == "queued"
        until(lambda: all(is_gone(int(pid)) for pid, _ in effects()))
        assert "without waiting for threads" in process.stdout.read()


@pytest.mark.slow
def test_a_pool_leaves_no_program_of_a_step_that_it_cut_short(tmp_path, effects):
    with worker_and_client(tmp_path / "store", "--grace=0", "--processes=1") as (process, client):
        client.start("it", "program_in_thread")
        until(effects)
        process.terminate()
        assert process.wait(60) == 0
        until(lambda: is_gone(int(effects()[0][0])))


@pytest.mark.slow
def test_a_worker_exits_while_a_step_blocks_its_loop(tmp_path, effects):
    with worker_and_client(tmp_path / "store", "--grace=0") as (process, client):
        client.start("it", "block_the_loop")
        until(effects)
        process.terminate()
        assert process.wait(60) == 1
        assert "still busy 5 s after the signal" in process.stdout.read()


def test_a_worker_that_holds_the_gil_follows_its_killed_parent(tmp_path, effects):
    with worker_and_client(tmp_path / "store", "--processes=1") as (process, client):
        client.start("it", "hold_the_gil")
        [[pid, _]] = until(effects)
        process.kill()
        until(lambda: is_gone(int(pid)))


async def test_a_worker_that_will_not_stop_is_killed(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "EXIT_SECONDS", 0)
    async with durable.open_worker_pool(tmp_path / "store", FUNCTIONS, size=1, grace=0) as pool:
        os.kill(pid := pool.pids[0], signal.SIGSTOP)
    assert is_gone(pid) and f"worker {pid} has not stopped in 1 s; killing it" in caplog.text


async def test_a_start_that_hangs_is_logged_and_given_up(tmp_path, monkeypatch, caplog):
    (tmp_path / "hangs.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(supervisor, "SLOW_SECONDS", 0.1)
    monkeypatch.setattr(supervisor, "START_LIMIT_SECONDS", 1)
    with pytest.raises(ImportError, match="had not started after 1 s"):
        async with durable.open_worker_pool(tmp_path / "store", "hangs:functions", size=1):
            await trio.sleep_forever()
    assert "is still importing its module" in caplog.text


def test_a_pool_can_be_stopped_while_it_starts(tmp_path):
    (tmp_path / "hangs.py").write_text("import time; print('in', flush=True); time.sleep(600)")
    command = (*COMMAND, "worker", "hangs:functions", "--store=store", "--processes=1")
    with running(*command, cwd=tmp_path) as process:
        line_with(process, "in")
        process.terminate()
        assert process.wait(60) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_signal_to_the_group_fails_no_step_that_runs_a_program(store, effects, number):
    names = ("program_on_loop", "program_in_thread", "program_with_own_error")
    with worker_and_client(store, "--grace=1m") as (process, client):
        for name in names:
            client.start(name, name)
        until(lambda: len(effects()) == len(names))
        os.killpg(process.pid, number)
        assert process.wait(60) == 0
        assert [client.status(name) for name in names] == ["queued"] * len(names)


def test_a_signal_to_every_process_of_a_pool_fails_no_step(tmp_path, effects):
    """A service manager signals them all, whatever their groups."""
    with worker_and_client(tmp_path / "store", "--processes=1") as (process, client):
        client.start("it", "program_on_loop")
        [[program, _]] = until(effects)
        os.killpg(os.getpgid(int(program)), signal.SIGTERM)
        process.terminate()
        assert process.wait(60) == 0
        assert client.status("it") == "queued"


def test_a_program_that_is_signalled_alone_fails_its_step(tmp_path, effects):
    with worker_and_client(tmp_path / "store") as (_, client):
        client.start("it", "program_on_loop")
        os.kill(int(until(effects)[0][0]), signal.SIGTERM)
        with pytest.raises(subprocess.CalledProcessError):
            client.result("it", timeout=60)
