from functools import partial

import pytest

import programs
from codex.support import VARIANTS
from harness_host import Host
from harness_host.testing import ScriptedModel


@pytest.fixture(params=VARIANTS, ids="-".join)
def variant(request):
    """Every release, loop and kind of model, but not every combination: real programs are slow."""
    return request.param


@pytest.fixture
def release(variant):
    return variant[0]


@pytest.fixture
def anyio_backend(variant):
    return variant[1]


@pytest.fixture
def model_name(variant):
    return variant[2]


@pytest.fixture
def codex_command(release):
    return programs.codex(release)


@pytest.fixture
def model(model_name):
    with ScriptedModel() as model:
        model.config = partial(model.config, model=model_name)
        yield model


@pytest.fixture
def open_host(model, codex_command, workspace):
    """Makes a host on real Codex, whose model is `model`. `config` adds top-level keys."""

    def make(*, config=None, harness=None, **options):
        base = model.config("codex", codex_command, harness=harness)
        return Host({**base, **(config or {})}, workspace=workspace, **options)

    return make
