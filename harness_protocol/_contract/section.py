"""Sections of the config that a bundled plugin defines, and the host reads for it."""

from collections.abc import Collection
from typing import ClassVar, Protocol

from harness_protocol._contract.context import HarnessSettings
from harness_protocol._data.attempt import Access
from harness_protocol._data.record import Record
from harness_protocol.errors import ConfigError


class SectionReader(Protocol):
    """The host's config reader, as given to `HarnessSection.apply`.

    Each `key` argument is a key of the section that is being read.
    """

    @property
    def access_levels(self) -> Collection[Access]:
        """The `access` of each agent in the config."""

    def mistake(self, key: str, problem: str) -> ConfigError:
        """An error that names the key's place in the file."""

    def defer(self, key: str, problem: str) -> None:
        """Note a mistake that fails only the turns of this harness, and not the whole config."""

    def split(self, key: str, line: str) -> list[str]:
        """Split a command line as the host splits a `command`."""


class HarnessSection(Record, frozen=True):
    """Another way to write `harnesses.<id>`, at `plugins.entries.<id>.config.<key>`.

    A subclass declares the section's fields. The host decodes them as it does its own, so
    variables are expanded, and an error names its place.
    """

    key: ClassVar[str]

    def apply(self, settings: HarnessSettings | None, reader: SectionReader) -> HarnessSettings:
        """The harness's settings, given those under `harnesses.<id>` if there are any."""
        raise NotImplementedError
