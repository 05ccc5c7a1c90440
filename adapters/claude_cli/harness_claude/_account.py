"""Whose credentials a child runs on."""

import os
import shlex
from pathlib import Path

from msgspec import Struct

from harness_protocol import Route

KEY_VARIABLE = "ANTHROPIC_API_KEY"
TOKEN_VARIABLE = "ANTHROPIC_AUTH_TOKEN"
_OAUTH_VARIABLE = "CLAUDE_CODE_OAUTH_TOKEN"
# A command can read its parent's environment, so the CLI is given these through a pipe instead.
PIPED = {
    KEY_VARIABLE: "CLAUDE_CODE_API_KEY_FILE_DESCRIPTOR",
    _OAUTH_VARIABLE: "CLAUDE_CODE_OAUTH_TOKEN_FILE_DESCRIPTOR",
}
# The CLI sends nothing without a key, even to a server that wants none.
_NO_KEY = "none"


class Account(Struct, frozen=True):
    """The variables that point a child at an account. `source` names it for people."""

    source: str
    env: dict[str, str]

    def __repr__(self) -> str:
        return f"Account({self.source!r})"


def how_to_log_in(program: str = "claude") -> str:
    login = shlex.join([program, "auth", "login"])
    return f"run `{login}`, set {KEY_VARIABLE}, or give the provider an apiKey"


def users_login() -> Account:
    passed = ("CLAUDE_CONFIG_DIR", _OAUTH_VARIABLE)
    env = {name: os.environ[name] for name in passed if name in os.environ}
    return Account("the Claude CLI's login", env)


def needs_own_home(route: Route) -> bool:
    return bool(route.base_url or route.api_key or route.headers)


def keyed_account(route: Route, home: Path, *, has_token: bool) -> Account:
    """An account in a private home, where no login can be found and sent to another server."""
    if route.api_key:
        source, key = "the provider's apiKey", route.api_key
    elif has_token:
        source, key = TOKEN_VARIABLE, ""
    elif route.provider == "anthropic" and os.environ.get(KEY_VARIABLE):
        source, key = KEY_VARIABLE, os.environ[KEY_VARIABLE]
    else:
        source, key = "no key", _NO_KEY if route.base_url else ""
    env = {
        "CLAUDE_CONFIG_DIR": str(home),
        # This keeps a token and the headers out of the environment of shell commands.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        KEY_VARIABLE: key,
        # The CLI adds /v1 itself.
        "ANTHROPIC_BASE_URL": (route.base_url or "").rstrip("/").removesuffix("/v1"),
        "ANTHROPIC_CUSTOM_HEADERS": "\n".join(f"{k}: {v}" for k, v in route.headers.items()),
    }
    return Account(source, {name: value for name, value in env.items() if value})
