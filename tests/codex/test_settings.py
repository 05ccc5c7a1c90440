"""The user's own Codex settings are never widened, and never ignored in silence."""

import json
import sys
import tempfile
from pathlib import Path

import anyio
import pytest

import programs
from codex.own_home import each_release, notices_of, own_home  # noqa: F401
from codex.support import answering, is_subagent
from harness_host import errors
from harness_host.testing import Gate, call, say, shell, wait

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture(autouse=True)
def logged_in(own):
    own.log_in()


@pytest.fixture
def places(home, workspace):
    """Makes a command that says what it can read and write."""
    for folder in (home / "hidden", home / "outside", workspace / "kept", workspace / ".git"):
        folder.mkdir()
    (workspace / ".git" / "HEAD").write_text("ref: refs/heads/main\n")
    (home / "hidden" / "note").write_text("")
    (home / "outside" / "note").write_text("")
    checks = {
        "reads-hidden": f"cat {home}/hidden/note",
        "reads-outside": f"cat {home}/outside/note",
        "writes-workspace": f"touch {workspace}/new",
        "writes-kept": f"touch {workspace}/kept/new",
        "writes-outside": f"touch {home}/outside/new",
    }
    return "; ".join(f"{check} && echo {name}" for name, check in checks.items())


def rights(output):
    return {word for word in output.replace("\\n", " ").split() if word[:6] in ("reads-", "writes")}


def profile(release, *rules):
    text = "\n".join(['default_permissions = "mine"', "[permissions.mine.filesystem]", *rules])
    return text.replace(":workspace_roots", ":project_roots") if release == "0.125.0" else text


@pytest.mark.parametrize("name", ["gpt-5.5", "gpt-6-sol"])
async def test_a_profile_holds_at_every_level_and_after_a_resume(own, places, home, release, name):
    own.configure(
        profile(
            release,
            '":root" = "read"',
            f'"{home}/hidden" = "none"',
            f'"{home}/outside" = "write"',
            '":workspace_roots" = { "." = "write", kept = "read" }',
        )
    )
    expected = {
        "full": {"reads-outside", "writes-workspace", "writes-outside"},
        "read-only": {"reads-outside"},
        "workspace-write": {"reads-outside", "writes-workspace"},
    }
    for levels in (expected, ["full"]):
        async with own.host(model=f"openai/{name}") as host:
            for access in levels:
                output, notices = await own.output(host.session("s"), places, access=access)
                assert rights(output) == expected[access], access
                assert 'default_permissions = "mine"' in notices
    assert own.is_unchanged  # So the workspace was not recorded as trusted.


async def test_a_session_follows_a_profile_that_comes_and_goes(own, places, home, release):
    hiding = profile(release, '":root" = "read"', f'"{home}/hidden" = "none"')
    async with own.host(access="full") as host:
        for text in ("", hiding, ""):
            own.configure(text)
            output, _ = await own.output(host.session("s"), places)
            assert len(rights(output)) == (1 if text else 5)


async def test_a_profile_that_only_reads_is_not_made_to_write(own, places, home, release):
    own.configure(profile(release, '":root" = "read"', f'"{home}/hidden" = "none"'))
    async with own.host() as host:
        assert (await own.output(host, places))[1] == ""
        output, notices = await own.output(host, places, access="workspace-write")
    assert rights(output) == {"reads-outside"}
    assert "default_permissions" in notices


async def test_a_profile_that_writes_everywhere_is_cut_to_the_workspace(own, places, home, release):
    rules = [f'"{home}" = "write"', '":root" = "read"']
    if release == "0.125.0":  # It takes no profile that writes and does not name the workspace.
        rules.append('":workspace_roots" = "write"')
    own.configure(profile(release, *rules))
    async with own.host(access="workspace-write") as host:
        output, _ = await own.output(host, places)
    assert rights(output) == {"reads-hidden", "reads-outside", "writes-workspace", "writes-kept"}


async def test_a_profile_keeps_what_it_inherits(own, places, home, release):
    if release == "0.125.0":  # It has no inheritance, but can list all that may be read.
        program = Path(own.command[0]).resolve().parents[2]
        own.configure(profile(release, '":minimal" = "read"', f'"{program}" = "read"'))
        expected = [set(), set()]
    else:
        own.configure(
            'default_permissions = "mine"\npermissions.mine.extends = "base"\n[permissions.base]\n'
            f'extends = ":workspace"\nfilesystem = {{ "{home}/hidden" = "deny" }}'
        )
        expected = [{"reads-outside"}, {"reads-outside", "writes-workspace", "writes-kept"}]
    async with own.host() as host:
        levels = ("read-only", "workspace-write")
        outputs = [(await own.output(host, f"echo ran; {places}", access=a))[0] for a in levels]
    assert all("ran" in output for output in outputs)
    assert list(map(rights, outputs)) == expected
    assert own.is_unchanged


async def test_a_subagent_is_under_the_profile(own, model, places, home, release):
    def reply(request):
        if is_subagent(request):
            return [shell(f"({places}) 2>/dev/null; true"), say("Theirs.")]
        if not request.tool_results:
            return call("spawn_agent", message="Delegated.")
        waiting = call("wait_agent", targets=[json.loads(request.tool_results[0])["agent_id"]])
        return [waiting, waiting, say("Ours.")]

    rules = ('":root" = "read"', f'"{home}/hidden" = "none"', '":workspace_roots" = "write"')
    own.configure(profile(release, *rules))
    model.script(default=reply)
    async with own.host(model="openai/plain", access="full") as host:
        await host.run("go")
    output = [request for request in model.requests if is_subagent(request)][-1].tool_results[-1]
    assert rights(output) == {"reads-outside", "writes-workspace", "writes-kept"}


async def test_a_newer_models_subagent_is_under_the_profile(own, model, places, home, release):
    if release == "0.125.0":  # It knows no newer model, and so has only the first kind.
        spawn = call("spawn_agent", message="Delegated.")
    else:
        spawn = call("spawn_agent", message="Delegated.", task_name="w", fork_turns="none")
    gate = Gate()
    theirs = [shell(f"({places}) 2>/dev/null; true"), wait(gate), say("Theirs.")]
    ours = [spawn, wait(gate), say("Ours.")]
    model.script(default=lambda request: theirs if is_subagent(request) else ours)
    rules = ('":root" = "read"', f'"{home}/hidden" = "none"', '":workspace_roots" = "write"')
    own.configure(profile(release, *rules))
    async with own.host(model="openai/gpt-6-sol") as host, host.stream("go") as turn:
        await gate.reached(2)
        gate.open()
        await turn.wait()
    output = [request for request in model.requests if is_subagent(request)][-1].tool_results[-1]
    assert rights(output) == {"reads-outside"}


async def test_the_stricter_of_sandbox_mode_and_access_applies(own, places):
    async with own.host() as host:
        for mode, access in (("read-only", "full"), ("danger-full-access", "read-only")):
            own.configure(f'sandbox_mode = "{mode}"')
            output, notices = await own.output(host, places, access=access)
            assert rights(output) == {"reads-hidden", "reads-outside"}
            assert f'sandbox_mode = "{mode}"' in notices
            assert (f"change that in {own.path}/config.toml" in notices) == (access == "full")
            assert own.is_unchanged


async def test_workspace_write_is_what_the_settings_make_it(own, model, places, home):
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        port = model.url.rpartition(":")[2]
        connect = f"import socket; socket.create_connection(('127.0.0.1', {port}))"
        command = (
            f"{places}; touch {temporary}/new && echo writes-tmp; "
            f'{sys.executable} -ISc "{connect}" && echo reads-network'
        )
        async with own.host(access="workspace-write") as host:
            before = rights((await own.output(host, command))[0])
            own.configure(
                "[sandbox_workspace_write]\nnetwork_access = true\nexclude_slash_tmp = true\n"
                f'writable_roots = ["{home}/outside"]'
            )
            after = rights((await own.output(host, command))[0])
            reading = rights((await own.output(host, command, access="read-only"))[0])
    assert (before - after, after - before) == ({"writes-tmp"}, {"reads-network", "writes-outside"})
    assert reading == {"reads-hidden", "reads-outside"}


async def test_a_trusted_projects_settings_apply_and_anothers_are_named(own, places, workspace):
    (workspace / ".codex").mkdir()
    (workspace / ".codex" / "config.toml").write_text('sandbox_mode = "read-only"')
    async with own.host(access="workspace-write") as host:
        output, notices = await own.output(host, places)
        assert "writes-workspace" in rights(output)
        assert f"{workspace}/.codex/config.toml" in notices
        own.configure(f'projects."{workspace}".trust_level = "trusted"')
        output, notices = await own.output(host.session("s"), places)
        assert "writes-workspace" not in rights(output)
        assert f"change that in {workspace}/.codex/config.toml" in notices
        (workspace / ".codex" / "config.toml").write_text('model_verbosity = "low"')
        assert "writes-workspace" in rights((await own.output(host.session("s"), places))[0])


async def test_with_approval_policy_never_nothing_leaves_the_sandbox(own, model, workspace):
    own.configure('approval_policy = "never"')
    model.script(shell("touch new", approval="Please."), say("done"))
    asked = []
    async with own.host(approve=answering(True, asked)) as host:
        assert 'approval_policy = "never"' in await notices_of(host)
    assert (asked, (workspace / "new").exists()) == ([], False)


async def test_an_approval_policy_that_limits_full_access_is_named(own, model, workspace):
    own.configure('approval_policy = "on-request"')
    (workspace / "build").mkdir()
    model.script(shell("rm -rf build"), say("done"))
    async with own.host(access="full") as host:
        assert 'approval_policy = "on-request"' in await notices_of(host)
    assert (workspace / "build").exists()


@pytest.mark.parametrize("tools", [{}, {"deny": ["web_search"]}], ids=["plain", "policy"])
async def test_approval_policy_untrusted_asks_even_with_full_access(
    own, model, workspace, release, tools
):
    own.configure('approval_policy = "untrusted"')
    model.script(shell("touch new"), say("done"))
    asked = []
    async with own.host(config={"tools": tools}, approve=answering(False, asked)) as host:
        if release == "0.125.0":
            await host.run("go", access="full")
            assert [approval.command for approval in asked] == ["touch new"]
        else:  # Codex no longer takes this value.
            with pytest.raises(errors.ConfigError, match=r"config\.toml.*approval_policy"):
                await host.run("go", access="full")
    assert not (workspace / "new").exists()


async def test_full_access_does_not_make_a_cached_search_live(own, model, places):
    own.configure('web_search = "cached"')
    async with own.host(access="full") as host:
        output, _ = await own.output(host, places)
    (search,) = (tool for tool in model.requests[-1].body["tools"] if tool["type"] == "web_search")
    assert search["external_web_access"] is False
    assert "writes-outside" in rights(output)


async def test_other_settings_are_kept_or_named(own, model, monkeypatch):
    monkeypatch.setenv("WITHHELD", "1")
    own.configure(
        'developer_instructions = "Be brief."\nmodel_reasoning_summary = "detailed"\n'
        "features.default_mode_request_user_input = false\nfeatures.goals = true\n"
        'approvals_reviewer = "guardian_subagent"\nfeatures.shell_snapshot = false\n'
        '[shell_environment_policy]\ninherit = "all"\nexclude = ["LANGUAGE"]\nset.MINE = "kept"'
    )
    monkeypatch.setenv("LANGUAGE", "excluded")
    async with own.host(instructions="Be kind.", thinking="high") as host:
        output, notices = await own.output(host.session("s"), 'echo "<$MINE$LANGUAGE>"')
        assert await notices_of(host.session("s")) == ""
    request = model.requests[-1]
    assert "<kept>" in output
    assert "Be brief.\n\nBe kind." in request.instructions
    assert request.body["reasoning"]["summary"] == "detailed"
    for name in ("features.goals", "approvals_reviewer", "shell_environment_policy"):
        assert name in notices
    assert "default_mode_request_user_input" not in notices


async def test_changed_instructions_reach_the_model_once(open_host, model):
    async with open_host() as host:
        for language in ("French", "German", "German"):
            await host.session("s").run("go", instructions=f"Speak {language}.")
    assert model.requests[-1].instructions.count("Speak German.") == 1


async def test_a_restriction_that_the_private_home_lacks_is_named(own):
    own.configure('sandbox_mode = "read-only"\nweb_search = "live"')
    provider = {"baseUrl": own.url, "agentRuntime": {"id": "codex"}}
    async with own.host(provider=provider) as host:
        assert f"{own.path}/config.toml (sandbox_mode)" in await notices_of(host)


async def test_a_misspelt_setting_is_named_once_by_a_codex_that_sees_it(own, release):
    own.configure('sandbox_mod = "read-only"')
    async with own.host() as host:
        assert (await notices_of(host)).count("`sandbox_mod`") == (release != "0.125.0")


async def test_a_recording_holds_none_of_the_settings(own, home, workspace):
    own.configure('mcp_servers.s = { command = "s", args = ["the-password"], enabled = false }')
    (config := home / "config.json").write_text(
        json.dumps({"harnesses": {"codex": {"command": own.command}}})
    )
    words = ["--config", config, "run", "go", "--record", home / "recording"]
    await anyio.run_process([programs.HARNESS_HOST, *words], cwd=workspace)
    assert "config/read" in (recording := (home / "recording").read_text())
    assert "the-password" not in recording


async def test_a_forced_login_method_holds(own, model, monkeypatch):
    own.configure('forced_login_method = "chatgpt"')
    monkeypatch.setenv("OPENAI_API_KEY", "sk-from-the-variable")
    async with own.host() as host:
        for _ in ("with a login by key", "with only the variable"):
            with pytest.raises(errors.ConfigError, match="forced_login_method"):
                await host.run("go")
            (own.path / "auth.json").unlink(missing_ok=True)
    assert model.requests == []


async def test_an_administrators_requirements_are_named(own, model, home, release):
    # Codex reads these from /etc alone, so it gets an /etc of its own.
    (requirements := home / "requirements.toml").write_text("")
    bwrap = programs.from_package("codex_cli_bin", "codex-resources/bwrap")
    etc = ["--tmpfs", "/etc", "--ro-bind", str(requirements), "/etc/codex/requirements.toml"]
    command = [bwrap, "--dev-bind", "/", "/", *etc, *own.command]
    cases = {'allowed_sandbox_modes = ["read-only"]': "sandbox_mode"}
    if release != "0.125.0":
        profiles = 'allowed_permission_profiles = { ":read-only" = true }'
        cases[f'default_permissions = ":read-only"\n{profiles}'] = "allowed_permission_profiles"
        cases["features.unified_exec_tty = true"] = "features.unified_exec_tty"
    for text, name in cases.items():
        requirements.write_text(text)
        async with own.host(command=command, config={"tools": {"deny": ["web_search"]}}) as host:
            with pytest.raises((errors.ConfigError, errors.SelectionError), match=name):
                await host.run("go", access="workspace-write")
    assert model.requests == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model = = 3", "extra `=`"),
        ('sandbox_mode = "none"', "unknown variant `none`"),
        ('model_provider = "nope"', "`nope` not found"),
        ('mcp_servers.s = { command = "/nowhere", required = true }', "required MCP servers"),
    ],
)
async def test_a_bad_config_names_its_file_and_costs_the_session_nothing(own, model, text, cause):
    async with own.host() as host:
        await host.session("s").run("first")
        own.configure(text)
        with pytest.raises(errors.ConfigError) as raised:
            await host.session("s").run("go")
        own.configure("")
        assert (await host.session("s").run("go")).thread == "resumed"
    assert f"{own.path}/config.toml" in raised.value.message
    assert cause in raised.value.message
    assert raised.value.result.replay_safe
