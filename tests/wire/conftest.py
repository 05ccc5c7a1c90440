import pytest

from wire.support import ECHO_NODE, ECHO_PY, Strings


@pytest.fixture
def puppet(home):
    return Strings(home)


@pytest.fixture(
    params=[
        pytest.param(ECHO_PY, id="python"),
        pytest.param(ECHO_NODE, id="node", marks=pytest.mark.natives),
    ]
)
def echo(request):
    return request.param
