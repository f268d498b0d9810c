"""Forms of the values that hold no others.

Dates and times are ISO 8601 text, with a zone's name in brackets after the offset.
"""

import base64
import contextlib
import datetime as dt
import difflib
import enum
import ipaddress
import math
import operator
import pathlib
import re
import sys
from collections.abc import Collection, Iterable
from decimal import Decimal
from fractions import Fraction
from functools import partial, reduce
from types import NoneType
from typing import Any, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from . import tags
from .form import DECIMALS, Form, Walk, reading
from .refusals import Mismatch, Unstorable, blaming, brief, describe
from .renames import remedy, renames_of
from .tags import CONTENT, envelope, tag_of, to_json

_Moment = TypeVar("_Moment", dt.datetime, dt.time)

_FOLD = "[fold=1]"
_MEMBER_SIZE = len(to_json(envelope(tags.MEMBER, [])))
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


def read_moment(cls: type[_Moment], text: str) -> _Moment:
    if cls is dt.datetime and len(text) <= _LONGEST_DATE:
        raise ValueError("a date has no time of day")
    if "[" not in text:
        return cls.fromisoformat(text)
    stamp, bracket, name = text.removesuffix(_FOLD).partition("[")
    moment = cls.fromisoformat(stamp).replace(fold=int(text.endswith(_FOLD)))
    local = moment.replace(tzinfo=ZoneInfo(name.removesuffix("]"))) if bracket else moment
    if isinstance(moment, dt.datetime) and moment.utcoffset() not in (None, local.utcoffset()):
        # The zone's rules have changed since this was written. Keep the instant.
        return moment.astimezone(local.tzinfo)
    return local


def write_offset(zone: dt.timezone) -> str:
    _check_offset(zone)
    return dt.time(tzinfo=zone).isoformat().removeprefix("00:00:00")


def read_offset(text: str) -> dt.tzinfo:
    if (zone := dt.time.fromisoformat(f"00:00:00{text}").tzinfo) is None:
        raise ValueError(text)
    return zone


# Python may be set to refuse decimal text of more than 640 digits, which is slow to convert.
_MAX_DECIMAL_BITS = 2048


class Verbatim(Form):
    """A type that JSON has too."""

    def __init__(self, cls: type) -> None:
        super().__init__("None" if cls is NoneType else cls.__name__, [cls], [cls])
        self.cls = cls

    def dump(self, value: Any, walk: Walk) -> Any:
        return value if type(value) is self.cls else self.dump_other(value, walk)

    def load(self, data: Any) -> Any:
        return data if type(data) is self.cls else self.load_other(data)

    def inline(self) -> Collection[type]:
        return self.classes


class Str(Verbatim):
    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is not str:
            return self.dump_other(value, walk)
        walk.charge(len(value))
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError:
            problem = "the text has a lone surrogate, which isn't valid Unicode; pass bytes instead"
            raise Mismatch(problem) from None
        return value


class Int(Verbatim):
    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is not int:
            return self.dump_other(value, walk)
        if value.bit_length() < 64:
            return value
        walk.charge(value.bit_length() // 4)
        return (
            value if value.bit_length() <= _MAX_DECIMAL_BITS else envelope(tags.BIG_INT, hex(value))
        )

    def load_other(self, data: Any) -> Any:
        if tag_of(data) == tags.BIG_INT:
            with contextlib.suppress(TypeError, ValueError):
                return int(data.get(CONTENT), 16)
        return super().load_other(data)


def _widened(number: int) -> float:
    """The equal float if there is one, so that nothing is rounded."""
    return float(number) if number.bit_length() < 1024 and float(number) == number else number


class Float(Verbatim):
    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is float:
            if math.isfinite(value):
                return value
            name = "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
            return envelope(tags.NON_FINITE, name)
        if type(value) is not int:
            return self.dump_other(value, walk)
        number = _widened(value)
        return number if type(number) is float else INT.dump(value, walk)

    def load_other(self, data: Any) -> Any:
        if type(data) is int or tag_of(data) == tags.BIG_INT:
            return _widened(INT.load(data))
        # A person may write "NaN" bare. In an input that is text, which a str has stored.
        text = None if reading.get().is_input else data
        name = data.get(CONTENT) if tag_of(data) == tags.NON_FINITE else text
        if type(name) is str and name in tags.NON_FINITE_FLOATS:
            return tags.NON_FINITE_FLOATS[name]
        return super().load_other(data)


NONE, BOOL = Verbatim(NoneType), Verbatim(bool)
STR, INT, FLOAT = Str(str), Int(int), Float(float)


class Text(Form):
    """A type that is stored as a string."""

    def __init__(self, cls: Any, example: str, write: Any = str, read: Any = None) -> None:
        super().__init__(cls.__name__, [cls], [str])
        self.cls, self.example, self.write, self._read = cls, example, write, read or cls

    def inline(self) -> Collection[type]:
        return self.classes if self.cls is Decimal else ()

    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is not self.cls:
            return self.dump_other(value, walk)
        return STR.dump(self.write(value), walk)

    def load(self, data: Any) -> Any:
        try:
            if type(data) is str:
                return self._read(data)
        except (ValueError, ArithmeticError, LookupError, OSError, re.error, msgspec.MsgspecError):
            pass
        if type(data) is int and self.cls in (Decimal, Fraction):  # A JSON fraction would round.
            return self.cls(data)
        if tag_of(data) in (tags.SECRET, tags.MEMBER):
            return self.load_other(data)
        raise Mismatch(
            f'expected {self.label} as a string such as "{self.example}", got {describe(data)}'
        )


class Binary(Text):
    def __init__(self, cls: type) -> None:
        super().__init__(cls, "aGk=", read=lambda text: cls(base64.b64decode(text, validate=True)))
        self.write = lambda value: base64.b64encode(value).decode()

    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is self.cls and len(value) > walk.room:  # Before it is written out.
            walk.charge(len(value))
        return super().dump(value, walk)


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
    *(NONE, BOOL, STR, INT, FLOAT, Binary(bytes), Binary(bytearray)),
    Text(Decimal, "12.50", DECIMALS.to_sci_string, lambda text: Decimal(text, DECIMALS)),
    Text(Fraction, "1/3", read=_read_fraction),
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
    Text(dt.datetime, "2030-06-01T09:30:00Z", write_moment, partial(read_moment, dt.datetime)),
    Text(dt.time, "09:30:00", write_moment, partial(read_moment, dt.time)),
    Text(dt.timedelta, "PT90S", msgspec.to_builtins, partial(msgspec.convert, type=dt.timedelta)),
    Text(dt.timezone, "+02:00", write_offset, read_offset),
    Text(ZoneInfo, "Europe/Paris", write_zone),
]
SCALARS: dict[type, Form] = {form.classes[0]: form for form in _FORMS}
SCALARS_BY_LABEL = {form.label: form for form in _FORMS}


class Choice(Form):
    """One of a fixed set of values: a Literal, or an enum."""

    def __init__(self, label: str, options: Iterable[tuple[Any, Any]]) -> None:
        # The types are in the keys because True == 1.
        self._data = {(type(value), value): data for value, data in options}
        #: Each value, and its data without any name.
        self.pairs = [(value, tags.by_value(data)) for (_, value), data in self._data.items()]
        self._values = {(type(data), data): value for value, data in self.pairs}
        if len(self._values) < len(self._data):
            raise Unstorable(f"two of the values of {label} would be stored alike")
        super().__init__(label, {cls for cls, _ in self._data}, (kind for kind, _ in self._values))
        self._enums = [cls for cls in self.classes if issubclass(cls, enum.Enum)]
        self.has_names = bool(self._enums)
        self._writes_names = any(map(tags.member_of, self._data.values()))

    def dump(self, value: Any, walk: Walk) -> Any:
        try:
            data = self._data[type(value), value]
        except (KeyError, TypeError):
            return self.dump_other(value, walk)
        if self._writes_names and type(data) is dict:
            walk.charge(_MEMBER_SIZE)
        return data

    def unexpected(self, found: object) -> Mismatch:
        return Mismatch(f"expected {self.label}, got {describe(found)}")

    def resembles(self, data: Any) -> bool:
        if tags.member_of(data):
            with contextlib.suppress(Mismatch):
                self.load(data)
                return True
        return type(data) in self.kinds and (type(data), data) in self._values

    def load(self, data: Any) -> Any:
        if type(data) is dict and (member := tags.member_of(data)):
            return self._load_member(member) if self.has_names else self.load(member[0])
        try:
            value = self._values[type(data), data]
        except (KeyError, TypeError):
            return self.load_other(data)
        if self._writes_names and type(self._data[type(value), value]) is dict:
            reading.get().incomplete = True  # Today's code said which member this is.
        return value

    def _load_member(self, member: list[Any]) -> Any:
        found, refusal = [], None
        for cls in self._enums:
            try:
                if (cls, value := _member_now(cls, member[1:])) in self._data:
                    found.append(value)
            except Mismatch as mismatch:
                refusal = mismatch
        if len(found) == 1:
            return found[0]
        # Text that is still an option says which is meant, whatever its name has become. So does
        # any value, between the namesakes of a Literal that has several enums.
        if (found or (refusal and type(member[0]) is str)) and self.resembles(member[0]):
            return self.load(member[0])
        raise refusal or Mismatch(f"expected {self.label}, got the member {brief(member[1])}")

    def load_other(self, data: Any) -> Any:
        options = ", ".join(to_json(each).decode()[:100] for _, each in self.pairs[:20])
        raise Mismatch(f"expected {self.label} (one of {options}), got {describe(data)}") from None


def _member_now(cls: Any, names: list[Any]) -> Any:
    """The member that had this name, or the flag of these. A number is bits that had no name."""
    is_flag, found = issubclass(cls, enum.Flag), []
    for name in names:
        if type(name) is not str:
            if not is_flag:
                raise Mismatch(f"expected the name of a member, got {describe(name)}")
            found.append(INT.load(name))
            continue
        if (member := cls.__members__.get(name)) is None or member.name != name:
            member = cls.__members__.get(renames_of(cls).get(name) or name)
        if member is None:
            problem = f"{cls.__name__} has no member {brief(name)}"
            # Any of the others would be accepted, so only one that looks alike is suggested.
            likely = difflib.get_close_matches(name, cls.__members__, 1) or ["ITS_NEW_NAME"]
            raise Mismatch(problem + remedy(cls.__name__, [name], likely))
        found.append(member.value if is_flag else member)
    if is_flag:
        return _flag(cls, reduce(operator.or_, found))
    if len(found) > 1:
        raise Mismatch(f"expected one member of {cls.__name__}, got {len(found)}")
    return found[0]


def _flag(cls: type[enum.Flag], bits: int) -> enum.Flag:
    with blaming(cls.__name__):
        return cls(bits)


class EnumChoice(Choice):
    """An enum. A member is stored as its value if JSON can hold them all, and else as its name.

    A value that doesn't imply the name has the name with it, since ``auto()`` gives that value to
    another member as soon as one is put in front.
    """

    def __init__(self, cls: type[enum.Enum]) -> None:
        has_json_values = all(is_json_scalar(member.value) for member in cls)

        def data(name: str, value: Any) -> Any:
            if not has_json_values:
                return name
            return value if value in (name, name.lower()) else envelope(tags.MEMBER, [value, name])

        super().__init__(cls.__name__, ((m, data(m.name, m.value)) for m in cls))
        self.cls = cls

    def _renamed(self, data: Any) -> Any:
        if type(data) is not str:
            return None
        renames = renames_of(self.cls)
        # A member's value is often its name in lower case, as auto() makes it.
        name = renames.get(data) or renames.get(data.upper())
        return self.cls.__members__.get(name or "")

    def resembles(self, data: Any) -> bool:
        return super().resembles(data) or self._renamed(data) is not None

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
    has_names = True

    def __init__(self, cls: type[enum.Flag]) -> None:
        super().__init__(cls.__name__, [cls], [int])
        self.cls = cls
        self._bits = sorted((member.name, member.value) for member in cls)
        self._named = sum(bit for _, bit in self._bits)

    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) not in self.classes:
            raise self.unexpected(value)
        data = INT.dump(bits := value.value, walk)
        if not (names := [name for name, bit in self._bits if bits & bit]):
            return data
        walk.charge(_MEMBER_SIZE)
        unnamed = [INT.dump(rest, walk)] if (rest := bits & ~self._named) else []
        return envelope(tags.MEMBER, [data, *names, *unnamed])

    def load(self, data: Any) -> Any:
        if (member := tags.member_of(data)) and tags.kind_of(member[0]) is int:
            return _member_now(self.cls, member[1:])
        if (bits := INT.load(data)) & self._named:
            reading.get().incomplete = True  # Today's code said which members these are.
        return _flag(self.cls, bits)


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
    return EnumChoice(cls)


class Singleton(Form):
    """A sentinel that is its own annotation, such as pydantic's ``MISSING``."""

    def __init__(self, value: Any) -> None:
        super().__init__(repr(value).strip("<>"), [type(value)], [dict])
        self._value = value

    def dump(self, value: Any, walk: Walk) -> Any:
        if value is not self._value:
            raise self.unexpected(value)
        return envelope(self.label, None)

    def load(self, data: Any) -> Any:
        if tag_of(data) != self.label:
            raise self.unexpected(data)
        return self._value
