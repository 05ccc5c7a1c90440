from types import SimpleNamespace

import pytest

import harness_acp
import harness_claude
import harness_codex
import harness_embedded
from harness_host.testing import ScriptedModel
from harness_protocol import HarnessSettings
from runtimes.support import ACP_AGENTS, CONFIGS, case


def pytest_collection_modifyitems(items):
    """ACP agents are slow to start, so only opencode runs these tests on trio as well."""

    def repeats_opencode(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        is_official = params.get("runtime") in ("codex-acp", "claude-acp")
        return is_official and params.get("anyio_backend") == "trio"

    items[:] = [item for item in items if not repeats_opencode(item)]


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture(params=[case(runtime, repeat=runtime != "embedded") for runtime in CONFIGS])
def runtime(request):
    return request.param


@pytest.fixture
def contracts():
    """Each runtime's contract, as its plugin registers it. No program is started."""
    registered = []
    agent = HarnessSettings(kind="acp", command=("agent",), asks_first=True)
    api = SimpleNamespace(
        config={},
        harnesses=dict.fromkeys(ACP_AGENTS, agent),
        register_harness=registered.append,
        register_provider=lambda provider: None,
    )
    for adapter in (harness_codex, harness_claude, harness_embedded, harness_acp):
        adapter.plugin.register(api)
    return {harness.id: harness.contract for harness in registered}
