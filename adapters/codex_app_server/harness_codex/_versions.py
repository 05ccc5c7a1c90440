"""Codex's version: where it shows, and the releases at which its behaviour changes."""

import re

from harness_protocol.transport import version_key

MIN_VERSION = "0.125.0"
MODERN_VERSION = "0.167.0"
"""The first release known to unload a thread on request, and to keep a tool's schema whole."""
FAIL_CLOSED_VERSION = "0.177.3"
"""The first release known to block a call whose hook cannot start."""
NO_FLAGS_VERSION = "0.177.3"
"""The first release known to deprecate `-c`, and to let each thread choose its provider."""

CLIENT_NAME = "harness-host"

_PLATFORM = r" \((?:[^()]|\([^()]*\))*; {}\)(?= |$)"
_PLATFORMS = (_PLATFORM.format(r"(?:x86|arm|aarch)\w*"), _PLATFORM.format(r"[^()]*"))


def version_in(user_agent: str) -> str | None:
    """The version in `ORIGINATOR/VERSION (OS; ARCH) TERMINAL (CLIENT; VERSION)`.

    The originator can be any text, and the other parts have versions of their own. So Codex's is
    known only by its place: just before the platform, or in the first word if there is none.
    """
    text = user_agent[:1000].strip().rsplit(f" ({CLIENT_NAME}; ", 1)[0]
    platform = re.search(_PLATFORMS[0], text) or re.search(_PLATFORMS[1], text)
    product = text[: platform.start()] if platform else text.partition(" ")[0]
    found = re.search(r"/([^/\s]+)\Z", product)
    return found[1] if found else None


def is_before(version: str | None, release: str) -> bool:
    """Whether `version` is known to be older than `release`."""
    key, bound = version_key(version or ""), version_key(release)
    return key is not None and bound is not None and key < bound
