"""Configs as people really have them."""

import json
import re
from pathlib import Path

import json5
import jsonschema
import pytest

from harness_host.config import config_schema, load_config
from harness_protocol.errors import ConfigError

OPENCLAW = Path(__file__).with_name("openclaw.json5")
SECRET = "sk-never-print-this"
PLAIN = '{"agents": {"defaults": {"model": "acme/m1"}}}'


@pytest.fixture
def load(home):
    def load(content):
        path = home / "etc" / "config.json5"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


def refusal(load, content):
    with pytest.raises(ConfigError) as caught:
        load(content)
    return str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN,
        "// mine\r\n{\r\n  agents: { /* all */ defaults: { model: 'acme/m1', }, },\r\n}\r\n",
        "{agents: {defaults: {model: {primary: 'acme/m1'}, workspace: null, contextTokens: 1e5}}}",
    ],
)
def test_every_way_of_saving_means_the_same(load, text):
    assert load(text).agent().model == "acme/m1"


def test_no_config_means_the_default_model_read_only():
    config = load_config()
    assert (config.path, config.agent().model, config.agent().access) == (
        None,
        "openai/gpt-5.5",
        "read-only",
    )


def test_the_variable_comes_before_the_users_folder(home, monkeypatch):
    own = home / ".config" / "harness-host" / "config.json5"
    own.parent.mkdir(parents=True)
    own.write_text(PLAIN)
    assert load_config().path == own
    (home / "other.json").write_text("{}")
    monkeypatch.setenv("HARNESS_HOST_CONFIG", "~/other.json")
    assert load_config().path == home / "other.json"
    assert load_config(own).path == own


def test_a_named_config_must_exist(home, monkeypatch):
    with pytest.raises(ConfigError, match=r"gone\.json5: cannot read it"):
        load_config(home / "gone.json5")
    with pytest.raises(ConfigError, match="cannot read it"):
        load_config(home)
    monkeypatch.setenv("HARNESS_HOST_CONFIG", str(home / "gone.json5"))
    with pytest.raises(ConfigError, match=r"gone\.json5"):
        load_config()


def test_the_working_directory_is_never_searched(workspace, monkeypatch):
    for name in ("config.json5", "openclaw.json", "harness-host/config.json5"):
        (workspace / name).parent.mkdir(exist_ok=True)
        (workspace / name).write_text(PLAIN)
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("XDG_CONFIG_HOME", ".")
    assert load_config().path is None


def test_paths_start_from_the_file(load, home):
    (home / "etc").mkdir()
    (home / "etc" / "mine.py").touch()
    config = load("""{
      agents: {defaults: {workspace: "../work"}},
      researchCapture: "~/turns.jsonl",
      harnesses: {
        a: {command: ["bin/a", "mine.py", "./later.txt", "org/model", "--acp"], env: {H: "~/h"}},
        b: {command: "~/b --name 'two words'"},
      },
      mcp: {servers: {m: {command: "python", args: ["mine.py"], env: {PORT: 1, DEBUG: true}}}},
    }""")
    etc = home / "etc"
    assert config.agent().workspace == f"{home}/work"
    assert config.research_capture == f"{home}/turns.jsonl"
    assert config.harnesses["a"].command == (
        *(f"{etc}/{name}" for name in ("bin/a", "mine.py", "later.txt")),
        "org/model",
        "--acp",
    )
    assert config.harnesses["a"].env == {"H": f"{home}/h"}
    assert config.harnesses["b"].command == (f"{home}/b", "--name", "two words")
    assert config.mcp.servers["m"].command == ("python", f"{etc}/mine.py")
    assert config.mcp.servers["m"].env == {"PORT": "1", "DEBUG": "true"}


def test_a_program_with_a_space_in_its_path_stays_whole(home):
    program = home / "My Apps" / "agent"
    program.parent.mkdir()
    program.touch()
    config = load_config({"harnesses": {"a": {"command": str(program)}}})
    assert config.harnesses["a"].command == (str(program),)


def test_a_variable_is_expanded_once_and_stays_one_word(load, monkeypatch):
    monkeypatch.setenv("NAME", "two ${WORDS}")
    config = load('{harnesses: {a: {command: "a ${NAME} $${NAME} ${lower} $NAME"}}}')
    assert config.harnesses["a"].command == ("a", "two ${WORDS}", "${NAME}", "${lower}", "$NAME")
    config.require_harness("a")


def test_an_unset_variable_stops_only_its_owner(load):
    config = load("""{
      harnesses: {a: {env: {KEY: "${A_KEY}"}}, b: {}},
      agents: {list: [{id: "x", workspace: "${X_DIR}"}]},
    }""")
    config.require_harness("b")
    assert config.agent().workspace is None
    with pytest.raises(ConfigError, match=r"harnesses\.a\.env\.KEY: the variable A_KEY is unset"):
        config.require_harness("a")
    with pytest.raises(ConfigError, match="X_DIR"):
        config.agent("x")


def test_an_unset_variable_never_drops_a_deny_rule(load):
    assert "tools.deny[0]: the variable NO is unset" in refusal(load, '{tools: {deny: ["${NO}"]}}')


def test_ids_are_read_in_any_case(load):
    config = load("""{
      harnesses: {Mine: {kind: "STDIO", command: "x", providers: ["Acme"]}},
      agents: {entries: {" Reviewer": {access: "Full"}}},
      plugins: {deny: ["CODEX"]},
    }""")
    assert (config.harnesses["mine"].kind, config.harnesses["mine"].providers) == (
        "stdio",
        ("acme",),
    )
    assert config.agent("REVIEWER").access == "full"
    assert config.plugins.deny == ("codex",)


def test_an_agent_inherits_what_it_does_not_set(load):
    config = load("""{
      tools: {deny: ["a"], toolSearch: {mode: "directory"}, codeMode: true},
      agents: {
        defaults: {model: {primary: "p/1", fallbacks: ["p/2"]}, timeoutSeconds: 9,
                   instructions: "Hi"},
        list: [
          {id: "own", model: "p/3", timeoutSeconds: 0, tools: {allow: ["b"], codeMode: false}},
          {id: "same", thinkingDefault: "max", experimental: {localModelLean: true}},
        ],
      },
    }""")
    own, same = config.agent("own"), config.agent("same")
    assert (own.model, own.fallbacks, own.timeout, own.instructions) == ("p/3", (), 0, "Hi")
    assert [(rules.allow, rules.deny) for rules in own.tool_rules] == [((), ("a",)), (("b",), ())]
    assert (own.tool_search.mode, own.code_mode, own.local_model_lean) == ("directory", None, False)
    assert (same.model, same.fallbacks, same.thinking) == ("p/1", ("p/2",), "max")
    assert (same.code_mode.timeout_ms, same.local_model_lean) == (10_000, True)
    assert config.agent().id is None
    with pytest.raises(ConfigError, match="did you mean 'same'"):
        config.agent("sme")


def test_a_whole_openclaw_config_loads(home):
    config = load_config(OPENCLAW)
    codex = config.harnesses["codex"]
    assert codex.command == (f"{home}/bin/codex", "app-server")
    assert codex.request_timeout_seconds == 60
    config.require_harness("codex")
    assert (config.agent().id, config.agent().code_mode) == ("main", None)
    assert config.mcp.servers == {}
    assert {"gateway", "models.mode", "agents.defaults.pdfModel", "tools.profile"} <= {
        *config.unused
    }


def test_an_escaped_emoji_is_one_character(load):
    config = load(r'{agents: {defaults: {instructions: "\ud83e\udd9e"}}}')
    assert config.agent().instructions == "🦞"


OPENCLAW_KEYS = {
    (): "acp accessGroups approvals audio broadcast browser canvasHost cli cron diagnostics "
    "discovery logging media memory nodeHost secrets security talk tts ui update web",
    ("agents", "defaults"): "blockStreamingDefault bootstrapMaxChars cliBackends contextInjection "
    "contextLimits elevatedDefault embeddedAgent embeddedPi fastModeDefault imageGenerationModel "
    "maxConcurrent mediaModels memorySearch modelPolicy reasoningDefault repoRoot skills "
    "systemPromptOverride timeFormat typingIntervalSeconds userTimezone utilityModel voiceModel",
    ("agents", "entries", "a"): "description groupChat heartbeat humanDelay memory subagents tts",
    ("models", "providers", "p"): "contextTokens contextWindow injectNumCtxForOpenAICompat "
    "localService maxTokens region request timeoutSeconds",
    ("tools",): "agentToAgent links loopDetection media message sandbox sessions subagents",
    ("plugins",): "bundledDiscovery installs",
    ("plugins", "entries", "p"): "apiKey env hooks llm subagent",
    ("mcp",): "apps sessionIdleTtlMs",
}


def nested(place, value):
    return {place[0]: nested(place[1:], value)} if place else value


@pytest.mark.parametrize(("place", "keys"), OPENCLAW_KEYS.items())
def test_openclaws_own_keys_are_not_taken_for_slips(place, keys):
    config = load_config(nested(place, dict.fromkeys(keys.split(), 1)))
    assert config.unused == tuple(".".join((*place, key)) for key in keys.split())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("timeout", 5),
        ("requires", {"bins": ["x"]}),
        ("requireApproval", False),
        ("require_approval", "never"),
    ],
)
def test_an_mcp_entry_from_another_host_may_keep_a_key_that_restricts_nothing(key, value):
    config = load_config({"mcp": {"servers": {"a": {"command": "x", key: value}}}})
    assert config.unused == (f"mcp.servers.a.{key}",)


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("models.providers.p.agentRunTime", "agentRuntime"),
        ("models.providers.p.agent_runtime", "agentRuntime"),
        ("models.providers.p.agentRuntme", "agentRuntime"),
        ("models.providers.p.runtime", "agentRuntime"),
        ("models.providers.p.baseURL", "baseUrl"),
        ("models.providers.p.agentRuntime.fallbak", "fallback"),
        ("models.provider", "providers"),
        ("agents.defaults.models.m.harness", "agentRuntime"),
        ("agents.defaults.model.fallbackModels", "fallbacks"),
        ("agents.entries.a.acess", "access"),
        ("agents.default", "defaults"),
        ("agent", "agents"),
        ("harness", "harnesses"),
        ("harnesses.a.asks_first", "asksFirst"),
        ("tool", "tools"),
        ("tools.dney", "deny"),
        ("tools.Deny", "deny"),
        ("tools.denied", "deny"),
        ("tools.denyList", "deny"),
        ("tools.blocklist", "deny"),
        ("tools.blacklist", "deny"),
        ("models.providers.p.agentHarness", "agentRuntime"),
        ("agents.defaults.thinking", "thinkingDefault"),
        ("agents.defaults.timeout", "timeoutSeconds"),
        ("plugins.entries.codex.config.app_server", "appServer"),
        ("tools.allowedTools", "allow"),
        ("plugins.entries.a.disabled", "enabled"),
    ],
)
def test_a_near_miss_is_refused_with_its_place_and_a_suggestion(path, meant):
    message = refusal(load_config, nested(path.split("."), "x"))
    assert message == f"{path}: unknown key; did you mean {meant!r}?"


@pytest.mark.parametrize(
    "path",
    [
        "agentRuntime",
        "agents.defaults.model.agentRuntime",
        "agents.defaults.deny",
        "models.providers.p.embeddedHarness",
        "agents.tools",
        "mcpServers",
        "defaults",
        "permissions",
        "agents.model",
        "agents.defaults.fallbacks",
        "models.baseUrl",
        "channels.telegram.agentRuntime",
    ],
)
def test_a_rule_in_the_wrong_place_is_refused(path):
    assert f"{path}: it has no effect here; move it to" in refusal(
        load_config, nested(path.split("."), {})
    )


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("tools.profile", "minimal"),
        ("tools.byProvider", {"openai": {"deny": ["exec"]}}),
        ("tools.exec.security", "allowlist"),
        ("tools.exec.ask", "always"),
        ("tools.fs.workspaceOnly", True),
        ("tools.web.search.enabled", False),
        ("tools.web.fetch.enabled", False),
        ("tools.exec", False),
        ("agents.defaults.sandbox", "read-only"),
        ("agents.defaults.sandbox.mode", "all"),
        ("agents.entries.a.sandbox.mode", "non-main"),
        ("agents.entries.a.tools.profile", "messaging"),
        ("plugins.enabled", False),
        ("mcp.servers.a.toolFilter", {"exclude": ["rm"]}),
    ],
)
def test_a_restriction_that_cannot_be_enforced_is_refused(path, value):
    message = refusal(load_config, nested(path.split("."), value))
    assert message.startswith(f"{path}: this restriction cannot be enforced; remove it and ")


@pytest.mark.parametrize("server", [{"sandbox": "read-only"}, {"mode": "guardian"}])
def test_access_may_not_undo_an_app_servers_limits(server):
    plugins = {"entries": {"codex": {"config": {"appServer": server}}}}
    assert load_config({"plugins": plugins}).agent().access == "read-only"
    wider = {"plugins": plugins, "agents": {"defaults": {"access": "full"}}}
    assert f"appServer.{next(iter(server))}: it cannot be enforced" in refusal(load_config, wider)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"tools": {"deny": ["a"], "deny": []}}', "tools.deny: duplicate key"),
        ("{gateway: [{port: 1, 'port': 2}]}", "gateway[0].port: duplicate key"),
        ("{harnesses: {a: {}, A: {}}}", "harnesses.A: duplicate of 'a'"),
        ('{agents: {defaults: {models: {"p/m": {}, "P/m": {}}}}}', '.models["P/m"]: duplicate'),
        ('{agents: {list: [{id: "a"}], entries: {A: {}}}}', "agents.entries.a: duplicate"),
        ("{agents: {entries: {a: {default: true}, b: {default: true}}}}", "default already"),
        ("{agents: {list: [{model: 'm'}]}}", "agents.list[0]: it needs the key 'id'"),
        ('{channels: {$include: "./more.json5"}}', "channels.$include: includes are not"),
        ('{"tools.deny": ["exec"]}', '["tools.deny"]: a key is not a path; nest it'),
        ("{agents: {a: {tools: {deny: ['exec']}}}}", "agents.a: it has no effect here; move it"),
        ("{models: {p: {agentRuntime: {id: 'a'}}}}", "move it to models.providers.<id>"),
        ("{bindings: [{agentRuntime: {id: 'a'}}]}", "bindings[0].agentRuntime: it has no effect"),
        ("{models: {providers: {p: {agentRuntime: 'a'}}}}", 'an object, as in { id: "codex" }'),
        ("{agents: {defaults: {access: '${UNSET}'}}}", "access: the variable UNSET is unset"),
        ('{tools: {deny: "exec"}}', "tools.deny: expected a list"),
        ("{agents: {defaults: {model: 5}}}", "expected a string in quotes or an object"),
        ("{agents: {defaults: {access: 'readonly'}}}", "did you mean 'read-only'?"),
        ("{agents: {defaults: {timeoutSeconds: -1}}}", "it must be at least 0"),
        ("{agents: {defaults: {timeoutSeconds: NaN}}}", "expected a finite number"),
        ("{agents: {defaults: {contextTokens: true}}}", "expected a whole number"),
        ("{harnesses: {a: {minVersion: 1.10}}}", "minVersion: expected a string in quotes"),
        ("{harnesses: {a: {kind: 'stdio'}}}", "harnesses.a: a harness with a kind needs a command"),
        ("{harnesses: {a: {command: 'x', args: []}}}", "harnesses.a.args: unknown key"),
        ('{harnesses: {a: {command: "x \'y"}}}', "harnesses.a.command: a quote is not closed"),
        ('{harnesses: {a: {command: "x\\0"}}}', "NUL"),
        ("{mcp: {servers: {a: {}}}}", "mcp.servers.a: it needs either a command or a url"),
        ("{agents: {defaults: {contextTokens: 1.5}}}", "expected a whole number"),
        ("\n", "it is empty; write {}"),
        ("[]", "the top level: expected an object"),
        ("{\n  a: 1\n  b: 2}", 'not valid JSON5: line 3 Unexpected "b"'),
        (PLAIN.encode("utf-16"), "save the file as UTF-8"),
        pytest.param("{a:" * 30 + "1" + "}" * 30, "nested more than 24", id="deep"),
        pytest.param("{a:" * 50_000, "nested more than 24", id="bottomless"),
        pytest.param("//" + "x" * 256 * 1024, "larger than the limit of 256 KiB", id="huge"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_place(load, home, text, expected):
    message = refusal(load, text)
    assert message.startswith(f"config {home}/etc/config.json5: ")
    assert expected in message


@pytest.mark.parametrize(
    "template",
    [
        "{models: {providers: {p: {apiKey: %s}}}}",
        "{models: {providers: {p: {apiKey: ['%s']}}}}",
        "{models: {providers: {p: {api_key: '%s'}}}}",
        "{models: {providers: {p: {apiKey: '%s', apiKey: ''}}}}",
        "{agents: {defaults: {access: '%s'}}}",
        '{harnesses: {a: {command: "x --key \'%s"}}}',
    ],
)
def test_an_error_never_prints_a_value(load, template):
    assert SECRET not in refusal(load, template % SECRET)


def test_a_mapping_is_copied_and_may_hold_paths(home):
    source = {"harnesses": {"a": {"command": (home / "a", "-v")}}}
    config = load_config(source)
    source["harnesses"].clear()
    assert config.harnesses["a"].command == (f"{home}/a", "-v")


def test_the_schema_describes_what_the_reader_takes():
    validator = jsonschema.Draft202012Validator(config_schema())
    validator.validate(json5.loads(OPENCLAW.read_text()))
    validator.validate({"harnesses": {"a": {"command": "a --b"}}})
    for case in json.loads((OPENCLAW.parents[1] / "cases" / "selection.json").read_text()):
        validator.validate(case["config"])
    assert not validator.is_valid({"tools": {"deny": "exec"}})


def test_the_manual_names_every_key():
    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    keys = {key for section in config_schema()["$defs"].values() for key in section["properties"]}
    assert keys - set(re.findall(r"\w+", manual)) == set()


def test_a_denied_group_must_be_a_known_one():
    load_config({"tools": {"deny": ["Group:FS", "group:automation"]}})
    message = refusal(load_config, {"agents": {"defaults": {"tools": {"deny": ["group:runtim"]}}}})
    assert message.startswith("agents.defaults.tools.deny[0]: there is no group:runtim; did you")


def app_server(id, harnesses=None, **section):
    entries = {id: {"config": {"appServer": section}}}
    return {"plugins": {"entries": entries, "deny": ["codex"]}, "harnesses": harnesses or {}}


@pytest.mark.parametrize("id", ["codex", "Claude-CLI"])
def test_an_app_server_section_is_read_like_the_hosts_own_keys(id, monkeypatch):
    monkeypatch.setenv("PROGRAM", "/opt/agent")
    config = load_config(app_server(id, command="${PROGRAM}", args="serve 'a b'", colour="red"))
    assert config.harnesses[id.lower()].command == ("/opt/agent", "serve", "a b")
    assert config.unused == (f"plugins.entries.{id.lower()}.config.appServer.colour",)
    assert "appServer.requestTimeoutMs: it must be at least 1" in refusal(
        load_config, app_server(id, requestTimeoutMs=0)
    )


def test_an_app_servers_other_transport_fails_only_that_harness():
    config = load_config(app_server("codex", transport="WebSocket"))
    config.require_harness("embedded")
    with pytest.raises(ConfigError, match=r'appServer\.transport: only "stdio"'):
        config.require_harness("codex")
    own = load_config(app_server("codex", {"codex": {"command": "mine"}}, transport="WebSocket"))
    own.require_harness("codex")
    assert own.harnesses["codex"].command == ("mine",)


@pytest.mark.parametrize("key", ["_appServer", "appServer_", "appServers"])
def test_a_section_that_was_renamed_to_switch_it_off_is_skipped(key):
    entries = {"codex": {"config": {key: {"command": "/opt/agent"}}}}
    assert load_config({"plugins": {"entries": entries}}).harnesses == {}
