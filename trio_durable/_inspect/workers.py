"""Who is there to run things, how busy each is, and who has died."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import attrs

from .._records.execution import ANY_VERSION, Execution, Route, Status
from .._records.worker import WorkerProfile
from .._stores.interface import Reader
from .._transitions.workers import deaths, profiles

_RUNNING_EXAMINED = 5000


@attrs.frozen
class Workers:
    """The workers that are alive. One that has only just started has a name but no profile."""

    names: frozenset[str]
    profiles: list[WorkerProfile]

    @classmethod
    def named(cls, reader: Reader, names: Collection[str]) -> "Workers":
        """Those that `Store.workers` gave."""
        return cls(frozenset(names), [each for each in profiles(reader) if each.name in names])

    def serve(self, wanted: Route) -> bool:
        """Whether any of them could claim an execution on this route."""
        return any(
            route[:2] == wanted[:2] and wanted.version in (route.version, ANY_VERSION)
            for profile in self.profiles
            for route in profile.routes
        )

    def have_lost(self, execution: Execution) -> bool:
        """Whether an execution's owner has died, and nobody has taken it over yet."""
        return execution.status is Status.RUNNING and execution.owner not in self.names


class Standing(NamedTuple):
    """A worker, and how many executions it holds, those that linger included."""

    profile: WorkerProfile
    alive: bool
    holds: int
    # When another worker found it dead, if one has.
    found_dead_at: float | None = None

    @property
    def is_full(self) -> bool:
        """Whether it holds as many as it may run at once."""
        return self.alive and self.holds >= self.profile.concurrency


class Roster(NamedTuple):
    """The living, and then those that died lately. If not ``whole``, some hold more than said."""

    workers: list[Standing]
    whole: bool


def dead(reader: Reader, workers: Workers) -> list[Standing]:
    """Those that ended without saying so, latest first. What they hold isn't counted."""
    found = [Standing(each, False, 0) for each in profiles(reader)]
    found += [Standing(each.profile, False, 0, each.at) for each in deaths(reader)]
    # One whose lease had lapsed may have come back.
    gone = {each.profile.name: each for each in found if each.profile.name not in workers.names}
    return sorted(gone.values(), key=lambda each: -(each.found_dead_at or reader.now))


def roster(reader: Reader, workers: Workers) -> Roster:
    """Every worker that is alive, or that died in the last day."""
    running = reader.executions(limit=_RUNNING_EXAMINED, status=Status.RUNNING)
    holds = Counter(each.owner for each in running)
    alive = sorted(workers.profiles, key=lambda each: (each.host, each.started_at))
    everyone = [*(Standing(each, True, 0) for each in alive), *dead(reader, workers)]
    return Roster(
        [each._replace(holds=holds[each.profile.name]) for each in everyone],
        len(running) < _RUNNING_EXAMINED,
    )
