"""How the docs' snippets run. A Python one that begins with "# NAME.py" is saved as that file."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from sybil.evaluators.python import PythonEvaluator
from sybil.parsers.myst import CodeBlockParser

_run_python = PythonEvaluator()


def python(example):
    if name := re.match(r"# (\w+\.py)\n", example.parsed):
        Path(name[1]).write_text(example.parsed)
    else:
        _run_python(example)


def console(example):
    """Run the lines that begin with "$". The others must come out in order; "..." is anything."""
    lines = example.parsed.splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    log = Path("console.log")
    with (
        log.open("w") as output,
        subprocess.Popen(
            ["bash", "-ec", script],
            env={**os.environ, "PATH": path},
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as shell,
    ):
        try:
            assert shell.wait(120) == 0, log.read_text()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    pieces = [piece for line in lines if not line.startswith("$ ") for piece in line.split("...")]
    printed = rest = log.read_text()
    for piece in filter(None, map(str.strip, pieces)):
        _, found, rest = rest.partition(piece)
        assert found, f"{piece!r} is not in its place in:\n{printed}"


PARSERS = [CodeBlockParser("python", python), CodeBlockParser("console", console)]
