"""What a child is started with. A turn that needs anything else gets a new child."""

from msgspec import Struct

from harness_claude._account import Account
from harness_claude._tools import offered_tools
from harness_protocol import Attempt, Thinking, ToolSpec
from harness_protocol.mcp_tools import SERVER_NAME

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
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # Their end starts a turn that nobody asked for.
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


class Launch(Struct, frozen=True, kw_only=True):
    """`instructions` and `tools` travel on stdin, since any local user can read a command line."""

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
