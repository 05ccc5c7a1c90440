"""Where a route's requests go, by which way, and with which credentials."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from harness_embedded._apis import APIS, Api
from harness_embedded._providers import PROVIDERS, TOKEN_VARIABLES
from harness_protocol import Provider, Route
from harness_protocol.errors import AuthError, ConfigError
from harness_protocol.http import Network

_OFFICIAL_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
# The first variable of each header is the SDK's, and the second is Codex's.
_ACCOUNT_HEADERS = {
    "openai": {
        "Openai-Organization": ("OPENAI_ORG_ID", "OPENAI_ORGANIZATION"),
        "Openai-Project": ("OPENAI_PROJECT_ID", "OPENAI_PROJECT"),
    }
}
# With these, the SDK fetches short-lived tokens of its own, which we could not mask.
_UNSUPPORTED_LOGINS = {"anthropic": ("ANTHROPIC_PROFILE", "ANTHROPIC_FEDERATION_RULE_ID")}
_KEY_HEADERS = {"Authorization", "X-Api-Key"}
_OTHER_KEY_HEADERS = {"Api-Key", "X-Goog-Api-Key"}  # Those of Azure and of Gemini.
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True)
class Server:
    """All that a connection is made from. It holds no key, so any number of tenants can share one.

    A connection `for_tenants` keeps no cookies, which would pass from one tenant to the next.
    """

    api: Api
    base_url: str = field(repr=False)
    network: Network
    for_tenants: bool

    @property
    def host(self) -> str:
        """For messages: the rest of a URL can hold a secret."""
        return urlsplit(self.base_url).netloc.rpartition("@")[2]


@dataclass(frozen=True)
class Endpoint:
    """A route's server, and the credentials for each request. Header names are in title case."""

    server: Server
    key: str | None = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    key_source: str

    @classmethod
    def of(cls, route: Route, *, is_tenants: bool = False) -> "Endpoint":
        """Raises `ConfigError` or `AuthError` for a route on which no request could succeed.

        `is_tenants` says that the route's key is the caller's own, and that no other may be sent.
        """
        place = f"models.providers.{route.provider}"
        api = APIS.get(route.api or "openai-completions")
        if api is None:
            raise ConfigError(f"{place}.api is {route.api}; embedded speaks {', '.join(APIS)}")
        vendor = PROVIDERS[api.sdk] if route.provider == api.sdk else None
        if route.base_url is None and vendor is None:
            raise ConfigError(f"nothing says where {route.ref} is served; set {place}.baseUrl")
        base_url = route.base_url or _OFFICIAL_URLS[api.sdk]
        if not _is_url(base_url):
            variable = vendor and base_url == _own_url(vendor) and vendor.base_url_env
            raise ConfigError(f"{variable or f'{place}.baseUrl'} has no valid host and port")
        server = Server(api, base_url, Network.of(base_url), is_tenants)
        # A vendor's variables are meant for its own URL alone.
        vendor = vendor if vendor and api.root(base_url) == api.root(_own_url(vendor)) else None
        configured = {name.title(): value.strip() for name, value in route.headers.items()}
        if is_tenants:
            headers = _for_tenant(
                route, server, _custom_headers(vendor) if vendor else {}, configured
            )
            return cls(server, route.api_key, headers, "credentials")
        if vendor:
            key, source, headers = _from_environment(route, api, vendor)
        else:
            key, source, headers = route.api_key, f"{place}.apiKey", _carrying(route.api_key, api)
        return cls(server, key, headers | configured, source if key else "no key is sent")

    @property
    def api(self) -> Api:
        return self.server.api


def _for_tenant(
    route: Route, server: Server, custom: dict[str, str], configured: dict[str, str]
) -> dict[str, str]:
    """The headers, with the tenant's key in the place of any other."""
    if not (key := route.api_key):
        raise AuthError(f"credentials gave an empty key for {route.ref}; return a key, or None")
    if "@" in urlsplit(server.base_url).netloc:  # The HTTP client would send that login instead.
        raise ConfigError(
            f"the base URL of {route.provider} has a login, which would replace the key from "
            "credentials; take it out of the URL"
        )
    headers = custom | configured
    replaced = dict.fromkeys(headers.keys() & (_KEY_HEADERS | _OTHER_KEY_HEADERS), key)
    return headers | replaced | _carrying(key, server.api)


def _own_url(vendor: Provider) -> str:
    return os.environ.get(vendor.base_url_env or "") or _OFFICIAL_URLS[vendor.id]


def _from_environment(
    route: Route, api: Api, vendor: Provider
) -> tuple[str | None, str, dict[str, str]]:
    """The key, its source and the headers, in the order of precedence of the vendor's SDK."""
    setting, variable = f"models.providers.{route.provider}.apiKey", vendor.key_env or ""
    headers = _account_headers(vendor) | _custom_headers(vendor)
    if route.api_key and route.api_key != os.environ.get(variable, "").strip():
        return route.api_key, setting, headers | _carrying(route.api_key, api)
    if key := _read_key(variable):
        return key, variable, _carrying(key, api) | headers
    if token := _read_key(token_variable := TOKEN_VARIABLES.get(vendor.id, "")):
        return token, token_variable, {"Authorization": f"Bearer {token}"} | headers
    if not (route.headers or _KEY_HEADERS & headers.keys()):
        remedy = f"set {variable} or {setting}"
        for login in filter(os.getenv, _UNSUPPORTED_LOGINS.get(vendor.id, ())):
            raise ConfigError(f"runtime embedded cannot log in with {login}; {remedy}")
        if route.base_url is None:
            raise AuthError(f"no key for {route.ref}; {remedy}")
    return None, "", headers


def _carrying(key: str | None, api: Api) -> dict[str, str]:
    if not key:
        return {}
    return {"Authorization": f"Bearer {key}"} | ({api.key_header: key} if api.key_header else {})


def _read_key(variable: str) -> str:
    if not _is_sendable(key := os.environ.get(variable, "").strip()):
        raise AuthError(f"{variable} is not one line of ASCII; set it again")
    return key


def _account_headers(vendor: Provider) -> dict[str, str]:
    return _checked(
        [
            (variable, name, os.environ[variable].strip())
            for name, variables in _ACCOUNT_HEADERS.get(vendor.id, {}).items()
            if (variable := next(filter(os.getenv, variables), None))
        ]
    )


def _custom_headers(vendor: Provider) -> dict[str, str]:
    variable = f"{vendor.id.upper()}_CUSTOM_HEADERS"
    lines = (line.partition(":") for line in os.environ.get(variable, "").split("\n"))
    return _checked(
        [(variable, name.strip().title(), value.strip()) for name, colon, value in lines if colon]
    )


def _checked(found: list[tuple[str, str, str]]) -> dict[str, str]:
    """The headers of these rows, each of which has a variable, a header's name and its value."""
    for variable, name, value in found:
        if not (_HEADER_NAME.fullmatch(name) and _is_sendable(value)):
            raise ConfigError(f"{variable} holds text that no HTTP header can carry; correct it")
    return {name: value for _, name, value in found}


def _is_sendable(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return bool(url.hostname and url.hostname.encode("idna")) and url.port != 0
    except ValueError:
        return False
