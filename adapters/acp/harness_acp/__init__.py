"""Runs any agent that speaks version 1 of the Agent Client Protocol."""

from harness_acp._harness import AcpHarness
from harness_protocol import Manifest, Plugin, PluginApi


def _register(api: PluginApi) -> None:
    for id, settings in api.harnesses.items():
        if settings.kind == "acp":
            api.register_harness(AcpHarness(id, settings))


plugin = Plugin("acp", Manifest(description='Harnesses of kind "acp"', essential=True), _register)

__all__ = ["AcpHarness", "plugin"]
