from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from trio_durable.scheduling._gate import plan_turns
from trio_durable.scheduling._policy import FAIR_SHARE, Policy

from .support import seeded


@settings(seeded, max_examples=200)
@given(
    st.lists(st.tuples(st.sampled_from([0, 2, 5, 6, 10]), st.integers(1, 50)), min_size=1),
    st.sampled_from([0, 5]),
    st.sampled_from([1e-5, 0.01]),
    st.integers(0, FAIR_SHARE - 1),
    st.integers(1, 100),
)
def test_a_plan_is_what_the_policy_picks_one_by_one(bursts, boost, gap, passed_over, width):
    policy, levels, now = Policy(boost), {}, 0.0
    for priority, count in bursts:
        for _ in range(count):
            now += gap
            levels.setdefault(priority, []).append(SimpleNamespace(since=now, queued_at=now))
    turns, counts = plan_turns(policy, levels, now, passed_over, [width] * 11)

    expected, expected_counts = [], [passed_over]
    while len(expected) < width and all(levels.values()):
        heads = [(priority, level[0].since) for priority, level in levels.items()]
        priority, passed_over = policy.choose(heads, now, passed_over)
        expected.append(levels[priority].pop(0))
        expected_counts.append(passed_over)
    assert (turns, counts) == (expected, expected_counts)
