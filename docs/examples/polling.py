"""Polling that pauses while its owner is hidden and stops when the owner goes.

Run it with ``python docs/examples/polling.py``.
"""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable

import trio

from trio_durable.scheduling import open_slot


async def status_panel(
    refresh: Callable[[], Awaitable[None]], visibility: AsyncIterable[bool], interval: float
) -> None:
    """Refresh every ``interval`` seconds while visible, until ``visibility`` ends."""

    async def poll() -> None:
        while True:
            await refresh()
            await trio.sleep(interval)

    async with open_slot(poll, autostart=True) as poller:
        async for visible in visibility:
            if not visible:
                poller.pause()
            elif poller.error is not None:
                print(f"restarting after {poller.error!r}")
                poller.start()
            else:
                poller.resume()


async def user() -> AsyncIterator[bool]:
    for visible in (True, False, True):
        print("shown" if visible else "hidden")
        yield visible
        await trio.sleep(0.5)
    print("closed")


async def main() -> None:
    async def refresh() -> None:
        print("polled")

    await status_panel(refresh, user(), interval=0.2)


if __name__ == "__main__":
    trio.run(main)
