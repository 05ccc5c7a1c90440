"""`tools.allow` and `tools.deny`, for host and native tools alike."""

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
        fnmatchcase(name.lower(), meaning)
        for pattern in (written.strip().lower() for written in patterns)
        for meaning in (pattern, *_ALSO_MEANS.get(pattern, ()))
    )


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

    def refusal(self, name: str) -> str | None:
        """Why the tool may not be used, or None if it may."""
        for layer in self.layers:
            if matches_tool(name, layer.deny):
                return f"{name} is denied by tools.deny"
            if layer.allow and not matches_tool(name, layer.allow):
                return f"{name} is not in tools.allow"
        return None
