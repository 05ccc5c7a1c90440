"""The variables that work with Codex alone work through the host, or an error names them."""

import json
import sys

import pytest

from codex.own_home import LOGIN, each_release, notices_of, own_home  # noqa: F401
from harness_host import errors

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

KEY = "sk-from-the-variable"
# An MCP server with no tools, which writes down its variables as it starts.
SERVER = """
import json, os, sys
json.dump(dict(os.environ), open(sys.argv[1], "w"))
for line in sys.stdin:
    if "id" in (request := json.loads(line)):
        about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "s", "version": "1"}}
        replies = {"initialize": about | {"capabilities": {}}, "tools/list": {"tools": []}}
        reply = {"error": {"code": -32601, "message": "unknown method"}}
        if request["method"] in replies:
            reply = {"result": replies[request["method"]]}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


def own_provider(own):
    own.configure(
        f'model_provider = "corp"\n[model_providers.corp]\nname = "Corp"\nbase_url = "{own.url}"\n'
        'env_key = "CORP_PASS"\nenv_http_headers = { x-team = "CORP_TEAM" }',
        redirected=False,
    )


async def test_the_users_provider_gets_its_own_variables_and_no_other_key(own, model, monkeypatch):
    own_provider(own)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("CORP_TEAM", "the-blue-team")
    async with own.host(access="full") as host:
        with pytest.raises(errors.ConfigError, match="CORP_PASS"):
            await host.run("go")
        for key in ("first-corp-secret", "second-corp-secret"):
            monkeypatch.setenv("CORP_PASS", key)
            output, _ = await own.output(host.session("s"), "env")
            assert (own.key_used, model.requests[-1].headers["x-team"]) == (key, "the-blue-team")
            assert "PATH=" in output
            assert not any(secret in output for secret in (key, KEY, "the-blue-team"))


async def test_a_key_in_codexs_env_file_is_used_and_hidden(own):
    own_provider(own)
    (own.path / ".env").write_text("CORP_PASS=from-the-env-file\n")
    async with own.host() as host:
        output, _ = await own.output(host, "env")
    assert own.key_used == "from-the-env-file"
    assert "from-the-env-file" not in output


@pytest.mark.parametrize("where", ["file", "command"])
async def test_an_mcp_server_gets_the_variables_that_it_names(own, home, monkeypatch, where):
    own.log_in()
    monkeypatch.setenv("FOR_THE_SERVER", "only-for-the-server")
    arguments = json.dumps(["-ISc", SERVER, f"{home}/seen"])
    setting = (
        f'mcp_servers.s={{command = "{sys.executable}", args = {arguments}, required = true, '
        'env_vars = ["FOR_THE_SERVER", "LANG"]}'
    )
    own.configure(setting if where == "file" else "")
    command = [*own.command, "-c", setting] if where == "command" else None
    async with own.host(command=command) as host:
        output, _ = await own.output(host, "env")
    assert json.loads((home / "seen").read_text())["FOR_THE_SERVER"] == "only-for-the-server"
    assert "only-for-the-server" not in output
    assert "LANG=C.UTF-8" in output


async def test_the_organization_and_project_go_to_openai_alone(own, model, monkeypatch):
    async def headers(**provider):
        async with own.host(provider=provider) as host:
            await host.run("go")
        return [model.requests[-1].headers.get(f"openai-{n}") for n in ("organization", "project")]

    for name, value in {"ORGANIZATION": "org-1", "PROJECT": "proj-1", "API_KEY": KEY}.items():
        monkeypatch.setenv(f"OPENAI_{name}", value)
    assert await headers() == ["org-1", "proj-1"]
    own.log_in()
    assert await headers() == ["org-1", "proj-1"]
    assert await headers(baseUrl=own.url, agentRuntime={"id": "codex"}) == [None, None]


async def test_codex_api_key_beats_the_login_with_a_notice(own, monkeypatch):
    own.log_in()
    monkeypatch.setenv("CODEX_API_KEY", KEY)
    async with own.host() as host:
        output, notices = await own.output(host, "env")
    assert own.key_used == KEY
    assert "CODEX_API_KEY is set" in notices
    assert KEY not in output


async def test_openai_base_url_takes_a_key_but_never_the_login(own, model, monkeypatch):
    own.configure("", redirected=False)
    monkeypatch.setenv("OPENAI_BASE_URL", own.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    async with own.host(model="codex/gpt-5.5") as host:
        await host.run("go")
        assert own.key_used == KEY
        own.log_in()
        async with host.stream("go") as turn:
            async for event in turn:
                if "OPENAI_BASE_URL" in getattr(event, "message", ""):
                    break
            else:
                pytest.fail("no notice names the variable")
    assert LOGIN not in str([request.headers for request in model.requests])


@pytest.mark.parametrize("name", ["CODEX_CA_CERTIFICATE", "SSL_CERT_FILE"])
async def test_a_missing_certificate_file_fails_only_what_needs_it(own, monkeypatch, name):
    own.log_in()
    monkeypatch.setenv(name, "/nowhere/ca.pem")
    monkeypatch.setenv("ALL_PROXY", own.url.replace("http:", "socks:"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    async with own.host() as host:
        with pytest.raises(errors.ConfigError, match=f"{name} names /nowhere/ca.pem"):
            await host.run("go")
    async with own.host(provider={"baseUrl": own.url, "agentRuntime": {"id": "codex"}}) as host:
        assert await notices_of(host) == ""


async def test_codex_gets_its_own_certificate_variable(own, home, monkeypatch):
    own.log_in()
    (certificates := home / "ca.pem").write_text("-----BEGIN CERTIFICATE-----")
    monkeypatch.setenv("CODEX_CA_CERTIFICATE", str(certificates))
    noting = ["/bin/sh", "-c", f'echo "$CODEX_CA_CERTIFICATE" > {home}/seen; exec "$@"', "sh"]
    async with own.host(command=[*noting, *own.command]) as host:
        await host.run("go")
    assert (home / "seen").read_text() == f"{certificates}\n"


async def test_a_missing_home_is_named(own, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", "/nowhere/codex")
    async with own.host() as host:
        with pytest.raises(errors.ConfigError, match="CODEX_HOME"):
            await host.run("go")
