"""`os_sandbox`, `network` and `writable`, by what a command can then do."""

import json
import re
from pathlib import Path

import pytest

from codex.own_home import LOGIN, own_home  # noqa: F401
from codex.support import (
    ON_EACH_RELEASE,
    ON_ONE_RELEASE,
    ON_SCRIPT_MODELS,
    answering,
    is_subagent,
    listening,
    output_of,
)
from harness_host import Host
from harness_host.testing import call, patch, say, shell
from harness_protocol.errors import SelectionError

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def connect():
    with listening() as command:
        yield command


@pytest.fixture
def outside(home):
    (path := home / "outside").mkdir()
    return path


@pytest.fixture
def private(home):
    """A file in the state directory."""
    (home / "state").mkdir(exist_ok=True)
    (path := home / "state" / "private").write_text("of another session")
    return path


def profile(own, release, *rules):
    workspace = ":project_roots" if release == "0.125.0" else ":workspace_roots"
    lines = ['":root" = "read"', f'"{workspace}" = "write"', *rules]
    own.configure(
        'default_permissions = "mine"\n[permissions.mine.filesystem]\n' + "\n".join(lines)
    )
    own.log_in()


async def test_network_and_writable_last_for_their_turn(open_host, model, connect, outside):
    async with open_host(access="workspace-write") as host:
        session = host.session("s")
        probe = f"{connect}; touch {outside}/$RANDOM && echo wrote"
        for sealed in (False, True):
            options = {"network": True, "writable": [outside], "os_sandbox": sealed}
            assert "connected\nwrote" in await output_of(session, model, probe, **options)
            after = await output_of(session, model, probe, os_sandbox=sealed)
            assert "connected" not in after
            assert "wrote" not in after
        model.script(patch(f"{outside}/patched", "text"), say("done"))
        await session.run("go", writable=[outside])
        reading = await output_of(session, model, probe, access="read-only", network=True)
    assert "connected" in reading
    assert "wrote" not in reading
    assert (outside / "patched").exists()


@pytest.mark.parametrize("options", [{"os_sandbox": True}, {"network": False}], ids=str)
async def test_no_approval_lifts_the_sandbox(open_host, model, connect, outside, options):
    asked = []
    model.script(
        shell(f"touch {outside}/a; {connect}", approval="please"),
        shell(f"rm -rf x; touch {outside}/b; {connect}", approval="please"),
        shell(f"rm -rf x; touch {outside}/c; {connect}"),
        patch(f"{outside}/d", "text"),
        say("done"),
    )
    async with open_host(access="workspace-write", approve=answering(True, asked)) as host:
        await host.run("go", **options)
    assert not any("connected\n" in result for result in model.requests[-1].tool_results)
    assert (list(outside.iterdir()), asked) == ([], [])


async def test_a_sandboxed_command_finds_neither_the_state_nor_the_key(
    open_host, model, private, workspace, connect, release, outside
):
    probe = (
        f"cat {private}; env; cat /proc/*/environ | tr '\\0' '\\n' | grep -a sk-; {connect}; "
        f"touch here && echo wrote-here; touch {outside}/f && echo wrote-outside"
    )
    words = ("of another session", model.api_key, "connected", "wrote-here", "wrote-outside")

    async def can(**options):
        shown = await output_of(session, model, probe, **options)
        return [word for word in words if word in shown]

    async with open_host() as host:
        session = host.session("s")
        assert await can(access="read-only") == ["of another session"]
        assert await can(access="read-only", os_sandbox=True) == []
        assert await can(access="workspace-write", os_sandbox=True) == ["wrote-here"]
        if release == "0.125.0":
            with pytest.raises(SelectionError, match="no sandbox for full access"):
                await session.run("go", access="full", os_sandbox=True)
        else:
            assert await can(access="full", os_sandbox=True) == [*words[2:]]
            assert await can(access="full", os_sandbox=True, network=False) == [*words[3:]]
        assert await can(access="read-only") == ["of another session"]


async def test_a_subagent_is_in_its_parents_sandbox(open_host, model, private, connect, outside):
    theirs = [shell(f"cat {private}; echo $WORD; touch {outside}/f; {connect}; true"), say("Hm.")]
    ours = [call("spawn_agent", message="Delegated."), call("wait_agent"), say("Ours.")]
    model.script(default=lambda request: theirs if is_subagent(request) else ours)
    async with open_host(access="workspace-write", os_sandbox=True, env={"WORD": "given"}) as host:
        await host.session("s").run("go", network=True, writable=[outside])
    (shown,) = [request for request in model.requests if is_subagent(request)][-1].tool_results
    assert "of another session" not in shown
    # Codex reads stdout and stderr apart, so the refusal of `cat` can land between these lines.
    assert {"given", "connected"} <= set(shown.splitlines())
    assert (outside / "f").exists()


async def test_a_command_writes_in_its_own_temp_and_is_on_record_if_it_fails(
    open_host, model, tmp_path
):
    probe = f'touch "$TMPDIR/a" && echo "<$TMPDIR>"; touch {tmp_path}/b'
    async with open_host(access="workspace-write", os_sandbox=True) as host:
        session = host.session("s")
        for _ in range(2):
            model.script(shell(probe), say("done"))
            await session.run("go")
        [temp] = set(re.findall("<(/.+)>", "\n".join(model.requests[-1].tool_results)))
        assert not Path(temp).exists()
        calls = [entry for entry in await session.transcript() if entry.call]
    assert [entry.status for entry in calls] == ["failed", "failed"]
    assert list(tmp_path.iterdir()) == []


@ON_EACH_RELEASE
async def test_files_with_keys_are_hidden(model, codex_command, workspace, home, release):
    (config := workspace / "config.json").write_text(
        json.dumps(model.config("codex", codex_command))
    )
    (home / ".codex").mkdir()
    (home / ".codex" / "auth.json").write_text(LOGIN)
    probe = f"cat {config} ~/.codex/auth.json ~/.claude.json; echo ran"
    async with Host(config, workspace=workspace, access="workspace-write", os_sandbox=True) as host:
        shown = await output_of(host, model, probe)
        (home / ".claude.json").write_text(LOGIN)
        if release == "0.125.0":
            with pytest.raises(SelectionError, match="only one file"):
                await host.run("go")
        else:
            shown += await output_of(host, model, probe)
    assert shown.endswith("ran\n")
    assert not any(text in shown for text in (LOGIN, "apiKey"))


@ON_EACH_RELEASE
@pytest.mark.parametrize("has_profile", [False, True])
async def test_the_state_cannot_be_moved_into_view(own, model, release, workspace, has_profile):
    own.log_in()
    if has_profile:
        profile(own, release)
    async with own.host(access="workspace-write", state_dir=workspace / "a/b/state") as host:
        probe = "mv a/b a/moved; mv a moved; touch a/b/f"
        await output_of(host.session("s"), model, probe, os_sandbox=True)
    assert (workspace / "a/b/f").exists()
    assert (workspace / "a/b/state/sessions.db").exists()


@ON_EACH_RELEASE
async def test_a_command_that_is_killed_leaves_no_mount_points(
    open_host, model, workspace, outside
):
    (outside / ".agents").mkdir()
    model.script(call("exec_command", cmd="sleep 654", yield_time_ms=1000), say("done"))
    async with open_host(access="workspace-write", writable=[outside]) as host:
        await host.run("go")
        assert [*workspace.iterdir(), *outside.iterdir()] == [outside / ".agents"]


@ON_SCRIPT_MODELS
async def test_folders_in_the_state_directory_stay_usable(open_host, model, private):
    for name in ("work", "skills/greet"):
        (private.parent / name).mkdir(parents=True)
    (skill := private.parent / "skills/greet/SKILL.md").write_text("Say ahoy.")
    options = {"workspace": private.parent / "work", "skills": [skill.parent], "os_sandbox": True}
    async with open_host(access="workspace-write") as host:
        probe = f"cat {skill} {private}; touch f; ls ../harnesses/codex/home"
        shown = await output_of(host.session("s"), model, probe, **options)
        with pytest.raises(SelectionError, match="hides the state directory"):
            await host.run("go", os_sandbox=True, workspace=private.parent)
    assert "Say ahoy." in shown
    assert "of another session" not in shown
    assert "config.toml" not in shown
    assert (private.parent / "work" / "f").exists()


@ON_EACH_RELEASE
async def test_a_profile_still_hides_its_paths(
    own, model, release, home, connect, outside, private
):
    (secret := home / "secret").mkdir()
    (secret / "f").write_text("of the user")
    profile(own, release, f'"{secret}" = "none"')
    probe = f"cat {secret}/f {private} {own.path}/auth.json; touch {outside}/f; {connect}"
    async with own.host(access="workspace-write", writable=[outside], os_sandbox=True) as host:
        if release == "0.125.0":
            with pytest.raises(SelectionError, match="cannot open the network"):
                await host.run("go", network=True)
        shown = await output_of(host, model, probe, network=release != "0.125.0")
        shown += await output_of(host, model, probe, access="full", writable=[])
        with pytest.raises(SelectionError, match=f"hides {secret}"):
            await host.run("go", writable=[secret])
    assert not any(text in shown for text in ("of the user", "of another session", LOGIN))
    assert shown.count("connected") == (release != "0.125.0")
    assert (outside / "f").exists()
    assert own.is_unchanged


@ON_EACH_RELEASE
async def test_a_rule_of_the_users_does_not_lift_the_sandbox(own, model, release, outside):
    own.log_in()
    (own.path / "rules").mkdir()
    (own.path / "rules" / "a.rules").write_text('prefix_rule(pattern=["touch"], decision="allow")')
    model.script(shell(f"touch {outside}/f"), say("done"))
    async with own.host(access="workspace-write", os_sandbox=True) as host:
        if release == "0.125.0":
            with pytest.raises(SelectionError, match=r"a\.rules"):
                await host.run("go")
        else:
            assert (await host.run("go")).text == "done"
    assert not (outside / "f").exists()
    assert own.is_unchanged


@ON_EACH_RELEASE
async def test_a_sandbox_that_cannot_start_refuses_the_turn(open_host, model, outside, monkeypatch):
    (outside / "bwrap").write_text(
        '#!/bin/sh\n[ "$1" = --help ] && exec /usr/bin/bwrap --help\necho forbidden >&2; exit 1\n'
    )
    (outside / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(outside), prepend=":")
    async with open_host() as host:
        with pytest.raises(SelectionError, match=r"cannot start its sandbox.*forbidden"):
            await host.run("go", os_sandbox=True)
    assert model.requests == []


@ON_ONE_RELEASE
async def test_what_no_sandbox_can_give_is_refused(own, model, home):
    own.log_in()
    async with own.host() as host:
        with pytest.raises(SelectionError, match="add os_sandbox"):
            await host.run("go", access="full", network=False)
        rules = "sandbox_approval = true, rules = true, mcp_elicitations = true"
        own.configure(f"approval_policy.granular = {{ {rules} }}")
        with pytest.raises(SelectionError, match="approval_policy"):
            await host.run("go", os_sandbox=True)
        own.configure('sandbox_mode = "read-only"')
        with pytest.raises(SelectionError, match=r"writable.*sandbox_mode"):
            await host.run("go", access="workspace-write", writable=[home])
    assert model.requests == []
