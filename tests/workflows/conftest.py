import pytest

from .support import Log


@pytest.fixture
def log():
    return Log()
