import pytest

pytest.register_assert_rewrite("cluster.support")

from cluster.support import open_service  # noqa: E402


@pytest.fixture
def anyio_backend():
    """The loop of the test's own process does not matter here."""
    return "asyncio"


@pytest.fixture
def engine():
    """`temporal`, or `postgres` for PostgreSQL alone. A test overrides this by a parameter."""
    return "temporal"


@pytest.fixture
async def service(home, postgres_url, temporal_address):
    async with open_service(home, postgres_url, temporal_address) as service:
        yield service


@pytest.fixture
def temporal_address(request, engine):
    return request.getfixturevalue("temporal").address if engine == "temporal" else None
