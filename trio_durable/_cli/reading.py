"""Commands that only look: lists, failures and activity, and one execution in full."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import click
from attrs.filters import exclude
from rich.text import Text

from .._api.engine import Engine, inspector_of
from .._checks import check_name
from .._inspect.history import WINDOW_ENTRIES, HistoryEntry, TreeRow, WantedCalls, moment, tree
from .._inspect.listing import Workers, row_of
from .._inspect.overview import Overview, look_at
from .._inspect.views import execution_info
from .._operator.reasons import reasons, row_reason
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
    standing,
)
from .._operator.typed import read_filter, read_time, write_tag
from .._records.execution import Execution
from .._stores.interface import Reader
from .._transitions.find import find
from .common import STATE_STYLES, command, filter_options, json_text, report, table, wants_json

_SCREEN = 50
_PAGE = 1000
_DEEPEST_INDENT = 16
_TOTALS = 5


def _tag_line(tags: dict[str, str]) -> str:
    return " ".join(write_tag(*each) for each in tags.items())


@command("list")
@filter_options
@click.option("--oldest-first", is_flag=True)
@click.option("--why", is_flag=True, help="Say what each waits for, or why it failed.")
@click.option("--limit", type=click.IntRange(min=1), help="50 by default, and all with --json.")
@click.option("--after", default="", metavar="ID", help="Go on from this execution.")
async def list_executions(
    engine: Engine, oldest_first: bool, why: bool, limit: int | None, after: str, **terms: Any
) -> None:
    """List executions, newest first: by creation, or by ending, or, given --prefix, by id."""
    inspector, as_json = inspector_of(engine), wants_json()
    wanted = read_filter(now := inspector.now(), terms)
    last = await inspector.record(check_name(after, "--after")) if after else None
    left = limit or (math.inf if as_json else _SCREEN)

    def page(reader: Reader, workers: Workers) -> tuple[list[tuple[Execution, str]], bool]:
        size, place = int(min(left, _PAGE)), None if last is None else wanted.place_of(last)
        found = find(reader, wanted, place, size + 1, not oldest_first and wanted.order != "id")
        reason = partial(row_reason, workers=workers, now=moment(reader.now))
        rows = [(it, reason(row_of(reader, it)) if why else "") for it in found[:size]]
        return rows, len(found) > size

    shown, opening, more = list[dict[str, str]](), "[", True
    while more and left:
        rows, more = await inspector.read_with_workers(page)
        left -= len(rows)
        for last, reason in rows:
            explained = {"why": reason} if why else {}
            if as_json:  # One at a time, since there may be millions.
                click.echo(
                    opening + json_text(jsonable(execution_info(last)) | explained), nl=False
                )
                opening = ",\n"
                continue
            row = {"id": last.id, "function": last.function, "status": standing(last)}
            row |= {} if why else {"created": stamp(moment(last.created_at))}
            row["changed"] = relative(moment(last.updated_at), now)
            shown.append(row | {"tags": _tag_line(last.tags)} | explained)
    if as_json:
        click.echo("[]" if opening == "[" else "]")
    else:
        report(None, table(shown, "No executions."))
    if more and last is not None:
        # It will be pasted into a shell, where only single quotes keep any id as it is.
        word = last.id.replace("'", r"'\''")
        click.echo(printable(f"There are more: add --after '{word}'"), err=True)


@command()
@filter_options
async def failures(engine: Engine, **terms: Any) -> None:
    """Count the rejected executions by function and error, largest group first."""
    inspector = inspector_of(engine)
    if terms["status"] not in (None, "rejected"):
        raise click.UsageError("failures are rejected, so leave --status out")
    groups = await inspector.failures(read_filter(now := inspector.now(), terms))
    rows = [
        jsonable(it) | {"count": f"{it.count:,}", "latest": relative(it.latest, now)}
        for it in groups
    ]
    report(groups, table(rows, "No failures."))


@command()
@click.option("--since", default="1h", metavar="TIME", help="Up to a week ago; 1h by default.")
async def activity(engine: Engine, since: str) -> None:
    """Count the executions that started, ended and were queued in each minute."""
    minutes = await engine.activity(since=read_time(since, inspector_of(engine).now(), "since"))
    rows = [{k: str(v) for k, v in jsonable(it).items()} | {"at": stamp(it.at)} for it in minutes]
    report(minutes, table(rows, "That time is still to come."))


@command()
@click.argument("id")
@click.option("--output", "-o", type=click.Path(path_type=Path), help="A file, in place of stdout.")
async def export(engine: Engine, id: str, output: Path | None) -> None:
    """Write a history as JSON, secrets included, for testing.replay."""
    text = (await (await engine.get(id)).history()).export()
    # Control characters can stand only in strings, where JSON's own escapes mean the same.
    if not text.isprintable():
        text = "".join(char if char.isprintable() else json_text(char)[1:-1] for char in text)
    if output is None:
        click.echo(text.encode())
        return
    try:
        output.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"can't write {output}: {error.strerror}") from None


@command()
@click.argument("id")
@click.option("--before", type=click.IntRange(min=1), help="Earlier calls; the last page names it.")
@click.option("--all", "everything", is_flag=True, help="Every call, and not the latest 200 or so.")
@click.option("--failed", is_flag=True, help="Only the calls that failed.")
async def show(engine: Engine, id: str, before: int | None, everything: bool, failed: bool) -> None:
    """Show an execution: what it waits for, and its calls."""
    id = check_name(id, "an execution's id")
    calls = WantedCalls(
        before=before, size=None if everything else WINDOW_ENTRIES, only_failed=failed
    )
    seen = await inspector_of(engine).read_with_workers(lambda it, up: look_at(it, id, up, calls))
    more = {
        "why": [attrs.asdict(each, filter=exclude("running")) for each in reasons(seen)],
        "calls": seen.window.calls,
        "before": seen.window.earlier,
        "state": seen.state,
        "unanswered": seen.unanswered,
        "totals": seen.timing.totals,
    }
    lines = [line for part in (_summary, _why, _inputs, _holdings, _calls) for line in part(seen)]
    report(attrs.asdict(seen.description, recurse=False) | more, Text("\n").join(lines))


def _summary(seen: Overview) -> Iterator[Text]:
    it = seen.description
    status = standing(seen.situation.execution)
    yield Text.assemble((printable(it.id), "bold"), " is ", (status, STATE_STYLES[status]))
    facts = {
        "function": f"{it.function}({brief_arguments(it.arguments, 300)})",
        "runs with": f"version {it.version or 'any'}, target {it.target}, priority {it.priority}",
        "created": f"{stamp(it.created_at)}, {relative(it.created_at, seen.now)}",
        "changed": f"{stamp(it.updated_at)}, {relative(it.updated_at, seen.now)}",
        "tags": _tag_line(it.tags) or None,
        "parent": it.parent_id,
        "started by": None if it.parent_id else it.started_by,
        "fork of": it.forked_from,
        "published": None if it.last_published is None else brief(it.last_published, 300),
        "result": sized(it.result, 1000) if it.status == "resolved" else None,
        "error": None if it.error is None else brief_error(it.error, 1000),
        "no retry": seen.no_retry,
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
        type = each.expectation
        choices = type.choices()
        hint = (
            f"one of {brief(choices, 300)}" if choices else f"such as {brief(type.example(), 300)}"
        )
        if not each.closed:
            yield Text(f"  {what}: {printable(type.label)}, {hint}")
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
        "Promises that it hasn't waited on": {
            name: brief_error(it.error) if it.error else sized(it.value, 300)
            for name, it in seen.early.items()
        },
        "Requests with no answer": {name: f"{count:,}" for name, count in seen.unanswered.items()},
    }
    for title, lines in sections.items():
        if lines:
            yield Text(f"\n{title}", "bold")
        for name, line in lines.items():
            yield Text(f"  {printable(name)}: {line}")
    if seen.description.set_aside:
        yield Text("\nInput that was set aside", "bold")
    for it in seen.description.set_aside:
        given = f"{it.name}: {sized(it.value, 300)}, {relative(it.at, seen.now)}"
        yield Text.assemble(f"  {printable(given)}\n", (f"    {printable(it.reason)}", "red"))
    if len(seen.timing.totals) > 1:
        yield Text(f"\nWhere the time went{'' if seen.timing.whole else ' of late'}", "bold")
        for total in seen.timing.totals[:_TOTALS]:
            took = f"{span(total.seconds)} in {counted(total.calls, 'call')}"
            yield Text(f"  {printable(total.function)}: {took}")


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
        yield line + _call(row.call, seen)
        below = guides.replace("├─", "│ ").replace("└─", "  ")
        # The last error is on the call's own line, unless the call has got past it.
        for number, error in enumerate(row.call.errors[: -1 if row.call.error else None], 1):
            yield Text.assemble((f"  {below}  failure {number}: ", "dim"), brief_error(error))


def _guides(rows: list[TreeRow]) -> list[str]:
    """The lines that join each row to its parent. They depend on what is below, so go upwards."""
    guides: list[str] = []
    continues: set[int] = set()
    for row in reversed(rows):
        depth = min(row.depth, _DEEPEST_INDENT)
        above = "".join("│  " if level in continues else "   " for level in range(depth))
        guides.append(above + ("├─ " if depth in continues else "└─ "))
        continues = {level for level in continues if level < depth} | {depth}
    return guides[::-1]


def _call(call: HistoryEntry, seen: Overview) -> Text:
    notes = [
        f"at +{span((call.started_at - seen.description.created_at).total_seconds())}",
        f"for {span(sum(each.end - each.start for each in seen.window.stretches[call.id]))}",
    ]
    if call.attempts > 1:
        notes.append(f"attempt {call.attempts}")
    if call.due_at is not None:
        notes.append(f"due {relative(call.due_at, seen.now)}")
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
