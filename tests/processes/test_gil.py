import trio_durable as durable
from tests.programs import until, worker

FUNCTIONS = "tests.processes.flows:functions"


def test_a_step_that_holds_the_gil_for_a_lease_runs_twice(postgres_url, tmp_path, effects):
    store, pipe = f"{postgres_url}&lease=1", tmp_path / "pipe"
    with worker(store, FUNCTIONS) as first, durable.connect(store) as client:
        client.start("it", "hold_the_gil_once", str(pipe))
        until(pipe.exists)
        with worker(store, FUNCTIONS) as second:
            assert client.result("it", timeout=90) == second.pid
        pipe.write_bytes(b"")
        first.terminate()
        assert first.wait(60) == 0
        assert client.result("it") == second.pid
    assert [int(pid) for pid, _ in effects()] == [first.pid, second.pid]
