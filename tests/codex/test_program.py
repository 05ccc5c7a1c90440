"""Finding Codex, and refusing one that will not do."""

import pytest

import programs
from harness_codex._versions import version_in
from harness_codex.testing import FakeCodex
from harness_host import Host, errors
from harness_host.testing import say, shell

pytestmark = pytest.mark.anyio


@pytest.fixture(params=programs.LOOPS)
def anyio_backend(request):
    return request.param


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.natives
async def test_real_codex_0_124_is_refused(model):
    command = programs.codex("0.124.0")
    async with Host(model.config("codex", command)) as host:
        with pytest.raises(errors.HandshakeError) as raised:
            await host.run("go")
    assert all(part in raised.value.message for part in ("0.124.0", "0.125.0", command[0]))
    assert model.requests == []


@pytest.mark.parametrize(
    ("version", "floor"), [("0.125.0-alpha.1", {}), ("0.167.0", {"minVersion": "0.170"})]
)
async def test_a_version_below_either_floor_starts_no_thread(version, floor):
    with FakeCodex(version=version) as fake:
        async with Host(fake.config(harness=floor)) as host:
            with pytest.raises(errors.HandshakeError, match=version):
                await host.run("go")
        assert fake.params("thread/start") == []


@pytest.mark.parametrize(
    ("user_agent", "version"),
    [
        ("Codex Desktop/0.130.0 (Mac OS 15.1.0; arm64) iTerm.app/3.5.1", "0.130.0"),
        ("a/9.9.9/0.128.0-alpha.1 (Debian 12.0.0; x86_64) xterm (a/9.9.9; 1.0)", "0.128.0-alpha.1"),
        ("My IDE/2 (beta; 7) b/0.130.0 (Linux (rolling); aarch64) tmux/3.4", "0.130.0"),
        ("app 2 (x)/0.130.0 (NixOS 24.05; unknown) vscode/1.99.0 (harness-host; 1.0)", "0.130.0"),
        ("codex/0.130.0 iTerm.app/3.5.1 (harness-host; 1.0)", "0.130.0"),
        ("codex/0.130.0", "0.130.0"),
        ("Codex Desktop (Mac OS 15.1.0; arm64) iTerm.app/3.5.1 (other; 1.0)", None),
        ("codex/ (GNU/Linux 6.1; x86_64) WezTerm/20240203", None),
        ("codex iTerm.app/3.5.1 (harness-host; 1.0)", None),
        ("", None),
    ],
)
def test_only_codexs_own_version_is_read_from_the_user_agent(user_agent, version):
    assert version_in(user_agent) == version


@pytest.mark.slow
async def test_real_codex_is_understood_under_another_originator(model, codex_command):
    env = {"CODEX_INTERNAL_ORIGINATOR_OVERRIDE": "Codex Desktop/9 b"}
    env |= {"TERM_PROGRAM": "iTerm.app", "TERM_PROGRAM_VERSION": "3.5.1"}
    harness = {"env": env, "minVersion": "1.0"}
    async with Host(model.config("codex", codex_command, harness=harness)) as host:
        with pytest.raises(errors.HandshakeError, match=r"is version 0\.1\d\d\.\d+; upgrade"):
            await host.run("go")


@pytest.mark.slow
async def test_a_codex_without_the_c_flag_runs_turns_under_a_policy(
    model, codex_command, home, workspace
):
    script(home / "strict", 'case " $* " in *" -c "*) exit 2;; esac; exec "$@"')
    config = model.config("codex", [str(home / "strict"), *codex_command])
    model.script(shell("touch new"), say("done"))
    async with Host(config | {"tools": {"deny": ["exec"]}}, workspace=workspace) as host:
        assert (await host.run("go", access="full")).text == "done"
    assert not (workspace / "new").exists()


@pytest.mark.slow
async def test_only_an_older_codex_gets_flags_and_only_in_another_home(model, codex_command, home):
    script(home / "noting", f'echo "$*" >> {home}/starts; CODEX_HOME={home} exec "$@"')
    (home / "config.toml").write_text("features.plugins = false")
    async with Host(model.config("codex", [str(home / "noting"), *codex_command])) as host:
        await host.run("go")
    assert model.requests[-1].headers["authorization"] == f"Bearer {model.api_key}"
    flagged = [" -c " in line for line in (home / "starts").read_text().splitlines()]
    assert flagged == ([False] if "newest" in codex_command[0] else [False, True])


async def test_the_program_on_path_comes_before_the_extra(model, home, monkeypatch):
    monkeypatch.setenv("PATH", str(home))
    async with Host(model.config()) as host:
        assert (await host.run("go")).text == "ok"
    script(home / "codex", 'echo "the one on PATH, for $1" >&2; exit 1')
    async with Host(model.config()) as host:
        with pytest.raises(errors.HandshakeError, match="the one on PATH, for app-server"):
            await host.run("go")


async def test_a_missing_command_is_never_replaced_by_another(model):
    async with Host(model.config("codex", ["/nowhere/codex", "app-server"])) as host:
        with pytest.raises(errors.SelectionError, match="/nowhere/codex"):
            await host.run("go")


@pytest.mark.parametrize(
    ("provider", "error", "words"),
    [
        ({"api": "openai-completions"}, errors.SelectionError, "openai-responses"),
        ({"params": {"temperature": 0}}, errors.SelectionError, "temperature"),
        ({"baseUrl": "http://me:secret@127.0.0.1/v1"}, errors.ConfigError, "apiKey or headers"),
    ],
)
async def test_a_route_that_codex_cannot_honour_is_refused(provider, error, words):
    with FakeCodex() as fake:
        local = {"baseUrl": "http://127.0.0.1/v1", "agentRuntime": {"id": "codex"}, **provider}
        async with Host({**fake.config(), "models": {"providers": {"local": local}}}) as host:
            with pytest.raises(error, match=words):
                await host.run("go", model="local/m1")
        assert fake.launches == []
