import pytest

from .bugs import BUGS
from .simulate import simulate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("first", range(0, 100, 25))
def test_the_guarantees_hold(first):
    for seed in range(first, first + 25):
        assert simulate(seed)[0] == [], f"python -m tests.simulation --first {seed} --seeds 1"


def test_a_seed_replays_commit_for_commit():
    for seed in range(5):
        assert simulate(seed) == simulate(seed)


@pytest.mark.parametrize("bug", BUGS)
def test_it_catches_a_planted_bug(bug, monkeypatch):
    plant, guarantee, scenarios = BUGS[bug]
    plant(monkeypatch)
    assert any(guarantee in each for seed in range(200) for each in simulate(seed, scenarios)[0])
