"""`credentials`, and the harness's `config`, on the real CLI."""

import anyio
import pytest

from claude_cli.support import only, real_children, real_host, watch
from disk import files_with
from harness_host import errors, events
from harness_host.testing import ScriptedModel, call, fail, say, shell

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


def key_of(name):
    async def credentials(turn):
        return f"sk-tenant-{name}-0123456789"

    return credentials


async def test_tenants_share_two_children_and_each_keeps_its_key_and_thread(workspace, home):
    most = []

    def play(request):
        most.append(len(real_children()))
        return say("ok")

    async def serve(host, name):
        for key in (name, f"{name}-renewed"):
            await host.session(name).run(key, credentials=key_of(key))

    with ScriptedModel(default=play) as model:
        async with real_host(model, workspace, {"maxChildren": 2}) as host:
            async with anyio.create_task_group() as group:
                for name in ("ann", "bob", "cy", "di"):
                    group.start_soon(serve, host, name)
            assert files_with("-0123456789", home) == []
    assert len(model.requests) == 8
    for request in model.requests:
        name, _, renewed = request.prompt.partition("-")
        assert request.headers["x-api-key"] == f"sk-tenant-{request.prompt}-0123456789"
        assert request.texts == ([name, "ok", request.prompt] if renewed else [name])
    assert max(most) <= 2


async def test_a_tenants_key_replaces_every_other_login_even_when_it_is_refused(desk):
    desk.log_in("owner")
    desk.configure(apiKeyHelper="echo sk-helper-key", env={"ANTHROPIC_AUTH_TOKEN": "from-settings"})
    env = {
        "ANTHROPIC_API_KEY": "sk-harness-key",
        "ANTHROPIC_AUTH_TOKEN": "harness-token",
        "CLAUDE_CODE_OAUTH_TOKEN": "sk-ant-oat01-harness",
        "ANTHROPIC_CUSTOM_HEADERS": "Authorization: Bearer header-token\nX-Team: blue",
    }
    desk.model.script(default=fail(401))
    async with desk.host(desk.config({"env": env | desk.server_for_logins()["env"]})) as host:
        with pytest.raises(errors.AuthError, match="the key from credentials"):
            await host.run("go", credentials=key_of("ann"))
    assert desk.gateway.seen
    for _, sent in desk.gateway.seen:
        assert sent == {"x-api-key": "sk-tenant-ann-0123456789", "x-team": "blue"}


async def test_a_cloud_in_the_harnesss_env_refuses_a_tenants_turn(workspace):
    with ScriptedModel() as model:
        async with real_host(model, workspace, {"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}) as host:
            with pytest.raises(errors.SelectionError, match="CLAUDE_CODE_USE_BEDROCK"):
                await host.run("go", credentials=key_of("ann"))


async def test_config_is_passed_on_as_settings(workspace, home):
    (workspace / "diary").write_text("dear diary")
    (home / "far").write_text("far text")
    config = {
        "language": "Esperanto",
        "env": {"FRUIT": "quince"},
        "permissions": {"deny": ["Read(./diary)"]},
        "sandbox": {"enabled": True, "filesystem": {"denyRead": [str(home / "far")]}},
    }
    steps = call("Read", file_path=str(workspace / "diary")), shell("echo $FRUIT; cat ~/far")
    with ScriptedModel(*steps, say("ok")) as model:
        async with real_host(model, workspace, {"config": config}, os_sandbox=True) as host:
            seen, _ = await watch(host, "go")
    assert "Esperanto" in model.requests[0].instructions
    read, command = (event.output for event in only(events.ToolFinished, seen))
    assert "dear diary" not in read
    assert "quince" in command
    assert "far text" not in command


@pytest.mark.parametrize(
    ("config", "options", "key"),
    [
        ({"model": "haiku"}, {}, "model"),
        ({"apiKeyHelper": "echo key"}, {}, "apiKeyHelper"),
        ({"permissions": {"allow": ["Bash"]}}, {}, "permissions.allow"),
        ({"permissions": {"deny": "Bash"}}, {}, "permissions.deny"),
        ({"sandbox": True}, {}, "sandbox"),
        ({"env": {"ANTHROPIC_BASE_URL": "x"}}, {}, "env.ANTHROPIC_BASE_URL"),
        ({"effortLevel": "low"}, {"thinking": "high"}, "effortLevel"),
        (
            {"sandbox": {"excludedCommands": ["ls"]}},
            {"os_sandbox": True},
            "sandbox.excludedCommands",
        ),
        ({"cleanupPeriodDays": "soon"}, {}, "cleanupPeriodDays"),
        ({"cleanupPeriodDays": "soon"}, {"os_sandbox": True}, "cleanupPeriodDays"),
    ],
)
async def test_config_that_cannot_hold_is_an_error_that_names_it(workspace, config, options, key):
    with ScriptedModel() as model:
        async with real_host(model, workspace, {"config": config}) as host:
            with pytest.raises(errors.ConfigError, match=rf"harnesses.claude-cli.config.{key}\b"):
                await host.run("go", **options)
    assert model.requests == []
