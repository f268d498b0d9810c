"""An engine's settings, checked before anything is opened, and the objects that its steps use."""

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any, get_origin

import cattrs
from typing_extensions import get_protocol_members, is_protocol

from .._checks import Duration, check_choice, check_count, check_duration, check_name, check_timeout
from .._functions.function import AnyFunction, Loop
from .._functions.registry import Registry
from .._records.execution import Route
from .._steps.contexts import Contexts
from .._steps.steps import Hook, StepOptions, check_around_step
from .._values import Codec
from .._workflow.calls import DEFAULT_TARGET


class Options(StepOptions):
    """The options of `open_engine`, which documents them."""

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
        propagate: Iterable[ContextVar[Any]] = (),
        around_step: Iterable[Hook] = (),
    ) -> None:
        self.registry = Registry(functions, Codec(converter))
        self.dependencies = Dependencies(dependencies)
        self.targets = check_targets(targets)
        self.concurrency = check_count(concurrency, "concurrency")
        self.linger = check_duration(linger, "linger")
        self.grace = check_duration(grace, "grace")
        self.retention = check_timeout(retention, "retention")
        self.threads = None if threads is None else check_count(threads, "threads")
        self.loop = check_choice(loop, "loop", Loop)
        self.contexts = Contexts(propagate)
        self.around_step = check_around_step(around_step)
        self.warns_of_unlisted = True
        if self.registry.functions and not self.targets:
            raise ValueError(
                "targets is empty, so this engine could run none of its functions; name a target, "
                'leave the option out for "default", or list no functions to make it a client'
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


class Dependencies:
    """The objects that steps ask for by type."""

    def __init__(self, given: Iterable[object] | Mapping[Any, object]) -> None:
        if not isinstance(given, Iterable):
            raise TypeError(f"dependencies must be a list; write [{type(given).__name__}(...)]")
        pairs = given.items() if isinstance(given, Mapping) else [(type(it), it) for it in given]
        self._found: dict[Any, object] = {}
        for kind, dependency in pairs:
            if kind is type:
                raise TypeError(f"dependencies are objects, not classes; call {dependency!r}")
            if kind in self._found:
                raise ValueError(
                    f"two dependencies are of type {kind.__qualname__}, so a step couldn't say "
                    "which it wants; give each its own subclass"
                )
            self._found[kind] = dependency
        self.all = list(self._found.values())

    def find(self, kind: Any) -> object | None:
        """The dependency of exactly this type, or else the first that is an instance of it."""
        if kind not in self._found:
            self._found[kind] = next((it for it in self.all if _fits(it, kind)), None)
        return self._found[kind]


def _fits(dependency: object, kind: Any) -> bool:
    kind = get_origin(kind) or kind
    if is_protocol(kind):
        return all(hasattr(dependency, member) for member in get_protocol_members(kind))
    return isinstance(kind, type) and isinstance(dependency, kind)
