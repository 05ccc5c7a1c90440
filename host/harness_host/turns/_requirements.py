"""Refusing a turn that needs more than its runtime's contract offers."""

import re
from collections.abc import Collection

from harness_host._spec import TurnSettings
from harness_host.config import Config
from harness_host.plugins._context_engine import GuardedEngine
from harness_host.plugins._hooks import Hooks
from harness_protocol import Harness
from harness_protocol.errors import ConfigError, SelectionError

_TOOL_NAME = re.compile(r"(?!mcp__)[A-Za-z0-9_-]{1,64}")

_OPTIONS = {
    "project_instructions": "leave out a workspace's instructions; drop project_instructions",
    "os_sandbox": "run its commands in a sandbox; leave os_sandbox out",
    "network": "control its commands' network; leave network out",
    "writable": "let its agent write in more folders; leave writable out",
    "env": "set variables for one turn; leave env out",
    "skills": "load skills for one turn; leave skills out",
    "files": "take files; leave them out",
    "max_tokens": "report its tokens while a turn runs; leave max_tokens out",
    "max_tool_calls": "report each of its tool calls; leave max_tool_calls out",
    "credentials": "use a turn's own key; have credentials return None for it",
    "config": "take native settings; remove config from its entry in harnesses",
}


class Requirements:
    """Compares a contract with what a turn's options, the config and the plugins need."""

    def __init__(self, config: Config, hooks: Hooks, engine: GuardedEngine) -> None:
        self._config, self._hooks, self._engine = config, hooks, engine

    def check(self, harness: Harness, settings: TurnSettings, tools: Collection[str]) -> None:
        """Refuse a turn that needs something the harness cannot do. It is never run without it."""
        contract, access = harness.contract, settings.access
        unchecked = contract.native_tools and not contract.native_tool_hooks
        cannot = {
            f"enforce access {access}, only {', '.join(contract.access)}; ask for that": (
                access not in contract.access
            ),
            "take images; leave them out": settings.images and not contract.images,
            f"use host tools ({', '.join(tools)}); leave them out": (
                tools and not contract.host_tools
            ),
            "hold its own tools to tools.allow and tools.deny; lift those rules": (
                unchecked and settings.agent.tool_policy.restricts_native
            ),
            "put its own tools through before_tool_call; disable the plugin with that hook": (
                unchecked and self._hooks.has("before_tool_call")
            ),
            **dict.fromkeys(self._lacking(harness, settings), True),
            "use a context engine; disable that plugin": (
                self._engine.is_custom and not contract.context_engine
            ),
            "compact; reset the session": (
                settings.spec.kind == "compact" and contract.compaction == "none"
            ),
        }
        for what, is_needed in cannot.items():
            if is_needed:
                raise _cannot(harness, what)
        for name in tools:
            _check_tool_name(name, harness)

    def _lacking(self, harness: Harness, settings: TurnSettings) -> list[str]:
        """What the harness cannot do of the options that were given, each with its remedy."""
        own, contract = self._config.harnesses.get(harness.id), harness.contract
        asked = [*settings.features.asked, *(["files"] if settings.files else [])]
        asked += ["config"] if own and own.config else []
        if "max_tool_calls" in asked and (contract.native_tool_hooks or not contract.native_tools):
            asked.remove("max_tool_calls")  # Every call passes the host, which can count by itself.
        return [_OPTIONS[name] for name in asked if not getattr(contract, name)]


def require_credentials(harness: Harness) -> None:
    if not harness.contract.credentials:
        raise _cannot(harness, _OPTIONS["credentials"])


def _cannot(harness: Harness, what: str) -> SelectionError:
    return SelectionError(f"runtime {harness.id} cannot {what}, or pin another runtime")


def _check_tool_name(name: str, harness: Harness) -> None:
    if not _TOOL_NAME.fullmatch(name):
        raise ConfigError(
            f"a tool cannot be called {name!r}; use up to 64 letters, digits, _ and -, "
            "and do not begin with mcp__"
        )
    if name in harness.contract.reserved_names:
        raise ConfigError(
            f"a native tool of runtime {harness.id} would shadow the tool {name}; rename it"
        )
