import subprocess
import sys

import pytest

from tests.programs import ROOT, environment


@pytest.mark.slow
@pytest.mark.parametrize("name", ["agent_demo", "openai_agent"])
def test_it_is_killed_in_a_tool_and_repeats_no_model_call(name, tmp_path):
    command = [sys.executable, ROOT / "docs" / "examples" / f"{name}.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment())
    assert done.returncode == 0, done.stderr
    assert "exit status is -9" in done.stdout
    assert "agent: Here is the outcome: order-17 is refunded" in done.stdout
    assert "Model calls: 2\nRefund requests: 2, keys: 1" in done.stdout
