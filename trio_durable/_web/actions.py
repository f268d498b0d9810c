"""What the page's buttons do.

Each form carries a key, which the store keeps with the action. So a form that is posted again,
even to a server that has restarted, takes effect once.
"""

import base64
import contextlib
import hashlib
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from starlette.responses import Response

from .._api.engine import runtime_of
from .._api.schedules import past_ticks
from .._errors import DurableError, NotFound
from .._inspect.history import moment
from .._inspect.listing import row_of
from .._operator.actions import STEERING, Bulk, check_input, put_request, steer
from .._operator.typed import MAX_JSON_BYTES, read_filter, read_json, read_time
from .._portal import call_in_trio
from .._records.journal import Kind
from .._records.keys import SERIAL_BYTES
from .._transitions.find import Filter
from .._transitions.schedules import tick_id
from . import pages
from .visit import SMALL_FORM_BYTES, Visit

_PRIORITIES = [str(each) for each in range(11)]
# A bulk action goes on through many requests, so that it shows progress and can be stopped.
_BATCHES_PER_REQUEST = 5
# Its form names each execution that was counted.
_MOST_CHOSEN = 10_000
_SAMPLE = 10


def _key_of(visit: Visit, form: dict[str, str]) -> str:
    """It covers all that was asked, so that an edited form isn't taken for a repeat."""
    form = {"key": secrets.token_hex()} | form  # A script may give none.
    asked = repr((visit.path, visit.request.scope["query_string"], sorted(form.items())))
    return hashlib.blake2b(asked.encode(), digest_size=16).hexdigest()


def _options_of(action: str, form: dict[str, str]) -> dict[str, Any]:
    if action == "set_priority":
        if form.get("priority") not in _PRIORITIES:
            raise ValueError("the priority must be a whole number from 0 to 10")
        return {"priority": int(form["priority"])}
    return {"trust_history": bool(form.get("trust_history"))} if action == "resume" else {}


async def on_execution(visit: Visit) -> Response:
    """Give one execution a value, steer it or fork it."""
    form = await visit.form(MAX_JSON_BYTES)
    # The form for any topic or promise has the action and the name as fields.
    action, name = (visit.text(each) or form.get(each, "") for each in ("action", "name"))
    try:
        return await _act(visit, form, action, name)
    except (DurableError, ValueError) as error:
        return await pages.execution(visit, error, {**form, "name": name})


async def _act(visit: Visit, form: dict[str, str], action: str, name: str) -> Response:
    engine, id, key = visit.engine, visit.id, _key_of(visit, form)
    if action in ("resolve", "send"):
        # A browser sends each new line as CRLF, whatever was typed.
        typed = form.get("value", "").replace("\r\n", "\n")
        value = typed if form.get("format") == "text" else read_json(typed, "the value")
        kind = Kind.PROMISE if action == "resolve" else Kind.RECEIVE
        checked = await check_input(engine, id, kind, name, value)
        if kind is Kind.PROMISE:
            await engine.resolve(id, name, value)
        else:
            await engine.send(id, name, value, key=key)
        return visit.acknowledge(action if checked else f"{action}-unchecked", name, id=id)
    if action == "ask":
        await put_request(
            engine, id, name, read_json(form.get("value", "{}"), "the arguments"), key
        )
        return visit.acknowledge(action, name, id=id, asked=key)
    if action == "fork":
        fork = await engine.fork(id, form.get("new_id", "").strip(), before=form.get("before", ""))
        return visit.acknowledge(action, id, id=fork.id)
    if action not in STEERING:
        raise ValueError(f"the action must be resolve, send, ask, fork, {', '.join(STEERING)}")
    await steer(engine, action, id, _options_of(action, form), key)
    return visit.acknowledge(action, name, id=id)


async def on_schedule(visit: Visit) -> Response:
    """Pause, resume, trigger, backfill or delete a schedule."""
    form, engine = await visit.form(), visit.engine
    action, name = visit.text("action"), visit.text("name")
    try:
        if action == "pause":
            await engine.pause_schedule(name)
        elif action == "resume":
            await engine.resume_schedule(name)
        elif action == "unschedule":
            with contextlib.suppress(NotFound):  # The form has been posted twice.
                await engine.unschedule(name)
        elif action == "trigger":
            name = (await engine.trigger(name, key=_key_of(visit, form))).id
        elif action == "backfill":
            name = str(await engine.backfill(name, *_span_in(form, visit.inspector.now())))
        else:
            raise ValueError("the action must be pause, resume, trigger, backfill or unschedule")
    except (DurableError, ValueError) as error:
        return await pages.schedules(visit, error)
    return visit.acknowledge(action, name, after=visit.after)


def _span_in(form: Mapping[str, str], now: datetime) -> list[datetime]:
    return [read_time(form.get(each, ""), now, f"the {each}") for each in ("start", "end")]


async def confirm_backfill(visit: Visit) -> Response:
    """Say how many ticks a backfill would add, and ask."""
    query = {each: visit.text(each) for each in ("name", "start", "end")}
    name, batcher = query["name"], runtime_of(visit.engine).batcher
    if not query["start"]:
        return visit.render("backfill", query=query, ticks=None)
    try:
        start, end = _span_in(query, visit.inspector.now())
        ticks = await call_in_trio(batcher.token, lambda: past_ticks(batcher, name, start, end))
    except (DurableError, ValueError) as error:
        return visit.render("backfill", error, query=query, ticks=None)
    new = await visit.inspector.read(
        lambda reader: [at for at in ticks if reader.execution(tick_id(name, at)) is None]
    )
    return visit.render("backfill", query=query, ticks=ticks, new=new, start=start, end=end)


def _bulk(visit: Visit, began: int) -> Bulk:
    """The pass that a request is about. ``began`` is in microseconds, as links carry it."""
    if (action := visit.text("action")) not in STEERING:
        raise ValueError(f"the action must be one of {', '.join(STEERING)}")
    if (wanted := read_filter(moment(began / 1e6), visit.search)) == Filter():
        raise ValueError("acting on many executions needs a search; make one first")
    return Bulk(visit.engine, action, wanted, began / 1e6)


async def confirm_bulk(visit: Visit) -> Response:
    """Choose the executions that an action would touch, show some, and ask."""
    bulk = _bulk(visit, began := int(visit.inspector.now().timestamp() * 1e6) + 1)
    more = await bulk.choose(_MOST_CHOSEN)
    workers, rows = await visit.inspector.read_with_workers(
        lambda reader, up: (up, [row_of(reader, each) for each in bulk.next_few(reader, _SAMPLE)])
    )
    return _render_bulk(visit, bulk, "confirm", began=began, more=more, rows=rows, workers=workers)


async def advance_bulk(visit: Visit) -> Response:
    """Do the next few batches, and give the form that does the ones after."""
    form = await visit.form(SMALL_FORM_BYTES + 2 * SERIAL_BYTES * _MOST_CHOSEN)
    if not (began := visit.number("began")) or "chosen" not in form:
        raise ValueError("acting on many executions must be confirmed; go back to the search")
    bulk, packed = _bulk(visit, began), base64.urlsafe_b64decode(form["chosen"])
    bulk.chosen = [packed[at : at + SERIAL_BYTES] for at in range(0, len(packed), SERIAL_BYTES)]
    bulk.options = _options_of(bulk.action, form)
    for _ in range(_BATCHES_PER_REQUEST):
        if bulk.chosen:
            await bulk.advance()
    total, acted = visit.number("total"), visit.number("acted") + bulk.done
    progress = {"began": began, "total": total, "acted": acted}
    skipped = max(total - acted - len(bulk.chosen), 0)
    return _render_bulk(visit, bulk, "bulk", progress=progress, skipped=skipped)


def _render_bulk(visit: Visit, bulk: Bulk, template: str, **values: Any) -> Response:
    query = {**visit.search, "action": bulk.action}
    chosen = base64.urlsafe_b64encode(b"".join(bulk.chosen)).decode()
    return visit.render(
        template, query=query, search=visit.search, bulk=bulk, chosen=chosen, **values
    )
