import asyncio
import sys
from collections import Counter
from contextlib import suppress

import psycopg
import pytest
import trio
from opentelemetry import propagate, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

import trio_durable as durable
from tests import shop
from tests.programs import running
from tests.world import crash
from trio_durable import aio, otel
from trio_durable.scheduling import open_scheduler


@pytest.fixture(autouse=True)
def uninstrumented():
    yield
    otel.uninstrument()


def traced(**options):
    provider, exporter = TracerProvider(**options), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    otel.instrument(tracer_provider=provider)
    return provider, exporter


@durable.function
async def query(info: durable.Info) -> None:
    info.dependency(TracerProvider).get_tracer("application").start_span("SELECT").end()


@durable.function
async def order(ctx: durable.Context) -> None:
    await ctx.run(query)
    await ctx.now()
    await ctx.sleep(3600)
    with suppress(ValueError):
        await ctx.rpc(shop.fail, "no stock")


async def test_one_trace_across_a_crash_a_suspension_and_rpc(world):
    provider, exporter = traced()
    async with world.engine([order, shop.fail], dependencies=[provider]) as engine:
        await engine.start("one", order)
        await trio.sleep(1)
        crash(engine)
    async with world.engine([order, shop.fail], linger=0) as engine:
        await engine.run("one", order)

    spans = exporter.get_finished_spans()
    assert tree(exporter) == [
        ("SELECT", "step query"),
        ("execution fail", "rpc fail"),
        ("execution order", None),
        ("rpc fail", "execution order"),
        ("sleep sleep", "execution order"),
        ("step fail", "execution fail"),
        ("step query", "execution order"),
        ("value now", "execution order"),
    ]
    by_name = {span.name: span for span in spans}
    slept = by_name["sleep sleep"]
    assert (slept.end_time - slept.start_time) / 1e9 == pytest.approx(3600)
    assert by_name["rpc fail"].status.description == "ValueError: no stock"


def tree(exporter):
    """Each span's name with its parent's, for spans that must all be of one trace."""
    spans = exporter.get_finished_spans()
    assert len({span.context.trace_id for span in spans}) == 1
    names = {span.context.span_id: span.name for span in spans}
    return sorted((span.name, span.parent and names[span.parent.span_id]) for span in spans)


@durable.function
async def pack(ctx: durable.Context) -> None:
    async def plain_branch():
        await ctx.run(query)

    await ctx.sleep(3600)
    async with ctx.open_nursery() as nursery:
        nursery.start_soon(plain_branch)


@durable.function
async def fulfil(ctx: durable.Context) -> None:
    await ctx.run(pack)
    with suppress(ValueError):
        await ctx.rpc(shop.fail, "no stock")


@durable.function
async def nested(ctx: durable.Context) -> None:
    await ctx.gather(ctx.run(fulfil), ctx.now())


async def test_a_trace_joins_its_request_and_nests_by_sub_workflow_across_a_crash(world):
    provider, exporter = traced()
    async with world.engine([nested, shop.fail]) as engine:
        with provider.get_tracer("application").start_as_current_span("POST /orders"):
            await engine.start("one", nested)
        await trio.sleep(1)
        crash(engine)
    async with world.engine([nested, shop.fail], dependencies=[provider], linger=0) as engine:
        await engine.run("one", nested)
    assert tree(exporter) == [
        ("POST /orders", None),
        ("SELECT", "step query"),
        ("execution fail", "rpc fail"),
        ("execution nested", "POST /orders"),
        ("rpc fail", "workflow fulfil"),
        ("sleep sleep", "workflow pack"),
        ("step fail", "execution fail"),
        ("step query", "workflow pack"),
        ("value now", "execution nested"),
        ("workflow fulfil", "execution nested"),
        ("workflow pack", "workflow fulfil"),
    ]


@durable.function
async def desk(ctx: durable.Context) -> None:
    async def enquire() -> None:
        await ctx.run(query)

    async with ctx.serve(enquire):
        await ctx.promise("close", None)


async def test_a_handlers_calls_nest_in_its_span(world):
    provider, exporter = traced()
    async with world.engine([desk], dependencies=[provider]) as engine:
        handle = await engine.start("one", desk)
        await engine.ask("one", "enquire")
        await engine.resolve("one", "close", None)
        await handle.result()
    assert ("step query", "handler enquire") in tree(exporter)


@pytest.mark.parametrize("door", ["aio", "client"])
def test_starts_from_asyncio_and_the_client_join_too(door, tmp_path):
    provider, exporter = traced()
    request = provider.get_tracer("application").start_as_current_span("request")

    async def main():
        async with aio.open_engine(tmp_path, [query], dependencies=[provider]) as engine:
            if door == "aio":
                with request:
                    await engine.start("one", query)
            await engine.run("one", query)

    if door == "client":
        with durable.connect(tmp_path) as client, request:
            client.start("one", query)
    asyncio.run(main())
    assert tree(exporter) == [
        ("SELECT", "step query"),
        ("execution query", "request"),
        ("request", None),
        ("step query", "execution query"),
    ]


@pytest.mark.parametrize(("flags", "count"), [("00", 0), ("01", 3)])
async def test_a_remote_request_decides_sampling_and_keeps_its_state(world, flags, count):
    _, exporter = traced(sampler=ParentBasedTraceIdRatio(1 - int(flags)))
    headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-{flags}", "tracestate": "vendor=7"}
    async with world.engine([shop.count]) as engine:
        with trace.use_span(trace.get_current_span(propagate.extract(headers))):
            await engine.run("one", shop.count, 2)
    contexts = [span.context for span in exporter.get_finished_spans()]
    seen = [(f"{each.trace_id:x}", dict(each.trace_state)) for each in contexts]
    assert seen == [("a" * 32, {"vendor": "7"})] * count


LATE_PROVIDER = """
import sys, trio, trio_durable as durable
from opentelemetry import trace
from tests import shop
from tests.operations.test_otel import traced, tree
from trio_durable import otel

provider, exporter = traced()
otel.instrument()

async def main():
    async with durable.open_engine(sys.argv[1], [shop.count]) as engine:
        await engine.run("before", shop.count, 1)
        trace.set_tracer_provider(provider)
        await engine.run("after", shop.count, 1)

trio.run(main)
print([parent for _, parent in tree(exporter)])
"""


def test_a_global_provider_may_be_set_after_the_engine_opens(tmp_path):
    with running(sys.executable, "-c", LATE_PROVIDER, tmp_path) as process:
        assert process.stdout.read() == "[None, 'execution count']\n"


async def test_sampling_keeps_or_drops_whole_traces(world):
    _, exporter = traced(sampler=ParentBasedTraceIdRatio(0.5))
    async with world.engine([shop.count]) as engine:
        for i in range(40):
            await engine.run(str(i), shop.count, 2)
    sizes = Counter(span.context.trace_id for span in exporter.get_finished_spans())
    assert set(sizes.values()) == {3} and len(sizes) < 40


async def test_metrics(world):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader])
    otel.instrument(meter_provider=provider)
    async with open_scheduler(tracer=otel.scheduler_tracer(provider)) as scheduler:
        await scheduler.run(trio.sleep, 1, priority=8)
    async with world.engine([shop.count]) as engine:
        await engine.run("one", shop.count, 3)
        await engine.start("two", shop.count, 3).target("nobody")
        [resource] = (await trio.to_thread.run_sync(reader.get_metrics_data)).resource_metrics
    points = {m.name: m.data.data_points for s in resource.scope_metrics for m in s.metrics}
    depth = {p.attributes["durable.status"]: p.value for p in points["durable.executions"]}
    assert (depth["queued"], depth["resolved"]) == (1, 1)
    assert points["durable.step.duration"][0].count == 3
    assert points["durable.commit.size"][0].count >= 4
    assert points["durable.scheduler.wait"][0].attributes == {"durable.priority": 8}


def stored_counts(reader):
    data = reader.get_metrics_data()
    return {
        point.attributes["durable.status"]: point.value
        for resource in (data.resource_metrics if data else ())
        for scope in resource.scope_metrics
        for metric in scope.metrics
        if metric.name == "durable.executions"
        for point in metric.data.data_points
    }


async def test_a_stalled_database_holds_up_neither_engines_nor_collection(postgres_url, tmp_path):
    reader = InMemoryMetricReader()
    otel.instrument(meter_provider=MeterProvider([reader]))
    server, _, schema = postgres_url.partition("?schema=")
    waiters = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = %s::regclass"
    async with durable.open_engine(postgres_url) as engine:
        await engine.start("one", shop.count, 1)
        with psycopg.connect(server) as admin:
            admin.execute(f"LOCK {schema}.writers")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.to_thread.run_sync, stored_counts, reader)
                while not admin.execute(waiters, [f"{schema}.writers"]).fetchone()[0]:
                    await trio.sleep(0.01)
                async with durable.open_engine(tmp_path):
                    pass
            assert stored_counts(reader) == {}
            # The one query is still stalled, so nothing above waited for it to end.
            assert admin.execute(waiters, [f"{schema}.writers"]).fetchone() == (1,)
        while not (counts := await trio.to_thread.run_sync(stored_counts, reader)):
            await trio.sleep(0.01)
        assert counts["queued"] == 1


async def test_without_it_the_log_tells_of_retries_blocks_and_recoveries(world, caplog):
    async with world.engine(shop.functions) as engine:
        await engine.start("order", shop.checkout, "kettle")
        await engine.start("nap", shop.careless)
        await trio.sleep(1)
        crash(engine)
    async with world.engine(shop.functions):
        pass
    for news in ("attempt 1 of step 'charge' failed", "'nap' is blocked", "recovering 1 exec"):
        assert news in caplog.text


async def test_a_span_has_the_error_of_what_a_def_step_gives_to_await(tmp_path):
    async def later():
        raise ValueError("no stock")

    @durable.function(name="gives")
    def gives():
        return later()

    _, exporter = traced()
    async with durable.open_engine(tmp_path, [gives]) as engine:
        with pytest.raises(ValueError):
            await engine.run("one", gives)
    spans = [span for span in exporter.get_finished_spans() if span.name == "step gives"]
    assert spans[-1].status.description == "ValueError: no stock"
