import pytest


@pytest.fixture
def effects(tmp_path, monkeypatch):
    """A function that gives what steps have done so far, in any process, as lists of words."""
    (path := tmp_path / "effects").touch()
    monkeypatch.setenv("EFFECTS", str(path))
    return lambda: [line.split() for line in path.read_text().split("\n")[:-1]]


@pytest.fixture
def store(location):
    """Either store, with leases short enough to wait out."""
    return f"{location}&lease=1" if location.startswith("postgres") else location
