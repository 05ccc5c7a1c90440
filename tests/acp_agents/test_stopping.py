"""An ACP turn that does not complete: what still runs, what is recorded, and what is remembered."""

import anyio
import psutil
import pytest

from acp_agents.real import claude_acp_config, codex_acp_config, gemini_config, opencode_config
from acp_agents.support import (
    LOADS,
    RESUMES,
    Scripted,
    asks,
    begins,
    changes,
    only,
    says,
    stops,
    watch,
    yes,
)
from harness_host import Host
from harness_host.testing import ScriptedModel, say, shell
from processes import wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(300)]


async def interrupt_at(session, type):
    async with session.stream("hi") as turn:
        async for event in turn:
            if event.type == type:
                break
    return turn.result, [entry.status for entry in await session.transcript() if entry.call]


@pytest.mark.parametrize("then", [[], [changes("1", "failed")]])
async def test_a_call_that_is_stopped_while_it_waits_is_denied(home, then):
    async def never(request):
        await anyio.sleep_forever()

    steps = [asks("1", title="ls", kind="execute"), ["wait_cancel"], *then, stops("cancelled")]
    async with Scripted(home, steps).host(approve=never) as host:
        _, statuses = await interrupt_at(host.session("s"), "approval_requested")
    assert statuses == ["denied"]


async def test_a_call_that_was_allowed_once_may_have_run_when_it_waits_again(home):
    answers = [True]

    async def first_only(request):
        return answers.pop() if answers else await anyio.sleep_forever()

    ask = asks("1", title="make", kind="execute")
    agent = Scripted(home, [ask, ask, ["wait_cancel"], stops("cancelled")])
    async with agent.host(approve=first_only) as host:
        session, asked = host.session("s"), 0
        async with session.stream("hi") as turn:
            async for event in turn:
                if (asked := asked + (event.type == "approval_requested")) == 2:
                    break
        assert [entry.status for entry in await session.transcript() if entry.call] == ["unknown"]


@pytest.mark.slow
async def test_a_turn_that_times_out_while_its_session_opens_is_safe_to_replay(home):
    agent = Scripted(home, secondsToOpen=600)
    async with agent.host() as host:
        result = (await watch(host.session("s"), timeout=1.5))[-1].result
    assert (result.error.kind, result.replay_safe, agent.prompts) == ("timeout", True, [])


async def test_an_interrupt_keeps_the_usage_and_does_not_call_a_killed_command_completed(home):
    steps = [
        begins("1", "make", kind="execute", rawInput={"command": "make"}),
        ["wait_cancel"],
        changes("1", "completed"),
        stops("cancelled", usage={"inputTokens": 500, "outputTokens": 5}),
    ]
    agent = Scripted(home, steps)
    async with agent.host() as host:
        result, statuses = await interrupt_at(host.session("s"), "tool_started")
        assert not psutil.pid_exists(agent.pids[0])
    assert (statuses, result.usage.input_tokens) == (["unknown"], 500)


async def test_the_turn_after_an_unfinished_one_says_that_it_may_be_forgotten(home):
    agent = Scripted(home, [says("Half"), ["wait_cancel"], stops("cancelled")], can=RESUMES)
    async with agent.host() as host:
        await interrupt_at(host.session("s"), "text_delta")
        notices = [only(await watch(host.session("s")), "notice") for _ in range(2)]
    assert ["may not remember" in notice.message for notice in notices[0]] == [True]
    assert notices[1] == []


@pytest.mark.parametrize(
    ("replay", "thread"),
    [("One. Two\n", "resumed"), ("Two, and a chunk after the end", "resumed"), ("One.", "rebuilt")],
)
async def test_a_loaded_session_that_lacks_its_last_answer_is_rebuilt(home, replay, thread):
    agent = Scripted(home, [says("Tw"), says("o")], can=LOADS, replays=replay)
    for _ in range(2):
        async with agent.host() as host:
            result = await host.session("s").run("hi")
    assert result.thread == thread


@pytest.mark.slow
async def test_a_session_may_take_longer_to_open_on_a_loaded_machine(home, monkeypatch):
    monkeypatch.setattr("os.getloadavg", lambda: (10_000, 0, 0))
    agent = Scripted(home, secondsToOpen=1)
    async with agent.host(harness={"requestTimeoutSeconds": 0.5}) as host:
        assert (await host.run("hi")).text == "ok"


@pytest.mark.natives
@pytest.mark.parametrize(
    ("configure", "anyio_backend"),
    [
        (opencode_config, "trio"),
        (gemini_config, "asyncio"),
        (codex_acp_config, "trio"),
        (claude_acp_config, "asyncio"),
    ],
)
async def test_nothing_of_a_real_agents_interrupted_turn_runs_on(
    configure, anyio_backend, workspace
):
    command = "setsid sleep 600 >/dev/null 2>&1 & echo $! > new; mv new pid; sleep 600"
    with ScriptedModel(shell(command, approval="It writes")) as model:
        async with Host(configure(model), workspace=workspace, approve=yes) as host:
            session = host.session("s")
            async with session.stream("Wait."):
                await wait_until((workspace / "pid").exists)
            assert not psutil.pid_exists(int((workspace / "pid").read_text()))
            assert [e.status for e in await session.transcript() if e.call] == ["unknown"]
            assert (await session.run("Next.")).text == "ok"


@pytest.mark.natives
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_gemini_is_rebuilt_only_when_its_file_lost_a_turn(anyio_backend, home, workspace):
    async def run(*prompts):
        async with Host(gemini_config(model), workspace=workspace) as host:
            return [(await host.session("s").run(prompt)).thread for prompt in prompts]

    with ScriptedModel(default=lambda request: say(f"re {request.prompt[-5:]}")) as model:
        await run("alpha")
        behind = {file: file.read_bytes() for file in home.glob(".gemini/tmp/*/chats/*")}
        assert await run("bravo") == ["resumed"]
        for file in home.glob(".gemini/tmp/*/chats/*"):
            file.write_bytes(behind[file]) if file in behind else file.unlink()
        assert await run("delta") == ["rebuilt"]
    assert "re bravo" in str(model.requests[-1].texts)
