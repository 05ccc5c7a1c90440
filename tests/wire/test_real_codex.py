"""The wire carries the whole interface: real Codex, behind `python -m harness_codex`."""

import os
import subprocess
import sys

import pytest

import programs
from harness_host import Host, errors, events, tool
from harness_host.testing import (
    Gate,
    ScriptedModel,
    call,
    fail,
    partial,
    plan,
    question,
    say,
    shell,
    think,
    usage,
    wait,
)
from manual.pages import Example, runs
from wire.support import until, write_json

# These repeat what tests/codex and the other tests here check, with both runtimes in a row.
pytestmark = [pytest.mark.anyio, pytest.mark.repeat]

SERVED = [sys.executable, "-m", "harness_codex"]


@tool
async def order_status(order_id: str) -> str:
    """Look up an order."""
    return f"order {order_id} has shipped"


def served(model, codex=None):
    command = [*SERVED, *(codex or programs.codex())]
    return model.config("served", command, harness={"kind": "stdio", "providers": ["local"]})


async def test_events_tools_approvals_and_questions(codex_command, workspace):
    async def approve(request):
        return "touch" in request.command

    async def ask(request):
        return "2"

    steps = [
        think("hm"),
        plan("look", "answer"),
        call("order_status", order_id="7"),
        shell("touch made", approval="it must write"),
        question("Which colour?", "red", "blue"),
        usage(10, 5),
        say("done"),
    ]
    options = {"tools": [order_status], "approve": approve, "ask": ask, "workspace": workspace}
    with ScriptedModel(*steps) as model:
        async with Host(served(model, codex_command), **options) as host, host.stream("go") as turn:
            types = {event.type async for event in turn}
    assert (turn.result.text, turn.result.runtime) == ("done", "served")
    assert types >= {"reasoning_delta", "plan_updated", "tool_finished", "text_delta", "usage"}
    assert (workspace / "made").exists()
    results = str(model.requests[-1].tool_results)
    assert "order 7 has shipped" in results
    assert "blue" in results


async def test_a_deny_rule_stops_a_native_tool(workspace):
    with ScriptedModel(shell("touch made"), say("done")) as model:
        config = served(model) | {"tools": {"deny": ["exec"]}}
        async with Host(config, access="full", workspace=workspace) as host:
            assert (await host.run("go")).text == "done"
    assert not (workspace / "made").exists()


async def test_a_session_is_resumed_compacted_and_reset(workspace):
    with ScriptedModel(default=say("noted")) as model:
        async with Host(served(model), workspace=workspace) as host:
            await host.session("s").run("remember marmalade")
        async with Host(served(model), workspace=workspace) as host:
            session, seen = host.session("s"), []
            assert (await session.run("and toast")).thread == "resumed"
            assert model.requests[-1].texts.count("remember marmalade") == 1
            await session.compact(seen.append)
            await session.reset()
            assert (await session.run("hello")).thread == "new"
    assert events.Compaction("finished") in seen
    assert "remember marmalade" not in model.requests[-1].texts


async def test_steering_interrupts_and_failures(workspace):
    first, second = Gate(), Gate()
    steps = [wait(first), say("a"), say("b"), partial("so far"), wait(second), say("never")]
    with ScriptedModel(*steps, default=fail(401)) as model:
        async with Host(served(model), workspace=workspace) as host:
            turn = await host.session("s").start("go")
            await first.reached()
            assert await turn.steer("go left")
            first.open()
            assert (await turn.wait()).text == "b"
            assert model.requests[-1].prompt == "go left"
            async with host.session("s").stream("again") as turn:
                await until(turn, events.TextDelta)
            assert turn.result.status == "interrupted"
            with pytest.raises(errors.AuthError):
                await host.run("once more")


@pytest.mark.natives
@runs(source=Example("js", 'spawn("harness-host", ["serve"]'))
def test_the_manuals_node_client_runs_its_own_tool_through_serve(source, codex_command, workspace):
    (workspace / "client.mjs").write_text(source)
    with ScriptedModel(call("order_status", id="7"), say("It is on its way.")) as model:
        env = os.environ | {
            "HARNESS_HOST_CONFIG": write_json(
                workspace.parent / "config.json", model.config("codex", codex_command)
            ),
            "PATH": os.path.dirname(programs.HARNESS_HOST) + os.pathsep + os.environ["PATH"],
        }
        argv = [programs.NODE, "client.mjs", "Where is order 7?"]
        done = subprocess.run(argv, cwd=workspace, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "It is on its way.\n"), done.stderr
    assert "Order 7 has shipped." in str(model.requests[-1].tool_results)
    assert done.stderr.split()[-1] == "turn_ended"
