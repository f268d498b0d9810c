"""What the page's buttons do.

The page's own forms carry a key, and each takes effect once and leads to an acknowledgement. A
script may post without a key, and then gets neither.
"""

import hashlib
import secrets
from typing import Any, cast, get_args

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from .._api.engine import Engine, codec_of, inspector_of
from .._errors import DurableError
from .._inspect.history import moment
from .._inspect.listing import Filter
from .._operator.bulk import DONE, Action, Bulk
from .._operator.durations import read_time
from .._operator.json_input import MAX_JSON_BYTES, read_json
from .._operator.offer import offer, put_request
from .._records.journal import Kind
from .once import Once
from .pages import Pages, explained
from .queries import after_in, execution_id, number, read_form, search_filter, search_terms
from .rendering import render, url

_SMALL_FORM_BYTES = 4096
_INPUT_KINDS = {"resolve": Kind.PROMISE, "send": Kind.RECEIVE}
# A bulk action goes on through many requests, so that it shows progress and can be stopped.
_BATCHES_PER_REQUEST = 5
_MOST_COUNTED = 10_000
_SAMPLE = 10


def _key_of(request: Request, form: dict[str, str]) -> str | None:
    """It covers all that was asked, so that an edited form isn't taken for a repeat."""
    asked = repr((request.url.path, request.scope["query_string"], sorted(form.items())))
    return hashlib.blake2b(asked.encode(), digest_size=16).hexdigest() if "key" in form else None


class Actions:
    """Each public method is an endpoint."""

    def __init__(self, engine: Engine, pages: Pages) -> None:
        self._engine = engine
        self._inspector = inspector_of(engine)
        self._pages = pages
        self._once = Once()

    def _acknowledge(
        self, request: Request, path: str, did: str, name: str, **query: str
    ) -> Response:
        at = f"{self._inspector.now():%H:%M:%S}"
        return RedirectResponse(url(request, path, **query, did=did, name=name, at=at), 303)

    async def on_execution(self, request: Request) -> Response:
        """Give one execution a value, or steer it."""
        form = await read_form(request, MAX_JSON_BYTES)
        id, key = execution_id(request), _key_of(request, form)
        # The form for any topic or promise has these as fields.
        action, name = (
            {**form, **request.query_params}.get(each, "") for each in ("action", "name")
        )

        async def act() -> Response:
            did = action
            if action in _INPUT_KINDS:
                typed = form.get("value", "")
                value = typed if form.get("format") == "text" else read_json(typed, "the value")
                data = codec_of(self._engine).encode_untyped(value)
                if not await offer(self._engine, id, _INPUT_KINDS[action], name, data, key):
                    did += "-unchecked"
            elif action == "ask":
                arguments = read_json(form.get("value", "{}"), "the arguments")
                asked = key or secrets.token_hex(16)
                await put_request(self._engine, id, name, arguments, asked)
                return self._acknowledge(request, "execution", did, name, id=id, asked=asked)
            elif action in ("cancel", "terminate", "resume", "retry"):
                await getattr(self._engine, action)(id, key=key)
            else:
                raise ValueError(
                    "the action must be resolve, send, ask, cancel, terminate, resume or retry"
                )
            if key is None:
                return RedirectResponse(url(request, "execution", id=id), 303)
            return self._acknowledge(request, "execution", did, name, id=id)

        try:
            return await self._once.run(key, act)
        except (DurableError, ValueError) as error:
            return await self._pages.execution(request, error, {**form, "name": name})

    async def on_schedule(self, request: Request) -> Response:
        """Pause, resume, trigger, backfill or delete a schedule."""
        form, engine = await read_form(request, _SMALL_FORM_BYTES), self._engine
        action, name = (request.query_params.get(each, "") for each in ("action", "name"))
        after = after_in(request)

        async def act() -> Response:
            subject = name
            if action == "pause":
                await engine.pause_schedule(name)
            elif action == "resume":
                await engine.resume_schedule(name)
            elif action == "unschedule":
                await engine.unschedule(name)
            elif action == "trigger":
                subject = (await engine.trigger(name, key=_key_of(request, form))).id
            elif action == "backfill":
                now = self._inspector.now()
                start, end = (
                    read_time(form.get(each, ""), now, f"the {each}") for each in ("start", "end")
                )
                subject = str(await engine.backfill(name, start, end))
            else:
                raise ValueError(
                    "the action must be pause, resume, trigger, backfill or unschedule"
                )
            return self._acknowledge(request, "schedules", action, subject, after=after)

        try:
            return await self._once.run(_key_of(request, form), act)
        except (DurableError, ValueError) as error:
            return await self._pages.schedules(request, error)

    def _bulk(self, request: Request, began: int) -> Bulk:
        """The pass that a request is about. ``began`` is in microseconds, as links carry it."""
        query = request.query_params
        if query.get("action") not in get_args(Action):
            raise ValueError("the action must be retry, cancel or terminate")
        wanted = search_filter(search_terms(request), moment(began / 1e6))
        if wanted == Filter():
            raise ValueError("acting on many executions needs a search; make one first")
        bulk = Bulk(self._engine, cast(Action, query["action"]), wanted, began / 1e6)
        if after := after_in(request):
            bulk.after = after, _serial(query.get("serial", ""))
        return bulk

    async def confirm_bulk(self, request: Request) -> Response:
        """Say how many executions an action would touch, show some, and ask."""
        began = int(self._inspector.now().timestamp() * 1e6) + 1
        bulk = self._bulk(request, began)
        sample = await bulk.sample(_SAMPLE)
        return self._render_bulk(
            request,
            bulk,
            "confirm.html",
            began=began,
            count=await bulk.count(most=_MOST_COUNTED),
            page=sample,
            rows=explained(sample, await self._inspector.workers()),
        )

    async def advance_bulk(self, request: Request) -> Response:
        """Do the next few batches, and give the form that does the ones after."""
        form = await read_form(request, _SMALL_FORM_BYTES)
        if (began := number(request, "began")) is None:
            raise ValueError("acting on many executions must be confirmed; go back to the search")
        bulk, total = self._bulk(request, began), number(request, "total") or 0

        async def act() -> Response:
            # The question may have stood open for an hour.
            if total and bulk.after is None:
                await bulk.refuse_if_more_than(total)
            for _ in range(_BATCHES_PER_REQUEST):
                if not bulk.finished:
                    await bulk.advance()
            id, serial = bulk.after or ("", b"")
            progress = {
                "began": began,
                "after": id,
                "serial": serial.hex(),
                "total": total,
                "acted": (number(request, "acted") or 0) + bulk.done,
                "skipped": (number(request, "skipped") or 0) + len(bulk.skipped),
            }
            return self._render_bulk(request, bulk, "bulk.html", progress=progress)

        return await self._once.run(_key_of(request, form), act)

    def _render_bulk(self, request: Request, bulk: Bulk, template: str, **values: Any) -> Response:
        search = search_terms(request)
        return render(
            request,
            template,
            path="bulk",
            query={**search, "action": bulk.action},
            search=search,
            bulk=bulk,
            participle=DONE[bulk.action],
            **values,
        )


def _serial(text: str) -> bytes:
    try:
        return bytes.fromhex(text)
    except ValueError:
        raise ValueError("this link is broken; go back to the search") from None
