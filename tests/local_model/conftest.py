import pytest


@pytest.fixture
def anyio_backend():
    """One event loop is enough here, since a real model takes seconds for each turn."""
    return "asyncio"
