"""Real signals, sent to real processes."""

import random
import signal
import sys
from collections import Counter
from contextlib import ExitStack

import pytest
import trio

import trio_durable as durable
from tests.programs import line_with, running, until, worker

from . import flows

pytestmark = pytest.mark.slow

FUNCTIONS = "tests.processes.flows:functions"


def histories(store, ids):
    async def read():
        async with durable.open_engine(store) as engine:
            return {id: await (await engine.get(id)).history() for id in ids}

    return trio.run(read)


def test_fifty_kills_leave_one_history_and_rerun_only_what_was_in_flight(tmp_path, effects):
    store, chance, length = tmp_path / "store", random.Random(0), 300
    # It begins as a script and goes on as a module, by turns.
    launchers = [[flows.__file__], ["-m", flows.__name__]]
    recorded = set()
    for kill in range(51):
        before = len(effects())
        with running(sys.executable, *launchers[kill % 2], store, "it", "branches", length) as it:
            if kill == 50:
                assert "[300, 1300, 2300]" in line_with(it, "result")
            else:
                goal = before + chance.randint(4, 10)
                until(lambda goal=goal: len(effects()) >= goal)
                it.kill()
                assert it.wait() == -signal.SIGKILL
        assert recorded.isdisjoint(int(n) for _, _, n, _ in effects()[before:])
        history = histories(store, ["it"])["it"]
        recorded = {call.arguments["n"] for call in history if call.state == "resolved"}
    assert len(history) == len(recorded) == 3 * length
    assert len(effects()) <= 3 * length + 3 * 50


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("launcher", ["script", "worker"])
def test_a_signal_during_a_wait_runs_no_refund(tmp_path, effects, launcher, number):
    store = tmp_path / "store"
    with durable.connect(store) as client:
        client.start("it", flows.guarded)
        script = running(sys.executable, flows.__file__, store, "it", "guarded")
        with script if launcher == "script" else worker(store, FUNCTIONS) as process:
            until(effects)
            process.send_signal(number)
            assert (process.wait() == 0) == (launcher == "worker")
        assert client.status("it") in ("suspended", "queued", "running")
        assert "refund" not in str(effects())
        client.resolve("it", "go", "done")
        with worker(store, FUNCTIONS):
            assert client.result("it") == "done"
    assert str(effects()).count("refund") == 1


def assert_whole(store, ids, effects):
    """Each history is right, and no step began after its result was recorded."""
    found = histories(store, ids)
    for id, history in found.items():
        assert [call.result for call in history] == [1, 2, 3], id
    for _, id, n, began in effects():
        assert float(began) <= found[id][int(n)].ended_at.timestamp() + 0.05


def test_three_workers_are_killed_at_random_under_a_thousand_workflows(store, effects):
    chance, ids = random.Random(0), [f"w{n}" for n in range(1000)]
    with ExitStack() as stack:
        client = stack.enter_context(durable.connect(store))

        def start_worker():
            return stack.enter_context(worker(store, FUNCTIONS, "--concurrency=10"))

        workers = [start_worker() for _ in range(3)]
        for n, id in enumerate(ids):
            client.start(id, flows.chain, 3, 0.05)
            if n % 200 == 150:
                workers.pop(chance.randrange(3)).kill()
                workers.append(start_worker())
        assert {client.result(id) for id in ids} == {3}
    assert_whole(store, ids, effects)
    assert len({pid for pid, *_ in effects()}) > 3 and len(effects()) <= 3000 + 5 * 10


HOLD_THE_WRITE_LOCK = """
import sys, time, trio, trio_durable as durable
from tests.internals import runtime_of
from tests.processes import flows

def hold(txn):
    txn.put(b"half", b"written")
    print("holding", flush=True)
    time.sleep(600)

async def main():
    async with durable.open_engine(sys.argv[1], flows.functions) as engine:
        await engine.start("it", flows.wait_on_loop, sys.argv[2])
        await runtime_of(engine).batcher.write(hold)

trio.run(main)
"""


def test_a_worker_is_killed_while_it_holds_the_write_lock(tmp_path, effects):
    store, signal_file = tmp_path / "store", tmp_path / "go"
    with worker(store, FUNCTIONS) as survivor, durable.connect(store) as client:
        with running(sys.executable, "-c", HOLD_THE_WRITE_LOCK, store, signal_file) as holder:
            line_with(holder, "holding")
        signal_file.touch()
        assert client.result("it") == survivor.pid


def test_a_paused_worker_is_replaced_and_its_writes_are_refused(postgres_url, tmp_path, effects):
    store, signal_file = f"{postgres_url}&lease=1", tmp_path / "go"
    with durable.connect(store) as client, worker(store, FUNCTIONS) as paused:
        client.start("it", flows.wait_on_loop, str(signal_file))
        until(effects)
        paused.send_signal(signal.SIGSTOP)
        with worker(store, FUNCTIONS) as other:
            until(lambda: len(effects()) == 2)
            signal_file.touch()
            assert client.result("it") == other.pid
        paused.send_signal(signal.SIGCONT)
        client.start("next", flows.chain, 1)
        assert client.result("next") == 1 and client.result("it") == other.pid
    assert [call.result for call in histories(store, ["it"])["it"]] == [other.pid]


def test_long_steps_keep_their_lease(postgres_url, postgres_cluster, tmp_path, effects):
    store, signal_file = f"{postgres_url}&lease=1", tmp_path / "go"
    with durable.connect(store) as client, worker(store, FUNCTIONS) as first:
        steps = [flows.wait_in_thread, flows.wait_on_loop]
        ids = [client.start(step.name, step, str(signal_file)) for step in steps]
        until(lambda: len(effects()) == 2)
        with worker(store, FUNCTIONS):
            postgres_cluster.sql("SELECT pg_sleep(3)")  # Three leases, on the clock that counts.
            signal_file.touch()
            assert [client.result(id) for id in ids] == [first.pid] * 2
    assert len(effects()) == 2


@pytest.mark.parametrize("fault", ["restart", "lost answers"])
def test_workers_carry_on_through_database_faults(
    postgres_url, postgres_cluster, postgres_proxy, effects, fault
):
    route, ids = postgres_proxy.route(postgres_url), [f"w{n}" for n in range(150)]
    with (
        durable.connect(postgres_url) as client,
        worker(route, FUNCTIONS) as one,
        worker(route, FUNCTIONS) as other,
    ):
        for n, id in enumerate(ids):
            client.start(id, flows.chain, 3, 0.05)
            if fault == "restart" and n == 75:
                postgres_cluster.restart(crash=True)
            elif fault == "lost answers" and n % 20 == 10:
                postgres_proxy.cut_after_commit()
        assert {client.result(id) for id in ids} == {3}
        assert one.poll() is other.poll() is None
    assert_whole(postgres_url, ids, effects)
    assert len(effects()) == 450


def test_a_workflow_that_kills_its_process_is_blocked_alone(tmp_path, effects):
    store, ids = tmp_path / "store", [f"healthy-{n}" for n in range(5)]
    with durable.connect(store) as client:
        for id in ids:
            client.start(id, flows.chain, 3, 0.3)
        client.start("poison", flows.poison)
        with worker(store, FUNCTIONS, "--processes=1"):
            with pytest.raises(durable.Blocked, match="process"):
                client.result("poison")
            assert [client.result(id) for id in ids] == [3] * 5
        with worker(store, FUNCTIONS):
            assert Counter(map(client.status, ["poison", *ids])) == {"blocked": 1, "resolved": 5}
