"""`doctor --fix` brings a config up to date, and keeps what it meant."""

import json
import stat
from pathlib import Path

import pytest

from harness_host import Host
from harness_host.doctor import fix_config
from harness_protocol.errors import ConfigError, SelectionError

CASES = json.loads((Path(__file__).parents[1] / "cases" / "doctor.json").read_text())
LEGACY = '{"agents": {"defaults": {"model": "codex/gpt-5.5"}}}'
HARNESSES = {
    "codex": {"command": "true"},
    "mine": {"kind": "stdio", "command": "true", "providers": ["acme", "openai"], "auto": False},
}


@pytest.fixture
def path(home):
    return home / "config.json5"


def fix(path, config):
    """The config after a fix, which a second one must leave alone."""
    path.write_text(json.dumps(config))
    fix_config(Host(path))
    once, files = path.read_bytes(), set(path.parent.iterdir())
    assert fix_config(Host(path)) is None
    assert (path.read_bytes(), set(path.parent.iterdir())) == (once, files)
    return json.loads(once)


def meaning(config):
    """Who runs each agent's models, and whether embedded may stand in."""
    host, found = Host(config), {}
    for name, agent in host.config.agents.items():
        for index, ref in enumerate((agent.model, *agent.fallbacks)):
            try:
                selection = host.select(ref, agent=name)
                found[name, index] = selection.runtime, selection.policy.fallback
            except SelectionError:
                found[name, index] = "refused"
    return found


def pin(id, **more):
    return {"agentRuntime": {"id": id, **more}}


def older(runtime, **more):
    return {"embeddedHarness": {"runtime": runtime, **more}}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_doctor_cases(case, path):
    assert fix(path, case["config"]) == case["expect"]


CHAIN = {"model": {"primary": "openai/gpt-5.5", "fallbacks": ["acme/m1", "other/m2"]}}
OLDER_AGENTS = {
    "the default model": {"defaults": older("pi")},
    "a chain": {"defaults": CHAIN | older("mine")},
    "a fallback": {"defaults": CHAIN | older("codex", fallback="pi")},
    "auto with no fallback": {"defaults": CHAIN | older("auto", fallback="none")},
    "a model's own pin": {"defaults": CHAIN | older("pi") | {"models": {"acme/m1": pin("mine")}}},
    "an agent's own model": {"defaults": older("mine"), "list": [{"id": "a", "model": "acme/m1"}]},
    "an agent's own pin": {"defaults": CHAIN | older("mine"), "entries": {"A": older("pi")}},
    "an agent's own auto": {"defaults": CHAIN | older("mine"), "entries": {"a": older("auto")}},
    "an agent's own fallback": {
        "defaults": CHAIN | older("codex"),
        "entries": {"a": {"embeddedHarness": {"fallback": "pi"}}},
    },
    "an agent's wildcard": {
        "defaults": CHAIN | older("pi"),
        "entries": {"a": {"models": {"acme/*": pin("mine")}}},
    },
    "only one agent": {"list": [{"id": "a"} | older("pi"), {"id": "b"}]},
    "an alias": {"defaults": {"model": "m", "models": {"ACME/m1": {"alias": "m"}}} | older("mine")},
    "a legacy ref": {"defaults": {"model": "Codex/gpt-5.5"} | older("codex", fallback="none")},
    "a legacy ref kept off codex": {"defaults": {"model": "openai-codex/gpt-5.5"} | older("pi")},
}


@pytest.mark.parametrize("key", ["embeddedHarness", "agentRuntime"])
@pytest.mark.parametrize("agents", OLDER_AGENTS.values(), ids=OLDER_AGENTS)
def test_selection_after_the_fix_is_what_the_older_rule_chose(agents, key, path, caplog):
    config = {"agents": agents, "harnesses": HARNESSES}
    meant = meaning(config | {"runtimeSelection": "session"})
    if key == "agentRuntime":
        text = json.dumps(config).replace("embeddedHarness", key).replace('"runtime"', '"id"')
        config = json.loads(text)
    assert meaning(fix(path, config)) == meant
    assert "does not choose" not in caplog.text


def test_a_pin_moves_with_its_fallback_and_a_providers_pin_still_wins(path):
    providers = {"models": {"providers": {"acme": pin("pi")}}}
    chain = {"model": {"primary": "openai/gpt-5.5", "fallbacks": ["acme/m1"]}}
    fixed = fix(path, providers | {"agents": {"defaults": chain | older("codex", fallback="none")}})
    models = {"models": {"openai/gpt-5.5": pin("codex", fallback="none")}}
    assert fixed == providers | {"agents": {"defaults": chain | models}}


def test_a_pin_does_not_spread_to_another_agents_model_that_it_cannot_run(path):
    own = {"model": "anthropic/m"}
    catalog = {"models": {"anthropic/other": {}, "openai/gpt-5.4": {}}}
    config = {"agents": {"defaults": catalog, "entries": {"a": own | pin("claude-cli")}}}
    models = {"anthropic/m": pin("claude-cli"), "anthropic/other": pin("claude-cli")}
    assert fix(path, config)["agents"]["entries"]["a"] == own | {"models": models}


def test_the_session_rule_keeps_its_embedded_harness(path):
    config = {"runtimeSelection": "session", "agents": {"defaults": older("pi")}}
    assert fix(path, config) == config


def test_a_legacy_key_joins_the_entry_of_its_new_ref(path):
    models = {"codex/m": {"alias": "c"}, "OpenAI/m": {"streaming": False}}
    fixed = fix(path, {"agents": {"defaults": {"model": "c", "models": models}}})
    entry = {"alias": "c", "streaming": False} | pin("codex")
    assert fixed == {"agents": {"defaults": {"model": "c", "models": {"openai/m": entry}}}}


@pytest.mark.parametrize(
    ("openai", "models"),
    [
        ({"baseUrl": "http://127.0.0.1:1/v1"}, {}),
        ({"apiKey": "billed-by-the-token"}, {}),
        ({}, {"openai/gpt-5.5": pin("embedded")}),
        ({}, {"openai/gpt-5.5": {"params": {"temperature": 0}}}),
    ],
)
def test_a_legacy_ref_stays_if_the_new_one_means_something_else(openai, models, path):
    config = {
        "models": {"providers": {"openai": openai}},
        "agents": {"defaults": {"model": "codex/gpt-5.5", "models": models}},
    }
    assert fix(path, config) == config


def test_no_secret_is_expanded_into_the_file_or_shown_in_the_diff(path, monkeypatch):
    monkeypatch.setenv("KEY", "sk-from-the-environment")
    settings = {"apiKey": "sk-written-in-the-file", "model": "codex/m", "instructions": "${KEY}"}
    path.write_text(json.dumps({"agents": {"defaults": settings}}))
    diff = fix_config(Host(path)).diff
    assert {'-      "model": "codex/m",', '+      "model": "openai/m",'} <= {*diff.splitlines()}
    assert '"apiKey": "[redacted]"' in diff
    assert "sk-" not in diff
    fixed = json.loads(path.read_text())["agents"]["defaults"]
    assert (fixed["apiKey"], fixed["instructions"]) == ("sk-written-in-the-file", "${KEY}")


def test_backups_are_exact_private_and_never_overwritten(path):
    texts = [f"\ufeff// {number}\r\n{LEGACY}".encode() for number in range(2)]
    for text in texts:
        path.write_bytes(text)
        path.chmod(0o600)
        assert fix_config(Host(path)).comments_lost
    backups = sorted(path.parent.glob("*.bak*"))
    assert [backup.read_bytes() for backup in backups] == texts
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}


def test_a_url_is_not_a_comment(path):
    path.write_text('{a: \'http://x\', b: "/*\\"//", ' + LEGACY[1:])
    assert not fix_config(Host(path)).comments_lost


def test_a_link_stays_a_link(path, home):
    (home / "real.json").write_text(LEGACY)
    path.symlink_to("real.json")
    fix_config(Host(path))
    assert path.is_symlink()
    assert Host(home / "real.json").config.agent().model == "openai/gpt-5.5"


def test_a_failed_write_leaves_the_file_whole(path, monkeypatch):
    def fsync(descriptor):
        if path.with_suffix(".json5.bak").exists():
            raise OSError(28, "No space left on device")

    path.write_text(LEGACY)
    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(ConfigError, match="No space left"):
        fix_config(Host(path))
    assert [file.read_text() for file in path.parent.iterdir()] == [LEGACY, LEGACY]
