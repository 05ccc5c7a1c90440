"""Judging a key that is not ours: is it OpenClaw's, or a mistake that would drop a rule?"""

import re
from collections.abc import Collection
from typing import Any

from harness_host.config import _shape as shape
from harness_host.config._places import Place, mistake, suggest
from harness_protocol import HarnessSettings

# OpenClaw has no further keys in these, so anything unknown is a mistake.
_CLOSED = (HarnessSettings, shape.RuntimePin, shape.EmbeddedHarness)

# OpenClaw's own keys that look like one of ours.
_LOOKALIKES: dict[type, tuple[str, ...]] = {}

_PIN = "agents.defaults.models.<ref>.agentRuntime or models.providers.<id>.agentRuntime"
_HOMES = {
    "agentRuntime": _PIN,
    "embeddedHarness": _PIN,
    "deny": "tools.deny or plugins.deny",
    "allow": "tools.allow or plugins.allow",
    "access": "agents.defaults.access",
    "harnesses": "the top level",
    "runtimeSelection": "the top level",
}

_USE_RULES = "use tools.allow and tools.deny"
_USE_ACCESS = 'use access: "read-only" or "workspace-write"'
# For each section: the path to a restriction, its values that restrict nothing here, the remedy.
_RESTRICTIONS: dict[type, tuple[tuple[str, tuple[object, ...], str], ...]] = {
    shape.Tools: (
        ("profile", ("full", "coding"), _USE_RULES),
        ("byProvider", (), _USE_RULES),
        ("toolsBySender", (), _USE_RULES),
        ("exec.security", ("full",), f"deny exec, or {_USE_ACCESS}"),
        ("exec.mode", ("full",), f"deny exec, or {_USE_ACCESS}"),
        ("exec.ask", ("off",), _USE_ACCESS),
        ("exec.host", ("auto", "gateway"), _USE_ACCESS),
        ("exec.applyPatch.enabled", (True,), "add apply_patch to tools.deny"),
        ("fs.workspaceOnly", (False,), _USE_ACCESS),
        ("web.search.enabled", (True,), "add web_search to tools.deny"),
    ),
    shape.AgentSettings: (("sandbox.mode", ("off",), _USE_ACCESS),),
    shape.Plugins: (("enabled", (True,), "name the plugins in plugins.allow or plugins.deny"),),
    shape.McpServer: (("toolFilter", (), _USE_RULES),),
}


def refuse_restrictions(section: type, written: dict[str, Any], place: Place) -> None:
    """Raise if the section holds one of OpenClaw's restrictions that nothing here enforces."""
    for base in section.__mro__:
        for path, harmless, remedy in _RESTRICTIONS.get(base, ()):
            value: Any = written
            for key in path.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if value not in (None, {}, *harmless):
                problem = f"this restriction cannot be enforced; remove it and {remedy}"
                raise mistake((*place, *path.split(".")), problem)


def refuse_mistaken_key(section: type, key: str, ours: Collection[str], place: Place) -> None:
    """Raise if an unknown key is a misspelt or a misplaced one of ours."""
    if any(key in _LOOKALIKES.get(base, ()) for base in section.__mro__):
        return
    if near := _nearest(key, ours):
        raise mistake(place, f"unknown key; did you mean {near!r}?")
    if near := _nearest(key, _HOMES):
        raise mistake(place, f"{near} has no effect here; move it to {_HOMES[near]}")
    if section in _CLOSED:
        raise mistake(place, f"unknown key; {suggest(key, ours)}")


def _nearest(key: str, names: Collection[str]) -> str | None:
    from difflib import get_close_matches

    by_letters = {name.lower(): name for name in names}
    letters = re.sub(r"[-_\s]", "", key).lower()
    near = get_close_matches(letters, by_letters, n=1, cutoff=0.75)
    return by_letters[near[0]] if near else None
