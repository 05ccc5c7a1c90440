"""The proxy and the certificates that the environment sets for a URL.

httpx can read the same variables, but it fails on a proxy or a certificate file that the URL would
never use, and its error does not name the variable.
"""

import os
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies

from harness_protocol._kit.files import file_version
from harness_protocol.errors import ConfigError

_CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")
_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, kw_only=True)
class Network:
    """How one URL is reached. A client is out of date once `Network.of` its URL is another value.

    `proxy_variable` and `ca_variable` name the variables that apply, and are empty if none does.
    """

    proxy_variable: str = ""
    proxy: str = field(default="", repr=False)  # It can hold a password.
    uses_tls: bool = True
    ca_variable: str = ""
    ca_path: str = ""
    ca_version: tuple[int, ...] = ()

    @classmethod
    def of(cls, url: str) -> "Network":
        """Read the environment for a valid URL. This is quick enough to do before each turn."""
        target = urlsplit(url)
        proxy_variable, proxy = _proxy_for(target)
        uses_tls = target.scheme == "https" or proxy.lower().startswith("https:")
        ca_variable = next((name for name in _CA_VARIABLES if uses_tls and os.getenv(name)), "")
        ca_path = os.environ[ca_variable] if ca_variable else ""
        return cls(
            proxy_variable=proxy_variable,
            proxy=proxy,
            uses_tls=uses_tls,
            ca_variable=ca_variable,
            ca_path=ca_path,
            ca_version=file_version(ca_path),
        )

    def client_options(self, *, may_redirect: bool = True) -> dict[str, Any]:
        """The arguments for an `httpx2.AsyncClient`. Raises a `ConfigError` that names a variable.

        This blocks for tens of milliseconds while it reads the certificates. A client that can
        never reach an `https` URL is spared that, and trusts nobody.
        """
        needs_them = self.uses_tls or may_redirect
        trusted = self._trusted() if needs_them else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        proxy = self._httpx_proxy(trusted) if self.proxy else None
        return {"trust_env": False, "verify": trusted, "proxy": proxy}

    def _trusted(self) -> ssl.SSLContext:
        import httpx2

        if not self.ca_variable:
            return httpx2.create_ssl_context(trust_env=False)
        try:
            if self.ca_variable == "SSL_CERT_FILE":
                return ssl.create_default_context(cafile=self.ca_path)
            # OpenSSL would accept a list of folders of which none exists.
            if any(map(os.path.isdir, self.ca_path.split(os.pathsep))):
                return ssl.create_default_context(capath=self.ca_path)
            reason = "no such directory"
        except OSError as error:
            reason = error.strerror or str(error)
        raise ConfigError(
            f"{self.ca_variable} is {self.ca_path}, which gives no certificates ({reason}); "
            "correct it, or unset it"
        )

    def _httpx_proxy(self, trusted: ssl.SSLContext) -> Any:
        import httpx2

        try:
            # Desktop settings write `socks://`, and mean version 5.
            url = httpx2.URL(re.sub("(?i)^socks://", "socks5://", self.proxy))
            is_valid = url.scheme in _PROXY_SCHEMES and url.host and (url.port or 0) < 1 << 16
        except (httpx2.InvalidURL, ValueError):
            is_valid = False
        if not is_valid:
            raise ConfigError(
                f"{self.proxy_variable} is not the URL of a proxy ({', '.join(_PROXY_SCHEMES)}); "
                "correct it, or exempt the host in NO_PROXY"
            )
        return httpx2.Proxy(url, ssl_context=trusted if url.scheme == "https" else None)


def _proxy_for(target: SplitResult) -> tuple[str, str]:
    """The name and the value of the variable that gives the URL a proxy."""
    proxies = getproxies()
    exemptions = proxies.get("no", "").lower().replace(",", " ").split()
    if not any(_exempts(entry, target) for entry in exemptions):
        for scheme in (target.scheme, "all"):
            if proxy := proxies.get(scheme, "").strip():
                name = f"{scheme}_proxy"
                url = proxy if "://" in proxy else f"http://{proxy}"
                return name if name in os.environ else name.upper(), url
    return "", ""


def _exempts(entry: str, target: SplitResult) -> bool:
    """Whether one entry of `NO_PROXY` covers the URL. An entry that makes no sense covers none."""
    scheme, _, entry = entry.rpartition("://")
    host = (target.hostname or "").rstrip(".")
    if scheme not in ("", "all", target.scheme):
        return False
    with suppress(ValueError):
        return ip_address(host) in ip_network(
            re.sub(r"^\[(.*)](/|$)", r"\1\2", entry), strict=False
        )
    try:
        place = urlsplit(f"//{entry}")
        if place.port not in (None, target.port or _PORTS.get(target.scheme)):
            return False
    except ValueError:
        return False
    name = (place.hostname or "").rstrip(".")
    if name.startswith((".", "*.")):
        return host.endswith(name.lstrip("*"))
    return name == "*" or (bool(name) and f".{host}".endswith(f".{name.lstrip('*')}"))
