"""The flags, the settings and the environment that a Claude CLI child starts with."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from harness_claude import _skills
from harness_claude import _variables as variables
from harness_claude._account import HELPERS, Account
from harness_claude._config import check_config, merged
from harness_claude._folder import ThreadFolder
from harness_claude._restrictions import Restrictions, path_in_rule
from harness_claude._sandbox import Sandbox
from harness_claude._user import UserSetup, paths_in, scripts_of
from harness_claude._wire import Json
from harness_protocol import ToolSpec
from harness_protocol.transport import inherited_environment

_FLAGS = (
    "--print",
    "--input-format=stream-json",
    "--output-format=stream-json",
    "--verbose",
    "--include-partial-messages",
    "--permission-prompt-tool=stdio",
    "--permission-mode=default",
    # A settings file can allow tools and run hooks, and an agent can write one in its workspace.
    "--setting-sources=",
    "--strict-mcp-config",
)
OWN_SETTINGS = {"crossSessionInbound": "refuse"}
_ENV = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",  # It would carry one session's facts into another.
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # When one ends, the CLI starts a new turn.
    "CLAUDE_CODE_DISABLE_LEGACY_MODEL_REMAP": "1",
    "CLAUDE_CODE_NO_MODEL_FALLBACK": "1",
    "CLAUDE_CODE_EAGER_FLUSH": "1",  # The thread is on disk before its turn is reported over.
    "CLAUDE_CODE_ENABLE_TASKS": "0",  # Brings back TodoWrite, which gives the whole plan.
    "CLAUDE_CODE_MAX_RETRIES": "2",
    "CLAUDE_CODE_ENABLE_APPEND_SUBAGENT_PROMPT": "1",
    "CLAUDE_CODE_SUBAGENT_MODEL_FORCE": "1",  # The model cannot choose another for a subagent.
    # Which of its tools the model sees, and how much of them, is the host's decision.
    "ENABLE_TOOL_SEARCH": "false",
    "CLAUDE_CODE_MAX_MCP_DESCRIPTION_LENGTH": "1000000",
    "MAX_MCP_OUTPUT_TOKENS": "1000000",
}
_MANAGED_SETTINGS = (
    "/etc/claude-code/managed-settings.json",
    "/Library/Application Support/ClaudeCode/managed-settings.json",
)
_CLOUD_LOGINS = (
    ".aws/config",
    ".aws/credentials",
    ".config/gcloud/application_default_credentials.json",
)


class Launch(Struct, frozen=True, kw_only=True):
    """Everything that is fixed when a child starts. A turn that differs needs a new child.

    `settings` are those that we pass on from the user's `settings_file` and from the `config`.
    `hidden` names the variables of `env` that commands must not get, and `shell_env` holds those
    that only commands get. `files` are those that the child reads only once.
    `scripts` are the paths in the user's hooks and helpers, which run without approval.
    `needs_settings` is false if the route can do without settings that turn out to be unusable.
    `instructions` and `tools` are sent on stdin, since any local user can read a command line.
    """

    account: Account
    env: dict[str, str]
    hidden: frozenset[str]
    settings: Json
    config: Json
    settings_file: Path
    files: tuple[str, ...]
    scripts: tuple[str, ...]
    needs_settings: bool = True
    workspace: str = os.sep
    flags: tuple[str, ...] = ()
    instructions: str = ""
    subagent_instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    skills: tuple[_skills.Skill, ...] = ()
    readable: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()
    shell_env: dict[str, str] = {}
    sandbox: Sandbox | None = None

    def __repr__(self) -> str:
        return f"Launch({self.flags!r})"  # The other fields can hold secrets.

    def arguments(self, folder: ThreadFolder) -> tuple[str, ...]:
        return (*_FLAGS, *self.flags, *([f"--plugin-dir={folder.plugin}"] if self.skills else []))

    @property
    def restricts_tools(self) -> bool:
        return bool(self.settings.keys() & {"permissions", "sandbox", "hooks"})

    def own_settings(self, folder: ThreadFolder) -> Json:
        """The settings that the host makes for a child with that folder."""
        settings: Json = OWN_SETTINGS | (_skills.SETTINGS if self.skills else {})
        plugin = [str(folder.plugin)] if self.skills else []
        # Unlike `--add-dir`, a rule neither makes a folder writable nor loads anything from it.
        if rules := [f"Read(/{path_in_rule(path)}/**)" for path in (*self.readable, *plugin)]:
            settings["permissions"] = {"allow": rules}
        if self.sandbox is not None:
            snapshots = (self.account.users_home or folder.home) / "shell-snapshots"
            readable = (snapshots, folder.servers.parent, *map(Path, plugin))
            settings["sandbox"] = self.sandbox.settings(readable, folder.temp)
        elif "sandbox" in self.settings:
            writing = {"allowWrite": list(self.writable)}
            settings["sandbox"] = {"autoAllowBashIfSandboxed": False, "filesystem": writing}
        return settings

    def all_settings(self, folder: ThreadFolder) -> Json:
        theirs = {k: v for k, v in self.settings.items() if not (self.sandbox and k == "sandbox")}
        return merged(theirs, self.own_settings(folder))


def launch_for(
    account: Account,
    user: UserSetup,
    restrictions: Restrictions,
    harness_env: Mapping[str, str],
    config: Json,
) -> Launch:
    """The launch of a child that has no turn to run yet. This blocks."""
    check_config(config, _ENV)
    settings = merged(account.settings | restrictions.settings, config)
    helpers = [str(settings[key]) for key in (*HELPERS, "proxyAuthHelper") if key in settings]
    commands = [*helpers, *restrictions.commands]
    exported = user.needed_by(commands)
    exported |= {n: v for n, v in user.exported.items() if variables.is_for_every_route(n)}
    of_clouds = variables.of_clouds(user.exported | user.env)  # They come with their account.
    from_file = {
        name: value
        for name, value in user.env.items()
        if (variables.is_plain(name) and name not in of_clouds)
        or variables.is_for_every_route(name)
    }
    # In the environment, this would also change where we look for the CLI.
    if (path := from_file.pop("PATH", None)) and "PATH" not in harness_env:
        settings["env"] = {"PATH": path} | settings.get("env", {})
    inherited = inherited_environment()
    env = inherited | exported | from_file | _ENV | dict(harness_env) | account.env
    if account.users_home and (user.exported | dict(harness_env)).get(variables.CONFIG_DIR):
        env[variables.CONFIG_DIR] = str(account.users_home)
    for_the_cli = (exported.keys() - from_file.keys()) | account.env.keys()
    hidden = (for_the_cli - inherited.keys() - harness_env.keys()) | variables.ALWAYS_HIDDEN
    files = [*_MANAGED_SETTINGS, *filter(None, map(env.get, variables.FILES))]
    files += (script for helper in helpers for script in scripts_of(helper))
    if variables.chosen_clouds(env):
        files += (os.path.join(env.get("HOME") or Path.home(), name) for name in _CLOUD_LOGINS)
    return Launch(
        account=account,
        env=env,
        hidden=frozenset(hidden & env.keys()),
        settings=settings,
        config=config,
        settings_file=user.file,
        files=tuple(files),
        scripts=tuple(path for command in commands for path in paths_in(command)),
    )
