"""The judge. Each check reads the ledger, and says in a sentence what broke a promise."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from benchmarks.real_soak.durable.ledger import INSPECTOR, Fault, Ledger, Life, Story
from benchmarks.real_soak.durable.plan import Call
from benchmarks.real_soak.durable.records import Saw
from benchmarks.real_soak.words import answer_to, word, words_in
from harness_host import events
from harness_protocol.deadlines import HOST_STOP_SECONDS, STORE_LOCK_SECONDS

_DELTAS = (events.TextDelta, events.ReasoningDelta, events.ToolOutput)


class Finding(NamedTuple):
    check: str
    story: Story | None
    message: str


class Checks(NamedTuple):
    """A soak's checks by name: those of each job, and those of the whole run."""

    of_jobs: Mapping[str, Callable[..., Iterable[str]]]
    of_run: Mapping[str, Callable[..., Iterable[str]]]

    @property
    def names(self) -> list[str]:
        return [*self.of_jobs, *self.of_run]

    def judge(self, ledger: Ledger) -> list[Finding]:
        findings = []
        for name, check in self.of_jobs.items():
            for story in ledger.submitted():
                texts = dict.fromkeys(check(ledger, story))
                findings += [Finding(name, story, text) for text in texts]
        for name, check in self.of_run.items():
            findings += [Finding(name, None, text) for text in check(ledger)]
        return findings


def ends_once(ledger: Ledger, story: Story) -> Iterator[str]:
    if story.state != "ended":
        yield f"it never ended, and is {story.state}"
    if len({each.turn_id for each in story.submitted}) > 1:
        yield "its key gave two different turns"
    if (result := story.result) is None:
        return
    prompts = [entry for entry in story.stored if word(story.job, "prompt") in words_in(entry.text)]
    if len(prompts) != 1:
        yield f"its message is in the transcript {len(prompts)} times"
    for status in {entry.turn_status for entry in story.stored} - {result.status}:
        yield f"it ended as {result.status}, and is stored as {status}"


def ends_for_a_reason(ledger: Ledger, story: Story) -> Iterator[str]:
    worker = story.runs[-1].worker if story.runs else None
    match story.outcome:
        case "completed":
            if story.result.text != answer_to(story.job):
                yield f"its answer is {story.result.text!r}"
        case "crashed":
            if not (
                worker and (story.runs[-1].lost_at < story.end or _left_locked_out(ledger, worker))
            ):
                yield "it ended as crashed, though its worker was not killed"
            elif story.result.replay_safe:
                yield "it was safe to replay, yet it ended as crashed"
        case "interrupted":
            was_drained = worker and worker.closes_at < story.end
            if not (story.interrupted < story.end or was_drained):
                yield "it was interrupted, though nobody had asked and no drain had run out"
        case kind if kind != "lost":
            yield f"it failed as {kind}"


def _left_locked_out(ledger: Ledger, worker: Life) -> bool:
    """Whether a worker closed without its last writes, because a freeze outlasted its patience."""
    gave_up = worker.closes_at + STORE_LOCK_SECONDS
    if not any(fault.kind == "drain" and gave_up < fault.until for fault in worker.faults):
        return False
    return any(freeze.at < gave_up < freeze.until for freeze in ledger.freezes())


def runs_once(ledger: Ledger, story: Story) -> Iterator[str]:
    for call in story.job.calls:
        if (runs := len(story.starts_of(call))) > 1:
            yield f"{call.id} ran {runs} times"
    if story.effects and story.result and story.result.replay_safe:
        yield "a tool ran, yet the turn is said to be safe to replay"
    # A request that knows none of the turn's calls is a start from its message.
    starts = [request.at for request in story.requests if not request.calls]
    if story.effects and starts and starts[-1] > story.effects[0]:
        yield "it was started again after a tool had run"
    # A child's own tools can act without asking, so a turn may have acted once its model was asked.
    if story.job.runtime != "embedded" and starts:
        first = story.requests[0].at
        if any(first < run.at < starts[-1] for run in story.runs):
            yield "it was started again after its runtime had been prompted"


def acts_with_approval(ledger: Ledger, story: Story) -> Iterator[str]:
    counted = Counter(answer.request for answer in story.answers if answer.was_first)
    for request in (request for request, count in counted.items() if count > 1):
        yield f"two answers to {request} were both told that they were the first"
    for call in (call for call in story.job.calls if call.is_guarded):
        consents = [answer.since for answer in story.decisions_on(call) if answer.value]
        if any(not consents or at < min(consents) for at in story.starts_of(call)):
            yield f"{call.id} ran without approval"
    given = {(answer.request, answer.value) for answer in story.answers if answer.was_first}
    for decided in _of_kind(story.final, events.ApprovalDecided):
        if decided.reason is None and (decided.id, decided.approved) not in given:
            yield f"the log has the answer {decided.approved} to {decided.id}, which nobody gave"


def does_its_work(ledger: Ledger, story: Story) -> Iterator[str]:
    if story.outcome != "completed":
        return
    last = story.requests[-1] if story.requests else None
    for call in story.job.calls:
        decisions, statuses = story.decisions_on(call), story.statuses_of(call)
        is_due = decisions[-1].value if decisions else not call.is_guarded
        if not is_due or _may_be_dropped(story, call):
            continue
        if call.has_effect and not story.starts_of(call):
            yield f"it completed, but {call.id} never ran"
        elif "completed" not in statuses:
            yield f"it completed, but {call.id} ended as {statuses}"
        # Under load, Codex 0.125.0 can leave out a command's output.
        elif (story.job.runtime, call.is_native) != ("codex-floor", True) and (
            last is None or call.id not in last.results
        ):
            yield f"it completed, but the model was not given the result of {call.id}"
    if story.steered and story.steered.was_taken:
        steer = word(story.job, "steer")
        if not any(steer in request.words for request in story.requests):
            yield "it took a steer, which the model was never sent"


def _may_be_dropped(story: Story, call: Call) -> bool:
    """Whether a call was cut short beside another's request, from which the turn went on."""
    if (call,) in story.job.replies:
        return False
    if not (statuses := story.statuses_of(call)):
        return len(story.runs) > 1  # Its runtime held it back, so the host never heard of it.
    allowed_at = max((answer.since for answer in story.decisions_on(call)), default=0)
    return statuses in (["unknown"], ["denied"]) and story.was_cut_off(allowed_at)


def records_what_ran(ledger: Ledger, story: Story) -> Iterator[str]:
    for call in (call for call in story.job.calls if call.has_effect and story.final):
        statuses, has_run = story.statuses_of(call), bool(story.starts_of(call))
        # A child can start a command of its own just as its worker is killed.
        may_be_missing = call.tool == "command" and story.outcome == "crashed"
        if has_run and set(statuses) <= {"denied"} and (statuses or not may_be_missing):
            yield f"{call.id} ran, and the log has it as {statuses}"
        if "completed" in statuses and not has_run:
            yield f"{call.id} never ran, and the log has it as completed"


def acts_within_its_turn(ledger: Ledger, story: Story) -> Iterator[str]:
    if story.effects and (late := story.effects[-1] - story.end) > 0:
        yield f"a tool ran until {late:.2f} s after the turn's end"
    if story.runs and story.runs[-1].at > story.end:
        yield "a worker took it after its end"


def keeps_its_place(ledger: Ledger, story: Story) -> Iterator[str]:
    job, earlier = story.job, ledger.earlier(story)
    began = min(_signs_of_work(story), default=None)
    for other in earlier if began else ():
        if any(at > began for at in _signs_of_work(other)):
            yield f"it began while {other.job.id}, which is ahead of it, still had work to do"
    completed = [other.job for other in earlier if other.outcome == "completed"]
    due = [word(other, part) for other in completed for part in ("prompt", "answer")]
    for request in story.requests:
        words = request.words
        if alien := [found for found in words if found.session != job.session]:
            yield f"the model was sent another session's {_listed(alien)}"
        elif [found.number for found in words] != sorted(found.number for found in words):
            yield f"the model was sent its history out of order: {_listed(words)}"
        said = Counter(found for found in words if found.part in ("prompt", "steer"))
        if repeated := [found for found, count in said.items() if count > 1]:
            yield f"the model was sent {_listed(repeated)} more than once"
        if missing := [found for found in due if found not in words]:
            yield f"the model was not sent {_listed(missing)}"


def _signs_of_work(story: Story) -> list[float]:
    return [*story.effects, *(each.at for each in (*story.runs, *story.requests))]


def has_one_log(ledger: Ledger, story: Story) -> Iterator[str]:
    if not story.final:
        return
    for reader, log in story.logs.items():
        if any(first.seq >= second.seq for first, second in pairwise(log)):
            yield f"the seq that {reader} saw did not rise"
        if _without_deltas(log) != _without_deltas(story.logs[INSPECTOR]):
            yield f"what {reader} saw differs from the final log"
    for kind, place in ((events.TurnStarted, 0), (events.TurnEnded, -1)):
        if (count := len(_of_kind(story.final, kind))) != 1:
            yield f"its log has {count} of {kind.__name__}"
        elif not isinstance(story.final[place], kind):
            yield f"its log has {kind.__name__} in the middle"
    yield from _unpaired(story.final, events.ToolStarted, events.ToolFinished, "item_id")
    yield from _unpaired(story.final, events.ApprovalRequested, events.ApprovalDecided, "id")
    discarded = {event.item_id for event in _of_kind(story.final, events.MessageDiscarded)}
    messages = [m for m in _of_kind(story.final, events.Message) if m.item_id not in discarded]
    finals = [message.text for message in messages if message.phase == "final"]
    if story.outcome == "completed" and finals != [story.result.text]:
        yield f"its log has the final messages {finals}"


def _unpaired(log: list[events.AnyEvent], start: type, end: type, key: str) -> Iterator[str]:
    kinds: dict[str, list[type]] = {}
    for event in _of_kind(log, start | end):
        kinds.setdefault(getattr(event, key), []).append(type(event))
    for id, found in kinds.items():
        if found != [start, end]:
            yield f"for {id}, its log has {_listed(kind.__name__ for kind in found)}"


def _without_deltas(log: list[Saw]) -> list[tuple[int, events.AnyEvent]]:
    return [(saw.seq, saw.event) for saw in log if not isinstance(saw.event, _DELTAS)]


def leaves_no_process(ledger: Ledger) -> Iterator[str]:
    return (f"the process {survivor} was left" for survivor in ledger.survivors)


def waits_only_for_a_freeze(ledger: Ledger) -> Iterator[str]:
    freezes = ledger.freezes()
    for client, error in ledger.lockouts:
        if "database is locked" not in error.message:
            yield f"at {error.at:.3f}, {client} got the error {error.message!r}"
        elif not any(f.at < error.at < f.until + STORE_LOCK_SECONDS for f in freezes):
            yield f"at {error.at:.3f}, {client} was locked out, though no worker was frozen"
    for life in ledger.lives.values():
        yield from slow_drain(life, freezes)


def slow_drain(life: Life, hindrances: list[Fault]) -> Iterator[str]:
    """A drain may be late by the length of each of the `hindrances` that came in its time."""
    for drain in (fault for fault in life.faults if fault.kind == "drain"):
        held_up = sum(each.seconds for each in hindrances if each.overlaps(drain))
        if drain.seconds > life.drain + HOST_STOP_SECONDS + held_up:
            yield f"{life.name} took {drain.seconds:.0f} s over a drain of {life.drain} s"


def goes_as_planned(ledger: Ledger) -> Iterator[str]:
    yield from ledger.mishaps
    if unsent := sum(not story.submitted for story in ledger.stories.values()):
        yield f"{unsent} turns were never submitted"


def _of_kind(log: list[events.AnyEvent], kind: type) -> list:
    return [event for event in log if isinstance(event, kind)]


def _listed(things: Iterable[object]) -> str:
    return ", ".join(map(str, things))


JOB_CHECKS = {
    "Every submitted turn ends once": ends_once,
    "A turn is cut short only for a reason": ends_for_a_reason,
    "Nothing that may have acted runs again": runs_once,
    "No tool runs unapproved": acts_with_approval,
    "A completed turn did its work": does_its_work,
    "The log says what ran": records_what_ran,
    "No tool runs after its turn": acts_within_its_turn,
    "Each session keeps its order and its history": keeps_its_place,
    "Every reader gets the same, whole log": has_one_log,
}
RUN_CHECKS = {"No process is left": leaves_no_process, "The run goes as planned": goes_as_planned}
CHECKS = Checks(
    JOB_CHECKS,
    {"Only a freeze locks the store or prolongs a drain": waits_only_for_a_freeze, **RUN_CHECKS},
)
