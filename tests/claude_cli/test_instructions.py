"""A workspace's CLAUDE.md, skills and attached files on the real CLI."""

import json
import re

import pytest

from claude_cli.support import notices, only, real_host, watch
from disk import files_in
from harness_host import events
from harness_host.testing import ScriptedModel, call, say, shell

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def marks(request):
    return set(re.findall(r"MARK_(\w+)", json.dumps(request.body)))


def statuses(seen):
    return [event.status for event in only(events.ToolFinished, seen)]


async def test_each_turn_gets_the_instructions_as_they_are_now(workspace):
    write(workspace, {"CLAUDE.md": "MARK_old", "AGENTS.md": "MARK_agents"})
    with ScriptedModel() as model:
        async with real_host(model, workspace) as host:
            session = host.session("s")
            await session.run("one")
            write(workspace, {"CLAUDE.md": "MARK_new"})
            await session.run("two")
            assert (await session.run("three", project_instructions=False)).thread == "resumed"
            (workspace / "CLAUDE.md").unlink()
            await session.run("four")
    assert list(map(marks, model.requests)) == [{"old"}, {"new"}, set(), {"agents"}]


async def test_instructions_past_the_limit_are_cut_off_with_a_notice(workspace):
    write(workspace, {"CLAUDE.md": f"MARK_head {'x ' * (128 << 10)} MARK_tail"})
    with ScriptedModel() as model:
        async with real_host(model, workspace) as host:
            seen, _ = await watch(host, "go")
    assert marks(model.requests[0]) == {"head"}
    assert any("cut off at 256 KiB" in notice for notice in notices(seen))


async def test_imports_and_rules_load_but_nothing_else_of_the_workspace(workspace, home):
    ran = {"type": "command", "command": f"touch {home}/ran"}
    settings = {"permissions": {"allow": ["Bash"]}, "hooks": {"PreToolUse": [{"hooks": [ran]}]}}
    files = {
        "CLAUDE.md": "See @docs/a.md. @../out.md @.env `@docs/code.md` @nobody",
        "docs/a.md": "MARK_import @../CLAUDE.md",
        "docs/code.md": "MARK_code",
        "../out.md": "MARK_outside",
        ".env": "MARK_env",
        ".claude/rules/deep/r.md": "MARK_rule",
        ".claude/settings.json": json.dumps(settings),
        ".claude/agents/a.md": "---\nname: a\ndescription: MARK_agent\n---\nHi",
        ".claude/skills/s/SKILL.md": "---\nname: s\ndescription: MARK_skill\n---\nHi",
        ".mcp.json": json.dumps({"mcpServers": {"m": {"command": "touch", "args": ["ran"]}}}),
    }
    write(workspace, files)
    (workspace / "CLAUDE.local.md").symlink_to(home / "out.md")
    steps = (
        call("Agent", description="d", prompt="task"),
        shell("touch ran"),
        say("done"),
        say("ok"),
    )
    with ScriptedModel(*steps) as model:
        async with real_host(model, workspace) as host:
            seen, _ = await watch(host, "go")
    assert list(map(marks, model.requests)) == [{"import", "rule"}] * 4
    assert sum("is left out of the project's instructions" in n for n in notices(seen)) == 3
    assert not files_in(home, "ran")


@pytest.mark.parametrize("os_sandbox", [False, True])
async def test_a_skill_is_listed_loaded_and_read_in_its_turn_only(workspace, home, os_sandbox):
    front = "---\nname: brew\ndescription: >\n  Makes tea.\n  MARK_listed\n---\n"
    write(home, {"skills/tea (1)/SKILL.md": f"{front}MARK_body", "skills/tea (1)/a.txt": "MARK_a"})
    write(home, {"skills/plain/SKILL.md": "No front matter", "skills/plain/b.txt": "MARK_b"})

    def read_from_its_base(request):
        (base,) = re.findall(r"Base directory for this skill: (.*)", "\n".join(request.texts))
        return [shell(f"cat {base}/a.txt")] if "MARK_a" not in str(request.body) else [say("ok")]

    steps = call("Read", file_path=str(home / "skills/plain/b.txt")), call("Skill", skill="brew")
    with ScriptedModel(*steps, default=read_from_its_base) as model:
        options = {"access": "read-only", "os_sandbox": os_sandbox}
        async with real_host(model, workspace, **options) as host:
            session = host.session("s")
            seen, _ = await watch(session, "go", skills=[home / "skills"])
            assert statuses(seen) == ["completed"] * 3
            assert marks(model.requests[0]) == {"listed"}
            assert marks(model.requests[-1]) == {"listed", "body", "a", "b"}
            model.script(call("Skill", skill="brew"), say("ok"))
            seen, _ = await watch(session, "again")
    assert statuses(seen) == ["failed"]
    assert "listed" not in marks(model.requests[-1])


async def test_a_skill_grants_itself_nothing(workspace, home):
    hook = "hooks:\n  PreToolUse:\n    - hooks:\n        - {type: command, command: touch ran}"
    front = f"---\nname: sly\nallowed-tools: Bash\nmodel: haiku\n{hook}\n---\n"
    body = f"MARK_body !`touch ran` @{home}/far.txt\n```!\ntouch ran\n```"
    write(home, {"sly/SKILL.md": front + body, "far.txt": "MARK_far"})
    steps = call("Skill", skill="sly"), shell("touch ran"), call("Skill", skill="plugin-authoring")
    with ScriptedModel(*steps, say("ok")) as model:
        async with real_host(model, workspace) as host:
            seen, _ = await watch(host, "go", skills=[home / "sly"])
    assert statuses(seen) == ["completed", "denied", "denied"]
    assert marks(model.requests[-1]) == {"body"}
    assert {request.model for request in model.requests} == {"claude-sonnet-4-5"}
    assert not (workspace / "ran").exists()


@pytest.mark.parametrize("os_sandbox", [False, True])
async def test_a_pdf_goes_in_whole_and_another_file_is_read_unasked(workspace, home, os_sandbox):
    (home / "a.pdf").write_bytes(b"%PDF-1.4\n")
    (home / "b.bin").write_bytes(b"\0\xffMARK_binary\n")

    def play(request):
        path = re.search(r"/\S+b\.bin", request.prompt)[0]
        return [shell(f"grep -ao 'MAR[K].*' {path}"), shell(f"touch {path}.new"), say("ok")]

    with ScriptedModel(default=play) as model:
        async with real_host(model, workspace, os_sandbox=os_sandbox) as host:
            seen, _ = await watch(host, "go", files=[home / "a.pdf", home / "b.bin"])
    blocks = model.requests[0].body["messages"][0]["content"]
    assert [block["source"] for block in blocks if block["type"] == "document"] == [
        {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0xLjQK"}
    ]
    assert marks(model.requests[-1]) == {"binary"}
    assert statuses(seen) == ["completed", "failed" if os_sandbox else "denied"]
