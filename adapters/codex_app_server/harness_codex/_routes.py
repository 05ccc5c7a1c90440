"""Which routes Codex can run, and on whose account."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

from harness_codex._program import how_to_log_in
from harness_protocol import AuthState, HarnessSettings, Route

RESPONSES_API = "openai-responses"
OFFICIAL_URL = "https://api.openai.com/v1"
LEGACY_PROVIDERS = ("codex", "openai-codex", "codex-cli")

_OWN_PROVIDERS = ("openai", *LEGACY_PROVIDERS)


class Account(NamedTuple):
    """The credential and the URL that a child runs on.

    `source` is where the credential comes from. A `base_url` of None is OpenAI's own.
    """

    source: Literal["route", "login", "environment"]
    base_url: str | None = None
    key: str | None = None
    headers: tuple[tuple[str, str], ...] = ()

    def __repr__(self) -> str:
        return f"Account({self.source!r})"

    @property
    def has_own_provider(self) -> bool:
        """Whether we must define a provider for it, because Codex's built-in one would not do."""
        return self.source != "login" or bool(self.headers)


def is_official(route: Route) -> bool:
    """Whether the route leads to OpenAI itself, the only place where the user's login may go."""
    if route.base_url is None:
        return route.provider in _OWN_PROVIDERS
    return route.provider in _OWN_PROVIDERS and route.base_url.rstrip("/") == OFFICIAL_URL


def why_not(route: Route, *, pinned: bool) -> str | None:
    """The reason why Codex does not take the route, if there is one."""
    if route.api not in (None, RESPONSES_API):
        return f"Codex speaks only {RESPONSES_API}, and this route's api is {route.api}"
    if route.params:
        return f"Codex cannot send request params ({', '.join(route.params)})"
    if route.base_url is None and not is_official(route):
        return f"provider {route.provider} is not OpenAI and has no baseUrl"
    if not pinned and not is_official(route):
        return "unless pinned, Codex takes only the official OpenAI route"
    if not pinned and route.headers:
        return "unless pinned, Codex takes no route with headers"
    return None


def accounts_for(route: Route, settings: HarnessSettings) -> list[Account]:
    """The accounts to try, in order. Only a running Codex knows whether its login is valid."""
    headers = tuple(route.headers.items())
    if not is_official(route):
        return [Account("route", route.base_url, route.api_key, headers)]
    if route.api_key:
        return [Account("route", None, route.api_key, headers)]
    login = Account("login", headers=headers)
    if not (key := _variable("OPENAI_API_KEY", settings)):
        return [login]
    keyed = Account("environment", None, key, headers)
    return [login, keyed] if may_have_login(settings) else [keyed]


def _variable(name: str, settings: HarnessSettings) -> str | None:
    """A variable of the harness's `env`, else of the host's environment."""
    return settings.env.get(name, os.environ.get(name)) or None


def may_have_login(settings: HarnessSettings) -> bool:
    """Whether the user's Codex has a login on disk, or keeps its logins in the keyring."""
    home = _users_home(settings)
    if (home / "auth.json").is_file():
        return True
    import tomllib

    try:
        config = tomllib.loads((home / "config.toml").read_text("utf-8"))
    except (OSError, ValueError):
        return False
    return config.get("cli_auth_credentials_store") in ("keyring", "auto")


def guess_auth(settings: HarnessSettings) -> AuthState:
    """The auth state of the official route, as far as it shows without starting Codex."""
    if (_users_home(settings) / "auth.json").is_file():
        return AuthState("ready", "the Codex login")
    if may_have_login(settings):
        return AuthState("unknown", "Codex keeps its login in the keyring")
    if _variable("OPENAI_API_KEY", settings):
        return AuthState("ready", "OPENAI_API_KEY")
    return AuthState("missing", how_to_log_in(settings))


def _users_home(settings: HarnessSettings) -> Path:
    if home := _variable("CODEX_HOME", settings):
        return Path(home)
    return Path(_variable("HOME", settings) or Path.home(), ".codex")
