"""Prints a run's findings, with what is needed to debug them, and its figures."""

import math
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.real_soak.command_line import show
from benchmarks.real_soak.durable.checks import Checks, Finding
from benchmarks.real_soak.durable.ledger import INSPECTOR, Ledger, Story
from benchmarks.real_soak.plan import RUNTIMES
from benchmarks.real_soak.report import row
from harness_host import events

OUTCOMES = ("completed", "interrupted", "crashed")
COLUMNS = ("Turns", *map(str.capitalize, OUTCOMES), "Other", "Continued", "Restarted")
_UNSHOWN = (events.TextDelta, events.ToolOutput, events.Usage, events.Native)


def describe(ledger: Ledger, finding: Finding) -> str:
    lines = [f"{finding.check}: {finding.message}"]
    if story := finding.story:
        began = story.submitted[0].at
        lines.append(f"{story.job.id}, turn {story.turn_id}, submitted at {began:.3f}: {story.job}")
        lines.append(
            f"before it: {[f'{s.job.kind}: {s.outcome}' for s in ledger.earlier(story)[-3:]]}"
        )
        lines += (f"{at - began:+8.3f} {what}" for at, what in sorted(_timeline(ledger, story)))
    return "\n    ".join(lines)


def _timeline(ledger: Ledger, story: Story) -> Iterator[tuple[float, str]]:
    yield from ((run.at, f"{run.worker.name} takes it") for run in story.runs)
    for request in story.requests:
        words = [found.part for found in request.words if found.act == story.job.id]
        yield (
            request.at,
            f"the model gets {words}, calls {request.calls}, results {request.results}",
        )
    for call, marks in story.marks.items():
        yield from ((at, f"{call} leaves mark {n}") for n, at in marks if n in (0, marks[-1][0]))
    yield from ((answer.since, repr(answer)) for answer in story.answers)
    if story.interrupted < math.inf:
        yield story.interrupted, "it is interrupted"
    if story.steered:
        yield story.steered.at, repr(story.steered)
    first_seen: dict[int, float] = {}
    for saw in (saw for log in story.logs.values() for saw in log):
        first_seen[saw.seq] = min(saw.at, first_seen.get(saw.seq, math.inf))
    for saw in max(story.logs.get(INSPECTOR, []), *story.logs.values(), [], key=len):
        if not isinstance(saw.event, _UNSHOWN):
            yield first_seen[saw.seq], f"log {saw.seq}: {_in_short(saw.event)}"
    for victim, fault in ledger.faults_around(story):
        if fault.at < story.end and fault.until > story.submitted[0].at:
            yield fault.at, f"{fault.kind}: {victim}, for {fault.seconds:.2f} s"


def _in_short(event: events.AnyEvent) -> str:
    if isinstance(event, events.TurnEnded):
        result = event.result
        return f"{result.status}, thread {result.thread}, {result.error}"
    return repr(event)[:200]


def figures(ledger: Ledger) -> Iterator[str]:
    """The lines of a summary in Markdown."""
    stories = list(ledger.submitted())
    yield row("Runtime", *COLUMNS)
    yield "|---|" + "--:|" * len(COLUMNS)
    for runtime in RUNTIMES:
        if own := [story for story in stories if story.job.runtime == runtime]:
            yield row(runtime, *_counts(own))
    yield row("All", *_counts(stories))
    dealt = ", ".join(f"{kind} {count}" for kind, count in sorted(ledger.dealt.items()))
    answers = Counter(answer.was_first for story in stories for answer in story.answers)
    steers = Counter(story.steered.was_taken for story in stories if story.steered)
    yield f"\nWorkers: {len(ledger.lives)}. Faults: {ledger.dealt.total()} ({dealt or 'none'})."
    yield (
        f"Turns submitted twice: {sum(len(story.submitted) > 1 for story in stories)}. "
        f"Tools that ran: {sum(len(story.marks) for story in stories)}. "
        f"Answers: {answers[True]} first, {answers[False]} late. "
        f"Steers: {steers[True]} taken, {steers[False]} refused. "
        f"Calls made again after a storage error: {len(ledger.lockouts)}."
    )


def verdicts(checks: Checks, findings: list[Finding]) -> Iterator[str]:
    broken = Counter(finding.check for finding in findings)
    yield f"\n{row('Check', 'Findings')}\n|---|--:|"
    for check in checks.names:
        yield row(check, broken[check])


def _counts(stories: list[Story]) -> list[int]:
    outcomes = Counter(story.outcome for story in stories)
    known = [outcomes[outcome] for outcome in OUTCOMES]
    restarted = sum(map(_was_restarted, stories))
    continued = sum(
        any(run.at > answer.since for run in story.runs for answer in story.answers)
        for story in stories
    )
    return [len(stories), *known, len(stories) - sum(known), continued, restarted]


def _was_restarted(story: Story) -> bool:
    notices = (event for event in story.final if isinstance(event, events.Notice))
    return any("starts again" in notice.message for notice in notices)


def conclude(
    ledger: Ledger, checks: Checks, summary: Iterable[str], folder: Path, last_line: str
) -> None:
    """Judge a run and print the outcome. Exit 1 if it failed, and otherwise remove its folder."""
    findings = checks.judge(ledger)
    show(((finding.check, describe(ledger, finding)) for finding in findings), folder)
    print(*summary, *verdicts(checks, findings), f"\n{last_line}", sep="\n")
    if findings:
        sys.exit(f"The soak failed. findings.txt, the logs and the state are in {folder}")
    shutil.rmtree(folder)
