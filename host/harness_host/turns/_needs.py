"""An attempt that needs what a runtime's contract lacks is refused, never weakened."""

import re
from collections.abc import Collection

from harness_host.tools._policy import Policy
from harness_host.turns._request import Request
from harness_protocol import Harness
from harness_protocol.errors import ConfigError, SelectionError

_TOOL_NAME = re.compile(r"(?!mcp__)[A-Za-z0-9_-]{1,64}")


def require_contract(
    harness: Harness,
    request: Request,
    tools: Collection[str],
    policy: Policy,
    *,
    has_tool_hooks: bool,
    has_engine: bool,
) -> None:
    contract = harness.contract
    unchecked = contract.native_tools and not contract.native_tool_hooks
    lacks = {
        f"enforce access {request.access}, only {', '.join(contract.access)}; ask for that": (
            request.access not in contract.access
        ),
        "take images; leave them out": request.images and not contract.images,
        f"use host tools ({', '.join(tools)}); leave them out": tools and not contract.host_tools,
        "hold its own tools to tools.allow and tools.deny; lift those rules": (
            unchecked and policy.restricts_native
        ),
        "put its own tools through before_tool_call; disable the plugin with that hook": (
            unchecked and has_tool_hooks
        ),
        "use a context engine; disable that plugin": has_engine and not contract.context_engine,
        "compact; reset the session": request.prompt is None and contract.compaction == "none",
    }
    for what, lacking in lacks.items():
        if lacking:
            raise SelectionError(f"runtime {harness.id} cannot {what}, or pin another runtime")
    for name in tools:
        if not _TOOL_NAME.fullmatch(name):
            raise ConfigError(
                f"a tool cannot be called {name!r}; use up to 64 letters, digits, _ and -, "
                "and do not begin with mcp__"
            )
        if name in contract.reserved_names:
            raise ConfigError(
                f"a native tool of runtime {harness.id} would shadow the tool {name}; rename it"
            )
