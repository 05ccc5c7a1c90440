"""The user's permission profile (`default_permissions`), narrowed to an access level.

Codex's own way to set a sandbox replaces the profile, with whatever it hides. So we copy the
profile, and take from the copy only the rights that the level does not have.
"""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from harness_codex._settings import table
from harness_codex._wire import Json
from harness_protocol.errors import ConfigError, SelectionError

PROTECTED = (".git", ".codex", ".agents", ".aws")
"""What Codex keeps read-only at the top of each writable folder."""

_WORKSPACE = (":workspace_roots", ":project_roots", ":cwd")
_PATTERN = re.compile(r"[*?\[\]]")


class Profile:
    """A profile with its ancestors merged in, as it applies to one workspace."""

    def __init__(self, name: str, profiles: Json, workspace: str) -> None:
        self._workspace = Path(os.path.realpath(workspace))
        self._temporary = [Path(os.path.realpath(p)) for p in ("/tmp", tempfile.gettempdir())]
        self.whole: Json = {}
        parent, seen = name, set()
        while parent and not parent.startswith(":"):
            if parent in seen or not isinstance(profiles.get(parent), dict):
                raise ConfigError(
                    f"Codex's default_permissions needs the profile {parent!r}, which is not in "
                    "its config.toml, so the host cannot fit it to the turn's access"
                )
            seen.add(parent)
            self.whole = _merged(_without_nulls(profiles[parent]), self.whole)
            parent = self.whole.pop("extends", "")
        if parent:
            self.whole["extends"] = parent

    @property
    def read_only(self) -> Json:
        profile = self._writing_only(lambda path: False) | {"network": {"enabled": False}}
        return profile | {"extends": ":read-only"} if "extends" in profile else profile

    @property
    def workspace_write(self) -> Json:
        profile = self._writing_only(self._is_within_reach)
        if self.writes_workspace and any(map(self._workspace.is_relative_to, self.writes_beyond)):
            profile["filesystem"] = _merged(profile["filesystem"], {f"{self._workspace}": "write"})
        return profile

    @property
    def writes_workspace(self) -> bool:
        return self.mode_of(self._workspace) == "write"

    def may_rename(self, folder: Path) -> bool:
        """Whether both a folder and the one that holds it are certain to be writable."""
        is_open = self.mode_of(folder) == self.mode_of(folder.parent) == "write"
        return is_open and set(PROTECTED).isdisjoint(folder.parts)

    def mode_of(self, folder: Path) -> object:
        """What the rule that is nearest to a folder allows. None if no rule covers it."""
        rules: dict[Path, object] = {Path("/"): "read"} if "extends" in self.whole else {}
        if self.whole.get("extends") == ":workspace":
            rules[self._workspace] = "write"
        rules |= self._rules()
        return next((rules[path] for path in (folder, *folder.parents) if path in rules), None)

    @property
    def writes_beyond(self) -> list[Path]:
        """The paths that it lets be written, and that `workspace-write` does not."""
        writable = (path for path, mode in self._rules() if mode == "write")
        return [path for path in writable if not self._is_within_reach(path)]

    def _is_within_reach(self, path: Path) -> bool:
        return any(map(path.is_relative_to, (self._workspace, *self._temporary)))

    def _rules(self) -> Iterator[tuple[Path, object]]:
        for key, rule in table(self.whole, "filesystem").items():
            for inner, mode in _as_table(rule).items():
                yield self._locate(key, inner), mode

    def _writing_only(self, may_write: Callable[[Path], bool]) -> Json:
        def narrow(rule: object, key: str, inner: str = ".") -> object:
            if isinstance(rule, dict):
                return {inner: narrow(mode, key, inner) for inner, mode in rule.items()}
            return "read" if rule == "write" and not may_write(self._locate(key, inner)) else rule

        rules = table(self.whole, "filesystem").items()
        return self.whole | {"filesystem": {key: narrow(rule, key) for key, rule in rules}}

    def _locate(self, key: str, inner: str) -> Path:
        special = {":root": "/", ":slash_tmp": "/tmp", ":tmpdir": tempfile.gettempdir()}
        special |= dict.fromkeys(_WORKSPACE, str(self._workspace))
        # Any other special name becomes a path that is neither in the workspace nor above it.
        base = special.get(key) or os.path.expanduser(key)
        return Path(os.path.realpath(os.path.join("/", base.removesuffix("/**"), inner)))


def rules_for(paths: Iterable[str | Path], mode: str) -> Json:
    """The same rule for each path. Codex has no way to quote one that looks like a pattern."""
    rules = dict.fromkeys(map(str, paths), mode)
    for path in filter(_PATTERN.search, rules):
        raise SelectionError(
            f"Codex's sandbox would take {path} for a pattern; rename it without *, ?, [ and ]"
        )
    return rules


def amended(profile: Json, rules: Json, network: bool | None = None) -> Json:
    """A profile with further rules for files, and with its network set unless that is None."""
    more: Json = {"filesystem": rules}
    if network is not None:
        more["network"] = {"enabled": network}
    return _merged(profile, more)


def _as_table(rule: object) -> Json:
    return rule if isinstance(rule, dict) else {".": rule}


def _merged(parent: Json, child: Json) -> Json:
    merged = parent | child
    for key in parent.keys() & child.keys():
        if isinstance(parent[key], dict) or isinstance(child[key], dict):
            merged[key] = _merged(_as_table(parent[key]), _as_table(child[key]))
    return merged


def _without_nulls(value: Any) -> Any:
    """Codex reports a key that is not set as null, and refuses that in a thread's config."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return value
