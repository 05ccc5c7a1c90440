"""Each config goes through the real reader, and then runs a turn that shows what it is for."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import json5
import pytest
from jsonschema import validate

import programs
from acp_agents import real
from harness_host import HostError, blocking, tool
from harness_host.config import config_schema, load_config
from harness_host.testing import call, fail, say, shell
from manual.pages import Example, runs
from manual.shell import alias, install
from manual.support import SCENARIOS

CONFIGS = Example("json5", but=[SCENARIOS])
PLAIN_MCP = [sys.executable, programs.ROOT / "tests/tools/plain_mcp_server.py", "none"]
CRM = """
import socket, uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("crm")

@server.tool()
def token(context: Context) -> str:
    sent = context.request_context.request.headers["authorization"]
    return f"signed in: {sent == 'Bearer made-up-CRM_TOKEN'}"

listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(server.streamable_http_app())).run([listener])
"""


@pytest.fixture
def host_of(model, home, monkeypatch):
    """A host with a page's config. Each provider in it is moved to the scripted model."""

    def host_of(config, **options):
        for name in re.findall(r"\$\{(\w+)\}", config):
            monkeypatch.setenv(name, f"made-up-{name}")
        (home / "page.json5").write_text(
            re.sub(r'(?<=baseUrl: ")https?://[^/"]+', model.url, config)
        )
        return blocking.Host(home / "page.json5", **options)

    return host_of


def outcome(result):
    return result.runtime, result.text


# This is no `runs`, because to read a config is not yet to run it.
@pytest.mark.parametrize("block", CONFIGS.blocks, ids=str)
def test_a_config_loads_with_no_key_ignored_and_fits_the_schema(block, home, monkeypatch):
    config = block.code
    for name in re.findall(r"\$\{(\w+)\}", config):
        monkeypatch.setenv(name, "postgresql://127.0.0.1/db" if name == "DATABASE_URL" else "key")
    (home / "config.json5").write_text(config)
    loaded = load_config(home / "config.json5")
    assert (loaded.unused, loaded.unresolved) == ((), {})
    validate(json5.loads(config), config_schema())


@pytest.mark.natives
@runs(config=Example("json5", "fallbacks:", 'id: "reviewer"'))
def test_the_whole_config_has_a_fallback_and_an_agent_with_no_shell(config, host_of, model):
    install("gemini", programs.gemini()[0])
    model.script(fail(401), say("From Claude."), shell("touch made"), say("Reviewed."))
    with host_of(config) as host:
        result = host.run("Hello")
        assert [attempt.runtime for attempt in result.attempts] == ["codex", "claude-cli"]
        assert result.text == "From Claude."
        assert outcome(host.run("Review", agent="reviewer", access="full")) == (
            "codex",
            "Reviewed.",
        )
        assert host.select(model="google/gemini-2.5-pro").runtime == "gemini"
    assert not Path("made").exists()


@pytest.mark.slow
@runs(config=Example("json5", "fallbacks:", but=[Example("json5", 'id: "reviewer"')]))
def test_the_next_model_answers_when_the_first_fails(config, host_of, model):
    model.script(default=lambda request: fail(401) if "gpt" in request.model else say("Second."))
    with host_of(config) as host:
        assert host.run("Hello").text == "Second."
    assert model.requests[-1].model == "claude-opus-4-8"


@pytest.mark.slow
@runs(config=Example("json5", 'deny: ["exec", "web_search"]'))
def test_a_policy_takes_tools_away(config, host_of, model):
    for text, is_allowed in ((config, False), ("{}", True)):
        model.script(shell("touch made"), say("Done."))
        with host_of(text) as host:
            host.run("Make it", access="full")
        offered = [each["type"] for each in model.requests[-1].body["tools"]]
        assert (Path("made").exists(), "web_search" in offered) == (is_allowed, is_allowed)


@pytest.mark.slow
@runs(config=Example("json5", "toolSearch: true"))
def test_tool_search_hides_a_tool_that_can_still_be_found(config, host_of, model):
    @tool
    def refund(order: int) -> str:
        """Refund an order."""
        return "refunded"

    model.script(call("search_tools", query="refund"), say("Found."))
    with host_of(config, tools=[refund]) as host:
        host.run("Can you refund?")
    assert "refund" not in model.requests[0].tools
    assert "Refund an order." in model.requests[-1].tool_results[0]


@pytest.mark.slow
@runs(config=Example("json5", "maxThreads"))
def test_codex_from_the_path_runs_on_a_provider_of_your_own(config, host_of, model):
    install("codex", programs.codex()[0])
    with host_of(config) as host:
        assert outcome(host.run("Hello", model="local/gpt-5.5")) == ("codex", "ok")
    assert model.requests[0].headers["authorization"] == "Bearer made-up-LOCAL_KEY"


@pytest.mark.slow
@runs(config=Example("json5", "model_verbosity"))
def test_native_settings_reach_codex(config, host_of, model):
    install("docs-server", *PLAIN_MCP)
    with host_of(config) as host:
        assert outcome(host.run("Hello")) == ("codex", "ok")
    assert model.requests[0].body["text"]["verbosity"] == "low"


@pytest.mark.slow
@runs(settings=Example("toml", "default_permissions"))
def test_a_permission_profile_hides_a_folder_at_every_level(settings, model, home):
    for name in (".ssh", "notes"):
        (home / name).mkdir()
        (home / name / "file").write_text(f"seen in {name}\n")
    with Path(os.environ["CODEX_HOME"], "config.toml").open("a") as own:
        own.write(settings.replace("/home/me", str(home)))
    with blocking.Host({}) as host:
        for access in ("read-only", "workspace-write", "full"):
            model.script(
                shell(f"cat {home}/.ssh/file {home}/notes/file; touch {access}"), say("ok")
            )
            host.run("Look around", access=access)
            assert re.findall(r"seen in (\S+)", model.requests[-1].tool_results[-1]) == ["notes"]
    assert {path.name for path in Path().glob("[a-z]*")} == {"workspace-write", "full"}


@pytest.mark.natives
@runs(config=Example("json5", 'model: "anthropic/', '{ id: "claude-cli" }'))
def test_a_pinned_model_runs_on_the_claude_cli(config, host_of, model):
    with host_of(config) as host:
        assert outcome(host.run("Hello")) == ("claude-cli", "ok")
    assert model.requests[0].model == "claude-opus-4-8"


@pytest.mark.natives
@runs(config=Example("json5", 'language: "French"'))
def test_native_settings_reach_the_claude_cli(config, host_of, model):
    model.script(shell("git push origin"), say("Non."))
    with host_of(config, runtime="claude-cli", model="anthropic/claude-opus-4-8") as host:
        assert host.run("Publish", access="full").text == "Non."
    assert "French" in json.dumps(model.requests[0].body)
    assert "denied" in model.requests[-1].tool_results[0]


@pytest.mark.natives
@runs(config=Example("json5", '["gemini", "--acp"]'))
def test_gemini_runs_as_an_acp_agent(config, host_of, model):
    env = real.gemini_config(model)["harnesses"]["gemini"]["env"]
    del env["GEMINI_API_KEY"]
    install("gemini", "env", *map("=".join, env.items()), programs.gemini()[0])
    with host_of(config) as host:
        assert outcome(host.run("Hello")) == ("gemini", "ok")
    assert model.requests[0].model == "gemini-2.5-pro"
    assert model.requests[0].headers["x-goog-api-key"] == "made-up-GEMINI_API_KEY"


@pytest.mark.natives
@runs(config=Example("json5", '["codex-acp"]', '["claude-agent-acp"]'))
def test_both_official_acp_adapters_run(config, host_of, model, monkeypatch):
    monkeypatch.delenv("CODEX_HOME")  # codex-acp gets the settings of its other tests.
    for runtime, name, settings in (
        ("codex-acp", "codex-acp", real.codex_acp_config(model, "gpt-5.5")),
        ("claude-acp", "claude-agent-acp", real.claude_acp_config(model)),
    ):
        env = settings["harnesses"][runtime]["env"]
        env.pop("ANTHROPIC_API_KEY", None)
        install(name, "env", *map("=".join, env.items()), *programs.acp_adapter(name))
    with host_of(config) as host:
        assert outcome(host.run("Hello", runtime="codex-acp")) == ("codex-acp", "ok")
        result = host.run("Hello", runtime="claude-acp", model="anthropic/sonnet")
    assert outcome(result) == ("claude-acp", "ok")
    assert model.requests[-1].headers["x-api-key"] == "made-up-ANTHROPIC_API_KEY"


@pytest.mark.slow
@runs(config=Example("json5", "ollama:", "gateway:"))
def test_embedded_runs_on_each_provider(config, host_of, model):
    with host_of(config) as host:
        assert outcome(host.run("Hello")) == ("embedded", "ok")
        assert outcome(host.run("Hello", model="gateway/claude-opus-4-8")) == ("embedded", "ok")
    ollama, gateway = model.requests
    assert (ollama.api, ollama.body["temperature"]) == ("openai-completions", 0.2)
    assert (gateway.api, gateway.headers["x-team"]) == ("anthropic-messages", "support")
    assert gateway.headers["x-api-key"] == "made-up-GATEWAY_KEY"


@pytest.mark.slow
@runs(config=Example("json5", "maxSteps"))
def test_embedded_stops_at_its_limits(config, host_of, model, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
    limits = json5.loads(config)["plugins"]["entries"]["embedded"]["config"]
    model.script(*[call("read", path=".")] * limits["maxSteps"], default=fail(429, retry_after=0))
    with host_of(config, runtime="embedded") as host:
        with pytest.raises(HostError, match=str(limits["maxSteps"])):
            host.run("Go on for ever")
        with pytest.raises(HostError) as caught:
            host.run("Hello")
    assert caught.value.kind == "rate_limit"
    assert len(model.requests) == limits["maxSteps"] + 1 + limits["maxRetries"]


@pytest.mark.natives
@runs(config=Example("json5", "./files-server"))
def test_mcp_servers_run_on_stdio_and_http_and_ask_before_a_write(config, host_of, model, home):
    def approve(request):
        asked.append(request.tool)
        return True

    asked, note = [], home / "notes" / "a.txt"
    note.parent.mkdir()
    alias(home / "files-server", *programs.mcp_server("filesystem"))
    model.script(
        call("files__write_file", path=str(note), content="Hi"),
        call("crm__token"),
        say("Done."),
    )
    with subprocess.Popen([sys.executable, "-c", CRM], stdout=subprocess.PIPE, text=True) as crm:
        try:
            config = config.replace("https://crm.example.com", crm.stdout.readline().strip())
            with host_of(config, approve=approve) as host:
                assert host.run("Take a note").text == "Done."
        finally:
            crm.kill()
    assert (note.read_text(), asked) == ("Hi", ["files__write_file"])
    assert "signed in: True" in model.requests[-1].tool_results[-1]
