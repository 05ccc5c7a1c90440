"""Turning a file's steps into those that a replay plays."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from harness_host.telemetry._notes import AttemptBegan, Stopped
from harness_host.testing._replay._file import Noted, Row, Step, attempts_in
from harness_protocol._contract.playback import ChildNote
from harness_protocol.errors import InputError
from harness_protocol.transport import Head, ReplayRules

Rules = Mapping[str, ReplayRules]


def prepare(steps: list[Step], rules: Rules, kinds: Mapping[str, str], path: Path) -> list[Step]:
    """The steps to play. `kinds` has the kind of each runtime that a config defined."""
    _pair(steps, rules)
    if not attempts_in(steps):
        steps = _with_attempts(steps, rules, kinds, path)
    steps = _starting_early(_without_idle_children(steps, rules), rules)
    for index, step in enumerate(steps):
        if isinstance(step, Row):
            step.index = index
    return steps


def read_head(rules: ReplayRules, message: object) -> Head:
    """A message that is malformed has an empty head, and is passed on for the adapter to judge."""
    head = rules.head(message) if isinstance(message, dict) else Head()
    is_valid = isinstance(head.method, str | None) and isinstance(head.id, int | str | None)
    return head if is_valid else Head()


def is_cue(row: Row, rules: Rules) -> bool:
    own = rules[row.harness]
    return row.sender == "host" and row.head.method in (*own.prompts, *own.cues)


def child_of(step: Step) -> int | None:
    if isinstance(step, Row):
        return step.child
    return step.note.child if isinstance(step.note, ChildNote) else None


def _pair(steps: list[Step], rules: Rules) -> None:
    """Read each row's head, and link each of the host's requests with its reply."""
    asked: dict[object, Row] = {}
    for row in _rows(steps):
        row.head = head = read_head(rules[row.harness], row.message)
        if head.id is None:
            continue
        if row.sender == "host" and head.method:
            asked[row.child, head.id] = row
        elif row.sender == "harness" and not head.method:
            row.partner = request = asked.get((row.child, head.id))
            if request and request.partner is None:
                request.partner = row


def _with_attempts(
    steps: list[Step], rules: Rules, kinds: Mapping[str, str], path: Path
) -> list[Step]:
    """Add the notes that an earlier release did not write, as far as the wire tells them.

    Each prompt begins a turn. The turns of one child are taken to be those of one session.
    """
    rows, added = list(_rows(steps)), defaultdict[Row, list[Step]](list)
    prompts = [r for r in rows if r.sender == "host" and r.head.method in rules[r.harness].prompts]
    number, begins_at = 0, rows[0] if rows else None
    for row in rows:
        own = rules[row.harness]
        if row.sender == "host" and (row.head.method in own.openings or own.is_greeting(row.head)):
            begins_at = begins_at or row
        if row in prompts or not (prompts or number):
            number += 1
            facts = {"id": f"{number}.1", "harness": row.harness, "kind": kinds.get(row.harness)}
            facts["session"] = "replay" if len(prompts) > 1 else None
            try:
                wire = [r.message for r in rows if r.child == row.child and r.head != Head()]
                told = own.describe(row.head, wire) if prompts else {}
                attempt = msgspec.convert(facts | {"asksFirst": True} | told, AttemptBegan)
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise InputError(
                    f"{path}:{row.line}: the prompt is malformed ({error!r})"
                ) from None
            added[begins_at or row].append(Noted(attempt, row.line))
            begins_at, is_stopped = None, False
        elif row.sender == "host" and row.head.method in own.interrupts and number:
            added[row] += [] if is_stopped else [Noted(Stopped(f"{number}.1"), row.line)]
            is_stopped = True
    return [new for s in steps for new in (*(added[s] if isinstance(s, Row) else ()), s)]


def _without_idle_children(steps: list[Step], rules: Rules) -> list[Step]:
    """Leave out the children that got no prompt, unless an attempt had no other.

    They were started for the sake of the reporter's machine, as to look for a login.
    """
    cued = {row.child for row in _rows(steps) if is_cue(row, rules)}
    kept, idle, has_begun, has_cue = set(cued), set[int](), False, False
    for step in (*steps, None):
        if step is None or (isinstance(step, Noted) and isinstance(step.note, AttemptBegan)):
            if has_begun and not has_cue:
                kept |= idle
            idle, has_begun, has_cue = set() if has_begun else idle, True, False
        elif isinstance(step, Row):
            has_cue |= is_cue(step, rules)
            idle |= {step.child} - cued
    return [step for step in steps if child_of(step) in kept or child_of(step) is None]


def _starting_early(steps: list[Step], rules: Rules) -> list[Step]:
    """Move each attempt ahead of the handshake by which the host learnt its harness's contract."""
    ordered: list[Step] = []
    seen: set[int] = set()
    greeted: dict[str, int] = {}  # Where a harness's child began, if it has had no attempt since.
    for step in steps:
        if isinstance(step, Noted) and isinstance(step.note, AttemptBegan):
            ordered.insert(greeted.get(step.note.harness, len(ordered)), step)
            greeted.clear()
            continue
        if isinstance(step, Row) and is_cue(step, rules):
            greeted.clear()
        elif isinstance(step, Row) and step.child not in seen:
            greeted.setdefault(step.harness, len(ordered))
        if isinstance(step, Row):
            seen.add(step.child)
        ordered.append(step)
    return ordered


def _rows(steps: list[Step]) -> Iterator[Row]:
    return (step for step in steps if isinstance(step, Row))
