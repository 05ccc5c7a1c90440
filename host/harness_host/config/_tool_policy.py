"""`tools.allow` and `tools.deny`, for host and native tools alike."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from msgspec import Struct

from harness_host.config._shape import ToolRules
from harness_protocol import NATIVE_TOOLS

# Other hosts' names for what we call `exec` and `apply_patch`, and their groups.
_ALSO_MEANS = {
    "bash": ("exec",),
    "shell": ("exec",),
    "exec_command": ("exec",),
    "apply-patch": ("apply_patch",),
    "write": ("apply_patch",),
    "edit": ("apply_patch",),
    "group:fs": ("read", "write", "edit", "apply_patch"),
    "group:runtime": ("exec", "process", "code_execution"),
    "group:web": ("web_search", "web_fetch"),
    "group:openclaw": NATIVE_TOOLS,
    **{
        f"group:{name}": ()  # Their tools are OpenClaw's own.
        for name in (
            "agents",
            "automation",
            "media",
            "memory",
            "messaging",
            "nodes",
            "sessions",
            "ui",
        )
    },
}
GROUPS = [name for name in _ALSO_MEANS if name.startswith("group:")]


def matches_tool(name: str, patterns: Iterable[str]) -> bool:
    """Whether any pattern names the tool. Case does not count, and `*` is a wildcard."""
    return any(
        _matches(name.lower(), meaning)
        for pattern in (written.strip().lower() for written in patterns)
        for meaning in (pattern, *_ALSO_MEANS.get(pattern, ()))
    )


def _matches(name: str, pattern: str) -> bool:
    """A rule spells an MCP server and its tool as they call themselves, but `name` may not."""
    if fnmatchcase(name, pattern):
        return True
    if name.startswith("mcp__"):  # A runtime's own server. Codex rewrites even a hyphen.
        return fnmatchcase(re.sub(r"[^a-z0-9_]", "_", name), _rewritten(pattern, keep=""))
    if "__" not in pattern:
        return False
    # The host ends a name that it has rewritten with a hash.
    rewritten = re.sub("^mcp__+", "mcp_", _rewritten(pattern, keep="-"))
    return rewritten != pattern and fnmatchcase(name, f"{rewritten}_{'[0-9a-f]' * 6}")


def _rewritten(pattern: str, *, keep: str) -> str:
    """The pattern with `_` for each character that a rewritten name cannot have."""
    return re.sub(rf"(\[.+?\])|[^a-z0-9_*?{keep}]", lambda match: match[1] or "_", pattern)


class ToolPolicy(Struct, frozen=True):
    """Which tools an agent may use. A tool must pass every one of the `layers` of rules.

    Within a layer `deny` wins, and an empty `allow` allows everything. `denied_native` names those
    of `NATIVE_TOOLS` that do not pass.
    """

    layers: tuple[ToolRules, ...] = ()
    denied_native: tuple[str, ...] = ()

    @staticmethod
    def of(layers: tuple[ToolRules, ...]) -> "ToolPolicy":
        return ToolPolicy(layers, tuple(filter(ToolPolicy(layers).refusal, NATIVE_TOOLS)))

    @property
    def restricts_native(self) -> bool:
        """Whether any native tool may be denied.

        Any allow list counts, because a runtime may have native tools that we cannot name.
        """
        return bool(self.denied_native) or any(layer.allow for layer in self.layers)

    def refusal(self, name: str, alias: str | None = None) -> str | None:
        """Why the tool may not be used, or None if it may. A rule may also name it by `alias`."""
        names = (name, alias) if alias else (name,)
        for layer in self.layers:
            if any(matches_tool(each, layer.deny) for each in names):
                return f"{name} is denied by tools.deny"
            if layer.allow and not any(matches_tool(each, layer.allow) for each in names):
                return f"{name} is not in tools.allow"
        return None
