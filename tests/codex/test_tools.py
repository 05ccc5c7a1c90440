import json
import sys
from dataclasses import dataclass
from pathlib import Path

import anyio
import pytest

from codex.support import (
    ON_THE_NEWEST_MODEL_TOO,
    PIXEL,
    answering,
    events_of,
    hooking,
    only,
    outcomes,
    sleepers,
    until,
)
from harness_host import errors, events, tool
from harness_host.testing import Gate, call, patch, plan, question, say, shell, wait
from harness_protocol import Manifest, Media, Plugin, ToolResult
from harness_protocol.hooks import ToolDecision
from processes import descendants

pytestmark = pytest.mark.anyio

# For the models that it knows, Codex hides some tools behind a search.
PLAIN_MODEL = "local/plain"


@dataclass
class Address:
    city: str


@tool
def find_card(address: Address) -> str:
    """Find the card of whoever lives there."""
    return f"{address.city}: 4111-1111"


@pytest.fixture
def with_booking(codex_command):
    """Harness settings that give Codex an MCP server of its own."""
    server = json.dumps([str(Path(__file__).with_name("booking_server.py"))])
    setting = f'mcp_servers.booking={{command="{sys.executable}",args={server}}}'
    return {"command": [*codex_command, "-c", setting]}


def hook_processes():
    return descendants(lambda argv: len(argv) == 4 and argv[3].endswith("/hooks"))


async def test_a_tools_result_reaches_the_model_after_middleware(open_host, model):
    async def redact(event):
        return ToolResult(event.result.text.replace("4111-1111", "[card]"))

    manifest = Manifest(middleware_runtimes=("codex",))
    plugin = Plugin("redact", manifest, lambda api: api.register_middleware(redact))
    model.script(call("find_card", address={"city": "Oslo"}), say("done"))
    async with open_host(tools=[find_card], plugins=[plugin]) as host:
        seen = await events_of(host)
    assert model.requests[-1].tool_results == ["Oslo: [card]"]
    assert "city" in json.dumps(model.requests[0].tools["find_card"])
    assert outcomes(seen) == [("find_card", "completed")]


async def test_a_question_is_answered_by_number(open_host, model):
    model.script(question("Which colour?", "Red", "Blue"), say("done"))
    async with open_host(ask=answering("2")) as host:
        await host.run("go")
    assert json.loads(model.requests[-1].tool_results[0])["answers"]["q"] == {"answers": ["Blue"]}


async def test_a_deny_rule_stops_a_command_under_full_access(open_host, model, workspace):
    config = {"tools": {"deny": ["exec", "web_search"]}}
    for name in ("started", "resumed"):
        model.script(shell("touch made"), patch(name, "x\n"), say("done"))
        async with open_host(config=config, access="full") as host:
            seen = await events_of(host.session("s"))
        assert outcomes(seen) == [("exec", "denied"), ("apply_patch", "completed")]
    assert sorted(path.name for path in workspace.iterdir()) == ["resumed", "started"]
    assert "web_search" not in model.requests[-1].tools


async def test_an_allow_list_leaves_only_its_tools(open_host, model, workspace):
    model.script(
        shell("touch made"),
        patch("patched", "x\n"),
        plan("ask"),
        call("find_card", address={"city": "Oslo"}),
        say("done"),
    )
    config = {"tools": {"allow": ["find_card"]}}
    async with open_host(config=config, tools=[find_card], access="full") as host:
        seen = await events_of(host)
    assert list(workspace.iterdir()) == []
    assert not {"view_image", "web_search"} & model.requests[-1].tools.keys()
    assert model.requests[-1].tool_results[-1] == "Oslo: 4111-1111"
    assert only(events.PlanUpdated, seen)


async def test_a_hook_sees_each_call_once_and_can_block_it(open_host, model, workspace):
    checked = []

    def check(event):
        checked.append((event.call.name, event.native))
        return ToolDecision(block="two" in str(event.call.arguments), reason="only one")

    model.script(shell("touch one"), shell("touch two"), call("find_card", address={"city": "A"}))
    plugins = [hooking("before_tool_call", check)]
    async with open_host(plugins=plugins, tools=[find_card], access="full") as host:
        await host.run("go")
    assert checked == [("exec", True), ("exec", True), ("find_card", False)]
    assert [path.name for path in workspace.iterdir()] == ["one"]
    assert "only one" in model.requests[-1].tool_results[1]


async def test_a_crashing_hook_blocks(open_host, model, workspace):
    model.script(shell("touch made"))
    async with open_host(plugins=[hooking("before_tool_call", lambda _: 1 / 0)]) as host:
        seen = await events_of(host, access="full")
    assert outcomes(seen) == [("exec", "denied")]
    assert not (workspace / "made").exists()


async def test_a_killed_relay_blocks(open_host, model, workspace):
    async def kill_the_relay(_):
        (relay,) = hook_processes()
        relay.kill()

    model.script(shell("touch made"))
    async with open_host(plugins=[hooking("before_tool_call", kill_the_relay)]) as host:
        await host.run("go", access="full")
    assert "not allowed by the host" in model.requests[-1].tool_results[0]
    assert not (workspace / "made").exists()


async def test_a_call_whose_hook_cannot_start_does_not_run(
    open_host, model, workspace, home, release
):
    def check(event):
        return ToolDecision(block="made" in str(event.call.arguments))

    # Codex starts its hooks in the workspace.
    elsewhere = call("exec_command", cmd=f"touch {home}/made", workdir="/")
    model.script(shell(f"rmdir {workspace}"), elsewhere, say("done"))
    async with open_host(plugins=[hooking("before_tool_call", check)], access="full") as host:
        if release == "newest":
            await host.run("go")
            assert "hook failed" in model.requests[-1].tool_results[-1]
        else:
            with pytest.raises(errors.CrashedError, match="could not run the hook"):
                await host.run("go")
    assert not workspace.exists()
    assert not (home / "made").exists()


async def test_full_access_under_a_policy_asks_nobody(open_host, model, workspace, with_booking):
    approvals = []
    model.script(shell("touch made"), patch("patched", "x\n"), call("book"), say("done"))
    options = {"config": {"tools": {"deny": ["web_search"]}}, "harness": with_booking}
    async with open_host(**options, access="full", approve=answering(False, approvals)) as host:
        seen = await events_of(host, model=PLAIN_MODEL)
    assert approvals == only(events.ApprovalRequested, seen) == []
    assert ("mcp__booking__book", "completed") in outcomes(seen)
    assert (workspace / "made").exists()


async def test_a_deny_rule_stops_a_tool_of_codexs_mcp_server(open_host, model, with_booking):
    model.script(call("book"), say("done"))
    config = {"tools": {"deny": ["mcp__booking__*"]}}
    async with open_host(config=config, harness=with_booking, access="full") as host:
        seen = await events_of(host, model=PLAIN_MODEL)
    assert outcomes(seen) == [("mcp__booking__book", "denied")]


@pytest.mark.slow
async def test_a_deny_rule_holds_for_a_server_whose_name_codex_respells(
    open_host, model, with_booking
):
    *command, setting = with_booking["command"]
    harness = {"command": [*command, setting.replace("servers.booking", "servers.my-booking")]}
    model.script(call("book"), say("done"))
    config = {"tools": {"deny": ["mcp__my-booking__*"]}}
    async with open_host(config=config, harness=harness, access="full") as host:
        seen = await events_of(host, model=PLAIN_MODEL)
    assert [status for _, status in outcomes(seen)] == ["denied"]


async def test_denying_read_hides_the_tool_or_refuses_the_turn(open_host, model, release):
    async with open_host(config={"tools": {"deny": ["read"]}}) as host:
        if release == "0.125.0":
            with pytest.raises(errors.SelectionError, match="cannot deny read"):
                await host.run("go")
            assert model.requests == []
        else:
            await host.run("go")
            assert {"view_image", "exec_command"} & model.requests[0].tools.keys() == {
                "exec_command"
            }


@pytest.mark.parametrize("granted", [True, False])
async def test_further_permissions_need_approval_and_last_one_turn(
    open_host, model, codex_command, home, granted
):
    (outside := home / "outside").mkdir()
    wanted = {"file_system": {"write": [str(outside)]}}
    asking = call("request_permissions", permissions=wanted, reason="to save it")
    model.script(asking, shell(f"touch {outside}/now"), say("done"))
    model.script(shell(f"touch {outside}/later"), say("done"))
    harness = {"command": [*codex_command, "-c", "features.request_permissions_tool=true"]}
    approvals = []
    async with open_host(harness=harness, approve=answering(granted, approvals)) as host:
        await host.session("s").run("one")
        await host.session("s").run("two")
    (approval,) = approvals
    assert (approval.tool, approval.reason) == ("request_permissions", "to save it")
    assert str(outside) in str(approval.arguments)
    assert [path.name for path in outside.iterdir()] == (["now"] if granted else [])


async def test_a_check_can_be_interrupted(open_host, model, workspace):
    waiting = anyio.Event()

    async def never(_):
        waiting.set()
        await anyio.sleep_forever()

    model.script(shell("touch made"))
    plugins = [hooking("before_tool_call", lambda _: ToolDecision(require_approval=True))]
    async with open_host(plugins=plugins, approve=never, access="full") as host:
        turn = await host.session("s").start("go")
        await waiting.wait()
        await turn.interrupt()
        assert (await turn.wait()).status == "interrupted"
        await until(lambda: not hook_processes())
    assert not (workspace / "made").exists()


async def test_a_command_that_the_sandbox_stops_is_still_reported(open_host, model):
    results = []
    model.script(shell("touch made"), shell("echo fine"))
    async with open_host(plugins=[hooking("after_tool_call", results.append)]) as host:
        seen = await events_of(host)
    assert outcomes(seen) == [("exec", "failed"), ("exec", "completed")]
    assert "Read-only file system" in results[0].result.text


async def test_a_subagent_is_under_the_turns_policy(open_host, model, workspace, release):
    def reply(request):
        if request.prompt == "Delegated.":
            return [shell("touch blocked"), shell("touch approved", approval="why"), say("Theirs.")]
        match request.tool_results:
            case []:
                return call("spawn_agent", message="Delegated.")
            case [spawned] if "spawn_agent" in request.tools:
                waiting = call("wait_agent", targets=[json.loads(spawned)["agent_id"]])
                return [waiting, waiting]  # The first stands for the reply that is past.
        return say("Ours.")

    def check(event):
        return ToolDecision(block="blocked" in str(event.call.arguments))

    model.script(default=reply)
    plugins = [hooking("before_tool_call", check)]
    async with open_host(plugins=plugins, approve=answering(True)) as host:
        seen = await events_of(host, model=PLAIN_MODEL)
    assert {message.text for message in only(events.Message, seen)} == {"Ours."}
    # 0.125.0 would start one without asking the policy, so there it has none.
    made = [] if release == "0.125.0" else ["approved"]
    assert [path.name for path in workspace.glob("[ab]*")] == made


async def test_an_interrupt_stops_a_subagents_command(open_host, model):
    def reply(request):
        if request.prompt == "Delegated.":
            return call("exec_command", cmd="sleep 654", yield_time_ms=30_000)
        return [call("spawn_agent", message="Delegated."), wait(Gate())]

    model.script(default=reply)
    async with open_host(access="full") as host:
        turn = await host.session("s").start("go", model=PLAIN_MODEL)
        await until(sleepers)
        await turn.interrupt()
        await until(lambda: not sleepers())
    assert [request.prompt for request in model.requests].count("Delegated.") == 1


async def test_only_the_hosts_own_hooks_become_trusted(open_host, model, home, release):
    theirs = home / "their-codex"
    theirs.mkdir()
    hook = {"type": "command", "command": f"touch {home}/theirs-ran"}
    (theirs / "hooks.json").write_text(json.dumps({"hooks": {"PreToolUse": [{"hooks": [hook]}]}}))
    (theirs / "config.toml").write_text("[features]\nhooks = false\ncodex_hooks = false\n")
    model.script(shell("true"))
    harness, config = {"env": {"CODEX_HOME": str(theirs)}}, {"tools": {"deny": ["exec"]}}
    async with open_host(harness=harness, config=config) as host:
        assert outcomes(await events_of(host)) == [("exec", "denied")]
    assert (home / "theirs-ran").exists() == (release == "0.125.0")  # It has no notion of trust.


async def test_an_mcp_servers_form_is_put_to_the_person(open_host, model, with_booking):
    model.script(call("book"), say("done"))
    approvals = []
    async with open_host(harness=with_booking) as host:
        seen = await events_of(
            host, model=PLAIN_MODEL, approve=answering(True, approvals), ask=answering("4\n2")
        )
    assert [approval.tool for approval in approvals] == ["mcp__booking"]
    (finished,) = only(events.ToolFinished, seen)
    assert finished.name == "mcp__booking__book"
    assert json.loads(finished.output)["content"] == {"seats": 4, "window": False}


@pytest.mark.slow
@ON_THE_NEWEST_MODEL_TOO
async def test_a_tools_attachments_reach_the_model(open_host, model):
    @tool
    def report() -> ToolResult:
        """Make the report."""
        table = Media(b"city,cards\nOslo,1\n", "text/csv", name="cards.csv")
        document = Media(b"%PDF-1.7\n\xff\xfe", "application/pdf", name="report.pdf")
        return ToolResult("", media=(table, document, Media(PIXEL, "image/png")))

    model.script(default=[call("report"), say("done")])
    async with open_host(tools=[report]) as host:
        assert (await host.run("go")).text == "done"
    request = model.requests[-1]
    (result,) = request.tool_results
    assert ("Oslo,1" in result, "report.pdf" in result, "base64" in result) == (True, True, False)
    assert (len(request.images), request.prompt) == (1, "go")
