"""The pages that only look."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import attrs
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from .._errors import NotFound, StoreError
from .._inspect import listing
from .._inspect.inspector import Inspector
from .._inspect.listing import Count, Groups
from .._inspect.overview import Answer, answer_to, published, state_of
from .._inspect.schedules import recent_ticks, schedule_infos
from .._inspect.views import describe
from .._inspect.window import WINDOW_ENTRIES, Calls
from .._inspect.workers import Workers, dead, roster
from .._operator.actions import STEERING
from .._operator.reasons import is_running, reasons, row_reason, schedule_trouble
from .._operator.text import jsonable
from .._records.execution import FINAL, Execution, Status
from .._stores.interface import Reader
from .._transitions.basics import existing
from .._transitions.find import Filter
from .._transitions.limit_usage import in_use
from .drawing import PERIODS, charts, timeline
from .queries import (
    after_in,
    execution_id,
    number,
    place_in,
    search_filter,
    search_terms,
    wanted_calls,
)
from .rendering import render

_PAGE = 50
_LIMITS = 100
_SCHEDULES_EXAMINED = 200
# The periods of the charts, as a search has them.
_SINCE = {"hour": "1h", "day": "1d", "week": "7d"}


def _period_in(request: Request, choices: list[str], default: str) -> str:
    period = request.query_params.get("period") or default
    if period not in choices:
        raise ValueError(f"this link is broken: its period must be one of {', '.join(choices)}")
    return period


def _trouble(reader: Reader, workers: Workers, period: str) -> dict[str, Groups]:
    since = reader.now - PERIODS[period].seconds if period in PERIODS else 0
    return {
        "rejected": listing.rejected(reader, since),
        "blocked": listing.blocked(reader),
        "retrying": listing.retrying(reader),
        "unserved": listing.unserved(reader, workers),
    }


class Pages:
    """Each is an endpoint. Given a ``problem``, it is the answer to an action that was refused."""

    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector

    async def overview(self, request: Request) -> Response:
        """How things stand and have stood, and what won't finish unless someone acts."""
        period, now = _period_in(request, [*PERIODS], "day"), self._inspector.now()

        def read(reader: Reader, workers: Workers) -> dict[str, Any]:
            schedules = schedule_infos(reader, limit=_SCHEDULES_EXAMINED + 1)
            return {
                "counts": listing.counts(reader, Filter()),
                "workers": workers,
                "dead": dead(reader, workers),
                "trouble": _trouble(reader, workers, period),
                "schedules": [(it, schedule_trouble(it)) for it in schedules[:_SCHEDULES_EXAMINED]],
                "examined": _SCHEDULES_EXAMINED if len(schedules) > _SCHEDULES_EXAMINED else None,
            }

        seen = await self._inspector.read_with_workers(read)
        minutes = await self._inspector.activity(now.timestamp() - PERIODS[period].seconds + 60)
        return render(
            request,
            "overview.html",
            query={"period": request.query_params.get("period")},
            period=period,
            since=_SINCE[period],
            minutes=PERIODS[period].minutes,
            charts=charts(minutes, PERIODS[period]),
            now=now,
            why=partial(row_reason, workers=seen["workers"], now=now),
            **seen,
        )

    async def failures(self, request: Request) -> Response:
        """Executions in trouble, by function and cause."""
        period, now = _period_in(request, [*PERIODS, "all"], "all"), self._inspector.now()
        workers, trouble = await self._inspector.read_with_workers(
            lambda reader, workers: (workers, _trouble(reader, workers, period))
        )
        return render(
            request,
            "failures.html",
            path="failures",
            query={"period": request.query_params.get("period")},
            period=period,
            since=_SINCE.get(period),
            trouble=trouble,
            examined=listing.GROUPED,
            now=now,
            why=partial(row_reason, workers=workers, now=now),
        )

    async def executions(self, request: Request) -> Response:
        """Counts, a search, and the executions that it finds."""
        terms, after = search_terms(request), place_in(request)
        order = "oldest" if request.query_params.get("order") == "oldest" else ""
        query = {
            **terms,
            "order": order,
            "after": after and after[0],
            "at": after and after[1].hex(),
        }
        answer = partial(render, request, "executions.html", path="executions", query=query)
        try:
            wanted = listed = search_filter(terms, self._inspector.now())
        except ValueError as error:
            return answer(problem=error, terms=query, page=None)
        if wanted.status in FINAL and wanted.order == "creation":
            # Or an old execution that has just failed would be far down the list.
            listed = attrs.evolve(wanted, finished_since=0)
        workers, counts, page = await self._inspector.read_with_workers(
            lambda reader, workers: (
                workers,
                listing.counts(reader, wanted),
                listing.page(reader, listed, _PAGE, after, oldest_first=bool(order)),
            )
        )
        shown = {it for it in Status if counts[it].number and wanted.status in (None, it)}
        return answer(
            terms=query,
            search=terms,
            searching=wanted != Filter(),
            order=listed.order,
            counts=counts,
            total=Count(sum(n for n, _ in counts.values()), all(e for _, e in counts.values())),
            actions=[name for name, it in STEERING.items() if shown.intersection(it.statuses)],
            page=page,
            next=listed.place_of(page.rows[-1].execution) if page.more else None,
            why=partial(row_reason, workers=workers, now=page.now),
        )

    async def execution(
        self, request: Request, problem: Exception | None = None, typed: Mapping[str, str] = {}
    ) -> Response:
        """One execution. ``typed`` is the form that was refused, to be shown again."""
        id, calls = execution_id(request), wanted_calls(request)
        skipped = number(request, "progress") or 0
        try:
            seen = await self._inspector.overview(id, calls)
            progress = await self._inspector.read(lambda reader: published(reader, id, skipped))
        except StoreError as error:
            # If the record can still be read, the journal is at fault, and terminating needs none.
            record = await self._inspector.record(id)
            return render(
                request,
                "unreadable.html",
                path="execution",
                query={"id": id},
                problem=error,
                it=record,
                finished=record.status in FINAL,
            )
        record = seen.situation.execution
        return render(
            request,
            "execution.html",
            path="execution",
            query={
                "id": id,
                "before": calls.before,
                "failed": calls.only_failed and "on",
                "progress": skipped,
            },
            problem=problem,
            seen=seen,
            it=seen.description,
            record=record,
            finished=record.status in FINAL,
            reasons=reasons(seen),
            is_running=lambda call: is_running(record, call, seen.workers, seen.now),
            timeline=timeline(seen.window),
            calls=calls,
            page_size=WINDOW_ENTRIES,
            progress=progress,
            skipped=skipped,
            typed=typed,
            answer=await self._inspector.read(
                lambda reader: _answer(reader, record, request.query_params)
            ),
        )

    async def value(self, request: Request) -> Response:
        """One value in full."""
        id, calls, query = execution_id(request), wanted_calls(request), request.query_params
        place = number(request, "entry") or number(request, "aside") or 1

        def read(reader: Reader) -> Any:
            try:
                return _value(reader, existing(reader, id), query, calls, place)
            except (AttributeError, LookupError, TypeError):
                raise NotFound("there is no such value now; open its page again") from None

        value = await self._inspector.read(read)
        if isinstance(value, str):
            return PlainTextResponse(value)
        return PlainTextResponse(json.dumps(jsonable(value), indent=2, ensure_ascii=False))

    async def schedules(self, request: Request, problem: Exception | None = None) -> Response:
        """Schedules by name, with their latest ticks and their controls."""
        after = after_in(request)
        found = await self._inspector.read(
            lambda reader: [
                (it, recent_ticks(reader, it.name), schedule_trouble(it))
                for it in schedule_infos(reader, after, _PAGE + 1)
            ]
        )
        return render(
            request,
            "schedules.html",
            path="schedules",
            problem=problem,
            query={"after": after},
            after=after,
            schedules=found[:_PAGE],
            more=len(found) > _PAGE,
            now=self._inspector.now(),
        )

    async def workers(self, request: Request) -> Response:
        """The workers that are alive, what each runs and how busy it is, and those that died."""
        found, now = await self._inspector.read_with_workers(roster), self._inspector.now()
        return render(request, "workers.html", path="workers", roster=found, now=now)

    async def limits(self, request: Request) -> Response:
        """The limits and throttles that are in use."""
        found = await self._inspector.read(lambda reader: in_use(reader, limit=_LIMITS + 1))
        more = len(found) > _LIMITS
        return render(request, "limits.html", path="limits", limits=found[:_LIMITS], more=more)


def _answer(reader: Reader, execution: Execution, query: Mapping[str, str]) -> Answer | None:
    if "asked" not in query:
        return None
    return answer_to(reader, execution, query.get("name", ""), query["asked"])


def _value(
    reader: Reader, execution: Execution, query: Mapping[str, str], calls: Calls, place: int
) -> Any:
    holder: Any
    if "state" in query:
        return state_of(reader, execution)[query["state"]]
    if "entry" in query:
        return published(reader, execution.id, place - 1).passages[0].value
    if "asked" in query:
        holder = _answer(reader, execution, query)
        return holder.value
    if "call" in query:
        window = calls.read(reader, execution)
        holder = next((call for call in window.calls if call.id == query["call"]), None)
    else:
        holder = describe(reader, execution.id)
    if "topic" in query:
        return holder.unread[query["topic"]]
    if "aside" in query:
        return holder.set_aside[-place].value
    return holder.arguments[query["argument"]] if "argument" in query else holder.result
