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
        text = {"type": "output_text", "text": "Cold.", "annotations": []}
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
    content = [{"type": "text", "text": "Cold."}]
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


ANSWERS = {"completions": chat_completion, "responses": response, "messages": message}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        body = json.dumps(ANSWERS[self.path.partition("?")[0].rpartition("/")[2]](request))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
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
