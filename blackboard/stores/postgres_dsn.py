"""A connection string as people paste it, made into one that asyncpg takes."""

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlencode

from blackboard.core.errors import ArgumentError
from blackboard.stores.pasted import unwrapped

_URL = re.compile(
    r"(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?://(?:(?P<login>[^/?#]*)@)?(?P<hosts>[^/?#@]*)"
    r"(?:/(?P<database>[^?#@]*))?(?:\?(?P<query>.*))?",
    re.IGNORECASE,
)
_HOST = re.compile(r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::(?P<port>[0-9]{1,5}))?")
_KEYWORD = re.compile(r"(\w+)\s*=\s*(?:'((?:\\.|[^'\\])*)'|((?:\\.|[^\s'\\])+))\s*")
_HIGHEST_PORT = 65535
_MAX_CHARACTERS = 10_000

_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
_MAY_HOLD_AN_AT_SIGN = {"user", "password", "sslpassword", "application_name"}
# These tune other drivers. asyncpg would send them to the server as settings, to be refused.
_IGNORED = {
    "connect_timeout",
    "connection_limit",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "pgbouncer",
    "pool_timeout",
    "prepared_statement_cache_size",
    "statement_cache_size",
    "tcp_user_timeout",
}


@dataclass(frozen=True)
class Dsn:
    place: str
    """Which database this is, with nothing secret."""
    schema: str | None
    url: str = field(repr=False)
    password: str | None = field(repr=False)


def parse_dsn(text: str) -> Dsn:
    """Read a URL or libpq's keywords. No error quotes the text, which may hold a password."""
    text = unwrapped(text)
    if not text or len(text) > _MAX_CHARACTERS or not text.isprintable():
        raise _malformed()
    if parts := _URL.fullmatch(text):
        hosts = parts["hosts"]
        user, _, password = (parts["login"] or "").partition(":")
        options = _query_options(parts["query"] or "")
        named = {"user": user, "password": password, "dbname": parts["database"]}
        options |= {name: unquote(value) for name, value in named.items() if value}
    else:
        hosts, options = "", _keyword_options(text)
    for host in hosts.split(","):
        address = _HOST.fullmatch(host)
        if address is None or int(address["port"] or 0) > _HIGHEST_PORT:
            raise _malformed()
    _translate(options)
    schema = options.pop("schema", None)
    secret = options.pop("password", None)
    where = hosts or ":".join(options[name] for name in ("host", "port") if name in options)
    who = f"{options['user']}@" if "user" in options else ""
    place = f"postgresql://{who}{where}/{options.get('dbname', '')}"
    return Dsn(place, schema, f"postgresql://{hosts}?{urlencode(options, quote_via=quote)}", secret)


def _query_options(query: str) -> dict[str, str]:
    for pair in filter(None, query.split("&")):
        name, equals, _ = pair.partition("=")
        # Anything else is likely the rest of a password with a "?" in it.
        if not equals or ("@" in pair and name not in _MAY_HOLD_AN_AT_SIGN):
            raise _malformed()
    return dict(parse_qsl(query.replace("+", "%2B")))


def _keyword_options(text: str) -> dict[str, str]:
    options = {}
    position = 0
    while position < len(text):
        pair = _KEYWORD.match(text, position)
        if pair is None or "://" in (pair[3] or ""):
            raise _malformed()
        options[pair[1]] = re.sub(r"\\(.)", r"\1", pair[2] or pair[3] or "")
        position = pair.end()
    return options


def _translate(options: dict[str, str]) -> None:
    if ssl := options.pop("ssl", "").lower():
        options.setdefault("sslmode", _SSL_MODES.get(ssl, ssl))
    for name in ("channel_binding", "gssencmode"):
        if options.pop(name, None) == "require":
            raise ArgumentError(
                f"asyncpg cannot honour {name}=require; remove it from the connection string, "
                "and use sslmode=verify-full to be sure of the server"
            )
    for name in _IGNORED:
        options.pop(name, None)
    for alias, name in (("currentSchema", "schema"), ("database", "dbname")):
        if alias in options:
            options.setdefault(name, options.pop(alias))
    options.setdefault("application_name", "blackboard")


def _malformed() -> ArgumentError:
    return ArgumentError(
        "a PostgreSQL connection string is postgresql://user:password@host:port/database or "
        "host=… dbname=…; in a URL's password, write / ? # as %2F %3F %23"
    )
