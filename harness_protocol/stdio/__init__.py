"""Harness Protocol 1: the plugin that runs each configured harness of `kind: "stdio"`."""

from harness_protocol._contract.plugin import Manifest, Plugin, PluginApi


def _register(api: PluginApi) -> None:
    for id, settings in api.harnesses.items():
        if settings.kind == "stdio":
            from harness_protocol.stdio._harness import StdioHarness  # Most hosts have none.

            api.register_harness(StdioHarness(id, settings))


plugin = Plugin(
    "stdio",
    Manifest(description="Runs any program that speaks Harness Protocol 1.", essential=True),
    _register,
)

__all__ = ["plugin"]
