import math

import pytest

from trio_durable.scheduling._policy import Policy, check_priority


def picks(policy, heads, count):
    passed_over, levels = 0, []
    for _ in range(count):
        level, passed_over = policy.choose(heads, 100, passed_over)
        levels.append(level)
    return levels


def test_a_waiter_overtakes_exactly_when_the_formula_says():
    crossing = -math.log(1 - 3 / 5) / 2
    assert Policy().choose([(2, 0), (5, crossing - 0.001)], crossing - 0.001, 0)[0] == 5
    assert Policy().choose([(2, 0), (5, crossing + 0.001)], crossing + 0.001, 0)[0] == 2


def test_every_twentieth_contested_pick_goes_to_the_longest_waiter():
    assert picks(Policy(), [(10, 100), (0, 1), (1, 2)], 40) == ([10] * 19 + [0]) * 2


def test_without_boost_priorities_are_strict():
    assert set(picks(Policy(boost=0), [(1, 100), (0, 0)], 100)) == {1}


def test_an_uncontested_pick_forgets_earlier_bypasses():
    assert Policy().choose([(0, 0)], 1, 19) == (0, 0)


def test_a_wait_that_begins_in_the_future_counts_as_none():
    assert Policy().choose([(6, 1e9), (5, 0)], 0, 0)[0] == 6


@pytest.mark.parametrize(
    ("priority", "error"),
    [(11, ValueError), (-1, ValueError), (5.0, TypeError), ("5", TypeError), (True, TypeError)],
)
def test_a_bad_priority_is_refused_with_the_range(priority, error):
    with pytest.raises(error, match=r"from 0 .* to 10"):
        check_priority(priority)


@pytest.mark.parametrize("setting", ["boost", "rate"])
@pytest.mark.parametrize("value", [-1, math.nan, math.inf, "2"])
def test_a_bad_setting_is_refused_by_name(setting, value):
    with pytest.raises((TypeError, ValueError), match=setting):
        Policy(**{setting: value})
