"""Dates and times as ISO 8601 text, with a zone's name in brackets after the offset."""

import datetime as dt
import sys
from typing import TypeVar
from zoneinfo import ZoneInfo

import msgspec

from ..mismatch import Mismatch

_Moment = TypeVar("_Moment", dt.datetime, dt.time)

_FOLD = "[fold=1]"
_LONGEST_DATE = len("2030-06-01")


def write_zone(zone: ZoneInfo) -> str:
    if zone.key is None:
        raise Mismatch("a ZoneInfo read from a file has no name to store; use ZoneInfo(name)")
    return zone.key


def _is_pydantics(zone: dt.tzinfo) -> bool:
    """pydantic parses an offset into a class of its own, which equals that ``timezone``."""
    return type(zone) is getattr(sys.modules.get("pydantic_core"), "TzInfo", None)


def _check_offset(zone: dt.tzinfo) -> None:
    # fromisoformat() reads such an offset as UTC.
    if dt.timedelta() < abs(zone.utcoffset(None) or dt.timedelta()) < dt.timedelta(seconds=1):
        raise Mismatch("a UTC offset of less than a second can't be stored; use datetime.UTC")


def write_moment(moment: dt.datetime | dt.time) -> str:
    text, zone = moment.isoformat(), moment.tzinfo
    if type(zone) is ZoneInfo:
        text += f"[{write_zone(zone)}]"
    elif zone is not None and type(zone) is not dt.timezone and not _is_pydantics(zone):
        raise Mismatch(
            f"a time zone of class {type(zone).__name__} can't be stored; "
            "convert to a ZoneInfo or datetime.UTC with astimezone()"
        )
    elif zone is not None and zone is not dt.UTC:
        _check_offset(zone)
    return text + _FOLD if moment.fold else text


def _read(cls: type[_Moment], text: str) -> tuple[_Moment, ZoneInfo | None]:
    stamp, bracket, zone = text.removesuffix(_FOLD).partition("[")
    moment = cls.fromisoformat(stamp)
    if text.endswith(_FOLD):
        moment = moment.replace(fold=1)
    return moment, ZoneInfo(zone.removesuffix("]")) if bracket else None


def read_datetime(text: str) -> dt.datetime:
    if len(text) <= _LONGEST_DATE:
        raise ValueError("a date has no time of day")
    if "[" not in text:
        return dt.datetime.fromisoformat(text)
    moment, zone = _read(dt.datetime, text)
    if zone is None:
        return moment
    local = moment.replace(tzinfo=zone)
    if moment.tzinfo is None or local.utcoffset() == moment.utcoffset():
        return local
    # The zone's rules have changed since this was written. Keep the instant.
    return moment.astimezone(zone)


def read_time(text: str) -> dt.time:
    moment, zone = _read(dt.time, text)
    return moment if zone is None else moment.replace(tzinfo=zone)


def write_duration(duration: dt.timedelta) -> str:
    return str(msgspec.to_builtins(duration))


def read_duration(text: str) -> dt.timedelta:
    try:
        return msgspec.convert(text, dt.timedelta)
    except msgspec.ValidationError as error:
        raise ValueError(text) from error


def write_offset(zone: dt.timezone) -> str:
    _check_offset(zone)
    return dt.time(tzinfo=zone).isoformat().removeprefix("00:00:00")


def read_offset(text: str) -> dt.tzinfo:
    zone = dt.time.fromisoformat(f"00:00:00{text}").tzinfo
    if zone is None:
        raise ValueError(text)
    return zone
