"""ACP as others wrote it: real agents, and the schema."""

import pytest

from acp_agents import support
from acp_agents.real import claude_acp_config, codex_acp_config, gemini_config, opencode_config
from acp_agents.schema import check_recording, checked_against_schema
from acp_agents.support import PICTURE, Scripted, only, watch
from harness_host import Host, errors, tool
from harness_host.testing import ScriptedModel, call, comment, fail, patch, plan, say, shell, think
from processes import children, descendants

pytestmark = [pytest.mark.anyio, pytest.mark.natives, pytest.mark.timeout(300)]

# For each agent: another of its models, as we name it and as the provider is asked for it.
OTHER_MODEL = {
    opencode_config: ("m2", "m2"),
    gemini_config: ("gemini-2.5-pro", "gemini-2.5-pro"),
    codex_acp_config: ("gpt-6-sol", "gpt-6-sol"),
    claude_acp_config: ("opus", "claude-opus"),
}


@tool
def order_status(order_id: str) -> str:
    """Look up an order."""
    return f"order {order_id} has shipped"


async def commands_only(request):
    return request.tool == "exec"


# Each agent is slow to start, so each takes one of the two event loops.
@pytest.mark.parametrize(
    ("configure", "anyio_backend"),
    [
        (opencode_config, "asyncio"),
        (gemini_config, "trio"),
        (codex_acp_config, "asyncio"),
        (claude_acp_config, "trio"),
    ],
)
async def test_a_real_agent_holds_a_conversation(configure, anyio_backend, home, workspace):
    options = {"workspace": workspace, "tools": [order_status], "approve": commands_only}
    options["record"] = wire = home / "wire.jsonl"
    (workspace / "notes.txt").write_text("PRIVATE")
    edit = patch(str(workspace / "denied.txt"), "x\n")
    if configure is codex_acp_config:  # A model that Codex does not know edits through its shell.
        edit = shell(f"apply_patch <<'END'\n{edit.as_codex_patch()}\nEND")
    with ScriptedModel(
        think("hm"),
        comment("Looking."),
        call("order_status", order_id="7"),
        shell("echo made > made.txt", approval="It writes"),
        edit,
        say("It has shipped."),
    ) as model:
        async with Host(configure(model), instructions="Be brief.", **options) as host:
            session = host.session("s")
            seen = await watch(session, "Where is order 7?")
            result = seen[-1].result
            assert (result.text, result.error) == ("It has shipped.", None)
            assert [(event.name, event.status) for event in only(seen, "tool_finished")] == [
                ("order_status", "completed"),
                ("exec", "completed"),
                ("apply_patch", "denied"),
            ]
            asked = [event.command for event in only(seen, "approval_requested")]
            assert asked == ["echo made > made.txt", None]
            assert "hm" in only(seen, "reasoning_delta")[0].text
            assert [n for n in only(seen, "notice") if "metadata for `m1`" not in n.message] == []
            assert (workspace / "made.txt").exists()
            assert not (workspace / "denied.txt").exists()
            assert "order 7 has shipped" in str(model.requests[-1].tool_results)
            assert "Be brief." in model.requests[0].instructions + model.requests[0].prompt

            await session.run("/init @notes.txt", images=[PICTURE])
            assert len(model.requests[-1].images) == 1
            assert "/init @notes.txt" in str(model.requests[-1].texts)
            assert "PRIVATE" not in str(model.requests[-1].body)

            model.script(shell("touch begun; sleep 600", approval="It writes"))
            turn = await session.start("Wait.")
            await support.wait_until((workspace / "begun").exists)
            await turn.interrupt()
            assert (await turn.wait()).status == "interrupted"
            await support.wait_until(lambda: not descendants(lambda argv: argv[:1] == ["sleep"]))
        assert children() == []
        assert {"RequestPermissionResponse", "CancelNotification"} < check_recording(wire)

        other, asked_for = OTHER_MODEL[configure]
        async with Host(configure(model), instructions="Be brief.", **options) as host:
            model.script(call("order_status", order_id="8"), say("That too."))
            seen = await watch(host.session("s"), "And order 8?", model=f"local/{other}")
            assert (seen[-1].result.text, seen[-1].result.thread) == ("That too.", "resumed")
            assert [event.name for event in only(seen, "tool_started")] == ["order_status"]
            assert model.requests[-1].model.startswith(asked_for)
            assert str(model.requests[-1].texts).count("Where is order 7?") == 1

            model.script(default=fail(401))
            with pytest.raises(errors.AuthError):
                await host.session("s").run("Again.", model=f"local/{other}")
        assert check_recording(wire) & {"ResumeSessionRequest", "LoadSessionRequest"}


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_opencode_shows_its_plan_and_is_rebuilt_without_its_files(anyio_backend, home):
    with ScriptedModel(plan("a", "b", done=1), say("Planned.")) as model:
        config = opencode_config(model)
        for data in ("one", "two"):
            config["harnesses"]["opencode"]["env"]["XDG_DATA_HOME"] = str(home / data)
            async with Host(config, workspace=home) as host:
                seen = await watch(host.session("s"), f"Turn {data}.")
                transcript = await host.session("s").transcript()
    (steps,) = (entry.steps for entry in transcript if entry.role == "plan")
    assert [step.status for step in steps] == ["completed", "in_progress"]
    assert seen[-1].result.thread == "rebuilt"
    assert str(model.requests[-1].texts).count("Turn one.") == 1


async def test_all_traffic_with_the_scripted_agent_fits_the_schema(home):
    can = {
        "loadSession": True,
        "promptCapabilities": {"image": True},
        "sessionCapabilities": {"systemPrompt": {}},
    }
    steps = [
        support.begins("1", "ls", kind="execute"),
        support.asks("1"),
        support.changes("1", "completed", "a"),
        support.asks("2", ["allow_always"], title="rm"),
        support.says("done"),
    ]
    waits = [support.says("hm"), ["wait_cancel"], support.stops("cancelled")]
    agent = Scripted(home, steps, waits, can=can, models=True)
    async with agent.host(approve=support.yes, model="acme/m2") as host:
        await host.session("s").run("hi", instructions="Be brief.", images=[PICTURE])
        async with host.session("s").stream("hi", tools=[order_status]) as turn:
            async for event in turn:
                if event.type == "text_delta":
                    break
    assert checked_against_schema(agent.wire) == {
        "InitializeRequest", "InitializeResponse", "NewSessionRequest", "NewSessionResponse",
        "LoadSessionRequest", "LoadSessionResponse", "PromptRequest", "PromptResponse",
        "SetSessionConfigOptionRequest", "SetSessionConfigOptionResponse", "CancelNotification",
        "RequestPermissionRequest", "RequestPermissionResponse", "SessionNotification",
    }  # fmt: skip
