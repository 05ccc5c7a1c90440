"""The pytest fixtures `fake_codex` and `scripted_model`.

pytest loads this module in every run wherever harness-host is installed, so it imports the rest
only when a fixture is used.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from harness_codex.testing import FakeCodex
    from harness_host.testing import ScriptedModel

# Whatever could lead a host or a runtime to the user's own config, state or account.
_PERSONAL = (
    "ANTHROPIC_",
    "CLAUDE_",
    "CODEX_",
    "DBUS_SESSION_",
    "GEMINI_",
    "HARNESS_HOST_",
    "OPENAI_",
    "OPENCLAW_",
    "OPENCODE_",
    "XDG_",
)


@pytest.fixture
def _harness_host_config(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Path:
    """Move the test to a scratch home, and return where a bare `Host()` now finds its config."""
    home = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if name.startswith(_PERSONAL):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("HARNESS_HOST_HOME", str(home / "state"))
    monkeypatch.setenv("HARNESS_HOST_CONFIG", str(home / "config.json5"))
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1", prepend=",")
    return home / "config.json5"


@pytest.fixture
def fake_codex(_harness_host_config: Path) -> Iterator["FakeCodex"]:
    """An open `FakeCodex`, in a scratch home whose config leads to it. Give it a `script`."""
    from harness_codex.testing import FakeCodex

    with FakeCodex() as fake:
        _harness_host_config.write_text(json.dumps(fake.config()))
        yield fake


@pytest.fixture
def scripted_model(_harness_host_config: Path) -> Iterator["ScriptedModel"]:
    """An open `ScriptedModel`, in a scratch home whose config runs it on the real Codex."""
    from harness_host.testing import ScriptedModel

    with ScriptedModel() as model:
        _harness_host_config.write_text(json.dumps(model.config()))
        yield model
