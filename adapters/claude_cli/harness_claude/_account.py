"""Choosing the account of a route: the one in the config, or one that the user has set up."""

import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from harness_claude import _variables as variables
from harness_claude._user import UserSetup
from harness_claude._variables import BASE_URL, HEADERS, KEY, OAUTH_TOKEN, TOKEN
from harness_claude._wire import Json, SignIn
from harness_protocol import Route
from harness_protocol.errors import AuthError, SelectionError

HELPERS = ("apiKeyHelper", "awsAuthRefresh", "awsCredentialExport", "gcpAuthRefresh")
"""The settings that are commands, which the CLI runs to get or renew a credential."""

ACCOUNT_SETTINGS = (*HELPERS, "forceLoginMethod", "forceLoginOrgUUID", "modelOverrides")
_SERVERS = (BASE_URL, "ANTHROPIC_UNIX_SOCKET")
_IS_A_LOGIN = re.compile(
    rf"{KEY}|{TOKEN}|ANTHROPIC_(PROFILE|IDENTITY_TOKEN.*)|CLAUDE_CODE_(OAUTH_.*|USE_GATEWAY)"
).fullmatch
_CARRIES_A_KEY = re.compile(r"\s*(x-api-key|authorization)\s*:", re.IGNORECASE).match
# The CLI sends nothing without a key, even to a server that wants none.
_NO_KEY = "none"


class Account(Struct, frozen=True, kw_only=True):
    """The variables and settings that point a child at an account.

    `users_home` is the CLI's home if the account is the user's login. Any other account gets a
    private one, so that the login cannot go to another server. `key_source` names the origin of a
    key, and `notice` tells the user of another account that they may have expected. `fallback` is
    the account to use if the CLI turns out to have no login, which it may keep in a keychain.
    """

    env: dict[str, str]
    settings: Json = {}
    users_home: Path | None = None
    login: tuple[object, ...] = ()
    key_source: str = KEY
    notice: str | None = None
    fallback: "Account | None" = None

    def __repr__(self) -> str:
        return "Account(...)"

    def describe(self, sign_in: SignIn) -> str:
        """The account for people, from the CLI's own report of how it would authenticate."""
        if sign_in.api_provider != "firstParty":
            switches = " and ".join(variables.chosen_clouds(self.env))
            return sign_in.api_provider + (f", chosen by {switches}" if switches else "")
        token = (sign_in.token_source or "").removesuffix("_FILE_DESCRIPTOR")
        key = self.key_source if sign_in.api_key_source == KEY else sign_in.api_key_source
        # A key takes the place of a login or an OAuth token, but is sent beside these two.
        sent = [token] if token in (TOKEN, "apiKeyHelper") else []
        sent += [key] if key not in ("none", *sent) else []
        login = "the Claude CLI's login" + (f" as {sign_in.email}" if sign_in.email else "")
        source = " and ".join(sent) or (token if token == OAUTH_TOKEN else login)
        return f"{source}, at {_server(url)}" if (url := self.env.get(BASE_URL)) else source


def is_configured(route: Route, harness_env: Mapping[str, str], user: UserSetup) -> bool:
    """Whether the config gives the route a key or a server."""
    # With an exported URL, the host also fills in the exported key.
    is_users_key = route.base_url and route.api_key == user.exported.get(KEY, "").strip()
    has_key = harness_env.get(KEY) or harness_env.get(TOKEN) or (route.api_key and not is_users_key)
    return bool(has_key) or _has_own_server(route, user)


def choose_account(route: Route, harness_env: Mapping[str, str], user: UserSetup) -> Account:
    """The config's account if it gives one. Else one of the user's."""
    if is_configured(route, harness_env, user):
        return _configured_account(route, harness_env, user)
    if harness_env.get(OAUTH_TOKEN) and _takes_login(route):
        env = _of_account(harness_env)
        return Account(env=env, users_home=user.home, notice=_passed_over(user, OAUTH_TOKEN))
    return _users_account(route, harness_env, user)


def without_logins(harness_env: Mapping[str, str]) -> dict[str, str]:
    """The harness's `env` for a turn with its own key, which nothing may replace or accompany."""
    if clouds := variables.chosen_clouds(harness_env):
        raise SelectionError(
            f"{clouds[0]} in the harness's env makes the Claude CLI use that cloud's account, and"
            " not the key from credentials; remove one of the two"
        )
    env = {n: v for n, v in harness_env.items() if not _IS_A_LOGIN(n)}
    if HEADERS in env:
        env[HEADERS] = "\n".join(h for h in env[HEADERS].splitlines() if not _CARRIES_A_KEY(h))
    return env


def tenants_account(route: Route, harness_env: Mapping[str, str], user: UserSetup) -> Account:
    """The account for a turn with its own key. `harness_env` must be `without_logins`."""
    if not route.api_key:
        raise AuthError("credentials gave an empty key; return a key, or None for the config's")
    account = _configured_account(route, harness_env, user)
    return replace(account, key_source="the key from credentials", notice=None)


def _configured_account(route: Route, harness_env: Mapping[str, str], user: UserSetup) -> Account:
    """The account that the config gives. Of the user's credentials it gets at most their key."""
    if key := harness_env.get(KEY):
        source = f"{KEY} in the harness's env"
    elif key := route.api_key:
        source = "the provider's apiKey"
    elif harness_env.get(TOKEN):
        source = f"{TOKEN} in the harness's env"
    elif key := _exported_for(route, user).get(KEY):
        source = KEY
    else:
        source, key = "no key", _NO_KEY
    env = _route_variables(route) | _of_account(harness_env) | ({KEY: key} if key else {})
    # With this, no settings file can change the account, and commands do not inherit it.
    env["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"] = "1"
    notice = None if _has_own_server(route, user) else _passed_over(user, source)
    return Account(env=env, key_source=source, notice=notice)


def _users_account(route: Route, harness_env: Mapping[str, str], user: UserSetup) -> Account:
    """A cloud, a token or a helper, as the CLI alone would choose. Else the login, else the key."""
    ours = _route_variables(route)
    headers = ours.pop(HEADERS, "")
    seen = _exported_for(route, user) | ours | user.env | dict(harness_env)
    env = _of_account(seen) | variables.of_clouds(seen)
    if headers:
        env[HEADERS] = f"{env.get(HEADERS, '')}\n{headers}".strip()
    settings = {key: user.settings[key] for key in ACCOUNT_SETTINGS if key in user.settings}
    keyed = Account(
        env={name: value for name, value in env.items() if not variables.is_of_login(name)},
        settings=settings,
        key_source=f"{KEY} in {user.file}" if user.env.get(KEY) else KEY,
    )
    if variables.chosen_clouds(env) or env.get(TOKEN) or settings.get("apiKeyHelper"):
        return keyed
    has_login = bool(user.login or env.get(OAUTH_TOKEN))
    if not _takes_login(route):
        return keyed if env.get(KEY) or not route.base_url else _without_key(keyed, has_login)
    servers = " and ".join(name for name in _SERVERS if env.get(name) and name not in harness_env)
    if not env.get(KEY):
        notice = f"the Claude CLI sends your login to the server in {servers}" if servers else None
    elif servers:  # The CLI alone would not send the login there.
        notice = f"the Claude CLI sends {keyed.key_source}, not your login, to {servers}"
        return replace(keyed, notice=notice if has_login else None)
    else:
        notice = (
            f"the Claude CLI uses your login, not {keyed.key_source}; to use the key,"
            " set it as models.providers.anthropic.apiKey"
        )
    return Account(
        env={name: value for name, value in env.items() if name != KEY},
        settings=settings,
        users_home=user.home,
        login=user.login,
        notice=notice,
        fallback=keyed if env.get(KEY) else None,
    )


def _has_own_server(route: Route, user: UserSetup) -> bool:
    """Whether the route's URL is from the config. The host also fills in the exported one."""
    return route.base_url not in (None, _exported_for(route, user).get(BASE_URL))


def _takes_login(route: Route) -> bool:
    return not (route.base_url or route.headers)


def _without_key(account: Account, has_login: bool) -> Account:
    """The account for an exported server, when the user has nothing that may be sent there."""
    notice = (
        f"your login is not sent to an exported {BASE_URL}; to send it,"
        " move that variable to harnesses.claude-cli.env"
    )
    env = account.env | {KEY: _NO_KEY}
    return replace(account, env=env, key_source="no key", notice=notice if has_login else None)


def _exported_for(route: Route, user: UserSetup) -> dict[str, str]:
    """The exported variables. The key and the URL are for the provider `anthropic` alone."""
    if route.provider == "anthropic":
        return user.exported
    return {name: value for name, value in user.exported.items() if name not in (KEY, BASE_URL)}


def _passed_over(user: UserSetup, source: str) -> str | None:
    """A notice, if the user has set the CLI up for an account that the config's now replaces."""
    seen = user.exported | user.env
    names = [*variables.chosen_clouds(seen), *filter(seen.get, (TOKEN, HEADERS))]
    names += filter(user.env.get, [BASE_URL])
    names += filter(user.settings.get, ["apiKeyHelper"])
    if not names:
        return None
    return f"the Claude CLI uses {source}, as the config says, and ignores your {', '.join(names)}"


def _route_variables(route: Route) -> dict[str, str]:
    env = {
        BASE_URL: (route.base_url or "").rstrip("/").removesuffix("/v1"),  # The CLI adds /v1.
        HEADERS: "\n".join(f"{name}: {value}" for name, value in route.headers.items()),
    }
    return {name: value for name, value in env.items() if value}


def _of_account(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if variables.is_of_account(name)}


def _server(url: str) -> str:
    """The host and port alone, since the rest of a URL can hold a password."""
    try:
        return urlsplit(url).netloc.rpartition("@")[2]
    except ValueError:
        return BASE_URL
