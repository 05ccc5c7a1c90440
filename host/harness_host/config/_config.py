"""`Config`, the checked and resolved form of a config, and `load_config`, which makes one."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness_host.config import _shape as shape
from harness_host.config._agents import Agent, build_agents
from harness_host.config._bundled import PluginSectionReader, read_sections
from harness_host.config._decoder import Decoder
from harness_host.config._document import find_config, parse, plain, read_text
from harness_host.config._paths import resolve_path
from harness_host.config._places import Place, mistake, spell, suggest
from harness_host.config._programs import build_harness, build_mcp
from harness_host.config._servers import build_temporal, check_store
from harness_protocol import HarnessSettings
from harness_protocol.errors import ConfigError

if TYPE_CHECKING:
    from harness_host.config._plugins import Installed

# An unset variable under one of these fails only the turns that need that provider, agent, harness,
# server or plugin. Anywhere else, it fails the whole config.
_OWNED: tuple[Place, ...] = (
    ("models", "providers"),
    ("agents",),
    ("harnesses",),
    ("mcp", "servers"),
    ("plugins", "entries"),
)


class Config:
    """A config, with its variables expanded, its paths absolute and its ids in lower case.

    `written` is the plain data, with nothing expanded. `unused` holds the places of the keys that
    are ignored. `unresolved` maps the place of each value that could not be resolved, such as an
    unset variable, to the problem.
    """

    def __init__(self, written: Any, path: Path | None = None) -> None:
        folder = path.parent if path else Path()
        decoder = Decoder(folder)
        file = decoder.decode(written, shape.ConfigFile) if written != {} else shape.ConfigFile()
        self.path = path
        self.written = written
        self.providers = file.models.providers
        self.agents, self.default_agent = build_agents(file, folder)
        self._section_places: list[tuple[str, Place]] = []
        self.harnesses = self._build_harnesses(file, decoder)
        self.plugins = file.plugins
        self.mcp = build_mcp(file.mcp, folder)
        self.research_capture = file.research_capture and resolve_path(
            file.research_capture, folder
        )
        self.runtime_selection = file.runtime_selection
        self.unused = tuple(map(spell, decoder.unused))
        self.unresolved = decoder.unresolved
        for place, problem in self.unresolved.items():
            if not any(_is_under(place, section) for section in _OWNED):
                raise mistake(place, problem)
        self.store = check_store(file.store)
        self.temporal = build_temporal(file, folder)

    def agent(self, name: str | None = None) -> Agent:
        """The named agent, or the default one. Raises `ConfigError` if it cannot be used."""
        agent = self.agents.get(name.strip().lower()) if name else self.default_agent
        if agent is None:
            hint = suggest(str(name).lower(), filter(None, self.agents))
            raise ConfigError(f"the config has no agent {name!r}; {hint}")
        for scope in agent.scopes:
            self.require(*scope.place)
        return agent

    def require(self, *section: str | int, apart_from: Place | None = None) -> None:
        """Raise `ConfigError` if the section has an unresolved value, such as an unset `${VAR}`."""
        for place, problem in self.unresolved.items():
            if _is_under(place, section) and place != apart_from:
                raise _in_file(self.path, mistake(place, problem))

    def require_harness(self, name: str) -> None:
        """Raise `ConfigError` if a value that the harness needs is unresolved."""
        self.require("harnesses", name)
        for harness, place in self._section_places:
            if harness == name:
                self.require(*place)

    @cached_property
    def installed_plugins(self) -> "list[Installed]":
        """The installed plugins, cached because finding them reads every package's metadata."""
        from harness_host.config._plugins import installed_plugins

        return installed_plugins()

    def _build_harnesses(
        self, file: shape.ConfigFile, decoder: Decoder
    ) -> dict[str, HarnessSettings]:
        """The config's `harnesses`, completed by the sections that plugins define."""
        harnesses = dict(file.harnesses)
        if any(entry.config for entry in file.plugins.entries.values()):
            levels = [agent.access for agent in self.agents.values()]
            entries = self.written["plugins"]["entries"]
            for name, place, section in read_sections(entries, decoder):
                self._section_places.append((name, place))
                harnesses[name] = section.apply(
                    harnesses.get(name), PluginSectionReader(place, levels, decoder)
                )
        return {name: build_harness(name, each, decoder.folder) for name, each in harnesses.items()}


def load_config(source: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> Config:
    """Load a mapping, a file, or with None the user's own file if any. Raises `ConfigError`."""
    if isinstance(source, Mapping):
        return Config(plain(source))
    path = find_config(source)
    try:
        return Config(parse(read_text(path)) if path else {}, path)
    except ConfigError as error:
        raise _in_file(path, error) from None


def _is_under(place: Place, section: Place) -> bool:
    return place[: len(section)] == section


def _in_file(path: Path | None, error: ConfigError) -> ConfigError:
    return ConfigError(f"config {path}: {error}") if path else error
