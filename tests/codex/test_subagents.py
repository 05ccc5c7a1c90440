"""A subagent is part of its turn: it ends with it, and what it does and costs is the turn's."""

import json

import pytest

from codex.support import answering, events_of, hooking, is_subagent, only, sleepers, until
from harness_host import Host, events
from harness_host.testing import Gate, call, say, shell, usage, wait

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

PLAIN_MODEL = "local/plain"


def delegating(*steps):
    """A script whose parent starts a subagent that plays `steps`, and waits for it."""

    def reply(request):
        if is_subagent(request):
            return list(steps)
        if not request.tool_results:
            return call("spawn_agent", message="Delegated.")
        waiting = call("wait_agent", targets=[json.loads(request.tool_results[0])["agent_id"]])
        return [waiting, waiting, say("Ours.")]  # The first stands for the reply that is past.

    return reply


@pytest.fixture(params=["first-kind", "second-kind"])
def leaving(request, model, codex_command, workspace, release):
    """Makes a host whose model starts a subagent, and answers without waiting for it."""
    arguments, command = {"message": "Delegated."}, codex_command
    if request.param == "second-kind" and release != "0.125.0":
        arguments |= {"task_name": "w", "fork_turns": "none"}
        command = [*command, "-c", "features.multi_agent_v2=true"]

    def make(*steps, answer):
        ours = [call("spawn_agent", arguments), *answer]
        model.script(default=lambda asked: list(steps) if is_subagent(asked) else ours)
        config = model.config("codex", command)
        return Host(config, workspace=workspace, access="full", model=PLAIN_MODEL)

    return make


async def test_a_subagent_that_is_thinking_when_the_turn_ends_never_acts(leaving, model, workspace):
    thinking, answering = Gate(), Gate()
    async with leaving(
        wait(thinking), shell("touch late"), answer=[wait(answering), say("Ours.")]
    ) as host:
        async with host.session("s").stream("go") as turn:
            await thinking.reached()
            answering.open()
            seen = [event async for event in turn]
        thinking.open()
        # This turn gives the subagent more than the time that it would need.
        model.script(shell("true"), shell("true"), say("Later."))
        assert (await host.session("s").run("more")).text == "Later."
    assert (turn.result.status, turn.result.text) == ("completed", "Ours.")
    assert any("subagent" in notice.message for notice in only(events.Notice, seen))
    assert not (workspace / "late").exists()
    assert sum(map(is_subagent, model.requests)) == 1


async def test_a_subagents_command_is_gone_when_the_turn_has_ended_and_is_on_record(leaving):
    gate, sleeping = Gate(), call("exec_command", cmd="sleep 654", yield_time_ms=30_000)
    async with leaving(sleeping, answer=[wait(gate), say("Ours.")]) as host:
        async with host.session("s").stream("go") as turn:
            async for event in turn:
                if isinstance(event, events.ToolStarted) and event.name == "exec":
                    await until(sleepers)
                    gate.open()
        await until(lambda: not sleepers())
        transcript = await host.session("s").transcript()
    assert turn.result.text == "Ours."
    commands = [e.call.arguments["command"] for e in transcript if e.call and e.call.name == "exec"]
    assert commands == ["sleep 654"]


async def test_a_subagents_commands_and_tokens_are_the_turns(open_host, model):
    model.script(default=delegating(usage(9000, 90), shell("echo hi"), usage(8000, 80), say("Hm.")))
    async with open_host(access="full", model=PLAIN_MODEL) as host:
        result = await host.session("s").run("go")
        transcript = await host.session("s").transcript()
    ours = sum(not is_subagent(request) for request in model.requests)
    assert (result.text, result.usage.input_tokens) == ("Ours.", 17_000 + 100 * ours)
    assert [e.status for e in transcript if e.call and e.call.name == "exec"] == ["completed"]
    assert "Hm." not in [entry.text for entry in transcript]


async def test_a_subagent_does_not_keep_the_access_of_an_earlier_turn(open_host, model, workspace):
    def reply(request):
        if is_subagent(request):
            return [shell("touch late"), say("Did.")] if request.prompt == "Again." else say("Hm.")
        if "more" not in request.texts:
            return delegating()(request)
        id = json.loads(request.tool_results[0])["agent_id"]
        again = [call("resume_agent", id=id), call("send_input", target=id, message="Again.")]
        return [*again, call("wait_agent", targets=[id]), say("Ours.")]

    model.script(default=reply)
    async with open_host(model=PLAIN_MODEL) as host:
        await host.session("s").run("go", access="full")
        await host.session("s").run("more", access="read-only")
    assert "Again." in [request.prompt for request in model.requests]
    assert not (workspace / "late").exists()


async def test_under_a_policy_a_subagents_command_that_worked_is_completed(
    open_host, model, release
):
    model.script(default=delegating(shell("echo hi"), say("Theirs.")))
    if release == "0.125.0":  # A policy turns its subagents off.
        model.script(shell("echo hi"), say("Ours."))
    plugins = [hooking("before_tool_call", lambda event: None)]
    async with open_host(plugins=plugins, approve=answering(True), model=PLAIN_MODEL) as host:
        seen = await events_of(host)
    finished = [event for event in only(events.ToolFinished, seen) if event.name == "exec"]
    assert [event.status for event in finished] == ["completed"]
