"""Talk to ``agent_service.py``, and kill it with -9 in the middle of a tool.

Run it with ``python docs/examples/agent_demo.py``. It needs ``trio-durable[examples]``.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from agent_stand_in import stand_in


@contextmanager
def service(directory: str, variables: dict[str, str]) -> Iterator[httpx.Client]:
    """Run the service until the block ends, and then kill it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [sys.executable, "-m", "uvicorn", "agent_service:app", "--fd", str(fd)]
        command += ["--app-dir", str(Path(__file__).resolve().parent), "--log-level", "warning"]
        process = subprocess.Popen(
            command, cwd=directory, env=os.environ | variables, pass_fds=[fd]
        )
    try:
        with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
            yield client
    finally:
        process.kill()
        print(f"\n[The service's exit status is {process.wait()}]")


def follow(client: httpx.Client, after: int) -> Iterator[dict[str, Any]]:
    """Show the ticket's progress as it comes."""
    query = {"question": "Please refund order-17.", "after": after}
    with client.stream("PUT", "/tickets/1", params=query) as response:
        for entry in map(json.loads, response.raise_for_status().iter_lines()):
            match entry["event"]:
                case "reply":
                    print("\nagent: ", end="")
                case "text":
                    print(entry["text"], end="", flush=True)
            yield entry


def main() -> None:
    with stand_in() as outside, tempfile.TemporaryDirectory() as directory:
        with service(directory, outside.environment()) as client:
            asked = next(entry for entry in follow(client, 0) if entry["event"] == "approval")
            print(f"\nsupervisor: I approve {asked['arguments']}", end="")
            url = f"/tickets/1/approvals/{asked['name']}"
            client.put(url, params={"approved": True}).raise_for_status()
            assert outside.refunding.wait(120)
        with service(directory, outside.environment()) as client:
            list(follow(client, asked["seq"]))
        print(f"Model calls: {outside.model_calls}")
        print(f"Refund requests: {len(outside.refund_keys)}, keys: {len(set(outside.refund_keys))}")


if __name__ == "__main__":
    main()
