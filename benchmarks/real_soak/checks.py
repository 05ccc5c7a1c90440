"""The judge. Each check reads the ledger, and says in a sentence what broke a promise."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.real_soak.ledger import Ledger, Life, Request, Story
from benchmarks.real_soak.plan import APPROVALS, SIGNALS, STOPS
from benchmarks.real_soak.records import StoredEntry
from benchmarks.real_soak.words import Word, answer_to, word, words_in
from harness_protocol.deadlines import HOST_STOP_SECONDS

# Overload may make a turn wait, so this is only meant to tell a wait from a hang.
HANG_SECONDS = 300
MEMORY_SLACK_MIB = 16
DESCRIPTOR_SLACK = 8
DESCRIPTORS_PER_CHILD = 4

# A steering message may reach the model before or after the result of the running tool.
_PLACES = {"prompt": 0, "result": 1, "steer": 1, "answer": 2}


class Finding(NamedTuple):
    check: str
    story: Story | None
    message: str


def judge(ledger: Ledger) -> list[Finding]:
    findings = [Finding(RUN_CHECK, None, mishap) for mishap in (*ledger.mishaps, *_misses(ledger))]
    for name, check in ACT_CHECKS.items():
        for story in ledger.begun():
            findings += [Finding(name, story, text) for text in dict.fromkeys(check(ledger, story))]
    for name, check in LIFE_CHECKS.items():
        findings += [Finding(name, None, text) for life in ledger.lives for text in check(life)]
    return findings


def _misses(ledger: Ledger) -> Iterator[str]:
    """A soak that cannot find a runtime's children would pass without having tried it."""
    tried = {s.act.runtime for s in ledger.begun() if s.act.kind in SIGNALS and s.done}
    for runtime in sorted(tried - {fault.act.runtime for fault in ledger.faults.values()}):
        yield f"no child of {runtime} was ever found, so none was killed or frozen"


def excuse(ledger: Ledger, story: Story) -> str | None:
    """The injected fault that accounts for a turn's failure. A freeze accounts for none."""
    if story.act.kind == "time out" and story.ended.error_kind == "timeout":
        return "timed out"
    return "child killed" if ledger.lost_its_child(story) else None


def lost_its_output(story: Story) -> bool:
    """Whether Codex 0.125.0 left a command's output out of its report, as it can under load."""
    act = story.act
    return (act.runtime, act.tool) == ("codex-floor", "command") and any(
        entry.status == "completed" and word(act, "result") not in words_in(entry.text)
        for entry in _calls(story)
    )


def ends_once(ledger: Ledger, story: Story) -> Iterator[str]:
    if story.ended and story.ended.ends != 1:
        yield f"it had {story.ended.ends} turn_ended events"
    if (seconds := story.end - story.began) > HANG_SECONDS:
        yield f"it took {seconds:.0f} s"
    stopped = story.began + story.act.delay if story.act.kind == "time out" else story.stopped
    if story.ended and stopped and (seconds := story.end - stopped) > HOST_STOP_SECONDS:
        yield f"it took {seconds:.1f} s to stop"


def stays_healthy(ledger: Ledger, story: Story) -> Iterator[str]:
    act, ended = story.act, story.ended
    if story.done and story.done.raised:
        yield f"the host raised an exception:\n{story.done.raised}"
    if ended is None:
        return
    if ended.status == "failed" and not excuse(ledger, story):
        yield f"it failed as {ended.error_kind}"
    if ended.status == "interrupted" and (story.stopped is None or story.stopped > ended.at):
        yield "it was interrupted, though nobody had asked for that"
    if ended.status == "completed" and act.is_turn:
        if ended.text != answer_to(act):
            yield f"its answer is {ended.text!r}"
        elif ended.streamed != ended.text:
            yield f"its answer streamed as {ended.streamed!r}"


def is_stored(ledger: Ledger, story: Story) -> Iterator[str]:
    act = story.act
    if not act.is_turn or act.deletes:  # A turn that is deleted as it runs is never read back.
        return
    if story.ended and not story.stored:
        yield f"it ended as {story.ended.status}, and is not in the store"
    for entry in story.stored:
        if entry.turn_status == "running" or entry.turn_status != story.status:
            yield f"it ended as {story.status}, and is stored as {entry.turn_status}"
        if entry.archived != (was_reset := _was_reset(ledger, story)):
            yield "a reset did not archive it" if was_reset else "it is archived without a reset"


def _was_reset(ledger: Ledger, story: Story) -> bool:
    """Whether a reset came before the turn was last read from the store."""
    return not next((other.act.deletes for other in ledger.later(story) if other.act.clears), True)


def is_sent_its_history(ledger: Ledger, story: Story) -> Iterator[str]:
    earlier = ledger.earlier(story)
    known = {other.act.id for other in (*earlier, story)}
    was_cut = story.ended and any("was cut" in notice for notice in story.ended.notices)
    for request in story.requests:
        words = request.words
        if alien := [found for found in words if found.session != story.act.session]:
            yield f"the model was sent another session's {_listed(alien)}"
        elif stale := [found for found in words if found.act not in known]:
            yield f"the model was sent {_listed(stale)}, from another conversation of its session"
        if repeated := [found for found, count in Counter(words).items() if count > 1]:
            yield f"the model was sent {_listed(repeated)} more than once"
        places = [(found.number, _PLACES[found.part]) for found in words if found.part in _PLACES]
        if not repeated and places != sorted(places):
            yield f"the model was sent its history out of order: {_listed(words)}"
        missing = [due for due in _due_words(ledger, earlier, request) if due not in words]
        if missing and not was_cut:
            yield f"the model was not sent {_listed(missing)}"
        if (lost := _lost_summary(earlier, story)) and lost not in words:
            yield f"the compaction did not hold: the model was not sent {lost}"


def _due_words(ledger: Ledger, earlier: list[Story], request: Request) -> Iterator[Word]:
    """What a request must hold. A summary in it stands for all that came before that summary."""
    summed_up = max((w.number for w in request.words if w.part == "summary"), default=-1)
    for other in earlier:
        if other.act.is_turn and other.act.number > summed_up:
            if other.status == "completed":
                # A thread that is rebuilt can hold only what the transcript does.
                lost = lost_its_output(other) and word(other.act, "result")
                yield from (due for due in _whole_turn(other) if due != lost)
            elif any(r.at < other.end for r in other.requests) and not ledger.was_killed(other):
                yield word(other.act, "prompt")  # The model read it before its turn was stopped.


def _lost_summary(earlier: list[Story], story: Story) -> Word | None:
    """The last compaction's summary, unless the thread may have been rebuilt since."""
    for other in (story, *reversed(earlier)):
        if other.act.kind == "compact" and other is not story:
            given = other.status == "completed" and other.requests
            return word(other.act, "summary") if given else None
        if other.ended is None or other.ended.thread == "rebuilt":
            break
    return None


def _whole_turn(story: Story) -> list[Word]:
    """The words of a turn that has completed."""
    act = story.act
    parts = {"prompt": True, "result": story.marks, "steer": act.kind == "steer", "answer": True}
    return [word(act, part) for part, is_due in parts.items() if is_due]


def matches_its_transcript(ledger: Ledger, story: Story) -> Iterator[str]:
    act = story.act
    if not act.is_turn or act.deletes:
        return
    stored = [found for entry in story.stored for found in words_in(entry.text)]
    if wrong := [w for w, count in Counter(stored).items() if count > 1 or w.act != act.id]:
        yield f"its transcript holds {_listed(wrong)} twice, or in the wrong turn"
    session = ledger.sessions[act.session]
    sent = {w for other in session for r in other.requests for w in r.words if w.act == act.id}
    # Only the prompt is stored before it is sent, so a kill can lose the rest.
    due = sent & {word(act, "prompt")} if ledger.was_killed(story) else set(sent)
    if not _result_was_sent(story) and [entry.status for entry in _calls(story)] == ["unknown"]:
        # The runtime learned the result too late for this turn, and the transcript admits that.
        due.discard(word(act, "result"))
    if story.status == "completed":
        due |= set(_whole_turn(story))
        if unsent := [w for w in _whole_turn(story)[:-1] if w not in sent]:
            yield f"it completed, but the model was never sent {_listed(unsent)}"
    if lost_its_output(story):
        due.discard(word(act, "result"))
    if missing := sorted(due - set(stored)):
        yield f"the model was sent or said {_listed(missing)}, which its transcript lacks"
    answer = word(act, "answer")
    if answer in stored and answer not in (request.reply for request in story.requests):
        yield "its transcript holds an answer that the model never gave"


def runs_once(ledger: Ledger, story: Story) -> Iterator[str]:
    if (runs := sum(tick == 0 for tick, _ in story.marks)) > 1:
        yield f"its tool ran {runs} times"
    # A runtime may retry a request, if it says so. A killed host could not report that notice.
    if story.act.is_turn and story.ended:
        retries = sum(notice.startswith("retry") for notice in story.ended.notices)
        repeats = len(story.requests) - len({tuple(request.words) for request in story.requests})
        # The refusal of a tool has no marked word, so the request after it looks the same.
        if repeats > retries + bool(story.act.tool and not _result_was_sent(story)):
            yield f"the model got the same request {repeats + 1} times"


def _result_was_sent(story: Story) -> bool:
    return any(word(story.act, "result") in request.words for request in story.requests)


def acts_within_its_turn(ledger: Ledger, story: Story) -> Iterator[str]:
    if late := [(tick, at - story.end) for tick, at in story.marks if at > story.end]:
        began = "began" if late[0][0] == 0 else "was still running"
        yield f"its tool {began} after the turn's end, and ran until {late[-1][1]:.2f} s after it"


def acts_with_approval(ledger: Ledger, story: Story) -> Iterator[str]:
    if story.act.kind not in APPROVALS:
        return
    if story.marks and (story.approved is None or story.marks[0][1] < story.approved):
        yield "its tool ran without approval"
    if story.status == "completed" and story.asked is None:
        yield "it completed without asking for approval"


def records_what_ran(ledger: Ledger, story: Story) -> Iterator[str]:
    act = story.act
    if story.marks and story.ended and story.ended.replay_safe:
        yield "its tool ran, yet it is said to be safe to replay"
    if act.tool is None or act.deletes:
        return
    statuses = [entry.status for entry in _calls(story)]
    if story.marks and "denied" in statuses:
        yield "its tool ran, and is stored as denied"
    if not story.marks and "completed" in statuses:
        yield "its tool never ran, and is stored as completed"
    if ledger.was_killed(story):
        return
    if story.marks and len(statuses) != 1:
        yield f"its tool ran, and is in the transcript {len(statuses)} times"
    elif story.asked and story.approved is None:
        if statuses != ["denied"]:
            yield f"its tool was never approved, and is stored as {statuses}"
    elif story.status == "completed" and act.kind not in STOPS and statuses != ["completed"]:
        yield f"its tool should have run to its end, and is stored as {statuses}"


def _calls(story: Story) -> list[StoredEntry]:
    return [entry for entry in story.stored if entry.role == "tool" and story.act.id in entry.text]


def is_erased(ledger: Ledger, story: Story) -> Iterator[str]:
    deletion = next((other for other in ledger.later(story) if other.act.deletes), None)
    if deletion and (files := ledger.left_on_disk.get(story.act.id)):
        yield f"act {deletion.act.number} deleted it, but its text is in {', '.join(sorted(files))}"


def leaves_no_process(life: Life) -> Iterator[str]:
    for survivor in life.survivors:
        yield f"a {'killed' if life.killed_at else 'closed'} host left the process {survivor}"


def does_not_grow(life: Life) -> Iterator[str]:
    if len(life.rests) < 2:
        return
    first, last = life.rests[0], life.rests[-1]  # The first wave is the warm-up.
    if last.memory_mib - first.memory_mib > MEMORY_SLACK_MIB:
        yield f"on {life.loop}, memory grew by {last.memory_mib - first.memory_mib:.0f} MiB"
    allowed = DESCRIPTOR_SLACK + DESCRIPTORS_PER_CHILD * (last.children - first.children)
    if last.descriptors - first.descriptors > allowed:
        yield f"on {life.loop}, descriptors went from {first.descriptors} to {last.descriptors}"


def _listed(words: list[Word]) -> str:
    return ", ".join(map(str, words))


RUN_CHECK = "The run goes as planned"
ACT_CHECKS = {
    "Every turn ends once, within a bound": ends_once,
    "No healthy turn fails": stays_healthy,
    "Every turn that ended is stored": is_stored,
    "The model is sent its own conversation, whole": is_sent_its_history,
    "The transcript holds what the model was sent and said": matches_its_transcript,
    "No prompt runs twice": runs_once,
    "No tool runs after its turn": acts_within_its_turn,
    "No tool runs unapproved": acts_with_approval,
    "The record says what ran": records_what_ran,
    "Deleted text is erased": is_erased,
}
LIFE_CHECKS = {
    "No process outlives its host": leaves_no_process,
    "Memory and descriptors do not grow": does_not_grow,
}
