import re
import sys

import pytest

from tests.programs import ROOT, running


@pytest.mark.slow
def test_the_urgent_request_overtakes_the_primes(tmp_path):
    with running(sys.executable, ROOT / "docs/examples/primes.py", cwd=tmp_path) as process:
        output = process.stdout.read()
        assert process.wait() == 0, output
    assert int(re.search(r"prime\? True, .* with (\d+) ranges still", output)[1]) > 0
    assert "78498 primes" in output and "The largest is 999983" in output
