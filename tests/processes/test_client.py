from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import trio_durable as durable
from tests import shop
from tests.programs import worker


def test_threads_share_a_client(location):
    def order(n):
        id = client.start(f"order-{n}", shop.approve if n % 2 else "approve")
        client.resolve(id, "approval", n % 3 == 0)
        return client.result(id)

    with worker(location, "tests.shop:functions"), durable.connect(location) as client:
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(order, range(40))) == [n % 3 == 0 for n in range(40)]
        assert client.result("order-0", timeout=0) is True
        client.send(client.start("pet", shop.adopt), "pet", shop.Cat("Tom"))
        assert client.result("pet") == "Cat"
        client.cancel(client.start("cancelled", shop.approve))
        with pytest.raises(durable.ExecutionCancelled):
            client.result("cancelled")
        with pytest.raises(ValueError, match="no stock"):
            client.result(client.start("failed", shop.fail, "no stock"))


def test_options_and_mistakes(tmp_path):
    with durable.connect(tmp_path) as client:
        client.with_options(delay=3600).start("later", shop.approve)
        assert client.status("later") == "suspended"
        with pytest.raises(TimeoutError):
            client.result("later", timeout=0)
        with pytest.raises(durable.NotFound):
            client.status("nobody")
        with pytest.raises(durable.SerializationError):
            client.start("wrong", shop.fail, 17)

        async def from_trio():
            client.status("later")

        with pytest.raises(RuntimeError, match="open_engine"):
            trio.run(from_trio)
    with pytest.raises(trio.ClosedResourceError):
        client.status("later")
    with pytest.raises(durable.StoreError), durable.connect(__file__):
        pass
