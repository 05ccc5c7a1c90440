"""What an editor makes of updates, and turns that are shown to one without a process between."""

from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from acp_agents.schema import checked_against_schema
from harness_host import Host
from harness_host._acp._history import read_history
from harness_host._acp._updates import Updates
from harness_protocol import _acp as acp
from harness_protocol import events

OPTIONS = (acp.PermissionOption("yes", "allow_once", "Allow"),)
PLAIN = acp.ClientCapabilities()


def checked(updates, requests=()):
    """The updates and the calls of the requests as JSON, which the official schema accepts."""
    sent = [("session/update", acp.Notification("s", update)) for update in updates]
    sent += [
        ("session/request_permission", acp.PermissionRequest("s", c, OPTIONS)) for c in requests
    ]
    wire = [{"from": "host", "message": {"method": m, "params": p.to_dict()}} for m, p in sent]
    checked_against_schema(wire, strict=True)
    return [each.to_dict() for each in (*updates, *requests)]


def picture(updates):
    """The items on the screen after these updates: each message whole, and each call as it is."""
    items = {}
    for n, update in enumerate(updates):
        kind = update["sessionUpdate"]
        if kind == "tool_call":
            assert update["toolCallId"] not in items
            items[update["toolCallId"]] = dict(update)
        elif kind == "tool_call_update":
            items[update["toolCallId"]] |= {**update, "sessionUpdate": "tool_call"}
        elif kind.endswith("_chunk") and "text" in update["content"]:
            item = items.setdefault(update["messageId"], {"sessionUpdate": kind, "text": ""})
            item["text"] += update["content"]["text"]
        else:
            items["plan" if kind == "plan" else n] = update
    return list(items.values())


def calls(updates):
    return [item for item in picture(updates) if item["sessionUpdate"] == "tool_call"]


def diffs(call):
    found = (item for item in call.get("content", ()) if item["type"] == "diff")
    return [(diff["path"], diff.get("oldText"), diff["newText"]) for diff in found]


def words(call):
    blocks = (item["content"] for item in call.get("content", ()) if item["type"] == "content")
    return [block["text"] for block in blocks if block["type"] == "text"]


class Screen:
    """Runs the turns of one session, and keeps the `updates` and the requests that were `asked`."""

    def __init__(self, host, workspace):
        self.host, self.cwd, self.approves = host, str(workspace), True
        self.updates, self.asked = [], []

    async def run(self, prompt="Go", **options):
        live, updates, asked, fed = Updates(self.cwd, PLAIN), [], [], {}

        async def approve(request):
            await fed.setdefault(request.id, anyio.Event()).wait()
            asked.append(live.tool_call(request))
            return self.approves

        try:
            async with self.host.session("s").stream(prompt, approve=approve, **options) as turn:
                async for event in turn:
                    updates += live.feed(event)
                    if isinstance(event, events.ApprovalRequested):
                        fed.setdefault(event.id, anyio.Event()).set()
        finally:
            self.updates += checked(updates)
            self.asked += checked((), asked)

    async def load(self, key="s"):
        return checked(await read_history(self.host, key, self.cwd, PLAIN))


@asynccontextmanager
async def open_screen(config, workspace, **options):
    state = Path.home() / "state"
    async with Host(config, state_dir=state, workspace=workspace, **options) as host:
        yield Screen(host, workspace)
