"""The agent's mode follows each turn's access."""

import pytest

from acp_agents.support import RESUMES, Scripted, begins, only, watch
from harness_acp._choices import Choice
from harness_acp._modes import fitting_mode
from harness_host import errors
from harness_protocol import Attempt, Route, RuntimePlan

pytestmark = pytest.mark.anyio

CODEX = ("read-only", "workspace-write", "agent", "agent-full-access")
CLAUDE = ("default", "acceptEdits", "plan", "auto", "bypassPermissions")
PROFILE = "permission-profile:mine"
ASKS = {"asksFirst": True}
SAYS_MODE = [["say_mode"]]


def fit(values, current, access, **fields):
    route = Route(provider="p", model="m")
    plan = RuntimePlan(provider="p", model="m", harness="h", context_tokens=1)
    attempt = Attempt(
        id="a", prompt="", route=route, plan=plan, workspace="/", access=access, **fields
    )
    return fitting_mode(Choice("mode", values, current), attempt, "it")


@pytest.mark.parametrize(
    ("values", "current", "access", "mode"),
    [
        (CLAUDE, "auto", "read-only", "default"),
        (CLAUDE, "bypassPermissions", "workspace-write", "default"),
        (CLAUDE, "plan", "full", "plan"),
        (("ask", "architect", "code"), "code", "read-only", "ask"),
        (("build", "plan", "ask"), "build", "read-only", "build"),
        (("FullAccess", "READ_ONLY"), "FullAccess", "read-only", "READ_ONLY"),
        (("Plan", "default"), "Plan", "full", "Plan"),
        (("one", "two"), "two", "read-only", "two"),
        (("yolo",), "yolo", "full", "yolo"),
        (CODEX, PROFILE, "full", PROFILE),
    ],
)
def test_the_mode_that_fits(values, current, access, mode):
    assert fit(values, current, access) == mode


def test_a_tool_policy_needs_a_mode_that_asks_even_under_full_access():
    assert fit(CODEX, "agent", "full", check_tools=True) == "read-only"


@pytest.mark.parametrize(("values", "current"), [(("YOLO", "odd"), "YOLO"), (CODEX, PROFILE)])
def test_a_mode_that_writes_unasked_and_cannot_be_left_is_refused(values, current):
    with pytest.raises(errors.SelectionError, match=current):
        fit(values, current, "read-only")


@pytest.mark.parametrize("legacy", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_the_mode_follows_each_turn_and_is_set_again_after_a_resume(home, legacy):
    traits = {"modes": CODEX, "mode": "agent", "legacyModes": legacy, "forgetsChoices": True}
    agent = Scripted(home, *[SAYS_MODE] * 4, can=RESUMES, **traits)
    modes = []
    for levels in (["read-only", "full", "workspace-write"], ["read-only"]):
        async with agent.host(harness=ASKS) as host:
            modes += [(await host.session("s").run("hi", access=each)).text for each in levels]
    assert modes == ["read-only", "agent-full-access", "workspace-write", "read-only"]


async def test_without_asks_first_the_agent_keeps_its_own_mode(home):
    async with Scripted(home, SAYS_MODE, modes=CODEX, mode="agent").host() as host:
        assert (await host.run("hi")).text == "agent"


@pytest.mark.parametrize("trait", ["refusesMode", "keepsMode"])
async def test_an_agent_that_will_not_take_the_mode_gets_no_prompt(home, trait):
    agent = Scripted(home, modes=CLAUDE, mode="auto", **{trait: True})
    async with agent.host(harness=ASKS, access="read-only") as host:
        with pytest.raises(errors.SelectionError, match="default"):
            await host.run("hi")
    assert agent.prompts == []


async def test_a_mode_that_the_agent_takes_by_itself_is_set_back(home):
    steps = [["take_mode", "acceptEdits"], ["wait_mode"], ["say_mode"]]
    agent = Scripted(home, steps, modes=CLAUDE, mode="default")
    async with agent.host(harness=ASKS, access="read-only") as host:
        seen = await watch(host)
    assert seen[-1].result.text == "default"
    assert ["acceptEdits" in notice.message for notice in only(seen, "notice")] == [True]


async def test_an_agent_that_will_not_go_back_is_stopped(home):
    steps = [["take_mode", "auto"], ["wait_cancel"]]
    agent = Scripted(home, steps, modes=CLAUDE, mode="default", refusesMode=True)
    async with agent.host(harness=ASKS, access="read-only") as host:
        result = (await watch(host))[-1].result
    assert (result.error.kind, result.replay_safe) == ("selection", False)


async def test_an_edit_that_a_read_only_mode_lets_through_is_reported(home):
    steps = [begins(kind, "x", kind=kind, status="completed") for kind in ("execute", "edit")]
    agent = Scripted(home, steps, modes=CODEX, mode="agent")
    async with agent.host(harness=ASKS, access="read-only") as host:
        [notice] = only(await watch(host), "notice")
    assert "ran apply_patch without asking, although" in notice.message


async def test_a_rule_against_commands_that_a_sandbox_would_run_unasked_is_refused(home):
    agent = Scripted(home, modes=CODEX, mode="agent")
    async with agent.host(harness=ASKS, config={"tools": {"deny": ["exec"]}}) as host:
        with pytest.raises(errors.SelectionError, match="rule against exec"):
            await host.run("hi")
