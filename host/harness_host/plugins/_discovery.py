"""Finds the plugins and decides which are on. A disabled third-party plugin is never imported."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from harness_host.config import Config
from harness_host.config._bundled import import_bundled
from harness_host_bundled import BUNDLED
from harness_protocol import Plugin
from harness_protocol.errors import ConfigError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

log = logging.getLogger("harness_host.plugins")


def discover(config: Config, given: Sequence[Plugin]) -> Iterator[tuple[str, Plugin | str]]:
    """Each plugin's id, with the plugin or the reason that it is off.

    A plugin that is passed to `Host` needs no entry, and replaces an installed one of the same id.
    Other packages' plugins are off unless the config names them, so only then are they looked for.
    """
    seen: set[str] = set()
    for plugin in given:
        if not isinstance(plugin, Plugin):
            raise ConfigError(f"plugins= takes Plugin objects, not {type(plugin).__name__}")
        if (id := plugin.id.lower()) in seen:
            raise ConfigError(f"two plugins have the id {id}; rename one")
        seen.add(id)
        if left_out := not switched_off(config, id) and _left_out(config, id):
            log.warning("plugin %s was passed to Host, but is off: %s", id, left_out)
        yield id, switched_off(config, id) or left_out or plugin
    for id in BUNDLED:
        if id not in seen:
            seen.add(id)
            yield id, switched_off(config, id) or _load_bundled(config, id)
    if seen >= {*config.plugins.allow, *config.plugins.deny, *config.plugins.entries}:
        return
    for installed in config.installed_plugins:
        if (id := installed.point.name.lower()) not in seen:
            seen.add(id)
            yield id, switched_off(config, id) or _load_installed(config, id, installed.point)


def not_enabled(id: str) -> str:
    """Why an installed plugin is off if the config does not name it."""
    return f"it is installed but not enabled; set plugins.entries.{id}.enabled to true"


def switched_off(config: Config, id: str) -> str | None:
    """Why the config turns off a plugin, or a harness with a kind, by name."""
    if id in config.plugins.deny:
        return "it is in plugins.deny"
    if (entry := config.plugins.entries.get(id)) and entry.enabled is False:
        return f"plugins.entries.{id}.enabled is false"
    return None


def _left_out(config: Config, id: str) -> str | None:
    allowed = not config.plugins.allow or id in config.plugins.allow
    return None if allowed else "it is not in plugins.allow"


def _load_bundled(config: Config, id: str) -> Plugin | str:
    plugin = _load(id, f"{BUNDLED[id]}:plugin", partial(import_bundled, id))
    return plugin if plugin.manifest.essential else _left_out(config, id) or plugin


def _load_installed(config: Config, id: str, point: "EntryPoint") -> Plugin | str:
    entry = config.plugins.entries.get(id)
    if id in config.plugins.allow or (entry and entry.enabled):
        return _left_out(config, id) or _load(point.name, point.value, point.load)
    return not_enabled(id)


def _load(name: str, source: str, load: Callable[[], object]) -> Plugin:
    try:
        plugin = load()
    except Exception as error:
        raise ConfigError(
            f"plugin {name} failed to import: {error!r}; mend it, or add it to plugins.deny"
        ) from error
    if not isinstance(plugin, Plugin):
        raise ConfigError(f"the entry point of plugin {name}, {source}, is no Plugin")
    return plugin
