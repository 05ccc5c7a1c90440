"""Finding the harness that the adapter serves."""

import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from harness_host._launcher.messages import Configure
from harness_host.config import load_config
from harness_host.config._places import suggest
from harness_host.config._programs import build_harness
from harness_host.config._shape import PluginEntry, Plugins
from harness_host.plugins._registry import Registry
from harness_protocol import Harness, HarnessSettings, Secrets
from harness_protocol.errors import ConfigError


def as_configured(id: str, given: Configure, secrets: Secrets) -> Harness:
    """The harness with a host's settings. This machine's own config has no say in them.

    `secrets` gets the providers' keys in this machine's variables, as a host's would.
    """
    config = load_config({})
    # These are set afterwards, so that no `${NAME}` in a value is expanded a second time.
    config.harnesses = {id: build_harness(id, given.settings, Path())}
    entry = PluginEntry(enabled=True, config=given.plugin_config)
    config.plugins = Plugins(entries={given.plugin: entry})
    if given.plugin not in (each.point.name.lower() for each in config.installed_plugins):
        raise ConfigError(f"runtime {id} needs the plugin {given.plugin}; install it there")
    registry = Registry(config)
    for provider in registry.providers.values():
        secrets.add(os.environ.get(provider.key_env or ""))
    return _registered(id, registry)


def from_own_config(id: str, path: str | None, native_config: dict[str, Any]) -> Harness:
    """The harness as this machine's config has it, for a host that sends only `initialize`."""
    config = load_config(path)
    config.require_harness(id)
    settings = config.harnesses.get(id, HarnessSettings())
    if settings.launcher:
        raise ConfigError(f"harnesses.{id} has a launcher; run the adapter on its far side")
    config.harnesses[id] = replace(settings, config=settings.config | native_config)
    return _registered(id, Registry(config))


def _registered(id: str, registry: Registry) -> Harness:
    harnesses = registry.harnesses
    if id not in harnesses:
        raise ConfigError(f"there is no runtime {id}; {suggest(id, harnesses)}")
    return harnesses[id]
