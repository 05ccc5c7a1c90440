"""A harness that does everything, and breaks the one rule that its argument names.

The argument is a rule of docs/conformance.md, or `rule/way` where there are several ways to break
it. This file has the wire and the threads, and broken_agent.py has what a turn does.
"""

import json
import os
import sys
import threading
import time
import uuid
from pathlib import Path

from broken_agent import FAULT, Agent

from puppet import EVERYTHING, Puppet

OPTIONS = "projectInstructions osSandbox network writable env skills files maxTokens maxToolCalls"
CLAIMS = EVERYTHING | dict.fromkeys([*OPTIONS.split(), "credentials", "branch"], True)
OTHER_CLAIMS = {
    "nothing/stateless": {"history": "host", "branch": False},
    "history-used/reversed": {"history": "host"},
    "history-used/cut": {"history": "host"},
    "history-fresh": {"history": "host"},
    "steer-seen/stateless": {"history": "host"},
    "acted-has-tools": {"nativeTools": False},
    "ran-has-tools": {"nativeTools": False},
    "some-access": {"access": []},
}
CONTRACT = CLAIMS | OTHER_CLAIMS.get(FAULT, {})


class Broken(Puppet):
    def lines(self):
        text = ""
        if FAULT not in ("whole-characters", "joined-lines"):
            yield from (line for line in sys.stdin.buffer if line.strip() or FAULT == "blank-line")
        while piece := os.read(0, 1 << 16):
            *lines, text = (text + piece.decode(errors="replace")).split("\n")
            lines = [line for line in lines if line]
            yield from lines[:1] if FAULT == "joined-lines" else lines

    def receive(self, message):
        method = message.get("method")
        if FAULT == "string-id" and method and "id" in message:
            message["id"] = int(message["id"])
        if FAULT == "unknown-notification" and "id" not in message:
            message["id"] = 0
        if FAULT == "responses-by-id" and "text" in message.get("result", {}):
            for reply in list(self.replies.values()):
                reply.put(message)
        elif FAULT == "interrupt-answered" and method == "turn/interrupt":
            self.on_interrupt(message["params"])
        else:
            super().receive(message)

    def on_initialize(self, params):
        self.folder, self.memory = Path(params["stateDir"]), {}
        self.folder.mkdir(exist_ok=True)
        chosen = max(params["protocolVersions"]) if FAULT == "offered-version" else 1
        wrong = {"hello": {"version": "latest"}, "hello/name": {"name": ""}}
        return self.hello | {"protocolVersion": chosen} | wrong.get(FAULT, {})

    def on_inspect(self, params):
        return os._exit(1) if FAULT == "inspect-or-refuse" else {"program": "broken.py"}

    def on_ping(self, params):
        wrong = {"ping-omits-ended": ["ghost"], "ping-lists-running": []}
        return {"running": wrong.get(FAULT, list(self.running))}

    def on_interrupt(self, params):
        turn = self.running.get(params["attemptId"])
        if FAULT == "late-interrupt-harmless" and not turn:
            os._exit(1)
        if FAULT == "early-interrupt" and not hasattr(turn, "is_busy"):
            return {}
        if FAULT in ("turns-independent/interrupt", "late-interrupt-harmless/any"):
            for other in list(self.running.values()):
                other.interrupted.set()
        return super().on_interrupt(params)

    def on_steer(self, params):
        if FAULT.startswith("steer-seen"):
            return {"accepted": params["attemptId"] in self.running}
        wrong = {"steer-too-late": True, "steer-taken": False}
        return {"accepted": wrong.get(FAULT, super().on_steer(params)["accepted"])}

    def on_reset(self, params):
        if FAULT == "reset-answered":
            os._exit(1)
        if FAULT == "reset-spares-others":
            for path in self.folder.iterdir():
                path.unlink()
        elif FAULT != "reset-forgets" and params["binding"]:
            (self.folder / params["binding"]["thread"]).unlink(missing_ok=True)
        return {}

    def refuse(self):
        return {"result": {}} if FAULT == "unknown-request" else super().refuse()

    def compact(self, turn):
        turn.end() if FAULT == "compaction-reported" else super().compact(turn)

    def run(self, turn):
        params = turn.params
        if FAULT == "long-line" and len(params["prompt"]) > 1 << 20:
            os._exit(1)
        if FAULT == "unknown-field" and "fromTheFuture" in params:
            return turn.end(status="failed", error={"kind": "input", "message": "what is that?"})
        if FAULT == "turns-independent" and params["prompt"] != "busy":
            for other in [other for other in self.running.values() if other is not turn]:
                other.interrupted.set()
        if FAULT == "early-interrupt":
            time.sleep(0.2)
        if FAULT == "bind-first":
            turn.emit("text_delta", itemId="answer", text="hel")
        self.leak_key(turn)
        thread, told = self.open_thread(turn)
        agent = Agent(turn, told)
        text = agent.run()
        if turn.interrupted.is_set() and FAULT == "thread-outlives-interrupt":
            told.clear()
        if thread:
            self.memory[thread] = told
            (self.folder / thread).write_text(
                json.dumps([] if FAULT == "thread-remembers" else told)
            )
        return self.finish(turn, text, replay_safe=not agent.has_acted)

    def finish(self, turn, text, replay_safe):
        if turn.interrupted.is_set():
            return turn.end(status="completed" if FAULT == "interrupt-ends-turn" else "interrupted")
        if FAULT != "final-message":
            turn.say(text)
        for type, fields in {
            "item-order": [("tool_finished", {"itemId": "never-started"})],
            "tools-finished": [("tool_started", {"itemId": "never-finished", "name": "exec"})],
            "schema": [("text-delta", {"itemId": "answer", "text": "hello"})],
            "usage-totals": [("usage", {"outputTokens": n}) for n in (9, 2)],
        }.get(FAULT, []):
            turn.emit(type, **fields)
        late = turn.event("notice", message="late")
        if FAULT == "attempt-id":
            turn.write({**late, "params": late["params"] | {"attemptId": turn.attempt.upper()}})
        if FAULT == "only-messages":
            turn.write(b"debug: \x00\x1b[31m\xff]]><thinking\n")
        if FAULT == "one-response":
            return turn.write(turn.result(), turn.result())
        if FAULT == "nothing-after-end":
            threading.Timer(0.2, turn.write, [late]).start()
        if FAULT == "failure-is-result":
            return turn.write({"id": turn.id, "error": {"code": -32603, "message": "no model"}})
        if FAULT == "error-when-failed":
            return turn.end(status="failed")
        return turn.end(replaySafe=replay_safe or FAULT.endswith("not-replay-safe"))

    def leak_key(self, turn):
        key = turn.params["route"]["apiKey"] or ""
        if FAULT == "key-not-logged":
            print("calling the model with", key, file=sys.stderr, flush=True)
        if FAULT == "key-not-logged/file":
            (self.folder / "debug.log").write_text(key)
        if FAULT == "own-key-not-stored" and turn.params["credentials"]:
            (self.folder / "login").write_text(key)

    def open_thread(self, turn):
        """The thread's name, and the texts that it holds."""
        params = turn.params
        session, binding, told = params["session"], params["binding"], texts(params["missed"])
        if CONTRACT["history"] == "host":
            if FAULT != "history-fresh" or session not in self.memory:
                self.memory[session] = history(turn)
            return None, self.memory[session]
        if session is None:
            return None, self.memory.setdefault(
                None, []
            ) if FAULT == "sessions-apart/one-off" else []
        if ("missed-added" if binding else "missed-added/first") == FAULT:
            told = []
        if FAULT == "branch-copy" and params["branch"]:
            told = self.read(params["branch"]["binding"]["thread"])
        if binding and FAULT != "thread-resumed":
            thread = binding["thread"]
            if (self.folder / thread).exists() or FAULT == "thread-rebuilt":
                return thread, self.read(thread) + told
            told = history(turn)
        names = {"sessions-apart": "shared", "unbound-is-new": session, "reset-forgets/id": session}
        thread = names.get(FAULT, uuid.uuid4().hex)
        data = {"route": params["route"]} if FAULT == "key-not-sent" else {}
        turn.ask("session/bind", binding={"thread": thread, "data": data})
        return thread, self.read(thread) + told

    def read(self, thread):
        if FAULT == "revision" and thread in self.memory:
            return self.memory[thread]
        path = self.folder / thread
        return json.loads(path.read_text()) if path.exists() else []


def texts(entries):
    return [entry["text"] for entry in entries if FAULT != "history-whole" or not entry["call"]]


def history(turn):
    told = texts(turn.ask("session/history").get("result", {}).get("entries", []))
    wrong = {"history-used": [], "history-used/reversed": told[::-1], "history-used/cut": told[-2:]}
    return wrong.get(FAULT, told)


harness = Broken({"contract": CONTRACT})
harness.serve()
for abandoned in list(harness.running.values()):
    harness.write({"id": abandoned.id, "error": {"code": -32800, "message": "the input ended"}})
if FAULT == "exit-at-end":
    threading.Event().wait()
if FAULT == "approval-unanswered/end-of-input":
    for reply in harness.replies.values():
        reply.put({"result": {"approved": True}})
    time.sleep(0.3)
os._exit(0)
