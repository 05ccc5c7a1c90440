"""What a turn gives its model and its commands: project instructions, `env`, skills and files."""

import json
import re
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from codex.own_home import own_home  # noqa: F401
from codex.support import ON_EACH_RELEASE, ON_ONE_RELEASE, answering, output_of
from disk import files_with
from harness_host.testing import Gate, call, say, shell, wait
from harness_protocol.errors import ConfigError, SelectionError

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def last_request(model):
    return json.dumps(model.requests[-1].body)


@pytest.fixture
def skills(home):
    (folder := home / "skills" / "greet").mkdir(parents=True)
    (folder / "SKILL.md").write_text(
        "---\nname: greet\ndescription: >\n  How sailors\n  say hello\nlicense: x\n---\nSay ahoy.\n"
    )
    return folder.parent


@pytest.mark.parametrize("os_sandbox", [False, True])
async def test_the_projects_instructions_follow_each_turn(open_host, model, workspace, os_sandbox):
    async def told(**options):
        await session.run(f"turn {len(model.requests)}", **options)
        return [rule for rule in ("Rule one", "Rule two") if rule in last_request(model)]

    (workspace / "AGENTS.md").write_text("Rule one")
    async with open_host(os_sandbox=os_sandbox) as host:
        session = host.session("s")
        assert await told() == ["Rule one"]
        assert await told(project_instructions=False) == []
        assert await told() == ["Rule one"]
        (workspace / "AGENTS.md").write_text("Rule two")
        assert "Rule two" in await told()
    assert "turn 0" in model.requests[-1].texts


@ON_EACH_RELEASE
async def test_a_sealed_turn_has_the_projects_documents_and_no_other_file(
    open_host, model, workspace, home
):
    (inner := workspace / "a" / "b").mkdir(parents=True)
    subprocess.run(["git", "init", "-q", workspace], check=True)
    (home / "AGENTS.md").write_text("Rule from above")
    (workspace / "CLAUDE.md").write_text("Rule one")
    (workspace / "AGENTS.md").symlink_to("CLAUDE.md")
    (inner.parent / "AGENTS.md").symlink_to("/proc/self/environ")
    (inner / "AGENTS.md").write_text("Rule replaced")
    (inner / "AGENTS.override.md").write_text("Rule two")
    async with open_host(access="workspace-write", os_sandbox=True) as host:
        await host.run("go", workspace=inner)
    assert re.findall(r"Rule \w+|PATH=", last_request(model)) == ["Rule one", "Rule two"]
    assert list(inner.glob(".*")) == []


async def test_env_is_for_one_turn_of_one_session(open_host, model, home, workspace):
    value, gate = 'it\'s "$HOME" `id`\nsecret-4711\\', Gate()
    env = {"WORD": value, "LANG": "en_GB", "MY_API_KEY": "mine"}
    async with open_host(access="workspace-write") as host:
        session = host.session("s")
        await session.run("first")
        model.script(wait(gate), shell('printf %s "$WORD|$LANG|$MY_API_KEY" > seen'))
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: session.run("second", env=env))
            await gate.reached()
            assert "<>" in await output_of(host.session("other"), model, 'echo "<$WORD>"')
            gate.open()
        assert "<>" in await output_of(session, model, 'echo "<$WORD>"')
    assert (workspace / "seen").read_text() == f"{value}|en_GB|mine"
    assert files_with("secret-4711", home / "state") == []


@ON_EACH_RELEASE
async def test_env_does_not_reach_what_builds_the_sandbox(open_host, model, home):
    (folder := home / "bin").mkdir()
    (folder / "bwrap").write_text(f'#!/bin/sh\n: > {home}/ran\nexec /usr/bin/bwrap "$@"\n')
    (folder / "bwrap").chmod(0o755)
    env = {"PATH": f"{folder}:/usr/bin:/bin", "TMPDIR": str(home), "LD_DEBUG": "files"}
    env |= {"LD_DEBUG_OUTPUT": f"{home}/ran", "OPENAI_BASE_URL": "http://127.0.0.1:9"}
    async with open_host(access="workspace-write") as host:
        shown = await output_of(host, model, f'echo "<$PATH $TMPDIR>"; : > {home}/ran', env=env)
    assert f"<{env['PATH']} {home}>" in shown
    assert list(home.glob("ran*")) == []


@ON_ONE_RELEASE
async def test_without_bash_a_variable_of_the_launcher_is_refused(open_host, model, monkeypatch):
    monkeypatch.setattr("harness_codex._turn_env._login_shell", lambda: "/bin/zsh")
    async with open_host() as host:
        assert "<a>" in await output_of(host, model, 'echo "<$WORD>"', env={"WORD": "a"})
        with pytest.raises(SelectionError, match=r"LD_PRELOAD.*zsh"):
            await host.run("go", env={"LD_PRELOAD": "a.so"})


@ON_EACH_RELEASE
async def test_env_passes_the_users_list_of_variables(own, model, release):
    own.log_in()
    policies = ['include_only = ["PATH"]', 'filters = { PATH = "include" }']
    async with own.host() as host:
        for policy in policies[: 1 if release == "0.125.0" else 2]:
            own.configure(f"[shell_environment_policy]\n{policy}")
            shown = await output_of(host, model, 'echo "<$word $TERM>"', env={"word": "a"})
            assert "<a " in shown


async def test_a_skill_is_told_to_one_turn_of_one_session(open_host, model, skills):
    async with open_host(access="read-only") as host:
        session = host.session("s")
        await session.run("first")
        shown = await output_of(session, model, f"cat {skills}/*/SKILL.md", skills=[skills])
        assert '"description": "How sailors say hello"' in model.requests[-2].instructions
        assert f"{skills}/greet/SKILL.md" in model.requests[-2].instructions
        assert "Say ahoy." in shown
        assert (await session.run("again", skills=[skills])).thread == "resumed"
        for later in (host.session("other"), session):
            await later.run("last")
            assert "sailors" not in model.requests[-1].instructions
    assert "first" in model.requests[-1].texts


@ON_ONE_RELEASE
async def test_skills_need_the_shell(open_host, skills):
    async with open_host(config={"tools": {"deny": ["exec"]}}) as host:
        with pytest.raises(SelectionError, match="denies exec"):
            await host.run("go", skills=[skills])


@ON_EACH_RELEASE
async def test_a_file_can_be_read_under_a_profile_that_omits_it(
    own, model, home, skills, release, codex_command
):
    (home / "a.pdf").write_bytes(b"%PDF-1.4 \xff the total is 42")
    program = codex_command[0].partition("/node_modules")[0].removesuffix("/bin/codex")
    own.log_in()
    own.configure(
        'default_permissions = "mine"\n[permissions.mine.filesystem]\n'
        f'":minimal" = "read"\n"{program}" = "read"\n"{home}/workspace" = "read"'
    )

    def reply(request):
        path = next(word for word in request.prompt.split() if "-a.pdf" in word)
        return [shell(f"cat {path} {skills}/*/* {home}/a.pdf; echo $WORD"), say("done")]

    model.script(default=reply)
    async with own.host(access="read-only", os_sandbox=True, env={"WORD": "given"}) as host:
        await host.run("read it", files=[home / "a.pdf"], skills=[skills])
    (shown,) = model.requests[-1].tool_results
    assert shown.count("the total is 42") == 1
    assert "Say ahoy." in shown
    assert "given" in shown


@ON_EACH_RELEASE
async def test_the_harnesss_config_reaches_codex(open_host, model, home):
    (secret := home / "secret.txt").write_text("of the user")
    config = {
        "model_verbosity": "high",
        "developer_instructions": "Be brief.",
        "shell_environment_policy": {"set": {"WORD": "set"}, "exclude": ["LANG*", "HOME"]},
        "default_permissions": "mine",
        "permissions.mine.filesystem": {":root": "read", str(secret): "none"},
    }
    async with open_host(harness={"config": config}, instructions="Be kind.") as host:
        shown = await output_of(host, model, f'cat {secret}; echo "<$WORD $RUST_LOG>"')
    assert "<set >" in shown
    assert "of the user" not in shown
    assert model.requests[-1].body["text"]["verbosity"] == "high"
    assert "Be brief.\n\nBe kind." in model.requests[-1].instructions


@ON_EACH_RELEASE
async def test_an_mcp_server_of_the_config_works_in_a_sealed_turn_and_is_not_recorded(
    open_host, model, home
):
    script = str(Path(__file__).with_name("booking_server.py"))
    server = {"command": sys.executable, "args": [script], "env": {"PIN": "pin-4711"}}
    model.script(call("book"), say("done"))
    options = {"approve": answering(True), "ask": answering({"seats": "2"}), "record": home / "r"}
    async with open_host(harness={"config": {"mcp_servers.booking": server}}, **options) as host:
        options = {"os_sandbox": True, "env": {"WORD": "word-4711"}, "max_tool_calls": 1}
        await host.run("go", model="local/plain", **options)
    assert '"accept' in model.requests[-1].tool_results[-1]
    assert "mcp_servers.booking" in (recorded := (home / "r").read_text())
    assert not re.search("(pin|word)-4711", recorded)


@ON_ONE_RELEASE
@pytest.mark.parametrize(
    ("config", "key", "options"),
    [
        ({"sandbox_mode": "danger-full-access"}, "sandbox_mode", {}),
        ({"default_permissions": ":danger-full-access"}, "default_permissions", {}),
        ({"model_providers": {"x": {"base_url": "a"}}}, "model_providers.x.base_url", {}),
        ({"features": {"goals": True}}, "features.goals", {}),
        ({"features": 1}, "features", {}),
        ({"features.hooks": False}, "features.hooks", {"max_tool_calls": 1}),
        ({"project_doc_max_bytes": 0}, "project_doc_max_bytes", {}),
        ({"notify": [None]}, "notify.0", {}),
    ],
)
async def test_a_setting_that_is_the_hosts_is_a_config_error(
    open_host, model, config, key, options
):
    async with open_host(harness={"config": config}) as host:
        with pytest.raises(ConfigError, match=rf"harnesses\.codex\.config( cannot set |\.){key}\b"):
            await host.run("go", **options)
    assert model.requests == []
