"""The host's variables that a Codex child needs, beyond those that every child inherits."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from harness_codex._routes import Account
from harness_codex._settings import Settings, table
from harness_codex._user_files import content, variable
from harness_protocol import HarnessSettings
from harness_protocol.errors import ConfigError

CERTIFICATES = ("CODEX_CA_CERTIFICATE", "SSL_CERT_FILE")
"""Codex reads the first of these that is set."""
ORGANIZATION_HEADERS = {
    "OpenAI-Organization": "OPENAI_ORGANIZATION",
    "OpenAI-Project": "OPENAI_PROJECT",
}

_OF_THE_LOGIN = (
    "CODEX_ACCESS_TOKEN",
    "CODEX_REFRESH_TOKEN_URL_OVERRIDE",
    "OPENAI_FEDERATION_RULE_ID",
    "OPENAI_IDENTITY_TOKEN_FILE",
    "OPENAI_IDENTITY_TOKEN_SOURCE",
    "OPENAI_WORKLOAD_IDENTITY_CONTEXT",
)
_PREFIXES_BY_PROVIDER = {
    "amazon-bedrock": "AWS_",
    "amazon-bedrock-runtime": "AWS_",
    "gcp": "GOOGLE_",
    "lmstudio": "CODEX_OSS_",
    "ollama": "CODEX_OSS_",
}


def read_by_codex(account: Account) -> set[str]:
    """The variables that Codex itself reads on this account, whatever its settings are."""
    names = {"CODEX_CA_CERTIFICATE"}
    names.update(name for name in os.environ if name.startswith("FAKE_CODEX_"))  # Our stand-in's.
    if account.base_url is None and not account.is_tenant:
        names.update(ORGANIZATION_HEADERS.values())
    if account.source != "route":  # In the private home, erasure must find the databases.
        names.update(("CODEX_HOME", "CODEX_SQLITE_HOME"))
    if account.source == "login":
        names.update(_OF_THE_LOGIN)
    return names


def named_in(own: Settings, account: Account) -> frozenset[str]:
    """The variables that Codex's settings refer to."""
    names = credentials_in(own, account)
    for server in _servers(own):
        listed = server.get("env_vars")
        for entry in listed if isinstance(listed, list) else ():
            names.add(str(entry.get("name") if isinstance(entry, dict) else entry))
    if not account.has_own_provider:
        provider = _provider(own)
        prefix = "AWS_" if provider.get("aws") else _PREFIXES_BY_PROVIDER.get(own.provider)
        names.update(name for name in os.environ if prefix and name.startswith(prefix))
    return frozenset(names)


def credentials_in(own: Settings, account: Account) -> set[str]:
    """The variables from which Codex's settings take a key or a header."""
    names: list[object] = []
    for user in _key_users(own, account):
        names += user.get("env_key"), user.get("bearer_token_env_var")
        names += table(user, "env_http_headers").values()
    return {name for name in names if isinstance(name, str)}


def keys_in(own: Settings, account: Account, settings: HarnessSettings) -> list[str | None]:
    """The keys that Codex's settings take from variables, whose names may not sound secret."""
    users = _key_users(own, account)
    names = (user.get("env_key") or user.get("bearer_token_env_var") for user in users)
    return [variable(name, settings) for name in names if isinstance(name, str)]


def require_key(own: Settings, home: Path, settings: HarnessSettings) -> None:
    """Raise `ConfigError` if the user's provider has no key. Codex also reads its `.env` file."""
    name = _provider(own).get("env_key")
    if not isinstance(name, str) or variable(name, settings):
        return
    assignment = rf"(?m)^\s*(export\s+)?{re.escape(name)}\s*="
    if not re.search(assignment.encode(), content(home / ".env") or b""):
        raise ConfigError(
            f"{name} is not set, and Codex's model_providers.{own.provider}.env_key names it"
        )


def check_certificates(account: Account, settings: HarnessSettings) -> dict[str, str]:
    """Raise `ConfigError` for an unusable file of certificates, on which Codex would only retry.

    An endpoint without TLS needs none. For that, the result holds the variables to blank.
    """
    blank = {}
    for name in CERTIFICATES:
        if path := variable(name, settings):
            if b"-----BEGIN" in (content(path) or b""):
                break
            if not (account.base_url or "").startswith("http://"):
                raise ConfigError(
                    f"{name} names {path}, which is not a readable file of PEM certificates; "
                    "correct it or unset it"
                )
            blank[name] = ""
    return blank


def _key_users(own: Settings, account: Account) -> tuple[dict[str, object], ...]:
    """The tables that may name a key: each MCP server, and the provider unless it is ours."""
    return (*_servers(own), {} if account.has_own_provider else _provider(own))


def _provider(own: Settings) -> dict[str, object]:
    return table(own.table("model_providers"), own.provider)


def _servers(own: Settings) -> Iterator[dict[str, object]]:
    for server in own.table("mcp_servers").values():
        if isinstance(server, dict) and server.get("enabled") is not False:
            yield server
