"""The account, the flags and the environment that a Claude CLI child starts with."""

import os
import shlex
from pathlib import Path

from msgspec import Struct

from harness_claude._tools import offered_tools
from harness_protocol import Attempt, Route, Thinking, ToolSpec
from harness_protocol.mcp_tools import SERVER_NAME

KEY_VARIABLE = "ANTHROPIC_API_KEY"
TOKEN_VARIABLE = "ANTHROPIC_AUTH_TOKEN"
_OAUTH_VARIABLE = "CLAUDE_CODE_OAUTH_TOKEN"
# A command can read its parent's environment, so the CLI is given these through a pipe instead.
PIPED = {
    KEY_VARIABLE: "CLAUDE_CODE_API_KEY_FILE_DESCRIPTOR",
    _OAUTH_VARIABLE: "CLAUDE_CODE_OAUTH_TOKEN_FILE_DESCRIPTOR",
}
# The CLI sends nothing without a key, even to a server that wants none.
_NO_KEY = "none"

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
    '--settings={"crossSessionInbound":"refuse"}',
)
_HOST_SERVER = f'{{"mcpServers":{{"{SERVER_NAME}":{{"type":"sdk","name":"{SERVER_NAME}"}}}}}}'
_ENV = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",  # It would carry one session's facts into another.
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # When one ends, the CLI starts a new turn.
    "CLAUDE_CODE_DISABLE_LEGACY_MODEL_REMAP": "1",
    "CLAUDE_CODE_NO_MODEL_FALLBACK": "1",
    "CLAUDE_CODE_EAGER_FLUSH": "1",  # The thread is on disk before its turn is reported over.
    "CLAUDE_CODE_ENABLE_TASKS": "0",  # Brings back TodoWrite, which gives the whole plan.
    "CLAUDE_CODE_MAX_RETRIES": "2",
    # Which of its tools the model sees, and how much of them, is the host's decision.
    "ENABLE_TOOL_SEARCH": "false",
    "CLAUDE_CODE_MAX_MCP_DESCRIPTION_LENGTH": "1000000",
    "MAX_MCP_OUTPUT_TOKENS": "1000000",
}
# A model takes either an effort or a budget; the CLI sends the one that fits.
_THINKING: dict[Thinking | None, tuple[str, ...]] = {
    None: (),
    "off": ("--thinking=disabled",),
    "minimal": ("--effort=low", "--max-thinking-tokens=1024"),
    "low": ("--effort=low", "--max-thinking-tokens=4096"),
    "medium": ("--effort=medium", "--max-thinking-tokens=10000"),
    "high": ("--effort=high", "--max-thinking-tokens=20000"),
    "xhigh": ("--effort=xhigh", "--max-thinking-tokens=31999"),
}


class Account(Struct, frozen=True):
    """The variables that point a child at an account. `source` names it for people."""

    source: str
    env: dict[str, str]

    def __repr__(self) -> str:
        return f"Account({self.source!r})"


def how_to_log_in(program: str = "claude") -> str:
    login = shlex.join([program, "auth", "login"])
    return f"run `{login}`, set {KEY_VARIABLE}, or give the provider an apiKey"


def users_login() -> Account:
    passed = ("CLAUDE_CONFIG_DIR", _OAUTH_VARIABLE)
    env = {name: os.environ[name] for name in passed if name in os.environ}
    return Account("the Claude CLI's login", env)


def needs_own_home(route: Route) -> bool:
    return bool(route.base_url or route.api_key or route.headers)


def keyed_account(route: Route, home: Path, *, has_token: bool) -> Account:
    """An account in a private home, so that the user's login cannot go to another server."""
    if route.api_key:
        source, key = "the provider's apiKey", route.api_key
    elif has_token:
        source, key = TOKEN_VARIABLE, ""
    elif route.provider == "anthropic" and os.environ.get(KEY_VARIABLE):
        source, key = KEY_VARIABLE, os.environ[KEY_VARIABLE]
    else:
        source, key = "no key", _NO_KEY if route.base_url else ""
    env = {
        "CLAUDE_CONFIG_DIR": str(home),
        # This keeps a token and the headers out of the environment of shell commands.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        KEY_VARIABLE: key,
        # The CLI adds /v1 itself.
        "ANTHROPIC_BASE_URL": (route.base_url or "").rstrip("/").removesuffix("/v1"),
        "ANTHROPIC_CUSTOM_HEADERS": "\n".join(f"{k}: {v}" for k, v in route.headers.items()),
    }
    return Account(source, {name: value for name, value in env.items() if value})


class Launch(Struct, frozen=True, kw_only=True):
    """Everything that is fixed when a child starts. A turn that differs needs a new child.

    `instructions` and `tools` are sent on stdin, since any local user can read a command line.
    """

    account: Account
    workspace: str
    flags: tuple[str, ...] = ()
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()

    @property
    def arguments(self) -> tuple[str, ...]:
        return (*_FLAGS, *self.flags)

    @property
    def env(self) -> dict[str, str]:
        return _ENV | self.account.env


def launch_for(attempt: Attempt, account: Account) -> Launch:
    flags = (
        f"--model={attempt.route.model}",
        f"--tools={','.join(offered_tools(attempt.denied_tools))}",
        "--thinking-display=summarized",
        *_THINKING[attempt.thinking],
        *([f"--mcp-config={_HOST_SERVER}"] if attempt.tools else []),
    )
    return Launch(
        account=account,
        workspace=attempt.workspace,
        flags=flags,
        instructions=attempt.instructions,
        tools=attempt.tools,
    )
