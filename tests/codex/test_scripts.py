"""What is particular to the models that call their tools from scripts."""

import json
from contextlib import suppress

import pytest

from codex.support import (
    ON_SCRIPT_MODELS,
    command_started,
    events_of,
    frozen,
    hooking,
    is_subagent,
    only,
    outcomes,
    sleepers,
    until,
)
from harness_host import errors, events, tool
from harness_host.testing import Gate, call, fail, patch, say, shell, wait

pytestmark = [pytest.mark.anyio, pytest.mark.slow, ON_SCRIPT_MODELS]

SPAWNING = call("spawn_agent", message="Delegated.", task_name="w")


def parent_and_subagent(ours, theirs):
    return lambda request: theirs if is_subagent(request) else ours


def named(name):
    return tool(lambda: name, name=name, description="Say its name.")


STARTING = "tools.exec_command({cmd: 'touch started; exec sleep 654', login: false})"
YIELDING = call("exec", f"const run = {STARTING}; yield_control(); await run")


async def calls_of(session):
    return [str(entry.call.arguments) for entry in await session.transcript() if entry.call]


async def test_a_script_is_no_tool_call_of_its_own(open_host, model):
    model.script(call("exec", "text(6 * 7)"), default=fail(400))
    async with open_host(config={"tools": {"deny": ["exec"]}}, access="full") as host:
        with pytest.raises(errors.ModelError) as raised:
            await host.session("s").run("go")
        transcript = await host.session("s").transcript()
    assert model.requests[-1].tool_results[0].endswith("42")
    assert (raised.value.result.replay_safe, [e for e in transcript if e.call]) == (True, [])


async def test_under_a_policy_an_interrupt_records_a_scripts_commands_and_not_the_script(
    open_host, model, workspace
):
    plugins = [hooking("before_tool_call", lambda event: None)]
    async with open_host(plugins=plugins, access="full") as host:
        model.script(call("exec_command", cmd="touch started; exec sleep 654", login=False))
        turn = await host.session("s").start("go")
        await command_started(workspace)
        await turn.interrupt()
        await until(lambda: not sleepers())
        (ran,) = (entry.call for entry in await host.session("s").transcript() if entry.call)
    assert ran.arguments["command"] == "touch started; exec sleep 654"


SERVER = call("exec_command", cmd="exec sleep 653", login=False, yield_time_ms=250)


@pytest.mark.parametrize(
    "steps",
    [
        [YIELDING, wait(Gate())],
        [SERVER, call("exec", f"await {STARTING}")],
        [call("exec", "text(1)"), call("exec", "throw 1"), call("exec", f"await {STARTING}")],
    ],
    ids=["the-script-has-yielded", "an-earlier-command-still-runs", "earlier-scripts-ended"],
)
async def test_an_interrupt_records_a_scripts_newest_command(open_host, model, workspace, steps):
    model.script(*steps)
    async with open_host(access="full") as host:
        turn = await host.session("s").start("go")
        await command_started(workspace)
        await turn.interrupt()
        calls = await calls_of(host.session("s"))
    assert ["touch started" in each for each in calls] == [False] * steps.count(SERVER) + [True]


async def test_an_interrupt_records_the_newest_command_of_a_subagent_that_is_waited_for(
    open_host, model, workspace
):
    theirs = [call("exec", f"await {STARTING}")]
    model.script(default=parent_and_subagent([SPAWNING, call("wait_agent")], theirs))
    async with open_host(access="full") as host:
        turn = await host.session("s").start("go")
        await command_started(workspace)
        await turn.interrupt()
        assert sum("touch started" in each for each in await calls_of(host.session("s"))) == 1


@pytest.mark.parametrize("hooked", [False, True], ids=["no-policy", "policy"])
@pytest.mark.parametrize(("end", "text"), [(say("Done."), "Done."), (fail(400), "")])
async def test_a_command_that_a_script_starts_as_the_turn_ends_is_on_record_and_dead(
    open_host, model, workspace, end, text, hooked
):
    gate = Gate()
    plugins = [hooking("before_tool_call", lambda event: None)] * hooked
    model.script(YIELDING, wait(gate), end)
    async with open_host(access="full", plugins=plugins) as host:
        turn = await host.session("s").start("go")
        await command_started(workspace)
        gate.open()
        with suppress(errors.ModelError):
            await turn.wait()
        with frozen():  # So that unloading the thread cannot be what ends it.
            await until(lambda: not sleepers())
        assert ["touch started" in each for each in await calls_of(host.session("s"))] == [True]
    assert (turn.result.text, turn.result.replay_safe) == (text, False)


async def test_a_script_does_not_outlive_a_turn_whose_next_model_call_fails(open_host, model, home):
    record = home / "record"
    idling = call("exec", "yield_control(); await new Promise((go) => setTimeout(go, 1e6))")
    model.script(idling, fail(400), say("ok"))
    async with open_host(access="full", record=record) as host:
        with pytest.raises(errors.ModelError) as raised:
            await host.session("s").run("go")
        await host.session("s").run("more")
    assert not raised.value.result.replay_safe
    assert "thread/resume" in record.read_text()  # The thread was unloaded in between.


async def test_the_policy_and_the_events_name_every_tool_alike(open_host, model):
    checked, gate = [], Gate()

    def check(event):
        checked.append(event.call.name)
        if event.call.name == "wait_agent":
            gate.open()

    ours = [
        SPAWNING,
        call("wait_agent"),
        call("list_agents"),
        call("send_message", target="w", message="Hello."),
        call("followup_task", target="w", message="Again."),
        call("interrupt_agent", target="w"),
        call("sleep", duration_ms=1),
        call("curr_time"),
    ]
    names = [use.name for use in ours]
    model.script(default=parent_and_subagent([*ours, say("Ours.")], [wait(gate), say("Theirs.")]))
    async with open_host(plugins=[hooking("before_tool_call", check)]) as host:
        seen = await events_of(host)
    assert checked == names
    assert [name for name, _ in outcomes(seen)] == names
    assert only(events.ToolStarted, seen)[0].arguments["message"] == "Delegated."


@pytest.mark.parametrize("kind", ["first", "second"])
async def test_a_deny_rule_stops_either_kind_of_subagent(open_host, model, kind):
    options = {"model": "local/gpt-5.6-luna"} if kind == "first" else {}
    model.script(call("spawn_agent", message="Delegated."), call("wait_agent", targets=[]))
    async with open_host(config={"tools": {"deny": ["spawn_agent", "wait_agent"]}}) as host:
        seen = await events_of(host, **options)
    assert outcomes(seen) == [("spawn_agent", "denied"), ("wait_agent", "denied")]
    assert not any(map(is_subagent, model.requests))


@pytest.mark.parametrize(
    "rules",
    [
        {"deny": ["collaborationspawn_agent", "collaborationlist*"]},
        {"allow": ["clocksleep"]},
    ],
    ids=["deny", "allow"],
)
async def test_a_rule_may_name_a_tool_with_its_namespace(open_host, model, rules):
    model.script(SPAWNING, call("list_agents"), call("sleep", duration_ms=1))
    async with open_host(config={"tools": rules}) as host:
        seen = await events_of(host)
    assert outcomes(seen) == [
        ("spawn_agent", "denied"),
        ("list_agents", "denied"),
        ("sleep", "completed"),
    ]


async def test_a_host_tool_is_not_taken_for_one_of_codexs_with_a_like_name(open_host, model):
    names, checked = ["slack_send_message", "list_agents", "sleep"], []
    plugins = [hooking("before_tool_call", lambda event: checked.append(event.call.name))]
    model.script(*map(call, names))
    config = {"tools": {"allow": names}}
    async with open_host(tools=list(map(named, names)), plugins=plugins, config=config) as host:
        await host.run("go")
    assert model.requests[-1].tool_results == checked == names


async def test_an_allow_list_holds_inside_a_subagent(open_host, model, workspace):
    theirs = [shell("touch made"), patch("patched", "x\n"), call("list_agents"), say("Theirs.")]
    model.script(default=parent_and_subagent([SPAWNING, call("wait_agent"), say("Ours.")], theirs))
    config = {"tools": {"allow": ["spawn_agent", "wait_agent", "apply_patch"]}}
    async with open_host(config=config, access="full") as host:
        seen = await events_of(host)
    assert dict(outcomes(seen)) == {
        "spawn_agent": "completed",
        "exec": "denied",
        "apply_patch": "completed",
        "list_agents": "denied",
        "wait_agent": "completed",
    }
    assert [path.name for path in workspace.iterdir()] == ["patched"]


async def test_a_subagents_start_is_on_record_without_a_policy(open_host, model):
    model.script(
        default=parent_and_subagent([SPAWNING, call("wait_agent"), say("Ours.")], say("Hm."))
    )
    async with open_host() as host:
        seen = await events_of(host)
    assert outcomes(seen) == [("spawn_agent", "completed"), ("wait_agent", "completed")]
    assert only(events.Native, seen) == []


async def test_a_thread_that_is_rebuilt_goes_on_with_scripts(open_host, model):
    @tool
    def lookup() -> str:
        """Look it up."""
        return "found"

    async with open_host(access="full") as host:
        model.script(shell("echo earlier"), say("One."), call("lookup"), say("Two."))
        await host.session("s").run("one")
        result = await host.session("s").run("two", tools=[lookup])
    assert (result.thread, result.text) == ("rebuilt", "Two.")
    assert model.requests[-1].tool_results == ["earlier\n", "found"]
    assert "echo earlier" in json.dumps(model.requests[-1].body["input"])


async def test_a_rebuilt_thread_shows_a_command_as_the_tool_that_the_model_has(open_host, model):
    async with open_host(access="full") as host:
        model.script(shell("true"), say("One."))
        await host.session("s").run("one")
        await host.session("s").run("two", tools=[tool(lambda: "", name="other", description="O.")])
    (earlier,) = (i for i in model.requests[-1].body["input"] if i["type"] == "function_call")
    assert (earlier["name"], json.loads(earlier["arguments"])["cmd"]) == ("exec_command", "true")


async def test_a_tool_whose_name_is_taken_in_javascript_can_still_be_called(open_host, model):
    names = ["wait", "get-user", "get_user", "apply-patch"]
    model.script(*map(call, names), patch("note", "x\n"), say("Done."))
    async with open_host(tools=list(map(named, names)), access="full") as host:
        seen = await events_of(host)
    assert model.requests[-1].tool_results[:4] == names
    assert outcomes(seen) == [(name, "completed") for name in (*names, "apply_patch")]


async def test_a_compaction_for_a_change_of_model_is_announced_and_is_not_the_answer(
    open_host, model
):
    model.script(say("One."), say("A summary."), say("Two."))
    async with open_host() as host:
        await host.session("s").run("one", model="local/gpt-5.5")
        seen = await events_of(host.session("s"))
        transcript = await host.session("s").transcript()
    (notice,) = only(events.Notice, seen)
    assert "the model changed from gpt-5.5" in notice.message
    assert [event.phase for event in only(events.Compaction, seen)] == ["started", "finished"]
    assert "".join(event.text for event in only(events.TextDelta, seen)) == "Two."
    assert [entry.text for entry in transcript if entry.role == "assistant"] == ["One.", "Two."]


async def test_a_fallback_needs_no_summary_from_the_model_that_failed(open_host, model, model_name):
    models = {"primary": "local/gpt-5.5", "fallbacks": [f"local/{model_name}"]}
    limited = fail(429, retry_after=600)
    model.script(say("One."), default=lambda r: limited if r.model == "gpt-5.5" else say("Two."))
    async with open_host(config={"agents": {"defaults": {"model": models}}}) as host:
        await host.session("s").run("one")
        result = await host.session("s").run("two")
        transcript = await host.session("s").transcript()
    assert (result.text, result.thread) == ("Two.", "rebuilt")
    assert model.requests[-1].texts == ["one", "One.", "two"]
    assert "compaction" not in [entry.role for entry in transcript]
