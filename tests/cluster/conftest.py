import pytest


@pytest.fixture
def anyio_backend():
    """The loop of the test's own process does not matter here."""
    return "asyncio"
