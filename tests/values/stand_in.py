"""A loopback server that answers as the OpenAI and Anthropic services do.

It asks for the weather tool once, and answers in words when it has been given a result.
"""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ARGUMENTS = {"city": "Oslo"}


def chat_completion(request):
    message = {"role": "assistant", "content": "Cold."}
    if "response_format" in request:
        message["content"] = json.dumps(ARGUMENTS)
    elif request["messages"][-1]["role"] != "tool":
        function = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
        calls = [{"id": "call_1", "type": "function", "function": function}]
        message |= {"content": None, "tool_calls": calls}
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}
    usage["prompt_tokens_details"] = {"cached_tokens": 1, "text_tokens": 8}
    answer = {
        "id": "chat_1",
        "object": "chat.completion",
        "created": 1_900_000_000,
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": usage,
        "newer_than_the_client": {"a": [1]},
    }
    if request["model"] == "careless":
        answer["choices"][0]["finish_reason"] = "eos"
        del answer["created"]
    return answer


def response(request):
    item = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "weather"}
    item |= {"arguments": json.dumps(ARGUMENTS), "status": "completed"}
    if request["input"][-1].get("type") == "function_call_output":
        words = json.dumps(ARGUMENTS) if "text" in request else "Cold."
        text = {"type": "output_text", "text": words, "annotations": []}
        item = {"type": "message", "id": "m_1", "role": "assistant", "status": "completed"}
        item["content"] = [text]
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 1_900_000_000,
        "model": request["model"],
        "output": [{"type": "reasoning", "id": "rs_1", "summary": []}, item],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def message(request):
    words = json.dumps(ARGUMENTS) if "output_config" in request else "Cold."
    content = [{"type": "text", "text": words}]
    if len(request["messages"]) == 1:
        content = [
            {"type": "thinking", "thinking": "Ask.", "signature": "c2ln"},
            {"type": "text", "text": "One moment."},
            {"type": "tool_use", "id": "tool_1", "name": "weather", "input": ARGUMENTS},
        ]
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": content,
        "stop_reason": "end_turn" if len(content) == 1 else "tool_use",
        "usage": {"input_tokens": 9, "output_tokens": 2},
    }


def chat_chunks(answer):
    [choice] = answer["choices"]
    delta = choice["message"]
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": 0, **calls[0]}]
    chunk = answer | {"object": "chat.completion.chunk"}
    yield chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}


def response_events(answer):
    yield {"type": "response.created", "sequence_number": 0, "response": answer | {"output": []}}
    yield {"type": "response.completed", "sequence_number": 1, "response": answer}


def message_events(answer):
    yield {"type": "message_start", "message": answer | {"content": [], "stop_reason": None}}
    for index, block in enumerate(answer["content"]):
        if block["type"] == "tool_use":
            empty = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            kind = block["type"]
            empty, delta = {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": answer["stop_reason"]}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 2}}
    yield {"type": "message_stop"}


# For each route: its answer, and that answer as a stream of events.
ROUTES = {
    "completions": (chat_completion, chat_chunks),
    "responses": (response, response_events),
    "messages": (message, message_events),
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        answer, events = ROUTES[self.path.partition("?")[0].rpartition("/")[2]]
        kind, body = "application/json", json.dumps(answer(request))
        if request.get("stream"):
            kind = "text/event-stream"
            body = "".join(
                f"event: {event.get('type', 'message')}\ndata: {json.dumps(event)}\n\n"
                for event in events(answer(request))
            )
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("x-request-id", "req_1")
        self.send_header("request-id", "req_1")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
