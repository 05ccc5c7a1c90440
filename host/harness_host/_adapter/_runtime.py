"""Finding the harness that the adapter serves."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from harness_host._launcher.messages import Configure
from harness_host.config import Config, load_config
from harness_host.config._places import suggest
from harness_host.config._programs import build_harness
from harness_host.config._shape import PluginEntry, Plugins
from harness_host.plugins._registry import Registry
from harness_protocol import Harness, HarnessSettings
from harness_protocol.errors import ConfigError


def as_configured(id: str, given: Configure) -> Harness:
    """The harness with a host's settings. This machine's own config has no say in them."""
    config = load_config({})
    # These are set afterwards, so that no `${NAME}` in a value is expanded a second time.
    config.harnesses = {id: build_harness(id, given.settings, Path())}
    entry = PluginEntry(enabled=True, config=given.plugin_config)
    config.plugins = Plugins(entries={given.plugin: entry})
    if given.plugin not in (each.point.name.lower() for each in config.installed_plugins):
        raise ConfigError(f"runtime {id} needs the plugin {given.plugin}; install it there")
    return _registered(id, config)


def from_own_config(id: str, path: str | None, native_config: dict[str, Any]) -> Harness:
    """The harness as this machine's config has it, for a host that sends only `initialize`."""
    config = load_config(path)
    config.require_harness(id)
    settings = config.harnesses.get(id, HarnessSettings())
    if settings.launcher:
        raise ConfigError(f"harnesses.{id} has a launcher; run the adapter on its far side")
    config.harnesses[id] = replace(settings, config=settings.config | native_config)
    return _registered(id, config)


def _registered(id: str, config: Config) -> Harness:
    harnesses = Registry(config).harnesses
    if id not in harnesses:
        raise ConfigError(f"there is no runtime {id}; {suggest(id, harnesses)}")
    return harnesses[id]
