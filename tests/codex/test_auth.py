import json
import stat

import pytest

from disk import files_with
from harness_host import Host, errors
from harness_host.testing import say, shell
from processes import command_lines

pytestmark = pytest.mark.anyio

LOGIN, VARIABLE, CONFIGURED = "sk-from-the-login", "sk-from-the-variable", "sk-from-the-config"


@pytest.fixture
def users_codex(home, monkeypatch):
    """The user's own Codex home."""
    path = home / "their-codex"
    path.mkdir()
    (path / "config.toml").write_text("[features]\nplugins = false\napps = false\n")
    monkeypatch.setenv("CODEX_HOME", str(path))
    return path


@pytest.fixture
def official(model, codex_command, workspace, users_codex, monkeypatch):
    """Makes a host on the official route, with a Codex that takes `model` for OpenAI."""
    monkeypatch.setenv("HTTPS_PROXY", model.url)  # So that no side request leaves this machine.

    def make(**provider):
        settings = (
            f'openai_base_url="{model.url}/v1"',
            "features.enable_request_compression=false",
        )
        command = [*codex_command, *(part for setting in settings for part in ("-c", setting))]
        config = {"harnesses": {"codex": {"command": command}}}
        return Host({**config, "models": {"providers": {"openai": provider}}}, workspace=workspace)

    return make


def log_in(users_codex):
    (users_codex / "auth.json").write_text(json.dumps({"OPENAI_API_KEY": LOGIN}))


@pytest.mark.slow
async def test_the_configs_key_beats_the_login_which_beats_the_variable(
    official, model, users_codex, monkeypatch, home
):
    async def key_used(**provider):
        async with official(**provider) as host:
            await host.session("s").run("go", access="workspace-write")
        return model.requests[-1].headers["authorization"].removeprefix("Bearer ")

    settings = (users_codex / "config.toml").read_text()
    monkeypatch.setenv("OPENAI_API_KEY", VARIABLE)
    assert await key_used() == VARIABLE
    assert not (users_codex / "auth.json").exists()
    log_in(users_codex)
    assert await key_used() == LOGIN
    assert await key_used(apiKey=CONFIGURED) == CONFIGURED

    assert (users_codex / "config.toml").read_text() == settings
    assert json.loads((users_codex / "auth.json").read_text()) == {"OPENAI_API_KEY": LOGIN}
    assert files_with(VARIABLE, home) + files_with(CONFIGURED, home) == []


async def test_with_no_credential_the_error_says_how_to_log_in(
    official, model, users_codex, codex_command
):
    async with official() as host:
        with pytest.raises(errors.AuthError) as raised:
            await host.run("go")
        assert f"`{codex_command[0]} login`" in raised.value.message  # It is not on the PATH.
        assert (raised.value.result.replay_safe, model.requests) == (True, [])
        log_in(users_codex)
        assert (await host.run("go")).text == "ok"


async def test_a_pinned_route_sends_its_headers_with_the_login(official, model, users_codex):
    log_in(users_codex)
    async with official(headers={"x-team": "blue"}, agentRuntime={"id": "codex"}) as host:
        await host.run("go")
    headers = model.requests[-1].headers
    assert (headers["x-team"], headers["authorization"]) == ("blue", f"Bearer {LOGIN}")


async def test_another_endpoint_never_gets_the_users_credentials(
    model, codex_command, workspace, users_codex, monkeypatch
):
    log_in(users_codex)
    monkeypatch.setenv("OPENAI_API_KEY", VARIABLE)
    env = {"CODEX_HOME": str(users_codex), "OPENAI_API_KEY": VARIABLE}
    config = model.config("codex", codex_command, harness={"env": env})
    del config["models"]["providers"]["local"]["apiKey"]
    async with Host(config, workspace=workspace) as host:
        assert (await host.run("go")).text == "ok"
    assert all("authorization" not in r.headers for r in model.requests + model.side_requests)


async def test_secrets_stay_out_of_argv_the_shell_and_the_disk(
    model, codex_command, workspace, home
):
    config = model.config("codex", codex_command, harness={"env": {"OTHER_API_KEY": VARIABLE}})
    config["models"]["providers"]["local"]["headers"] = {"x-token": "the-header-token"}
    model.script(shell("env"), say("done"))
    async with Host(config, workspace=workspace, access="full") as host:
        await host.session("s").run("go")
        argv = str(command_lines())

    request = model.requests[-1]
    assert request.headers["authorization"] == f"Bearer {model.api_key}"
    assert request.headers["x-token"] == "the-header-token"
    assert "PATH=" in request.tool_results[0]
    for secret in (model.api_key, "the-header-token", VARIABLE):
        assert secret not in argv + request.tool_results[0]
        assert files_with(secret, home) == []
    (private,) = (home / "state").rglob("home")
    assert stat.S_IMODE(private.stat().st_mode) == 0o700
    assert not (home / ".codex").exists()
