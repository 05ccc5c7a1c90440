"""`harness-host sessions` and its subcommands."""

from datetime import datetime

import click

from harness_host import Host, TranscriptEntry
from harness_host.cli._options import examples, json_option
from harness_host.cli._print import one_line, paint, print_data, print_json, print_line, safe
from harness_host.cli._query import query
from harness_host.cli._transcript import as_markdown, excerpt, local_time, print_transcript
from harness_protocol.errors import InputError

_archived_option = click.option(
    "--archived", is_flag=True, help="Include what came before the last reset."
)


@click.group(
    "sessions",
    epilog=examples(
        "harness-host sessions list",
        "harness-host sessions search refund",
        "harness-host sessions show work",
    ),
)
def command() -> None:
    """Work with the conversations that are stored in the state directory."""


@command.command("list", epilog=examples("harness-host sessions list --json"))
@json_option
def list_sessions(as_json: bool) -> None:
    """List the sessions."""
    sessions = query(Host.sessions)
    if as_json:
        print_json(sessions)
    elif not sessions:
        print_line("There are no sessions yet. Start one with chat or run --session.", err=True)
    else:
        header = ("KEY", "TURNS", "UPDATED", "MODEL", "RUNTIME", "CHANNEL")
        rows = [(s.key, s.turns, s.updated_at, s.model, s.runtime, s.channel) for s in sessions]
        _print_table([header, *(tuple(map(_cell, row)) for row in rows)])


@command.command(epilog=examples("harness-host sessions show work"))
@click.argument("key")
@_archived_option
@json_option
def show(key: str, archived: bool, as_json: bool) -> None:
    """Print a session's transcript."""
    entries = _transcript(key, archived)
    if as_json:
        print_json(entries)
    elif not entries:
        print_line("The transcript is empty. --archived shows what a reset put away.", err=True)
    else:
        print_transcript(entries)


@command.command(
    context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
    epilog=examples(
        "harness-host sessions search refund order",
        "harness-host sessions search --session work c++ -O2",
    ),
)
@click.argument("words", nargs=-1, required=True)
@click.option("--session", metavar="KEY", help="Search only this session.")
@click.option("--limit", type=click.IntRange(min=1), default=20, help="The most hits to show.")
@json_option
def search(words: tuple[str, ...], session: str | None, limit: int, as_json: bool) -> None:
    """Find messages that hold all the words.

    The newest come first. Words are plain text, not query syntax.
    """
    hits = query(lambda host: host.search(" ".join(words), session=session, limit=limit))
    if as_json:
        print_json(hits)
        return
    if not hits:
        print_line("Nothing matches.", err=True)
    for hit in hits:
        about = f"  {local_time(hit.time)} · {hit.role}{' · archived' if hit.archived else ''}"
        print_line(paint(one_line(hit.session), bold=True), paint(about, dim=True))
        print_line("  ", excerpt(hit.text, " ".join(words).split()))


@command.command(
    epilog=examples(
        "harness-host sessions export work > work.jsonl",
        "harness-host sessions export work --format markdown > work.md",
    )
)
@click.argument("key")
@click.option("--format", "form", type=click.Choice(["jsonl", "markdown"]), help="Default: jsonl.")
@_archived_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
def export(key: str, form: str | None, archived: bool, as_json: bool) -> None:
    """Write a transcript as JSON Lines or Markdown."""
    if as_json and form:
        raise click.UsageError("Choose one of --json and --format.")
    entries = _transcript(key, archived)
    if as_json:
        print_json(entries)
    elif form == "markdown":
        print_data(as_markdown(key, entries))
    else:
        for entry in entries:
            print_json(entry)


@command.command(epilog=examples("harness-host sessions reset work"))
@click.argument("key")
@json_option
def reset(key: str, as_json: bool) -> None:
    """Start a session afresh.

    Its old transcript stays searchable.
    """
    _confirm(key, "reset", query(lambda host: host.session(key).reset()), as_json)


@command.command(epilog=examples("harness-host sessions delete work"))
@click.argument("key")
@json_option
def delete(key: str, as_json: bool) -> None:
    """Remove a session and its transcript."""
    _confirm(key, "deleted", query(lambda host: host.session(key).delete()), as_json)


def _transcript(key: str, archived: bool) -> list[TranscriptEntry]:
    async def read(host: Host) -> list[TranscriptEntry]:
        entries = await host.session(key).transcript(archived=archived)
        if not entries and key not in (session.key for session in await host.sessions()):
            raise _unknown(key)
        return entries

    return query(read)


def _confirm(key: str, done: str, existed: bool, as_json: bool) -> None:
    if not existed:
        raise _unknown(key)
    if as_json:
        print_json({"session": key, done: True})
    else:
        print_line(safe(f"Session {key} was {done}."))


def _unknown(key: str) -> InputError:
    return InputError(f"there is no session {key!r}; `harness-host sessions list` shows them all")


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return local_time(value)
    return "-" if value is None else one_line(str(value))


def _print_table(rows: list[tuple[str, ...]]) -> None:
    from rich.cells import cell_len, set_cell_size  # rich is slow to import.

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        line = "  ".join(map(set_cell_size, row, widths)).rstrip()
        print_line(line if number else paint(line, dim=True))
