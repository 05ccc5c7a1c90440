"""The plugins that come with harness-host, and the sections of the config that they define."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from msgspec import Struct

from harness_host.config._decoder import Decoder
from harness_host.config._paths import split_command
from harness_host.config._places import Place, mistake
from harness_host_bundled import BUNDLED
from harness_protocol import Access, HarnessSection, Plugin
from harness_protocol.errors import ConfigError


def import_bundled(id: str) -> Plugin:
    plugin: Plugin = import_module(BUNDLED[id]).plugin
    return plugin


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
    entries: Mapping[str, Any], decoder: Decoder
) -> Iterator[tuple[str, Place, HarnessSection]]:
    """Each section in `plugins.entries` as it was written, with its harness's id and its place."""
    kinds: list[type[HarnessSection]] = []
    for id in BUNDLED:
        # If its import fails, loading the plugins reports that, unless the config denies it.
        with suppress(Exception):
            kinds += import_bundled(id).sections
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
