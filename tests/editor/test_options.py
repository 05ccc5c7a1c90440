"""Model, access and thinking, as an editor chooses them."""

import anyio
import pytest

from editor.support import asker_config, editor, on_host, refusal, values
from harness_host.server._remote import Remote
from harness_host.server._remote_messages import RemoteSubmitParams
from harness_host.testing import Gate, call, fail, patch, say, shell, wait
from runtimes.support import joint_config, times_said

pytestmark = pytest.mark.natives

REFS = {
    "codex": "for-codex/gpt-5.5",
    "claude-cli": "for-claude-cli/claude-sonnet-4-5",
    "embedded": "for-embedded/gpt-5.5",
}
TOOLS = """
from harness_host import tool

print("This must not reach the editor.")

@tool
def greet() -> str:
    "Greets."
    print("Nor this.")
    return "greetings"

@tool
def launch() -> str:
    "Launches."
    return "launched"
"""


def offered(setup, id):
    (option,) = (option for option in setup["configOptions"] if option["id"] == id)
    return {each["value"]: each.get("description") for each in option["options"]}


def test_one_conversation_moves_across_three_runtimes_under_one_policy(model, home, workspace):
    config = joint_config(dict.fromkeys(REFS, model))
    defaults = {"model": REFS["codex"], "models": {ref: {} for ref in REFS.values()}}
    config |= {"agents": {"defaults": defaults}, "tools": {"deny": ["launch", "exec"]}}
    (home / "mine.py").write_text(TOOLS)
    said = []
    with editor(config, "--tools", home / "mine.py") as client:
        setup = client.request("session/new", cwd=str(workspace), mcpServers=[])
        session = setup["sessionId"]
        assert offered(setup, "model").items() >= {(r, f"Runs on {id}") for id, r in REFS.items()}
        client.choose(session, "access", "full")
        for runtime in (*REFS, "codex"):
            assert client.choose(session, "model", REFS[runtime])["model"] == REFS[runtime]
            said.append(f"Question {len(said)}?")
            forbidden = [shell("touch ran")] if runtime == "codex" else []  # The others hide it.
            model.script(*forbidden, call("greet"), say(answer := f"Answer {len(said)}."))
            assert client.prompt(session, said[-1]) == "end_turn"
            last = model.requests[-1]
            assert [times_said(last, text) for text in said] == [1] * len(said)
            assert "greetings" in last.tool_results[-1]
            said.append(answer)
        transcript = on_host(lambda host: host.session(session).transcript())
    assert "Warning" not in client.said()
    assert [e.runtime for e in transcript if e.role == "user"] == [*REFS, "codex"]
    tools = {name.rpartition("__")[2] for request in model.requests for name in request.tools}
    assert (tools & {"launch", "exec", "Bash"}, (workspace / "ran").exists()) == (set(), False)
    assert [e.status for e in transcript if e.call and e.call.name == "exec"] == ["denied"] * 2


def test_modes_and_the_access_option_are_one_choice_which_binds_the_next_turn(model, workspace):
    model.script(wait(gate := Gate()), shell("touch early"), say("ok"))
    with editor(model.config("embedded")) as client:
        client.permits = "reject_once"
        running = client.begin(session := client.new(), "Go")
        gate.wait_reached()
        assert client.request("session/set_mode", sessionId=session, modeId="full") == {}
        assert values(client.updates("config_option_update")[-1])["access"] == "full"
        gate.open()
        running.result()
        model.script(shell("touch late"), say("ok"), patch("edited", "x\n"), say("ok"))
        client.prompt(session, "Go")
        method, params = "session/set_config_option", {"configId": "access", "sessionId": session}
        client.start(method, value="workspace-write", **params)  # The prompt does not wait for it.
        client.prompt(session, "Go")
        model.script(shell("touch denied"), say("ok"))
        client.start(method, value="full", **params)
        client.start(method, value="read-only", **params)
        client.prompt(session, "Go")
    modes = [update["currentModeId"] for update in client.updates("current_mode_update")]
    assert modes == ["full", "workspace-write", "full", "read-only"]
    assert {path.name for path in workspace.iterdir()} == {"late", "edited"}


def test_a_turn_from_elsewhere_gets_only_the_model_that_the_editor_chose(model, home):
    async def submit_remotely(host):
        remote = Remote(host, "acp:")
        sent = await remote.query("turn/submit", RemoteSubmitParams(session=session, prompt="Go"))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(host.work)
            await (await remote.turn(sent.turn_id)).wait()
            tasks.cancel_scope.cancel()

    config = model.config("embedded")
    (own := home / "the agent's own").mkdir()
    (own / "marker").touch()
    config["agents"]["defaults"]["workspace"] = str(own)
    model.script(default=[call("read", path="."), say("ok")])
    with editor(config) as client:
        session = client.new()
        for option in (("model", "local/other"), ("access", "full"), ("thinking", "high")):
            client.choose(session, *option)
    for work in (submit_remotely, lambda host: host.session(session).run("Go")):
        on_host(work)
        request = model.requests[-1]
        assert (request.model, "marker" in request.tool_results[-1]) == ("other", True)
        assert "write" not in request.tools
        assert "high" not in str(request.body.get("reasoning"))


def test_a_choice_that_cannot_work_is_refused_and_changes_nothing(model, workspace):
    config = model.config("embedded")
    config["harnesses"] |= asker_config()["harnesses"]
    local = config["models"]["providers"]["local"]
    config["models"]["providers"] |= {
        "pinned": {**local, "agentRuntime": {"id": "gone"}, "models": [{"id": "m"}]},
        "keyless": {**local, "apiKey": "${UNSET_KEY}"},
    }
    with editor(config, "--access", "full", "--thinking", "low") as client:
        setup = client.request("session/new", cwd=str(workspace), mcpServers=[])
        session, before = setup["sessionId"], values(setup)
        assert before == {"model": "local/gpt-5.5", "access": "full", "thinking": "low"}
        assert "pinned/m" not in offered(setup, "model")
        for option, value, kind, cause in (
            ("model", "pinned/m", "selection", "pins pinned/m to runtime gone"),
            ("model", "acme/m1", "selection", "cannot enforce access full"),
            ("model", "keyless/m", "config", "UNSET_KEY"),
            ("model", "", "input", "empty"),
            ("thinking", "hard", "input", "xhigh"),
        ):
            error = refusal(client.choose, session, option, value)
            assert (error.kind, cause in error.message) == (kind, True), error.message
        assert values(client.reopen(session, "session/resume")) == before
        client.choose(session, "access", "read-only")
        client.choose(session, "model", "acme/m1")
        assert refusal(client.choose, session, "access", "full").kind == "selection"


def test_a_session_opens_although_the_configs_model_cannot_run(model, workspace):
    config = model.config("embedded")
    config["models"]["providers"]["broken"] = {"agentRuntime": {"id": "gone"}}
    config["agents"]["defaults"]["model"] = "broken/m"
    with editor(config) as client:
        session = client.new()
        assert refusal(client.prompt, session, "Hello").kind == "selection"
        assert client.choose(session, "access", "full")["model"] == "broken/m"
        on_host(lambda host: host.session(session).set_model("local/mended"))
        assert client.prompt(session, "Hello") == "end_turn"
        assert values(client.updates("config_option_update")[-1])["model"] == "local/mended"


def test_the_agents_fallbacks_last_until_a_model_is_chosen(model):
    config = model.config("embedded")
    models = {"primary": "local/first", "fallbacks": ["local/spare"]}
    config["agents"]["list"] = [{"id": "plain"}, {"id": "coder", "model": models}]
    model.script(default=lambda r: fail(402) if r.model == "first" else say("From the spare."))
    with editor(config, "--agent", "coder") as client:
        session = client.new()
        assert client.prompt(session, "Hello") == "end_turn"
        client.choose(session, "model", "local/first")
        assert refusal(client.prompt, session, "Hello").kind == "usage_limit"
