import pytest


@pytest.fixture(params=["0.125.0", "0.177.3"])
def version(request):
    """An old release and a new one, for the faults that they show differently."""
    return request.param
