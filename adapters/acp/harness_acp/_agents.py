"""What we know of particular agents, and ACP has no way to tell us."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from harness_acp._wire import Greeting
from harness_protocol.errors import ConfigError

ERASING = {"jetbrains": {"air": {"version": 1, "capabilities": ["sessionIndex"]}}}
"""The `_meta` of a client for which codex-acp really deletes a session, and does not archive it."""

# Claude's modes give way to any `allow` rule in its settings. These rules do not.
_CLAUDE_ASKS = {
    "permissions": {
        "ask": [
            "Bash",
            "PowerShell",
            "Edit",
            "Write",
            "NotebookEdit",
            "EnterWorktree",
            "ExitWorktree",
        ]
    },
    "sandbox": {"autoAllowBashIfSandboxed": False},
}
_CLAUDE_OPTIONS = {
    # Some releases pay for one more model request after each turn, to guess the next prompt.
    "promptSuggestions": False,
    # Each of these would have Claude start a turn of its own later.
    "env": {"CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"},
    "disallowedTools": ["CronCreate", "Monitor", "ScheduleWakeup", "Workflow"],
}


def _claude_meta(asks_first: bool) -> dict[str, Any]:
    options = _CLAUDE_OPTIONS | ({"settings": _CLAUDE_ASKS} if asks_first else {})
    return {"claudeCode": {"options": options}}


class Agent(NamedTuple):
    """One agent's particulars. An agent that we do not know has the defaults.

    `files` hold its login and settings: each is a variable that may name a folder, that folder's
    default under the home, and a path in it. `variables` choose its account or endpoint.
    `session_meta` gives a session's `_meta` for a value of `asksFirst`. `drops_shell` says that it
    obeys `with_codex_limits`. `pins_system_prompt` says that a resumed session keeps its first
    system prompt until it is compacted, whatever it is sent. `keeps_stopped_turns` says that a
    session still has a prompt that was cancelled, or during which the agent was killed.
    """

    files: tuple[tuple[str, str, str], ...] = ()
    variables: tuple[str, ...] = ()
    session_meta: Callable[[bool], dict[str, Any]] | None = None
    drops_shell: bool = False
    pins_system_prompt: bool = False
    keeps_stopped_turns: bool = False

    def paths(self, env: Mapping[str, str]) -> list[str]:
        """Where its files are, for a child with these variables."""
        home = env.get("HOME") or os.path.expanduser("~")
        return [
            os.path.join(env.get(variable) or os.path.join(home, default), path)
            for variable, default, path in self.files
        ]


_AGENTS = {
    "@agentclientprotocol/codex-acp": Agent(
        files=(("CODEX_HOME", ".codex", "auth.json"), ("CODEX_HOME", ".codex", "config.toml")),
        variables=("CODEX_HOME", "CODEX_CONFIG", "MODEL_PROVIDER", "OPENAI_ORGANIZATION"),
        drops_shell=True,
        pins_system_prompt=True,
        keeps_stopped_turns=True,
    ),
    "@agentclientprotocol/claude-agent-acp": Agent(
        files=(
            ("CLAUDE_CONFIG_DIR", ".claude", ".credentials.json"),
            ("CLAUDE_CONFIG_DIR", ".claude", "settings.json"),
        ),
        variables=(
            "ANTHROPIC_API_KEY",
            "ANTHROPIC_AUTH_TOKEN",
            "ANTHROPIC_BASE_URL",
            "CLAUDE_CODE_OAUTH_TOKEN",
            "CLAUDE_CODE_USE_BEDROCK",
            "CLAUDE_CODE_USE_FOUNDRY",
            "CLAUDE_CODE_USE_VERTEX",
            "CLAUDE_CONFIG_DIR",
        ),
        session_meta=_claude_meta,
        pins_system_prompt=True,
        keeps_stopped_turns=True,
    ),
    "gemini-cli": Agent(
        files=(
            ("GEMINI_CLI_HOME", "", ".gemini/.env"),
            ("GEMINI_CLI_HOME", "", ".gemini/oauth_creds.json"),
            ("GEMINI_CLI_HOME", "", ".gemini/settings.json"),
        ),
        variables=("GEMINI_CLI_HOME", "GOOGLE_GENAI_USE_VERTEXAI"),
    ),
    "OpenCode": Agent(
        files=(
            ("XDG_DATA_HOME", ".local/share", "opencode/auth.json"),
            ("XDG_CONFIG_HOME", ".config", "opencode/opencode.json"),
            ("XDG_CONFIG_HOME", ".config", "opencode/opencode.jsonc"),
        ),
        variables=("OPENCODE_CONFIG", "OPENCODE_CONFIG_CONTENT", "OPENCODE_CONFIG_DIR"),
        keeps_stopped_turns=True,
    ),
}


def identify(greeting: Greeting) -> Agent:
    name = greeting.agent_info.name if greeting.agent_info else None
    return _AGENTS.get(name or "", Agent())


def with_codex_limits(env: dict[str, str], *, shell: bool) -> dict[str, str]:
    """These variables, with the limits that codex-acp takes only at its start. Others ignore them.

    A goal would make Codex start turns of its own. And it runs a command unasked if its sandbox
    allows it, so only the lack of a `shell` can keep a rule against commands.
    """
    try:
        config = msgspec.json.decode(env.get("CODEX_CONFIG") or "{}", type=dict[str, Any])
        features = msgspec.convert(config.get("features", {}), dict[str, Any])
    except msgspec.DecodeError as error:
        raise ConfigError(f"CODEX_CONFIG in the harness's env is not valid: {error}") from None
    for feature in ("goals",) if shell else ("goals", "shell_tool"):
        config.pop(f"features.{feature}", None)
        features[feature] = False
    config["features"] = features
    return env | {"CODEX_CONFIG": msgspec.json.encode(config).decode()}
