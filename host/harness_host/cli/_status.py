"""`harness-host status`: shows which model and runtime the next turn would use."""

from typing import TYPE_CHECKING, Any

import click

from harness_host import Host, Selection
from harness_host.cli._options import config_path, examples, json_option
from harness_host.cli._print import print_fields, print_json
from harness_host.cli._query import query
from harness_host.cli._turn_options import selection_options
from harness_host.config import Config

if TYPE_CHECKING:
    from harness_host import SessionStatus


@click.command(
    "status",
    epilog=examples(
        "harness-host status",
        "harness-host status --model anthropic/claude-opus-4-8 --json",
        "harness-host status --session work",
    ),
)
@selection_options
@json_option
def command(session: str | None, as_json: bool, **options: Any) -> None:
    """Show which model and runtime the next turn would use, and why. Starts no process.

    Exits with 3 if a pin cannot be honoured.
    """
    host = Host(config_path())
    if session is None:
        status = host.select(**options)
        fields = _fields(status)
    else:
        status = query(lambda host: host.session(session, **options).status(), host)
        fields = _session_fields(status)
    servers = _servers(host.config)
    if as_json:
        print_json(status.to_dict() | servers)
    else:
        print_fields([*fields, *((name.title(), where) for name, where in servers.items())])


def print_status(status: "SessionStatus") -> None:
    print_fields(_session_fields(status))


def _servers(config: Config) -> dict[str, str]:
    """The servers that the config names, without a password. This connects to neither."""
    servers = {}
    if config.store.url:
        from harness_host.store._open import require_psycopg

        require_psycopg()
        from harness_host.store._postgres._url import location_of, parse_url

        servers["store"] = location_of(parse_url(config.store.url))
    if temporal := config.temporal:
        where = f"namespace {temporal.namespace}, task queue {temporal.task_queue}"
        servers["engine"] = f"Temporal at {temporal.address}, {where}"
    return servers


def _session_fields(status: "SessionStatus") -> list[tuple[str, str]]:
    fields = _fields(status)
    if status.previous_runtime:
        fields.insert(2, ("Previous runtime", status.previous_runtime))
    turns = f"{status.turns}{', one running' if status.busy else ''}"
    return [*fields, ("Session", status.session), ("Turns", turns)]


def _fields(selection: Selection) -> list[tuple[str, str]]:
    return [
        ("Model", selection.model),
        ("Runtime", selection.runtime),
        ("Execution", selection.execution),
        ("Channel", selection.channel or "none"),
        ("Reason", selection.reason),
    ]
