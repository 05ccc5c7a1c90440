import psutil
import pytest

from acp_agents.support import RESUMES, Scripted, begins, only, says, wait_gone, watch
from harness_host import errors

pytestmark = pytest.mark.anyio

IMPATIENT = {"probeSeconds": 0.1, "requestTimeoutSeconds": 2}


@pytest.mark.parametrize(
    ("trait", "limit"), [("threaded", 2), ("ignoresUnknown", 2), ("serial", 60)]
)
@pytest.mark.slow
async def test_a_silent_but_healthy_agent_is_left_to_finish(home, trait, limit):
    agent = Scripted(home, [["sleep", 2.5], says("done")], **{trait: True})
    async with agent.host(harness={"probeSeconds": 0.1, "requestTimeoutSeconds": limit}) as host:
        assert (await host.run("hi")).text == "done"


@pytest.mark.parametrize("serial", [False, True])
@pytest.mark.slow
async def test_an_agent_that_stops_answering_is_stalled_and_replaced(home, serial):
    steps = [begins("c", "make", kind="execute"), says("Half"), ["freeze"]]
    agent = Scripted(home, steps, can=RESUMES, serial=serial)
    async with agent.host(harness=IMPATIENT) as host:
        with pytest.raises(errors.StalledError, match="within 2 s") as caught:
            await host.session("s").run("hi")
        assert (caught.value.result.text, caught.value.result.replay_safe) == ("Half", False)
        await wait_gone(agent.pids[0])
        assert (await host.session("s").run("next")).text == "ok"


@pytest.mark.slow
async def test_an_agent_that_never_answers_probes_is_stalled_too(home, monkeypatch):
    monkeypatch.setattr("harness_acp._connection._PATIENCE_IF_IGNORED", 1.5)
    agent = Scripted(home, [says("Half"), ["freeze"]], ignoresUnknown=True)
    async with agent.host(harness=IMPATIENT) as host:
        with pytest.raises(errors.StalledError, match="within 3 s"):
            await host.run("hi")


async def test_a_crash_is_an_error_at_once_and_leaves_the_tool_unknown(home):
    agent = Scripted(home, [begins("c", "make", kind="execute"), ["crash", "out of cheese"]])
    async with agent.host() as host:
        seen = await watch(host)
    result = seen[-1].result
    assert (result.error.kind, result.replay_safe) == ("crashed", False)
    assert "status 3" in result.error.message
    assert "out of cheese" in result.error.message
    assert [event.status for event in only(seen, "tool_finished")] == ["unknown"]


@pytest.mark.slow
async def test_an_agent_that_ignores_a_cancellation_is_killed(home):
    agent = Scripted(home, [begins("c", "make", kind="execute"), ["sleep", 600]], can=RESUMES)
    async with agent.host() as host:
        async with host.session("s").stream("hi") as turn:
            async for event in turn:
                if event.type == "tool_started":
                    await turn.interrupt()
        assert turn.result.status == "interrupted"
        await wait_gone(agent.pids[0])
        assert (await host.session("s").run("next")).thread == "resumed"


async def test_a_child_that_was_killed_or_evicted_while_idle_is_started_again(home):
    agent = Scripted(home, can=RESUMES)
    async with agent.host(harness={"maxChildren": 1}) as host:
        threads = [(await host.session(key).run("hi")).thread for key in "aba"]
        guardian = psutil.Process(agent.pids[-1]).parent()
        psutil.Process(agent.pids[-1]).kill()
        await wait_gone(guardian.pid)
        threads.append((await host.session("a").run("hi")).thread)
    assert (threads, len(agent.pids)) == (["new", "new", "resumed", "resumed"], 4)


async def test_a_line_over_the_limit_fails_only_its_own_turn(home):
    agent = Scripted(home, [["flood", 20], says("passed")], [["flood", 65]], can=RESUMES)
    async with agent.host() as host:
        assert (await host.session("s").run("1")).text == "passed"
        with pytest.raises(errors.ProtocolError, match="64 MiB"):
            await host.session("s").run("2")
        assert (await host.session("s").run("3")).text == "ok"
