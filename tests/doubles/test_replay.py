"""A recording of the real Codex becomes an offline test."""

import json
import subprocess

import pytest

import programs
from doubles.support import Client, text
from faults.support import WATCHFUL, open_host, streamed
from harness_codex.testing import FakeCodex, fault
from harness_host import Host
from harness_host import testing as t

TOOLS = '''
from harness_host import tool

@tool
def order_status(order_id: str) -> str:
    """Look up an order."""
    return f"{order_id} has shipped"
'''


def run(folder, config, *options):
    """The events of `harness-host run`, less what the host makes up afresh for each turn."""
    (folder / "config.json5").write_text(json.dumps(config))
    (folder / "tools.py").write_text(TOOLS)
    command = [programs.HARNESS_HOST, "run", "--config", "config.json5", "--tools", "tools.py"]
    command += ["--approve", "always", "--jsonl", *options, "hi"]
    output = subprocess.check_output(command, cwd=folder, stdin=subprocess.DEVNULL)
    events = []
    for line in output.splitlines():
        event = {k: v for k, v in json.loads(line).items() if k not in ("turnId", "id")}
        # Deltas merge when the reader falls behind, which depends on timing.
        if events and "text" in event and {**events[-1], "text": ""} == {**event, "text": ""}:
            event["text"] = events.pop()["text"] + event["text"]
        events.append(event)
    return events


def strands(events):
    """Usage apart from the rest: it overtakes a request that arrived in the same read."""
    usage = [event for event in events if event["type"] == "usage"]
    return usage, [event for event in events if event["type"] != "usage"]


@pytest.mark.parametrize(
    ("release", "name"),
    [
        ("extra", "gpt-5.5"),
        pytest.param("extra", "gpt-6-sol", marks=pytest.mark.repeat),
        pytest.param("0.125.0", "gpt-5.5", marks=pytest.mark.natives),
        pytest.param("newest", "gpt-6-sol", marks=pytest.mark.natives),
    ],
)
def test_a_recorded_real_turn_replays_to_the_same_events(workspace, release, name):
    steps = [t.think("Let me see."), t.plan("Look", "Write"), t.shell("echo hello")]
    steps += [t.call("order_status", order_id="7"), t.patch("a.txt", "a\n"), t.say("All done.")]
    with t.ScriptedModel(*steps) as model:
        config = model.config("codex", programs.codex(release), model=name)
        recorded = run(workspace, config, "--record", "turn.jsonl")
    (workspace / "a.txt").unlink()

    with FakeCodex(replay=workspace / "turn.jsonl") as fake:
        replayed = run(workspace, config | {"harnesses": fake.config()["harnesses"]})
    assert strands(replayed) == strands(recorded)
    kinds = {"reasoning_delta", "plan_updated", "tool_finished", "approval_decided", "usage"}
    assert kinds <= {event["type"] for event in replayed}
    assert replayed[-1]["result"]["text"] == "All done."
    assert not (workspace / "a.txt").exists()


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("name", "kind"),
    [("crash", "crashed"), ("hang", "stalled"), ("lost-end", None), ("noise", None)],
)
@pytest.mark.slow
async def test_a_recorded_fault_replays_as_that_fault(name, kind, tmp_path):
    async def outline(fake, **options):
        async with open_host(fake, WATCHFUL, **options) as host:
            seen = await streamed(host)
        result = seen[-1].result
        return [event.type for event in seen], result.text, result.error and result.error.kind

    recording = tmp_path / "fault.jsonl"
    recorded = await outline(
        FakeCodex(t.partial("So"), fault(name), t.say("", deltas=0)), record=recording
    )
    assert await outline(FakeCodex(replay=recording)) == recorded
    assert recorded[-1] == kind


@pytest.mark.anyio
@pytest.mark.parametrize("gone", [False, True], ids=["resumed", "rebuilt"])
async def test_a_later_turn_of_a_session_replays_without_the_session(gone, tmp_path):
    recording = tmp_path / "later.jsonl"
    with FakeCodex(t.say("one"), t.say("two")) as fake:
        async with Host(fake.config()) as host:
            await host.session("s").run("first")
        if gone:
            fake.forget_threads()
        async with Host(fake.config(), record=recording) as host:
            recorded = await streamed(host.session("s"))
    async with open_host(FakeCodex(replay=recording)) as host:
        replayed = await streamed(host)
    assert [event.type for event in replayed] == [event.type for event in recorded]
    assert replayed[-1].result.text == "two"


def write_recording(path, *exchange):
    entries = ({"harness": "codex", "child": 1, "from": who, "message": m} for who, m in exchange)
    path.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
    return path


def test_a_host_that_strays_from_the_recording_is_told(tmp_path):
    recording = write_recording(
        tmp_path / "short.jsonl",
        ("host", {"id": 1, "method": "initialize", "params": {}}),
        ("harness", {"id": 1, "result": {"userAgent": "recorded/0.130.0"}}),
    )
    with FakeCodex(replay=recording) as fake, Client(fake.command) as client:
        assert client.greeting == {"userAgent": "recorded/0.130.0"}
        assert client.request("account/read")["result"]["account"]
        refusal = client.request("turn/start", threadId="t", input=text("hi"))["error"]
    assert refusal["message"] == "the recording has no further `turn/start`"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [("", "holds no traffic of Codex"), ("\n{oops\n", "bad.jsonl:2 is not")],
)
def test_what_is_no_recording_is_refused_with_its_place(tmp_path, content, complaint):
    (tmp_path / "bad.jsonl").write_text(content)
    with pytest.raises(ValueError, match=complaint):
        FakeCodex(replay=tmp_path / "bad.jsonl")
