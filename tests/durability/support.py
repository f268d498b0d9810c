import trio


async def eventually(condition):
    """Poll what a thread or a server will change. The limit is there to end a hang."""
    with trio.fail_after(90):
        while not condition():
            await trio.sleep(0.01)
