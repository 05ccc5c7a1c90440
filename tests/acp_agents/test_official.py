"""The official ACP adapters for Codex and Claude, against a scripted model."""

import json
import subprocess

import pytest

from acp_agents.real import claude_acp_config, codex_acp_config
from acp_agents.schema import check_recording
from acp_agents.support import only, watch
from disk import files_with
from harness_host import Host
from harness_host.testing import (
    Gate,
    call,
    fail,
    patch,
    question,
    say,
    shell,
    usage,
    wait,
)
from processes import wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.natives, pytest.mark.timeout(300)]

CONFIGS = {"codex": lambda model: codex_acp_config(model, "gpt-5.5"), "claude": claude_acp_config}
both = pytest.mark.parametrize("agent", CONFIGS)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def open_host(agent, model, home, workspace):
    """Makes hosts, and afterwards checks all that they sent against the schema."""
    recordings = []

    def open_host(config=None, **options):
        recordings.append(home / f"wire-{len(recordings)}.jsonl")
        config = CONFIGS[agent](model) | (config or {})
        return Host(config, workspace=workspace, record=recordings[-1], **options)

    yield open_host
    assert all(map(check_recording, recordings))


@pytest.mark.parametrize("agent", ["claude"])
async def test_the_cost_is_that_of_the_turn_alone(open_host, model):
    model.script(usage(90_000, 10), say("One"), say("Two"))
    costs = []
    for _ in range(2):
        async with open_host() as host:
            costs.append((await host.session("s").run("Go")).usage.cost_usd)
    assert 0 < costs[1] < costs[0] / 10


@both
async def test_nothing_is_written_unasked_under_read_only(open_host, model, home, workspace):
    async def write(host, name, access):
        model.script(shell(f"touch {name}"), patch(f"{workspace}/{name}.txt", "x\n"), say("Done"))
        assert (await host.session("s").run("Write", access=access)).text == "Done"

    (home / ".claude").mkdir()
    allowed = {"permissions": {"allow": ["Bash", "Edit", "Write"]}}
    (home / ".claude/settings.json").write_text(json.dumps(allowed))
    async with open_host() as host:
        await write(host, "first", "read-only")
        await write(host, "free", "full")
        await write(host, "later", "read-only")
        await write(host, "free", "full")
    async with open_host() as host:
        await write(host, "resumed", "read-only")
    assert sorted(path.name for path in workspace.glob("[!.]*")) == ["free", "free.txt"]


@pytest.mark.parametrize("agent", ["codex"])
async def test_codex_writes_unasked_only_in_its_workspace(open_host, model, home, workspace):
    model.script(shell("touch inside"), shell(f"touch {home}/outside"), say("Done"))
    async with open_host(access="workspace-write") as host:
        assert only(await watch(host), "notice") == []
    assert ((workspace / "inside").exists(), (home / "outside").exists()) == (True, False)


@pytest.mark.parametrize("agent", ["claude"])
async def test_claude_makes_no_worktree_unasked(open_host, model, workspace):
    commit = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m first"
    subprocess.run(f"git init -q && {commit}", shell=True, check=True, cwd=workspace)
    model.script(call("EnterWorktree", name="mine"), say("Done"))
    async with open_host() as host:
        assert [event.status for event in only(await watch(host), "tool_finished")] == ["denied"]
    assert not (workspace / ".claude/worktrees").exists()


@both
async def test_the_model_has_no_tool_that_starts_a_later_turn(open_host, model):
    async with open_host(access="full") as host:
        await host.run("Hi")
    tools = model.requests[0].tools
    assert tools.keys() & {"exec_command", "Bash"}
    assert not tools.keys() & {"create_goal", "CronCreate", "Monitor", "ScheduleWakeup"}
    assert "run_in_background" not in str(tools)


@both
async def test_a_rule_against_commands_holds_for_one_that_only_reads(open_host, model, workspace):
    (workspace / "notes").write_text("PRIVATE")
    model.script(say("Hello"), shell("cat notes"), say("Done"))
    async with open_host() as host:
        await host.session("s").run("Hi")
    async with open_host({"tools": {"deny": ["exec"]}}) as host:
        result = await host.session("s").run("Read")
    assert (result.text, result.thread) == ("Done", "resumed")
    assert "PRIVATE" not in str(model.requests[-1].tool_results)


@both
async def test_a_command_keeps_its_output_and_exit_code(open_host, model):
    model.script(shell("echo one; echo two; exit 3"), shell("echo fine; true"), say("Done"))
    async with open_host(access="full") as host:
        failed, fine = only(await watch(host), "tool_finished")
    assert (failed.name, failed.status, failed.exit_code) == ("exec", "failed", 3)
    assert failed.output.strip().endswith("one\ntwo")
    assert (fine.status, fine.exit_code, fine.output.strip()) == ("completed", 0, "fine")


@both
async def test_a_failure_of_the_provider_is_never_an_answer(open_host, model):
    overflow = "prompt is too long: 300000 tokens > 200000 maximum"
    failures = [
        (fail(400), "model"),
        (fail(402), "usage_limit"),
        (fail(403), "auth"),
        (fail(429, retry_after=0.01), "rate_limit"),
        (fail(500), "overloaded"),
        (fail(503), "overloaded"),
        (fail(400, "context_length_exceeded", message=overflow), "context_overflow"),
    ]
    results = []
    async with open_host() as host:
        for step, _ in failures:
            model.script(default=step)
            results.append((await watch(host.session("s")))[-1].result)
        transcript = await host.session("s").transcript()
    assert [(r.error and r.error.kind, r.text) for r in results] == [(k, "") for _, k in failures]
    assert "scripted 400" in results[0].error.message
    assert {entry.role for entry in transcript} == {"user"}


@both
@pytest.mark.parametrize("then", [[], [shell("touch made", approval="Why")]], ids=["", "denial"])
async def test_a_steer_reaches_the_model_in_the_same_turn(open_host, model, then):
    model.script(wait(gate := Gate()), *then or [say("First")], default=say("Steered"))
    async with open_host() as host:
        turn = await host.session("s").start("Begin")
        await wait_until(lambda: model.requests)
        assert await turn.steer("Make it teal")
        gate.open()
        assert (await turn.wait()).text == "Steered"
    assert "\n".join(model.requests[-1].texts).count("Make it teal") == 1


@pytest.mark.parametrize("agent", ["claude"])
async def test_a_question_reaches_the_person_and_takes_free_text(open_host, model):
    asked = []

    async def ask(request):
        asked.extend(request.questions)
        return "Teal"

    model.script(question("Which colour?", "Red", "Blue"), say("Done"))
    async with open_host(ask=ask) as host:
        await host.run("Ask")
    [only_one] = asked
    assert (only_one.question, only_one.is_other) == ("Which colour?", True)
    assert [option.label for option in only_one.options] == ["Red", "Blue"]
    assert "Teal" in model.requests[-1].tool_results[0]


@both
async def test_instructions_can_be_changed_and_withdrawn(open_host, model):
    async with open_host() as host:
        for instructions in ("Be brief.", "Be kind.", "Be kind.", ""):
            result = await host.session("s").run("Hi", instructions=instructions)
    assert result.thread == "resumed"
    first, changed, same, withdrawn = model.requests
    assert ("Be brief." in first.instructions, first.prompt, same.prompt) == (True, "Hi", "Hi")
    assert "Be kind." in changed.prompt
    assert "no longer apply" in withdrawn.prompt


@both
async def test_the_thinking_level_max_reaches_the_provider(open_host, model, agent):
    name, key = ("gpt-6-sol", "reasoning") if agent == "codex" else ("opus", "output_config")
    async with open_host() as host:
        await host.run("Think", model=f"local/{name}", thinking="max")
    assert model.requests[-1].body[key]["effort"] == "max"


@both
async def test_a_delete_erases_the_conversation_from_the_agents_files(open_host, home, agent):
    def holding():
        files = files_with("periwinkle", home / f".{agent}")
        return [path.name for path in files if path.suffix == ".jsonl"]

    async with open_host() as host:
        await host.session("s").run("I like periwinkle")
        await wait_until(holding)
        await host.session("s").delete()
    assert holding() == []


@pytest.mark.parametrize("agent", ["claude"])
async def test_a_variable_that_chooses_the_account_is_named_if_dropped(open_host, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_USE_BEDROCK", "1")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-made-up")
    async with open_host() as host:
        [notice] = only(await watch(host), "notice")
    assert "is not given CLAUDE_CODE_USE_BEDROCK from" in notice.message
