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
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True)
class Endpoint:
    """All that a route's connection is made from. Header names are in title case."""

    api: Api
    base_url: str = field(repr=False)
    network: Network
    key: str | None = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    key_source: str = field(compare=False)

    @classmethod
    def of(cls, route: Route) -> "Endpoint":
        """Raises `ConfigError` or `AuthError` for a route on which no request could succeed."""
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
        # A vendor's variables are meant for its own URL alone.
        if vendor and api.root(base_url) == api.root(_own_url(vendor)):
            key, source, headers = _from_environment(route, api, vendor)
        else:
            key, source, headers = route.api_key, f"{place}.apiKey", _carrying(route.api_key, api)
        headers |= {name.title(): value.strip() for name, value in route.headers.items()}
        source = source if key else "no key is sent"
        return cls(api, base_url, Network.of(base_url), key, headers, source)

    @property
    def host(self) -> str:
        """For messages: the rest of a URL can hold a secret."""
        return urlsplit(self.base_url).netloc.rpartition("@")[2]


def _own_url(vendor: Provider) -> str:
    return os.environ.get(vendor.base_url_env or "") or _OFFICIAL_URLS[vendor.id]


def _from_environment(
    route: Route, api: Api, vendor: Provider
) -> tuple[str | None, str, dict[str, str]]:
    """The key, its source and the headers, in the order of precedence of the vendor's SDK."""
    setting, variable = f"models.providers.{route.provider}.apiKey", vendor.key_env or ""
    headers = _vendor_headers(vendor)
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


def _vendor_headers(vendor: Provider) -> dict[str, str]:
    found: list[tuple[str, str, str]] = []
    for name, variables in _ACCOUNT_HEADERS.get(vendor.id, {}).items():
        if variable := next(filter(os.getenv, variables), None):
            found.append((variable, name, os.environ[variable].strip()))
    custom = f"{vendor.id.upper()}_CUSTOM_HEADERS"
    for line in os.environ.get(custom, "").split("\n"):
        name, colon, value = line.partition(":")
        if colon:
            found.append((custom, name.strip().title(), value.strip()))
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
