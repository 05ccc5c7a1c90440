import pytest

from harness_host.testing import ScriptedModel


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model
