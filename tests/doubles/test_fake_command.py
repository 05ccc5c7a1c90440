"""The `fake-codex` command stands in for `codex`, and is scripted from a file."""

import json
import os
import re
import subprocess

import jsonschema
import pytest

import programs
from doubles.fake_command import FAKE_CODEX, read_log, write_script
from doubles.support import Client
from harness_codex import testing as t
from harness_host import Host

SERVER = [FAKE_CODEX, "app-server"]
SCHEMA = programs.ROOT / "schemas" / "script.json"
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def run(*arguments, **env):
    command, env = [FAKE_CODEX, *arguments], os.environ | env
    return subprocess.run(command, env=env, input="", capture_output=True, text=True)


def answers(client, count):
    thread = client.thread()
    return [client.turn(thread)["items"][0]["text"] for _ in range(count)]


def test_the_version_is_printed_as_codex_prints_it():
    real = subprocess.check_output([programs.codex()[0], "--version"], text=True)
    assert run("--version", FAKE_CODEX_RELEASE=real.split()[-1]).stdout == real


def test_overrides_count_on_both_sides_of_the_subcommand():
    flags = ["--config=approval_policy=never", "--enable", "x", "--listen", "stdio://"]
    with Client([FAKE_CODEX, "-c", 'model="mine"', "app-server", *flags]) as client:
        opened = client.request("thread/start")["result"]
    assert (opened["model"], opened["approvalPolicy"]) == ("mine", "never")


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        ([], {}, "give the subcommand"),
        (["exec", "--json", "hi"], {}, "only `app-server`, and does not take exec"),
        (["app-server", "generate-ts"], {}, "does not take generate-ts"),
        (["app-server", "--listen", "off"], {}, "listens only on stdio://"),
        (["app-server", "-c", "model"], {}, "'model' is not KEY=VALUE"),
        (["app-server"], {"FAKE_CODEX_FAULT": "banner,crsh"}, "there is no fault 'crsh'"),
        (["app-server"], {"FAKE_CODEX_SCRIPT": "missing.json"}, "cannot read the script missing"),
        (["app-server"], {"FAKE_CODEX_LOG": "."}, "cannot write the log"),
    ],
)
def test_what_it_cannot_do_is_refused(arguments, env, cause):
    done = run(*arguments, **env)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"mcpCall": "docs"}, "unknown step 'mcpCall'; did you mean 'mcp_call'?"),
        ({"fault": "crsh"}, "there is no fault 'crsh'"),
        ({"fault": "stubborn"}, "use --fault stubborn"),
        ({"say": "\ud83d"}, "surrogate"),
    ],
)
def test_a_bad_script_is_refused_at_the_start_with_its_place(tmp_path, step, cause):
    done = run("app-server", "--script", path := write_script(tmp_path, {"think": "hm"}, step))
    assert done.returncode == 2
    assert f"{path}, step 2" in done.stderr
    assert cause in done.stderr


def test_a_recording_of_another_runtime_is_refused_with_its_place(tmp_path):
    row = {"harness": "claude-cli", "child": 1, "from": "host", "message": {}}
    (path := tmp_path / "bug.jsonl").write_text(f"\n{json.dumps(row)}\n")
    cause = r"bug.jsonl:2 was recorded on the runtime 'claude-cli'"
    assert cause in run("app-server", FAKE_CODEX_REPLAY=str(path)).stderr
    with pytest.raises(ValueError, match=cause):
        t.FakeCodex(replay=path)


def test_the_published_schema_is_current():
    advice = "run `fake-codex --print-schema > schemas/script.json`"
    assert SCHEMA.read_text() == run("--print-schema").stdout, advice


def test_the_fakes_own_steps_play_from_json_as_from_python(tmp_path):
    steps = [
        ({"fault": "retry"}, t.fault("retry")),
        (
            {"mcp_call": "docs", "tool": "find", "arguments": {"q": 1}, "result": "found"},
            t.mcp_call("docs", "find", q=1, result="found"),
        ),
        ({"web_search": "news"}, t.web_search("news")),
        (
            {"elicit": "Name?", "properties": {"name": {"type": "string"}}},
            t.elicit("Name?", name={"type": "string"}),
        ),
        ({"compaction": True}, t.compaction()),
        ({"notify": "warning", "params": {"message": "hm"}}, t.notify("warning", message="hm")),
        ({"flood": 3}, t.flood(3)),
    ]
    written, made = zip(*steps, strict=True)
    jsonschema.validate(list(written), json.loads(SCHEMA.read_text()))

    def stable(value):
        if not isinstance(value, dict):
            return value
        varies = ("id", "Id", "Ms", "turn", "thread")
        return {key: stable(each) for key, each in value.items() if not key.endswith(varies)}

    def heard(command):
        with Client(command) as client:
            client.turn(client.thread())
        return [stable(message) for message in client.heard if "method" in message]

    with t.FakeCodex(*made) as fake:
        assert heard([*SERVER, "--script", write_script(tmp_path, *written)]) == heard(fake.command)


def test_each_process_plays_the_whole_script_and_then_says_ok(tmp_path):
    command = [*SERVER, "--script", write_script(tmp_path, {"say": "one"}, {"partial": "two "})]
    for _ in range(2):
        with Client(command) as client:
            assert answers(client, 3) == ["one", "two ok", "ok"]


def test_processes_with_one_progress_file_share_the_script(tmp_path, monkeypatch):
    steps = [{"say": "one"}, {"say": "two"}, {"fault": "crash"}, {"say": "three"}]
    monkeypatch.setenv("FAKE_CODEX_SCRIPT", write_script(tmp_path, *steps))
    monkeypatch.setenv("FAKE_CODEX_PROGRESS", str(tmp_path / "progress"))
    with Client(SERVER) as first, Client(SERVER) as second:
        assert answers(first, 1) + answers(second, 1) == ["one", "two"]
        with pytest.raises(EOFError):
            answers(first, 1)
        assert answers(second, 2) == ["three", "ok"]


def test_a_request_is_in_the_log_before_it_is_answered(tmp_path):
    with Client([*SERVER, "--log", log := tmp_path / "log.jsonl"]) as client:
        client.thread(model="mine")
        row = {"type": "request", "method": "thread/start", "params": {"model": "mine"}}
        assert read_log(log)[1:] == [{**row, "pid": client.process.pid}]
    assert log.stat().st_mode & 0o077 == 0


@pytest.mark.anyio
@on_asyncio
@pytest.mark.parametrize("codex", [{"command": "fake-codex app-server"}, {}], ids=["named", "link"])
async def test_a_host_runs_on_it(codex, tmp_path, monkeypatch):
    for name in ("codex", "fake-codex"):
        (tmp_path / name).symlink_to(FAKE_CODEX)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_CODEX_SCRIPT", write_script(tmp_path, {"say": "one"}, {"say": "two"}))
    async with Host({"harnesses": {"codex": codex}}) as host:
        results = [await host.session("s").run("Hi") for _ in range(2)]
    assert [result.text for result in results] == ["one", "two"]


@pytest.mark.natives
@pytest.mark.anyio
@on_asyncio
async def test_the_acp_adapter_of_codex_runs_on_it(tmp_path, workspace):
    steps = [{"shell": "make", "approval": "to build"}, {"say": "Built"}]
    env = {
        "CODEX_PATH": FAKE_CODEX,
        "FAKE_CODEX_SCRIPT": write_script(tmp_path, *steps),
        "FAKE_CODEX_LOG": str(log := tmp_path / "log"),
    }
    agent = {"kind": "acp", "command": programs.acp_adapter("codex-acp"), "env": env}
    pin = {"openai/gpt-5.5": {"agentRuntime": {"id": "agent"}}}
    defaults = {"model": "openai/gpt-5.5", "models": pin}
    config = {"harnesses": {"agent": agent}, "agents": {"defaults": defaults}}
    async with Host(config, workspace=workspace) as host:
        result = await host.run("Build it", access="full", approve=lambda request: True)
    assert result.text == "Built"
    assert [row["result"] for row in read_log(log) if row["type"] == "answer"] == [
        {"decision": "accept"}
    ]


def test_the_manual_describes_every_fault_and_setting():
    manual = (programs.ROOT / "docs" / "fake-codex.md").read_text()
    for name, effect in (t.PROCESS_FAULTS | t.TURN_FAULTS).items():
        assert f"| `{name}` | {effect} |" in manual
    for flag in re.findall(r"(?<![\w-])--[a-z-]+", run("--help").stdout):
        assert flag in manual or flag in ("--help", "--record")
