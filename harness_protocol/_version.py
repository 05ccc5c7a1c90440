"""The version floor. Programs use SemVer, where `1.0.0-1` comes before `1.0.0`, not PEP 440."""

import re

from harness_protocol.errors import ConfigError, HandshakeError

_VERSION = re.compile(
    r"v?(?P<release>[0-9]{1,20}(?:\.[0-9]{1,20})*)"
    r"(?:(?:-|\.?(?=[A-Za-z]))(?P<pre>[0-9A-Za-z][0-9A-Za-z._-]{0,100}))?"
    r"(?:\+[0-9A-Za-z._-]+)?"
)

VersionKey = tuple[list[int], bool, list[tuple[bool, int, str]]]


def version_key(text: str) -> VersionKey | None:
    """A key that sorts versions, or None if the text is not one."""
    match = _VERSION.fullmatch(text.strip())
    if match is None:
        return None
    release = [int(number) for number in match["release"].split(".")]
    while release and release[-1] == 0:
        release.pop()
    words = match["pre"].split(".") if match["pre"] else []
    pre = [(False, int(word), "") if word.isdigit() else (True, 0, word) for word in words]
    return release, not pre, pre


def require_version(found: str | None, needed: str, *, program: str) -> str:
    """Return `found`, or raise a `HandshakeError` that names both versions and the program."""
    floor = version_key(needed)
    if floor is None:
        raise ConfigError(f"the minVersion of {program} is {needed!r}; write it like 1.2.0")
    if found is None or (key := version_key(found)) is None:
        said = f"reports {found[:100]!r} as its version" if found else "reports no version"
        raise HandshakeError(f"{program} {said}; version {needed} or newer is needed")
    if key < floor:
        raise HandshakeError(f"{program} is version {found}; upgrade it to {needed} or newer")
    return found
