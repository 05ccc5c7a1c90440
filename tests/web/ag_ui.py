"""Two AG-UI front ends: the real client in Node, and a model of it that needs no program."""

import json
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import anyio

import programs
from harness_protocol import run_in_thread
from web.support import bearer, frames

NODE = programs.NATIVES / "node" / "bin" / "node"
MODULES = programs.NATIVES / "clients" / "node_modules"
PATH = "/v1/ag-ui"
TERMINAL = ("RUN_FINISHED", "RUN_ERROR")


def new_id():
    return str(uuid.uuid4())


def user(content):
    return {"id": new_id(), "role": "user", "content": content}


def resolved(interrupt, **payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def cancelled(interrupt):
    return {"interruptId": interrupt["id"], "status": "cancelled"}


def notices(events):
    return "\n".join(e["value"]["message"] for e in events if e.get("name") == "notice")


def outcome(events):
    assert [event for event in events if event["type"] in TERMINAL] == events[-1:]
    return events[-1].get("code") or events[-1]["outcome"]["type"]


def turn_id(events):
    return events[0]["metadata"]["turnId"]


def streamed(events):
    return "".join(e["delta"] for e in events if e["type"] == "TEXT_MESSAGE_CONTENT")


class FrontEnd:
    """Checks the order of events as the client's `verifyEvents` does, and applies them as it does.

    It calls as the tenant `acme`, unless it is given another `token`.
    """

    def __init__(self, client=None, thread="t", token="acme"):
        self.client, self.thread, self.token = client, thread, token
        self.messages, self.pending = [], []

    def chat(self, *roles):
        """What a person sees: each message's role and text. A call's text is its tool's name."""
        return [
            (m["role"], m["toolCalls"][0]["function"]["name"] if "toolCalls" in m else m["content"])
            for m in self.messages
            if not roles or m["role"] in roles
        ]

    def history(self):
        return [message for message in self.messages if message["role"] != "activity"]

    def body(self, **fields):
        usual = {"tools": [], "context": [], "state": {}, "forwardedProps": {}, "runId": new_id()}
        return {"threadId": self.thread, "messages": self.history(), **usual, **fields}

    async def say(self, content, **fields):
        self.messages.append(user(content))
        return await self.run(**fields)

    async def post(self, **fields):
        return await self.client.post(PATH, json=self.body(**fields), headers=bearer(self.token))

    async def run(self, until=None, on_start=None, **fields):
        """One run's events. It disconnects at the first of the type `until`."""
        events, request = [], {"json": self.body(**fields), "headers": bearer(self.token)}
        async with self.client.stream("POST", PATH, **request) as response:
            assert response.status_code == 200, await response.aread()
            async for frame in frames(response):
                events.append(frame.data)
                if on_start and frame.data["type"] == "RUN_STARTED":
                    await on_start(turn_id(events))
                if frame.data["type"] == until:
                    break
        self.take(events)
        return events

    def take(self, events):
        assert events[0]["type"] == "RUN_STARTED"
        assert not any(event["type"] in ("RUN_STARTED", *TERMINAL) for event in events[1:-1])
        active = set()
        for event in events:
            assert None not in event.values()
            what, _, step = event["type"].rpartition("_")
            item = what, event.get("toolCallId") or event.get("messageId")
            if step == "START":
                assert item not in active
                active.add(item)
            elif step in ("CONTENT", "ARGS", "END"):
                assert item in active
                active -= {item} if step == "END" else set()
            self._apply(event)
        if events[-1]["type"] == "RUN_FINISHED":
            assert not active
            self.pending = events[-1]["outcome"].get("interrupts", [])

    def _apply(self, event):
        by_id = {message["id"]: message for message in self.messages}
        id, call_id = event.get("messageId"), event.get("toolCallId")
        caller = next((m for m in self.messages if _call_id(m) == call_id), None)
        match event["type"]:
            case "TEXT_MESSAGE_START" | "REASONING_MESSAGE_START" if id not in by_id:
                self.messages.append({"id": id, "role": event["role"], "content": ""})
            case "TEXT_MESSAGE_CONTENT" | "REASONING_MESSAGE_CONTENT":
                by_id[id]["content"] += event["delta"]
            case "TOOL_CALL_START":
                function = {"name": event["toolCallName"], "arguments": ""}
                calls = [{"id": call_id, "type": "function", "function": function}]
                if caller is None:
                    self.messages.append(caller := {"id": event["parentMessageId"]})
                caller.update(role="assistant", toolCalls=calls)
            case "TOOL_CALL_ARGS":
                caller["toolCalls"][0]["function"]["arguments"] += event["delta"]
            case "TOOL_CALL_RESULT":
                assert id not in by_id
                result = {"id": id, "role": "tool", "toolCallId": call_id}
                at = self.messages.index(caller) + 1
                self.messages.insert(at, {**result, "content": event["content"]})
            case "ACTIVITY_SNAPSHOT":
                if id not in by_id:
                    by_id[id] = {"id": id, "role": "activity", "activityType": "plan"}
                    self.messages.append(by_id[id])
                by_id[id]["content"] = event["content"]
            case "MESSAGES_SNAPSHOT":
                given = {m["id"]: m for m in json.loads(json.dumps(event["messages"]))}
                self.messages = [
                    given.pop(m["id"], m)
                    for m in self.messages
                    if m["id"] in given or m["role"] in ("activity", "reasoning")
                ]
                self.messages += given.values()


async def at_once(clients, messages, token="acme", **fields):
    """The runs of one history, sent to each of the clients at the same time."""

    async def send(client):
        (front := FrontEnd(client, token=token)).messages = list(messages)
        runs.append(await front.run(**fields))

    runs = []
    async with anyio.create_task_group() as tasks:
        for client in clients:
            tasks.start_soon(send, client)
    return runs


def _call_id(message):
    return message["toolCalls"][0]["id"] if "toolCalls" in message else ""


class RealFrontEnd(FrontEnd):
    """The real client, which must not complain. Every event is checked by the official schemas."""

    def __init__(self, node, client=None, thread="t"):
        super().__init__(client, thread)
        self._node = node

    async def run(self, **parameters):
        url = str(self.client.base_url.join(PATH))
        return await run_in_thread(lambda: self._ask(url, parameters=parameters))

    def take(self, events):
        self._ask("unused", stream="".join(f"data: {json.dumps(each)}\n\n" for each in events))

    def _ask(self, url, **fields):
        state = {"threadId": self.thread, "messages": self.messages, "pending": self.pending}
        print(json.dumps({"url": url, **state, **fields}), file=self._node.stdin, flush=True)
        reply = json.loads(self._node.stdout.readline())
        assert reply["complaints"] == []
        self.messages, self.pending = reply["messages"], reply["pending"]
        return reply["events"]


@contextmanager
def real_client():
    """The Node process for any number of `RealFrontEnd`s."""
    script = Path(__file__).with_name("ag_ui_client.mjs")
    command = [programs.installed(NODE), script, programs.installed(MODULES)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, env={}, **pipes) as node:
        try:
            yield node
        finally:
            node.kill()
