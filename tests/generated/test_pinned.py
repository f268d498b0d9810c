"""Journals of fixed programs, pinned, so that no change to the engine reorders a history."""

import json
import zlib
from random import Random

import pytest

from tests.simulation.scenarios.programs import program
from tests.simulation.simulate import seeded

from .test_programs import lmdb_world, play, run, serve

pytestmark = pytest.mark.slow

# For each seed, a checksum of what was called and delivered, in order, with its virtual time.
# They were taken from the release that wrote format 1. Seeds are left out if their steps tie, as
# the order of a tie is up to trio's scheduler.
PINNED = {
    0: "08217cba",
    1: "d34e508d",
    2: "f7dae83f",
    6: "c2c8fed9",
    8: "91dc269c",
    9: "11649851",
    11: "a9ccfa56",
    15: "8099f99e",
    16: "c42eb6a0",
    17: "1e4835c9",
    19: "5e220e4e",
    20: "2ac0c936",
    21: "3f6f7b39",
    22: "4614d619",
    23: "4d3bf358",
    25: "65392baf",
    26: "c7e4feec",
    28: "44caae37",
    30: "f0642a42",
    32: "769e93bd",
    35: "b5026faf",
    39: "5d2040e3",
}


def checksum(seed):
    histories = []

    async def check(world, id):
        lines = program(Random(seed))
        histories.append(await play(world, "it", lines, [], lambda: serve(world, 1000)))

    with seeded(seed), lmdb_world() as world:
        run(world, check)
    fields = ("entry", "at", "id", "kind", "name", "called", "ending", "attempts")
    journal = json.loads(histories[0].export())["journal"]
    return f"{zlib.crc32(repr([[*map(each.get, fields)] for each in journal]).encode()):08x}"


@pytest.mark.parametrize("seed", PINNED)
def test_a_program_writes_the_journal_that_it_always_did(seed):
    assert checksum(seed) == PINNED[seed]
