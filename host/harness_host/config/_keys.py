"""Decides whether an unknown config key can be ignored, or must be refused.

A config may be shared with OpenClaw, whose other keys are ignored. A key is refused if it looks
like a misspelt or misplaced key of ours, or is a restriction that this host cannot enforce.
Ignoring such a key would silently drop a rule.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

from harness_host.config import _shape as shape
from harness_host.config._places import Place, mistake, suggest
from harness_protocol import HarnessSettings

# OpenClaw has no further keys in these, so anything unknown is a mistake.
_CLOSED = (
    HarnessSettings,
    shape.RuntimePin,
    shape.EmbeddedHarness,
    shape.StoreSettings,
    shape.Engine,
    shape.TemporalSettings,
    shape.Tls,
)

_APPROVAL_KEYS = ("needsapproval", "requireapproval", "requiresapproval")
_STORE_KEYS = ("store", "database", "db", "postgres", "postgresql")

# Keys that people often guess wrongly, each with the prefixes of those wrong names.
_GUESSES = {
    "deny": ("den", "block", "disallow", "disable", "exclude", "forbid", "blacklist"),
    "allow": ("allow", "whitelist"),
    "agentRuntime": ("runtime", "harness", "agentharness"),
    "enabled": ("disable",),
    "fallbacks": ("fallback",),
    "needsApproval": _APPROVAL_KEYS,
    "thinkingDefault": ("thinking",),
    "timeoutSeconds": ("timeout",),
}

_PIN = "agents.defaults.models.<ref>.agentRuntime or models.providers.<id>.agentRuntime"
_HOMES = {
    "agentRuntime": _PIN,
    "embeddedHarness": _PIN,
    "deny": "tools.deny or plugins.deny",
    "allow": "tools.allow or plugins.allow",
    "permissions": "tools.allow or tools.deny",
    "access": "agents.defaults.access",
    "defaults": "agents.defaults",
    "fallbacks": "agents.defaults.model.fallbacks",
    "tools": "the top level, or an agent",
    "providers": "models.providers",
    "mcpServers": "mcp.servers",
    "needsApproval": "mcp.servers.<name> or mcp.fromEditor",
    "harnesses": "the top level",
    "runtimeSelection": "the top level",
    "temporal": "engine.temporal",
    "launcher": "harnesses.<id>",
}

# Sections whose entries belong one level further down: what an entry holds, and where it goes.
_PARENTS: dict[type, tuple[type[shape.Section], str]] = {
    shape.Agents: (shape.AgentSettings, "agents.defaults or agents.entries.<id>"),
    shape.Models: (shape.ProviderEntry, "models.providers.<id>"),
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
        ("web.fetch.enabled", (True,), "add web_search to tools.deny"),
    ),
    shape.AgentSettings: (("sandbox.mode", ("off", False), _USE_ACCESS),),
    shape.Plugins: (("enabled", (True,), "name the plugins in plugins.allow or plugins.deny"),),
    shape.McpServer: (("toolFilter", (), _USE_RULES),),
}


def refuse_restrictions(section: type, written: dict[str, Any], place: Place) -> None:
    """Raise if the section holds one of OpenClaw's restrictions that nothing here enforces."""
    for base in section.__mro__:
        for path, harmless, remedy in _RESTRICTIONS.get(base, ()):
            here, value = place, cast(Any, written)
            for key in path.split("."):
                if isinstance(value, dict):  # Else it is a short form, as in sandbox: "all".
                    here, value = (*here, key), value.get(key)
            if value not in (None, {}, *harmless):
                raise mistake(here, f"this restriction cannot be enforced; remove it and {remedy}")


def names_skills(section: type, key: str, value: Any, folder: Path) -> bool:
    """Whether this is OpenClaw's `skills`, which lists skills by name where ours lists folders."""
    if not (key == "skills" and issubclass(section, shape.AgentSettings) and value):
        return False
    return not any(
        isinstance(entry, str) and ("/" in entry or "$" in entry or os.path.isdir(folder / entry))
        for entry in (value if isinstance(value, list) else [value])
    )


def refuse_mistaken_key(section: type, ours: Collection[str], place: Place, value: Any) -> None:
    """Raise if the unknown key at `place` is a misspelt or a misplaced one of ours."""
    key = str(place[-1])
    if _only_looks_like_ours(section, key, value):
        return
    if "." in key and (outer := key.split(".")[0]) in ours:
        raise mistake(place, f"a key is not a path; nest it, as in {outer}: {{ ... }}")
    letters = re.sub(r"[-_\s]", "", key).lower()
    guessed = (name for name in ours if letters.startswith(_GUESSES.get(name, ())))
    if near := _nearest(letters, ours) or next(guessed, None):
        raise mistake(place, f"unknown key; did you mean {near!r}?")
    if home := _home(section, letters, value):
        raise mistake(place, f"it has no effect here; move it to {home}")
    if section in _CLOSED:
        raise mistake(place, f"unknown key; {suggest(key, ours)}")
    _refuse_buried_pin(value, place)


def _home(section: type, letters: str, value: Any) -> str | None:
    """Where the key belongs, if it is one of ours in the wrong section."""
    if home := next((home for name, home in _HOMES.items() if name.lower() == letters), None):
        return home
    # OpenClaw has keys named `store` too, but none with a `url`.
    if letters in _STORE_KEYS and isinstance(value, dict) and "url" in value:
        return "store, at the top level"
    if section in _PARENTS:
        entry, home = _PARENTS[section]
        names = {name.lower() for name in entry.__struct_encode_fields__}
        if names & {letters, *map(str.lower, value if isinstance(value, dict) else ())}:
            return home
    return None


def _refuse_buried_pin(value: Any, place: Place) -> None:
    """Raise if an ignored value holds a runtime pin, which would be ignored with it."""
    if place[-1] in ("agentRuntime", "embeddedHarness"):
        raise mistake(place, f"it has no effect here; move it to {_PIN}")
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_buried_pin(item, (*place, key))


def _only_looks_like_ours(section: type, key: str, value: Any) -> bool:
    if section is shape.AgentEntry and key == "runtime":
        return isinstance(value, dict) and "type" in value  # OpenClaw's own key, not a pin.
    if issubclass(section, shape.AgentSettings) and key == "sandbox":
        return True  # OpenClaw's own key, which `refuse_restrictions` has judged.
    if key.replace("_", "").lower() in _APPROVAL_KEYS and value in (False, "never", []):
        return True  # It asks for no approval, so no rule is lost with it.
    # Other hosts' keys.
    return section is shape.McpServer and key in ("timeout", "timeoutMs", "requires")


def _nearest(letters: str, names: Collection[str]) -> str | None:
    """The name that `letters` is probably a typo of, if any.

    The lengths must be close, since a name with a word added, as in `pdfModel`, is another key.
    """
    from difflib import get_close_matches

    alike = {name.lower(): name for name in names if abs(len(name) - len(letters)) <= 2}
    near = get_close_matches(letters, alike, n=1, cutoff=0.75)
    return alike[near[0]] if near else None
