"""The `codex` runtime: turns on OpenAI's Codex, through `codex app-server`."""

from harness_codex._harness import CodexHarness
from harness_codex._plugin import plugin

__all__ = ["CodexHarness", "plugin"]
