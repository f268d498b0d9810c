"""A run's view of its journal: entries still to replay, then entries on their way to the disk."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from .._records.journal import Called, Completed, Entry, Patched
from .._records.requests import Command

# Two entries a step, so that at most 100 finished deferred steps are not on the disk.
DEFERRED_ENTRIES = 199


class Unreadable(NamedTuple):
    """Stands where a stored journal is damaged. No code matches it, so the run blocks there."""

    problem: str


Recorded = Entry | Unreadable


def checked(entries: Iterable[Entry], length: int) -> Iterator[Recorded]:
    """A stored journal, ending in `Unreadable` if it can't be decoded or is too short.

    A journal that simply ended early would let the run go live, and repeat recorded steps.
    """
    count = 0
    try:
        for count, entry in enumerate(entries, 1):  # noqa: B007
            yield entry
    except Exception as error:
        yield Unreadable(f"entry {count} is damaged ({error})")
    else:
        if count < length:
            yield Unreadable(f"only {count} of its {length} entries are there")


class Journal:
    """Keeps the place in replay, and counts the writes that carry new entries.

    Writes are numbered from 1, and at most one is on its way at a time. So "write N is flushed"
    means that everything recorded before it was taken is on the disk.
    """

    # Called as the last stored entry is passed.
    on_caught_up: Callable[[], None] | None = None

    def __init__(self, recorded: Iterator[Recorded], stored: int) -> None:
        self._recorded = recorded
        # `Completed` entries by id, oldest first: those passed, and once asked for, those ahead.
        self._completed: dict[str, list[bytes]] = {}
        self._ahead: dict[str, list[bytes]] | None = None
        # Those that directly follow the entry passed last, and so were made as it was first read.
        self.just_completed: dict[str, bytes] = {}
        # New ones that wait for replay to end.
        self._unrecorded: list[Completed] = []
        # The next entry to replay. Nothing may be recorded until it is None, as a new entry would
        # go after stored ones that the code has yet to match.
        self.upcoming: Recorded | None = None
        # The position of `upcoming` or, after replay, of the next entry to be recorded.
        self.position = -1
        # The position of the call that the code made last.
        self.last_call = 0
        # The time of the latest event that the code has passed, which replay repeats.
        self.time = 0.0
        self.patches: dict[str, bool] = {}
        # What the next write will carry. A command shares a write with the entries around it, so
        # the store never has one without the other.
        self.entries: list[Entry] = []
        self.commands: list[Command] = []
        # The journal's length as of the last write taken, and the last one flushed.
        self.sent = self.flushed = stored
        self.writes_taken = self.writes_flushed = 0
        # The write that carries the latest thing that even a deferred step may not run ahead of.
        self.barrier = 0
        self.consume()

    def consume(self) -> None:
        """Move past the upcoming entry, and past those that the code needn't match."""
        if (passed := self.upcoming) is not None and not isinstance(passed, Unreadable):
            self._pass(passed)
        while True:
            self.position += 1
            self.upcoming = entry = next(self._recorded, None)
            if type(entry) is Patched:
                self.patches.setdefault(entry.name, True)
            elif type(entry) is Completed:
                self._completed.setdefault(entry.id, []).append(entry.data)
                self.just_completed.setdefault(entry.id, entry.data)
                if self._ahead is not None:
                    del self._ahead[entry.id][0]
            else:
                break
        if entry is None:
            while self._unrecorded:
                self.record(self._unrecorded.pop(0))
            if self.on_caught_up is not None:
                self.on_caught_up()

    def _pass(self, event: Entry) -> None:
        self.time = event.at
        if self._completed:
            self.just_completed.clear()
            if type(event) is Called:
                # A retry leaves the completions of calls that it took out, whose ids come again.
                self._completed.pop(event.id, None)

    def rest(self) -> list[Recorded]:
        """The stored entries that come after `upcoming`."""
        rest = list(self._recorded)
        self._recorded = iter(rest)
        return rest

    def completed(self, id: str) -> list[bytes]:
        """The `Completed` forms of a value, oldest first, from anywhere in the journal."""
        if self._ahead is None:
            self._ahead = {}
            for each in self.rest():
                if type(each) is Completed:
                    self._ahead.setdefault(each.id, []).append(each.data)
        return [*self._completed.get(id, ()), *self._ahead.get(id, ())]

    def complete(self, entry: Completed) -> None:
        """Record a value's new form, ahead of every new entry that could depend on it."""
        self._completed.setdefault(entry.id, []).append(entry.data)
        if self.upcoming is None:
            self.record(entry)
        else:
            self._unrecorded.append(entry)

    def record(self, entry: Entry, deferred: bool = False) -> None:
        """Add a new entry."""
        self.entries.append(entry)
        if type(entry) is not Patched and type(entry) is not Completed:
            self._pass(entry)
        self.position += 1
        if not deferred:
            self.barrier = self.writes_taken + 1

    def command(self, command: Command) -> None:
        """Add a command to the next write."""
        self.commands.append(command)
        self.barrier = self.writes_taken + 1

    def write_needed(self, deferred: bool = False) -> int:
        """The write that must be flushed before an effect may happen now."""
        if not deferred:
            return self.writes_taken + bool(self.entries or self.commands)
        if self.position - self.flushed <= DEFERRED_ENTRIES:
            return self.barrier
        return max(self.barrier, self.writes_taken + (len(self.entries) > DEFERRED_ENTRIES))

    def take(self) -> tuple[int, list[Entry], Sequence[Command]]:
        """Everything unsent, and the position that it goes at."""
        taken = self.sent, self.entries, tuple(self.commands)
        self.sent += len(self.entries)
        self.entries = []
        self.commands.clear()
        self.writes_taken += 1
        return taken

    def acknowledge(self) -> None:
        """The write that was taken is on the disk."""
        self.flushed, self.writes_flushed = self.sent, self.writes_taken
