"""A store's URL, taken apart. No error here quotes it: any part may be a misplaced password."""

import math
import re
from contextlib import suppress
from urllib.parse import unquote

import attrs
import psycopg
from psycopg.conninfo import conninfo_to_dict

from ..._errors import StoreError

MIN_LEASE = 0.1
MAX_LEASE = 86_400

# Stricter than libpq, which would take a piece of a mistyped password for a host or a database,
# and quote it in an error.
_URL = re.compile(r"(postgres(?:ql)?://)((?:[^@/?]*@)?[^@?=]*)(?:\?([^@]*))?", re.IGNORECASE)
_OWN_OPTIONS = {"lease": "15", "schema": "trio_durable"}
_LIBPQ_DEFAULTS = {
    "connect_timeout": "5",
    "fallback_application_name": "trio_durable",
    # A server that vanishes without a word is given up after about 15 s.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "5",
    "tcp_user_timeout": "15000",
}


@attrs.frozen
class Address:
    """Where a store is, and how to use it."""

    parameters: dict[str, str] = attrs.field(repr=False)
    schema: str
    lease: float

    @property
    def term(self) -> float:
        """Seconds without a renewal until a worker is dead. The lease's rest is for takeover."""
        return self.lease * 0.9

    def redact(self, message: str) -> str:
        """A message from libpq or the server, on one line and without the passwords."""
        for name in ("password", "sslpassword"):
            if secret := self.parameters.get(name):
                message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
        return " ".join(message.split())


def parse_address(url: str) -> Address:
    """Separate our options from libpq's, and check both."""
    match = _URL.fullmatch(url.strip())
    if match is None or "\0" in url:
        raise _malformed()
    scheme, location, query = match.groups("")
    own = dict(_OWN_OPTIONS)
    others = []
    for option in filter(None, query.split("&")):
        name, _, value = option.partition("=")
        if name in own:
            own[name] = unquote(value)
        else:
            others.append(option)
    parameters = _libpq_parameters(f"{scheme.lower()}{location}?{'&'.join(others)}")
    # libpq tells a primary by the server's greeting, which a pooler may repeat from before a
    # promotion. The connector asks the server itself instead.
    if parameters.get("target_session_attrs") == "primary":
        del parameters["target_session_attrs"]
    return Address(
        _LIBPQ_DEFAULTS | parameters | {"client_encoding": "SQL_ASCII"},
        _schema(own["schema"]),
        _lease(own["lease"]),
    )


def _libpq_parameters(url: str) -> dict[str, str]:
    # libpq's complaints quote the URL, so they mustn't even be the context of ours.
    with suppress(psycopg.Error, UnicodeError):
        parameters = {name: str(value) for name, value in conninfo_to_dict(url).items()}
        port, user = parameters.get("port", ""), parameters.get("user", "")
        if re.fullmatch(r"[0-9,]*", port) and ":" not in user:
            return parameters
    raise _malformed()


def _malformed() -> StoreError:
    return StoreError(
        "The PostgreSQL URL is malformed (it isn't shown, as it may hold a password). Write it as "
        "postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, with a numeric port and no "
        "options but lease, schema and libpq's. Within a part, percent-encode @ / ? & = % and "
        "space as %40 %2F %3F %26 %3D %25 and %20."
    )


def _schema(name: str) -> str:
    if not re.fullmatch(r"(?!pg_)[A-Za-z0-9_-]{1,63}", name):
        raise StoreError(
            "The URL's schema option must be 1 to 63 ASCII letters, digits, hyphens and "
            "underscores, and not begin with pg_."
        )
    return name


def _lease(text: str) -> float:
    seconds = math.nan
    with suppress(ValueError):
        seconds = float(text)
    if not MIN_LEASE <= seconds <= MAX_LEASE:
        raise StoreError(
            f"The URL's lease option must be a number of seconds from {MIN_LEASE} to {MAX_LEASE}, "
            "such as lease=15."
        )
    return seconds
