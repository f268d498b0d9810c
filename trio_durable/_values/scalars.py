"""Forms of the values that hold no others.

Dates and times are ISO 8601 text, with a zone's name in brackets after the offset.
"""

import base64
import datetime as dt
import enum
import ipaddress
import math
import pathlib
import re
import sys
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal
from fractions import Fraction
from functools import partial
from types import NoneType
from typing import Any, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from .data import (
    BIG_INT,
    CONTENT,
    NON_FINITE,
    NON_FINITE_FLOATS,
    SECRET,
    Mismatch,
    Unstorable,
    brief,
    describe,
    envelope,
    raised_by,
    tag_of,
    to_json,
)
from .form import DECIMALS, Form, Walk, reading
from .renames import remedy, renames_of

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
    if moment.tzinfo is dt.UTC and type(moment) is dt.datetime and not moment.fold:
        return f"{msgspec.to_builtins(moment)[:-1]}+00:00"  # The same text, several times quicker.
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


def write_offset(zone: dt.timezone) -> str:
    _check_offset(zone)
    return dt.time(tzinfo=zone).isoformat().removeprefix("00:00:00")


def read_offset(text: str) -> dt.tzinfo:
    zone = dt.time.fromisoformat(f"00:00:00{text}").tzinfo
    if zone is None:
        raise ValueError(text)
    return zone


# An input's outline lists no more of one enum's members.
_MOST_MEMBERS = 256

# Python may be set to refuse decimal text of more than 640 digits, which is slow to convert.
_MAX_DECIMAL_BITS = 2048


class Verbatim(Form):
    """A type that JSON has too."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.label = "None" if cls is NoneType else cls.__name__
        self.classes = (cls,)
        self.kinds = frozenset(self.classes)

    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is self.cls:
            return value
        return self.dump_other(value, walk)

    def load(self, data: Any) -> Any:
        if type(data) is self.cls:
            return data
        return self.load_other(data)

    def inline(self) -> Collection[type]:
        return self.classes


class Str(Verbatim):
    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is not str:
            return self.dump_other(value, walk)
        walk.charge(len(value))
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise Mismatch(
                    "the text has a lone surrogate, which isn't valid Unicode; pass bytes instead"
                ) from None
        return value


class Int(Verbatim):
    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is not int:
            return self.dump_other(value, walk)
        if value.bit_length() < 64:
            return value
        walk.charge(value.bit_length() // 4)
        return value if value.bit_length() <= _MAX_DECIMAL_BITS else envelope(BIG_INT, hex(value))

    def load(self, data: Any) -> Any:
        if type(data) is int:
            return data
        if tag_of(data) == BIG_INT:
            try:
                return int(data.get(CONTENT), 16)
            except (TypeError, ValueError):
                pass
        return self.load_other(data)


def _widened(number: int) -> float:
    """The equal float if there is one, so that nothing is rounded."""
    return float(number) if number.bit_length() < 1024 and float(number) == number else number


class Float(Verbatim):
    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is float:
            if math.isfinite(value):
                return value
            name = "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
            return envelope(NON_FINITE, name)
        if type(value) is not int:
            return self.dump_other(value, walk)
        number = _widened(value)
        return number if type(number) is float else INT.dump(value, walk)

    def load(self, data: Any) -> Any:
        if type(data) is float:
            return data
        if type(data) is int or tag_of(data) == BIG_INT:
            return _widened(INT.load(data))
        # A person may write "NaN" bare. In an input that is text, which a str has stored.
        bare = None if reading.get().is_input else data
        name = data.get(CONTENT) if tag_of(data) == NON_FINITE else bare
        if type(name) is str and name in NON_FINITE_FLOATS:
            return NON_FINITE_FLOATS[name]
        return self.load_other(data)


NONE = Verbatim(NoneType)
BOOL = Verbatim(bool)
STR = Str(str)
INT = Int(int)
FLOAT = Float(float)


class Text(Form):
    """A type that is stored as a string."""

    kinds = frozenset({str})

    def __init__(
        self,
        cls: type,
        example: str,
        write: Callable[[Any], str] = str,
        read: Callable[[str], Any] | None = None,
    ) -> None:
        self.cls: Any = cls
        self.label = cls.__name__
        self.classes = (cls,)
        self.example = example
        self.write = write
        self._read = read or cls

    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is not self.cls:
            return self.dump_other(value, walk)
        return STR.dump(self.write(value), walk)

    def load(self, data: Any) -> Any:
        try:
            return self._read(data) if type(data) is str else self.load_other(data)
        except (ValueError, ArithmeticError, LookupError, OSError, re.error, msgspec.MsgspecError):
            pass
        return self.load_other(data)

    def load_other(self, data: Any) -> Any:
        if tag_of(data) == SECRET:
            return super().load_other(data)
        raise Mismatch(
            f'expected {self.label} as a string such as "{self.example}", got {describe(data)}'
        )


class Binary(Text):
    def __init__(self, cls: type) -> None:
        super().__init__(
            cls,
            "aGk=",
            lambda value: base64.b64encode(value).decode(),
            lambda text: cls(base64.b64decode(text, validate=True)),
        )

    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is self.cls and len(value) > walk.room:
            walk.charge(len(value))
        return super().dump(value, walk)


class Exact(Text):
    """A number that a JSON fraction would round, though a JSON integer is safe."""

    def inline(self) -> Collection[type]:
        return (Decimal,) if self.cls is Decimal else ()

    def load_other(self, data: Any) -> Any:
        return self.cls(data) if type(data) is int else super().load_other(data)


def _read_uuid(text: str) -> UUID:
    try:
        return msgspec.convert(text, UUID)
    except msgspec.ValidationError:
        return UUID(text)  # It is slower, but takes braces and URNs too.


def _write_pattern(pattern: re.Pattern[Any]) -> str:
    if type(pattern.pattern) is not str or re.compile(pattern.pattern) != pattern:
        raise Mismatch("only a pattern's text is stored; write its flags in it, as in (?i)")
    return pattern.pattern


def _read_fraction(text: str) -> Fraction:
    # Fraction(text) would expand an exponent of any size.
    numerator, _, denominator = text.partition("/")
    return Fraction(int(numerator), int(denominator or 1))


_FORMS: list[Form] = [
    NONE,
    BOOL,
    STR,
    INT,
    FLOAT,
    Binary(bytes),
    Binary(bytearray),
    Exact(Decimal, "12.50", DECIMALS.to_sci_string, lambda text: Decimal(text, DECIMALS)),
    Exact(Fraction, "1/3", read=_read_fraction),
    Text(complex, "1+2j"),
    Text(UUID, "8f14e45f-ceea-467f-a0e6-1c3b5d9e7a21", msgspec.to_builtins, _read_uuid),
    Text(pathlib.PosixPath, "reports/june.csv"),
    Text(pathlib.PurePosixPath, "reports/june.csv"),
    Text(pathlib.PureWindowsPath, "reports/june.csv"),
    Text(ipaddress.IPv4Address, "192.0.2.1"),
    Text(ipaddress.IPv6Address, "2001:db8::1"),
    Text(ipaddress.IPv4Interface, "192.0.2.1/24"),
    Text(ipaddress.IPv6Interface, "2001:db8::1/32"),
    Text(ipaddress.IPv4Network, "192.0.2.0/24"),
    Text(ipaddress.IPv6Network, "2001:db8::/32"),
    Text(re.Pattern, "[a-z]+", _write_pattern, re.compile),
    Text(dt.date, "2030-06-01", read=dt.date.fromisoformat),
    Text(dt.datetime, "2030-06-01T09:30:00Z", write_moment, read_datetime),
    Text(dt.time, "09:30:00", write_moment, read_time),
    Text(dt.timedelta, "PT90S", msgspec.to_builtins, partial(msgspec.convert, type=dt.timedelta)),
    Text(dt.timezone, "+02:00", write_offset, read_offset),
    Text(ZoneInfo, "Europe/Paris", write_zone),
]
SCALARS: dict[type, Form] = {form.classes[0]: form for form in _FORMS}
SCALARS_BY_LABEL = {form.label: form for form in _FORMS}


class Choice(Form):
    """One of a fixed set of values: a Literal, or an enum."""

    def __init__(self, label: str, options: Iterable[tuple[Any, Any]]) -> None:
        self.label = label
        #: Each value, and its data.
        self.pairs = pairs = list(options)
        # The types are in the keys because True == 1.
        self._data = {(type(value), value): data for value, data in pairs}
        self._values = {(type(data), data): value for value, data in pairs}
        if len(self._values) < len(self._data):
            raise Unstorable(f"two of the values of {label} would be stored alike")
        self.classes = tuple({cls for cls, _ in self._data})
        self.kinds = frozenset(kind for kind, _ in self._values)

    def dump(self, value: Any, walk: Walk) -> Any:
        try:
            return self._data[type(value), value]
        except (KeyError, TypeError):
            return self.dump_other(value, walk)

    def unexpected(self, found: object) -> Mismatch:
        return Mismatch(f"expected {self.label}, got {describe(found)}")

    def resembles(self, data: Any) -> bool:
        return type(data) in self.kinds and (type(data), data) in self._values

    def load(self, data: Any) -> Any:
        try:
            return self._values[type(data), data]
        except (KeyError, TypeError):
            return self.load_other(data)

    def load_other(self, data: Any) -> Any:
        options = ", ".join(to_json(each).decode()[:100] for _, each in self.pairs[:20])
        raise Mismatch(f"expected {self.label} (one of {options}), got {describe(data)}") from None


def _member_now(cls: Any, name: str) -> Any:
    """The member that had this name."""
    if (member := cls.__members__.get(renames_of(cls).get(name) or name)) is None:
        problem = f"{cls.__name__} has no member {brief(name)}"
        raise Mismatch(problem + remedy(cls.__name__, [name], list(cls.__members__)))
    return member


class EnumChoice(Choice):
    """An enum. A member is stored as its value if JSON can hold them all, and else as its name."""

    def __init__(self, cls: type[enum.Enum], options: Iterable[tuple[Any, Any]]) -> None:
        super().__init__(cls.__name__, options)
        self.cls = cls

    def members(self) -> dict[str, Any]:
        """The data of each member whose name doesn't imply it, as it doesn't a number."""
        found = {m.name: data for m, data in self.pairs if data not in (m.name, m.name.lower())}
        return found if len(found) <= _MOST_MEMBERS else {}

    def _renamed(self, data: Any) -> Any:
        if type(data) is not str:
            return None
        renames = renames_of(self.cls)
        # A member's value is often its name in lower case, as auto() makes it.
        name = renames.get(data) or renames.get(data.upper())
        return self.cls.__members__.get(name or "")

    def _stored_name(self, data: Any) -> str | None:
        """The name of the member that an input's outline has for this data."""
        for name, stored in reading.get().members.get(self.cls, {}).items():
            # Text that is still a member's value says which is meant, whatever its name has become.
            is_evident = type(data) is str and name not in self.cls.__members__
            is_same = type(stored) is type(data) and stored == data
            if is_same and not (is_evident and super().resembles(data)):
                return name
        return None

    def resembles(self, data: Any) -> bool:
        return super().resembles(data) or self._renamed(data) is not None

    def load(self, data: Any) -> Any:
        if reading.get().members and (name := self._stored_name(data)) is not None:
            return _member_now(self.cls, name)
        return super().load(data)

    def load_other(self, data: Any) -> Any:
        if (member := self._renamed(data)) is not None:
            return member
        try:
            return super().load_other(data)
        except Mismatch as mismatch:
            if type(data) is str and len(data) < 100:
                mismatch.problem += remedy(self.label, [data], list(self.cls.__members__))
            raise


class Flags(Form):
    kinds = frozenset({int})

    def __init__(self, cls: type[enum.Flag]) -> None:
        self.label, self.classes, self.cls = cls.__name__, (cls,), cls

    def members(self) -> dict[str, Any]:
        return {member.name or "": member.value for member in self.cls}

    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) not in self.classes:
            raise self.unexpected(value)
        return INT.dump(value.value, walk)

    def load(self, data: Any) -> Any:
        bits = unnamed = INT.load(data)
        named = 0
        for name, bit in reading.get().members.get(self.cls, {}).items():
            if bits & bit:
                named, unnamed = named | _member_now(self.cls, name).value, unnamed & ~bit
        try:
            return self.cls(named | unnamed)
        except Exception as error:
            raise raised_by(self.label, error) from error


def is_json_scalar(value: object) -> bool:
    """Whether JSON holds the value as it is."""
    if type(value) is int:
        return value.bit_length() <= _MAX_DECIMAL_BITS
    if type(value) is float:
        return math.isfinite(value)
    return type(value) in (NoneType, bool, str)


def enum_form(cls: type[enum.Enum]) -> Form:
    if issubclass(cls, enum.Flag):
        return Flags(cls)
    if not cls.__members__:
        raise Unstorable(f"the enum {cls.__name__} has no members; declare one that has")
    by_value = all(is_json_scalar(member.value) for member in cls)
    return EnumChoice(cls, ((m, m.value if by_value else m.name) for m in cls))


class Singleton(Form):
    """A sentinel that is its own annotation, such as pydantic's ``MISSING``."""

    kinds = frozenset({dict})

    def __init__(self, value: Any) -> None:
        self._value = value
        self.label, self.classes = repr(value).strip("<>"), (type(value),)

    def dump(self, value: Any, walk: Walk) -> Any:
        if value is not self._value:
            raise self.unexpected(value)
        return envelope(self.label, None)

    def load(self, data: Any) -> Any:
        if tag_of(data) != self.label:
            raise self.unexpected(data)
        return self._value
