"""The restrictions in the user's settings, in the form that `--settings` needs."""

import os
import re
import shlex
import sys
from pathlib import Path

import msgspec
from msgspec import Struct

from harness_claude._user import UserSetup, without_settings
from harness_claude._wire import Json
from harness_protocol import Access
from harness_protocol.errors import ConfigError, SelectionError

_PASSED_ON = (
    *("availableModels", "enforceAvailableModels", "availableModelsMatch"),
    *("maxEffortLevel", "modelSettings", "proxyAuthHelper", "skipWebFetchPreflight"),
)
# The turn's `access` says what needs no approval. Any other key under `permissions` restricts.
_GRANTS = ("allow", "additionalDirectories", "defaultMode")
_RULE_FROM_HOME = re.compile(r"(Read|Edit|Write|MultiEdit|NotebookEdit|Glob|Grep)\(/(?!/)")
_SANDBOX_PATHS = ("allowWrite", "denyWrite", "allowRead", "denyRead")
_BLOCKING_EVENTS = ("PreToolUse", "PermissionRequest", "UserPromptSubmit")
_HOOK_FILTER = (sys.executable, "-IS", os.path.join(os.path.dirname(__file__), "_hook_filter.py"))


class _Permissions(Struct, rename="camel"):
    deny: list[str] = []
    ask: list[str] = []
    default_mode: str = ""
    disable_bypass_permissions_mode: str = ""


class _File(Struct):
    path: str


class _Credentials(Struct):
    files: list[_File] = []


class _Filesystem(Struct, rename="camel"):
    allow_write: list[str] = []
    deny_write: list[str] = []
    allow_read: list[str] = []
    deny_read: list[str] = []


class _Network(Struct, rename="camel"):
    allowed_domains: list[str] = []


class _Sandbox(Struct):
    enabled: bool = False
    network: _Network = msgspec.field(default_factory=_Network)
    filesystem: _Filesystem = msgspec.field(default_factory=_Filesystem)
    credentials: _Credentials = msgspec.field(default_factory=_Credentials)


class _Hook(Struct, rename={"is_async": "async", "wakes": "asyncRewake"}):
    type: str
    command: str = ""
    args: list[str] | None = None
    is_async: bool = False
    wakes: bool = False


class _Matcher(Struct):
    hooks: list[_Hook]


class _Hooks(Struct, rename="pascal"):
    pre_tool_use: list[_Matcher] = []
    permission_request: list[_Matcher] = []
    user_prompt_submit: list[_Matcher] = []


class _Shape(Struct, rename="camel"):
    """The settings that we look into. The CLI checks the others that we pass on."""

    permissions: _Permissions = msgspec.field(default_factory=_Permissions)
    sandbox: _Sandbox = msgspec.field(default_factory=_Sandbox)
    hooks: _Hooks = msgspec.field(default_factory=_Hooks)
    disable_all_hooks: bool = False


class Restrictions:
    """What the user's settings forbid. Raises `ConfigError` if they are malformed.

    `settings` are for the CLI, which enforces them. `commands` are those of the hooks among them.
    `ignored` says why the user's file was left out, if it was.
    """

    def __init__(self, user: UserSetup, ignored: ConfigError | None = None) -> None:
        self._ignored = ignored
        self._user, self._shape = user, user.read_as(_Shape)
        self.commands: list[str] = []
        self._hooks_left_out: list[str] = []
        settings = {key: user.settings[key] for key in _PASSED_ON if key in user.settings}
        parts = {
            "permissions": self._permissions(),
            "sandbox": self._sandbox() if self._shape.sandbox.enabled else {},
            "hooks": {} if self._shape.disable_all_hooks else self._hooks(),
        }
        self.settings: Json = settings | {key: part for key, part in parts.items() if part}

    def check(self, access: Access) -> None:
        if access == "full" and self._shape.permissions.disable_bypass_permissions_mode:
            raise SelectionError(
                f"permissions.disableBypassPermissionsMode in {self._user.file} forbids full"
                " access on the Claude CLI; ask for workspace-write, or remove that setting"
            )

    def notices(self, access: Access) -> list[str]:
        """One notice for each restriction that does not apply to a turn with this access."""
        file, mode, found = self._user.file, self._shape.permissions.default_mode, []
        if self._ignored:
            found.append(without_settings(self._ignored))
        if mode == "dontAsk" or (mode == "plan" and access != "read-only"):
            found.append(f"the turn's access replaces permissions.defaultMode {mode!r} in {file}")
        if self._hooks_left_out:
            kinds = ", ".join(dict.fromkeys(self._hooks_left_out))
            found.append(f"these hooks in {file} do not run, and so block nothing: {kinds}")
        return found

    def _permissions(self) -> Json:
        given = self._user.settings.get("permissions", {})
        kept = {key: value for key, value in given.items() if key not in _GRANTS and value}
        # In a rule, `/path` starts at the folder of its settings file, and `//path` at the root.
        home = path_in_rule(self._user.home)
        for key in kept.keys() & {"deny", "ask"}:
            kept[key] = [
                f"{start[1]}(/{home}/{rule[start.end() :]}"
                if (start := _RULE_FROM_HOME.match(rule))
                else rule
                for rule in kept[key]
            ]
        return kept

    def _sandbox(self) -> Json:
        sandbox: Json = self._user.settings["sandbox"] | {"autoAllowBashIfSandboxed": False}
        home, filesystem = self._user.home, dict(sandbox.get("filesystem", {}))
        for key in filesystem.keys() & _SANDBOX_PATHS:
            filesystem[key] = [_from_home(home, path) for path in filesystem[key]]
        # The CLI guards only the settings that it has loaded itself.
        filesystem["denyWrite"] = [*filesystem.get("denyWrite", ()), str(self._user.file)]
        if files := sandbox.get("credentials", {}).get("files"):
            files = [file | {"path": _from_home(home, file["path"])} for file in files]
            sandbox["credentials"] = sandbox["credentials"] | {"files": files}
        return sandbox | {"filesystem": filesystem}

    def _hooks(self) -> Json:
        """The commands that check a tool call, each behind a filter that lets it only object."""
        matchers = []
        for event in _BLOCKING_EVENTS:
            for matcher in self._user.settings.get("hooks", {}).get(event, ()):
                for given in matcher["hooks"]:
                    hook = msgspec.convert(given, _Hook)
                    if hook.is_async or hook.wakes:  # Such a hook cannot block.
                        continue
                    if (event, hook.type) == ("PreToolUse", "command"):
                        matchers.append(matcher | {"hooks": [given | _filtered(hook)]})
                        self.commands.append(f"{hook.command} {shlex.join(hook.args or ())}")
                    else:
                        self._hooks_left_out.append(f"{event} ({hook.type})")
        return {"PreToolUse": matchers} if matchers else {}


def path_in_rule(path: str | Path) -> str:
    """The path as a pattern of a permission rule that matches nothing else."""
    return re.sub(r"[][*?\\()]", r"\\\g<0>", str(path))


def _from_home(home: Path, path: str) -> str:
    return path if path.startswith(("/", "~")) else os.path.normpath(home / path)


def _filtered(hook: _Hook) -> Json:
    if hook.args is not None:
        return {"command": _HOOK_FILTER[0], "args": [*_HOOK_FILTER[1:], hook.command, *hook.args]}
    # `$0` is the shell that the CLI would have given the command to.
    return {"command": f'{shlex.join(_HOOK_FILTER)} "$0" -c {shlex.quote(hook.command)}'}
