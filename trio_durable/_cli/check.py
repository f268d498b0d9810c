"""``check``: the gate before a deploy."""

from contextvars import ContextVar
from functools import partial
from typing import Any

import cattrs
import click
from rich.text import Text

from .._api.engine import Engine, inspector_of
from .._errors import StoreError
from .._functions.function import AnyFunction
from .._functions.registry import Registry
from .._inspect.inspector import Inspector
from .._inspect.views import objection, stored_schedules
from .._operator.text import printable
from .._pool import load_each, load_functions
from .._processes.loading import load_converter
from .._records.execution import ANY_VERSION, FINAL
from .._records.requests import Block
from .._steps.contexts import Contexts
from .._stores.damage import is_stand_in
from .._transitions.find import Filter
from .._values import Codec
from .._workflow.execute import dry_replay
from .._workflow.review import review
from .common import command, report, working

_as_for_worker = partial(click.option, metavar="MODULE:NAME", help="As for worker.")


@command()
@click.argument(
    "functions", metavar="MODULE:FUNCTIONS", callback=lambda _, __, name: load_functions(name)
)
@_as_for_worker("--converter", callback=lambda _, __, name: name and load_converter(name))
@_as_for_worker("--propagate", multiple=True, callback=lambda _, it, all: load_each(all, it.name))
@click.option("--target", "targets", multiple=True, help="Check only these. May be repeated.")
@click.option("--ignore-unlisted", is_flag=True, help="Pass over functions that others run.")
async def check(
    engine: Engine,
    functions: list[AnyFunction],
    converter: cattrs.Converter | None,
    propagate: list[ContextVar[Any]],
    targets: list[str],
    ignore_unlisted: bool,
) -> None:
    """Read new code for mistakes, and replay unfinished executions against it.

    No step runs, and nothing is stored. It exits with 1, naming each, if a workflow breaks a rule
    of replay, an execution would be blocked or left without a worker, or a schedule couldn't run.
    """
    registry, inspector = Registry(functions, Codec(converter)), inspector_of(engine)

    def is_ours(function: str, target: str) -> bool:
        listed = (function, ANY_VERSION) in registry.functions
        return (not targets or target in targets) and (listed or not ignore_unlisted)

    tally = {"checked": 0, "skipped": 0}
    # A helper that several workflows share is named once.
    mistakes = {reason: fn.name for fn in functions for reason in review([fn], everything=True)}
    failures = [{"id": f"function {name}", "reason": reason} for reason, name in mistakes.items()]
    contexts = Contexts(propagate)
    with working("Replaying", sum((await inspector.counts()).values())) as update:
        # In order of creation and not by status, which may change while workers run.
        async for listed in inspector.records(Filter()):
            update(advance=1)
            if listed.status in FINAL:
                continue
            if is_stand_in(listed):
                failures.append({"id": listed.id, "reason": str(listed.blocked_reason)})
            elif not is_ours(listed.function, listed.target):
                tally["skipped"] += 1
            else:
                tally["checked"] += 1
                if reason := await _objection(registry, contexts, inspector, listed.id):
                    failures.append({"id": listed.id, "reason": reason})
    for name, schedule in await inspector.read(stored_schedules):
        ours = schedule is None or is_ours(schedule.function, schedule.target)
        if ours and (reason := objection(registry, schedule)) is not None:
            failures.append({"id": f"schedule {name}", "reason": reason})
    lines = [printable("{id}: {reason}".format_map(failure)) for failure in failures]
    total = "Checked {checked:,}, skipped {skipped:,}, failed {:,}.".format(len(failures), **tally)
    report({**tally, "failures": failures}, Text("\n".join([*lines, total])))
    if failures:
        raise click.exceptions.Exit(1)


async def _objection(
    registry: Registry, contexts: Contexts, inspector: Inspector, id: str
) -> str | None:
    try:
        found = await inspector.unfinished_journal(id)
    except StoreError as error:
        # If the record can still be read, only this journal is at fault, and the check goes on.
        await inspector.record(id)
        return str(error)
    if found is None:
        return None
    execution, journal = found
    if (fn := registry.functions.get((execution.function, execution.version))) is not None:
        exit_reason = await dry_replay(registry, fn, execution, journal, contexts)
        return exit_reason.reason if isinstance(exit_reason, Block) else None
    if (execution.function, ANY_VERSION) in registry.functions:
        return f"version {execution.version} of {execution.function!r} isn't listed; keep it listed"
    return (
        f"{execution.function!r} isn't listed; keep it listed or, if other workers run it, pass "
        "--ignore-unlisted"
    )
