"""The environment and the settings that a Codex child starts with."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from harness_codex._home import make_home
from harness_codex._routes import OFFICIAL_URL, Account
from harness_codex._wire import Json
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


def environment(account: Account, state_dir: Path) -> dict[str, str]:
    """The child's variables, which carry its secrets.

    Any user can read a command line, and Codex logs what a thread's config holds.
    """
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
    # We hide each key from the shell by blanking it. An `exclude` list would replace the user's.
    settings |= {f"shell_environment_policy.set.{name}": "" for name in hidden}
    if hidden or account.source == "route":
        settings["features.shell_snapshot"] = False  # It writes the environment to disk.
    return settings


def as_arguments(settings: Json) -> list[str]:
    return [part for key, value in settings.items() for part in ("-c", f"{key}={_toml(value)}")]


def _provider(account: Account) -> Json:
    provider: Json = {
        "name": "OpenAI" if account.base_url is None else PROVIDER,  # Codex goes by the name.
        "wire_api": "responses",
        "requires_openai_auth": account.source == "login",
        "request_max_retries": 0,  # Codex reports none of these, and makes them for each retry.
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
