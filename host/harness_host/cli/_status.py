"""`harness-host status`."""

from typing import Any

import click

from harness_host import Host, Selection, SessionStatus
from harness_host.cli._options import config_path, examples, json_option
from harness_host.cli._print import print_fields, print_json
from harness_host.cli._query import query
from harness_host.cli._turn_options import selection_options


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
    if session is None:
        status = Host(config_path()).select(**options)
    else:
        status = query(lambda host: host.session(session, **options).status())
    if as_json:
        print_json(status)
    else:
        print_status(status)


def print_status(status: Selection) -> None:
    fields = [
        ("Model", status.model),
        ("Runtime", status.runtime),
        ("Execution", status.execution),
        ("Channel", status.channel or "none"),
        ("Reason", status.reason),
    ]
    if isinstance(status, SessionStatus):
        if status.previous_runtime:
            fields.insert(2, ("Previous runtime", status.previous_runtime))
        fields.append(("Session", status.session))
        fields.append(("Turns", f"{status.turns}{', one running' if status.busy else ''}"))
    print_fields(fields)
