"""Where the CLI is."""

import importlib.util
import os

from harness_protocol import HarnessSettings


def find_command(settings: HarnessSettings) -> tuple[str, ...] | None:
    """The configured command, else `claude` on PATH, else the copy in `claude-agent-sdk`."""
    from harness_protocol.transport import is_installed  # Only a pinned turn needs it.

    command = settings.command or ("claude",)
    if is_installed(command[0], settings.env):
        return command
    if settings.command:
        return None
    spec = importlib.util.find_spec("claude_agent_sdk")
    if spec is None or spec.origin is None:
        return None
    bundled = os.path.join(os.path.dirname(spec.origin), "_bundled", "claude")
    return (bundled,) if is_installed(bundled, {}) else None


def how_to_install(settings: HarnessSettings) -> str:
    if settings.command:
        return f"{settings.command[0]} was not found; correct harnesses.claude-cli.command"
    return (
        "the Claude CLI is not installed; put `claude` on PATH, run `pip install claude-agent-sdk`,"
        " or set harnesses.claude-cli.command"
    )
