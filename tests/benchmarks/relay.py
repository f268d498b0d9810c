"""``python -m tests.benchmarks.relay PORT SECONDS`` puts a port of this machine further away."""

import asyncio
import collections
import selectors
import sys


class End(asyncio.Protocol):
    """One of the relay's two connections. What it receives leaves by the other, after a delay."""

    def __init__(self, delay, other=None):
        self.delay, self.other = delay, other
        self.under_way = collections.deque()

    def connection_made(self, transport):
        self.transport = transport
        if self.other is None:
            transport.pause_reading()
            self.connecting = asyncio.create_task(self.connect())

    async def connect(self):
        self.other, loop = End(0, self), asyncio.get_running_loop()
        await loop.create_connection(lambda: self.other, "127.0.0.1", int(sys.argv[1]))
        self.transport.resume_reading()

    def data_received(self, data):
        if not self.delay:
            self.other.transport.write(data)
            return
        self.under_way.append(data)
        asyncio.get_running_loop().call_later(self.delay, self.pass_on)

    def pass_on(self):
        self.other.transport.write(self.under_way.popleft())

    def connection_lost(self, error):
        asyncio.get_running_loop().call_later(2 * self.delay, self.other.transport.close)


async def main():
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: End(float(sys.argv[2])), "127.0.0.1", 0)
    print("port", server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    # epoll would round each delay up to a whole millisecond.
    asyncio.SelectorEventLoop(selectors.SelectSelector()).run_until_complete(main())
