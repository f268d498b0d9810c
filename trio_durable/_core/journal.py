"""A run's view of its journal: entries still to replay, then entries on their way to the disk."""

from collections.abc import Iterator

from .._records.journal import Called, Entry, Finished, Interrupted, OutcomeKind, Patched, Released
from .._records.requests import Command

# Two entries a step, so that at most 100 finished deferred steps are not on the disk.
DEFERRED_ENTRIES = 199

_SHOWN_BYTES = 200


class Journal:
    """Writes are numbered from 1. At most one is on its way at a time."""

    def __init__(self, recorded: Iterator[Entry], stored: int) -> None:
        self._recorded = recorded
        # The next entry to replay; None once the run is live.
        self.upcoming: Entry | None = None
        self.position = -1
        self.patches: dict[str, bool] = {}
        self.entries: list[Entry] = []
        self.commands: list[Command] = []
        self.sent = self.flushed = stored
        self.writes_taken = self.writes_flushed = 0
        # The write that carries the latest thing that a deferred step may not run ahead of.
        self.barrier = 0
        self.consume()

    def consume(self) -> None:
        """Move past the upcoming entry, and past patch markers, which the code may have dropped."""
        while True:
            self.position += 1
            self.upcoming = entry = next(self._recorded, None)
            if type(entry) is not Patched:
                return
            self.patches.setdefault(entry.name, True)

    def record(self, entry: Entry, deferred: bool = False) -> None:
        """Add a new entry."""
        self.entries.append(entry)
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

    def take(self) -> tuple[int, list[Entry], list[Command]]:
        """Everything unsent, and the position that it goes at."""
        taken = self.sent, self.entries, self.commands
        self.sent += len(self.entries)
        self.entries, self.commands = [], []
        self.writes_taken += 1
        return taken

    def acknowledge(self) -> None:
        """The write that was taken is on the disk."""
        self.flushed, self.writes_flushed = self.sent, self.writes_taken


def show_call(id: str, kind: str, name: str, arguments: bytes) -> str:
    """A call, for a person."""
    text = arguments[:_SHOWN_BYTES].decode(errors="ignore")
    return f"call {id}, {kind} {name!r} with {text}{'...' if len(arguments) > _SHOWN_BYTES else ''}"


def show_entry(entry: Entry) -> str:
    """What a journal entry says happened, for a person."""
    if isinstance(entry, Called):
        return show_call(entry.id, entry.kind, entry.name, entry.arguments)
    if isinstance(entry, Released):
        return f"the release of the permit from call {entry.id}"
    if isinstance(entry, Interrupted):
        return "a cancel of the execution"
    if isinstance(entry, Finished):
        return "the workflow to " + ("return" if entry.ending is OutcomeKind.VALUE else "raise")
    return f"an outcome of call {getattr(entry, 'id', '?')}"


def mismatch(expected: Entry, came: str) -> str:
    """The reason to block when code and journal part ways."""
    return (
        f"the code no longer matches its history: expected {show_entry(expected)}, but {came}. "
        "Restore the code, keep the old version listed, or guard the change with ctx.patched"
    )
