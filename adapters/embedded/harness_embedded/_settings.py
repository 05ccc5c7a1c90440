"""The config's `plugins.entries.embedded.config`."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from harness_protocol import Record
from harness_protocol.errors import ConfigError


class Settings(Record, frozen=True, forbid_unknown_fields=True):
    """The limits of one attempt."""

    max_steps: Annotated[int, msgspec.Meta(ge=1)] = 100
    max_retries: Annotated[int, msgspec.Meta(ge=0)] = 2
    stall_seconds: Annotated[float, msgspec.Meta(gt=0)] = 300


def read_settings(config: Mapping[str, Any]) -> Settings:
    try:
        return msgspec.convert(config, Settings)
    except msgspec.ValidationError as error:
        keys = ", ".join(Settings.__struct_encode_fields__)
        raise ConfigError(f"plugins.entries.embedded.config: {error}; it takes {keys}") from None
