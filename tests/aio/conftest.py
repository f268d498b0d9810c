import asyncio
import functools

import pytest
import uvloop

from trio_durable import aio


@pytest.fixture(params=["asyncio", "uvloop", "second engine"])
def on_asyncio(request, tmp_path):
    """A decorator that runs an async function at once, in each way that an engine is hosted."""

    async def beside_another_engine(main):
        async with aio.open_engine(tmp_path / "first"):
            await main()

    def run(main):
        if request.param == "second engine":
            main = functools.partial(beside_another_engine, main)
        factory = uvloop.new_event_loop if request.param == "uvloop" else None
        with asyncio.Runner(loop_factory=factory, debug=True) as runner:
            runner.run(main())

    return run
