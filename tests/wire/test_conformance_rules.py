"""Each rule has a row in the manual, and a broken harness that its check fails for that rule."""

import re

import anyio
import pytest
from msgspec.structs import replace

from harness_protocol.conformance import CHECK_NAMES, _referee, _runner, check_harness
from harness_protocol.conformance._rules import CHECK_OF, RULES_BY_CHECK
from programs import ROOT
from wire.kit_support import FIRST_SCENARIOS, SCENARIOS, broken, model_route, named
from wire.support import HERE

MANUAL = (ROOT / "docs" / "conformance.md").read_text()
SOURCE = "".join((HERE / name).read_text() for name in ("broken.py", "broken_agent.py"))
FAULTS = sorted(
    {
        *CHECK_OF,
        *(f"{kind}-obeyed/{way}" for kind in ("check", "approval") for way in ("openly", "later")),
    }
    | {"check-unanswered/interrupt", "approval-unanswered/interrupt"}
    | {
        fault
        for fault in re.findall(r'"([a-z-]+/[a-z-]+)"', SOURCE)
        if fault.split("/")[0] in CHECK_OF
    }
)
# The checks that watch all traffic see these faults only while another check provokes them.
PROVOKED_BY = {
    "host-tool-events": "host-tools",
    "request-ids": "host-tools",
    "call-ids": "host-tools",
    "nothing-after-end": "after-the-end",
    "ran-not-replay-safe": "native-effects",
    "ran-has-tools": "native-effects",
}
NEED_A_MODEL = ("route-model", "history-whole", "check-reason", "own-key-used")
NEED_NEW_KEYS = (
    "instructions-given",
    "key-not-inherited/command",
    "workspace-write",
    "work-stops/command",
)
OPTIONS = CHECK_NAMES[CHECK_NAMES.index("project-instructions") : CHECK_NAMES.index("credentials")]
# These are shown by a wait that runs out.
IMPATIENT = {
    "string-id": {"request_timeout_seconds": 2},
    "joined-lines": {"request_timeout_seconds": 2},
    "interrupt-answered": {"request_timeout_seconds": 2},
    "steer-taken": {"timeout_seconds": 2},
    "exit-at-end": {"timeout_seconds": 2},
}
QUICK = ("check-obeyed", "approval-obeyed", "steer-seen", "acted-not-replay-safe", "reset-forgets")
# A check mostly waits, so the faults are tried in batches, each of which runs side by side.
PATIENT = [fault for fault in FAULTS if fault not in (*QUICK, *IMPATIENT)]
BATCHES = [tuple(IMPATIENT), *(PATIENT[i : i + 12] for i in range(0, len(PATIENT), 12))]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def rows(heading):
    table = MANUAL.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    cells = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| `")]
    return [(name.strip("`"), *rest) for name, *rest in cells]


def test_the_manual_and_the_checks_have_the_same_rules():
    assert rows("Rules") == [
        (rule, f"`{check}`", text)
        for check, rules in RULES_BY_CHECK.items()
        for rule, text in rules.items()
    ]
    assert len(rows("Rules")) == len(CHECK_OF)
    assert [row[0] for row in rows("Checks")] == list(CHECK_NAMES)
    assert sorted([*_runner._CHECKS, *_referee.CHECKS]) == sorted(CHECK_NAMES)


def test_each_unchecked_rule_has_a_name_of_its_own_and_a_reason():
    unchecked = rows("Rules that are not checked")
    names = [name for name, text, reason in unchecked if text and reason]
    assert len(set(names) - CHECK_OF.keys()) == len(unchecked) > 0


async def judge(fault, results):
    check = CHECK_OF[fault.partition("/")[0]]
    scenarios = SCENARIOS if check in OPTIONS or fault in NEED_NEW_KEYS else FIRST_SCENARIOS
    with model_route() as route:
        changes = {"route": route} if fault in NEED_A_MODEL else IMPATIENT.get(fault, {})
        only = [check, PROVOKED_BY.get(fault, check)]
        report = await check_harness(broken(fault), replace(scenarios, **changes), only=only)
    results[fault] = report[check]


@pytest.mark.anyio
@pytest.mark.parametrize(
    "faults",
    [QUICK, *(pytest.param(faults, marks=pytest.mark.slow) for faults in BATCHES)],
    ids=lambda faults: f"{faults[0]}..{faults[-1]}",
)
async def test_a_harness_that_breaks_a_rule_fails_by_that_rule(faults, workspace, monkeypatch):
    monkeypatch.chdir(workspace)  # One of them writes in its working directory.
    results = {}
    async with anyio.create_task_group() as group:
        for fault in faults:
            group.start_soon(judge, fault, results)
    for fault in faults:
        result, rule = results[fault], fault.partition("/")[0]
        assert (result.status, result.rule) == ("failed", rule), (fault, result)
        assert f"\nrule {rule}: " in result.detail
        assert result.detail.endswith(result.message)


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_sound_harness_passes_every_check():
    reports = []

    async def run(share):
        only = [*share, "native-effects", *_referee.CHECKS]  # The first provokes honest-claims.
        with model_route() as route:
            scenarios = replace(SCENARIOS, route=route)
            reports.append(await check_harness(broken("nothing"), scenarios, only=only))

    async with anyio.create_task_group() as group:
        for first in range(5):
            group.start_soon(run, CHECK_NAMES[first::5])
    checks = [check for report in reports for check in report.checks]
    assert [check for check in checks if check.status != "passed"] == []
    assert {check.name for check in checks} == set(CHECK_NAMES)


@pytest.mark.anyio
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nothing", "nothing/stateless"])
async def test_a_sound_harness_needs_no_model_and_no_new_scenario_to_pass(kind):
    only = ["recall", "isolation", "reset", "instructions", "steering"]
    report = await check_harness(broken(kind), FIRST_SCENARIOS, only=only)
    assert named(report, "passed") == ["handshake", "turn", *only], report


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_dropped_steer_shows_in_the_models_requests_with_no_recall_prompt():
    scenarios = replace(FIRST_SCENARIOS, recall=None, busy=None)
    blind = await check_harness(broken("steer-seen"), scenarios, only=["steering"])
    assert blind["steering"].status == "not_tested"
    with model_route() as route:
        scenarios = replace(scenarios, route=route)
        seeing = await check_harness(broken("steer-seen"), scenarios, only=["steering"])
    assert seeing["steering"].rule == "steer-seen"
    assert '"accepted": true' in seeing["steering"].message


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_denied_call_is_caught_by_the_write_prompt_when_the_other_writes_nothing():
    scenarios, only = replace(FIRST_SCENARIOS, approval="list"), ["approvals"]
    report = await check_harness(broken("approval-obeyed"), scenarios, only=only)
    assert report["approvals"].rule == "approval-obeyed"
    report = await check_harness(broken("nothing"), replace(scenarios, write=None), only=only)
    assert report["approvals"].status == "passed"
    assert "Only its own events show that" in report["approvals"].detail


@pytest.mark.anyio
async def test_a_denied_call_that_only_prints_is_caught_by_its_output():
    scenarios, only = replace(FIRST_SCENARIOS, approval="print", write=None), ["approvals"]
    report = await check_harness(broken("approval-obeyed"), scenarios, only=only)
    assert report["approvals"].rule == "approval-obeyed"
    assert '"tool_output"' in report["approvals"].message


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_harness_that_heeds_a_steer_late_and_in_fixed_words_is_not_blamed():
    scenarios = replace(FIRST_SCENARIOS, busy="dawdle")
    report = await check_harness(broken("nothing/fixed-answers"), scenarios, only=["steering"])
    assert report["steering"].status == "not_tested", report


@pytest.mark.anyio
async def test_a_turn_that_a_failed_check_leaves_running_may_be_abandoned():
    only = ["ping-while-busy", "valid-messages"]
    report = await check_harness(broken("ping-lists-running"), FIRST_SCENARIOS, only=only)
    assert named(report, "failed") == ["ping-while-busy"]
