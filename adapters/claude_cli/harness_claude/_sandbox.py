"""The CLI's own sandbox, set up for a turn with `os_sandbox`."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from harness_claude._wire import Json
from harness_protocol import Attempt
from harness_protocol.errors import SelectionError
from harness_protocol.transport import sandbox_problem

# Otherwise the CLI answers some commands that only read by itself, outside the sandbox.
ENV = {"CLAUDE_CODE_DISABLE_IN_PROCESS_SHELL_READS": "1"}

# The settings that keep every command in the sandbox, and its walls whole.
_STRICT = {
    "enabled": True,
    "failIfUnavailable": True,
    "allowUnsandboxedCommands": False,
    "excludedCommands": [],
    "enableWeakerNestedSandbox": False,
    "allowNestedUserNamespaces": False,
}
_PATTERN = re.compile(r"[][*?]")


class Sandbox(Struct, frozen=True, kw_only=True):
    """What one attempt's commands may reach. All paths are real ones.

    `reopened` are the folders that they may read although those lie in a `hidden` one. `keys` are
    the hidden paths that can hold a key. `theirs` is the sandbox in the user's settings or the
    config, of which only the restrictions count.
    """

    writable: tuple[str, ...]
    read_only: tuple[str, ...]
    hidden: tuple[str, ...]
    keys: tuple[str, ...]
    reopened: tuple[str, ...]
    variables: tuple[str, ...]
    domains: tuple[str, ...]
    theirs: Json

    def settings(self, own_folders: Iterable[str | Path], temp: Path) -> Json:
        """The CLI's `sandbox` setting. Commands also get the thread's `own_folders` and `temp`."""
        filesystem = self.theirs.get("filesystem", {})
        credentials = self.theirs.get("credentials", {})
        variables = [{"name": name, "mode": "deny"} for name in self.variables]
        their_exceptions = [
            path
            for path in filesystem.get("allowRead", ())
            if not (_PATTERN.search(path) or _touches(_real(path), self.hidden))
        ]
        return _STRICT | {
            "autoAllowBashIfSandboxed": True,
            "filesystem": {
                "disabled": False,
                "allowWrite": [*self.writable, _real(temp)],
                "denyWrite": [*self.read_only, *filesystem.get("denyWrite", ())],
                "denyRead": [*self.hidden, *filesystem.get("denyRead", ())],
                "allowRead": [*self.reopened, *map(_real, (*own_folders, temp)), *their_exceptions],
            },
            "network": {
                "strictAllowlist": True,
                "allowAllUnixSockets": False,
                "allowedDomains": list(self.domains),
                "deniedDomains": self.theirs.get("network", {}).get("deniedDomains", []),
            },
            "credentials": credentials | {"envVars": [*credentials.get("envVars", ()), *variables]},
        }


async def find_problem(env: Mapping[str, str]) -> str | None:
    """Why a child with this environment could start no sandbox, if it could not."""
    return await sandbox_problem("socat", path=env.get("PATH"))


def cannot_start(why: str) -> SelectionError:
    return SelectionError(f"the Claude CLI cannot honour os_sandbox: {why}")


def check_network(attempt: Attempt, theirs: Json) -> None:
    """Raise if the attempt cannot have the `network` that it asks for."""
    if attempt.network is False and not attempt.os_sandbox:
        raise SelectionError(
            "the Claude CLI can keep commands off the network only in its sandbox;"
            " set os_sandbox, or leave network out"
        )
    if attempt.network and theirs.get("enabled"):
        if attempt.os_sandbox and "*" in _domains_of(theirs):
            return
        raise SelectionError(
            "the `sandbox` in the Claude CLI's settings limits the network; leave network out,"
            ' or set os_sandbox and add "*" to sandbox.network.allowedDomains there'
        )


def plan_sandbox(
    attempt: Attempt,
    theirs: Json,
    *,
    readable: Iterable[str],
    private: Iterable[Path],
    keys: Iterable[Path],
    guarded: Iterable[str],
    variables: Iterable[str],
) -> Sandbox:
    """The attempt's sandbox. This blocks.

    `private` are folders to hide, which may not exist yet. `guarded` are the user's scripts,
    which run outside the sandbox.
    """
    workspace, extra = _real(attempt.workspace), tuple(map(_real, attempt.writable))
    key_paths = tuple(dict.fromkeys(map(_real, keys)))
    secret = (*map(_real, private), *key_paths)
    folders = (workspace, *extra, *map(_real, readable))
    for folder in folders:
        if folder in secret:
            raise cannot_start(f"{folder} must be hidden from commands; use another folder")
    scripts = tuple(filter(os.path.isfile, (_real(Path(workspace, path)) for path in guarded)))
    reopened = tuple(f for f in folders if any(Path(f).is_relative_to(path) for path in secret))
    for path in (workspace, *extra, *secret, *scripts, *reopened):
        if _PATTERN.search(path):
            raise cannot_start(f"it would take {path} for a pattern; use a path without * ? [ or ]")
    has_network = attempt.access == "full" if attempt.network is None else attempt.network
    domains = _domains_of(theirs) if theirs.get("enabled") else ("*",)
    return Sandbox(
        writable=(os.sep,) if attempt.access == "full" else extra,
        read_only={"read-only": (workspace, *scripts), "full": ()}.get(attempt.access, scripts),
        hidden=secret,
        keys=key_paths,
        reopened=reopened,
        variables=tuple(sorted(name for name in variables if name.isidentifier())),
        domains=domains if has_network else (),
        theirs=theirs,
    )


def check_applied(given: Json, effective: Json) -> None:
    """Raise if the sandbox is weaker than the `given` one, as managed settings can make it."""
    places: list[tuple[str, ...]] = [(key,) for key in _STRICT]
    places += [("filesystem", key) for key in ("disabled", "allowWrite", "allowRead")]
    places += [("network", key) for key in ("allowedDomains", "allowAllUnixSockets")]
    for place in places:
        ours, used = _at(given, place), _at(effective, place)
        if isinstance(ours, list) and isinstance(used, list):
            ours, used = set(ours), set(used)
        if used != ours:
            key = ".".join(("sandbox", *place))
            raise cannot_start(f"it changed {key}, as an administrator's managed settings can")


def _at(settings: Json, place: tuple[str, ...]) -> object:
    first, *rest = place
    return settings.get(first, {}).get(rest[0]) if rest else settings.get(first)


def _domains_of(sandbox: Json) -> tuple[str, ...]:
    return tuple(sandbox.get("network", {}).get("allowedDomains", ()))


def _real(path: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _touches(path: str, others: Iterable[str]) -> bool:
    return any(os.path.commonpath((path, other)) in (path, other) for other in others)
