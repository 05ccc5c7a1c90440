"""Choosing the store that a config asks for. Only that store's modules are imported."""

from importlib.util import find_spec
from pathlib import Path

from harness_host.config import StoreSettings
from harness_host.store._interface import SessionStore
from harness_protocol.errors import ConfigError
from harness_protocol.transport import Watchdog


def require_psycopg() -> None:
    if find_spec("psycopg") is None:
        raise ConfigError("PostgreSQL needs psycopg; install harness-host with its postgres extra")


def open_store(settings: StoreSettings, state_dir: Path, watchdog: Watchdog | None) -> SessionStore:
    """The store, which does no I/O until it is used. PostgreSQL's keeps the `watchdog` renewed."""
    if settings.url is None:
        from harness_host.store._sqlite._store import SqliteStore

        return SqliteStore(state_dir)
    require_psycopg()
    from harness_host.store._postgres._store import PostgresStore

    assert watchdog is not None
    return PostgresStore(
        settings.url, state_dir, lease_seconds=settings.lease_seconds, watchdog=watchdog
    )
