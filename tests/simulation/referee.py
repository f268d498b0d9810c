"""The guarantees, checked against a record of every commit that is kept apart from the store."""

from collections import Counter, defaultdict

from trio_durable._records import requests
from trio_durable._records.journal import Called, Kind, OutcomeKind, Released, Retried, Settled


class Referee:
    def __init__(self):
        self.violations = []
        self.journals = defaultdict(list)
        self._holders = set()
        self._retries = Counter()

    def expect(self, holds, guarantee, *details):
        if not holds:
            self.violations.append(f"{guarantee}: {details}")

    def follow_retry(self, stored, read_journal):
        """A retry takes the failure out of a journal, and nothing else may change its past."""
        if stored.mending.retries != self._retries[stored.token]:
            self._retries[stored.token] = stored.mending.retries
            self.journals[stored.token] = read_journal(stored)

    def committed(self, request, before):
        """An append was accepted. ``before`` is its execution as it was stored until then."""
        journal = self.journals[request.token]
        stale = before is not None and before.epoch != request.epoch
        self.expect(not stale, "only the owner writes", request.id)
        # Entry 0 is written by whoever starts the execution.
        journal += [None] * (request.position == 1 and not journal)
        self.expect(len(journal) == request.position, "a journal has one history", request.id)
        for entry in request.entries:
            if isinstance(entry, Settled):
                again = any(isinstance(e, Settled) and e.id == entry.id for e in journal)
                self.expect(not again, "a promise settles once", request.id, entry.id)
                if journal[entry.called].kind is Kind.LIMIT and entry.ending is OutcomeKind.VALUE:
                    self._holders.add((request.token, entry.id))
                    self.expect(len(self._holders) == 1, "a limit holds", self._holders)
            elif isinstance(entry, Released):
                self._holders.discard((request.token, entry.id))
            journal.append(entry)
        if isinstance(request.exit_reason, requests.Finish):
            self._holders = {each for each in self._holders if each[0] != request.token}

    def step_begins(self, attempt, stored):
        """A step's own code is being called. ``stored`` is its execution as the store has it."""
        execution, call, number = attempt.execution, attempt.call.id, attempt.number
        owned = stored is not None and (stored.epoch, stored.owner) == (
            execution.epoch,
            execution.owner,
        )
        self.expect(owned, "only the owner starts a step", execution.id, call)
        about = [e for e in self.journals[execution.token] if getattr(e, "id", None) == call]
        failures = sum(isinstance(entry, Retried) for entry in about)
        if not attempt.fn.deferred:
            flushed = any(isinstance(e, Called) for e in about) and failures >= number - 1
            self.expect(flushed, "no effect precedes its flush", execution.id, call)
        recorded = failures >= number or any(isinstance(e, Settled) for e in about)
        self.expect(not recorded, "no recorded step reruns", execution.id, call)
