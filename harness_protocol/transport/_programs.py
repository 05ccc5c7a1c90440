"""Whether a program is installed, and whether its version will do. Nothing here starts one."""

import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from harness_protocol._contract.context import HarnessSettings
from harness_protocol._contract.harness import Support
from harness_protocol._data.attempt import Route
from harness_protocol.errors import ConfigError, HandshakeError

if TYPE_CHECKING:
    from packaging.version import Version

_BUILD_METADATA = re.compile(r"\+[\w.-]+\Z", re.ASCII)
_PRE_RELEASE = re.compile(r"(v?\d+(?:\.\d+)*)(?:-|\.?(?=[A-Za-z]))([^\W_][\w.-]{0,100})", re.ASCII)

_SEMVER_LABEL = re.compile(r"-(?!(alpha|beta|rc)\d+\Z)")  # `-rc1` means the same in both schemes.
_PHASES = {"a": "alpha", "b": "beta", "rc": "rc"}

VersionKey = tuple["Version", list[tuple[bool, int, str]]]


def is_installed(program: str, env: Mapping[str, str]) -> bool:
    """Whether a child with these extra variables would find the program."""
    return shutil.which(program, path=env.get("PATH")) is not None


def configured_support(
    id: str, settings: HarnessSettings, route: Route, *, pinned: bool
) -> Support:
    """Answer `Harness.supports` for a harness that the config defines with a `kind`.

    It takes the routes of its `providers`. If it lists none, it takes any route that is pinned to
    it.
    """
    if route.provider not in settings.providers and (settings.providers or not pinned):
        return Support(False, reason=f"harnesses.{id}.providers lacks {route.provider}")
    missing = None
    if not is_installed(program := settings.command[0], settings.env):
        missing = f"{program} is not an executable; install it, or correct harnesses.{id}.command"
    return Support(True, settings.priority, f"serves {route.provider}", missing)


def version_key(text: str) -> VersionKey | None:
    """A key that sorts versions, or None if the text is not one.

    PEP 440 gives the order, except where SemVer differs. Build metadata (`+abc`) does not count.
    Any label after a hyphen marks a pre-release, so `1.0.0-1` and `1.0.0-nightly` come before
    `1.0.0`. Labels are compared part by part, numbers before words, and `1.0b2` counts as
    `1.0-beta.2`.
    """
    from packaging.version import Version  # Selecting a runtime imports this module too.

    text = _BUILD_METADATA.sub("", text.strip())
    with suppress(ValueError):
        if not _SEMVER_LABEL.search(text):
            if (version := Version(text)).pre is None:
                return version, []
            text = f"{version.base_version}-{_PHASES[version.pre[0]]}.{version.pre[1]}"
    with suppress(ValueError):
        if match := _PRE_RELEASE.fullmatch(text):
            parts = match[2].split(".")
            label = [
                (False, int(part), "") if part.isdigit() else (True, 0, part) for part in parts
            ]
            return Version(f"{match[1]}a0"), label
    return None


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
