"""The API page orders the main package's names by hand, so it could miss a new one."""

import pkgutil
import re
from pathlib import Path

import trio_durable

PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text()


def test_it_lists_every_name_of_the_main_package():
    listed = re.findall(r"^\.\. auto(?:class|function|exception):: (\w+)", PAGE, re.MULTILINE)
    assert sorted(listed) == sorted(trio_durable.__all__)


def test_it_lists_every_public_module():
    listed = re.findall(r"^\.\. automodule:: trio_durable\.(\w+)", PAGE, re.MULTILINE)
    modules = [each.name for each in pkgutil.iter_modules(trio_durable.__path__)]
    assert sorted(listed) == sorted(name for name in modules if not name.startswith("_"))
