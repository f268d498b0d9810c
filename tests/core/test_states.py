"""The tables of legal moves, and the docs' copy of them."""

import ast
import re
from itertools import product
from pathlib import Path

import pytest

from trio_durable._core.states import (
    ATTEMPT_MOVES,
    CLAIM_MOVES,
    RUN_MOVES,
    AttemptState,
    ClaimState,
    IllegalMove,
    RunState,
    move,
)

ROOT = Path(__file__).parents[2]

TABLES = pytest.mark.parametrize(
    ("states", "moves"),
    [(RunState, RUN_MOVES), (ClaimState, CLAIM_MOVES), (AttemptState, ATTEMPT_MOVES)],
)


def reachable(moves, start, avoiding=None):
    seen, frontier = {start}, [start]
    while frontier:
        new = moves[frontier.pop()] - seen - {avoiding}
        seen |= new
        frontier += new
    return seen


@TABLES
def test_every_state_can_be_reached_and_leads_to_the_one_end(states, moves):
    first, *_, last = states
    assert reachable(moves, first) == set(states)
    assert [state for state in states if not moves[state]] == [last]
    assert all(last in reachable(moves, state) for state in states)


@TABLES
def test_a_move_outside_the_table_fails(states, moves):
    for old, new in product(states, states):
        if new in moves[old]:
            assert move(moves, old, new) is new
        else:
            with pytest.raises(IllegalMove, match=f"from {old} to {new}"):
                move(moves, old, new)


def test_no_attempt_runs_without_waiting_for_its_flush():
    others = reachable(ATTEMPT_MOVES, AttemptState.BACKOFF, avoiding=AttemptState.AWAITING_FLUSH)
    assert AttemptState.RUNNING not in others


def test_a_dropped_claim_never_writes_again():
    assert reachable(CLAIM_MOVES, ClaimState.DROPPED) == {ClaimState.DROPPED, ClaimState.DONE}


def test_a_run_never_returns_to_replay_and_closes_only_by_unwinding():
    assert RunState.REPLAYING not in reachable(RUN_MOVES, RunState.LIVE)
    assert RunState.CLOSED not in reachable(RUN_MOVES, RunState.REPLAYING, RunState.UNWINDING)


@TABLES
def test_the_architecture_page_has_the_same_table(states, moves):
    page = (ROOT / "docs/architecture.md").read_text()
    rows = [line.split(" | ") for line in page.splitlines() if line.startswith("| ")]
    written = {(row[0][2:], row[-1].removesuffix("|").strip()) for row in rows}
    for state in states:
        following = ", ".join(each for each in states if each in moves[state]) or "none"
        assert (state, following) in written


def test_the_architecture_page_names_only_files_and_methods_that_exist():
    page, package = (ROOT / "docs/architecture.md").read_text(), ROOT / "trio_durable"
    paths = re.findall(r"`(_[\w/]+\.py)`", page)
    methods = re.findall(r"`([A-Z]\w+)\.(\w+)`", page)
    defined = {
        (node.name, getattr(member, "name", None))
        for path in {package / each for each in paths}
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
        for member in node.body
    }
    assert methods
    assert set(methods) <= defined
