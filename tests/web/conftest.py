import json

import pytest

import programs
from each_store import reused_database, store_url  # noqa: F401
from harness_host.testing import ScriptedModel


@pytest.fixture
def model(home, monkeypatch):
    """A scripted model, which the commands that a test starts reach through real Codex."""
    with ScriptedModel() as model:
        (home / "config.json").write_text(json.dumps(model.config("codex", programs.codex())))
        monkeypatch.setenv("HARNESS_HOST_CONFIG", str(home / "config.json"))
        yield model
