"""Holding back what a run does to the outside world until its cause is on the disk."""

from typing import Protocol

from .events import Action
from .host import Host
from .journal import Journal


class Running(Protocol):
    """An attempt of a step that a task has."""

    def abandon(self) -> None:
        """The run is closed, so whatever the attempt does will not be recorded."""


class Effects:
    """Starting a step is an effect, and so is cancelling one.

    An effect waits here for the write that carries everything recorded before it. If it ran sooner,
    a crash could leave the world changed by a call that the history doesn't have.
    """

    def __init__(self, journal: Journal, host: Host) -> None:
        self._journal = journal
        self._host = host
        # By the number of the write that they wait for.
        self.waiting: dict[int, list[Action]] = {}
        # Those whose write is flushed. The run starts them once it has delivered the news that it
        # had by `due_since`, as that may cancel them.
        self.due: list[Action] = []
        self.due_since = 0.0
        # The run may neither suspend nor write its exit while any is here.
        self.running: dict[Running, None] = {}

    def after_flush(self, effect: Action, deferred: bool = False) -> None:
        """Do something once everything that it depends on is on the disk."""
        write = self._journal.write_needed(deferred)
        if write <= self._journal.writes_flushed:
            self.due_since = self.due_since if self.due else self._host.now()
            self.due.append(effect)
            return
        self.waiting.setdefault(write, []).append(effect)
        if write > self._journal.writes_taken:
            self._host.write_soon()

    def after_new_write(self, effect: Action) -> None:
        """Do something once the store has accepted a write that has not been sent yet."""
        self.waiting.setdefault(self._journal.writes_taken + 1, []).append(effect)
        self._host.write_soon()

    def flushed(self) -> None:
        """The journal's latest write is on the disk."""
        if effects := self.waiting.pop(self._journal.writes_flushed, None):
            self.due_since = self.due_since if self.due else self._host.now()
            self.due += effects

    def start_due(self) -> None:
        """Carry out those that are due."""
        effects, self.due = self.due, []
        for effect in effects:
            effect()
