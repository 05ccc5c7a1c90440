"""`harness-host status`: shows which model and runtime the next turn would use."""

from typing import TYPE_CHECKING, Any

import click

from harness_host import Host, Selection
from harness_host.cli._options import config_path, examples, json_option
from harness_host.cli._print import print_fields, print_json
from harness_host.cli._query import query
from harness_host.cli._turn_options import selection_options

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
    if session is not None:
        status = query(lambda host: host.session(session, **options).status())
        (print_json if as_json else print_status)(status)
    elif as_json:
        print_json(Host(config_path()).select(**options))
    else:
        print_fields(_fields(Host(config_path()).select(**options)))


def print_status(status: "SessionStatus") -> None:
    fields = _fields(status)
    if status.previous_runtime:
        fields.insert(2, ("Previous runtime", status.previous_runtime))
    turns = f"{status.turns}{', one running' if status.busy else ''}"
    print_fields([*fields, ("Session", status.session), ("Turns", turns)])


def _fields(selection: Selection) -> list[tuple[str, str]]:
    return [
        ("Model", selection.model),
        ("Runtime", selection.runtime),
        ("Execution", selection.execution),
        ("Channel", selection.channel or "none"),
        ("Reason", selection.reason),
    ]
