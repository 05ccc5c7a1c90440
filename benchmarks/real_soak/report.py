"""Prints a run's findings, with what is needed to debug them, and its figures."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator

from benchmarks.real_soak.checks import (
    ACT_CHECKS,
    LIFE_CHECKS,
    RUN_CHECK,
    Finding,
    excuse,
    lost_its_output,
)
from benchmarks.real_soak.ledger import Ledger, Story
from benchmarks.real_soak.plan import KINDS, RUNTIMES, SIGNALS

NEARBY_SECONDS = 10
OUTCOMES = ("completed", "interrupted", "timed out", "child killed", "host killed", "failed")


def describe(ledger: Ledger, finding: Finding) -> str:
    lines = [f"{finding.check}: {finding.message}"]
    if finding.story:
        lines += _context(ledger, finding.story)
    return "\n    ".join(lines)


def _context(ledger: Ledger, story: Story) -> Iterator[str]:
    act, ended = story.act, story.ended

    def times(moments: Iterable[float]) -> str:
        return ", ".join(f"{at - story.began:+.2f}" for at in moments) or "none"

    yield f"{act.key} on {act.runtime}, turn {story.turn_id}, began at {story.began:.3f}: {act}"
    yield f"before it: {[f'{s.act.kind}: {s.status}' for s in ledger.earlier(story)[-3:]]}"
    yield (
        f"stop {times(filter(None, [story.stopped]))}; end {times([story.end])}; "
        f"model requests {times(request.at for request in story.requests)}; "
        f"first and last mark {times(at for _, at in story.marks[:1] + story.marks[-1:])}"
    )
    if ended:
        yield f"{ended.status}, thread {ended.thread}, error {ended.error[:400]!r}, {ended.notices}"
    yield f"stored: {[(entry.role, entry.status, entry.text[-40:]) for entry in story.stored]}"
    for fault in ledger.faults_during(story, NEARBY_SECONDS):
        span = times([fault.at, fault.until])
        yield f"{fault.act.id} sent {fault.signal} to {fault.pids}, with effect from and to {span}"
    for at in filter(None, (life.killed_at for life in ledger.lives)):
        if story.began - NEARBY_SECONDS < at < story.end + NEARBY_SECONDS:
            yield f"the host was killed: {times([at])}"


def figures(ledger: Ledger, findings: list[Finding]) -> Iterator[str]:
    """The lines of a summary in Markdown."""
    stories = list(ledger.begun())
    turns = [story for story in stories if story.act.is_turn]
    yield row("Runtime", "Sessions", "Turns", *map(str.capitalize, OUTCOMES), "Plain turn")
    yield "|---|" + "--:|" * (len(OUTCOMES) + 3)
    for runtime in RUNTIMES:
        if own := [story for story in turns if story.act.runtime == runtime]:
            yield row(runtime, *_counts(ledger, own))
    yield row("All", *_counts(ledger, turns))
    yield "\nA plain turn's time is the median, then the longest.\n"
    played = Counter(
        story.act.kind
        for story in stories
        if story.done and (story.act.kind not in SIGNALS or story.act.id in ledger.faults)
    )
    yield "Acts played to their end: " + ", ".join(f"{kind} {played[kind]}" for kind in KINDS) + "."
    yield (
        f"Model requests: {sum(len(story.requests) for story in stories)}. "
        f"Commands and host tools that ran: {sum(bool(story.marks) for story in stories)}. "
        f"Outputs that Codex 0.125.0 did not report: {sum(map(lost_its_output, stories))}. "
        f"Hosts killed: {sum(bool(life.killed_at) for life in ledger.lives)}."
    )
    for life in ledger.lives:
        if len(life.rests) > 1:
            sizes = ", ".join(f"{rest.memory_mib:.1f}" for rest in life.rests)
            held = ", ".join(f"{rest.descriptors} ({rest.children})" for rest in life.rests)
            yield f"After each wave on {life.loop}: {sizes} MiB; descriptors (children) {held}."
    broken = Counter(finding.check for finding in findings)
    yield f"\n{row('Check', 'Findings')}\n|---|--:|"
    for check in (*ACT_CHECKS, *LIFE_CHECKS, RUN_CHECK):
        yield row(check, broken[check])


def _counts(ledger: Ledger, turns: list[Story]) -> list[object]:
    outcomes = Counter(_outcome(ledger, story) for story in turns)
    plain = [s.end - s.began for s in turns if s.act.kind == "talk" and s.ended]
    return [
        len({story.act.session for story in turns}),
        len(turns),
        *(outcomes[outcome] for outcome in OUTCOMES),
        f"{statistics.median(plain):.1f} s, {max(plain):.1f} s" if plain else "",
    ]


def _outcome(ledger: Ledger, story: Story) -> str:
    if story.ended is None:
        return "host killed" if story.cut_at else "failed"
    return excuse(ledger, story) or story.ended.status


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"
