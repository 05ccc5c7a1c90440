"""Which routes Codex can run, and on whose account."""

from contextlib import suppress
from typing import Literal, NamedTuple

from harness_codex._program import how_to_log_in
from harness_codex._user_files import SYSTEM_FOLDER, read_config, users_home, variable
from harness_protocol import AuthState, HarnessSettings, Route

RESPONSES_API = "openai-responses"
OFFICIAL_URL = "https://api.openai.com/v1"
LEGACY_PROVIDERS = ("codex", "openai-codex", "codex-cli")

_OWN_PROVIDERS = ("openai", *LEGACY_PROVIDERS)


class Account(NamedTuple):
    """The credential and the URL that a child runs on.

    `source` is where the credential comes from. A `base_url` of None is OpenAI's own, for
    which `default_url` may stand in. `credential` names the credential to a person. With
    `is_tenant` the key came with a turn, so the host's OpenAI organization has no part in it.
    """

    source: Literal["route", "login", "environment"]
    base_url: str | None = None
    key: str | None = None
    headers: tuple[tuple[str, str], ...] = ()
    default_url: str | None = None
    credential: str = "the provider's config"
    is_tenant: bool = False

    def __repr__(self) -> str:
        return f"Account({self.source!r})"

    @property
    def has_own_provider(self) -> bool:
        """Whether we must define a provider for it, because Codex's built-in one would not do."""
        return self.source != "login" or bool(self.headers)

    def has_private_home(self, settings: HarnessSettings) -> bool:
        return self.source == "route" and "CODEX_HOME" not in settings.env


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


def accounts_for(route: Route, settings: HarnessSettings, *, is_tenant: bool) -> list[Account]:
    """The accounts to try, in order. Only a running Codex knows whether its login is valid."""
    headers = tuple(route.headers.items())
    if not is_official(route):
        return [Account("route", route.base_url, route.api_key, headers)]
    # As in OpenAI's SDKs, this variable says where an API key is to go.
    url = None if route.base_url else variable("OPENAI_BASE_URL", settings)
    if is_tenant:
        return [Account("route", None, route.api_key, headers, url, "the turn's key", True)]
    if route.api_key:
        return [Account("route", None, route.api_key, headers, url)]
    login = Account("login", headers=headers, credential="the Codex login")
    if _own_provider(settings) and not headers:  # No key may take that provider's place.
        return [login]
    if key := variable("CODEX_API_KEY", settings):  # `codex exec` too prefers it to the login.
        return [Account("environment", None, key, headers, None, "CODEX_API_KEY")]
    if not (key := variable("OPENAI_API_KEY", settings)):
        return [login]
    keyed = Account("environment", None, key, headers, url, "OPENAI_API_KEY")
    return [login, keyed] if may_have_login(settings) else [keyed]


def may_have_login(settings: HarnessSettings) -> bool:
    return _has_login(settings) or _uses_keyring(settings)


def guess_auth(settings: HarnessSettings) -> AuthState:
    """The auth state of the official route, as far as it shows without starting Codex."""
    if provider := _own_provider(settings):
        return AuthState("unknown", f"Codex's settings choose the provider {provider}")
    if variable("CODEX_API_KEY", settings):
        return AuthState("ready", "CODEX_API_KEY")
    if _has_login(settings):
        return AuthState("ready", "the Codex login")
    if _uses_keyring(settings):
        return AuthState("unknown", "Codex keeps its login in the keyring")
    if variable("OPENAI_API_KEY", settings):
        return AuthState("ready", "OPENAI_API_KEY")
    return AuthState("missing", how_to_log_in(settings))


def _has_login(settings: HarnessSettings) -> bool:
    tokens = (variable(n, settings) for n in ("CODEX_ACCESS_TOKEN", "OPENAI_FEDERATION_RULE_ID"))
    return (users_home(settings) / "auth.json").is_file() or any(tokens)


def _uses_keyring(settings: HarnessSettings) -> bool:
    return _setting("cli_auth_credentials_store", settings) in ("keyring", "auto")


def _own_provider(settings: HarnessSettings) -> object:
    """The provider that the user's Codex is set to, unless that is OpenAI."""
    provider = _setting("model_provider", settings)
    return None if provider == "openai" else provider


def _setting(key: str, settings: HarnessSettings) -> object:
    """A setting of the user's, as far as their command and their files show it."""
    for word in reversed(settings.command):
        if word.startswith(f"{key}="):
            return word.partition("=")[2].strip("\"'")
    config = read_config(SYSTEM_FOLDER) | read_config(users_home(settings))
    with suppress(LookupError, TypeError):
        return config["profiles"][config["profile"]][key]
    return config.get(key)
