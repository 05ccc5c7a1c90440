"""The runtime `claude-cli`: the Claude Code CLI, over its stream-json protocol."""

from harness_claude._harness import ClaudeHarness
from harness_protocol import HarnessSettings, Manifest, Plugin, PluginApi

__all__ = ["ClaudeHarness", "plugin"]


def _register(api: PluginApi) -> None:
    api.register_harness(ClaudeHarness(api.harnesses.get(ClaudeHarness.id, HarnessSettings())))


plugin = Plugin("claude-cli", Manifest(description="Runs turns on the Claude Code CLI"), _register)
