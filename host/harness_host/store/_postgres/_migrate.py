"""Bringing the database to the format of this release."""

from collections.abc import Sequence

from psycopg.errors import InsufficientPrivilege

from harness_host.store._postgres._connection import SLOW_SECONDS, Connection
from harness_protocol.errors import StorageError

_LOCK = 0x6861726E657373  # An advisory lock, since there may be no table to lock yet.
_CREATE = """
CREATE TABLE harness_host.migrations (
    format integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
)
"""


def migrate(
    connection: Connection, migrations: Sequence[str], location: str, *, idle_seconds: float
) -> None:
    """Apply the migrations that the database lacks, all or none. Their count is the format.

    If none is lacking, this only reads. Raises `StorageError` if the database is not fit for use.
    """
    if _format(connection, migrations, location) == len(migrations):
        return
    if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
        raise StorageError(
            f"cannot use {location}: its encoding is {encoding}; "
            "create the database with ENCODING 'UTF8'"
        )
    mode = "ISOLATION LEVEL READ COMMITTED"
    with connection.limited(mode, seconds=SLOW_SECONDS, idle_seconds=idle_seconds):
        connection.run(f"SET LOCAL lock_timeout = 0; SELECT pg_advisory_xact_lock({_LOCK})")
        format = _format(connection, migrations, location)  # Another process may have been first.
        try:
            _apply(connection, migrations, format)
        except InsufficientPrivilege as error:
            raise StorageError(
                f"cannot {'upgrade' if format else 'set up'} the store in {location}: "
                f"{error.diag.message_primary}; use it once as a role that may "
                f"{'alter' if format else 'create'} the schema harness_host and its tables"
            ) from None
        connection.run("COMMIT")


def _format(connection: Connection, migrations: Sequence[str], location: str) -> int:
    # Not `to_regclass`, whose cache can miss what was committed while we waited for the lock.
    table = "SELECT FROM pg_tables WHERE schemaname = 'harness_host' AND tablename = 'migrations'"
    if not connection.run(table).rowcount:
        return 0
    [(format,)] = connection.run("SELECT coalesce(max(format), 0) FROM harness_host.migrations")
    if format > len(migrations):
        raise StorageError(
            f"{location} has format {format}, and this release of harness-host knows only up to "
            f"{len(migrations)}; upgrade harness-host"
        )
    return int(format)


def _apply(connection: Connection, migrations: Sequence[str], format: int) -> None:
    if not format:
        # `IF NOT EXISTS` would need the right to create even if an administrator has made it.
        if not connection.run("SELECT FROM pg_namespace WHERE nspname = 'harness_host'").rowcount:
            connection.run("CREATE SCHEMA harness_host")
        connection.run(_CREATE)
    for number, script in enumerate(migrations[format:], format + 1):
        connection.run(script)
        connection.run(f"INSERT INTO harness_host.migrations (format) VALUES ({number})")
