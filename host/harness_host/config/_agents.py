"""Agents, each with the defaults merged in."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from harness_host.config import _shape as shape
from harness_host.config._paths import resolve_env, resolve_path
from harness_host.config._places import Place, mistake, suggest
from harness_host.config._tool_policy import GROUPS, ToolPolicy
from harness_protocol import Access, Thinking

T = TypeVar("T")

DEFAULT_PROVIDER = "openai"
DEFAULT_PARK_SECONDS = 60
DEFAULT_MODEL = f"{DEFAULT_PROVIDER}/gpt-5.5"


class Scope(Struct, frozen=True):
    """One layer of an agent's settings: its own section of the config, or `agents.defaults`.

    `keys` maps the `model_key` of each entry of `models` to that key as it was written.
    """

    place: Place
    settings: shape.AgentSettings
    keys: Mapping[str, str]


class Paths(Struct, frozen=True, kw_only=True):
    """The settings that name places on a machine, as they were written.

    `env` holds the variables whose values begin with `~/`. The far side of a launcher resolves all
    of these for itself.
    """

    workspace: str | None = None
    writable: tuple[str, ...] = ()
    skills: tuple[str, ...] = ()
    env: Mapping[str, str] = {}


class Agent(Struct, frozen=True, kw_only=True, dict=True):
    """An agent's settings, with the defaults merged in.

    `id` is None for the agent that is only `agents.defaults`. `tool_search` and `code_mode` are
    None when off. `scopes` holds the agent's own section first, then the defaults. `written` has
    the paths before they were resolved for this machine.
    """

    id: str | None
    model: str
    fallbacks: tuple[str, ...]
    workspace: str | None
    access: Access
    instructions: str
    thinking: Thinking | None
    context_tokens: int | None
    timeout: float | None
    tool_rules: tuple[shape.ToolRules, ...]
    tool_search: shape.ToolSearch | None
    code_mode: shape.CodeMode | None
    local_model_lean: bool
    scopes: tuple[Scope, ...]
    park_seconds: float = DEFAULT_PARK_SECONDS
    project_instructions: bool | None = None
    os_sandbox: bool | None = None
    network: bool | None = None
    writable: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    skills: tuple[str, ...] = ()
    max_tokens: int | None = None
    max_tool_calls: int | None = None
    written: Paths = Paths()

    @cached_property
    def tool_policy(self) -> ToolPolicy:
        """What `tool_rules` allow. Every turn asks, so we work it out once."""
        return ToolPolicy.of(self.tool_rules)


def model_key(ref: str) -> str:
    """Normalise a model ref for comparison, so that a pin matches whatever its case."""
    return "/".join(part.strip() for part in ref.lower().split("/", 1))


def build_agents(file: shape.ConfigFile, folder: Path) -> tuple[dict[str | None, Agent], Agent]:
    """Return every agent by its id, and the agent for a turn that names none.

    The first entry, under the id None, is `agents.defaults` alone.
    """
    _check_groups((), file.tools)
    defaults = _scope(("agents", "defaults"), file.agents.defaults)
    agents: dict[str | None, Agent] = {None: _merge(None, (defaults,), file.tools, folder)}
    marked = None
    for place, name, entry in _entries(file.agents):
        if not name:
            raise mistake(place, "it needs the key 'id'")
        if name in agents:
            raise mistake(place, f"duplicate of the agent {name!r}; rename or merge them")
        if entry.default and marked:
            raise mistake((*place, "default"), f"{marked!r} is the default already; keep one")
        marked = name if entry.default else marked
        agents[name] = _merge(name, (_scope(place, entry), defaults), file.tools, folder)
    return agents, agents.get(marked or "main", agents[None])


def _entries(agents: shape.Agents) -> Iterable[tuple[Place, str, shape.AgentEntry]]:
    for index, entry in enumerate(agents.list):
        yield ("agents", "list", index), entry.id, entry
    for name, entry in agents.entries.items():
        yield ("agents", "entries", name), name, entry


def _scope(place: Place, settings: shape.AgentSettings) -> Scope:
    _check_groups(place, settings.tools)
    for key in ("writable", "skills"):
        if "" in (paths := getattr(settings, key) or ()):  # It would mean the config's own folder.
            raise mistake((*place, key, paths.index("")), "it is empty; name a folder")
    keys: dict[str, str] = {}
    for spelt in settings.models:
        if (first := keys.setdefault(model_key(spelt), spelt)) != spelt:
            raise mistake((*place, "models", spelt), f"duplicate of {first!r}; merge the two")
    return Scope(place, settings, keys)


def _check_groups(place: Place, rules: shape.ToolRules) -> None:
    """Refuse an unknown `group:` name in `deny`, since it would silently deny nothing."""
    for index, written in enumerate(rules.deny):
        if (name := written.strip().lower()).startswith("group:") and name not in GROUPS:
            problem = f"there is no {name}; {suggest(name, GROUPS)}"
            raise mistake((*place, "tools", "deny", index), problem)


def _merge(name: str | None, scopes: tuple[Scope, ...], tools: shape.Tools, folder: Path) -> Agent:
    layers = [scope.settings for scope in scopes]
    tool_layers = [*(layer.tools for layer in layers), tools]
    chains = [_chain(layer.model) for layer in layers]
    workspace = _first(layer.workspace for layer in layers)
    park_seconds = _first(layer.park_seconds for layer in layers)
    writable = _first(layer.writable for layer in layers) or ()
    skills = _first(layer.skills for layer in layers) or ()
    env = {name: value for layer in reversed(layers) for name, value in layer.env.items()}
    in_home = {name: value for name, value in env.items() if value.startswith("~/")}
    return Agent(
        id=name,
        model=_first(chain.primary for chain in chains) or DEFAULT_MODEL,
        fallbacks=_first(chain.fallbacks for chain in chains) or (),
        workspace=resolve_path(workspace, folder) if workspace else None,
        access=_first(layer.access for layer in layers) or "read-only",
        instructions=_first(layer.instructions for layer in layers) or "",
        thinking=_thinking(layers),
        context_tokens=_first(layer.context_tokens for layer in layers),
        timeout=_first(layer.timeout_seconds for layer in layers),
        park_seconds=DEFAULT_PARK_SECONDS if park_seconds is None else park_seconds,
        project_instructions=_first(layer.project_instructions for layer in layers),
        os_sandbox=_first(layer.os_sandbox for layer in layers),
        network=_first(layer.network for layer in layers),
        writable=tuple(resolve_path(path, folder) for path in writable),
        env=resolve_env(env),
        skills=tuple(resolve_path(path, folder) for path in skills),
        max_tokens=_first(layer.max_tokens for layer in layers),
        max_tool_calls=_first(layer.max_tool_calls for layer in layers),
        tool_rules=tuple(rules for rules in reversed(tool_layers) if rules.allow or rules.deny),
        tool_search=_tool_search(tool_layers),
        code_mode=_code_mode(tool_layers),
        local_model_lean=bool(_first(layer.experimental.local_model_lean for layer in layers)),
        scopes=scopes,
        written=Paths(workspace=workspace or None, writable=writable, skills=skills, env=in_home),
    )


def _first(values: Iterable[T | None]) -> T | None:
    return next((value for value in values if value is not None), None)


def _chain(model: str | shape.ModelChain | None) -> shape.ModelChain:
    """A `model` setting as a chain. An agent that names its own model inherits no fallbacks."""
    if not isinstance(model, shape.ModelChain):
        model = shape.ModelChain(primary=model)
    if model.primary and model.fallbacks is None:
        return shape.ModelChain(primary=model.primary, fallbacks=())
    return model


def _thinking(layers: list[shape.AgentSettings]) -> Thinking | None:
    level = _first(layer.thinking_default for layer in layers)
    if level == "adaptive":
        return None
    return "max" if level == "ultra" else level


def _tool_search(layers: list[shape.Tools]) -> shape.ToolSearch | None:
    setting = _first(layer.tool_search for layer in layers)
    if isinstance(setting, shape.ToolSearch):
        return setting if setting.enabled else None
    return shape.ToolSearch() if setting else None


def _code_mode(layers: list[shape.Tools]) -> shape.CodeMode | None:
    setting = _first(layer.code_mode for layer in layers)
    if isinstance(setting, shape.CodeMode):
        return setting if setting.enabled is True else None
    return shape.CodeMode() if setting is True else None
