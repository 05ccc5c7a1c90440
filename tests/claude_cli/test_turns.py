"""Turns on the real CLI."""

import base64

import psutil
import pytest

import programs
from claude_cli.support import eventually, only, real_children, real_host, until, watch
from harness_host import Host, errors, events
from harness_host.testing import (
    Gate,
    ScriptedModel,
    call,
    comment,
    cut,
    empty,
    fail,
    partial,
    patch,
    pause,
    plan,
    question,
    reroute,
    say,
    shell,
    usage,
    wait,
)
from harness_protocol import Media, Tool, ToolResult

pytestmark = [pytest.mark.anyio, pytest.mark.natives]

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


async def test_plans_commentary_and_commands_become_our_events(workspace):
    steps = plan("look", "tell", done=1), comment("Looking"), shell("echo hi; exit 3"), say("Done")
    with ScriptedModel(*steps) as model:
        async with real_host(model, workspace, access="full") as host:
            seen, result = await watch(host, "go")
    [planned], [started] = only(events.PlanUpdated, seen), only(events.ToolStarted, seen)
    [finished] = only(events.ToolFinished, seen)
    assert [step.status for step in planned.steps] == ["completed", "in_progress"]
    assert [message.phase for message in only(events.Message, seen)] == ["commentary", "final"]
    assert (started.name, started.title) == ("exec", "echo hi; exit 3")
    assert (finished.status, finished.exit_code, finished.output[-2:]) == ("failed", 3, "hi")
    assert not result.replay_safe
    assert only(events.Native | events.Notice, seen) == []


async def test_a_users_text_stays_text(workspace):
    (workspace / "diary.txt").write_text("dear diary")
    with ScriptedModel() as model:
        async with real_host(model, workspace) as host:
            session = host.session("s")
            await session.run("first")
            await session.run("/clear")
            await session.run("!touch made")
            await session.run("@diary.txt", images=[Media(PNG, "image/png")])
    last = model.requests[-1]
    assert [text.strip() for text in last.texts[:7:2]] == [
        "first",
        "/clear",
        "!touch made",
        "@diary.txt",
    ]
    assert "dear diary" not in str(last.body)
    assert len(last.images) == 1


async def test_a_host_tools_long_description_and_result_arrive_whole(workspace):
    text = "word " * 60_000 + "end"

    async def run(arguments, turn):
        return ToolResult(text, (Media(PNG, "image/png"),) if arguments else ())

    long = Tool(name="long", description=text[-9000:], input_schema={"type": "object"}, run=run)
    with ScriptedModel(call("long"), call("long", picture=True), say("ok")) as model:
        async with real_host(model, workspace, tools=[long]) as host:
            await host.run("go")
    last = model.requests[-1]
    assert long.description in str(last.body["tools"])
    assert [result.startswith(text) for result in last.tool_results] == [True, True]
    assert len(last.images) == 1


async def test_a_question_is_answered_by_its_number(workspace):
    async def ask(request):
        return "2"

    with ScriptedModel(question("Which colour?", "Red", "Blue"), say("ok")) as model:
        async with real_host(model, workspace, ask=ask) as host:
            await host.run("go")
    assert '"Which colour?"="Blue"' in model.requests[-1].tool_results[0]


async def test_the_thinking_level_is_a_budget_or_an_effort_as_the_model_needs(workspace):
    with ScriptedModel() as model:
        async with real_host(model, workspace) as host:
            await host.run("go", thinking="off")
            await host.run("go", thinking="low")
            await host.run("go", thinking="low", model="local/claude-opus-4-8")
    off, budget, effort = (request.body for request in model.requests)
    assert off.get("thinking", {"type": "disabled"}) == {"type": "disabled"}
    assert budget["thinking"]["budget_tokens"] == 4096
    assert (effort["thinking"]["type"], effort["output_config"]["effort"]) == ("adaptive", "low")


async def test_the_model_is_told_the_output_schema(workspace):
    with ScriptedModel(say("[1, 2]")) as model:
        async with real_host(model, workspace) as host:
            result = await host.run("go", output={"type": "array", "title": "Primes"})
    assert result.output == [1, 2]
    assert '"title":"Primes"' in model.requests[0].prompt


async def test_usage_is_that_of_the_turn_alone(workspace):
    second = usage(50, 5, cached=20), shell("ls"), usage(70, 7, cached=30), say("two")
    with ScriptedModel(say("one"), *second) as model:
        async with real_host(model, workspace) as host:
            await host.session("s").run("first")
        async with real_host(model, workspace) as host:
            used = (await host.session("s").run("second")).usage
    assert (used.input_tokens, used.cached_input_tokens, used.output_tokens) == (120, 50, 12)


async def test_the_cost_is_that_of_the_turn_alone(workspace):
    with ScriptedModel(say("one"), usage(300, 30), say("two")) as model:
        async with real_host(model, workspace) as host:
            first = await host.session("s").run("first")
        async with real_host(model, workspace) as host:
            second = await host.session("s").run("second")
    assert first.usage.cost_usd == pytest.approx(100 * 3e-6 + 10 * 15e-6)  # Sonnet's list price.
    assert second.usage.cost_usd == pytest.approx(3 * first.usage.cost_usd)


async def test_a_model_whose_price_the_cli_guesses_has_no_cost(workspace):
    with ScriptedModel() as model:
        async with real_host(model, workspace) as host:
            used = (await host.run("go", model="local/home-made")).usage
    assert (used.total_tokens, used.cost_usd) == (110, None)


async def test_a_cut_stream_is_retried_without_its_half_text(workspace):
    gate = Gate()
    steps = partial("Half an"), wait(gate), cut(), reroute("claude-other"), say("Whole")
    with ScriptedModel(*steps) as model:
        async with real_host(model, workspace) as host, host.stream("go") as turn:
            half = await until(turn, events.TextDelta)
            gate.open()
            seen = [event async for event in turn]
    assert (turn.result.text, turn.result.model) == ("Whole", "local/claude-other")
    assert [notice.kind for notice in only(events.Notice, seen)] == ["retry", "reroute"]
    [discarded] = only(events.MessageDiscarded, seen)
    assert discarded.item_id == half.item_id


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (fail(529), "overloaded"),
        (fail(404), "model"),
        (fail(402, "billing_error"), "usage_limit"),
        (
            fail(400, message="prompt is too long: 250000 tokens > 200000 maximum"),
            "context_overflow",
        ),
    ],
)
async def test_failures_are_told_apart(workspace, step, kind):
    with ScriptedModel(default=step) as model:
        async with real_host(model, workspace) as host:
            with pytest.raises(errors.ModelError) as failure:
                await host.run("go")
    result = failure.value.result
    assert (result.error.kind, result.text, result.replay_safe) == (kind, "", True)


async def test_a_long_retry_after_is_reported_and_not_waited_for(workspace):
    with ScriptedModel(default=fail(429, retry_after=40)) as model:
        async with real_host(model, workspace) as host:
            with pytest.raises(errors.RateLimitError) as failure:
                await host.run("go")
    assert failure.value.retry_after_seconds >= 40
    assert len(model.requests) == 1


async def test_an_empty_answer_is_an_outcome(workspace):
    with ScriptedModel(default=empty()) as model:
        async with real_host(model, workspace) as host:
            assert (await host.run("go")).outcome == "empty"


async def test_probes_leave_a_silent_turn_its_hooks_and_instructions(workspace):
    steps = pause(0.3), comment("Hm"), pause(0.3), patch("made", "x"), say("Done")
    with ScriptedModel(*steps) as model:
        options = {"access": "workspace-write", "instructions": "Be brief."}
        async with real_host(model, workspace, {"probeSeconds": 0.05}, **options) as host:
            seen, result = await watch(host, "go")
    assert (result.text, only(events.Notice, seen)) == ("Done", [])
    assert (workspace / "made").exists()  # Only the hook allows this unasked.
    assert "Be brief." in model.requests[-1].instructions


@pytest.mark.parametrize("then", [shell("ls"), say("first answer")], ids=["tool", "answer"])
async def test_a_steer_is_answered_within_the_turn(workspace, then):
    gate = Gate()
    with ScriptedModel(wait(gate), then, say("steered")) as model:
        async with real_host(model, workspace) as host:
            turn = await host.session("s").start("go")
            await gate.reached()
            assert await turn.steer("/clear and turn left")
            gate.open()
            assert (await turn.wait()).text == "steered"
            assert not await turn.steer("too late")
            await host.session("s").run("next")
    assert str(model.requests[-1].body["messages"]).count("/clear and turn left") == 1


async def test_an_interrupt_leaves_no_command_running(workspace):
    command = "setsid sleep 600 & echo $$ $! > pids.new; mv pids.new pids; wait"
    with ScriptedModel(shell(command)) as model:
        async with real_host(model, workspace, access="full") as host:
            async with host.session("s").stream("go") as turn:
                await until(turn, events.ToolStarted)
                await eventually((workspace / "pids").exists)
            pids = map(int, (workspace / "pids").read_text().split())
            assert [psutil.pid_exists(pid) for pid in pids] == [False, False]
            assert (await host.session("s").run("again")).thread == "resumed"
    assert model.requests[-1].texts[0] == "go"


async def test_secrets_reach_the_model_but_no_command_line_and_no_shell(workspace, home):
    with ScriptedModel(shell("env"), say("ok")) as model:
        config = model.config("claude-cli", programs.claude())
        config["models"]["providers"]["local"]["headers"] = {"x-tenant": "tenant-secret"}
        async with Host(config, workspace=workspace, access="full") as host:
            await host.session("s").run("go", instructions="The password is swordfish.")
            [child] = real_children()
            assert model.api_key not in str([child.environ(), child.parent().environ()])
            exposed = " ".join(child.cmdline()) + model.requests[-1].tool_results[0]
    assert "PATH=" in exposed
    assert [s for s in (model.api_key, "tenant-secret", "swordfish") if s in exposed] == []
    sent = model.requests[0].headers
    assert (sent["x-api-key"], sent["x-tenant"]) == (model.api_key, "tenant-secret")
    assert list(home.glob(".claude*")) == []


@pytest.mark.parametrize(
    "name", ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"]
)
async def test_a_key_in_the_harnesss_env_stays_out_of_the_shell_too(workspace, name):
    also = "" if name == "ANTHROPIC_AUTH_TOKEN" else "; tr '\\0' ' ' < /proc/$PPID/environ"
    with ScriptedModel(shell(f"env{also}"), say("ok")) as model:
        env = {name: model.api_key, "ANTHROPIC_BASE_URL": model.url}
        config = {"harnesses": {"claude-cli": {"command": programs.claude(), "env": env}}}
        async with Host(config, workspace=workspace, access="full", runtime="claude-cli") as host:
            await host.run("go", model="anthropic/claude-sonnet-4-5")
    assert model.api_key in str(model.requests[0].headers)
    assert "PATH=" in model.requests[-1].tool_results[0]
    assert model.api_key not in model.requests[-1].tool_results[0]


async def test_another_server_is_never_sent_the_users_key(workspace, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-the-users-own-key")
    with ScriptedModel() as model:
        config = model.config("claude-cli", programs.claude())
        del config["models"]["providers"]["local"]["apiKey"]
        async with Host(config, workspace=workspace) as host:
            assert (await host.run("go")).text == "ok"
    assert "sk-the-users-own-key" not in str(model.requests[0].headers)


async def test_inspection_reports_the_version_auth_and_models_without_a_turn(workspace):
    with ScriptedModel() as model:
        async with real_host(model, workspace, config={"plugins": {"deny": ["codex"]}}) as host:
            [info] = [info for info in await host.harnesses() if info.id == "claude-cli"]
    assert (info.error, info.auth.state, info.program) == (None, "ready", programs.claude()[0])
    assert info.version.startswith("2.")
    assert any(name.startswith("claude-") for name in info.models)
    assert model.requests == []
