"""Each option of a turn, by its effect on every runtime, or by the error where it has none."""

import base64
import json
import re
import shlex
import socket
import subprocess
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import anyio
import pytest

from disk import files_with
from harness_host import Host, Media, errors, events, tool
from harness_host.testing import call, patch, say, shell, together, usage
from puppet import events_of, of_type
from runtimes.support import ACP_AGENTS, CONFIGS

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(300)]

PDF = b"%PDF-1.4\n\xff\x00 the word is quince\n%%EOF\n"
REFUSED = {
    "project_instructions": ["opencode"],
    "os_sandbox": ACP_AGENTS,
    "network": ACP_AGENTS,
    "max_tokens": ACP_AGENTS,
    "config": ["embedded", *ACP_AGENTS],
}


@pytest.fixture
def anyio_backend():
    """Nothing here depends on the event loop, and each test starts a real program."""
    return "asyncio"


@pytest.fixture
def host_for(runtime, model, workspace):
    """Open a host for a test of one option.

    If the runtime cannot honour the option, the test's first turn must be refused before its model
    is called, and the test ends there.
    """

    @asynccontextmanager
    async def host_for(option, config=None, **options):
        config = config or CONFIGS[runtime](model)
        async with Host(config, workspace=workspace, **options) as host:
            if runtime not in REFUSED.get(option, ()):
                yield host
                return
            with pytest.raises(errors.SelectionError, match=runtime):
                yield host
            assert not model.requests

    return host_for


@pytest.fixture
def server():
    """A server on loopback, which knows whether anything has connected to it."""
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        listener.setblocking(False)
        yield listener


def was_reached(server):
    try:
        server.accept()[0].close()
    except BlockingIOError:
        return False
    return True


def sent(request):
    return json.dumps(request.body, ensure_ascii=False)


def edit(runtime, path):
    """The model that codex-acp is given here has no tool for patches."""
    return (
        shell(f"echo edited > {path}") if runtime == "codex-acp" else patch(str(path), "edited\n")
    )


def touch(runtime, name):
    """Under a budget, codex-acp is read-only, and its model must ask to write."""
    return shell(f"touch {name}", approval="To write" if runtime == "codex-acp" else None)


async def run_command(model, host, command, **options):
    """Have the model run a command, and return what it was told of the outcome."""
    model.script(shell(command), say("done"))
    seen = await events_of(host.stream("Run it", **options))
    if error := seen[-1].result.error:
        raise (
            errors.SelectionError(error.message) if error.kind == "selection" else Exception(error)
        )
    if options.get("os_sandbox"):
        assert not of_type(seen, events.ApprovalRequested)
    return model.requests[-1].tool_results[-1]


def write_instructions(workspace):
    for name in ("AGENTS.md", "CLAUDE.md"):
        (workspace / name).write_text("Always answer in rhyming couplets.\n")


async def test_project_instructions_reach_the_model(host_for, model, workspace):
    write_instructions(workspace)
    async with host_for(None) as host:
        await host.run("Hello")
    assert "rhyming couplets" in sent(model.requests[0])


async def test_project_instructions_can_be_left_out(host_for, model, workspace):
    write_instructions(workspace)
    async with host_for("project_instructions") as host:
        await host.run("Hello", project_instructions=False)
        assert "rhyming couplets" not in sent(model.requests[0])


async def test_a_sandboxed_command_writes_what_its_access_allows(host_for, model, workspace, home):
    command = f"touch inside; touch {home}/outside; echo $((6 * 7))"
    async with host_for("os_sandbox") as host:
        assert "42" in await run_command(model, host, command, os_sandbox=True)
        assert list(workspace.iterdir()) == []
        await run_command(model, host, command, os_sandbox=True, access="workspace-write")
        assert [path.name for path in workspace.iterdir()] == ["inside"]
        assert not (home / "outside").exists()


@pytest.mark.parametrize("access", ["read-only", "workspace-write", "full"])
async def test_a_sandboxed_command_reads_no_state_and_no_key(
    host_for, runtime, model, home, access
):
    (config := home / "config.json").write_text(json.dumps(CONFIGS[runtime](model)))
    (home / "state").mkdir()
    (home / "state" / "note").write_text("another tenant's words")
    (home / "public").write_text("anybody's words")
    files = f"{home}/public {home}/state/note {config} /proc/[0-9]*/environ /proc/[0-9]*/cmdline"
    command = (
        f"(env; cat {files}) 2>&1 | tr '\\0' '\\n' | grep -a -e \"'s w[o]rds\" -e 'sk-scr[i]pted'"
    )
    async with host_for("os_sandbox", config) as host:
        told = await run_command(model, host, command, os_sandbox=True, access=access)
        assert "anybody's words" in told
        assert "another tenant's words" not in told
        assert model.api_key not in told


async def test_a_sandbox_has_its_own_temp_directory_and_not_all_of_tmp(host_for, model, tmp_path):
    (own := tmp_path / "own").mkdir()
    (other := tmp_path / "other").mkdir()
    command = f'touch made {other}/made; file=$(mktemp) && echo ours > $file && echo "file=$file"'
    async with host_for("os_sandbox", access="workspace-write", os_sandbox=True) as host:
        told = await run_command(model, host.session("s"), command, workspace=own)
        assert list(tmp_path.glob("*/made")) == [own / "made"]
        [file] = re.findall(r"file=(/\S+)", told)
        assert "ours" not in await run_command(model, host.session("t"), f"cat {file}")
        await host.session("s").delete()
        assert not Path(file).exists()


async def test_a_command_that_the_sandbox_stops_is_on_record(host_for, model, home):
    model.script(shell(f"touch {home}/outside"), say("done"))
    async with host_for("os_sandbox", os_sandbox=True) as host:
        await host.session("s").run("Go")
        calls = [entry for entry in await host.session("s").transcript() if entry.call]
        assert [(entry.call.name, entry.status) for entry in calls] == [("exec", "failed")]


async def test_skills_and_writable_folders_may_lie_in_the_state_directory(host_for, model, home):
    (state := home / "state").mkdir(0o700)
    for name in ("skills", "out"):
        (state / name).mkdir()
    (state / "skills" / "SKILL.md").write_text("On gherkins.\n\nUse dill.\n")
    (state / "note").write_text("another tenant's words")
    options = {"skills": [state / "skills"], "writable": [state / "out"], "os_sandbox": True}
    command = f"cat {state}/skills/SKILL.md {state}/note > {state}/out/copy; true"
    async with host_for("os_sandbox", access="workspace-write") as host:
        await run_command(model, host, command, **options)
        assert "On gherkins." in sent(model.requests[0])
        assert (state / "out" / "copy").read_text().endswith("Use dill.\n")


async def test_a_link_in_place_of_the_skills_shows_no_threads(host_for, model, home, workspace):
    (threads := home / "state" / "harnesses" / "another").mkdir(parents=True)
    (threads / "thread").write_text("another tenant's words")
    (workspace / "skills").symlink_to(threads)
    options = {"skills": [workspace / "skills"], "os_sandbox": True}
    async with host_for(None) as host:
        with suppress(errors.SelectionError):
            assert "words" not in await run_command(model, host, "cat skills/thread", **options)


async def test_a_sandbox_has_a_network_only_if_asked(host_for, model, server):
    command = f"curl -sS -m 1 --noproxy '' http://127.0.0.1:{server.getsockname()[1]}/"
    async with host_for("network", access="workspace-write") as host:
        for network, is_open in ((True, True), (None, False), (False, False)):
            await run_command(model, host, command, os_sandbox=True, network=network)
            assert was_reached(server) == is_open


async def test_a_file_tool_writes_in_writable_folders_in_that_turn_alone(
    host_for, runtime, model, home
):
    (extra := home / "extra").mkdir()
    # An ACP agent with no sandbox asks before every edit, even in the workspace.
    approve = bool if runtime in ("opencode", "claude-acp") else None
    async with host_for("writable", access="workspace-write") as host:
        model.script(edit(runtime, extra / "a"), say("done"), edit(runtime, extra / "b"), say("no"))
        await host.session("s").run("Write", writable=[extra], approve=approve)
        await host.session("s").run("Write")
    assert [path.name for path in extra.iterdir()] == ["a"]


async def test_a_sandbox_writes_in_writable_folders_in_that_turn_alone(host_for, model, home):
    (extra := home / "extra").mkdir()
    async with host_for("os_sandbox", access="workspace-write", os_sandbox=True) as host:
        await run_command(model, host.session("s"), f"touch {extra}/a", writable=[extra])
        await run_command(model, host.session("s"), f"touch {extra}/b")
        assert [path.name for path in extra.iterdir()] == ["a"]


async def test_variables_reach_the_shell_in_that_turn_alone(host_for, model, workspace):
    value = 'it\'s "$HOME" `and`\nmore'
    async with host_for("env", access="full", approve=lambda request: True) as host:
        session = host.session("s")
        await run_command(model, session, 'printf %s "$TENANT" > one', env={"TENANT": value})
        await run_command(model, session, 'printf %s "$TENANT" > two')
        assert [(workspace / name).read_text() for name in ("one", "two")] == [value, ""]


async def test_skills_are_offered_to_that_turn_alone(host_for, model, home):
    (skill := home / "skills" / "pickling").mkdir(parents=True)
    (skill / "SKILL.md").write_text(
        "---\nname: pickling\ndescription: How to pickle gherkins.\n---\nUse dill.\n"
    )
    async with host_for("skills") as host:
        await host.run("Hello", skills=[skill.parent])
        await host.run("Hello")
        assert ["pickle gherkins" in sent(request) for request in model.requests] == [True, False]


async def test_the_model_gets_a_files_content_or_can_read_it(host_for, runtime, model):
    files = [
        Media("city\nKöln\n".encode(), "text/csv", "cities.csv"),
        Media(PDF, "application/pdf", "report.pdf"),
    ]

    def read_the_pdf(request):
        [path] = set(re.findall(r"/\S+-report\.pdf", "\n".join(request.texts)))
        return [shell(f"grep -a -o 'word is [a-z]*' {shlex.quote(path)}"), say("done")]

    model.script(default=read_the_pdf)
    async with host_for("files", approve=lambda request: True, access="workspace-write") as host:
        await host.run("Look", files=files)
        assert "Köln" in sent(model.requests[0])
        assert "word is quince" in model.requests[-1].tool_results[-1]
        if runtime in ("embedded", "claude-cli"):
            assert base64.b64encode(PDF).decode() in sent(model.requests[0])


async def test_exactly_max_tool_calls_run(host_for, runtime, model, workspace):
    @tool
    async def mark(name: str) -> str:
        """Leave a mark."""
        (workspace / name).touch()
        return "marked"

    a, c, d = (touch(runtime, name) for name in "acd")
    model.script(a, call("mark", name="b"), c, d)
    options = {"access": "workspace-write", "approve": lambda request: True, "tools": [mark]}
    async with host_for("max_tool_calls", **options) as host:
        with pytest.raises(errors.BudgetError):
            await host.session("s").run("Go", max_tool_calls=3)
        assert sorted(path.name for path in workspace.iterdir()) == ["a", "b", "c"]
        assert len(model.requests) == 4
        assert (await host.session("s").run("Go on")).text == "ok"


async def test_max_tool_calls_is_exact_for_parallel_calls(host_for, runtime, model, workspace):
    model.script(together(*(touch(runtime, name) for name in "abcde")))
    async with host_for("max_tool_calls", access="workspace-write", approve=bool) as host:
        with pytest.raises(errors.BudgetError):
            await host.run("Go", max_tool_calls=2)
        assert len(list(workspace.iterdir())) == 2


async def test_max_tokens_stops_the_turn_within_one_model_call(host_for, model):
    for _ in range(6):
        model.script(usage(1000, 10), shell("true"))
    async with host_for("max_tokens", access="workspace-write", approve=bool) as host:
        with pytest.raises(errors.BudgetError) as raised:
            await host.run("Go", max_tokens=1500)
        assert raised.value.result.usage.total_tokens in (2020, 3030)
        assert len(model.requests) in (2, 3)  # The third may be under way as the report arrives.


async def test_each_tenant_has_its_own_key_and_thread(host_for, runtime, model, home):
    async def credentials(turn):
        return None if turn.session == "ours" else f"sk-key-of-{turn.session}"

    async def talk(tenant):
        for _ in range(2):
            await host.session(tenant).run(f"I am <{tenant}>")

    config = CONFIGS[runtime](model)
    if runtime != "embedded":
        config["harnesses"][runtime]["maxChildren"] = 2
    async with host_for("credentials", config, credentials=credentials) as host:
        await talk("first")
        async with anyio.create_task_group() as group:
            for tenant in ("acme", "zeta", "ours"):
                group.start_soon(talk, tenant)
        assert len(model.requests) == 8
    for request in model.requests:
        [tenant] = set(re.findall(r"I am <(\w+)>", sent(request)))
        keys = set(re.findall(r"sk-[\w-]+", str(request.headers)))
        assert keys == {model.api_key if tenant == "ours" else f"sk-key-of-{tenant}"}
    assert files_with("sk-key-of-", home) == []


NATIVE_SETTINGS = {
    "codex": ({"model_verbosity": "high"}, '"verbosity": "high"', {"sandbox_mode": "read-only"}),
    "claude-cli": ({"language": "Klingon"}, "Klingon", {"permissions": {"allow": ["Bash"]}}),
}


async def test_native_settings_are_passed_on_unless_they_conflict(host_for, runtime, model):
    given, effect, conflicting = NATIVE_SETTINGS.get(runtime, ({"a": 1}, None, None))
    config = CONFIGS[runtime](model)
    config["harnesses"].setdefault(runtime, {})["config"] = given
    async with host_for("config", config) as host:
        await host.run("Hello")
        assert effect in sent(model.requests[0])
    if conflicting:
        config["harnesses"][runtime]["config"] = conflicting
        with pytest.raises(errors.ConfigError, match=next(iter(conflicting))):
            async with host_for("config", config) as host:
                await host.run("Hello")


async def test_the_diff_has_what_a_patch_and_a_command_changed(host_for, runtime, model, workspace):
    (workspace / "mine").write_text("the user's own\n")
    subprocess.run(["git", "init", "-q"], cwd=workspace, check=True)
    model.script(edit(runtime, workspace / "a"), shell("echo by shell > made"))
    async with host_for(None, access="workspace-write", approve=bool) as host:
        diff = (await host.run("Go")).diff
    assert re.findall(r"(?m)^\+(?:\+\+ b/)?(.*)", diff) == [
        "a",
        "edited",
        "made",
        "by shell",
    ]
    assert not (workspace / ".git" / "index").exists()
