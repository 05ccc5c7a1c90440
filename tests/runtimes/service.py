"""A support service's tools and processes: `python service.py CONFIG (work | approve ID)`."""

import json
import os
import sys
from pathlib import Path

import anyio

from harness_host import DEFER, Host, tool
from harness_protocol import Manifest, Plugin
from harness_protocol.hooks import ToolDecision


def ledger():
    """The refunds that any process has made."""
    path = Path.home() / "ledger"
    return path.read_text().split() if path.exists() else []


@tool(needs_approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    with (Path.home() / "ledger").open("a") as file:
        file.write(f"{order}\n")
    return f"receipt R-{order}"


@tool
async def look_up(order: str) -> str:
    """Look up an order."""
    return f"parcel P-{order}"


async def _ask_first(event):
    return ToolDecision(require_approval=True)


CAREFUL = Plugin(
    "careful", Manifest(), lambda api: api.register_hook("before_tool_call", _ask_first)
)


def open_host(config, tools=(refund, look_up)):
    """With the variable `CAREFUL`, a hook makes every call wait for approval."""
    workspace, plugins = Path.home() / "workspace", [CAREFUL] if "CAREFUL" in os.environ else []
    return Host(config, workspace=workspace, tools=tools, plugins=plugins, approve=DEFER, ask=DEFER)


async def main(config, command, request_id=None):
    async with open_host(json.loads(config)) as host:
        if command == "work":
            await host.work()
        else:
            print(await host.answer(request_id, True))


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
