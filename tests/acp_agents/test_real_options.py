"""A turn's options, by their effect on the four real agents."""

import base64
import json
import re

import pytest

from acp_agents.real import claude_acp_config, codex_acp_config, gemini_config, opencode_config
from acp_agents.schema import check_recording
from acp_agents.support import only, watch
from disk import files_with
from harness_host import Host, Media, errors, tool
from harness_host.testing import call, fail, patch, say, shell

pytestmark = [pytest.mark.anyio, pytest.mark.natives, pytest.mark.timeout(300)]

CONFIGS = {
    "codex": lambda model: codex_acp_config(model, "gpt-5.5"),
    "claude": claude_acp_config,
    "opencode": opencode_config,
    "gemini": gemini_config,
}
READS = {
    "codex": lambda path: shell(f"cat {path}"),
    "claude": lambda path: call("Read", file_path=str(path)),
    "opencode": lambda path: call("read", filePath=str(path)),
    "gemini": lambda path: call("read_file", file_path=str(path)),
}
OWN_FILES = {"codex": "AGENTS", "claude": "CLAUDE", "opencode": "AGENTS", "gemini": "GEMINI"}
PDF = Media(b"%PDF-1.4\n\xff\x00 quince\n%%EOF\n", "application/pdf", "a report.pdf")
OAUTH = {"accessToken": "sk-own-4", "expiresAt": 10**13, "scopes": ["user:inference"]}
every = pytest.mark.parametrize("agent", CONFIGS)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def config(agent, model):
    return CONFIGS[agent](model)


@pytest.fixture
async def host(config, home, workspace):
    async with Host(config, workspace=workspace) as host:
        yield host


def sent(request):
    return json.dumps(request.body)


def keys_of(request):
    return re.findall(r"sk-[\w-]+", str(request.headers))


@every
async def test_folders_files_and_skills_last_one_turn(agent, config, model, home, workspace):
    (skill := home / "skills/pickling").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: pickling\ndescription: Gherkins.\n---\nUse dill.\n")
    (extra := home / "extra").mkdir()
    for name in set(OWN_FILES.values()):
        (workspace / f"{name}.md").write_text(f"The word of {name}.")
    asked = []

    def approve(request):
        asked.append(request.tool)
        return True

    def reply(request):
        [notes] = set(re.findall(r"/\S+-notes\.txt", "\n".join(request.texts)))
        reads = map(READS[agent], (skill / "SKILL.md", notes))
        return [*reads, patch(str(extra / "made"), "x\n"), say("Done")]

    model.script(default=reply)
    files = [PDF, Media(b"Buy salt.", "text/plain", "notes.txt")]
    options = {"workspace": workspace, "access": "workspace-write", "record": home / "wire.jsonl"}
    async with Host(config, **options) as host:
        session = host.session("s")
        await session.run(
            "Go", skills=[skill.parent], files=files, writable=[extra], approve=approve
        )
        first, last = model.requests[0], model.requests[-1]
        assert re.findall(r"The word of (\w+)", sent(first)) == [OWN_FILES[agent]]
        assert "Gherkins" in sent(first)
        assert (base64.b64encode(PDF.data).decode() in sent(first)) == (agent != "codex")
        assert "Use dill." in last.tool_results[0]
        assert "Buy salt." in last.tool_results[1]
        # Only Codex writes in its workspace unasked.
        assert asked == ([] if agent == "codex" else ["apply_patch"])
        assert (extra / "made").exists()

        model.script(patch(str(extra / "later"), "x\n"), say("Done"))
        await session.run("Again")
    assert not (extra / "later").exists()
    assert "These skills" not in sent(model.requests[-1])
    assert check_recording(options["record"])


@every
async def test_variables_are_for_one_turns_commands_alone(agent, host, model, home, workspace):
    env = {
        "TENANT": 'it\'s "$HOME" `and`\nmarmalade',
        "NODE_OPTIONS": "--no-such-option",
        "ANTHROPIC_BASE_URL": "not a URL",
        "PATH": f"{home}:/usr/bin:/bin",
    }
    show = "printenv TENANT NODE_OPTIONS ANTHROPIC_BASE_URL PATH"
    model.script(shell(f"{show} > one"), say("Done"), shell(f"{show} > two"), say("Done"))
    await host.session("s").run("Go", env=env, access="full")
    assert (workspace / "one").read_text() == "".join(f"{value}\n" for value in env.values())
    assert files_with("marmalade", home) == [workspace / "one"]
    await host.session("s").run("Again", access="full", network=True)
    assert not [value for value in env.values() if value in (workspace / "two").read_text()]


@pytest.mark.parametrize("agent", ["codex", "claude", "opencode"])
async def test_a_turns_key_outranks_every_login_of_the_agent(agent, host, model, home):
    logins = {
        ".claude/settings.json": {"env": {"ANTHROPIC_API_KEY": "sk-own-1"}},
        ".claude/.credentials.json": {"claudeAiOauth": OAUTH},
        ".local/share/opencode/auth.json": {"local": {"type": "api", "key": "sk-own-2"}},
        ".codex/auth.json": {"OPENAI_API_KEY": "sk-own-3"},
    }
    for name, login in logins.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(json.dumps(login))

    def keys():
        requests = [*model.requests, *model.side_requests]
        model.requests.clear(), model.side_requests.clear()
        return {key for each in requests for key in keys_of(each)}

    model.script(shell("env"), say("Done"))
    session = host.session("s")
    await session.run("I like plums", credentials=lambda turn: "sk-tenant-a", access="full")
    assert "sk-tenant" not in model.requests[-1].tool_results[0]
    assert keys() == {"sk-tenant-a"}

    await session.run("On the agent's own key")
    assert "I like plums" in sent(model.requests[0])
    assert not any("tenant" in key for key in keys())

    model.script(default=fail(401))
    with pytest.raises(errors.AuthError):
        await session.run("Again", credentials=lambda turn: "sk-tenant-b")
    assert "I like plums" in sent(model.requests[0])
    assert {key for r in model.requests for key in keys_of(r)} == {"sk-tenant-b"}
    assert files_with("sk-tenant", home) == []


@pytest.mark.parametrize("agent", ["codex", "claude"])
async def test_project_instructions_can_change_between_turns(agent, host, model, workspace):
    (workspace / f"{OWN_FILES[agent]}.md").write_text("Answer in couplets.")
    for wanted in (True, False, True):
        await host.session("s").run(f"Turn {wanted}", project_instructions=wanted)
        assert ("in couplets" in sent(model.requests[-1])) == wanted
    assert "Turn False" in sent(model.requests[-1])


@pytest.mark.parametrize("agent", ["codex", "opencode"])
async def test_a_budget_takes_away_subagents_that_would_go_uncounted(agent, host, model, workspace):
    model.script(*(shell(f"touch {name}", approval="It writes") for name in "abc"))
    name = "local/gpt-6-sol" if agent == "codex" else None
    with pytest.raises(errors.BudgetError):
        await host.run("Go", max_tool_calls=2, access="full", model=name)
    assert sorted(path.name for path in workspace.iterdir()) == ["a", "b"]
    assert not {"task", "spawn_agent"} & model.requests[0].tools.keys()


@pytest.mark.parametrize("agent", ["claude"])
async def test_a_subagents_calls_are_named_and_counted(host, model, workspace):
    @tool
    def lookup() -> str:
        """Look it up."""
        return "found"

    steps = [shell("touch a"), call("lookup"), shell("touch b")]
    model.script(call("Agent", description="Help", prompt="Help"), *steps)
    seen = await watch(host, max_tool_calls=3, access="full", tools=[lookup])
    assert seen[-1].result.error.kind == "budget"
    parent, *inner = only(seen, "tool_started")
    assert (parent.subagent, {event.subagent for event in inner}) == (None, {parent.item_id})
    assert [path.name for path in workspace.iterdir()] == ["a"]


@pytest.mark.parametrize(
    ("agent", "refused"),
    [
        ("codex", [{"network": True}]),
        ("opencode", [{"project_instructions": False}]),
        (
            "gemini",
            [
                {"project_instructions": False},
                {"max_tool_calls": 5},
                {"credentials": lambda turn: "sk-tenant-a"},
            ],
        ),
    ],
)
async def test_what_an_agent_cannot_honour_never_reaches_its_model(host, model, refused):
    for option in refused:
        with pytest.raises(errors.SelectionError, match=next(iter(option))):
            await host.run("Go", **option)
    assert model.requests == []
