from types import SimpleNamespace

import pytest

import harness_acp
import harness_claude
import harness_codex
import harness_embedded
from harness_protocol import HarnessSettings


@pytest.fixture
def contracts():
    """Each runtime's contract, as its plugin registers it. No program is started."""
    registered = []
    api = SimpleNamespace(
        config={},
        harnesses={"opencode": HarnessSettings(kind="acp", command=("opencode",), asks_first=True)},
        register_harness=registered.append,
        register_provider=lambda provider: None,
    )
    for adapter in (harness_codex, harness_claude, harness_embedded, harness_acp):
        adapter.plugin.register(api)
    return {harness.id: harness.contract for harness in registered}
