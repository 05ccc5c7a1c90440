import pytest

from harness_host.testing import ScriptedModel


@pytest.fixture
def anyio_backend():
    """The command runs on nothing else."""
    return "asyncio"


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model
