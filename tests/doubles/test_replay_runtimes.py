"""A recording of each runtime replays through its adapter, with no program, key or model."""

import json
import sys
from pathlib import Path

import anyio
import pytest

from harness_host import Host, HostError, tool
from harness_host import testing as t
from harness_host.testing import Replay
from runtimes.support import CONFIGS, case

pytestmark = pytest.mark.anyio

STDIO_HARNESS = str(Path(__file__).parents[1] / "runtimes" / "stdio_harness.py")
RUNTIMES = [
    *map(case, ("embedded", "codex", "stdio", "claude-cli", "opencode")),
    *(case(name, repeat=True) for name in ("codex-acp", "claude-acp")),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"  # `test_replay_errors` replays on trio too.


@tool
def order_status(order_id: str) -> str:
    """Look up an order."""
    return f"{order_id} has shipped"


def config_of(runtime, model):
    if runtime != "stdio":
        return CONFIGS[runtime](model)
    return model.config("mine", [sys.executable, STDIO_HARNESS], harness={"kind": "stdio"})


async def events_of(turn, stop_at=None):
    """A turn's events, less what the host makes up afresh and what depends on timing."""
    seen, usage = [], []
    try:
        async for event in turn:
            data = {k: v for k, v in event.to_dict().items() if k not in ("turnId", "id")}
            last = seen[-1] if seen else {}
            if "text" in data and {**last, "text": ""} == {**data, "text": ""}:
                data["text"] = seen.pop()["text"] + data["text"]
            # Usage overtakes a request that arrived in the same read.
            (usage if event.type == "usage" else seen).append(data)
            if stop_at and data.get("text") == stop_at:
                await turn.interrupt()
    except HostError:
        pass  # The last event has the error.
    return [*usage, *seen]


async def replayed(path, **options):
    with anyio.fail_after(60):
        async with Replay(path, **options) as replay:
            return [await events_of(turn) async for turn in replay]


def answered_by(row):
    return row["child"], row.get("message", {}).get("response", {}).get("request_id")


def as_first_release(path):
    """Rewrite a recording as the first release wrote it: no notes, and no `get_settings`."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    asked = [row for row in rows if '"subtype": "get_settings"' in json.dumps(row)]
    unknown = [(row["child"], row["message"]["request_id"]) for row in asked]
    rows = [row for row in rows if row not in asked and answered_by(row) not in unknown]
    bare = ({k: v for k, v in row.items() if k not in ("before", "after")} for row in rows)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in bare))


@pytest.mark.parametrize("runtime", RUNTIMES)
async def test_a_session_replays_to_the_same_events(runtime, workspace, tmp_path):
    """Its turns use tools, give a plain answer, fail, and are interrupted."""
    path, gate = tmp_path / "bug.jsonl", t.Gate()
    steps = [t.think("Let me see."), t.shell("touch made; echo hello", approval="to write")]
    steps += [t.call("order_status", order_id="7"), t.say("All done."), t.say("Two.")]
    options = {"tools": [order_status], "approve": lambda _: True, "workspace": workspace}
    with t.ScriptedModel(*steps, default=t.fail(400, message="no such thing")) as model:
        config = config_of(runtime, model)
        async with Host(config, record=path, access="workspace-write", **options) as host:
            recorded = []
            for prompt in ("tools", "plain", "fail", "stop"):
                if prompt == "stop":
                    model.script(t.partial("So far"), t.wait(gate), t.say("never"))
                async with host.session("s").stream(prompt) as turn:
                    recorded.append(await events_of(turn, stop_at="So far"))
        gate.open()
    (workspace / "made").unlink()
    assert model.api_key not in path.read_text()

    for again, first in zip(await replayed(path), recorded, strict=True):
        assert again == first
    kinds = {"reasoning_delta", "text_delta", "approval_decided", "tool_finished"}
    assert kinds <= {event["type"] for event in recorded[0]}
    assert {e["native"] for e in recorded[0] if e["type"] == "tool_started"} == {True, False}
    statuses = [turn[-1]["result"]["status"] for turn in recorded]
    assert (statuses[:2], statuses[3]) == (["completed"] * 2, "interrupted")
    assert statuses[2] == "failed" or runtime == "codex-acp"  # It gives the error as its answer.
    assert not list(workspace.iterdir())

    if runtime != "embedded":
        as_first_release(path)
        older = await replayed(path, tools=[order_status], approve=lambda _: True)
        assert [turn[-1]["result"]["status"] for turn in older] == statuses
        assert older[0][-1]["result"]["text"] == "All done."


@pytest.mark.parametrize("runtime", [case("codex"), case("claude-cli"), case("embedded")])
async def test_a_later_turn_replays_without_its_session_up_to_its_budget(
    runtime, workspace, tmp_path
):
    path = tmp_path / "bug.jsonl"
    with t.ScriptedModel(
        t.say("One."), t.shell("echo a"), t.shell("echo b"), t.say("No.")
    ) as model:
        config = config_of(runtime, model)
        async with Host(config, workspace=workspace) as host:
            await host.session("s").run("first")
        options = {"access": "full", "max_tool_calls": 1, "workspace": workspace}
        async with (
            Host(config, record=path, **options) as host,
            host.session("s").stream("second") as turn,
        ):
            recorded = await events_of(turn)
    [again] = await replayed(path)

    def outline(events):
        return [(e["type"], e.get("status")) for e in events if e["type"].startswith("tool_")]

    assert outline(again) == outline(recorded) != []
    assert again[-1]["result"]["error"] == recorded[-1]["result"]["error"] is not None
