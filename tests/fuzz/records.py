"""Fuzz the decoding of records, and what is done with them next.

Needs atheris: ``python -m tests.fuzz.records -max_total_time=60``. An input is a journal chunk, a
record of another kind, or an exported history, which is also replayed.
"""

import contextlib
import pathlib
import sys
import tempfile

if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["trio_durable"]):
        import trio_durable.testing  # noqa: F401

import msgspec
import trio
import trio.testing

from tests import shop
from trio_durable import DurableError
from trio_durable._inspect.history import fold
from trio_durable._inspect.views import execution_info
from trio_durable._operator.text import jsonable
from trio_durable._records import items
from trio_durable._records.deltas import Deltas
from trio_durable._records.execution import decode_execution, encode_record
from trio_durable._records.items import decode_schedule, decode_worker_profile
from trio_durable._records.journal import decode_failure
from trio_durable.testing import open_test_engine, replay

READERS = [
    lambda data: jsonable(fold(enumerate(Deltas().replay([data])), finished=False)),
    lambda data: jsonable(execution_info(decode_execution(data))),
    lambda data: trio.run(replay, shop.functions, data),
    items.decode_signal,
    decode_schedule,
    decode_worker_profile,
    decode_failure,
    items.decode_saved_call,
    items.decode_limiter,
    items.decode_stream_item,
    items.decode_named_value,
    items.decode_held_inputs,
    items.decode_receipt,
    items.decode_late_reply,
    items.decode_request,
]


def check(data):
    if data:
        reader = data[0] % len(READERS)
        # The store turns whatever a read of a record raises into a StoreError. A replay is bare.
        refusals = () if reader == 2 else (msgspec.DecodeError, ValueError, OverflowError)
        with contextlib.suppress(DurableError, *refusals):
            READERS[reader](data[1:])


async def samples():
    found = []
    async with open_test_engine(shop.functions) as engine:
        await shop.fill(engine)
        async for each in engine.executions():
            history = await (await engine.get(each.id)).history()
            found += [
                b"\0" + encode_record(history._journal),
                b"\1" + encode_record(history._execution),
                b"\2" + history.export().encode(),
            ]
        for _, value in await engine._batcher.read(lambda reader: reader.scan(b"")):
            found += [bytes([reader]) + value for reader in range(3, len(READERS))]
    return found


def main():
    clock = trio.testing.MockClock(autojump_threshold=0)
    with tempfile.TemporaryDirectory() as corpus:
        for index, sample in enumerate(trio.run(samples, clock=clock)):
            pathlib.Path(corpus, str(index)).write_bytes(sample)
        options = [
            "-timeout=10",
            "-rss_limit_mb=1000",
            f"-artifact_prefix={tempfile.gettempdir()}/",
        ]
        atheris.Setup([sys.argv[0], *options, *sys.argv[1:], corpus], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
