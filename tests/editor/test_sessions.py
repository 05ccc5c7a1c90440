"""Opening, listing, closing and deleting sessions, and what a careless editor may send."""

import json
from datetime import datetime

import pytest

from cli.support import cli
from editor.support import editor, on_host, refusal, values
from harness_host import __version__
from harness_host._acp._listing import PAGE_SESSIONS
from harness_host.testing import Gate, say, wait

pytestmark = pytest.mark.natives


def listed(client, **params):
    return [row["sessionId"] for row in client.request("session/list", **params)["sessions"]]


def test_an_empty_session_and_its_choices_are_resumed_by_another_process(model):
    config = model.config("embedded")
    with editor(config, "--access", "full") as first:
        session = first.new()
        first.next("session/update")
        for option in (("model", "local/other"), ("access", "read-only"), ("thinking", "high")):
            first.choose(session, *option)
    reply, commands = first.received[1:3]
    assert reply["result"]["sessionId"] == session  # Only then does an editor know the session.
    assert [each["name"] for each in commands["params"]["update"]["availableCommands"]] == [
        "compact"
    ]
    with editor(config, "--access", "full") as second:
        chosen = values(second.reopen(session, "session/resume"))
        assert chosen == {"model": "local/other", "access": "read-only", "thinking": "high"}
        second.prompt(session, "Hello")
    (request,) = model.requests
    assert (request.model, request.body["reasoning"]["effort"]) == ("other", "high")
    assert "write" not in request.tools
    assert second.updates("session_info_update")[0]["title"] == "Hello"


def test_load_replays_before_its_reply_and_resume_does_not(model, workspace):
    with editor(model.config("embedded")) as client:
        on_host(lambda host: host.session("from a terminal").run("Earlier", workspace=workspace))
        assert listed(client) == []
        client.reopen("from a terminal", "session/resume")
        assert client.said() == ""
        reply = client.reopen("from a terminal")
        at = next(n for n, m in enumerate(client.received) if m.get("result") is reply)
        before = [m["params"]["update"] for m in client.received[:at] if "method" in m]
        replayed = [update["content"]["text"] for update in before if "content" in update]
        assert replayed == ["Earlier", "ok"]
        assert listed(client) == ["from a terminal"]


def test_the_list_is_by_folder_and_in_pages_with_titles_and_times(model, workspace, home):
    (other := home / "other 100% 日本").mkdir()
    with editor(model.config("embedded")) as client:
        elsewhere = client.new(cwd=other)
        made = [client.new() for _ in range(PAGE_SESSIONS + 2)]
        client.prompt(made[0], f"\n {'long ' * 40}\nsecond line")
        client.prompt(elsewhere, f"My key is {model.api_key}")
        first = client.request("session/list", cwd=f"{workspace}/")
        last = client.request("session/list", cwd=str(workspace), cursor=first["nextCursor"])
        (row,) = client.request("session/list", cwd=str(other))["sessions"]
        assert listed(client)[:2] == [elsewhere, made[0]]
        assert listed(client, cwd="/nowhere") == []
    rows = first["sessions"] + last["sessions"]
    assert [each["sessionId"] for each in rows] == [made[0], *made[:0:-1]]
    assert (len(last["sessions"]), "nextCursor" in last) == (2, False)
    assert (rows[0]["title"], "title" in rows[1]) == (f"{'long ' * 15}long…", False)
    times = [datetime.fromisoformat(each["updatedAt"]) for each in rows]
    assert times == sorted(times, reverse=True)
    assert (row["cwd"], row["title"][:9]) == (str(other), "My key is")
    assert model.api_key not in json.dumps(client.received)


def test_close_stops_the_turn_and_keeps_the_session_and_delete_does_not_keep_it(model):
    model.script(wait(gate := Gate()), say("never"), wait(gate), say("never"))
    with editor(model.config("embedded")) as client:
        session = client.new()
        for count, method in enumerate(("session/close", "session/delete"), 1):
            client.reopen(session, "session/resume")
            call = client.begin(session, "Wait")
            gate.wait_reached(count)
            assert client.request(method, sessionId=session) == {}
            assert (call.done(), call.result()) == (True, {"stopReason": "cancelled"})
            assert refusal(client.prompt, session, "Hello").code == -32002
            assert listed(client) == ([session] if method == "session/close" else [])
        assert refusal(client.reopen, session).code == -32002
        assert client.request("session/delete", sessionId=session) == {}


def test_a_session_that_another_process_deleted_does_not_come_back(model):
    with editor(model.config("embedded")) as client:
        session = client.new()
        on_host(lambda host: host.session(session).delete())
        assert refusal(client.prompt, session, "Hello").code == -32002
        assert refusal(client.choose, session, "thinking", "low").code == -32002
        assert on_host(lambda host: host.sessions()) == []


@pytest.mark.cluster
def test_another_machine_lists_and_loads_a_session_in_postgresql(
    model, postgres_url, home, monkeypatch
):
    config = model.config("embedded") | {"store": {"url": postgres_url}}
    with editor(config) as first:
        first.choose(session := first.new(), "access", "workspace-write")
        first.prompt(session, "Hello")
    monkeypatch.setenv("HARNESS_HOST_HOME", str(home / "elsewhere"))
    with editor(config) as second:
        (row,) = second.request("session/list", cwd=second.cwd)["sessions"]
        assert (row["sessionId"], row["title"]) == (session, "Hello")
        assert values(second.reopen(session))["access"] == "workspace-write"
        second.prompt(session, "Again")
    assert model.requests[-1].texts == ["Hello", "ok", "Again"]


def test_bad_input_gets_an_error_that_names_the_cause(model, workspace):
    with editor(model.config("embedded"), greets=False) as client:
        assert refusal(client.new).code == -32600
        greeting = client.request("initialize", protocolVersion=2)
        assert (greeting["protocolVersion"], greeting["agentInfo"]["version"]) == (1, __version__)
        session = client.new()
        of, here = {"sessionId": session}, {"cwd": str(workspace)}
        sound = {"type": "audio", "data": "", "mimeType": "audio/wav"}
        for method, params, code, cause in (
            ("session/fork", of, -32601, "session/fork"),
            ("session/new", {}, -32602, "`cwd`"),
            ("session/new", {"cwd": "relative"}, -32602, "absolute"),
            ("session/new", {"cwd": "/no/such/folder"}, -32602, "not a directory"),
            ("session/new", {"cwd": "/a\0b"}, -32602, "not a directory"),
            ("session/new", {**here, "mcpServers": [7]}, -32602, "mcpServers[0]"),
            ("session/load", {**here, "sessionId": "no\0'%\n"}, -32002, "no session"),
            ("session/resume", {**here, "sessionId": "k" * 100_000}, -32002, "no session"),
            ("session/close", {"sessionId": "unknown"}, -32002, "not open"),
            ("session/list", {"cursor": "made up"}, -32602, "cursor"),
            ("session/list", {"cursor": "WyJ4IiwieSJd"}, -32602, "cursor"),
            ("session/prompt", {**of, "prompt": []}, -32602, "empty"),
            ("session/prompt", {**of, "prompt": [{"type": "text"}]}, -32602, "`text`"),
            ("session/prompt", {**of, "prompt": [sound]}, -32602, "audio"),
            ("session/set_mode", {**of, "modeId": "yolo"}, -32602, "workspace-write"),
            ("session/set_config_option", {**of, "configId": "x", "value": ""}, -32602, "'x'"),
        ):
            error = refusal(client.request, method, valid=False, **params)
            assert (error.code, cause in error.message) == (code, True), error.message
        client.write("not JSON", "[]", '{"method":"session/cancel","params":7}', '{"method":"_x"}')
        assert client.prompt(session, "Half an emoji: \ud83d") == "end_turn"
        codes = [m["error"]["code"] for m in client.received if m.get("id", 0) is None]
        assert codes == [-32700, -32600]
        assert listed(client) == [session]
    assert model.requests[-1].prompt == "Half an emoji: ?"


@pytest.mark.parametrize("flags", [("--agent", "nobody"), ("--model", "a/b", "--runtime", "none")])
def test_a_flag_that_cannot_work_stops_the_command_before_it_reads(flags):
    done = cli("acp", *flags)
    assert (done.returncode in (2, 3), done.stdout, flags[-1] in done.stderr) == (True, "", True)
