"""Looking and then writing in one commit, for actions that depend on what was seen."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import trio

from .._api.engine import Engine, runtime_of
from .._errors import DurableError
from .._portal import call_in_trio
from .._stores.interface import Transaction

T = TypeVar("T")


async def transact(engine: Engine, id: str, change: Callable[[Transaction], T]) -> T:
    """Make a change to one execution, from trio or asyncio."""
    batcher = runtime_of(engine).batcher
    return await call_in_trio(batcher.token, lambda: batcher.write(change, id))


async def transact_each(
    engine: Engine, ids: Sequence[str], change: Callable[[Transaction, str], T]
) -> dict[str, T | DurableError]:
    """Make a change for each id, in as few commits as may be. One's failure stays its own."""
    batcher = runtime_of(engine).batcher
    results: dict[str, T | DurableError] = {}

    async def one(id: str) -> None:
        try:
            results[id] = await batcher.write(lambda txn: change(txn, id), id)
        except DurableError as error:
            results[id] = error

    async def each() -> None:
        batcher.check_open()
        async with trio.open_nursery() as nursery:
            for id in ids:
                nursery.start_soon(one, id)

    await call_in_trio(batcher.token, each)
    return {id: results[id] for id in ids}
