"""`tools.allow` and `tools.deny`, for host and native tools alike."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Protocol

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


class Rules(Protocol):
    @property
    def allow(self) -> Sequence[str]: ...
    @property
    def deny(self) -> Sequence[str]: ...


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether any pattern names the tool. Case does not count, and `*` is a wildcard."""
    return any(
        fnmatchcase(name.lower(), meaning)
        for pattern in (written.strip().lower() for written in patterns)
        for meaning in (pattern, *_ALSO_MEANS.get(pattern, ()))
    )


class Policy:
    """Layers of rules, each of which can only narrow. Deny wins; an empty `allow` allows all."""

    def __init__(self, layers: Iterable[Rules]) -> None:
        self._layers = [layer for layer in layers if layer.allow or layer.deny]
        self.has_rules = bool(self._layers)
        self.denied_native = tuple(name for name in NATIVE_TOOLS if self.refusal(name))

    @property
    def restricts_native(self) -> bool:
        """An allow list does even if it names ours, since a runtime may have others."""
        return bool(self.denied_native) or any(layer.allow for layer in self._layers)

    def refusal(self, name: str) -> str | None:
        for layer in self._layers:
            if matches(name, layer.deny):
                return f"{name} is denied by tools.deny"
            if layer.allow and not matches(name, layer.allow):
                return f"{name} is not in tools.allow"
        return None
