"""The CLI's failures, as our errors."""

import os
import re
import shlex
from collections.abc import Mapping

from msgspec.structs import replace

from harness_claude._variables import CERTIFICATES, KEY
from harness_protocol import ErrorInfo, errors
from harness_protocol.provider_errors import ProviderError

_PROXIES = ("https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")
_NO_CONNECTION = re.compile(r"Unable to connect|Connection error|certificate|SSL|TLS")
_BAD_VARIABLE = re.compile(r"Invalid proxy URL in .*|.*CLAUDE_CODE_SUBPROCESS_ENV_SCRUB.*")

# In order of precedence: a spent quota comes as a 429, and an interrupt as any error.
_BY_CODE: dict[str, type[errors.HostError]] = {
    "aborted_streaming": errors.AbortedError,
    "aborted_tools": errors.AbortedError,
    "prompt_too_long": errors.ContextOverflowError,
    "blocking_limit": errors.ContextOverflowError,
    "billing_error": errors.UsageLimitError,
    "insufficient_quota": errors.UsageLimitError,
    "authentication_failed": errors.AuthError,
    "rate_limit": errors.RateLimitError,
    "rate_limit_error": errors.RateLimitError,
    "server_error": errors.OverloadedError,
    "overloaded_error": errors.OverloadedError,
}


def how_to_log_in(program: str = "claude") -> str:
    login = shlex.join([program, "auth", "login"])
    return f"run `{login}`, set {KEY}, or give the provider an apiKey"


def classify(
    message: str, codes: set[str | None], status: int | None, retry_after: float | None = None
) -> errors.HostError:
    """The error for the codes that the CLI gave, or else for the provider's words and status."""
    said = ProviderError.read(message, status)
    known = (kind for code, kind in _BY_CODE.items() if code in codes)
    kind = next(known, said.kind)
    # The CLI goes by the status alone, and some servers refuse a request's content with a 500.
    if kind is errors.OverloadedError and status and status >= 500:
        kind = said.kind
    # A `rate_limit_event` says so of a spent subscription, even while paid usage carries on.
    if kind is errors.RateLimitError and "rejected" in codes:
        kind = errors.UsageLimitError
    return kind(f"claude-cli: {said}", retry_after_seconds=retry_after)


def explain(
    error: ErrorInfo, env: Mapping[str, str], account: str, notice: str | None
) -> ErrorInfo:
    """A turn's error, with its cause if that lies in the account or in a variable of the child."""
    if error.kind == "auth":
        hints = "; ".join(filter(None, (f"using {account}", notice, how_to_log_in())))
        return replace(error, message=f"{error.message} ({hints})")
    if error.kind in ("overloaded", "model") and _NO_CONNECTION.search(error.message):
        causes = missing_certificates(env)
        if "UnsupportedProxyProtocol" in error.message:
            names = [name for name in _PROXIES if not (env.get(name) or "http").startswith("http")]
            causes = [f"{name} must be an http:// or https:// proxy" for name in names]
        if causes:
            return errors.ConfigError("; ".join([error.message, *causes])).info
    return error


def missing_certificates(env: Mapping[str, str]) -> list[str]:
    """A sentence for each certificate that is not there. The CLI goes on without it."""
    return [
        f"{name} names {env[name]}, which is not a file"
        for name in CERTIFICATES
        if env.get(name) and "-----BEGIN" not in env[name] and not os.path.isfile(env[name])
    ]


def refused_variable(error: errors.HandshakeError) -> errors.ConfigError | None:
    """The error for a start that the CLI refused because of a variable, if that is why."""
    found = _BAD_VARIABLE.search(error.message)
    return errors.ConfigError(f"claude-cli: {found[0]}") if found else None
