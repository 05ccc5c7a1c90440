"""Codex's own settings: what the user and an administrator have told it."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, field, json

from harness_codex._wire import Json, Wire
from harness_protocol.errors import ConfigError

_UNLOADABLE = re.compile(
    r"(?:failed to (?:load configuration|read configuration layers|resolve feature override "
    r"precedence)|invalid configuration|stderr ends:.*\bError(?=: [^\n]*(?:config|setting|"
    r"CODEX_HOME))): (.*)",
    re.DOTALL,
)
MASK = "[redacted]"
_SECRET = re.compile(r"shell_environment_policy\.set\b|mcp_servers\b")
_FAILED_SERVER = re.compile(r"required MCP servers failed.*")
_FORBIDDEN = re.compile(r"(?:invalid value for .* allowed set|managed requirements do not).*")


class Source(Wire):
    type: str
    file: str | None = None
    dot_codex_folder: str | None = None


class Layer(Wire):
    name: Source
    config: Json = {}
    disabled_reason: str | None = None


class ConfigReply(Wire):
    """`config` is the sum of Codex's defaults and the `layers`, of which the first counts most."""

    config: Json = {}
    layers: list[Layer] | None = None


class Requirements(Wire):
    """An administrator's limits, where we must act on them. Codex enforces the rest itself."""

    allowed_login_methods: list[str] | None = None
    allowed_permission_profiles: dict[str, bool] | None = None
    feature_requirements: dict[str, bool] | None = None


class RequirementsReply(Wire):
    requirements: Requirements | None = None


class Settings(Struct, eq=False):
    """The settings that apply in one workspace. `layers` is empty if Codex does not tell them."""

    config: Json
    layers: list[Layer] = []
    requirements: Requirements = field(default_factory=Requirements)

    def get(self, key: str) -> Any:
        """The value of a dotted key, or None. Older releases let a `profile` table override it."""
        profile = table(self.config, "profiles").get(str(self.config.get("profile")))
        value = _look_up(profile, key)
        return _look_up(self.config, key) if value is None else value

    def written(self, key: str) -> Any:
        """Like `get`, but None for a value that is only Codex's default."""
        return Settings(self._layer_of(key).config).get(key)

    def file_of(self, key: str) -> str | None:
        """The file that sets a key, if Codex tells it."""
        source = self._layer_of(key).name
        return f"{source.dot_codex_folder}/config.toml" if source.dot_codex_folder else source.file

    def table(self, key: str) -> Json:
        return value if isinstance(value := self.get(key), dict) else {}

    @property
    def provider(self) -> str:
        return str(self.get("model_provider") or "openai")

    def _layer_of(self, key: str) -> Layer:
        for layer in self.layers:
            applies = layer.name.type != "packagedDefaults" and not layer.disabled_reason
            if applies and Settings(layer.config).get(key) is not None:
                return layer
        return Layer(Source("none"))


def table(parent: object, key: str) -> Json:
    """A table within another. It is empty if either is missing, or is something else."""
    value = parent.get(key) if isinstance(parent, dict) else None
    return value if isinstance(value, dict) else {}


def _look_up(value: Any, key: str) -> Any:
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def without_settings(line: bytes) -> bytes:
    """A line as it may be recorded. Settings can hold any kind of secret, as a turn's `env` can."""
    if b'"config":' in line:
        with suppress(ValueError):
            if "config" in (params := table(message := json.decode(line), "params")):
                config = {k: MASK if _SECRET.match(k) else v for k, v in params["config"].items()}
                return json.encode(message | {"params": params | {"config": config}})
    if b'"origins":' in line:
        with suppress(ValueError):
            if "origins" in table(message := json.decode(line), "result"):
                return json.encode(message | {"result": {}})
    return line


def settings_error(message: str, home: Path) -> ConfigError | None:
    """The error for a failure of Codex's, if its `message` shows that the settings caused it."""
    if forbidden := _FORBIDDEN.search(message):
        return ConfigError(f"Codex's managed requirements forbid this turn: {forbidden[0]}")
    if server := _FAILED_SERVER.search(message):
        return unloadable_error(server[0], home)
    if unloadable := _UNLOADABLE.search(message):
        return unloadable_error(unloadable[1], home)
    return None


def unloadable_error(cause: str, home: Path) -> ConfigError:
    # Codex may go on to quote the line, which can hold a secret.
    cause = " ".join(re.split(r"\n *\|", cause)[0].split())
    where = "" if re.search(r"/\S+\.toml", cause) else f" (see {home / 'config.toml'})"
    return ConfigError(f"Codex cannot load its settings{where}: {cause}")
