"""Sets up `agent.py`, gives it steps, and reads back its traffic."""

import base64
import json
import sys
from pathlib import Path

import psutil

from harness_host import Host
from harness_protocol import Media
from processes import wait_until
from puppet import events_of

RESUMES = {"sessionCapabilities": {"resume": {}}}
LOADS = {"loadSession": True}
PICTURE = Media(
    base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
        "YPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
    ),
    "image/png",
)
KINDS = ("allow_always", "reject_always", "allow_once", "reject_once")


class Scripted:
    def __init__(self, home, *turns, **traits):
        self.folder = home / "agent"
        self.folder.mkdir(exist_ok=True)
        (self.folder / "traits.json").write_text(json.dumps(traits))
        (self.folder / "turns.json").write_text(json.dumps(turns))
        (self.folder / "wire.jsonl").write_text("")
        script = str(Path(__file__).with_name("agent.py"))
        self.command = [sys.executable, "-IS", script, str(self.folder)]

    def host(self, *, harness=None, config=None, **options):
        settings = {
            "kind": "acp",
            "command": self.command,
            "providers": ["acme"],
            **(harness or {}),
        }
        base = {"agents": {"defaults": {"model": "acme/m1"}}, "harnesses": {"mine": settings}}
        defaults = {"access": "full", "workspace": str(self.folder)}
        return Host({**base, **(config or {})}, **{**defaults, **options})

    @property
    def wire(self):
        lines = (self.folder / "wire.jsonl").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    def heard(self, sender):
        return [entry["message"] for entry in self.wire if entry["from"] == sender]

    def params(self, method):
        return [m["params"] for m in self.heard("host") if m.get("method") == method]

    @property
    def prompts(self):
        return [params["prompt"][0]["text"] for params in self.params("session/prompt")]

    @property
    def outcomes(self):
        """The answers to its requests for permission."""
        outcomes = (m["result"]["outcome"] for m in self.heard("host") if "result" in m)
        return [outcome.get("optionId", outcome["outcome"]) for outcome in outcomes]

    @property
    def pids(self):
        return list(dict.fromkeys(entry["pid"] for entry in self.wire))

    def forget_sessions(self):
        for path in self.folder.glob("*.session"):
            path.unlink()


def update(kind, /, **fields):
    return ["update", {"sessionUpdate": kind, **fields}]


def text(words):
    return {"type": "text", "text": words}


def says(words, **fields):
    return update("agent_message_chunk", content=text(words), **fields)


def begins(id, title, **fields):
    return update("tool_call", toolCallId=id, title=title, **fields)


def changes(id, status, output=None, **fields):
    if output is not None:
        fields["content"] = [{"type": "content", "content": text(output)}]
    return update("tool_call_update", toolCallId=id, status=status, **fields)


def asks(id, kinds=KINDS, **fields):
    options = [{"optionId": kind, "name": kind, "kind": kind} for kind in kinds]
    params = {"toolCall": {"toolCallId": id, **fields}, "options": options}
    return ["request", "session/request_permission", params]


def calls(name, **arguments):
    return ["call_mcp", "tools/call", {"name": name, "arguments": arguments}]


def stops(reason="end_turn", **fields):
    return ["reply", {"result": {"stopReason": reason, **fields}}]


def fails(code, message="it failed", **data):
    return ["reply", {"error": {"code": code, "message": message, "data": data or None}}]


async def yes(request):
    return True


async def watch(runner, prompt="hi", **options):
    return await events_of(runner.stream(prompt, **options))


def only(seen, type):
    return [event for event in seen if event.type == type]


async def wait_gone(pid):
    await wait_until(lambda: not psutil.pid_exists(pid))
