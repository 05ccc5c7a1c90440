"""A turn's sandbox and approval policy: the stricter of its `access` and Codex's own settings."""

import json
from pathlib import Path

from harness_codex._profiles import Profile
from harness_codex._settings import Settings, table
from harness_codex._wire import Json
from harness_protocol import ACCESS_LEVELS, Access
from harness_protocol.errors import ConfigError

_BUILT_IN: dict[str, dict[str, Access]] = {
    "sandbox_mode": {
        "read-only": "read-only",
        "workspace-write": "workspace-write",
        "danger-full-access": "full",
    },
    "default_permissions": {
        ":read-only": "read-only",
        ":workspace": "workspace-write",
        ":danger-full-access": "full",
    },
}
_READING, _WRITING = "harness-host-read-only", "harness-host-workspace-write"


class Sandbox:
    """The params that confine one turn. Raises `ConfigError` if the settings allow it none.

    `access` is the level that is left to the turn. `thread` and `config` are for loading the
    thread, and `turn` is for starting the turn. `limits` tells where the turn gets less than it
    asked for, and `overrides` where a setting and the level disagree otherwise.

    A thread that starts with a writable workspace makes Codex record that workspace as trusted, and
    then obey whatever config the agent leaves in it. So only the turn brings the right to write.
    """

    def __init__(
        self, asked: Access, workspace: str, own: Settings, *, modern: bool, hooked: bool
    ) -> None:
        self._own, self._workspace = own, workspace
        self.access = asked
        self.thread: Json = {}
        self.config: Json = {}
        self.turn: Json = {}
        self.limits: list[str] = []
        self.overrides: list[str] = []
        levels = self._obey_levels()
        name = own.get("default_permissions")
        if (managed := own.requirements.allowed_permission_profiles) is not None:
            self._obey_managed_profiles(managed)
        if managed is None and name and "default_permissions" not in levels:
            self._use_profile(str(name), modern=modern)
        else:
            self.thread["sandbox"] = "read-only"
            self.turn["sandboxPolicy"] = self._policy()
        is_unconfined = set(levels.values()) == {"full"} and "sandbox" in self.thread
        self.approval_policy = self._approval_policy(is_unconfined=is_unconfined, hooked=hooked)

    def _obey_levels(self) -> dict[str, Access]:
        """Apply the settings that name one of Codex's built-in levels, and return those."""
        levels = {}
        for key, names in _BUILT_IN.items():
            if (level := names.get(value := str(self._own.get(key)))) is None:
                continue
            levels[key] = level
            if ACCESS_LEVELS.index(level) < ACCESS_LEVELS.index(self.access):
                self._limit(key, f"has {level} access, not {self.access}")
                self.access = level
            elif level != self.access:
                self._override(f'{key} = "{value}"')
        return levels

    def _obey_managed_profiles(self, allowed: dict[str, bool]) -> None:
        # Codex keeps the managed profile's denials in any sandbox. But some releases let a turn ask
        # for a wider one than the list allows.
        name = ":danger-full-access" if self.access == "full" else ":workspace"
        if self.access != "read-only" and not allowed.get(name):
            raise ConfigError(
                f"Codex's managed allowed_permission_profiles lacks {name}, "
                f"so a turn cannot have {self.access} access"
            )

    def _policy(self) -> Json:
        if self.access == "read-only":
            return {"type": "readOnly"}
        if self.access == "full":
            if self._own.written("web_search") in ("cached", "indexed"):
                # This too runs commands unconfined. The usual policy would make searches live.
                return {"type": "externalSandbox", "networkAccess": "enabled"}
            return {"type": "dangerFullAccess"}
        chosen = self._own.table("sandbox_workspace_write")
        if self._own.get("default_permissions"):  # Codex then ignores what this table allows.
            chosen = {key: value for key, value in chosen.items() if key.startswith("exclude_")}
        fields = {
            "networkAccess": chosen.get("network_access"),
            "writableRoots": chosen.get("writable_roots"),
            "excludeSlashTmp": chosen.get("exclude_slash_tmp"),
            "excludeTmpdirEnvVar": chosen.get("exclude_tmpdir_env_var"),
        }
        return {"type": "workspaceWrite"} | {key: value for key, value in fields.items() if value}

    def _use_profile(self, name: str, *, modern: bool) -> None:
        profile = Profile(name, self._own.table("permissions"), self._workspace)
        setting = f'default_permissions = "{name}"'
        chosen = {"read-only": _READING, "workspace-write": _WRITING, "full": name}[self.access]
        if self.access == "full":
            self._limit(
                "default_permissions", "runs in that profile's sandbox, not with full access"
            )
            self.access = "workspace-write"
        elif self.access == "read-only":
            has_network = table(profile.whole, "network").get("enabled")
            if profile.writes_workspace or profile.writes_beyond or has_network:
                self._override(f"what {setting} allows")
        else:
            if not profile.writes_workspace:
                self._limit("default_permissions", "cannot write to all of its workspace")
            if profile.writes_beyond:
                self._override(f"what {setting} allows outside the workspace")
        self.config = {
            f"permissions.{_READING}": profile.read_only,
            f"permissions.{_WRITING}": profile.workspace_write,
            "default_permissions": _READING if modern else chosen,
        }
        if modern:
            self.turn["permissions"] = chosen
        elif not self._has_trust_level():
            # Here a turn cannot name a profile. Codex leaves a trust level alone once there is one.
            self.config["projects"] = {self._workspace: {"trust_level": "untrusted"}}

    def _has_trust_level(self) -> bool:
        """Whether the user has decided on the workspace, or on the repository that it is in."""
        workspace = Path(self._workspace)
        root = next(
            (p for p in (workspace, *workspace.parents) if (p / ".git").is_dir()), workspace
        )
        projects = self._own.table("projects")
        return any(table(projects, str(path)).get("trust_level") for path in (workspace, root))

    def _approval_policy(self, *, is_unconfined: bool, hooked: bool) -> object:
        ours = "never" if self.access == "full" else "on-request"
        theirs = self._own.get("approval_policy") or ours
        if theirs == ours:
            return ours
        if theirs == "never":
            if is_unconfined:  # With no sandbox it forbids nothing, so it is no restriction.
                self._override('approval_policy = "never"')
                return ours
            self.overrides.append(
                'Codex\'s approval_policy = "never" applies, so nobody is asked to approve what '
                "the sandbox forbids"
            )
        elif self.access == "full" and hooked:  # The tool policy would answer in a person's place.
            if theirs != "untrusted":
                self._override("approval_policy")
                return ours
            self.access = "workspace-write"
        if ours == "never":
            self._limit("approval_policy", "may need approvals in spite of its full access")
        return theirs

    def _limit(self, key: str, effect: str) -> None:
        value, place = json.dumps(self._own.get(key), ensure_ascii=False), self._own.file_of(key)
        self.limits.append(
            f"because of Codex's {key} = {value}, this turn {effect}; "
            f"to allow more, change that in {place or 'its settings'}"
        )

    def _override(self, setting: str) -> None:
        self.overrides.append(f"this turn's {self.access} access overrides {setting} in Codex")
