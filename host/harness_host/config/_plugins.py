"""The plugins that are installed, and the sections of the config that the bundled ones define."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from msgspec import Struct

from harness_host.config._decoder import Decoder
from harness_host.config._paths import split_command
from harness_host.config._places import Place, mistake
from harness_protocol import Access, HarnessSection
from harness_protocol.errors import ConfigError

_GROUP = "harness_host.plugins"
_COMMAND = "harness-host"


class Installed(Struct, frozen=True):
    """A plugin that has not been imported. A `bundled` one comes with harness-host itself."""

    point: EntryPoint
    bundled: bool


def installed_plugins() -> list[Installed]:
    """The bundled plugins come first, so that installing a package cannot displace one."""
    points = entry_points()
    # Find our distribution by its console script, since reading a distribution's name parses all
    # its metadata.
    ours = {point.dist for point in points.select(group="console_scripts", name=_COMMAND)}
    found = (Installed(point, point.dist in ours) for point in points.select(group=_GROUP))
    return sorted(found, key=lambda plugin: (not plugin.bundled, plugin.point.name))


class PluginSectionReader(Struct, frozen=True):
    """The `SectionReader` of the section at `place`."""

    place: Place
    access_levels: Collection[Access]
    decoder: Decoder

    def mistake(self, key: str, problem: str) -> ConfigError:
        return mistake((*self.place, key), problem)

    def defer(self, key: str, problem: str) -> None:
        self.decoder.unresolved[*self.place, key] = problem

    def split(self, key: str, line: str) -> list[str]:
        return split_command(line, self.decoder.folder, (*self.place, key))


def read_sections(
    entries: Mapping[str, Any], installed: Iterable[Installed], decoder: Decoder
) -> Iterator[tuple[str, Place, HarnessSection]]:
    """Each section in `plugins.entries` as it was written, with its harness's id and its place."""
    kinds: list[type[HarnessSection]] = []
    for plugin in installed:
        if plugin.bundled:
            # If its import fails, loading the plugins reports that, unless the config denies it.
            with suppress(Exception):
                kinds += plugin.point.load().sections
    for spelt, entry in entries.items():
        name, written = spelt.strip().lower(), entry.get("config") or {}
        for kind in kinds:
            place = ("plugins", "entries", name, "config", kind.key)
            for key in written:
                if key != kind.key and _letters(key) == _letters(kind.key):
                    raise mistake((*place[:-1], key), f"unknown key; did you mean {kind.key!r}?")
            if (section := written.get(kind.key)) is not None:
                yield name, place, decoder.decode(section, kind, place)


def _letters(key: str) -> str:
    """A key without its case and the separators between its words."""
    return re.sub(r"(?<=[a-z])[-_](?=[a-z])", "", key.lower())
