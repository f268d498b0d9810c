"""Large arguments that repeat are stored once, and no reader can tell."""

import json
import random

import msgspec
import pytest

from trio_durable._records.deltas import Deltas, Expander, difference, patch
from trio_durable._records.execution import encode_record
from trio_durable._records.journal import Called, Kind, OutcomeKind, Settled
from trio_durable._transitions import queries
from trio_durable._transitions.rerun import fork

from .support import start, write

WORDS = "the of and a to in is you that it he was for on are as with his they I".split()  # noqa: SIM905


def test_a_difference_gives_back_exactly_what_it_was_made_from():
    dice = random.Random(0)
    for _ in range(400):
        base = bytes(dice.choices(dice.choice([b"a", b"ab", range(256)]), k=dice.randrange(3000)))
        new = bytearray(base)
        for _ in range(dice.randrange(12)):
            at, moved = dice.randint(0, len(new)), dice.randint(0, len(base))
            inserted = dice.choice([b"", dice.randbytes(9), base[moved : moved + 200]])
            new[at : at + dice.randrange(100)] = inserted
        assert patch(base, difference(base, bytes(new))) == new


def conversation(turns, text, names, talks=1):
    """The calls of agents that pass all that has been said, between arguments that change."""
    dice, said = random.Random(0), [[] for _ in range(talks)]
    for n in range(turns):
        messages, name = said[n % talks], names[n % len(names)]
        messages.append({"role": "user", "content": text(dice)})
        arguments = {f"{name}_turn": n, name: messages, "nonce": dice.random()}
        yield Called(0, f"0.{n % talks}.{n}", Kind.STEP, name, json.dumps(arguments).encode())


TEXTS = {
    "words": lambda dice: " ".join(dice.choices(WORDS, k=600))[:2000],
    "repeats": lambda dice: "x" * 2000,
}


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize(("names", "talks"), [(["ask"], 1), (["ask", "judge"], 1), (["ask"], 8)])
def test_storage_follows_what_is_new_even_over_many_runs(text, names, talks):
    calls, chunks = list(conversation(200, TEXTS[text], names, talks)), []
    for position, call in enumerate(calls):
        if position % 7 == 0:
            deltas = Deltas()
            assert list(deltas.replay(chunks)) == calls[:position]
        chunks.append(encode_record(deltas.shrink(position, [call])))
    assert sum(map(len, chunks)) < 3 * 200 * 2040


def test_any_call_is_a_few_differences_from_a_whole_one():
    calls = [Called(0, "0.1", Kind.STEP, "f", b"%b%d" % (b"x" * 3000, n)) for n in range(5000)]
    stored, read = Deltas().shrink(0, calls), []
    for position in (4095, 4096, 4999):
        read.clear()
        expander = Expander(lambda at: read.append(at) or stored[at])
        assert expander.expand(position, stored[position]) == calls[position]
        assert 0 < len(read) <= 45


def test_small_arguments_are_left_alone():
    entries = [Called(0, "0.1", Kind.STEP, "f", b"{}")] * 3
    assert Deltas().shrink(1, entries) is entries


@pytest.mark.parametrize("base", [0, 1, -1])
def test_a_base_that_cannot_be_is_damage(base):
    chunk = encode_record([Called(0, "0.1", Kind.STEP, "f", b"\x90", base=base)])
    with pytest.raises(msgspec.DecodeError):
        list(Deltas().replay([chunk]))


def test_every_reader_gets_whole_arguments(world):
    journal = []
    for call in conversation(40, TEXTS["words"], ["ask", "judge"]):
        journal += [call, Settled(0, call.id, len(journal) + 1, OutcomeKind.VALUE, b"1")]

    def story(txn):
        start(txn, "it")
        stored = Deltas().shrink(1, journal)
        assert sum(isinstance(entry, Called) and entry.base is not None for entry in stored) > 30
        for entry in stored:
            write(txn, "it", entries=[entry], open_calls=(77,))
        fork(txn, "it", "fork", journal[-2].id, b"token")

    def check(reader):
        it, forked = reader.execution("it"), reader.execution("fork")
        for position in (1, 2, 33, 65, 79):
            read = [entry for _, entry in queries.entries(reader, it, position)]
            assert read == journal[position - 1 :]
        assert queries.open_calls(reader, it) == [(journal[76], None)]
        assert list(Deltas().replay(queries.chunks(reader, forked)))[1:] == journal[:-2]

    world.store.write(story)
    world.store.read(check)
