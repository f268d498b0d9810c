"""A server on loopback that stands in for OpenAI's API and a shop, so that examples run offline.

No language model runs here. It asks for the tool ``refund``, and then repeats what that said.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


class StandIn(ThreadingHTTPServer):
    """It counts what it is asked, and never answers the first request for a refund."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model_calls = 0
        self.refund_keys: list[str] = []
        self.refunding = threading.Event()

    def environment(self) -> dict[str, str]:
        """The variables that point a program at it."""
        return {
            "MODEL": "openai-chat:stand-in",
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": "unused",
            "SHOP_URL": self.url,
            "PYDANTIC_AI_NO_VERSION_CHECK": "1",
            "no_proxy": "127.0.0.1",
        }


class Handler(BaseHTTPRequestHandler):
    server: StandIn

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/refund":
            self.refund(request["order"])
        else:
            self.complete(request)

    def refund(self, order: str) -> None:
        self.server.refund_keys.append(self.headers["idempotency-key"])
        if not self.server.refunding.is_set():
            self.server.refunding.set()
            self.rfile.read()  # Until the caller has gone.
            return
        self.reply("text/plain", f"{order} is refunded")

    def complete(self, request: dict[str, Any]) -> None:
        self.server.model_calls += 1
        heard, calls = request["messages"][-1], None
        if heard["role"] == "tool":
            text = f"Here is the outcome: {heard['content']}"
        else:
            text, order = "I will ask for a refund.", heard["content"].split()[-1].strip(".?")
            function = {"name": "refund", "arguments": json.dumps({"order": order})}
            calls = [{"index": 0, "id": "call-1", "type": "function", "function": function}]
        end = "tool_calls" if calls else "stop"

        def answer(kind: str, **choice: object) -> str:
            common = {"id": "reply", "created": 1, "model": request["model"]}
            return json.dumps({**common, "object": kind, "choices": [{"index": 0, **choice}]})

        if not request.get("stream"):
            message = {"role": "assistant", "content": text, "tool_calls": calls}
            self.reply(
                "application/json", answer("chat.completion", message=message, finish_reason=end)
            )
            return
        kind = "chat.completion.chunk"
        chunks = [answer(kind, delta={"content": f"{word} "}) for word in text.split()]
        chunks += [answer(kind, delta={"tool_calls": calls}, finish_reason=end), "[DONE]"]
        self.reply("text/event-stream", "".join(f"data: {chunk}\n\n" for chunk in chunks))

    def reply(self, content_type: str, text: str) -> None:
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args: Any) -> None:
        pass


@contextmanager
def stand_in() -> Iterator[StandIn]:
    """Serve until the block ends."""
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
