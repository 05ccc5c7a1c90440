"""What a replay refuses, what it never does, and how it ends when it cannot go on."""

import json
import socket
import subprocess

import pytest

import programs
from doubles.test_replay_runtimes import events_of, order_status, replayed
from harness_codex.testing import FakeCodex, fault
from harness_host import Host, tool
from harness_host import testing as t
from harness_host.errors import InputError
from harness_host.testing import Replay
from harness_protocol import AttemptResult, Harness, Manifest, Plugin, Support

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bug.jsonl"


async def record(path, config, **options):
    options = {"workspace": path.parent, **options}  # Outside git, so that no turn has a diff.
    async with Host(config, record=path, **options) as host, host.stream("hi") as turn:
        return await events_of(turn)


async def record_embedded(path, *steps, **options):
    with t.ScriptedModel(*steps) as model:
        return await record(path, model.config("embedded"), **options)


def error_of(turns):
    return turns[-1][-1]["result"]["error"]


async def test_a_replay_starts_nothing_connects_nowhere_and_writes_no_file(
    path, workspace, monkeypatch
):
    made = workspace / "made"
    steps = [t.shell(f"touch {made}"), t.patch(str(workspace / "a.txt"), "a\n"), t.say("Done.")]
    recorded = await record_embedded(path, *steps, workspace=workspace, access="full")
    for file in (made, workspace / "a.txt"):
        file.unlink()
    started, popen = [], subprocess.Popen.__init__
    monkeypatch.setattr(
        subprocess.Popen,
        "__init__",
        lambda p, args, **k: (started.append(args), popen(p, args, **k))[1],
    )
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **_: pytest.fail(f"looked up {args}"))
    assert await replayed(path) == [recorded]
    assert not list(workspace.iterdir())
    assert started == []


async def test_embedded_records_its_failures_and_none_of_its_credentials(path):
    secret = t.ScriptedModel.api_key
    steps = [
        t.fail(429, retry_after=0),
        t.partial("So"),
        t.cut(),
        t.say(f"It is {secret}", deltas=1),
    ]
    with t.ScriptedModel(*steps) as model:
        config = model.config("embedded")
        provider = config["models"]["providers"]["local"]
        provider["baseUrl"] += "?code=in-the-query"
        provider["headers"] = {"X-Team": "in-a-header"}
        recorded = await record(path, config)
    assert not any(word in path.read_text() for word in (secret, "in-the-query", "in-a-header"))
    [again] = await replayed(path)
    retries = [event for event in recorded if event["type"] == "notice"]
    assert [event for event in again if event["type"] == "notice"] == retries
    assert len(retries) == 2
    assert again[-1]["result"]["text"] == "It is [redacted]"


async def test_only_the_tools_and_the_approve_that_are_given_run(path):
    @tool(name="order_status")
    def mine(order_id: str) -> str:
        """Look up an order."""
        return "from my tool"

    steps = [t.call("order_status", order_id="7"), t.shell("true"), t.say("Done.")]
    await record_embedded(path, *steps, tools=[order_status], approve=lambda _: True)
    turns = await replayed(path, tools=[mine], approve=lambda _: False)
    assert "from my tool" in [event.get("output") for event in turns[0]]
    [line] = (n for n, row in enumerate(path.read_text().splitlines(), 1) if '"approved"' in row)
    assert error_of(turns)["message"] == (
        f"{path}:{line}: the host departs from the recording: it denied exec, which was allowed"
    )


@pytest.mark.parametrize("runtime", ["embedded", "codex"])
async def test_a_recording_that_stops_short_fails_at_its_last_line(runtime, path, monkeypatch):
    monkeypatch.setattr("harness_host.testing._replay._player._END_SECONDS", 0.5)
    if runtime == "embedded":
        await record_embedded(path, t.say("One two three", deltas=3, pace=0.05))
    else:
        with FakeCodex(t.say("One two three", deltas=3)) as fake:
            await record(path, fake.config())
    rows = path.read_text().splitlines(keepends=True)
    end = next(n for n, row in enumerate(rows, 1) if "delta" in row and "One" in row)
    path.write_text("".join(rows[:end]))
    turns = await replayed(path)
    assert error_of(turns)["message"].startswith(f"{path}:{end}: the recording ends here")
    assert any(event["type"] == "text_delta" for event in turns[0])


@pytest.mark.parametrize(("name", "kind"), [("crash", "crashed"), ("hang", "timeout")])
async def test_a_crash_and_a_timeout_replay_as_they_ended(name, kind, path):
    with FakeCodex(t.partial("So"), fault(name)) as fake:
        recorded = await record(path, fake.config(), timeout=1.5 if name == "hang" else 0)
    assert await replayed(path) == [recorded]
    assert error_of([recorded])["kind"] == kind


async def test_a_steer_is_sent_where_it_was(path):
    gate = t.Gate()
    with t.ScriptedModel(t.wait(gate), t.say("One."), t.say("Two.")) as model:
        host = Host(model.config("embedded"), record=path, workspace=path.parent)
        async with host, host.stream("hi") as turn:
            await gate.reached()
            assert await turn.steer("and more")
            gate.open()
            recorded = await events_of(turn)
    assert await replayed(path) == [recorded]
    assert recorded[-1]["result"]["text"] == "Two."


def row(harness="codex", **attempt):
    note = {"type": "attempt", "id": "t.1", "harness": harness, **attempt}
    message = {"id": 1, "method": "initialize"}
    return json.dumps(
        {"harness": harness, "child": 1, "from": "host", "message": message, "before": [note]}
    )


@pytest.mark.parametrize(
    ("content", "runtime", "complaint"),
    [
        ("", None, "1: the recording is empty"),
        (f"{row()}\n{row()[:30]}", None, "2: this is not a line that --record writes"),
        (f"\n{row()}", "embedded", "2: this is a recording of runtime codex, but .* to embedded"),
        (row("theirs"), None, "1: runtime theirs cannot be replayed"),
        (row("../up", kind="acp"), None, "1: .* is not the id of a runtime"),
        (row(model="${HOME}"), None, "1: .* cannot be a name in a config"),
    ],
)
def test_a_file_that_cannot_be_replayed_is_refused_with_its_line(content, runtime, complaint, path):
    path.write_text(content)
    with pytest.raises(InputError, match=f"bug.jsonl:{complaint}"):
        Replay(path, runtime=runtime)


async def test_a_runtime_that_cannot_be_recorded_gives_a_warning(path, caplog):
    class Theirs(Harness):
        id = "theirs"

        def supports(self, route, *, pinned):
            return Support(pinned)

        async def run(self, attempt, host):
            return AttemptResult()

    plugin = Plugin("theirs", Manifest(), lambda api: api.register_harness(Theirs()))
    events = await record(path, {}, plugins=[plugin], runtime="theirs", access="full")
    [notice] = (event["message"] for event in events if event["type"] == "notice")
    assert notice.startswith("runtime theirs cannot be recorded")
    assert notice in caplog.messages


async def test_the_command_needs_only_the_recording(path):
    with FakeCodex(t.call("order_status", order_id="7"), t.say("It has shipped.")) as fake:
        await record(path, fake.config(), tools=[order_status])
    command = [programs.HARNESS_HOST, "run", "--replay", path]
    done = subprocess.run(command, capture_output=True, text=True, env={}, check=True)
    assert done.stdout == "It has shipped.\n"
    refused = subprocess.run(
        [*command, "--model", "x"], capture_output=True, text=True, check=False
    )
    assert "Drop --model" in refused.stderr


async def test_turns_that_ran_at_once_each_get_their_own_messages(path):
    gate = t.Gate()
    with t.ScriptedModel(default=lambda request: [t.wait(gate), t.say(request.prompt)]) as model:
        async with Host(model.config("embedded"), record=path) as host:
            turns = [await host.session(name).start(name) for name in "abcd"]
            await gate.reached(len(turns))
            gate.open()
            for turn in turns:
                await turn.wait()
    answers = {
        next(e["session"] for e in events if "session" in e): events[-1]["result"]["text"]
        for events in await replayed(path)
    }
    assert answers == {name: name for name in "abcd"}
