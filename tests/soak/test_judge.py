"""The soak's checks pass a healthy run, and each finds the fault that it is there for."""

import pytest

from benchmarks.real_soak import records
from benchmarks.real_soak.checks import judge
from benchmarks.real_soak.ledger import Ledger, Life, Request
from benchmarks.real_soak.plan import KINDS, RUNTIMES, SIGNALS, Act, make_plan
from benchmarks.real_soak.report import describe, figures
from benchmarks.real_soak.words import Word, answer_to, word

KILLED = "the child was killed by signal 9 (Killed)"
SCRIPT = ["talk", "delete", "talk", "reset", "talk", "compact", "talk", "approve", "talk"]
DELETED, ARCHIVED, COMPACTED, FIRST, APPROVED, LAST = 0, 2, 4, 6, 7, 8


class Run:
    """The ledger of a healthy session, in which act N lasts from 100 N + 1 to 100 N + 9."""

    def __init__(self, runtime="codex"):
        acts = [
            Act(0, n, runtime, kind, tool="command" if kind == "approve" else None)
            for n, kind in enumerate(SCRIPT)
        ]
        self.neighbour = Act(1, 0, runtime, "kill child")
        self.ledger = Ledger([acts, [self.neighbour]])
        self.stories = self.ledger.sessions[0]
        self.life = Life("asyncio", [records.Rest(70, 20, 2), records.Rest(72, 28, 4)])
        self.ledger.lives.append(self.life)
        history = []
        for act in acts:
            history = self._play(act, history)

    def _play(self, act, history):
        story, start = self.stories[act.number], 100 * act.number
        self.ledger.add(records.Began(act.id, at=start + 1))
        self.ledger.add(records.Done(act.id, at=start + 9))
        if act.clears:
            return []
        text = answer_to(act)
        self.ledger.add(
            records.Ended(act=act.id, status="completed", text=text, streamed=text, at=start + 9)
        )
        if act.kind == "compact":
            story.requests.append(Request(start + 2, history, word(act, "summary")))
            return [word(act, "summary")]
        said, entries = [word(act, "prompt")], [("user", str(word(act, "prompt")), None)]
        if act.tool:
            story.requests.append(Request(start + 2, history + said, None))
            story.asked, story.approved, story.marks = start + 3, start + 4, [(0, start + 5)]
            said.append(word(act, "result"))
            entries.append(("tool", str(word(act, "result")), "completed"))
        story.requests.append(Request(start + 6, history + said, word(act, "answer")))
        stored = [
            records.StoredEntry(act.id, "completed", *entry, archived=act.number == ARCHIVED)
            for entry in (*entries, ("assistant", text, None))
        ]
        self.ledger.add(records.Opened(act.id, act.id))
        self.ledger.add(records.Transcript(act.key, stored))
        return [*history, *said, word(act, "answer")]

    def __getitem__(self, number):
        return self.stories[number]

    @property
    def sent(self):
        """The words of the last request."""
        return self[LAST].requests[-1].words

    def fail(self, kind, error=""):
        """Make the last turn fail."""
        ended = self[LAST].ended
        ended.status, ended.error_kind, ended.error = "failed", kind, error
        for entry in self[LAST].stored:
            entry.turn_status = "failed"

    def signal(self, name, at, until):
        self.ledger.add(records.Signalled(self.neighbour.id, name, [1], at=at))
        self.ledger.add(records.Released(self.neighbour.id, at=until))

    def findings(self):
        return "\n".join(finding.message for finding in judge(self.ledger))


def change(target, **values):
    for name, value in values.items():
        setattr(target, name, value)


FAULTS = {
    "2 turn_ended events": lambda run: change(run[LAST].ended, ends=2),
    "it took 999 s": lambda run: change(run[LAST].ended, at=1800),
    "it took 98.0 s to stop": lambda run: (
        change(run[LAST], stopped=802),
        change(run[LAST].ended, at=900),
    ),
    "raised an exception": lambda run: change(run[1].done, raised="StorageError"),
    "failed as busy": lambda run: run.fail("busy"),
    "failed as timeout": lambda run: run.fail("timeout"),
    "nobody had asked": lambda run: change(run[LAST].ended, status="interrupted"),
    "its answer is 'no'": lambda run: change(run[LAST].ended, text="no"),
    "streamed as 'no'": lambda run: change(run[LAST].ended, streamed="no"),
    "not in the store": lambda run: run[LAST].stored.clear(),
    "stored as interrupted": lambda run: change(run[LAST].stored[0], turn_status="interrupted"),
    "did not archive": lambda run: change(run[ARCHIVED].stored[0], archived=False),
    "another session's soak1x0prompt": lambda run: run.sent.insert(0, Word(1, 0, "prompt")),
    "soak0x0answer, from another conversation": lambda run: run.sent.insert(
        0, Word(0, DELETED, "answer")
    ),
    "soak0x2prompt, from another conversation": lambda run: run.sent.insert(
        0, Word(0, ARCHIVED, "prompt")
    ),
    "soak0x8prompt more than once": lambda run: run.sent.append(run.sent[-1]),
    "out of order": lambda run: run.sent.reverse(),
    "not sent soak0x6answer": lambda run: run.sent.remove(Word(0, FIRST, "answer")),
    "not sent soak0x4prompt": lambda run: run.sent.pop(0),
    "compaction did not hold": lambda run: run.sent.__setitem__(
        slice(1), [Word(0, COMPACTED, "prompt"), Word(0, COMPACTED, "answer")]
    ),
    "soak0x8answer, which its transcript lacks": lambda run: run[LAST].stored.pop(),
    "soak0x7result, which its transcript lacks": lambda run: change(
        run[APPROVED].stored[1], text="soak0x7", status="unknown"
    ),
    "soak0x8prompt twice": lambda run: run[LAST].stored.append(run[LAST].stored[0]),
    "the model never gave": lambda run: run[LAST].requests.clear(),
    "a turn that it never ran": lambda run: run.ledger.add(
        records.Transcript("session-1", run[LAST].stored)
    ),
    "its tool ran 2 times": lambda run: run[APPROVED].marks.append((0, 706)),
    "same request 2 times": lambda run: run[LAST].requests.append(run[LAST].requests[0]),
    "began after the turn's end": lambda run: change(run[APPROVED], marks=[(0, 709.01)]),
    "still running after the turn's end": lambda run: run[APPROVED].marks.append((1, 709.01)),
    "ran without approval": lambda run: change(run[APPROVED], approved=706),
    "without asking": lambda run: change(run[APPROVED], asked=None),
    "safe to replay": lambda run: change(run[APPROVED].ended, replay_safe=True),
    "ran, and is stored as denied": lambda run: change(run[APPROVED].stored[1], status="denied"),
    "never ran, and is stored as completed": lambda run: run[APPROVED].marks.clear(),
    "in the transcript 0 times": lambda run: run[APPROVED].stored.pop(1),
    "never approved, and is stored as ['unknown']": lambda run: (
        change(run[APPROVED], approved=None, marks=[]),
        change(run[APPROVED].stored[1], status="unknown"),
    ),
    "its text is in state/log": lambda run: run.ledger.left_on_disk.update(soak0x0={"state/log"}),
    "left the process 7: codex": lambda run: run.life.survivors.append("7: codex"),
    "memory grew": lambda run: run.life.rests.append(records.Rest(170, 20, 2)),
    "descriptors went": lambda run: run.life.rests.append(records.Rest(70, 40, 2)),
    "no child of codex was ever found": lambda run: (
        run.ledger.add(records.Began(run.neighbour.id)),
        run.ledger.add(records.Done(run.neighbour.id)),
    ),
}


def test_a_healthy_run_has_no_findings():
    run = Run()
    run.ledger.left_on_disk["soak0x2"] = {"state/sessions.db"}  # A reset keeps the text.
    assert run.findings() == ""


@pytest.mark.parametrize("finding", FAULTS)
def test_a_planted_fault_is_found(finding):
    run = Run()
    FAULTS[finding](run)
    assert finding in run.findings()


@pytest.mark.parametrize(
    ("runtime", "signal", "span", "error", "is_excused"),
    [
        ("codex", "SIGKILL", (805, 806), ("crashed", KILLED), True),
        ("codex", "SIGKILL", (799, 802), ("crashed", KILLED), True),
        ("codex", "SIGKILL", (799, 800), ("crashed", KILLED), False),
        ("codex", "SIGKILL", (810, 811), ("crashed", KILLED), False),
        ("codex", "SIGKILL", (805, 806), ("crashed", "it exited with status 1"), False),
        ("codex", "SIGKILL", (805, 806), ("busy", KILLED), False),
        ("codex", "SIGSTOP", (802, 808), ("crashed", KILLED), False),
        ("claude-cli", "SIGKILL", (805, 806), ("crashed", KILLED), False),
    ],
)
def test_only_the_kill_of_its_own_child_excuses_a_failure(runtime, signal, span, error, is_excused):
    run = Run(runtime)
    run.signal(signal, *span)
    run.fail(*error)
    assert run.findings() == ("" if is_excused else f"it failed as {error[0]}")


@pytest.mark.parametrize(
    ("runtime", "stored", "findings"),
    [("codex-floor", "soak0x7", 0), ("codex-floor", "soak0x7result", 1), ("codex", "soak0x7", 2)],
)
def test_only_the_oldest_codex_may_leave_out_a_commands_output(runtime, stored, findings):
    run = Run(runtime)
    run[APPROVED].stored[1].text = stored
    run.sent.remove(Word(0, APPROVED, "result"))
    assert run.findings().count("soak0x7result") == findings


def test_a_notice_excuses_history_that_was_cut():
    run = Run()
    run.sent.remove(Word(0, FIRST, "answer"))
    run[LAST].ended.notices = ["warning: part of the earlier conversation was cut to fit"]
    assert run.findings() == ""


def test_the_report_places_a_finding_and_counts_its_turn():
    run = Run()
    run.signal("SIGSTOP", 802, 808)
    run.fail("stalled", "no reply")
    [finding] = findings = judge(run.ledger)
    for fact in ("session-0 on codex", "kind='talk'", "no reply", "soak1x0 sent SIGSTOP"):
        assert fact in describe(run.ledger, finding)
    lines = list(figures(run.ledger, findings))
    assert "| codex | 1 | 6 | 5 | 0 | 0 | 0 | 0 | 1 | 8.0 s, 8.0 s |" in lines
    assert "| No healthy turn fails | 1 |" in lines


def test_a_small_plan_has_its_turns_and_every_act_on_every_runtime():
    plan = make_plan(12, 120, list(RUNTIMES), seed=1)
    assert plan == make_plan(12, 120, list(RUNTIMES), seed=1) != make_plan(12, 120, [*RUNTIMES], 2)
    acts = [act for session in plan for act in session]
    assert sum(act.is_turn for act in acts) == 120
    for runtime in RUNTIMES:
        kinds = {act.kind for act in acts if act.runtime == runtime}
        assert set(KINDS) - kinds == (SIGNALS if runtime == "embedded" else set())
