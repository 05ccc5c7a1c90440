"""`harnesses.codex.config`: settings in Codex's own terms, which every thread is given."""

from collections.abc import Iterator

from harness_codex._settings import Layer, Settings, Source
from harness_codex._wire import Json
from harness_protocol.errors import ConfigError

_PLACE = "harnesses.codex.config"
_BY_THE_ROUTE = "the host sets that from the model and its provider"
_BY_ACCESS = "the host sets that from the turn's access"
_AT_START = "Codex reads that only as it starts; give it with -c in harnesses.codex.command"
_REFUSED = {
    "model": _BY_THE_ROUTE,
    "model_provider": _BY_THE_ROUTE,
    "model_providers": _BY_THE_ROUTE,
    "openai_base_url": _BY_THE_ROUTE,
    "cli_auth_credentials_store": _BY_THE_ROUTE,
    "sandbox_mode": _BY_ACCESS,
    "approval_policy": _BY_ACCESS,
    "approvals_reviewer": "the host puts approvals to its approve handler",
    "sandbox_workspace_write.network_access": "the host sets that from the option network",
    "sandbox_workspace_write.writable_roots": "the host sets that from the option writable",
    "profile": "a profile could replace the host's settings; give its keys one by one",
    "profiles": "a profile could replace the host's settings; give its keys one by one",
    "projects": "the host never has a workspace trusted",
    "bypass_hook_trust": "the host has only its own hooks trusted",
    "sqlite_home": "the host must find Codex's databases to erase a session",
    "model_catalog_json": _AT_START,
    "otel": _AT_START,
}


class GivenConfig:
    """The settings, whether they were written as dotted keys or as tables.

    `config` has them as a thread takes them. Raises `ConfigError` for one that is the host's.
    """

    def __init__(self, written: Json) -> None:
        self._tree: Json = {}
        for key, value in written.items():
            self._tree = _merged(self._tree, _nested(key.split("."), value))
        _require_values(self._tree, _PLACE)
        self.config = dict(_flattened(self._tree))
        for key, reason in _REFUSED.items():
            self.refuse(key, reason)
        if str(self.config.get("default_permissions")).startswith(":"):
            self.refuse("default_permissions", _BY_ACCESS)

    def over(self, own: Settings) -> Settings:
        """Codex's own settings with these on top, so that we obey them as we do the user's."""
        if not self._tree:
            return own
        layer = Layer(Source("host", file=_PLACE), self._tree)
        return Settings(_merged(own.config, self._tree), [layer, *own.layers], own.requirements)

    def require_agreement(self, ours: Json, reason: str) -> None:
        """Raise `ConfigError` if one of the host's settings would replace one of these."""
        for key, value in ours.items():
            if self.config.get(key) != value:
                self.refuse(key, reason)

    def refuse(self, key: str, reason: str) -> None:
        """Raise `ConfigError` if the key is set, or a table that it is in, or anything in it."""
        for given in self.config:
            if f"{given}.".startswith(f"{key}.") or key.startswith(f"{given}."):
                raise ConfigError(f"{_PLACE} cannot set {given}: {reason}")


def _nested(path: list[str], value: object) -> Json:
    return {path[0]: _nested(path[1:], value) if path[1:] else value}


def _merged(below: Json, above: Json) -> Json:
    merged = below | above
    for key in below.keys() & above.keys():
        if isinstance(below[key], dict) and isinstance(above[key], dict):
            merged[key] = _merged(below[key], above[key])
    return merged


def _flattened(tree: Json, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Codex applies a thread's keys in no order, so none may be a table that holds one of ours.

    It also splits a key at every dot, so a table with a dot in one of its keys stays whole.
    """
    for key, value in tree.items():
        if isinstance(value, dict) and not any("." in inner for inner in value):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _require_values(value: object, place: str) -> None:
    if value is None:
        raise ConfigError(f"{place} is null, which Codex's settings cannot be; remove it")
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            _require_values(inner, f"{place}.{key}")
