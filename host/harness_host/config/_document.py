"""Finding the config file, and turning it into plain data."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness_host.config._places import Place, mistake
from harness_protocol.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 24
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


class _Pairs(list[tuple[str, Any]]):
    """An object as it was written, so that a repeated key can be reported with its place."""


def find_config(named: str | os.PathLike[str] | None) -> Path | None:
    """The file to read. A named one is returned even if it is missing, to fail when read."""
    if named is None:
        named = os.environ.get("HARNESS_HOST_CONFIG") or None
    if named is not None:
        return Path(os.path.abspath(os.path.expanduser(named)))
    from platformdirs import user_config_path

    path = user_config_path("harness-host") / "config.json5"
    # A relative XDG_CONFIG_HOME would point into the working directory, where agents write.
    return path if path.is_absolute() and os.path.lexists(path) else None


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read it ({error.strerror}); check the path") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"it is larger than the limit of {MAX_BYTES // 1024} KiB")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def parse(text: str) -> Any:
    # A failed copy can leave an empty file, and using the defaults would then drop every pin.
    if not text.strip():
        raise ConfigError("it is empty; write {} to mean the defaults")
    try:
        return plain(_parse_pairs(text))
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except ValueError as error:
        problem = str(error).replace("<string>:", "line ")
        raise ConfigError(f"it is not valid JSON5: {problem}") from None


def _parse_pairs(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_Pairs)  # Hundreds of times as fast as json5.
    except json.JSONDecodeError:
        import json5

        return json5.loads(text, object_pairs_hook=_Pairs)


def plain(value: Any, place: Place = ()) -> Any:
    """Copy a value as plain dicts, lists and scalars, checking its depth, keys and text."""
    if len(place) > MAX_DEPTH:
        raise mistake(place[:3], _TOO_DEEP)
    if isinstance(value, Mapping):
        value = _Pairs(value.items())
    if isinstance(value, _Pairs):
        return _plain_object(value, place)
    if isinstance(value, list | tuple):
        return [plain(item, (*place, index)) for index, item in enumerate(value)]
    return _plain_text(os.fspath(value), place) if isinstance(value, str | os.PathLike) else value


def _plain_text(text: str, place: Place) -> str:
    if "\0" in text:
        raise mistake(place, "it holds a NUL character; remove it")
    try:  # json5 leaves the two halves of an escaped emoji apart.
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise mistake(place, "it holds half of a surrogate pair; remove it") from None


def _plain_object(pairs: _Pairs, place: Place) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise mistake(place, "every key must be a string")
        if key in found:
            raise mistake((*place, key), "duplicate key; merge the two into one")
        if key == "$include":
            raise mistake((*place, key), "includes are not supported; paste that file in here")
        found[key] = plain(value, (*place, key))
    return found
