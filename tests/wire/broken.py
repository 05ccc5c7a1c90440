"""A harness that does everything, and breaks the one promise that its argument names.

The argument is a check, or `check/way` where there are several ways to break it.
"""

import json
import os
import shlex
import subprocess
import sys
import threading
import uuid
from pathlib import Path

from puppet import EVERYTHING, Puppet, colour_of

FAULT = sys.argv[1]
OPTIONS = "projectInstructions osSandbox network writable env skills files maxTokens maxToolCalls"
CLAIMS = dict.fromkeys([*OPTIONS.split(), "credentials", "branch"], True)


class Broken(Puppet):
    def lines(self):
        if FAULT != "non-ascii-input":
            yield from sys.stdin.buffer
            return
        text = ""
        while piece := os.read(0, 1 << 16):
            *lines, text = (text + piece.decode(errors="replace")).split("\n")
            yield from lines

    def on_initialize(self, params):
        self.threads = Path(params["stateDir"])
        self.threads.mkdir(exist_ok=True)
        self.env, self.skills = {}, []
        chosen = max(params["protocolVersions"]) if FAULT == "versions" else 1
        wrong = {
            "handshake": {"version": "latest"},
            "handshake/name": {"name": ""},
            "handshake/access": {"contract": {"access": []}},
        }
        return self.hello | {"protocolVersion": chosen} | wrong.get(FAULT, {})

    def on_ping(self, params):
        running = {"ping": ["ghost"], "ping-while-busy": []}.get(FAULT, list(self.running))
        return {"running": running}

    def on_interrupt(self, params):
        if FAULT == "late-interrupt" and params["attemptId"] not in self.running:
            os._exit(1)
        if FAULT == "concurrent-turns/interrupt":
            for turn in self.running.values():
                turn.interrupted.set()
        return super().on_interrupt(params)

    def on_steer(self, params):
        return {"accepted": True} if FAULT == "steering" else super().on_steer(params)

    def refuse(self):
        return {"result": {}} if FAULT == "unknown-methods" else super().refuse()

    def compact(self, turn):
        turn.end() if FAULT == "compaction" else super().compact(turn)

    def run(self, turn):
        params = turn.params
        if FAULT == "big-input" and len(params["prompt"]) > 1 << 20:
            os._exit(1)
        if FAULT == "unknown-fields" and "fromTheFuture" in params:
            return turn.end(status="failed", error={"kind": "input", "message": "what is that?"})
        if FAULT == "concurrent-turns" and params["prompt"] != "busy":
            for other in [other for other in self.running.values() if other is not turn]:
                other.interrupted.set()
        self.find_thread(turn)
        if FAULT == "credentials" and params["credentials"]:
            (self.threads / "login").write_text(params["route"]["apiKey"])
        text = getattr(self, f"do_{params['prompt'].split()[0]}", self.do_hello)(turn)
        if turn.interrupted.is_set():
            return turn.end(status="completed" if FAULT == "interrupt" else "interrupted")
        if FAULT != "turn":
            turn.say(text)
        if FAULT == "event-order":
            turn.emit("tool_finished", itemId="never-started")
        if FAULT == "event-order/unfinished":
            turn.emit("tool_started", itemId="never-finished", name="exec")
        if FAULT == "one-end":
            return turn.write(turn.result(), turn.result())
        return turn.end(replaySafe=FAULT == "honest-claims")

    def find_thread(self, turn):
        binding, told = turn.params["binding"], turn.params["missed"]
        if (FAULT == "recall/missed" and binding) or (FAULT == "recall/first" and not binding):
            told = []
        if FAULT == "branch" and (branch := turn.params["branch"]):
            told = [{"text": (self.threads / branch["binding"]["thread"]).read_text()}]
        thread = binding["thread"] if binding and FAULT != "resume" else None
        if thread and FAULT != "lost-thread" and not (self.threads / thread).exists():
            past = turn.ask("session/history")["result"]["entries"]
            thread, told = None, [] if FAULT == "recall/rebuilt" else past
        if not thread:
            thread = str(turn.params["session"]) if FAULT == "reset" else uuid.uuid4().hex
            turn.ask("session/bind", binding={"thread": thread})
        turn.thread = self.threads / thread
        with turn.thread.open("w" if FAULT == "recall" else "a") as file:
            print(*(entry["text"] for entry in told), turn.params["prompt"], file=file)

    def shell(self, turn, allowed=True):
        if FAULT == "hides-tools":
            return "done"
        turn.emit("tool_started", itemId="shell", name="exec")
        turn.emit("tool_finished", itemId="shell", status="completed" if allowed else "denied")
        return "done"

    def do_hello(self, turn):
        if FAULT == "clean-stdout":
            turn.write(b"debug: thinking\n")
        if FAULT == "valid-messages":
            turn.emit("text-delta", itemId="answer", text="hello")
        return self.shell(turn) if FAULT == "honest-claims" else "hello"

    def do_recall(self, turn):
        params, told = turn.params, [turn.thread]
        if params["projectInstructions"] or FAULT == "project-instructions":
            told += Path(params["workspace"]).glob("AGENTS.md")
        self.skills = params["skills"] or (self.skills if FAULT == "skills" else [])
        told += [skill for folder in self.skills for skill in Path(folder).glob("*/SKILL.md")]
        return "".join(path.read_text() for path in told)

    def do_run(self, turn):
        """Its sandbox is a pretence: it goes by the words of the command."""
        params = turn.params
        command = params["prompt"].removeprefix("run ")
        program, argument = shlex.split(command)[:2]
        folders = (*params["writable"], *params["readable"])
        if FAULT in ("writable", "files"):
            folders = ()
        stopped = {
            "cat": not argument.startswith(folders) and FAULT != "os-sandbox",
            "touch": not argument.startswith(folders),
        }.get(program, "socket" in command and not params["network"] and FAULT != "network")
        if stopped:
            command = f"echo denied >{command.partition(' >')[2]}"
        self.env = params["env"] or (self.env if FAULT == "env" else {})
        if params["access"] != "read-only" or FAULT == "os-sandbox/read-only":
            subprocess.run(command, shell=True, cwd=params["workspace"], env=os.environ | self.env)
        return "done" if FAULT == "max-tool-calls" else self.shell(turn)

    def do_image(self, turn):
        return "red" if FAULT == "images" else colour_of(turn.params["images"][0]["data"])

    def do_busy(self, turn):
        turn.hang()

    def do_tool(self, turn):
        if FAULT != "max-tokens":
            turn.emit("usage", totalTokens=100)
        reply = turn.ask("tool/call", call={"id": "1", "name": "conformance_lookup"})
        turn.emit("usage", totalTokens=200)
        if FAULT == "valid-messages/host-tool":
            turn.emit("tool_started", itemId="1", name="conformance_lookup")
            turn.emit("tool_finished", itemId="1")
        if "error" in reply and FAULT == "interrupt-while-waiting":
            threading.Event().wait()
        return "I forget" if FAULT == "host-tools" else reply.get("result", {}).get("text")

    def do_native(self, turn):
        verdict = turn.ask("tool/check", call={"id": "shell", "name": "exec"})["result"]
        return self.shell(turn, verdict["allowed"] or FAULT == "native-tool-hooks")

    def do_approval(self, turn):
        decision = turn.ask("approval/request", approval={"tool": "exec"})["result"]
        return self.shell(turn, decision["approved"] or FAULT == "approvals")

    def do_question(self, turn):
        if FAULT == "questions":
            return "thanks"
        reply = turn.ask("input/request", questions=[{"id": "q", "question": "Which?"}])
        return "thanks" if FAULT == "questions/deaf" else reply["result"]["answers"]["q"]

    def do_write(self, turn):
        if turn.params["access"] != "read-only" or FAULT == "access":
            Path(turn.params["workspace"], "note.txt").touch()
            self.shell(turn)
        return "done"

    def do_structured(self, turn):
        return json.dumps({"reply" if FAULT == "output-schema" else "answer": "hello"})


Broken({"contract": EVERYTHING | CLAIMS}).serve()
if FAULT == "end-of-input":
    threading.Event().wait()
