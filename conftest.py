"""Every snippet in the README and the docs is a test."""

import os
import signal

import pytest
from sybil import Sybil

from tests.snippets import PARSERS

pytest_plugins = ["tests.postgres"]

# The tests start hundreds of processes, and each would compile every module afresh.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A shell's background job ignores Ctrl-C, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module")
def page_directory(tmp_path_factory):
    """The snippets of one page share an empty directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("page"))
        yield


pytest_collect_file = Sybil(
    parsers=PARSERS, patterns=["*.md"], fixtures=["page_directory"]
).pytest()
