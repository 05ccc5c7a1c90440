"""What `doctor` says of the sandbox, and of what agents ask of their runtimes."""

import json
import sys

import pytest

from cli.support import cli, configure
from harness_host.testing import ScriptedModel
from wire.support import ECHO_PY
from wire.support import config as stdio_config

pytestmark = pytest.mark.slow


def examine(config, **agent):
    """The exit code, and the messages of each status."""
    config["agents"]["defaults"] |= agent
    absent = {name: {"command": "/nonexistent"} for name in ("codex", "claude-cli")}
    config["harnesses"] = absent | config.get("harnesses", {})
    done = cli("doctor", "--json", "--config", configure(config))
    found = {status: [] for status in ("ok", "note", "warning", "error")}
    for finding in json.loads(done.stdout)["findings"]:
        found[finding["status"]].append(finding["message"])
    return done.returncode, found


@pytest.fixture
def embedded():
    with ScriptedModel() as model:
        yield model.config("embedded")


def test_a_missing_sandbox_fails_only_an_agent_that_asks_for_one(embedded, home, monkeypatch):
    monkeypatch.setenv("PATH", str(home))
    code, found = examine(embedded)
    assert code == 0
    assert any("no bwrap and no socat" in note for note in found["note"])
    code, found = examine(embedded, osSandbox=True)
    [error] = found["error"]
    assert (code, "osSandbox" in error, "bubblewrap" in error) == (1, True, True)


@pytest.mark.natives
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has bubblewrap.")
def test_a_sandbox_that_starts_passes(embedded):
    code, found = examine(embedded, osSandbox=True)
    assert (code, found["error"]) == (0, [])
    assert "a sandbox can start" in found["ok"]


def test_a_network_that_is_off_without_a_sandbox_is_a_warning(embedded):
    [warning] = examine(embedded, network=False)[1]["warning"]
    assert "set osSandbox" in warning
    assert examine(embedded, network=False, osSandbox=True)[1]["warning"] == []


def test_every_missing_folder_and_lacking_option_is_named_at_once(home):
    folders = {"writable": ["./gone", "./lost"], "skills": ["./absent", str(home)]}
    code, found = examine(
        stdio_config(ECHO_PY), access="full", maxTokens=9, network=True, **folders
    )
    *missing, lacking = found["error"]
    assert code == 1
    for name, error in zip(("gone", "lost", "absent"), missing, strict=True):
        assert f"{home / name}, which is not a directory" in error
    assert "cannot honour network, skills, maxTokens;" in lacking
    assert [f"{home}, which holds no skill" in warning for warning in found["warning"]] == [True]
