"""Whose account a Codex child runs on, and the settings that it starts with."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from harness_codex._home import make_home
from harness_codex._routes import OFFICIAL_URL, is_official, may_have_login, variable
from harness_codex._wire import Json
from harness_protocol import HarnessSettings, Route
from harness_protocol.errors import ConfigError

PROVIDER = "harness-host"
_KEY_VARIABLE = "HARNESS_HOST_PROVIDER_KEY"
_HEADER_VARIABLE = "HARNESS_HOST_PROVIDER_HEADER_{}"

_ALWAYS: Json = {
    "thread_unload_delay_secs": 0,
    "tools.update_plan.enabled": True,
    "features.default_mode_request_user_input": True,
    "suppress_unstable_features_warning": True,
    "features.unbounded_connection_retries": False,
    "features.goals": False,  # A goal makes Codex start turns of its own.
}
_NO_SIDE_TRAFFIC: Json = {
    "analytics.enabled": False,
    "check_for_update_on_startup": False,
    "features.apps": False,
    "features.plugins": False,
}


class Account(NamedTuple):
    """`source` is where the credential comes from. A `base_url` of None is OpenAI's own."""

    source: Literal["route", "login", "environment"]
    base_url: str | None = None
    key: str | None = None
    headers: tuple[tuple[str, str], ...] = ()

    def __repr__(self) -> str:
        return f"Account({self.source!r})"

    @property
    def has_own_provider(self) -> bool:
        return self.source != "login" or bool(self.headers)


def accounts_for(route: Route, settings: HarnessSettings) -> list[Account]:
    """The accounts to try, in order. Only a started Codex knows whether its login holds."""
    headers = tuple(route.headers.items())
    if not is_official(route):
        return [Account("route", route.base_url, route.api_key, headers)]
    if route.api_key:
        return [Account("route", None, route.api_key, headers)]
    login = Account("login", headers=headers)
    if not (key := variable("OPENAI_API_KEY", settings)):
        return [login]
    keyed = Account("environment", None, key, headers)
    return [login, keyed] if may_have_login(settings) else [keyed]


def environment(account: Account, state_dir: Path) -> dict[str, str]:
    """Secrets travel here: argv is public, and Codex logs what a thread's config holds."""
    env = {_HEADER_VARIABLE.format(n): value for n, (_, value) in enumerate(account.headers)}
    env["NO_COLOR"] = "1"  # Its stderr goes into errors and logs, and is coloured even on a pipe.
    if account.key:
        env[_KEY_VARIABLE] = account.key
    if account.source == "route":
        env["CODEX_HOME"] = str(make_home(state_dir))
    elif home := os.environ.get("CODEX_HOME"):
        env["CODEX_HOME"] = home
    return env


def overrides(account: Account, env: Mapping[str, str]) -> Json:
    """The settings for this account, whose child gets the variables `env`."""
    settings = dict(_ALWAYS)
    if account.source == "route":
        settings |= _NO_SIDE_TRAFFIC
    if account.source != "login":
        settings["cli_auth_credentials_store"] = "ephemeral"  # Keeps any stored login unread.
    if account.has_own_provider:
        settings |= {"model_provider": PROVIDER, f"model_providers.{PROVIDER}": _provider(account)}
    hidden = [n for n in env if n.startswith("HARNESS_HOST_PROVIDER_") or n.endswith("_API_KEY")]
    # Blanked one by one, since an `exclude` list would replace the user's own.
    settings |= {f"shell_environment_policy.set.{name}": "" for name in hidden}
    if hidden or account.source == "route":
        settings["features.shell_snapshot"] = False  # It writes the environment to disk.
    return settings


def as_arguments(settings: Json) -> list[str]:
    return [part for key, value in settings.items() for part in ("-c", f"{key}={_toml(value)}")]


def _provider(account: Account) -> Json:
    provider: Json = {
        "name": "OpenAI" if account.base_url is None else PROVIDER,  # Features hang on the name.
        "wire_api": "responses",
        "requires_openai_auth": account.source == "login",
        "request_max_retries": 0,  # These are silent, and multiply the reported ones.
        "stream_max_retries": 4,
        "env_http_headers": {
            name: _HEADER_VARIABLE.format(n) for n, (name, _) in enumerate(account.headers)
        },
    }
    if account.source != "login":
        provider["base_url"] = _public(account.base_url or OFFICIAL_URL)
    if account.key:
        provider["env_key"] = _KEY_VARIABLE
    return provider


def _public(url: str) -> str:
    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query:
        raise ConfigError(
            "Codex takes a baseUrl on its command line, so it can hold no user, password or "
            "query; put credentials in apiKey or headers"
        )
    return url


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(k)}={_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
