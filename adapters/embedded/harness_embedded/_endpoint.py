"""Where a route's requests go, and with which key."""

import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from harness_embedded._apis import APIS, Api
from harness_embedded._providers import PROVIDERS
from harness_protocol import Provider, Route
from harness_protocol.errors import AuthError, ConfigError

_OFFICIAL_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}


@dataclass(frozen=True)
class Endpoint:
    """The API, URL and key of a route. Routes with equal endpoints share a connection.

    `is_vendor` says that the URL is the SDK vendor's own, which its environment variables are meant
    for.
    """

    api: Api
    base_url: str = field(repr=False)
    key: str | None = field(repr=False)
    key_source: str = field(compare=False)
    is_vendor: bool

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
            raise ConfigError(f"{place}.baseUrl has no valid host and port")
        if vendor and api.root(base_url) != api.root(_own_url(vendor)):
            vendor = None
        key, source = _key(route, vendor.key_env if vendor else None, place)
        return cls(api, base_url, key, source, vendor is not None)

    @property
    def host(self) -> str:
        """For messages: the rest of a URL can hold a secret."""
        return urlsplit(self.base_url).netloc.rpartition("@")[2]


def _own_url(vendor: Provider) -> str:
    return os.environ.get(vendor.base_url_env or "") or _OFFICIAL_URLS[vendor.id]


def _key(route: Route, variable: str | None, place: str) -> tuple[str | None, str]:
    if route.api_key:
        return route.api_key, f"{place}.apiKey"
    if variable:
        if key := os.environ.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise AuthError(f"{variable} is not one line of ASCII; set it again")
            return key, variable
        if route.base_url is None and not route.headers:
            raise AuthError(f"no key for {route.ref}; set {variable} or {place}.apiKey")
    return None, "no key is sent"


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return bool(url.hostname) and url.port != 0
    except ValueError:
        return False
