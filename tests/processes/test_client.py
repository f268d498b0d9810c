import asyncio
import inspect
import signal
import threading
import typing
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import trio_durable as durable
from tests import shop
from tests.programs import worker
from trio_durable import aio
from trio_durable._api.starts import StartKeywords
from trio_durable._lazy import Lazy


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
        for _ in range(2):
            client.with_options(key="once").send("later", "numbers", 1)
        assert client.describe("later").unread == {"numbers": [1]}
        with pytest.raises(TimeoutError):
            client.result("later", timeout=0)
        with pytest.raises(TypeError, match="no option 'dealy'"):
            client.with_options(dealy=1)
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


def public(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


def test_it_has_every_call_of_the_engine_and_the_handle():
    calls = public(durable.Engine) | public(durable.Handle) - {"id"}
    assert public(durable.Client) - {"with_options"} == calls
    for name in public(durable.Engine):
        ours, theirs = (
            [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]
            for method in (getattr(durable.Client, name), getattr(durable.Engine, name))
        )
        assert ours == theirs, name


def test_it_has_every_option_that_the_engine_chains():
    chained = set()
    for name in public(durable.Engine):
        returns = typing.get_type_hints(getattr(durable.Engine, name))["return"]
        if issubclass(builder := typing.get_origin(returns) or returns, Lazy):
            chained |= public(builder) - public(Lazy)
    options = inspect.signature(durable.Client.with_options).parameters
    assert {*options, *StartKeywords.__annotations__} - {"self", "wait", "start"} == chained


def test_looking_and_steering(location):
    with worker(location, "tests.shop:functions"), durable.connect(location) as client:
        client.with_options(tags={"team": "blue"}).run("count", shop.count, 3)
        assert client.get("count") == "count" and client.health().ok
        assert client.describe("count").status == "resolved"
        calls = list(client.history("count"))
        assert len(calls) == 3
        assert [each.id for each in client.executions(tags={"team": "blue"})] == ["count"]
        assert client.fork("count", "again", before=calls[1].id) == "again"
        client.result("again")
        client.terminate(client.start("waiting", shop.approve))
        assert [each.id for each in client.executions(status="resolved")] == ["count", "again"]
        assert client.purge(older_than=0) == 3
        client.with_options(timezone="Asia/Tokyo", delay=5).schedule("yearly", "@yearly", "approve")
        client.pause_schedule("yearly")
        assert [(each.name, each.paused) for each in client.schedules()] == [("yearly", True)]
        client.resolve(id := client.trigger("yearly"), "approval", True)
        assert client.run(id, shop.approve) is True
        client.unschedule("yearly")
        with pytest.raises(ValueError, match="time zone"):
            client.with_options(timezone="Mars").schedule("yearly", "@yearly", "approve")


@durable.function
async def shelter(ctx: durable.Context) -> int:
    cats = [await ctx.receive("cat", shop.Cat)]

    async def adopt() -> shop.Cat:
        return cats.pop()

    await ctx.set_state("first", cats[0].name)
    async with ctx.serve(adopt):
        await ctx.promise("close", None)
    return len(cats)


functions = [shelter]


def test_talking_to_an_execution(tmp_path):
    with worker(tmp_path, f"{__name__}:functions"), durable.connect(tmp_path) as client:
        for name in ("Tom", "Tib"):
            bringing = client.with_options(reuse=True, with_message=("cat", shop.Cat(name)))
            bringing.start("shelter", shelter)
            asking = client.with_options(returns=shop.Cat, key=name)
            assert [asking.ask("shelter", "adopt") for _ in range(2)] == [shop.Cat(name)] * 2
            assert client.state("shelter") == {"first": name}
            client.resolve("shelter", "close", None)
            assert client.result("shelter") == 0
        with pytest.raises(TypeError, match="topic, value"):
            client.with_options(with_message="cat")


def test_iterators_cross_pages(tmp_path):
    ids = [f"{n:03}" for n in range(450)]
    with durable.connect(tmp_path) as client:
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(lambda id: client.start(id, "approve"), ids))
        assert sorted(each.id for each in client.executions()) == ids


@durable.function
async def announce(ctx: durable.Context) -> None:
    await ctx.publish("ready")


def test_a_wait_can_be_given_up_and_taken_up_again(tmp_path):
    async def work():
        async with durable.open_engine(tmp_path, [announce]) as engine:
            await engine.run("one", announce)

    with durable.connect(tmp_path) as client:
        client.start("one", announce)
        with pytest.raises(TimeoutError):
            client.with_options(wait=0.01).run("one", announce)
        entries = client.with_options(wait=0.2).subscribe("one")
        with pytest.raises(TimeoutError):
            next(entries)
        trio.run(work)
        assert [entry.value for entry in entries] == ["ready"]


def test_an_interrupted_call_leaves_the_client_working(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGUSR1, interrupt)
    with durable.connect(tmp_path) as client:
        client.start("one", shop.approve)
        main = threading.get_ident()
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.pthread_kill, [main, signal.SIGUSR1]).start()
            client.result("one")
        assert client.status("one") == "queued"
    signal.signal(signal.SIGUSR1, previous)


def test_it_is_refused_on_a_running_asyncio_loop(tmp_path):
    async def main():
        async with aio.open_engine(tmp_path):
            for call in (lambda: client.start("two", shop.approve), lambda: next(listing)):
                with pytest.raises(RuntimeError, match=r"aio\.open_engine"):
                    call()
            assert await asyncio.to_thread(client.status, "one") == "queued"

    with durable.connect(tmp_path) as client:
        client.start("one", shop.approve)
        listing = client.executions()
        asyncio.run(main())
        assert [each.id for each in listing] == ["one"]


@durable.function
async def stray() -> shop.Cat:
    return shop.Cat("Tom")


def test_a_result_is_typed_even_if_it_is_asked_for_before_a_worker_has_begun(tmp_path):
    async def work():
        async with durable.open_engine(tmp_path, [stray]) as engine:
            await (await engine.get("cat")).result()

    with durable.connect(tmp_path, [stray]) as client:
        client.start("cat", "stray")
        (late := threading.Timer(0.2, trio.run, [work])).start()
        assert [client.result("cat") for _ in range(2)] == [shop.Cat("Tom")] * 2
        late.join()
