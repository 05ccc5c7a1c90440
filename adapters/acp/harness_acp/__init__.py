"""Runs any agent that speaks version 1 of the Agent Client Protocol."""

from harness_protocol import Manifest, Plugin, PluginApi


def _register(api: PluginApi) -> None:
    for id, settings in api.harnesses.items():
        if settings.kind == "acp":
            from harness_acp._harness import AcpHarness  # Most hosts have none.

            api.register_harness(AcpHarness(id, settings))


plugin = Plugin("acp", Manifest(description='Harnesses of kind "acp"', essential=True), _register)

__all__ = ["plugin"]
