import shutil
import sys
from pathlib import Path

import psutil
import pytest

from acp_agents.support import LOADS, RESUMES, Scripted, fails, says, text, wait_gone, watch
from harness_host import errors, tool
from processes import wait_until

pytestmark = pytest.mark.anyio

DELETES = {"sessionCapabilities": {"resume": {}, "delete": {}}}


async def once(agent, prompt, **options):
    async with agent.host() as host:
        return await host.session("s").run(prompt, **options)


async def test_each_session_keeps_its_own_child_until_it_is_reset(home):
    agent = Scripted(home)
    async with agent.host() as host:
        threads = [(await host.session(key).run("hi")).thread for key in "aba"]
        assert threads == ["new", "new", "resumed"]
        a, b = agent.pids
        await host.session("a").reset()
        await wait_gone(a)
        assert (await host.session("a").run("anew")).thread == "new"
        await host.run("one-off")
        await wait_gone(agent.pids[-1])
        assert psutil.pid_exists(b)
    assert agent.prompts == ["hi", "hi", "hi", "anew", "one-off"]
    assert not any(map(psutil.pid_exists, agent.pids))


@pytest.mark.parametrize(("can", "method"), [(LOADS, "load"), (LOADS | RESUMES, "resume")])
async def test_a_new_host_resumes_and_mirrors_no_replayed_history(home, can, method):
    agent = Scripted(home, can=can)
    await once(agent, "first")
    async with agent.host() as host:
        seen = await watch(host.session("s"), "second")
        transcript = await host.session("s").transcript()
    assert seen[-1].result.thread == "resumed"
    assert len(agent.params(f"session/{method}")) == 1
    assert "REPLAYED" not in repr(seen)
    assert [entry.text for entry in transcript] == ["first", "ok", "second", "ok"]
    assert agent.prompts == ["first", "second"]


@pytest.mark.parametrize("can", [{}, LOADS], ids=["cannot-load", "lost"])
async def test_a_session_that_is_gone_is_rebuilt_from_the_transcript(home, can):
    agent = Scripted(home, [says("noted")], can=can)
    await once(agent, "first")
    agent.forget_sessions()
    assert (await once(agent, "second")).thread == "rebuilt"
    assert [agent.prompts[1].count(words) for words in ("first", "noted", "second")] == [1, 1, 1]


async def test_a_session_that_is_found_gone_at_the_prompt_is_rebuilt_once(home):
    agent = Scripted(home, [says("noted")], [fails(-32002)], [says("back")])
    async with agent.host() as host:
        await host.session("s").run("first")
        result = await host.session("s").run("second")
    assert (result.text, result.thread) == ("back", "rebuilt")
    assert "noted" in agent.prompts[2]


async def test_history_in_a_prompt_that_failed_is_sent_again(home):
    agent = Scripted(home, [says("noted")], [fails(500)], can=RESUMES)
    await once(agent, "first")
    agent.forget_sessions()
    with pytest.raises(errors.OverloadedError):
        await once(agent, "second")
    await once(agent, "third")
    assert "noted" in agent.prompts[2]


async def test_a_child_that_is_behind_is_replaced(home):
    agent = Scripted(home, can=RESUMES)
    async with agent.host() as host:
        await host.session("s").run("1")
        await once(agent, "2")
        assert (await host.session("s").run("3")).thread == "resumed"
        assert not psutil.pid_exists(agent.pids[0])
    assert (len(agent.pids), agent.prompts) == (3, ["1", "2", "3"])


async def test_a_session_that_returns_is_given_only_what_it_missed(home):
    agent = Scripted(home, [says("here")], [says("there")])
    async with agent.host() as host:
        settings = {"kind": "acp", "command": host.config.harnesses["mine"].command}
    harnesses = {id: {**settings, "providers": [id]} for id in "ab"}
    async with agent.host(config={"harnesses": harnesses}) as host:
        for model, prompt in [("a/m", "ONE"), ("b/m", "TWO"), ("a/m", "THREE")]:
            result = await host.session("s").run(prompt, model=model)
    _, second, third = agent.prompts
    assert ("ONE" in second, "ONE" in third, "TWO" in third) == (True, False, True)
    assert result.thread == "resumed"


async def test_changed_tools_reach_the_agent_in_the_same_session(home):
    @tool
    def later() -> str:
        """Joins in the second turn."""
        return ""

    agent = Scripted(home, can=RESUMES)
    async with agent.host() as host:
        await host.session("s").run("1")
        assert (await host.session("s").run("2", tools=[later])).thread == "resumed"
    assert [listed["name"] for listed in agent.heard("mcp")[1]["result"]["tools"]] == ["later"]


async def test_instructions_are_sent_when_they_change(home):
    agent = Scripted(home)
    async with agent.host() as host:
        for instructions in ("Be brief.", "Be brief.", "Be kind.", ""):
            await host.session("s").run("hi", instructions=instructions)
    first, same, changed, withdrawn = agent.prompts
    assert ("Be brief." in first, same, "Be kind." in changed) == (True, "hi", True)
    assert "no longer apply" in withdrawn


async def test_instructions_go_in_the_system_prompt_of_an_agent_that_has_one(home):
    agent = Scripted(home, can={"sessionCapabilities": {"resume": {}, "systemPrompt": {}}})
    async with agent.host() as host:
        for instructions in ("Be brief.", "Be kind.", ""):
            await host.session("s").run("hi", instructions=instructions)
    opened = agent.params("session/new") + agent.params("session/resume")
    contents = [params["systemPrompt"]["content"] for params in opened]
    withdrawn = "There are no further instructions."
    assert contents == [[text("Be brief.")], [text("Be kind.")], [text(withdrawn)]]
    assert agent.prompts == ["hi"] * 3


async def test_a_delete_erases_the_agents_session_and_those_it_was_rebuilt_from(home, workspace):
    agent = Scripted(home, can=DELETES)
    await once(agent, "first")
    assert (await once(agent, "second", workspace=workspace)).thread == "rebuilt"
    lost, _ = agent.folder.glob("*.session")
    lost.unlink()
    async with agent.host() as host:
        await host.session("s").delete()
    assert (len(agent.params("session/delete")), list(agent.folder.glob("*.session"))) == (2, [])


@pytest.mark.slow
async def test_an_erasure_that_the_agent_refuses_is_reported_and_tried_again(home, caplog):
    agent = Scripted(home, can=DELETES)
    (agent.folder / "undeletable").touch()
    async with agent.host() as host:
        await host.session("s").run("hi")
        await host.session("s").reset()
        assert "is not erased yet" in caplog.text
        (agent.folder / "undeletable").unlink()
        await wait_until(lambda: not list(agent.folder.glob("*.session")))


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["script", "workspace", "variable", "login"])
async def test_a_stale_child_has_ended_before_a_new_one_resumes(
    home, workspace, monkeypatch, changed
):
    agent = Scripted(home, can=RESUMES, name="@agentclientprotocol/codex-acp", lingers=True)
    script = Path(shutil.copy(Path(__file__).with_name("agent.py"), home / "no-suffix"))
    script.chmod(0o755)
    (home / ".codex").mkdir()
    command = [sys.executable, "-IS", str(script), str(agent.folder)]
    changes = {
        "script": lambda: script.write_text(script.read_text() + "\n"),
        "workspace": lambda: (workspace.rename(home / "old"), workspace.mkdir()),
        "variable": lambda: monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1"),
        "login": lambda: (home / ".codex/auth.json").write_text("{}"),
    }
    async with agent.host(harness={"command": command}, workspace=workspace) as host:
        await host.session("s").run("1")
        await host.session("s").run("2")
        assert len(agent.pids) == 1
        changes[changed]()
        assert (await host.session("s").run("3")).thread == "resumed"
        assert not psutil.pid_exists(agent.pids[0])
    assert (len(agent.pids), agent.prompts) == (2, ["1", "2", "3"])


async def test_a_child_whose_login_was_refused_is_replaced(home):
    agent = Scripted(home, [fails(-32000)], can=RESUMES)
    async with agent.host() as host:
        with pytest.raises(errors.AuthError):
            await host.session("s").run("1")
        assert (await host.session("s").run("2")).thread == "resumed"
    assert len(agent.pids) == 2
