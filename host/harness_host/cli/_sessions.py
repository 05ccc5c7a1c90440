"""`harness-host sessions` and its subcommands."""

import shlex
import sys
from datetime import datetime, timedelta

import click

from harness_host import Host, SessionInfo, TranscriptEntry
from harness_host.cli._options import examples, json_option
from harness_host.cli._print import (
    one_line,
    paint,
    print_data,
    print_json,
    print_line,
    print_note,
    print_table,
    safe,
)
from harness_host.cli._query import query
from harness_host.cli._times import Past
from harness_host.cli._transcript import (
    as_markdown,
    excerpt,
    first_entries,
    local_time,
    print_transcript,
    print_turns,
    undone,
)
from harness_protocol.errors import InputError

_PAGE = 50

_archived_option = click.option(
    "--archived", is_flag=True, help="Include what was undone or came before a reset."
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


@command.command(
    "list",
    epilog=examples(
        "harness-host sessions list",
        "harness-host sessions list --prefix acme: --limit 20 --after acme:42",
        "harness-host sessions list --all --json",
    ),
)
@click.option("--prefix", metavar="TEXT", help="List only the keys that begin so.")
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"The size of a page. Default: {_PAGE}.",
)
@click.option("--after", metavar="KEY", help="Begin after this session, the last of a page.")
@click.option("--all", "everything", is_flag=True, help="List them all, not a page.")
@json_option
def list_sessions(
    prefix: str | None, limit: int | None, after: str | None, everything: bool, as_json: bool
) -> None:
    """List a page of sessions, the one used last first."""
    if everything and limit:
        raise click.UsageError("Choose one of --all and --limit.")
    size = None if everything else min(limit or _PAGE, sys.maxsize - 1)

    async def read(host: Host) -> list[SessionInfo]:
        last = None if after is None else await _find(host, after)
        return await host.sessions(prefix=prefix, limit=size and size + 1, after=last)

    found = query(read)
    page = found[:size]
    if as_json:
        print_json(page)
    elif page:
        header = ("KEY", "TURNS", "UPDATED", "MODEL", "RUNTIME", "CHANNEL")
        rows = [(s.key, s.turns, s.updated_at, s.model, s.runtime, s.channel) for s in page]
        print_table([header, *(tuple(map(_cell, row)) for row in rows)])
    elif prefix or after:
        print_line("No session matches.", err=True)
    else:
        print_line("There are no sessions yet. Start one with chat or run --session.", err=True)
    if len(found) > len(page):
        last_key = shlex.quote(page[-1].key)
        print_note(f"There are more. Add --after {last_key} for the next page, or use --all.")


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
        hint = "--archived shows what a reset or a rewind put away."
        print_line(f"The transcript is empty. {hint}", err=True)
    else:
        print_transcript(entries)


@command.command(epilog=examples("harness-host sessions turns work"))
@click.argument("key")
@json_option
def turns(key: str, as_json: bool) -> None:
    """List a session's turns with their ids, oldest first."""
    (print_json if as_json else print_turns)(first_entries(_transcript(key, archived=False)))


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


@command.command(
    epilog=examples(
        "harness-host sessions fork work experiment",
        "harness-host sessions fork work experiment --at 5f0c1d2e3a4b6978",
    )
)
@click.argument("key")
@click.argument("new_key")
@click.option("--at", metavar="TURN", help="The last turn to copy. `sessions turns` has the ids.")
@json_option
def fork(key: str, new_key: str, at: str | None, as_json: bool) -> None:
    """Copy a conversation to a new session, which goes on by itself."""
    query(lambda host: host.session(key).fork(new_key, at=at))
    if as_json:
        print_json({"session": new_key})
    else:
        print_line(safe(f"Session {key} was forked as {new_key}."))


@command.command(epilog=examples("harness-host sessions rewind work 5f0c1d2e3a4b6978"))
@click.argument("key")
@click.argument("turn")
@json_option
def rewind(key: str, turn: str, as_json: bool) -> None:
    """Undo a turn and all after it, in the conversation but not in files.

    `sessions turns` has the ids.
    """
    count = query(lambda host: host.session(key).rewind(turn))
    if as_json:
        print_json({"session": key, "undone": count})
    else:
        print_line(undone(count))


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


@command.command(epilog=examples("harness-host sessions prune --older-than 30d"))
@click.option(
    "--older-than", type=Past(), required=True, help="How long unused: 30d, 12h, or since a date."
)
@json_option
def prune(older_than: datetime | timedelta, as_json: bool) -> None:
    """Remove the sessions that have been idle for so long.

    A session stays if it has a turn that is queued, running or waiting.
    """
    if isinstance(older_than, datetime) and older_than > datetime.now().astimezone():
        raise click.BadParameter("That date is in the future.", param_hint="'--older-than'")
    count = query(lambda host: host.prune(older_than))
    if as_json:
        print_json({"deleted": count})
    else:
        print_line("1 session was deleted." if count == 1 else f"{count} sessions were deleted.")


async def _find(host: Host, key: str) -> SessionInfo:
    for session in await host.sessions(prefix=key):
        if session.key == key:
            return session
    raise _unknown(key)


def _transcript(key: str, archived: bool) -> list[TranscriptEntry]:
    async def read(host: Host) -> list[TranscriptEntry]:
        entries = await host.session(key).transcript(archived=archived)
        if not entries:
            await _find(host, key)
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
    return InputError(f"there is no session {key!r}; `harness-host sessions list` shows them")


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return local_time(value)
    return "-" if value is None else one_line(str(value))
