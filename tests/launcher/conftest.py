import pytest

from harness_host.testing import ScriptedModel
from launcher.support import Far


@pytest.fixture
def far(home):
    with Far(home / "far") as far:
        yield far


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model
