import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import ROOT

USAGE = Path(__file__).with_name("usage.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda command: command[0],
)
def test_a_transaction_and_the_outbox_have_exact_types(command):
    lines = enumerate(USAGE.read_text().splitlines(), 1)
    report = subprocess.run(
        [sys.executable, "-m", *command, USAGE], cwd=ROOT, capture_output=True, text=True
    ).stdout
    reported = {int(line) for line in re.findall(r"usage\.py:(\d+):.* error", report)}
    assert reported == {number for number, line in lines if line.endswith("# wrong")}, report
