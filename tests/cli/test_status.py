"""`status` and `harnesses`."""

import json
import os
import subprocess

import click

import programs
from cli.support import Terminal, cli, configure
from harness_codex.testing import FakeCodex
from harness_host.testing import ScriptedModel


def fields(text):
    return dict(line.split(": ", 1) for line in text.splitlines())


def test_status_has_a_line_for_each_layer_and_starts_nothing(fake_codex):
    shown = fields(cli("status").stdout)
    assert list(shown)[:4] == ["Model", "Runtime", "Execution", "Channel"]
    assert (shown["Model"], shown["Runtime"]) == ("openai/gpt-5.5", "codex")
    assert fake_codex.launches == []


def test_status_json_is_the_selection_record(fake_codex):
    record = json.loads(cli("status", "--json", "--model", "openai/gpt-5.4").stdout)
    keys = {"model", "runtime", "reason", "policy", "candidates", "execution", "channel"}
    assert (set(record), record["model"]) == (keys, "openai/gpt-5.4")


def test_status_exits_3_on_a_refused_pin(fake_codex):
    done = cli("status", "--json", "--runtime", "absent")
    assert (done.returncode, json.loads(done.stdout)["error"]["kind"]) == (3, "selection")


def test_status_follows_the_agent():
    config = configure({"agents": {"list": [{"id": "reviewer", "model": "openai/gpt-5.4"}]}})
    shown = fields(cli("status", "--config", config, "--agent", "reviewer").stdout)
    assert shown["Model"] == "openai/gpt-5.4"


def test_status_shows_the_previous_runtime_only_when_it_differs():
    with ScriptedModel() as model:
        words = ("--config", configure(model.config("embedded")), "--session", "work")
        cli("run", *words, "hi")
    assert "Previous runtime" not in fields(cli("status", *words).stdout)
    shown = fields(cli("status", *words, "--runtime", "codex").stdout)
    assert (shown["Runtime"], shown["Previous runtime"]) == ("codex", "embedded")


def test_harnesses_lists_version_auth_models_and_contract():
    with FakeCodex(version="0.150.0") as fake:
        config = configure({**fake.config(), "plugins": {"deny": ["claude-cli"]}})
        listed = json.loads(cli("harnesses", "--config", config, "--json").stdout)
        shown = cli("harnesses", "--config", config).stdout
        fake.version = "0.124.0"
        refused = cli("harnesses", "--config", config).stdout
    codex = {harness["id"]: harness for harness in listed}["codex"]
    assert (codex["version"], codex["auth"]["state"]) == ("0.150.0", "ready")
    assert codex["contract"]["hostTools"]
    for fact in ("✓ codex", "Version: 0.150.0", "Auth: ready", codex["models"][0], "embedded"):
        assert fact in shown
    assert "✗ codex" in refused
    assert "0.125.0" in refused


def test_harnesses_marks_a_missing_login_and_wraps_to_the_terminal():
    with FakeCodex(logged_in=False) as fake:
        config = configure({**fake.config(), "plugins": {"deny": ["claude-cli"]}})
        narrow = 'stty cols 60; exec "$@"'
        with Terminal("harnesses", "--config", config, shell=narrow) as terminal:
            assert terminal.wait() == 0
    lines = click.unstyle(terminal.text).splitlines()
    assert lines[0].startswith("! codex")
    assert all(len(line) <= 60 for line in lines if "/" not in line)
    assert any(line.startswith("    ") for line in lines)


def test_what_the_encoding_lacks_is_escaped(fake_codex):
    done = cli("status", "--model", "openai/模", env={**os.environ, "PYTHONIOENCODING": "latin-1"})
    assert fields(done.stdout)["Model"] == r"openai/\u6a21"


def test_a_full_disk_is_an_error_and_no_crash(fake_codex):
    line = ["sh", "-c", '"$0" status > /dev/full', programs.HARNESS_HOST]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, done.stderr.rpartition(":")[0]) == (1, "error: cannot write to stdout")
