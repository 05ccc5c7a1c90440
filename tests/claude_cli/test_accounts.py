"""Which account a turn of the real CLI uses, and how it gets through the user's network."""

import json
import re
import ssl
import subprocess

import pytest

from claude_cli.desk import Gateway
from claude_cli.support import notices, real_children, watch
from harness_host import errors
from harness_host.testing import ScriptedModel, fail, say, shell

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Nothing here depends on the event loop.


KEY = {"ANTHROPIC_API_KEY": "sk-secret-key"}
TOKEN = {"ANTHROPIC_AUTH_TOKEN": "secret-token", "ANTHROPIC_CUSTOM_HEADERS": "x-team: secret-team"}
OAUTH = {"CLAUDE_CODE_OAUTH_TOKEN": "secret-oauth"}
NO_URL = {"ANTHROPIC_BASE_URL": None}
URL_IN_FILE = {"env": {"ANTHROPIC_BASE_URL": "URL"}}
HELPER = {"apiKeyHelper": "echo secret-helper"}
BEDROCK = {
    "CLAUDE_CODE_USE_BEDROCK": "1",
    "ANTHROPIC_BEDROCK_BASE_URL": "URL",
    "AWS_ENDPOINT_URL": "URL",
    "AWS_REGION": "eu-west-1",
}
AWS_KEYS = {"AWS_ACCESS_KEY_ID": "AKIAMADEUP", "AWS_SECRET_ACCESS_KEY": "secret-of-aws"}
VERTEX = {
    "CLAUDE_CODE_USE_VERTEX": "true",
    "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1",
    "ANTHROPIC_VERTEX_BASE_URL": "URL",
    "ANTHROPIC_VERTEX_PROJECT_ID": "my-project",
    "CLOUD_ML_REGION": "us-east5",
}
FOUNDRY = {
    "CLAUDE_CODE_USE_FOUNDRY": "1",
    "ANTHROPIC_FOUNDRY_BASE_URL": "URL",
    "ANTHROPIC_FOUNDRY_API_KEY": "secret-of-azure",
}
# The exported variables, the settings, a part of the request, and the account's name in `doctor`.
DESKS = {
    "login": (NO_URL, URL_IN_FILE, "oat01-ada", "the Claude CLI's login"),
    "key": (KEY, {}, "sk-secret-key", "ANTHROPIC_API_KEY"),
    "token": (TOKEN, {}, "secret-team", "ANTHROPIC_AUTH_TOKEN"),
    "key and token": (KEY | TOKEN, {}, "secret-token", "ANTHROPIC_AUTH_TOKEN and ANTHROPIC_API"),
    "oauth": (OAUTH | NO_URL, URL_IN_FILE, "secret-oauth", "CLAUDE_CODE_OAUTH_TOKEN"),
    "key and oauth": (KEY | OAUTH, {}, "sk-secret-key", "ANTHROPIC_API_KEY"),
    "helper": (OAUTH, HELPER, "secret-helper", "apiKeyHelper"),
    "helper and key": (KEY, HELPER, "secret-helper", "apiKeyHelper and ANTHROPIC_API_KEY"),
    "helper's variable": (
        {"VAULT": "secret-vault"},
        {"apiKeyHelper": "echo $VAULT"},
        "secret-vault",
        "apiKeyHelper",
    ),
    "env block": (
        KEY | NO_URL,
        {"env": {"ANTHROPIC_API_KEY": "secret-in-file", "ANTHROPIC_BASE_URL": "URL"}},
        "secret-in-file",
        "ANTHROPIC_API_KEY in /",
    ),
    "bedrock": (KEY | BEDROCK | AWS_KEYS, {}, "AKIAMADEUP/", "bedrock, chosen by CLAUDE_CODE_USE"),
    "bedrock token": (
        {"AWS_BEARER_TOKEN_BEDROCK": "secret-of-aws"},
        {"env": BEDROCK},
        "Bearer secret-of-aws",
        "bedrock",
    ),
    "bedrock off": (KEY | {"CLAUDE_CODE_USE_BEDROCK": "0"}, {}, "sk-secret-key", "ANTHROPIC_API"),
    "vertex": (KEY | VERTEX, {}, "my-project/locations/us-east5", "vertex"),
    "foundry": (KEY | FOUNDRY, {}, "secret-of-azure", "foundry"),
}


def last_request(desk):
    """Its path and credentials, without the parts of an AWS signature that vary."""
    return re.sub(r"/\d{8}/|, SignedHeaders=[^']*", "/", str(desk.gateway.seen[-1]))


async def auth_of(host):
    [info] = [info for info in await host.harnesses() if info.id == "claude-cli"]
    assert info.error is None
    return info.auth


@pytest.mark.parametrize(("exported", "settings", "sent", "name"), DESKS.values(), ids=DESKS)
async def test_the_account_is_the_one_that_the_cli_alone_uses(desk, exported, settings, sent, name):
    desk.log_in("ada")
    desk.export(**exported)
    desk.configure(**settings)
    desk.run_alone()
    alone = last_request(desk)
    desk.model.script(shell("env"), say("done"))
    async with desk.host(access="full") as host:
        seen, result = await watch(host.session("s"), "go")
        [child] = real_children()
        exposed = " ".join(
            [*child.cmdline(), *notices(seen), *desk.model.requests[-1].tool_results]
        )
        auth = await auth_of(host)
    assert (result.text, last_request(desk)) == ("done", alone)
    assert sent in alone
    assert "PATH=" in exposed
    assert re.findall(r"\S*(?:secret-|oat01|AKIA)\S*", exposed) == []
    assert auth.detail.startswith(name)


async def test_an_aws_profile_is_used(desk, home):
    (home / ".aws").mkdir()
    desk.export(**BEDROCK, AWS_PROFILE="work")
    async with desk.host() as host:
        for id in ("AKIAFIRST", "AKIASECOND"):
            profile = f"[work]\naws_access_key_id={id}\naws_secret_access_key=made-up\n"
            (home / ".aws/credentials").write_text(profile)
            await host.session("s").run("go")
            assert id in desk.sent["authorization"]


async def test_a_clouds_name_for_the_model_is_no_reroute(desk):
    desk.export(**BEDROCK, **AWS_KEYS)
    async with desk.host() as host:
        seen, _ = await watch(host, "go", model="anthropic/eu.anthropic.claude-sonnet-4-5-v1:0")
    assert notices(seen) == []


@pytest.mark.parametrize("in_file", [False, True])
async def test_a_login_comes_before_a_key_until_the_config_chooses_the_key(desk, in_file):
    desk.configure(env=KEY) if in_file else desk.export(**KEY)
    harness = desk.server_for_logins()
    async with desk.host(desk.config(harness)) as host:
        seen, _ = await watch(host, "go")
        assert (desk.sent, notices(seen)) == ({"x-api-key": "sk-secret-key"}, [])
        desk.log_in("ada")
        [notice] = notices((await watch(host, "go"))[0])
        assert desk.sent == {"authorization": "Bearer sk-ant-oat01-ada"}
        assert (await auth_of(host)).detail.startswith("the Claude CLI's login")
    assert re.search("your login, not ANTHROPIC_API_KEY.*providers.anthropic.apiKey", notice)
    async with desk.host(desk.config(harness, apiKey="sk-secret-key")) as host:
        seen, _ = await watch(host, "go")
    assert (desk.sent, notices(seen)) == ({"x-api-key": "sk-secret-key"}, [])


async def test_a_route_with_headers_gets_the_key_and_not_the_login(desk):
    desk.log_in("ada")
    desk.export(**KEY)
    config = desk.config(desk.server_for_logins(), headers={"x-team": "blue"})
    async with desk.host(config) as host:
        await host.run("go")
    assert desk.sent == {"x-api-key": "sk-secret-key", "x-team": "blue"}


@pytest.mark.parametrize("oauth", ["nowhere", "exported", "harness"])
async def test_a_login_is_not_sent_to_an_exported_server(desk, oauth):
    desk.export(**OAUTH) if oauth == "exported" else desk.log_in("ada")
    desk.model.script(say("ok"), default=fail(403))
    async with desk.host(desk.config({"env": OAUTH if oauth == "harness" else {}})) as host:
        [notice] = notices((await watch(host, "go"))[0])
        with pytest.raises(errors.AuthError, match="not sent to an exported ANTHROPIC_BASE_URL"):
            await host.run("go")
    assert "not sent to an exported ANTHROPIC_BASE_URL" in notice
    assert [sent for _, sent in desk.gateway.seen] == [{"x-api-key": "none"}] * 2


@pytest.mark.parametrize(
    ("exported", "sent", "words"),
    [({}, "Bearer sk-ant-oat01-ada", "sends your login"), (KEY, "sk-secret-key", "not your login")],
)
async def test_what_goes_to_the_server_in_the_settings_is_announced(desk, exported, sent, words):
    desk.log_in("ada")
    desk.export(**NO_URL, **exported)
    desk.configure(**URL_IN_FILE)
    async with desk.host() as host:
        [notice] = notices((await watch(host, "go"))[0])
    assert list(desk.sent.values()) == [sent]
    assert re.search(f"{words}.*ANTHROPIC_BASE_URL", notice)


async def test_claude_config_dir_holds_the_login_and_the_settings(desk, home, monkeypatch):
    desk.log_in("ada")
    desk.home, desk.state_file = home / "work", home / "work/.claude.json"
    desk.log_in("bob")
    desk.configure(env={"ANTHROPIC_CUSTOM_HEADERS": "x-team: blue"})
    monkeypatch.chdir(home)
    desk.export(CLAUDE_CONFIG_DIR="work")
    async with desk.host(desk.config(desk.server_for_logins())) as host:
        await host.run("go")
    assert desk.sent == {"authorization": "Bearer sk-ant-oat01-bob", "x-team": "blue"}


async def test_a_console_login_is_used(desk):
    desk.state_file.write_text(json.dumps({"primaryApiKey": "sk-of-the-console"}))
    async with desk.host(desk.config(desk.server_for_logins())) as host:
        await host.run("go")
    assert desk.sent == {"x-api-key": "sk-of-the-console"}


async def test_an_exported_server_needs_no_credential(desk):
    async with desk.host() as host:
        assert (await host.run("go")).text == "ok"
        assert (await auth_of(host)).detail.startswith("no key, at 127.0.0.1:")


@pytest.mark.parametrize("key", [None, "sk-of-the-route"])
async def test_only_the_exported_key_goes_to_a_routes_own_server(desk, key):
    desk.log_in("ada")
    desk.export(**KEY, **OAUTH, **BEDROCK, **AWS_KEYS)
    desk.configure(**HELPER, env=TOKEN | AWS_KEYS)
    with ScriptedModel(shell("env"), say("ok")) as other:
        config = desk.config(baseUrl=other.url, **({"apiKey": key} if key else {}))
        async with desk.host(config, access="full") as host:
            await host.run("go")
    assert desk.gateway.seen == []
    assert other.requests[0].headers["x-api-key"] == (key or "sk-secret-key")
    everything = str([(request.headers, request.tool_results) for request in other.requests])
    found = re.findall(r"[\w-]*(?:secret-|oat01|AKIA)[\w-]*", everything)
    assert found == ([] if key else ["sk-secret-key"] * 2)


async def test_a_key_in_the_settings_does_not_go_to_a_routes_own_server(desk):
    desk.configure(env=KEY)
    async with desk.host(desk.config(baseUrl=desk.model.url)) as host:
        await host.run("go")
    assert desk.model.requests[0].headers["x-api-key"] == "none"


async def test_the_exported_key_does_not_go_to_another_provider(desk):
    desk.export(**KEY)
    config = desk.config(baseUrl=desk.gateway.url, api="anthropic-messages")
    config["models"]["providers"] = {"other": config["models"]["providers"]["anthropic"]}
    config["agents"]["defaults"]["model"] = "other/claude-sonnet-4-5"
    async with desk.host(config) as host:
        await host.run("go")
    assert desk.sent == {"x-api-key": "none"}


async def test_a_key_in_the_config_names_the_account_that_it_replaces(desk):
    desk.export(**BEDROCK, **AWS_KEYS)
    async with desk.host(desk.config(apiKey="sk-of-the-route")) as host:
        [notice] = notices((await watch(host, "go"))[0])
        assert (await auth_of(host)).detail.startswith("the provider's apiKey")
    assert desk.sent == {"x-api-key": "sk-of-the-route"}
    assert "ignores your CLAUDE_CODE_USE_BEDROCK" in notice


async def test_a_refused_credential_is_named(desk):
    desk.export(**TOKEN | {"ANTHROPIC_CUSTOM_HEADERS": "x-team-key: secret-team"})
    desk.model.script(default=fail(403, message="secret-team is not known"))
    async with desk.host() as host:
        with pytest.raises(errors.AuthError, match="using ANTHROPIC_AUTH_TOKEN") as failure:
            await host.run("go")
    assert "[redacted] is not known" in str(failure.value)


async def test_the_env_block_reaches_commands_but_does_not_undo_the_hosts_variables(desk, home):
    env = {"COLOUR": "blue", "SIZE": 3, "PATH": "/usr/bin:/bin:/mine", "CLAUDE_CODE_SIMPLE": "1"}
    desk.configure(env=env | {"CLAUDE_CONFIG_DIR": str(home / "other"), **KEY})
    desk.export(UNRELATED_TOKEN="secret-of-another-tool")
    desk.model.script(shell("echo $COLOUR $SIZE $CLAUDE_CODE_SIMPLE $PATH"), say("ok"))
    async with desk.host(access="full") as host:
        await host.session("s").run("go")
        assert "UNRELATED_TOKEN" not in real_children()[0].environ()
    assert re.match(r"blue 3 \S*/mine", desk.model.requests[-1].tool_results[0])
    assert not (home / "other").exists()


@pytest.fixture
def secure_server(desk, home):
    """A server with a certificate of its own making, which demands the same of its clients."""
    pem, key = home / "cert.pem", home / "key.pem"
    command = (
        "openssl req -x509 -newkey rsa:2048 -days 2 -subj /CN=test -passout pass:secret-phrase"
    )
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", pem, "-keyout", key]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem)
    tls.load_cert_chain(pem, key, "secret-phrase")
    tls.verify_mode = ssl.CERT_REQUIRED
    desk.export(
        NODE_EXTRA_CA_CERTS=pem,
        CLAUDE_CODE_CLIENT_CERT=pem,
        CLAUDE_CODE_CLIENT_KEY=key,
        CLAUDE_CODE_CLIENT_KEY_PASSPHRASE="secret-phrase",
    )
    with Gateway(desk.model, tls) as server:
        yield server


async def test_a_client_certificate_is_presented(desk, secure_server):
    desk.model.script(shell("env"), say("done"))
    async with desk.host(desk.config(baseUrl=secure_server.url), access="full") as host:
        assert (await host.run("go")).text == "done"
    assert "secret-phrase" not in desk.model.requests[-1].tool_results[0]


@pytest.mark.parametrize("name", ["NODE_EXTRA_CA_CERTS", "CLAUDE_CODE_CLIENT_CERT"])
async def test_a_missing_certificate_fails_only_a_turn_that_needs_it(desk, secure_server, name):
    desk.export(**KEY, **{name: "/nowhere.pem"})
    async with desk.host() as host:
        seen, result = await watch(host, "go")
    assert (result.text, notices(seen)) == (
        "ok",
        [f"{name} names /nowhere.pem, which is not a file"],
    )
    async with desk.host(desk.config(baseUrl=secure_server.url)) as host:
        with pytest.raises(errors.ConfigError, match=f"{name} names /nowhere.pem"):
            await host.run("go")


async def test_a_proxy_in_the_env_block_is_used(desk, secure_server):
    desk.export(HTTPS_PROXY=None, NO_PROXY=None)
    desk.configure(env={"HTTPS_PROXY": "URL"})
    async with desk.host(desk.config(baseUrl=secure_server.url)) as host:
        with pytest.raises(errors.ModelError):
            await host.run("go")
    assert secure_server.url.removeprefix("https://") in desk.gateway.tunnels


async def test_a_proxy_that_the_cli_cannot_use_is_named_unless_it_is_not_needed(desk):
    socks = desk.gateway.url.replace("http", "socks")
    desk.export(**KEY, HTTPS_PROXY=socks, ALL_PROXY=socks)
    async with desk.host() as host:
        assert (await host.run("go")).text == "ok"
        for proxy in (socks, "http://["):
            desk.export(HTTPS_PROXY=proxy, NO_PROXY=None)
            with pytest.raises(errors.ConfigError, match="HTTPS_PROXY"):
                await host.run("go")
