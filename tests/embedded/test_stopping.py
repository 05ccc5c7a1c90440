"""What a stopped turn records, and that nothing of it starts afterwards."""

import os
import threading

import anyio
import pytest

from embedded.support import APIS, configured, only
from harness_host import Host, events
from harness_host.testing import Gate, ScriptedModel, call, say, together, usage, wait

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("api", APIS)
async def test_a_command_that_awaits_approval_is_denied_and_its_usage_kept(api, workspace):
    asked = anyio.Event()

    async def approve(request):
        asked.set()
        await anyio.sleep_forever()

    with ScriptedModel(usage(500, 50), call("exec", command="touch ran")) as model:
        async with Host(configured(model, api), workspace=workspace, approve=approve) as host:
            turn = await host.session("s").start("Go")
            await asked.wait()
            await turn.interrupt()
            entry = (await host.session("s").transcript())[1]
            await host.session("s").run("Well?")
    assert (entry.status, turn.result.usage.input_tokens) == ("denied", 500)
    assert model.requests[-1].tool_results[0].startswith("Not run")


async def test_a_stopped_turn_finishes_its_write_and_starts_no_other_call(workspace, monkeypatch):
    disk, rename = Gate(), os.replace

    def on_a_slow_disk(draft, name, **folders):
        if name == "early":
            disk.hold(threading.Event())
        return rename(draft, name, **folders)

    monkeypatch.setattr(os, "replace", on_a_slow_disk)
    calls = call("write", path="early", content="x"), call("exec", command="touch late")
    with ScriptedModel(together(*calls)) as model:
        host = Host(configured(model), workspace=workspace, access="full")
        async with host, host.stream("Go") as turn, anyio.create_task_group() as group:
            await disk.reached()
            group.start_soon(turn.interrupt)
            await anyio.wait_all_tasks_blocked()
            disk.open()
            seen = [event async for event in turn]
    assert [(e.name, e.status) for e in only(events.ToolFinished, seen)] == [("write", "completed")]
    assert [path.name for path in workspace.iterdir()] == ["early"]


async def test_an_interrupt_keeps_the_usage_of_a_compaction():
    gate = Gate()
    with ScriptedModel(say("One."), usage(700, 70), say("Gist"), wait(gate), say("Two.")) as model:
        async with Host(configured(model, agent={"contextTokens": 1000})) as host:
            await host.session("s").run("lorem " * 450)
            turn = await host.session("s").start("Second")
            await gate.reached()
            await turn.interrupt()
    assert (turn.result.usage.input_tokens, turn.result.usage.output_tokens) == (700, 70)
