"""The variables that the CLI reads, sorted by who may receive them."""

import re
from collections.abc import Mapping

KEY = "ANTHROPIC_API_KEY"
TOKEN = "ANTHROPIC_AUTH_TOKEN"
OAUTH_TOKEN = "CLAUDE_CODE_OAUTH_TOKEN"
BASE_URL = "ANTHROPIC_BASE_URL"
HEADERS = "ANTHROPIC_CUSTOM_HEADERS"
CONFIG_DIR = "CLAUDE_CONFIG_DIR"

# A command can read its parent's environment, so the CLI is given these through a pipe instead.
PIPED = {
    KEY: "CLAUDE_CODE_API_KEY_FILE_DESCRIPTOR",
    OAUTH_TOKEN: "CLAUDE_CODE_OAUTH_TOKEN_FILE_DESCRIPTOR",
}
ALWAYS_HIDDEN = frozenset({*PIPED, TOKEN, HEADERS, "CLAUDE_CODE_CLIENT_KEY_PASSPHRASE"})
"""The secrets that commands do not get even if the harness's `env` sets them."""

AUTHORITIES = ("NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "AWS_CA_BUNDLE")
"""The variables that name public certificates, which commands need too."""

CERTIFICATES = (
    "NODE_EXTRA_CA_CERTS",
    "SSL_CERT_FILE",
    "CLAUDE_CODE_CLIENT_CERT",
    "CLAUDE_CODE_CLIENT_KEY",
)
FILES = (
    *CERTIFICATES,
    "ANTHROPIC_IDENTITY_TOKEN_FILE",
    "AWS_CA_BUNDLE",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AZURE_CLIENT_CERTIFICATE_PATH",
    "GOOGLE_APPLICATION_CREDENTIALS",
)

_AWS = "AWS_.*"
_GOOGLE = "(GOOGLE|GCLOUD|GCE|CLOUDSDK|CLOUD_ML|VERTEX)_.*|METADATA_SERVER_DETECTION"
CLOUDS = {
    "CLAUDE_CODE_USE_BEDROCK": _AWS,
    "CLAUDE_CODE_USE_MANTLE": _AWS,
    "CLAUDE_CODE_USE_ANTHROPIC_AWS": _AWS,
    "CLAUDE_CODE_USE_VERTEX": _GOOGLE,
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": _GOOGLE,
    "CLAUDE_CODE_USE_FOUNDRY": "(AZURE|IDENTITY|MSI)_.*",
}
"""The switch of each cloud provider, with a pattern for the variables of its SDK."""

is_of_account = re.compile(
    rf"ANTHROPIC_(?!LOG$).*|{'|'.join(CLOUDS)}|CLAUDE_CODE_"
    r"(USE_GATEWAY|SKIP_\w+_AUTH|OAUTH_(TOKEN|REFRESH_TOKEN|SCOPES)|API_KEY_HELPER_TTL_MS)"
).fullmatch
"""Whether a variable says who the user is, or where their requests go."""

is_for_every_route = re.compile(
    r"NODE_EXTRA_CA_CERTS|NODE_TLS_REJECT_UNAUTHORIZED|NODE_USE_SYSTEM_CA|API_TIMEOUT_MS"
    r"|DISABLE_(PROMPT_CACHING\w*|INTERLEAVED_THINKING)|CLAUDE_CODE_"
    r"(CLIENT_(CERT|KEY|KEY_PASSPHRASE)|CERT_STORE|PROXY_RESOLVES_HOSTS|\w*PROXY_AUTH_HELPER\w*"
    r"|DISABLE_(EXPERIMENTAL_BETAS|(ADAPTIVE_)?THINKING|1M_CONTEXT|NONSTREAMING_FALLBACK)"
    r"|MAX_(OUTPUT|CONTEXT)_TOKENS|SHELL|SHELL_PREFIX|SUBPROCESS_ENV_SCRUB)"
).fullmatch
"""Whether a variable fits the CLI to the user's network, server or shell."""


def is_of_login(name: str) -> bool:
    return name.startswith("CLAUDE_CODE_OAUTH_")


def is_plain(name: str) -> bool:
    """Whether a variable is not one of the CLI's own.

    Of those we pass only the ones that we know, since some load plugins or run a turn again.
    """
    return not name.startswith(("CLAUDE", "ANTHROPIC_"))


def chosen_clouds(variables: Mapping[str, str]) -> list[str]:
    return [name for name in CLOUDS if is_on(variables.get(name, ""))]


def of_clouds(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables of the SDKs of the chosen clouds."""
    patterns = [CLOUDS[switch] for switch in chosen_clouds(variables)]
    return {n: v for n, v in variables.items() if any(re.fullmatch(p, n) for p in patterns)}


def is_on(value: str) -> bool:
    return value.strip().lower() in ("1", "true", "yes", "on")
