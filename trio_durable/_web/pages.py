"""The pages that only look. Given a ``problem``, one answers an action that was refused."""

import json
from collections.abc import Mapping
from typing import Any

import attrs
from starlette.responses import PlainTextResponse, Response

from .._errors import NotFound, StoreError
from .._inspect import listing
from .._inspect.history import WINDOW_ENTRIES
from .._inspect.listing import Count, Workers
from .._inspect.overview import ShownOutcome, answer_to, look_at, published, state_of
from .._inspect.views import describe, recent_ticks, schedule_infos
from .._operator.reasons import reasons
from .._operator.text import jsonable
from .._operator.typed import read_filter
from .._records.execution import FINAL, Execution, Status
from .._stores.interface import Reader
from .._transitions import activity
from .._transitions.basics import existing
from .._transitions.find import Filter, find
from .._transitions.limiters import in_use
from .drawing import PERIODS, charts, timeline
from .visit import Visit

_PAGE = 50
_LATEST = 8
_LIMITS = 100
_SCHEDULES_EXAMINED = 200


def _period(visit: Visit, default: str) -> dict[str, Any]:
    period = visit.text("period") or default
    if period not in (*PERIODS, default):
        raise ValueError(f"this link is broken: its period must be one of {', '.join(PERIODS)}")
    return {
        "query": {"period": visit.text("period")},
        "period": period,
        "span": PERIODS.get(period),
    }


async def overview(visit: Visit) -> Response:
    """How things stand and have stood, and what won't finish unless someone acts."""
    span = (period := _period(visit, "day"))["span"]

    def read(reader: Reader, workers: Workers) -> dict[str, Any]:
        schedules = schedule_infos(reader, limit=_SCHEDULES_EXAMINED + 1)
        latest = find(reader, Filter(), limit=_LATEST, newest_first=True)
        return {
            "workers": workers,
            "trouble": listing.trouble(reader, workers, span.seconds),
            "charts": charts(activity.read(reader, reader.now - span.seconds + 60), span),
            "counts": listing.counts(reader, Filter()),
            "dead": listing.dead(reader, workers),
            "latest": [listing.row_of(reader, each) for each in latest],
            "schedules": schedules[:_SCHEDULES_EXAMINED],
            "more_schedules": len(schedules) > _SCHEDULES_EXAMINED,
        }

    return visit.render("overview", **period, **await visit.inspector.read_with_workers(read))


async def failures(visit: Visit) -> Response:
    """Executions in trouble, by function and cause."""
    span = (period := _period(visit, "all"))["span"]
    up, found = await visit.inspector.read_with_workers(
        lambda reader, up: (up, listing.trouble(reader, up, span and span.seconds))
    )
    return visit.render("failures", **period, workers=up, trouble=found, examined=listing.EXAMINED)


async def executions(visit: Visit) -> Response:
    """Counts, a search, and the executions that it finds."""
    search, order = visit.search, "oldest" if visit.text("order") == "oldest" else ""
    query = {**search, "order": order, "after": visit.after, "at": visit.text("at")}
    try:
        wanted = listed = read_filter(visit.inspector.now(), search)
    except ValueError as error:
        return visit.render("executions", error, query=query, rows=None)
    try:
        # The link says all of the place, since the execution that it goes on from may be gone.
        after = (visit.after, bytes.fromhex(visit.text("at"))) if visit.after else None
    except ValueError:
        raise ValueError("this link is broken; go back to the search") from None
    if wanted.status in FINAL and wanted.order == "creation":
        # Or an old execution that has just failed would be far down the list.
        listed = attrs.evolve(wanted, finished_since=0)

    def read(reader: Reader, workers: Workers) -> dict[str, Any]:
        found = find(reader, listed, after, _PAGE + 1, not order and listed.order != "id")
        counts = listing.counts(reader, wanted)
        return {
            "workers": workers,
            "counts": counts,
            "total": Count.sum(counts.values()),
            "shown": [
                it for it in Status if counts[it] != Count(0) and wanted.status in (None, it)
            ],
            "rows": [listing.row_of(reader, each) for each in found[:_PAGE]],
            "next": listed.place_of(found[_PAGE - 1]) if len(found) > _PAGE else None,
        }

    seen = await visit.inspector.read_with_workers(read)
    return visit.render("executions", query=query, search=search, order=listed.order, **seen)


async def execution(
    visit: Visit, problem: Exception | None = None, typed: Mapping[str, str] = {}
) -> Response:
    """One execution. ``typed`` is the form that was refused, to be shown again."""
    id, calls, skipped = visit.id, visit.calls, visit.number("progress")

    def read(reader: Reader, workers: Workers) -> dict[str, Any]:
        seen = look_at(reader, id, workers, calls)
        return {
            "seen": seen,
            "record": seen.situation.execution,
            "reasons": reasons(seen),
            "timeline": timeline(seen.window),
            "progress": published(reader, id, skipped),
            "answer": _answer(visit, reader, seen.situation.execution),
        }

    try:
        seen = await visit.inspector.read_with_workers(read)
    except StoreError as error:
        # If the record can still be read, the journal is at fault, and terminating needs none.
        record = await visit.inspector.record(id)
        return visit.render("unreadable", error, query={"id": id}, it=record)
    failed = "on" if calls.only_failed else ""
    query = {"id": id, "before": calls.before, "failed": failed, "progress": skipped}
    return visit.render(
        "execution", problem, query=query, page_size=WINDOW_ENTRIES, typed=typed, **seen
    )


def _answer(visit: Visit, reader: Reader, execution: Execution) -> ShownOutcome | None:
    asked = visit.text("asked")
    return answer_to(reader, execution, visit.text("name"), asked) if asked else None


async def value(visit: Visit) -> Response:
    """One value in full."""
    id, calls, query = visit.id, visit.calls, visit.query
    place = visit.number("entry") or visit.number("aside") or 1

    def read(reader: Reader, execution: Execution) -> Any:
        holder: Any
        if "state" in query:
            return state_of(reader, execution)[query["state"]]
        if "entry" in query:
            return published(reader, id, place - 1).passages[0].value
        if answer := _answer(visit, reader, execution):
            return answer.value
        if "call" in query:
            holder = {it.id: it for it in calls.read(reader, execution).calls}[query["call"]]
        else:
            holder = describe(reader, execution)
        if "topic" in query:
            return holder.unread[query["topic"]]
        if "aside" in query:
            return holder.set_aside[-place].value
        return holder.arguments[query["argument"]] if "argument" in query else holder.result

    def find_value(reader: Reader) -> Any:
        try:
            return read(reader, existing(reader, id))
        except (AttributeError, LookupError, TypeError):
            raise NotFound("there is no such value now; open its page again") from None

    found = await visit.inspector.read(find_value)
    if isinstance(found, str):
        return PlainTextResponse(found)
    return PlainTextResponse(json.dumps(jsonable(found), indent=2, ensure_ascii=False))


async def schedules(visit: Visit, problem: Exception | None = None) -> Response:
    """Schedules by name, with their latest ticks and their controls."""
    after = visit.after
    found = await visit.inspector.read(
        lambda reader: [
            (it, recent_ticks(reader, it.name)) for it in schedule_infos(reader, after, _PAGE + 1)
        ]
    )
    query, more = {"after": after}, len(found) > _PAGE
    return visit.render("schedules", problem, query=query, schedules=found[:_PAGE], more=more)


async def workers(visit: Visit) -> Response:
    """The workers that are alive, what each runs and how busy it is, and those that died."""
    return visit.render("workers", roster=await visit.inspector.read_with_workers(listing.roster))


async def limits(visit: Visit) -> Response:
    """The limits and throttles that are in use."""
    found = await visit.inspector.read(lambda reader: in_use(reader, limit=_LIMITS + 1))
    return visit.render("limits", limits=found[:_LIMITS], more=len(found) > _LIMITS)
