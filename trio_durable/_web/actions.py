"""What the page's buttons do.

The page's own forms carry a key, which the store keeps with the action. So each takes effect once,
and leads to an acknowledgement. A script may post without a key, and then gets neither.
"""

import base64
import contextlib
import hashlib
import secrets
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from .._api.engine import Engine, codec_of, inspector_of, runtime_of
from .._api.schedules import past_ticks
from .._errors import DurableError, NotFound
from .._inspect.history import moment
from .._inspect.listing import row_of
from .._operator.actions import STEERING, Bulk, offer, put_request
from .._operator.reasons import row_reason
from .._operator.typed import MAX_JSON_BYTES, read_json, read_time
from .._portal import call_in_trio
from .._records.journal import Kind
from .._records.keys import SERIAL_BYTES
from .._transitions.find import Filter
from .._transitions.schedules import tick_id
from .pages import Pages
from .queries import after_in, execution_id, number, read_form, search_filter, search_terms
from .rendering import render, url

_SMALL_FORM_BYTES = 4096
_INPUT_KINDS = {"resolve": Kind.PROMISE, "send": Kind.RECEIVE}
# A bulk action goes on through many requests, so that it shows progress and can be stopped.
_BATCHES_PER_REQUEST = 5
# Its form names each execution that was counted.
_MOST_CHOSEN = 10_000
_SAMPLE = 10


def _key_of(request: Request, form: dict[str, str]) -> str | None:
    """It covers all that was asked, so that an edited form isn't taken for a repeat."""
    asked = repr((request.url.path, request.scope["query_string"], sorted(form.items())))
    return hashlib.blake2b(asked.encode(), digest_size=16).hexdigest() if "key" in form else None


def _options_of(action: str, form: dict[str, str]) -> dict[str, object]:
    return {"trust_history": bool(form.get("trust_history"))} if action == "resume" else {}


class Actions:
    """Each public method is an endpoint."""

    def __init__(self, engine: Engine, pages: Pages) -> None:
        self._engine = engine
        self._inspector = inspector_of(engine)
        self._pages = pages

    def _acknowledge(
        self, request: Request, path: str, did: str, name: str, **query: str
    ) -> Response:
        when = f"{self._inspector.now():%H:%M:%S}"
        return RedirectResponse(url(request, path, **query, did=did, name=name, when=when), 303)

    async def on_execution(self, request: Request) -> Response:
        """Give one execution a value, steer it or fork it."""
        # The form for any topic or promise has the action and the name as fields.
        form = await read_form(request, MAX_JSON_BYTES)
        action, name = ({**form, **request.query_params}.get(it, "") for it in ("action", "name"))
        try:
            return await self._act(request, form, action, name)
        except (DurableError, ValueError) as error:
            return await self._pages.execution(request, error, {**form, "name": name})

    async def _act(self, request: Request, form: dict[str, str], did: str, name: str) -> Response:
        engine, id, key = self._engine, execution_id(request), _key_of(request, form)
        if did in _INPUT_KINDS:
            # A browser sends each new line as CRLF, whatever was typed.
            typed = form.get("value", "").replace("\r\n", "\n")
            value = typed if form.get("format") == "text" else read_json(typed, "the value")
            data = codec_of(engine).encode_untyped(value)
            if not await offer(engine, id, _INPUT_KINDS[did], name, data, key):
                did += "-unchecked"
        elif did == "ask":
            arguments = read_json(form.get("value", "{}"), "the arguments")
            asked = key or secrets.token_hex(16)
            await put_request(engine, id, name, arguments, asked)
            return self._acknowledge(request, "execution", did, name, id=id, asked=asked)
        elif did == "fork":
            new_id = form.get("new_id", "").strip()
            await engine.fork(id, new_id, before=form.get("before", ""))
            id, name = new_id, id
        elif did in STEERING:
            await getattr(engine, did)(id, key=key, **_options_of(did, form))
        else:
            raise ValueError(f"the action must be resolve, send, ask, fork, {', '.join(STEERING)}")
        if key is None:
            return RedirectResponse(url(request, "execution", id=id), 303)
        return self._acknowledge(request, "execution", did, name, id=id)

    async def on_schedule(self, request: Request) -> Response:
        """Pause, resume, trigger, backfill or delete a schedule."""
        form, engine = await read_form(request, _SMALL_FORM_BYTES), self._engine
        action, name = (request.query_params.get(each, "") for each in ("action", "name"))
        try:
            if action == "pause":
                await engine.pause_schedule(name)
            elif action == "resume":
                await engine.resume_schedule(name)
            elif action == "unschedule":
                with contextlib.suppress(NotFound):  # The form has been posted twice.
                    await engine.unschedule(name)
            elif action == "trigger":
                name = (await engine.trigger(name, key=_key_of(request, form))).id
            elif action == "backfill":
                name = str(await engine.backfill(name, *self._span_in(form)))
            else:
                raise ValueError(
                    "the action must be pause, resume, trigger, backfill or unschedule"
                )
        except (DurableError, ValueError) as error:
            return await self._pages.schedules(request, error)
        return self._acknowledge(request, "schedules", action, name, after=after_in(request))

    def _span_in(self, form: Mapping[str, str]) -> tuple[datetime, datetime]:
        now = self._inspector.now()
        start, end = (read_time(form.get(it, ""), now, f"the {it}") for it in ("start", "end"))
        return start, end

    async def confirm_backfill(self, request: Request) -> Response:
        """Say how many ticks a backfill would add, and ask."""
        query, batcher = request.query_params, runtime_of(self._engine).batcher
        name, now = query.get("name", ""), self._inspector.now()
        answer = partial(render, request, "backfill.html", path="backfill", name=name, typed=query)
        if "start" not in query:
            return answer(ticks=None)
        try:
            start, end = self._span_in(query)
            ticks = await call_in_trio(batcher.token, lambda: past_ticks(batcher, name, start, end))
        except (DurableError, ValueError) as error:
            return answer(ticks=None, problem=error)
        new = await self._inspector.read(
            lambda reader: [at for at in ticks if reader.execution(tick_id(name, at)) is None]
        )
        return answer(ticks=ticks, new=new, start=start, end=min(end, now), future=end > now)

    def _bulk(self, request: Request, began: int) -> Bulk:
        """The pass that a request is about. ``began`` is in microseconds, as links carry it."""
        if (action := request.query_params.get("action", "")) not in STEERING:
            raise ValueError(f"the action must be one of {', '.join(STEERING)}")
        wanted = search_filter(search_terms(request), moment(began / 1e6))
        if wanted == Filter():
            raise ValueError("acting on many executions needs a search; make one first")
        return Bulk(self._engine, action, wanted, began / 1e6)

    async def confirm_bulk(self, request: Request) -> Response:
        """Choose the executions that an action would touch, show some, and ask."""
        began = int((now := self._inspector.now()).timestamp() * 1e6) + 1
        bulk = self._bulk(request, began)
        more = await bulk.choose(_MOST_CHOSEN)
        workers, rows = await self._inspector.read_with_workers(
            lambda reader, workers: (
                workers,
                [row_of(reader, each) for each in bulk.next_few(reader, _SAMPLE).values() if each],
            )
        )
        why = partial(row_reason, workers=workers, now=now)
        return _render_bulk(
            request, bulk, "confirm.html", began=began, more=more, rows=rows, why=why, now=now
        )

    async def advance_bulk(self, request: Request) -> Response:
        """Do the next few batches, and give the form that does the ones after."""
        form = await read_form(request, _SMALL_FORM_BYTES + 2 * SERIAL_BYTES * _MOST_CHOSEN)
        if (began := number(request, "began")) is None or "chosen" not in form:
            raise ValueError("acting on many executions must be confirmed; go back to the search")
        bulk, packed = self._bulk(request, began), base64.urlsafe_b64decode(form["chosen"])
        bulk.chosen = [packed[at : at + SERIAL_BYTES] for at in range(0, len(packed), SERIAL_BYTES)]
        bulk.options = _options_of(bulk.action, form)
        for _ in range(_BATCHES_PER_REQUEST):
            if bulk.chosen:
                await bulk.advance()
        total, acted = number(request, "total") or 0, (number(request, "acted") or 0) + bulk.done
        progress = {"began": began, "total": total, "acted": acted}
        skipped = max(total - acted - len(bulk.chosen), 0)
        return _render_bulk(request, bulk, "bulk.html", progress=progress, skipped=skipped)


def _render_bulk(request: Request, bulk: Bulk, template: str, **values: Any) -> Response:
    search = search_terms(request)
    return render(
        request,
        template,
        path="bulk",
        query={**search, "action": bulk.action},
        search=search,
        bulk=bulk,
        chosen=base64.urlsafe_b64encode(b"".join(bulk.chosen)).decode(),
        **values,
    )
