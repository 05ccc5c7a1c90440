"""The checks of the soak of submitted turns pass a healthy run, and each finds its fault."""

from itertools import islice

import pytest
from msgspec.structs import replace

from benchmarks.real_soak.durable import records
from benchmarks.real_soak.durable.checks import CHECKS
from benchmarks.real_soak.durable.ledger import INSPECTOR, Fault
from benchmarks.real_soak.durable.plan import FAULTS, KINDS, Call, blows, make_plan
from benchmarks.real_soak.durable.report import describe, figures, verdicts
from benchmarks.real_soak.plan import RUNTIMES
from benchmarks.real_soak.records import StoredEntry, Transcript
from benchmarks.real_soak.words import Word
from harness_host import events
from soak.durable_run import CALL, READER, Run

LOCKED = "database is locked"


def swap_the_first_two_events(run):
    for log in run.story.logs.values():
        log[0].event, log[1].event = log[1].event, log[0].event


PLANTED = {
    "never ended, and is queued": lambda run: setattr(run.story, "state", "queued"),
    "two different turns": lambda run: run.story.submitted.append(records.Submitted("", "other")),
    "in the transcript 2 times": lambda run: run.story.stored.append(run.story.stored[0]),
    "in the transcript 0 times": lambda run: run.story.stored.clear(),
    "stored as running": lambda run: setattr(run.story.stored[0], "turn_status", "running"),
    "a turn that nobody submitted": lambda run: run.ledger.add(
        INSPECTOR, Transcript("session-0", [StoredEntry("other", "completed", "user", "")])
    ),
    "its answer is 'no'": lambda run: run.end("completed", text="no"),
    "failed as storage": lambda run: run.end("failed", "storage"),
    "its worker was not killed": lambda run: run.end("failed", "crashed"),
    "safe to replay, yet it ended as crashed": lambda run: (
        run.second.faults.append(Fault("kill", 108, 108.1)),
        run.end("failed", "crashed", replay_safe=True),
    ),
    "nobody had asked": lambda run: run.end("interrupted"),
    "soak0x1c0 ran 2 times": lambda run: run.ledger.add_mark(CALL.id, 0, 106.5),
    "said to be safe to replay": lambda run: run.end("interrupted", replay_safe=True),
    "started again after a tool had run": lambda run: run.restart(106.5),
    "started again after its runtime had been prompted": lambda run: run.restart(103.5),
    "both told that they were the first": lambda run: run.story.answers.extend(
        run.story.answers[:]
    ),
    "ran without approval": lambda run: run.answer(since=106.5),
    "c0 ran without approval": lambda run: run.answer(value=False),
    "x1c0 ran without approval": lambda run: run.answer(was_first=False),
    "the answer False to request, which nobody gave": lambda run: run.edit(
        events.ApprovalDecided, events.ApprovalDecided("request", False)
    ),
    "completed, but soak0x1c0 never ran": lambda run: run.story.marks.clear(),
    "ended as ['unknown']": lambda run: run.edit(
        events.ToolFinished, events.ToolFinished("call", "unknown")
    ),
    "not given the result": lambda run: run.story.requests[-1].results.clear(),
    "took a steer": lambda run: run.ledger.add("desk", records.Steered("soak0x1", True)),
    "ran, and the log has it as ['denied']": lambda run: run.edit(
        events.ToolFinished, events.ToolFinished("call", "denied")
    ),
    "ran, and the log has it as []": lambda run: run.edit(events.ToolStarted | events.ToolFinished),
    "never ran, and the log has it as completed": lambda run: run.story.marks.clear(),
    "until 0.01 s after the turn's end": lambda run: run.ledger.add_mark(CALL.id, 1, 109.01),
    "took it after its end": lambda run: run.ledger.add("first", records.Took("turn-1", at=110)),
    "soak0x0, which is ahead of it": lambda run: run.earlier.requests.append(
        run.earlier.requests[0]._replace(at=102.5)
    ),
    "another session's soak1x0prompt": lambda run: run.sent.append(Word(1, 0, "prompt")),
    "out of order": lambda run: run.sent.reverse(),
    "soak0x1prompt more than once": lambda run: run.sent.append(run.sent[-1]),
    "not sent soak0x0answer": lambda run: run.sent.remove(Word(0, 0, "answer")),
    "that reader saw did not rise": lambda run: run.story.logs[READER].insert(
        1, records.Saw("soak0x1", 10, events.TextDelta("answer", "Here"))
    ),
    "what reader saw differs": lambda run: run.story.logs[READER].pop(2),
    "0 of TurnStarted": lambda run: run.edit(events.TurnStarted),
    "2 of TurnEnded": lambda run: run.edit(events.TurnEnded, *run.story.final[-1:] * 2),
    "TurnStarted in the middle": swap_the_first_two_events,
    "for call, its log has ToolStarted": lambda run: run.edit(events.ToolFinished),
    "for request, its log has ApprovalRequested": lambda run: run.edit(events.ApprovalDecided),
    "the final messages []": lambda run: run.edit(events.Message),
    "the process 7: codex was left": lambda run: run.ledger.survivors.append("7: codex"),
    "desk was locked out": lambda run: run.ledger.add("desk", records.LockedOut(LOCKED, at=104)),
    "got the error 'disk full'": lambda run: run.ledger.add("desk", records.LockedOut("disk full")),
    "took 60 s over a drain": lambda run: run.first.faults.append(Fault("drain", 200, 260)),
    "desk got an error": lambda run: run.ledger.add("desk", records.Raised("KeyError")),
    "1 turns were never submitted": lambda run: run.story.submitted.clear(),
}


def test_a_healthy_run_has_no_findings():
    run = Run()
    run.story.logs[READER].insert(1, records.Saw("soak0x1", 11, events.TextDelta("answer", "Here")))
    run.story.answers.append(replace(run.story.answers[0], value=False, was_first=False))
    assert run.findings() == ""


@pytest.mark.parametrize("finding", PLANTED)
def test_a_planted_fault_is_found(finding):
    run = Run()
    PLANTED[finding](run)
    assert finding in run.findings()


def test_every_check_has_a_planted_fault():
    broken = set()
    for plant in PLANTED.values():
        plant(run := Run())
        broken |= {finding.check for finding in CHECKS.judge(run.ledger)}
    assert broken == set(CHECKS.names)


@pytest.mark.parametrize(
    ("worker", "fault", "excused"),
    [
        ("second", Fault("kill", 108, 108.1), ["crashed"]),
        ("second", Fault("kill in a commit", 108, 108.1), ["crashed"]),
        ("second", Fault("kill", 110, 110.1), []),
        ("first", Fault("kill", 108, 108.1), []),
        ("second", Fault("freeze", 107, 108), []),
        ("second", Fault("drain", 108, 110), ["interrupted"]),
        ("second", Fault("drain", 108.8, 110), []),
        ("first", Fault("drain", 60, 100), []),
    ],
)
def test_only_a_fault_of_its_last_worker_excuses_a_turn_that_is_cut_short(worker, fault, excused):
    for ending in (("failed", "crashed"), ("interrupted",)):
        run = Run()
        run.ledger.lives[worker].faults.append(fault)
        run.end(*ending)
        assert (run.findings() == "") == (ending[-1] in excused)


@pytest.mark.parametrize(("thawed", "is_excused"), [(108.5, True), (104, False)])
def test_a_drain_that_a_locked_store_outlasts_excuses_a_crash(thawed, is_excused):
    run = Run()
    run.first.faults.append(Fault("freeze in a commit", 100, thawed))
    run.second.faults.append(Fault("drain", 102, 108))
    run.end("failed", "crashed")
    assert (run.findings() == "") == is_excused


def test_only_embedded_may_start_again_once_its_model_has_been_asked():
    run = Run("embedded")
    run.restart(103.5)
    assert run.findings() == ""


@pytest.mark.parametrize("status", ["unknown", "denied"])
@pytest.mark.parametrize(
    ("allowed", "killed", "findings"), [(103.2, 103.5, 0), (103.2, 107, 1), (105.5, 103.5, 1)]
)
def test_only_the_loss_of_its_worker_excuses_a_call_beside_a_request(
    status, allowed, killed, findings
):
    run = Run(beside=[Call("soak0x1c1", "guarded_mark")])
    started = events.ToolStarted("beside", "guarded_mark", {"name": "soak0x1c1"})
    run.edit(events.TurnStarted, run.story.final[0], started, events.ToolFinished("beside", status))
    run.ledger.add("desk", records.Answered("soak0x1", "other", "soak0x1c1", True, allowed, True))
    run.first.faults.append(Fault("kill", killed, killed + 0.1))
    assert run.findings().count("soak0x1c1 never ran") == findings


def test_a_freeze_excuses_a_locked_store_and_a_long_drain():
    run = Run()
    run.first.faults.append(Fault("freeze in a commit", 200, 220))
    run.second.faults.append(Fault("drain", 201, 222))
    run.ledger.add("desk", records.LockedOut(LOCKED, at=206))
    assert run.findings() == ""


def test_the_report_places_a_finding_and_counts_its_turn():
    run = Run()
    run.second.faults.append(Fault("freeze", 107, 108))
    run.end("failed", "storage")
    [finding] = findings = CHECKS.judge(run.ledger)
    for fact in ("turn turn-1", "+4.000 second takes it", "+6.000 freeze: second", "went wrong"):
        assert fact in describe(run.ledger, finding)
    lines = [*figures(run.ledger), *verdicts(CHECKS, findings)]
    assert "| codex | 2 | 1 | 0 | 0 | 1 | 1 | 0 |" in lines
    assert "| A turn is cut short only for a reason | 1 |" in lines


def test_a_small_plan_has_every_job_on_every_runtime_and_every_fault():
    plan = make_plan(12, 120, list(RUNTIMES), seed=1)
    assert plan == make_plan(12, 120, list(RUNTIMES), seed=1) != make_plan(12, 120, [*RUNTIMES], 2)
    jobs = [job for session in plan for job in session]
    assert len(jobs) == 120
    for runtime in RUNTIMES:
        assert {job.kind for job in jobs if job.runtime == runtime} == set(KINDS)
    dozen = list(islice(blows(1, gap=3), 12))
    assert dozen == list(islice(blows(1, gap=3), 12))
    assert {blow.kind for blow in dozen} == set(FAULTS)
