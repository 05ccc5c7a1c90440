"""Reading the store's URL without ever repeating its password."""

import os
import re
from contextlib import suppress

import psycopg
from psycopg.conninfo import conninfo_to_dict

from harness_protocol.errors import ConfigError

# libpq splits a URL with a stray @, / or ? in such a way that a piece of the password becomes the
# name of the server or the database, which error messages then show.
_SHAPE = re.compile(r"postgres(ql)?://([^@/?\0]*@)?[^@\0]*")
_DEFAULTS = {
    "connect_timeout": ("PGCONNECT_TIMEOUT", "3"),
    # With several servers in the URL, this finds the primary. It refuses a standby.
    "target_session_attrs": ("PGTARGETSESSIONATTRS", "read-write"),
    "application_name": ("PGAPPNAME", "harness-host"),
}


def parse_url(url: str) -> dict[str, str]:
    """The connection parameters for libpq. Raises `ConfigError`."""
    given = None
    with suppress(psycopg.Error, UnicodeError):  # Their messages quote the URL.
        given = conninfo_to_dict(url) if _SHAPE.fullmatch(url) else None
    if given is None or not re.fullmatch("[0-9,]*", str(given.get("port", ""))):
        raise ConfigError(
            "store.url is malformed; write it as postgresql://user:password@host:5432/database, "
            "with only options that libpq knows, and percent-encode any @ / ? & % or space "
            "within a part, such as @ as %40"
        )
    for host in str(given.get("host") or os.environ.get("PGHOST", "")).split(","):
        if not _can_be_looked_up(host):
            raise ConfigError(
                "store.url is malformed; a part of its server's name is empty, or is too long"
            )
    defaults = {name: os.environ.get(*default) for name, default in _DEFAULTS.items()}
    return {**defaults, **{k: str(v) for k, v in given.items()}, "client_encoding": "UTF8"}


def _can_be_looked_up(host: str) -> bool:
    """psycopg lets the `UnicodeError` of such a look-up through. A socket's path needs none."""
    try:
        if not host.startswith("/"):
            host.encode("idna")
    except UnicodeError:
        return False
    return True


def location_of(parameters: dict[str, str]) -> str:
    """The user, the servers and the database, as a URL for messages."""

    def part(name: str) -> str:
        return parameters.get(name) or os.environ.get(f"PG{name.upper()}", "")

    hosts, ports = (part("host") or part("hostaddr")).split(","), part("port").split(",")
    servers = ",".join(
        (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
        for host, port in zip(hosts, ports + ports[-1:] * len(hosts), strict=False)
    )
    user = f"{part('user')}@" if part("user") else ""
    return f"postgresql://{user}{servers}/{parameters.get('dbname') or part('database')}"
