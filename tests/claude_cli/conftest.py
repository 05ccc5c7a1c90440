import pytest

from claude_cli.desk import Desk, Gateway
from harness_host.testing import ScriptedModel


@pytest.fixture
def desk(workspace, monkeypatch):
    with ScriptedModel() as model, Gateway(model) as gateway:
        yield Desk(gateway, workspace, monkeypatch)
