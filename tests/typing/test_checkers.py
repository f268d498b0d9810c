import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import ROOT

USAGES = sorted(Path(__file__).parent.glob("usage*.py"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["mypy", "--strict"],
        ["pyright", "--pythonpath", sys.executable],
    ],
    ids=lambda command: command[0],
)
def test_wrong_arguments_are_errors_and_results_are_inferred(command):
    report = subprocess.run(
        [sys.executable, "-m", *command, *USAGES], cwd=ROOT, capture_output=True, text=True
    ).stdout
    reported = set(re.findall(r"(usage\w*\.py):(\d+):.* error", report))
    wrong = {
        (usage.name, str(number))
        for usage in USAGES
        for number, line in enumerate(usage.read_text().splitlines(), 1)
        if line.endswith("# wrong")
    }
    assert reported == wrong, report
