import pytest

import programs
from harness_host import Host
from harness_host.testing import ScriptedModel


@pytest.fixture(
    params=[
        ("extra", "asyncio"),
        pytest.param(("extra", "trio"), marks=pytest.mark.repeat),
        pytest.param(("0.125.0", "trio"), marks=pytest.mark.natives),
        pytest.param(("newest", "asyncio"), marks=pytest.mark.natives),
    ],
    ids="-".join,
)
def release_and_loop(request):
    """Every release and both loops, without every pair of them: real programs are slow."""
    return request.param


@pytest.fixture
def anyio_backend(release_and_loop):
    return release_and_loop[1]


@pytest.fixture
def release(release_and_loop):
    return release_and_loop[0]


@pytest.fixture
def codex_command(release):
    return programs.codex(release)


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
def open_host(model, codex_command, workspace):
    """Makes a host on real Codex, whose model is `model`. `config` adds top-level keys."""

    def make(*, config=None, harness=None, **options):
        base = model.config("codex", codex_command, harness=harness)
        return Host({**base, **(config or {})}, workspace=workspace, **options)

    return make
