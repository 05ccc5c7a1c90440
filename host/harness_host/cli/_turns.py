"""`harness-host turns` and its subcommands, which work on a turn of any process."""

import sys
from collections.abc import Iterator
from textwrap import indent

import anyio
import click

from harness_host import ApprovalRequest, Host, InputRequest, TurnResult, TurnStatus
from harness_host.cli._changes import print_changes
from harness_host.cli._exit import INTERRUPTED, turn_exit_code
from harness_host.cli._interrupts import Interrupts
from harness_host.cli._options import config_path, examples, json_option
from harness_host.cli._print import dollars, one_line, print_fields, print_json, print_line, safe
from harness_host.cli._query import query
from harness_host.cli._requests import print_request
from harness_host.cli._stage import Stage, choose_form
from harness_host.cli._waits import requests_of


@click.group(
    "turns",
    epilog=examples(
        'id=$(harness-host run --detach "Fix the failing test")',
        'harness-host turns show "$id"',
        'harness-host turns attach "$id"',
    ),
)
def command() -> None:
    """Work with a stored turn, whichever process runs it. `run --detach` prints a turn's id."""


@command.command(epilog=examples("harness-host turns show 5f0c1d2e3a4b6978 --json"))
@click.argument("id")
@json_option
def show(id: str, as_json: bool) -> None:
    """Print a turn's state, with what it waits for or with its result."""

    async def look(host: Host) -> tuple[TurnStatus, list[ApprovalRequest | InputRequest]]:
        status = await (await host.turn(id)).status()
        return status, await requests_of(host, id, status.session)

    status, requests = query(look)
    if as_json:
        print_json({**status.to_dict(), "requests": requests})
        return
    print_fields(_fields(status))
    if status.result:
        print_changes(status.result.diff, err=False)
    for request in requests:
        print_line()
        print_request(request)
    if status.result and status.result.text:
        # Indented, so that no line of it can pose as a field.
        print_line("\n", indent(safe(status.result.text.rstrip()), "  "))


@command.command(
    epilog=examples(
        "harness-host turns attach 5f0c1d2e3a4b6978",
        "harness-host turns attach 5f0c1d2e3a4b6978 --jsonl --after 12",
    )
)
@click.argument("id")
@click.option(
    "--after",
    type=click.IntRange(min=0),
    default=0,
    metavar="SEQ",
    help="Begin after the event with this seq. Default: from the start.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one result object, at the end.")
@click.option("--jsonl", is_flag=True, help="Print each event as a line of JSON, with its seq.")
def attach(id: str, after: int, as_json: bool, jsonl: bool) -> None:
    """Show a turn as `run` does, and exit with its code.

    Ctrl-C detaches, and the turn goes on.
    """
    stage = Stage(choose_form(as_json, jsonl))

    async def watch() -> TurnResult | None:
        async with Host(config_path()) as host:
            return await stage.watch(host, await host.turn(id), interrupts, after=after)

    with Interrupts(stage.restore) as interrupts:
        result = anyio.run(watch)
    sys.exit(INTERRUPTED if result is None else turn_exit_code(result))


@command.command(epilog=examples("harness-host turns interrupt 5f0c1d2e3a4b6978"))
@click.argument("id")
@json_option
def interrupt(id: str, as_json: bool) -> None:
    """Stop a turn, and wait for its end. Harmless if it has ended."""

    async def stop(host: Host) -> tuple[bool, TurnStatus]:
        turn = await host.turn(id)
        had_ended = await turn.state() == "ended"
        await turn.interrupt()
        return had_ended, await turn.status()

    had_ended, status = query(stop)
    assert status.result is not None
    if as_json:
        print_json(status)
    elif had_ended or status.result.status != "interrupted":
        print_line(f"Turn {id} had already ended, as {status.result.status}.")
    else:
        print_line(f"Turn {id} was interrupted.")


def _fields(status: TurnStatus) -> Iterator[tuple[str, str]]:
    yield "Turn", status.id
    yield "Session", one_line(status.session or "")
    yield "State", status.state
    if status.waits_for:
        yield "Waits for", status.waits_for
    if (result := status.result) is None:
        return
    yield "Result", result.status + (f" ({result.outcome})" if result.outcome else "")
    if result.error:
        yield "Error", f"{result.error.message} ({result.error.kind})"
    if result.status != "completed":
        yield "Safe to send again", "yes" if result.replay_safe else "no, it may have acted"
    if result.model:
        yield "Model", result.model
    if result.runtime:
        yield "Runtime", " ".join(filter(None, (result.runtime, result.runtime_version)))
    if (usage := result.usage).input_tokens is not None:
        yield "Tokens", f"{usage.input_tokens:,} in, {usage.output_tokens or 0:,} out"
    if usage.cost_usd is not None:
        yield "Cost", dollars(usage.cost_usd)
    for media in result.media:
        yield "Attachment", f"{media.name or 'unnamed'} ({media.mime_type})"
