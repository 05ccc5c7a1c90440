"""The checks of the cluster's soak pass a healthy run, and each of its own finds its fault."""

import pytest
from msgspec.structs import replace

from benchmarks.real_soak.cluster.checks import CHECKS, FEWEST_SAMPLES
from benchmarks.real_soak.cluster.ledger import ClusterLedger, Size
from benchmarks.real_soak.cluster.plan import KINDS, make_blows
from benchmarks.real_soak.cluster.report import figures
from benchmarks.real_soak.durable import checks as shared
from benchmarks.real_soak.durable import records
from benchmarks.real_soak.durable.ledger import Fault
from benchmarks.real_soak.durable.report import describe
from soak import durable_run

LEASE = 10
SIZE = Size(descriptors=30, threads=20, memory_mib=100)
CUT = "cut from postgres and temporal"


class Run(durable_run.Run):
    """The same healthy session, on a cluster whose one planned fault hit another worker."""

    def new_ledger(self, plan):
        ledger = ClusterLedger(plan, blows := make_blows(1, 2, LEASE, seed=1), LEASE)
        ledger.dealt[blows[0].kind] += 1
        return ledger

    def judge(self):
        self.ledger.add_lapses()
        return CHECKS.judge(self.ledger)

    def grow(self, what, *steps):
        """Each quarter of the samples is larger than at first by one of the `steps`."""
        sizes = [SIZE._replace(**{what: getattr(SIZE, what) + step}) for step in steps]
        self.ledger.sizes["desk"] = [size for size in sizes for _ in range(FEWEST_SAMPLES // 4)]

    def fail_a_call(self, sender, at):
        self.ledger.add(sender, records.LockedOut("no answer", at=at))


PLANTED = {
    "the model was asked 3.00 s after the turn's end": lambda run: (
        run.second.faults.append(Fault(CUT, 106.5, 120)),
        run.story.requests.append(run.story.requests[-1]._replace(at=112)),
    ),
    "no outage to excuse it, desk got: no answer": lambda run: run.fail_a_call("desk", 104),
    "second stopped working": lambda run: (
        run.ledger.outages["postgres"].append(Fault("stop", 200, 212)),
        run.fail_a_call("second", 211),
    ),
    "took 60 s over a drain": lambda run: run.first.faults.append(Fault("drain", 200, 260)),
    "still has 2 connections": lambda run: run.ledger.left_on_servers.append(
        "PostgreSQL still has 2 connections"
    ),
    "desk grew by 18 in descriptors": lambda run: run.grow("descriptors", 0, 9, 18, 27),
    "desk grew by 18 in threads": lambda run: run.grow("threads", 0, 0, 9, 20),
    "desk grew by 34 in memory_mib": lambda run: run.grow("memory_mib", 0, 0, 17, 34),
    "such as soak0x0prompt": lambda run: run.ledger.told_to_temporal.add("soak0x0prompt"),
    "were never dealt": lambda run: run.ledger.dealt.clear(),
}


def test_a_healthy_run_has_no_findings():
    run = Run()
    run.grow("memory_mib", 0, 50, 95, 96)
    run.ledger.sizes["desk"][-1] = Size(500, 500, 500)  # A burst of work is no leak.
    run.ledger.outages["postgres"].append(Fault("stop", 50, 62))
    run.fail_a_call("desk", 61)
    run.fail_a_call("second", 61)  # It had only just started.
    assert run.findings() == ""


@pytest.mark.parametrize("finding", PLANTED)
def test_a_planted_fault_is_found(finding):
    run = Run()
    PLANTED[finding](run)
    assert finding in run.findings()


def test_every_check_is_shared_or_has_a_planted_fault():
    broken = set()
    for plant in PLANTED.values():
        plant(run := Run())
        broken |= {finding.check for finding in run.judge()}
    assert broken | {*shared.JOB_CHECKS, *shared.RUN_CHECKS} == set(CHECKS.names)


@pytest.mark.parametrize(
    ("faults", "is_excused"),
    [
        ([("second", Fault("kill with its machine", 108, 108.1))], True),
        ([("second", Fault("freeze", 106.5, 120))], True),
        ([("second", Fault(CUT, 106.5, 120))], True),
        ([("second", Fault("cut from postgres", 106.5, 120))], True),
        ([("postgres", Fault("stop", 101, 108))], True),
        ([("second", Fault(CUT, 102, 105)), ("postgres", Fault("crash", 105.5, 108))], True),
        ([("second", Fault("drain", 106, 108)), ("postgres", Fault("crash", 106, 107))], True),
        ([("second", Fault("freeze", 105.5, 108.5))], False),
        ([("second", Fault(CUT, 105.5, 108.5))], False),
        ([("second", Fault("cut from temporal", 106.5, 120))], False),
        ([("postgres", Fault("crash", 106, 108))], False),
        ([("temporal", Fault("crash", 90, 108))], False),
        ([("first", Fault("freeze", 106.5, 120))], False),
        ([("second", Fault("freeze", 80, 100))], False),
        ([("second", Fault("freeze", 110, 130))], False),
    ],
)
def test_only_a_kill_or_a_lost_lease_excuses_a_crash(faults, is_excused):
    run = Run()
    for victim, fault in faults:
        life = run.ledger.lives.get(victim)
        (life.faults if life else run.ledger.outages[victim]).append(fault)
    run.end("failed", "crashed")
    assert (run.findings() == "") == is_excused


@pytest.mark.parametrize(
    ("fault", "tool", "marks", "is_excused"),
    [
        ("freeze", "guarded_mark", [(1, 120)], True),
        ("freeze", "guarded_mark", [(1, 120), (2, 120.2)], False),
        ("freeze", "guarded_mark", [(1, 122)], False),
        ("freeze", "guarded_mark", [(0, 120)], False),
        ("freeze", "guarded_command", [(1, 120)], False),
        (CUT, "guarded_mark", [(1, 120)], False),
    ],
)
def test_only_one_step_of_a_host_tool_is_excused_as_its_worker_wakes(
    fault, tool, marks, is_excused
):
    run = Run()
    run.story.job = replace(run.story.job, replies=((replace(durable_run.CALL, tool=tool),),))
    run.second.faults.append(Fault(fault, 106.1, 120))
    run.end("failed", "crashed")
    for tick, at in marks:
        run.ledger.add_mark(durable_run.CALL.id, tick, at)
    assert ("after the turn's end" in run.findings()) != is_excused


@pytest.mark.parametrize(
    ("sender", "server", "seconds", "is_excused"),
    [
        ("desk", "postgres", 12, True),
        ("desk", "postgres", 2, False),
        ("desk", "temporal", 12, False),
        ("submitter", "temporal", 12, False),
        ("submitter-1", "temporal", 12, True),  # It had never reached Temporal.
        ("restless-reader", "postgres", 2, True),
    ],
)
def test_a_short_outage_may_fail_only_a_first_contact(sender, server, seconds, is_excused):
    run = Run()
    run.ledger.outages[server].append(Fault("stop", 50, 50 + seconds))
    run.fail_a_call(sender, 51)
    assert (run.findings() == "") == is_excused


def test_the_report_places_an_outage_and_times_a_takeover():
    run = Run()
    run.ledger.outages["temporal"].append(Fault("crash", 103, 104.5))
    run.second.place = 1
    run.second.faults.append(Fault("kill", 107.5, 107.6))
    run.end("failed", "crashed", replay_safe=True)
    assert "+2.000 crash: temporal, for 1.50 s" in describe(run.ledger, run.judge()[0])
    summary = "\n".join(figures(run.ledger))
    for fact in ("another machine: 1.", "1.5 s at most, of 1 turns", "Outages of temporal: 1.5 s"):
        assert fact in summary


@pytest.mark.parametrize("seed", range(3))
def test_the_short_form_has_every_kind_of_fault_before_its_turns_run_out(seed):
    blows = make_blows(len(KINDS), 120, LEASE, seed)
    assert blows == make_blows(len(KINDS), 120, LEASE, seed)
    assert {blow.kind for blow in blows} == set(KINDS)
    assert 0 < blows[0].turns < blows[-1].turns < 120
    assert all(blow.seconds > LEASE for blow in blows if "past the lease" in blow.kind)
