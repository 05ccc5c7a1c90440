"""A plugin that keeps card numbers from the model, and has a person confirm `git push`.

Pass it as `Host(plugins=[plugin])`, or ship it under the entry point group `harness_host.plugins`.
"""

import re

from harness_host import Manifest, Plugin, ToolResult, hooks
from harness_protocol import PluginApi

CARD = re.compile(r"\b(?:\d[ -]?){12}(\d{4})\b")


async def hide_cards(event: hooks.ToolResultEvent) -> ToolResult:
    result = event.result
    return ToolResult(CARD.sub(r"card ending \1", result.text), result.media, result.is_error)


def confirm_push(event: hooks.ToolCallEvent) -> hooks.ToolDecision | None:
    if event.call.name == "exec" and "git push" in event.call.arguments.get("command", ""):
        return hooks.ToolDecision(require_approval=True, reason="this publishes commits")
    return None


def register(api: PluginApi) -> None:
    api.register_middleware(hide_cards)
    api.register_hook("before_tool_call", confirm_push)


plugin = Plugin("guard", Manifest(middleware_runtimes=("*",)), register)
