"""``show``: one execution, why it hasn't finished, and its calls as a tree."""

from collections.abc import Iterator
from datetime import datetime

import click
from rich.text import Text

from .._api.engine import Engine, inspector_of
from .._inspect.history import HistoryEntry
from .._inspect.overview import Overview
from .._inspect.window import WINDOW_ENTRIES, Calls, Row, tree
from .._operator.filters import tag_line
from .._operator.reasons import reasons
from .._operator.text import (
    brief,
    brief_arguments,
    brief_error,
    counted,
    jsonable,
    printable,
    quoted,
    relative,
    sized,
    span,
    stamp,
)
from .common import STATE_STYLES, console, json_option, print_json, with_engine

_DEEPEST_INDENT = 16


@click.command()
@click.argument("id")
@click.option("--before", type=click.IntRange(min=1), help="Earlier calls; the last page names it.")
@click.option("--all", "everything", is_flag=True, help="Every call, and not the latest 200 or so.")
@click.option("--failed", is_flag=True, help="Only the calls that failed.")
@json_option
@with_engine
async def show(
    engine: Engine, id: str, before: int | None, everything: bool, failed: bool, as_json: bool
) -> None:
    """Show an execution: what it waits for, and its calls."""
    id = (await engine.get(id)).id
    calls = Calls(before=before, size=None if everything else WINDOW_ENTRIES, only_failed=failed)
    seen = await inspector_of(engine).overview(id, calls)
    if as_json:
        more = {
            "why": reasons(seen),
            "calls": seen.window.calls,
            "before": seen.window.earlier,
            "state": seen.state,
            "unanswered": seen.unanswered,
        }
        print_json(jsonable(seen.description) | more)
    else:
        console().print(
            Text("\n").join(
                [*_summary(seen), *_why(seen), *_inputs(seen), *_holdings(seen), *_calls(seen)]
            ),
            soft_wrap=True,
        )


def _summary(seen: Overview) -> Iterator[Text]:
    it = seen.description
    yield Text.assemble((printable(it.id), "bold"), " is ", (it.status, STATE_STYLES[it.status]))
    facts = {
        "function": f"{it.function}({brief_arguments(it.arguments, 300)})",
        "runs with": f"version {it.version or 'any'}, target {it.target}, priority {it.priority}",
        "created": f"{stamp(it.created_at)}, {relative(it.created_at, seen.now)}",
        "changed": f"{stamp(it.updated_at)}, {relative(it.updated_at, seen.now)}",
        "tags": tag_line(it.tags) or None,
        "parent": it.parent_id,
        "started by": None if it.parent_id else it.started_by,
        "fork of": it.forked_from,
        "published": brief(it.last_published, 300) if seen.progress else None,
        "result": sized(it.result, 1000) if it.status == "resolved" else None,
        "error": None if it.error is None else brief_error(it.error, 1000),
    }
    for name, fact in facts.items():
        if fact is not None:
            yield Text.assemble((f"  {name:<10} ", "dim"), printable(fact))
    if it.error is not None:
        for line in it.error.traceback.splitlines():
            yield Text(f"    {printable(line)}", "dim")
    for error in it.earlier_errors:
        yield Text.assemble(("  earlier    ", "dim"), brief_error(error, 1000))


def _why(seen: Overview) -> Iterator[Text]:
    if found := reasons(seen):
        yield Text("\nWhy it hasn't finished", "bold")
    for reason in found:
        child = f"{printable(reason.id)}: " if reason.depth else ""
        yield Text.assemble("  " * (reason.depth + 1), (child, "dim"), reason.text)
        if reason.holders:
            yield Text(printable(f"{'  ' * (reason.depth + 2)}Held by {', '.join(reason.holders)}"))


def _inputs(seen: Overview) -> Iterator[Text]:
    if seen.inputs or seen.handlers:
        yield Text("\nIt takes", "bold")
    for each in seen.inputs:
        what = f"{'promise' if each.kind == 'promise' else 'messages on topic'} {quoted(each.name)}"
        if (type := each.expectation) is not None:
            choices = type.choices()
            hint = (
                f"one of {brief(choices, 300)}"
                if choices
                else f"such as {brief(type.example(), 300)}"
            )
            what += f": {printable(type.label)}, {hint}"
        yield Text(f"  {what}")
    for name, arguments in seen.handlers.items():
        listed = ", ".join(f"{each.name}: {each.expectation.label}" for each in arguments)
        yield Text(printable(f"  requests for {name}({listed})"))


def _holdings(seen: Overview) -> Iterator[Text]:
    sections = {
        "State": {name: sized(value, 300) for name, value in seen.state.items()},
        "Unread messages": {
            topic: f"{counted(len(messages), 'message')}, {brief(messages, 300)}"
            for topic, messages in seen.description.unread.items()
        },
        "Requests with no answer": {name: f"{count:,}" for name, count in seen.unanswered.items()},
    }
    for title, lines in sections.items():
        if lines:
            yield Text(f"\n{title}", "bold")
        for name, line in lines.items():
            yield Text(f"  {printable(name)}: {line}")


def _calls(seen: Overview) -> Iterator[Text]:
    rows = tree(seen.window.calls)
    if rows:
        yield Text("\nCalls", "bold")
    if seen.window.earlier is not None:
        yield Text(f"  For earlier calls add --before {seen.window.earlier}, or --all.", "dim")
    for row, guides in zip(rows, _guides(rows), strict=True):
        line = Text.assemble((f"  {guides}{row.id} ", "dim"))
        if row.call is None:
            yield line + Text("branch", "dim")
            continue
        yield line + _call(row.call, seen.description.created_at, seen.now)
        below = guides.replace("├─", "│ ").replace("└─", "  ")
        # The last error is on the call's own line, unless the call has got past it.
        for number, error in enumerate(row.call.errors[: -1 if row.call.error else None], 1):
            yield Text.assemble((f"  {below}  failure {number}: ", "dim"), brief_error(error))


def _guides(rows: list[Row]) -> list[str]:
    """The lines that join each row to its parent. They depend on what is below, so go upwards."""
    guides: list[str] = []
    continues: set[int] = set()
    for row in reversed(rows):
        depth = min(row.depth, _DEEPEST_INDENT)
        above = "".join("│  " if level in continues else "   " for level in range(depth))
        guides.append(above + ("├─ " if depth in continues else "└─ "))
        continues = {level for level in continues if level < depth} | {depth}
    return guides[::-1]


def _call(call: HistoryEntry, origin: datetime, now: datetime) -> Text:
    notes = [
        f"at +{span((call.started_at - origin).total_seconds())}",
        f"for {span(((call.ended_at or now) - call.started_at).total_seconds())}",
    ]
    if call.state == "cancelled" and call.ended_at is None:
        notes.pop()
    if call.attempts > 1:
        notes.append(f"attempt {call.attempts}")
    if call.due_at is not None:
        notes.append(f"due {relative(call.due_at, now)}")
    if call.child_id is not None:
        notes.append(f"child {printable(call.child_id)}")
    outcome = f" {brief(call.result)}" if call.state == "resolved" else ""
    return Text.assemble(
        ("" if call.kind == call.function else f"{call.kind} ", "dim"),
        (printable(call.function), "bold"),
        f"({brief_arguments(call.arguments)}) ",
        (call.state, STATE_STYLES[call.state]),
        outcome if call.error is None else (f" {brief_error(call.error)}", "red"),
        (f"  [{', '.join(notes)}]", "dim"),
    )
