"""A turn's sandbox and approval policy: the stricter of its `access` and Codex's own settings."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from harness_codex._profiles import PROTECTED, Profile, amended, rules_for
from harness_codex._settings import Settings, table
from harness_codex._turn_env import SCRIPT
from harness_codex._wire import Json
from harness_protocol import ACCESS_LEVELS, Access, Attempt
from harness_protocol.errors import ConfigError, SelectionError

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
_FULL = "harness-host-full"
# Codex would otherwise make these in `/`, only to keep commands from making them.
_EVERYTHING = dict.fromkeys((":root", *(f"/{name}" for name in PROTECTED)), "write")
# Unlike `never`, this still brings us what MCP servers ask.
_NO_WAY_OUT = {"granular": {"sandbox_approval": False, "rules": False, "mcp_elicitations": True}}
NOT_SEALED = "so it cannot honour os_sandbox or network=False"


def is_sealed(attempt: Attempt) -> bool:
    """Whether no command may leave the sandbox. One that did would have a network."""
    return attempt.os_sandbox or attempt.network is False


class Sandbox:
    """The params that confine one turn.

    Raises `ConfigError` if the settings allow it none, and `SelectionError` if Codex cannot give it
    the sandbox that it asks for. `hidden` are the paths that a sealed turn must not read. `temp`
    is a folder to use in place of /tmp, and is kept as an attribute only if the sandbox does so.

    `access` is the level that is left to the turn. `thread` and `config` are for loading the
    thread, and `turn` is for starting the turn. `limits` tells where the turn gets less than it
    asked for, and `overrides` where a setting and the level disagree otherwise.

    A thread that starts with a writable workspace makes Codex record that workspace as trusted, and
    then obey whatever config the agent leaves in it. So only the turn brings the right to write.
    """

    def __init__(
        self,
        attempt: Attempt,
        own: Settings,
        hidden: Sequence[Path],
        temp: str | None,
        *,
        modern: bool,
        hooked: bool,
    ) -> None:
        self._attempt, self._own, self._modern = attempt, own, modern
        self._workspace, self._hidden = attempt.workspace, rules_for(hidden, "none")
        self.access = attempt.access
        self.temp: str | None = None
        self.thread: Json = {}
        self.config: Json = {}
        self.turn: Json = {}
        self.limits: list[str] = []
        self.overrides: list[str] = []
        levels = self._obey_levels()
        name = own.get("default_permissions")
        if (managed := own.requirements.allowed_permission_profiles) is not None:
            self._obey_managed_profiles(managed)
        if attempt.writable and self.access == "read-only":
            raise SelectionError(f"Codex cannot honour writable: {self.limits[-1]}")
        if managed is None and name and "default_permissions" not in levels:
            self._use_profile(str(name))
        elif is_sealed(attempt):
            self._seal(temp)
        else:
            self.thread["sandbox"] = "read-only"
            self.turn["sandboxPolicy"] = self._policy()
        self.is_confined = self.access != "full" or is_sealed(attempt)
        if is_sealed(attempt):
            self.approval_policy = self._sealed_approval_policy()
        else:
            is_off = set(levels.values()) == {"full"} and "sandbox" in self.thread
            self.approval_policy = self._approval_policy(is_unconfined=is_off, hooked=hooked)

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
        if is_sealed(self._attempt):
            raise SelectionError(
                "Codex's managed allowed_permission_profiles rules out the host's profile, "
                f"{NOT_SEALED}; leave those out"
            )
        # Codex keeps the managed profile's denials in any sandbox. But some releases let a turn ask
        # for a wider one than the list allows.
        name = ":danger-full-access" if self.access == "full" else ":workspace"
        if self.access != "read-only" and not allowed.get(name):
            raise ConfigError(
                f"Codex's managed allowed_permission_profiles lacks {name}, "
                f"so a turn cannot have {self.access} access"
            )

    def _policy(self) -> Json:
        network = self._attempt.network
        if self.access == "read-only":
            return {"type": "readOnly"} | ({"networkAccess": True} if network else {})
        if self.access == "full":
            if self._own.written("web_search") in ("cached", "indexed"):
                # This too runs commands unconfined. The usual policy would make searches live.
                return {"type": "externalSandbox", "networkAccess": "enabled"}
            return {"type": "dangerFullAccess"}
        chosen = self._own.table("sandbox_workspace_write")
        if self._own.get("default_permissions"):  # Codex then ignores what this table allows.
            chosen = {key: value for key, value in chosen.items() if key.startswith("exclude_")}
        fields = {
            "networkAccess": chosen.get("network_access") if network is None else network,
            "writableRoots": [*(chosen.get("writable_roots") or ()), *self._attempt.writable],
            "excludeSlashTmp": chosen.get("exclude_slash_tmp"),
            "excludeTmpdirEnvVar": chosen.get("exclude_tmpdir_env_var"),
        }
        return {"type": "workspaceWrite"} | {key: value for key, value in fields.items() if value}

    def _seal(self, temp: str | None) -> None:
        """Hide paths by a profile of our own. A turn's sandbox keeps what its thread's hides."""
        reading = {"filesystem": {":root": "read"} | self._hidden}
        self.config = {f"permissions.{_READING}": reading, "default_permissions": _READING}
        if self.access != "full":
            self.turn["sandboxPolicy"] = policy = self._policy()
            if temp and self.access == "workspace-write":
                self.temp = temp
                policy["writableRoots"] = [*policy.get("writableRoots", ()), temp]
                policy["excludeSlashTmp"] = policy["excludeTmpdirEnvVar"] = True
            if pinned := self._pinned(self._profile_of(policy)):
                policy["writableRoots"] = [*policy.get("writableRoots", ()), *pinned]
        elif not self._attempt.os_sandbox:
            raise SelectionError(
                "with full access Codex runs commands in no sandbox, so it cannot take the network "
                "away; add os_sandbox, or ask for less access"
            )
        elif not self._modern:
            raise SelectionError(
                "this Codex has no sandbox for full access, so it cannot honour os_sandbox; "
                "upgrade it, or ask for workspace-write"
            )
        else:
            network = self._attempt.network is not False
            self.config[f"permissions.{_FULL}"] = amended(reading, _EVERYTHING, network)
            self.turn["permissions"] = _FULL

    def _profile_of(self, policy: Json) -> Profile:
        """A profile that writes where a sandbox policy does."""
        roots = [self._workspace, *policy.get("writableRoots", ())]
        roots += [] if policy.get("excludeSlashTmp") else [":slash_tmp"]
        roots += [] if policy.get("excludeTmpdirEnvVar") else [":tmpdir"]
        rules = dict.fromkeys(roots if policy["type"] == "workspaceWrite" else (), "write")
        return Profile("policy", {"policy": {"filesystem": rules}}, self._workspace)

    def _pinned(self, profile: Profile) -> list[str]:
        """The writable folders above a hidden path. Renaming one would bring that path to light.

        We name each as writable in its own right, which makes it a mount that cannot be renamed.
        """
        above = {folder for path in self._hidden for folder in Path(path).parents}
        return sorted(str(folder) for folder in above if profile.may_rename(folder))

    def _use_profile(self, name: str) -> None:
        attempt, modern = self._attempt, self._modern
        profile = Profile(name, self._own.table("permissions"), self._workspace)
        chosen = {"read-only": _READING, "workspace-write": _WRITING, "full": _FULL}[self.access]
        self._report_profile(name, profile)
        if attempt.network and not modern:
            raise SelectionError(
                f"this Codex cannot open the network under the permission profile {name!r}; "
                "upgrade it, or leave network out"
            )
        rules = self._rules_for_folders(name, profile) | self._hidden
        writing = rules | rules_for(attempt.writable, "write")
        profiles = {
            _READING: amended(profile.read_only, rules, attempt.network),
            _WRITING: amended(profile.workspace_write, writing, attempt.network),
            _FULL: amended(profile.whole, writing, attempt.network),
        }
        for key in (_WRITING, _FULL):
            pinned = self._pinned(Profile(key, profiles, self._workspace))
            profiles[key] = amended(profiles[key], rules_for(pinned, "write"))
        if chosen == _FULL and not (writing or attempt.network is not None):
            chosen = name
        self.config = {f"permissions.{key}": profiles[key] for key in (_READING, _WRITING)}
        if chosen == _FULL:
            self.config[f"permissions.{_FULL}"] = profiles[_FULL]
        self.config["default_permissions"] = _READING if modern else chosen
        if modern:
            self.turn["permissions"] = chosen
        elif not self._has_trust_level():
            # Here a turn cannot name a profile. Codex leaves a trust level alone once there is one.
            self.config["projects"] = {self._workspace: {"trust_level": "untrusted"}}

    def _report_profile(self, name: str, profile: Profile) -> None:
        setting = f'default_permissions = "{name}"'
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

    def _rules_for_folders(self, name: str, profile: Profile) -> Json:
        """Let the turn read what it needs and the profile omits, but never what that hides."""
        attempt = self._attempt
        needed = (*attempt.readable, *attempt.writable, *([SCRIPT] if attempt.env else []))
        modes = {path: profile.mode_of(Path(os.path.realpath(path))) for path in needed}
        for path, mode in modes.items():
            if mode not in (None, "read", "write"):
                raise SelectionError(
                    f"Codex's permission profile {name!r} hides {path}, which this turn needs; "
                    f"change that in {self._own.file_of('default_permissions') or 'its settings'}"
                )
        return rules_for((path for path, mode in modes.items() if mode is None), "read")

    def _sealed_approval_policy(self) -> object:
        theirs = self._own.get("approval_policy") or "on-request"
        if theirs not in ("never", "on-request", "on-failure"):
            raise SelectionError(
                f"under Codex's approval_policy = {json.dumps(theirs)} an approval can lift the "
                f"sandbox, {NOT_SEALED}; "
                f"change that in {self._own.file_of('approval_policy') or 'its settings'}"
            )
        return theirs if theirs == "never" else _NO_WAY_OUT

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
