"""A loaded config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness_host.config import _shape as shape
from harness_host.config._agents import Agent, build_agents
from harness_host.config._decoder import Decoder
from harness_host.config._document import find_config, parse, plain, read_text
from harness_host.config._paths import resolve_path
from harness_host.config._places import Place, mistake, spell, suggest
from harness_host.config._programs import app_server_place, build_harnesses, build_mcp
from harness_protocol.errors import ConfigError

# A value that cannot be had fails only its owner if it is under one of these, and else the load.
_OWNED: tuple[Place, ...] = (
    ("models", "providers"),
    ("agents",),
    ("harnesses",),
    ("mcp", "servers"),
    ("plugins", "entries"),
)


class Config:
    """What a config means: variables expanded, paths absolute, ids in lower case.

    `written` is the plain data, with nothing expanded. `unused` holds the places of the keys that
    are skipped, and `unresolved` what is wrong with each value that cannot be had.
    """

    def __init__(self, written: Any, path: Path | None = None) -> None:
        folder = path.parent if path else Path()
        decoder = Decoder(folder)
        file = decoder.decode(written, shape.ConfigFile) if written != {} else shape.ConfigFile()
        self.path = path
        self.written = written
        self.providers = file.models.providers
        self.agents, self.default_agent = build_agents(file, folder)
        self.harnesses = build_harnesses(file, written, self.agents.values(), decoder)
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

    def agent(self, name: str | None = None) -> Agent:
        """The named agent, or the default one. Raises `ConfigError` if it cannot be used."""
        agent = self.agents.get(name.strip().lower()) if name else self.default_agent
        if agent is None:
            hint = suggest(str(name).lower(), filter(None, self.agents))
            raise ConfigError(f"the config has no agent {name!r}; {hint}")
        for scope in agent.scopes:
            self.require(*scope.place)
        return agent

    def require(self, *section: str | int) -> None:
        """Raise `ConfigError` if a value in the section cannot be had, as an unset `${VAR}`."""
        for place, problem in self.unresolved.items():
            if _is_under(place, section):
                raise _in_file(self.path, mistake(place, problem))

    def require_harness(self, name: str) -> None:
        self.require("harnesses", name)
        self.require(*app_server_place(name))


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
