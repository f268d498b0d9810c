"""Who is there to run things."""

import attrs

from .._records.execution import ANY_VERSION, Execution, Status
from .._records.worker import WorkerProfile


@attrs.frozen
class Workers:
    """The workers that are alive. One that has only just started has a name but no profile."""

    names: frozenset[str]
    profiles: list[WorkerProfile]

    def serve(self, execution: Execution) -> bool:
        """Whether any of them could claim an execution."""
        return any(
            (route.target, route.function) == (execution.target, execution.function)
            and execution.version in (route.version, ANY_VERSION)
            for profile in self.profiles
            for route in profile.routes
        )

    def have_lost(self, execution: Execution) -> bool:
        """Whether an execution's owner has died, and nobody has taken it over yet."""
        return execution.status is Status.RUNNING and execution.owner not in self.names
