"""An engine's settings, checked before anything is opened."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cattrs

from .._checks import Duration, check_choice, check_count, check_duration, check_name, check_timeout
from .._functions.function import AnyFunction, Definition, Loop
from .._functions.registry import Registry
from .._records.execution import Route
from .._steps.host import Around
from .._values import Codec
from .._workflow.calls import DEFAULT_TARGET
from .dependencies import Dependencies

logger = logging.getLogger("trio_durable")


class Options:
    """See `open_engine`."""

    def __init__(
        self,
        functions: Iterable[AnyFunction] = (),
        *,
        dependencies: Iterable[object] | Mapping[Any, object] = (),
        targets: Iterable[str] = (DEFAULT_TARGET,),
        concurrency: int = 1000,
        linger: Duration = 5,
        grace: Duration = 5,
        retention: Duration | None = None,
        converter: cattrs.Converter | None = None,
        threads: int | None = None,
        loop: Loop = "trio",
    ) -> None:
        self.registry = Registry(functions, Codec(converter))
        self.dependencies = Dependencies(dependencies)
        self.targets = check_targets(targets)
        self.concurrency = check_count(concurrency, "concurrency")
        self.linger = check_duration(linger, "linger")
        self.grace = check_duration(grace, "grace")
        self.retention = check_timeout(retention, "retention")
        self.threads = None if threads is None else check_count(threads, "threads")
        self.loop: Loop = check_choice(loop, "loop", Loop)
        # See `StepHost` for these three, which users don't set.
        self.replacements: Mapping[Definition, Definition] = {}
        self.around_step: Around | None = None
        self.signalled: Callable[[], bool] = lambda: False
        self.warns_of_unlisted = True
        if self.registry.functions and not self.targets:
            logger.warning(
                "targets is empty, so this engine runs none of its functions; name a target, or "
                'leave the option out for "default"'
            )
        # Each route that the engine serves, and the version that it runs there.
        self.routes = {
            Route(target, name, version): fn.version
            for target in self.targets
            for (name, version), fn in self.registry.functions.items()
        }


def check_targets(targets: Iterable[str]) -> list[str]:
    """The names of targets, from a list of them or from one."""
    names = [targets] if isinstance(targets, str) else targets
    return sorted({check_name(name, "a target") for name in names})
