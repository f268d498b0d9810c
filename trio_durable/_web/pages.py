"""The pages that only look."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from .._errors import NotFound, StoreError
from .._inspect.inputs import Answer
from .._inspect.inspector import Inspector
from .._inspect.listing import Count, Filter, Page, Row
from .._inspect.window import WINDOW_ENTRIES
from .._inspect.workers import Workers
from .._operator.reasons import reasons, row_reason
from .._operator.text import jsonable
from .._records.execution import FINAL, Status
from .queries import after_in, execution_id, search_filter, search_terms, wanted_calls
from .rendering import render
from .timeline import timeline

_PAGE = 50
_SECTION = 15
_LIMITS = 100
_SCHEDULES_EXAMINED = 500


def explained(page: Page, workers: Workers) -> list[tuple[Row, str]]:
    """Each row of a page, with its reason."""
    return [(row, row_reason(row, workers, page.now)) for row in page.rows]


class Pages:
    """Each is an endpoint. Given a ``problem``, it is the answer to an action that was refused."""

    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector

    async def index(self, request: Request) -> Response:
        """Counts, a search, and the executions that it finds."""
        terms, after = search_terms(request), after_in(request)
        order = "oldest" if request.query_params.get("order") == "oldest" else ""
        query = {**terms, "order": order, "after": after}
        try:
            wanted = search_filter(terms, self._inspector.now())
        except ValueError as error:
            return render(request, "index.html", query=query, problem=error, terms=query, page=None)
        counts = await self._inspector.counts_within(wanted)
        page = await self._inspector.page(wanted, size=_PAGE, after=after, oldest_first=bool(order))
        shown = [
            status for status in Status if counts[status].number and wanted.status in (None, status)
        ]
        return render(
            request,
            "index.html",
            query=query,
            terms=query,
            search=terms,
            searching=wanted != Filter(),
            counts=counts,
            total=Count(sum(n for n, _ in counts.values()), all(e for _, e in counts.values())),
            any_rejected=Status.REJECTED in shown,
            any_unfinished=not FINAL.issuperset(shown),
            page=page,
            rows=explained(page, await self._inspector.workers()),
        )

    async def attention(self, request: Request) -> Response:
        """What won't finish, or may not, unless someone acts."""
        inspector = self._inspector
        pages = {
            "blocked": await inspector.page(
                Filter(status=Status.BLOCKED), size=_SECTION, oldest_first=True
            ),
            "retrying": await inspector.page(
                Filter(retrying=True), size=_SECTION, oldest_first=True
            ),
            "unserved": await inspector.unserved(size=_SECTION),
            "rejected": await inspector.page(Filter(status=Status.REJECTED), size=_SECTION),
        }
        schedules = await inspector.schedules(size=_SCHEDULES_EXAMINED + 1)
        workers = await inspector.workers()
        return render(
            request,
            "attention.html",
            path="attention",
            pages=pages,
            rows={name: explained(page, workers) for name, page in pages.items()},
            any_worker=bool(workers.names),
            schedules=schedules[:_SCHEDULES_EXAMINED],
            examined=_SCHEDULES_EXAMINED if len(schedules) > _SCHEDULES_EXAMINED else None,
        )

    async def execution(
        self, request: Request, problem: Exception | None = None, typed: Mapping[str, str] = {}
    ) -> Response:
        """One execution. ``typed`` is the form that was refused, to be shown again."""
        id, calls = execution_id(request), wanted_calls(request)
        try:
            seen = await self._inspector.overview(id, calls)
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
        answer = await self._answer(request)
        return render(
            request,
            "execution.html",
            path="execution",
            query={"id": id, "before": calls.before, "failed": calls.only_failed and "on"},
            problem=problem,
            seen=seen,
            it=seen.description,
            finished=seen.description.status in FINAL,
            reasons=reasons(seen),
            timeline=timeline(seen),
            calls=calls,
            page_size=WINDOW_ENTRIES,
            typed=typed,
            answer=answer,
        )

    async def _answer(self, request: Request) -> Answer | None:
        query = request.query_params
        if "asked" not in query:
            return None
        return await self._inspector.answer(
            execution_id(request), query.get("name", ""), query["asked"]
        )

    async def value(self, request: Request) -> Response:
        """One value in full."""
        try:
            value = await self._value(request)
        except (AttributeError, LookupError, TypeError):
            raise NotFound("there is no such value now; open the execution's page again") from None
        if isinstance(value, str):
            return PlainTextResponse(value)
        return PlainTextResponse(json.dumps(jsonable(value), indent=2, ensure_ascii=False))

    async def _value(self, request: Request) -> Any:
        id, query = execution_id(request), request.query_params
        holder: Any
        if "state" in query:
            return (await self._inspector.state(id))[query["state"]]
        if "asked" in query:
            holder = await self._answer(request)
            return holder.value
        if "call" in query:
            window = await self._inspector.calls(id, wanted_calls(request))
            holder = next((call for call in window.calls if call.id == query["call"]), None)
        else:
            holder = await self._inspector.describe(id)
        if "topic" in query:
            return holder.unread[query["topic"]]
        return holder.arguments[query["argument"]] if "argument" in query else holder.result

    async def schedules(self, request: Request, problem: Exception | None = None) -> Response:
        """Schedules by name, with their controls."""
        after = after_in(request)
        found = await self._inspector.schedules(after, _PAGE + 1)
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
        """The workers that are alive, and what each runs."""
        workers, now = await self._inspector.workers(), self._inspector.now()
        return render(request, "workers.html", path="workers", workers=workers.profiles, now=now)

    async def limits(self, request: Request) -> Response:
        """The limits and throttles that are in use."""
        found = await self._inspector.limits(size=_LIMITS + 1)
        more = len(found) > _LIMITS
        return render(request, "limits.html", path="limits", limits=found[:_LIMITS], more=more)
