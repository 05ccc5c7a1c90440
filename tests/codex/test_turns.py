import socket
from dataclasses import dataclass

import pytest

from codex.support import PIXEL, answering, events_of, only, sleepers, until
from harness_host import Host, errors, events
from harness_host.testing import (
    Gate,
    call,
    comment,
    cut,
    empty,
    fail,
    partial,
    patch,
    plan,
    reroute,
    say,
    shell,
    think,
    usage,
    wait,
)
from harness_protocol import Media, PlanStep

pytestmark = pytest.mark.anyio


async def test_a_turn_streams_what_codex_does(open_host, model, workspace):
    model.script(
        think("Let me see."),
        plan("look", "write", done=1),
        comment("Looking."),
        shell("echo it\\'s here"),
        patch("note.txt", "hello\n"),
        usage(7, 3, cached=2),
        say("All done."),
    )
    async with open_host(access="workspace-write") as host:
        seen = await events_of(host)

    assert "".join(e.text for e in only(events.ReasoningDelta, seen)) == "Let me see."
    assert "".join(e.text for e in only(events.TextDelta, seen)) == "Looking.All done."
    assert [(e.text, e.phase) for e in only(events.Message, seen)] == [
        ("Looking.", "commentary"),
        ("All done.", "final"),
    ]
    assert only(events.PlanUpdated, seen)[0].steps == (
        PlanStep("look", "completed"),
        PlanStep("write", "in_progress"),
    )
    assert [(e.name, e.title) for e in only(events.ToolStarted, seen)] == [
        ("exec", "echo it\\'s here"),
        ("apply_patch", str(workspace / "note.txt")),
    ]
    command, edit = only(events.ToolFinished, seen)
    assert (command.output, command.exit_code, edit.status) == ("it's here\n", 0, "completed")
    assert (workspace / "note.txt").read_text() == "hello\n"
    assert only(events.Native | events.Notice, seen) == []
    result = seen[-1].result
    assert (result.text, result.runtime, result.replay_safe) == ("All done.", "codex", False)
    assert (result.usage.input_tokens, result.usage.cached_input_tokens) == (307, 2)


async def test_the_turns_options_reach_the_model(open_host, model, model_name, workspace):
    @dataclass
    class Count:
        count: int

    model.script(say('{"count": 3}'))
    async with open_host(instructions="Be terse.", thinking="high") as host:
        result = await host.run("How many?", images=[Media(PIXEL, "image/png")], output=Count)

    (request,) = model.requests
    assert (request.model, request.body["reasoning"]["effort"]) == (model_name, "high")
    assert "Be terse." in request.instructions
    assert f"<cwd>{workspace}</cwd>" in str(request.body["input"])
    assert len(request.images) == 1
    assert request.body["text"]["format"]["schema"]["required"] == ["count"]
    assert result.output == Count(3)


async def test_a_dropped_reply_is_retried_and_its_text_discarded(open_host, model):
    model.script(partial("Half an"), cut(), reroute("gpt-5.2"), say("A whole answer."))
    async with open_host() as host:
        seen = await events_of(host)

    (discarded,) = only(events.MessageDiscarded, seen)
    assert discarded.item_id == only(events.TextDelta, seen)[0].item_id
    assert [notice.kind for notice in only(events.Notice, seen)][:2] == ["retry", "reroute"]
    assert (seen[-1].result.text, seen[-1].result.model) == ("A whole answer.", "local/gpt-5.2")


@pytest.mark.slow
async def test_model_failures_are_classified_and_safe_to_replay(open_host, model):
    expected = [
        (fail(401), "auth"),
        (fail(429), "rate_limit"),
        (fail(429, "insufficient_quota", in_stream=True), "usage_limit"),
        (fail(400, "context_length_exceeded"), "context_overflow"),
        (fail(400), "model"),
        (fail(503), "overloaded"),
    ]
    async with open_host(access="workspace-write") as host:
        for step, kind in expected:
            model.script(default=step)
            with pytest.raises(errors.ModelError) as raised:
                await host.run("go")
            assert (raised.value.kind, raised.value.result.replay_safe) == (kind, True)
            assert "Reconnecting" not in raised.value.message


@pytest.mark.slow
async def test_an_unreachable_provider_fails_the_turn(model, codex_command, workspace):
    config = model.config("codex", codex_command)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        port = not_listening.getsockname()[1]
        config["models"]["providers"]["local"]["baseUrl"] = f"http://127.0.0.1:{port}/v1"
        async with Host(config, workspace=workspace) as host:
            with pytest.raises(errors.OverloadedError) as raised:
                await host.run("go")
    assert raised.value.result.replay_safe


async def test_a_command_with_no_item_still_makes_a_turn_unsafe_to_replay(open_host, model):
    model.script(empty(), shell("touch inside /var/outside"), empty())
    async with open_host(access="workspace-write") as host:
        plain, acting = await host.run("go"), await host.run("go")
    assert (plain.outcome, plain.replay_safe) == ("empty", True)
    assert (acting.outcome, acting.replay_safe) == ("empty", False)


async def test_a_fallback_model_sees_the_message_once(open_host, model):
    models = {"primary": "local/gpt-5.5", "fallbacks": ["local/gpt-5.4"]}
    model.script(say("first"), fail(429), say("second"))
    async with open_host(config={"agents": {"defaults": {"model": models}}}) as host:
        await host.session("s").run("one")
        result = await host.session("s").run("two")
    assert (result.text, result.model) == ("second", "local/gpt-5.4")
    assert [model.requests[-1].texts.count(text) for text in ("one", "two")] == [1, 1]


async def test_approvals_decide_what_leaves_the_sandbox(open_host, model, workspace):
    asked = []
    async with open_host() as host:
        for name, answer in (("no", False), ("yes", True)):
            model.script(shell(f"touch {name}", approval="why"), patch(f"{name}.txt", "a\n"))
            seen = await events_of(host, approve=answering(answer, asked))
            statuses = {event.status for event in only(events.ToolFinished, seen)}
            assert statuses == {"completed" if answer else "denied"}

    assert sorted(path.name for path in workspace.glob("[yn]*")) == ["yes", "yes.txt"]
    command, edit = asked[:2]
    assert (command.tool, command.command, command.reason) == ("exec", "touch no", "why")
    assert edit.diff == f"--- /dev/null\n+++ {workspace}/no.txt\n@@ -0,0 +1,1 @@\n+a\n"


@pytest.mark.slow
async def test_each_turn_has_its_own_access(open_host, model, workspace, home):
    async with open_host() as host:
        for access in ("full", "read-only", "workspace-write"):
            model.script(shell(f"touch in-{access} ../out-{access}"), say("done"))
            await host.session("s").run("go", access=access)
    made = {path.name for path in (*workspace.glob("in-*"), *home.glob("out-*"))}
    assert made == {"in-full", "out-full", "in-workspace-write"}


async def test_an_interrupt_leaves_no_command_running(open_host, model):
    model.script(call("exec_command", cmd="sleep 654; true", yield_time_ms=30_000))
    async with open_host(access="full") as host:
        turn = await host.session("s").start("go")
        await until(sleepers)
        await turn.interrupt()
        assert (await turn.wait()).status == "interrupted"
        await until(lambda: not sleepers())
        assert (await host.session("s").run("again")).thread == "resumed"


@pytest.mark.slow
async def test_an_interrupt_just_after_the_start_is_not_lost(open_host, model):
    model.script(default=lambda r: [wait(Gate())] if r.prompt == "stop" else [say(r.prompt)])
    async with open_host() as host:
        session = host.session("s")
        await session.run("warm up")
        for number in range(5):
            turn = await session.start("stop")
            for _ in range(number * 3):
                await session.status()
            await turn.interrupt()
            assert (await turn.wait()).status == "interrupted"
            assert (await session.run(f"turn {number}")).text == f"turn {number}"


async def test_a_steer_joins_the_running_turn(open_host, model):
    gate = Gate()
    model.script(partial("Working"), wait(gate), say(" on it."), default=lambda r: say(r.prompt))
    async with open_host() as host:
        turn = await host.session("s").start("go")
        await gate.reached()
        assert await turn.steer("Use metric units.")
        gate.open()
        assert (await turn.wait()).text == "Use metric units."
        assert not await turn.steer("Too late.")


async def test_a_silent_turn_outlasts_its_probes(open_host, model):
    model.script(shell("sleep 0.7"), say("done"))
    async with open_host(harness={"probeSeconds": 0.05}) as host:
        seen = await events_of(host.session("s"))
    assert (seen[-1].result.text, only(events.Notice, seen)) == ("done", [])


async def test_inspection_reports_the_version_and_the_models(open_host):
    async with open_host() as host:
        (codex,) = (info for info in await host.harnesses() if info.id == "codex")
    assert codex.version.startswith("0.1")
    assert "gpt-5.5" in codex.models
