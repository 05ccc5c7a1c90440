"""A stored transcript for people: on a terminal, as Markdown, and as a search hit."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import groupby
from textwrap import indent

from harness_host import TranscriptEntry
from harness_host.cli._print import one_line, paint, print_line, print_table, safe, to_json
from harness_protocol import entry_text

_EXCERPT_CHARACTERS = 160
_PROMPT_CHARACTERS = 60
_COLOURS = {"user": "cyan", "assistant": "green"}


def local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}"


def print_transcript(entries: Sequence[TranscriptEntry]) -> None:
    for number, turn in enumerate(_turns(entries)):
        print_line("\n" if number else "", paint(_about(turn[0]), dim=True))
        for entry in turn:
            spoken = entry.role in _COLOURS
            speaker = entry.role + _caller(entry)
            print_line(paint(speaker, bold=spoken, dim=not spoken, fg=_COLOURS.get(entry.role)))
            # Indented, so that no line of a message can pose as a speaker.
            if text := indent(safe(entry_text(entry).rstrip()), "  "):
                print_line(text if spoken else paint(text, dim=True))


def first_entries(entries: Sequence[TranscriptEntry]) -> list[TranscriptEntry]:
    """The entry that begins each turn. Except in a compaction, it is the user's message."""
    return [turn[0] for turn in _turns(entries)]


def print_turns(firsts: Sequence[TranscriptEntry]) -> None:
    """Print a table of turns, given the first entry of each."""
    rows = [(e.turn_id, local_time(e.time), e.turn_status, _opening(e)) for e in firsts]
    if rows:
        print_table([("TURN", "TIME", "STATUS", "MESSAGE"), *rows])
    else:
        print_line("The session has no turns.", err=True)


def undone(count: int) -> str:
    """What to tell the user after a rewind."""
    turns = "1 turn was" if count == 1 else f"{count} turns were"
    return f"{turns} undone in the conversation. No file was restored."


def as_markdown(key: str, entries: Sequence[TranscriptEntry]) -> str:
    blocks = [f"# {one_line(key)}"]
    for number, turn in enumerate(_turns(entries), 1):
        blocks += [f"## Turn {number}", f"*{_about(turn[0])}*"]
        blocks += (block for entry in turn for block in _markdown(entry) if block)
    return "\n\n".join(blocks)


def excerpt(text: str, words: Sequence[str]) -> str:
    """One `safe` line around the first of the words in the text."""
    text = " ".join(text.split())
    match = re.search("|".join(map(re.escape, words)), text, re.IGNORECASE)
    long = len(text) > _EXCERPT_CHARACTERS
    start = max(0, match.start() - _EXCERPT_CHARACTERS // 4) if match and long else 0
    end = start + _EXCERPT_CHARACTERS
    return safe(f"{'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}")


def _turns(entries: Sequence[TranscriptEntry]) -> Iterator[list[TranscriptEntry]]:
    return (list(turn) for _, turn in groupby(entries, lambda entry: entry.turn_id))


def _about(entry: TranscriptEntry) -> str:
    status = None if entry.turn_status == "completed" else entry.turn_status
    archived = "archived" if entry.archived else None
    facts = (
        f"turn {entry.turn_id}",
        local_time(entry.time),
        entry.model,
        entry.runtime,
        status,
        archived,
    )
    return " · ".join(filter(None, facts))


def _opening(entry: TranscriptEntry) -> str:
    if entry.role != "user":
        return f"({entry.role})"
    text = " ".join(entry_text(entry).split())
    return safe(text[:_PROMPT_CHARACTERS] + ("…" if len(text) > _PROMPT_CHARACTERS else ""))


def _caller(entry: TranscriptEntry) -> str:
    return " [subagent]" if entry.call and entry.call.subagent else ""


def _markdown(entry: TranscriptEntry) -> Iterator[str]:
    if entry.call is None:
        yield f"### {entry.role.capitalize()}"
        yield entry.text
    else:
        yield f"### Tool: {one_line(entry.call.name)} ({entry.status}){_caller(entry)}"
        yield _fenced(to_json(entry.call.arguments), "json")
        yield _fenced(entry.text, "text") if entry.text else ""
    ticks = ("x" if step.status == "completed" else " " for step in entry.steps)
    yield "\n".join(f"- [{t}] {one_line(s.text)}" for t, s in zip(ticks, entry.steps, strict=True))
    yield from (f"*Attached: {one_line(media.name or media.mime_type)}*" for media in entry.media)


def _fenced(text: str, language: str) -> str:
    """A code block whose fence is longer than any run of backticks inside it."""
    fence = max(["``", *re.findall("`+", text)], key=len) + "`"
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
