"""What we know of particular agents, and ACP has no way to tell us."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from harness_acp import _launch
from harness_protocol import Attempt, HarnessSettings
from harness_protocol._acp import Greeting

ERASING = {"jetbrains": {"air": {"version": 1, "capabilities": ["sessionIndex"]}}}
"""The `_meta` of a client for which codex-acp really deletes a session, and does not archive it."""


class Agent(NamedTuple):
    """One agent's particulars. An agent that we do not know has the defaults.

    `files` hold its login and settings: each is a variable that may name a folder, that folder's
    default under the home, and a path in it. `variables` choose its account or endpoint.
    `session_meta` gives a session's `_meta`. `drops_shell` says that it obeys `for_any_agent`.
    `pins_system_prompt` says that a resumed session keeps its first system prompt until it is
    compacted, whatever it is sent. `keeps_stopped_turns` says that a session still has a prompt
    that was cancelled, or during which the agent was killed.

    `launch` gives the settings to start it with for an attempt. They always honour `env`, and with
    `drops_instructions` and `takes_key` they honour `project_instructions` and `credentials`.
    `hides_calls` says that it leaves some tool calls unreported, and `spells_out_files` that it
    would give its model a PDF as base64 text. `asks_for_folders` says that it asks to enter a
    folder outside the workspace before it asks to act there. An agent that has a sandbox in most
    of its modes names the `unsandboxed_mode`. `titles_apart` says that it gives a new session a
    title in a thread that ignores our settings, and so writes the child's variables to disk.
    """

    files: tuple[tuple[str, str, str], ...] = ()
    variables: tuple[str, ...] = ()
    session_meta: Callable[[HarnessSettings, Attempt], dict[str, Any]] | None = None
    drops_shell: bool = False
    pins_system_prompt: bool = False
    keeps_stopped_turns: bool = False
    launch: Callable[[HarnessSettings, Attempt], HarnessSettings] | None = None
    drops_instructions: bool = False
    takes_key: bool = False
    hides_calls: bool = False
    titles_apart: bool = False
    spells_out_files: bool = False
    asks_for_folders: bool = False
    unsandboxed_mode: str | None = None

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
        launch=_launch.for_codex,
        drops_instructions=True,
        takes_key=True,
        titles_apart=True,
        spells_out_files=True,
        unsandboxed_mode="agent-full-access",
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
        session_meta=_launch.claude_meta,
        pins_system_prompt=True,
        keeps_stopped_turns=False,  # It writes with a delay, so a kill can lose a tool's result.
        launch=_launch.for_claude,
        drops_instructions=True,
        takes_key=True,
    ),
    "gemini-cli": Agent(
        files=(
            ("GEMINI_CLI_HOME", "", ".gemini/.env"),
            ("GEMINI_CLI_HOME", "", ".gemini/oauth_creds.json"),
            ("GEMINI_CLI_HOME", "", ".gemini/settings.json"),
        ),
        variables=("GEMINI_CLI_HOME", "GOOGLE_GENAI_USE_VERTEXAI"),
        launch=_launch.for_gemini,
        hides_calls=True,
    ),
    "OpenCode": Agent(
        files=(
            ("XDG_DATA_HOME", ".local/share", "opencode/auth.json"),
            ("XDG_CONFIG_HOME", ".config", "opencode/opencode.json"),
            ("XDG_CONFIG_HOME", ".config", "opencode/opencode.jsonc"),
        ),
        variables=("OPENCODE_CONFIG", "OPENCODE_CONFIG_CONTENT", "OPENCODE_CONFIG_DIR"),
        keeps_stopped_turns=True,
        launch=_launch.for_opencode,
        takes_key=True,
        asks_for_folders=True,
    ),
}


def identify(greeting: Greeting) -> Agent:
    name = greeting.agent_info.name if greeting.agent_info else None
    return _AGENTS.get(name or "", Agent())
