import pytest


@pytest.fixture(params=[pytest.param("0.125.0", marks=pytest.mark.repeat), "0.177.3"])
def version(request):
    """An old release and a new one, for the faults that they show differently."""
    return request.param
