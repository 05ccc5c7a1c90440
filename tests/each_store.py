"""The switch that runs a test on SQLite and again on PostgreSQL.

A module says `pytestmark = ON_EACH_STORE`, and its folder's conftest imports the fixtures. Every
`puppet.host_of` of such a test then uses that store, in its child processes too.
"""

import json
import os
from contextlib import contextmanager

import pytest

from puppet import CHILD_LEASE_SECONDS, STORE_VARIABLE

ON_EACH_STORE = [pytest.mark.anyio, pytest.mark.usefixtures("store_url")]
sqlite_only = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
_POSTGRES = pytest.param("postgres", marks=pytest.mark.cluster)
postgres_only = pytest.mark.parametrize("store_url", [_POSTGRES], indirect=True)

_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'harness_host'"


@pytest.fixture(scope="session")
def reused_database(postgres):
    """Emptying a database is much quicker than making one."""
    with postgres.database() as url:
        yield url


@pytest.fixture(params=["sqlite", _POSTGRES])
def store_url(request, home, monkeypatch):
    """The URL of an empty PostgreSQL store, or None for SQLite."""
    if request.param == "sqlite":
        return None
    url = request.getfixturevalue("reused_database")
    monkeypatch.setenv(STORE_VARIABLE, json.dumps({"url": url, "pid": os.getpid()}))
    with database() as db:
        if tables := {name for (name,) in db.execute(_TABLES)} - {"migrations", "identity"}:
            db.execute(f"TRUNCATE {', '.join(tables)} RESTART IDENTITY")
            db.execute("ALTER SEQUENCE turn_numbers RESTART")
    return url


def is_postgres():
    return STORE_VARIABLE in os.environ


@contextmanager
def database():
    """A connection of the test's own to its PostgreSQL store."""
    import psycopg

    url = json.loads(os.environ[STORE_VARIABLE])["url"]
    with psycopg.connect(url, autocommit=True, options="-c search_path=harness_host") as db:
        yield db


def stored_rows():
    """Every value in the PostgreSQL store, or on SQLite nothing."""
    if not is_postgres():
        return b""
    with database() as db:
        tables = [name for (name,) in db.execute(_TABLES)]
        rows = [row for name in tables for row in db.execute(f"TABLE {name}", binary=True)]
    return b"\n".join(v if isinstance(v, bytes) else str(v).encode() for row in rows for v in row)


def expire_children():
    """Spare a test the wait for the leases of child processes that have died."""
    if is_postgres():
        with database() as db:
            far = f"now() + interval '{CHILD_LEASE_SECONDS / 2} seconds'"
            db.execute(f"DELETE FROM hosts WHERE expires_at > {far}")


def take_for_dead(home, host):
    """Make the others believe that a host has died."""
    if is_postgres():
        with database() as db:
            db.execute("DELETE FROM hosts WHERE id = %s", [host._store.hosts.heartbeat.id])
    else:
        for lock in (home / "state" / "locks").iterdir():
            lock.unlink()
