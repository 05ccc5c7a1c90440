"""Which routes Codex can run, and what it would authenticate with."""

import os

from harness_protocol import AuthState, HarnessSettings, Route

RESPONSES_API = "openai-responses"
OFFICIAL_URL = "https://api.openai.com/v1"
LEGACY_PROVIDERS = ("codex", "openai-codex", "codex-cli")
HOW_TO_LOG_IN = "run `codex login`, set OPENAI_API_KEY, or give the provider an apiKey"

_OWN_PROVIDERS = ("openai", *LEGACY_PROVIDERS)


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


def variable(name: str, settings: HarnessSettings) -> str | None:
    """A variable of the harness's `env`, else of the host's environment."""
    return settings.env.get(name, os.environ.get(name)) or None


def guess_auth(settings: HarnessSettings) -> AuthState:
    """The auth state of the official route, as far as it shows without starting Codex."""
    home = variable("CODEX_HOME", settings) or os.path.expanduser("~/.codex")
    if os.path.isfile(os.path.join(home, "auth.json")):
        return AuthState("ready", "the Codex login")
    if variable("OPENAI_API_KEY", settings):
        return AuthState("ready", "OPENAI_API_KEY")
    if os.path.isdir(home):
        return AuthState("unknown", f"unless the keyring holds a Codex login, {HOW_TO_LOG_IN}")
    return AuthState("missing", HOW_TO_LOG_IN)
