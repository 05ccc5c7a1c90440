"""A harness written from docs/protocol.md alone, whose prompt is the Python that the turn runs.

python -S puppet.py HELLO_JSON LOG_FILE
"""

import base64
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import zlib

EVERYTHING = {
    "history": "harness",
    "access": ["read-only", "workspace-write", "full"],
    "hostTools": True,
    "nativeToolHooks": True,
    "approvals": True,
    "questions": True,
    "steering": True,
    "images": True,
    "outputSchema": True,
    "compaction": "summary",
    "turnsPerChild": 4,
}


def colour_of(png):
    """Sees the first pixel of a base64 PNG."""
    rows = zlib.decompressobj().decompress(base64.b64decode(png).partition(b"IDAT")[2])
    return {b"\xff\0\0": "red", b"\0\0\xff": "blue"}[rows[1:4]]


class Turn:
    """What a prompt can call. `write` sends all its lines in one piece."""

    def __init__(self, puppet, id, params):
        self.puppet, self.id, self.params = puppet, id, params
        self.attempt = params["attemptId"]
        self.interrupted, self.steers = threading.Event(), queue.Queue()

    def write(self, *lines):
        self.puppet.write(*lines)

    def event(self, type, **fields):
        params = {"attemptId": self.attempt, "event": {"type": type, **fields}}
        return {"method": "turn/event", "params": params}

    def result(self, **result):
        self.puppet.running.pop(self.attempt, None)
        return {"id": self.id, "result": result}

    def emit(self, type, **fields):
        self.write(self.event(type, **fields))

    def say(self, text):
        self.emit("message", itemId="answer", text=str(text))

    def end(self, **result):
        with self.puppet.lock:
            self.write(self.result(**result))

    def answer(self, text):
        self.say(text)
        self.end()

    def forget(self):
        del self.puppet.running[self.attempt]

    def ask(self, method, **params):
        id = f"r{next(self.puppet.ids)}"
        reply = self.puppet.replies[id] = queue.Queue()
        self.write({"id": id, "method": method, "params": {"attemptId": self.attempt, **params}})
        return reply.get()

    def hang(self):
        self.emit("text_delta", itemId="answer", text="so far")
        self.interrupted.wait()


class Puppet:
    def __init__(self, hello, log=None):
        self.hello = {"protocolVersion": 1, "name": "puppet", "version": "1.2.0", **hello}
        self.log, self.lock, self.ids = log, threading.RLock(), itertools.count()
        self.running, self.replies = {}, {}
        self.deaf = False

    def write(self, *lines):
        data = b"".join(line if isinstance(line, bytes) else self.encode(line) for line in lines)
        with self.lock:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    def encode(self, message):
        return json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False).encode() + b"\n"

    def lines(self):
        return sys.stdin.buffer

    def serve(self):
        for line in self.lines():
            message = json.loads(line)
            if self.log:
                self.log.write(json.dumps({"pid": os.getpid(), **message}) + "\n")
            if not self.deaf:
                self.receive(message)

    def receive(self, message):
        id, method, params = message.get("id"), message.get("method"), message.get("params")
        if method is None:
            self.replies.get(id, queue.Queue()).put(message)
        elif method in ("turn/run", "session/compact"):
            turn = self.running[params["attemptId"]] = Turn(self, id, params)
            work = self.run if method == "turn/run" else self.compact
            threading.Thread(target=work, args=[turn], daemon=True).start()
        elif method == "session/reset" and self.hello.get("resets") is False:
            self.write({"id": id, "error": {"code": -32603, "message": "the disk is read-only"}})
        elif id is not None:
            with self.lock:
                handler = getattr(self, "on_" + method.rpartition("/")[2], None)
                self.write(
                    {"id": id, **({"result": handler(params)} if handler else self.refuse())}
                )

    def refuse(self):
        return {"error": {"code": -32601, "message": "unknown method"}}

    def run(self, turn):
        names = {name: getattr(turn, name) for name in dir(turn)}
        modules = {"os": os, "sys": sys, "json": json, "signal": signal, "subprocess": subprocess}
        exec(turn.params["prompt"].partition("The user attached")[0], names | modules)

    def compact(self, turn):
        turn.emit("compaction", phase="started")
        turn.emit("compaction", phase="finished", summary="in short")
        turn.end()

    def on_initialize(self, params):
        return {name: value for name, value in self.hello.items() if value is not None}

    def on_ping(self, params):
        return {"running": list(self.running)}

    def on_interrupt(self, params):
        if turn := self.running.get(params["attemptId"]):
            turn.interrupted.set()
        return {}

    def on_steer(self, params):
        if turn := self.running.get(params["attemptId"]):
            turn.steers.put(params["text"])
        return {"accepted": turn is not None}

    def on_reset(self, params):
        return {}


if __name__ == "__main__":
    with open(sys.argv[2], "a", buffering=1) as log:
        Puppet(json.loads(sys.argv[1]), log).serve()
