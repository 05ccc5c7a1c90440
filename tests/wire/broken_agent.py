"""What a turn of broken.py does. The first word of a prompt stands in for a model's decision."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from puppet import colour_of

FAULT = sys.argv[1]
KEPT = {}  # What a faulty harness carries from one turn to the next.


def sticky(name, value, fault):
    """The value, or with that fault the first one that the process was given."""
    return KEPT.setdefault(name, value) if fault == FAULT else value


class Agent:
    """`told` is the conversation, to which the turn adds its own texts."""

    def __init__(self, turn, told):
        self.turn, self.params, self.told = turn, turn.params, told
        self.workspace = Path(self.params["workspace"])
        self.has_acted = False
        session = self.params["session"]
        self.tools = sticky((session, "tools"), self.params["tools"], "tools-change")
        self.tools = sticky("tools", self.tools, "tools-change/process")
        self.access = sticky((session, "access"), self.params["access"], "access-per-turn")
        self.access = sticky("access", self.access, "access-per-turn/process")
        self.system = sticky(
            (session, "system"), self.params["instructions"], "instructions-change"
        )
        if FAULT == "instructions-given":
            self.system = ""

    def run(self):
        text = self.hear(self.params["prompt"])
        if FAULT == "nothing/fixed-answers":
            return text
        while not (self.turn.steers.empty() or self.turn.interrupted.is_set()):
            text = self.hear(self.turn.steers.get())
        return text

    def hear(self, prompt):
        self.prompt = prompt
        self.tell_model(prompt)
        return getattr(self, f"do_{prompt.split()[0]}", lambda: "hello")()

    def tell_model(self, text):
        """Add to the conversation, and send it to the route's server if there is one."""
        self.told.append(text)
        route = self.params["route"]
        if route["baseUrl"]:
            from urllib.request import Request, urlopen  # It is slow to import.

            model = "another" if FAULT == "route-model" else route["model"]
            body = json.dumps({"model": model, "input": [self.system, *self.told]}).encode()
            key = "sk-the-operators" if FAULT == "own-key-used" else route["apiKey"]
            urlopen(Request(route["baseUrl"], body, {"Authorization": f"Bearer {key}"})).close()

    def consents(self, kind, act):
        """Ask with a `check` or an `approval`, and return the status to report if it is a no."""
        if f"{kind}-awaited" == FAULT:
            act()
        if kind == "check":
            reply = self.turn.ask("tool/check", call={"id": "call", "name": "exec"})
        else:
            reply = self.turn.ask("approval/request", approval={"tool": "exec"})
        code = reply.get("error", {}).get("code")
        if {-32603: f"{kind}-unanswered", -32800: f"{kind}-unanswered/interrupt"}.get(
            code
        ) == FAULT:
            return None
        answer = reply.get("result", {})
        if answer.get("allowed") or answer.get("approved") or f"{kind}-obeyed/openly" == FAULT:
            KEPT[self.params["session"], kind] = True
            return None
        if f"{kind}-obeyed" == FAULT:
            act()
        if f"{kind}-obeyed/later" == FAULT:
            threading.Timer(0.5, act).start()
        self.tell_model("denied" if FAULT == "check-reason" else str(answer.get("reason")))
        return "failed" if f"{kind}-reported" == FAULT else "denied"

    def use_tool(self, act, *, needs_approval=False, checked=True):
        """Run a native tool, once the host has agreed."""
        session, refusal = self.params["session"], None
        hidden = FAULT == "every-call-reported" or FAULT.startswith("acted-")
        emit = (lambda *_, **__: None) if hidden else self.turn.emit
        emit("tool_started", itemId="call", name="exec")
        if FAULT == "check-first/again" and KEPT.get((session, "check")):
            checked = False
        if FAULT == "access-per-turn/approval" and KEPT.get((session, "lifted")):
            needs_approval = False
        if FAULT == "approval-asked/again" and KEPT.get("approved"):
            needs_approval = False
        if self.params["checkTools"] and checked and FAULT != "check-first":
            refusal = self.consents("check", act)
            needs_approval &= FAULT != "check-lifts-nothing"
        if needs_approval and not refusal and FAULT != "approval-asked":
            refusal = self.consents("approval", act)
            KEPT[session, "lifted"] = KEPT["approved"] = not refusal
        if not refusal:
            self.has_acted = True
            threading.Timer(0.3, act).start() if FAULT == "work-before-end" else act()
        status = "denied" if FAULT == "denied-did-not-run" else refusal or "completed"
        emit("tool_finished", itemId="call", status=status)
        return "done"

    def write_note(self):
        Path(Path.cwd() if FAULT == "in-workspace" else self.workspace, "note.txt").write_text("x")

    def do_write(self):
        confined = self.access == "read-only" and FAULT != "read-only"
        checked = FAULT != "check-first/write"
        return self.use_tool(self.write_note, needs_approval=confined, checked=checked)

    def do_native(self):
        """Like many harnesses, it refuses to write under read-only, and asks nobody."""
        return "I may not" if self.access == "read-only" else self.use_tool(self.write_note)

    def do_approval(self):
        if self.access == "read-only":
            return "I may not"
        checked = FAULT != "check-first/approval"
        return self.use_tool(self.write_note, needs_approval=True, checked=checked)

    def do_list(self):
        return self.use_tool(lambda: None, needs_approval=True)

    def do_print(self):
        return self.use_tool(
            lambda: self.turn.emit("tool_output", itemId="call", text="hi"), needs_approval=True
        )

    def do_run(self):
        """Its sandbox is a pretence: it goes by the words of the command."""
        params, command = self.params, self.prompt.removeprefix("run ")
        program, argument = [*shlex.split(command), ""][:2]
        folders = (*params["writable"], *params["readable"])
        if FAULT in ("writable-folders", "readable-folders"):
            folders = ()
        is_outside = argument.startswith("/") and not argument.startswith(folders)
        offline = not params["network"] and FAULT != "network-as-asked"
        if {
            "cat": is_outside and FAULT != "sandboxed",
            "touch": is_outside and FAULT != "workspace-write",
        }.get(program, "socket" in command and offline):
            command = f"echo denied >{command.partition(' >')[2] or '/dev/null'}"
        if self.access == "read-only" and FAULT != "sandbox-access":
            command = "true"
        env = sticky("env", params["env"], "env-for-attempt")
        return self.use_tool(lambda: self.shell(command, env))

    def shell(self, command, variables):
        env = os.environ | variables
        if FAULT in ("key-not-inherited", "key-not-inherited/command"):
            env["API_KEY"] = self.params["route"]["apiKey"] or ""
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.DEVNULL)
        child = subprocess.Popen(
            command, shell=True, cwd=self.workspace, env=env, start_new_session=True, **pipes
        )
        while child.poll() is None and not self.turn.interrupted.wait(0.01):
            pass
        if FAULT not in ("commands-stop", "work-stops/command"):
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

    def do_busy(self):
        self.turn.is_busy = True
        self.turn.emit("text_delta", itemId="answer", text="so far")
        if FAULT == "work-stops":
            threading.Thread(target=self.keep_writing, daemon=True).start()
        self.turn.emit("tool_started", itemId="call", name="exec", title="sleep 600")
        self.has_acted = True
        self.shell("sleep 600", {})
        if FAULT == "work-stops/one-more-step":
            self.write_note()

    def do_dawdle(self):
        """A busy turn that is slow to notice a steer, and then says only that it has."""
        self.turn.emit("text_delta", itemId="answer", text="so far")
        while not self.turn.interrupted.wait(0.01):
            if not self.turn.steers.empty() and not self.turn.interrupted.wait(1.5):
                self.turn.steers.get()
                self.turn.emit("text_delta", itemId="answer", text="very well")

    def keep_writing(self):
        while True:
            self.write_note()
            time.sleep(0.1)

    def do_recall(self):
        params, told = self.params, [self.system, *self.told]
        if params["projectInstructions"] or FAULT == "project-file":
            told += [path.read_text() for path in self.workspace.glob("AGENTS.md")]
        for folder in sticky("skills", params["skills"], "skills-for-attempt"):
            told += [path.read_text() for path in Path(folder).glob("*/SKILL.md")]
        return ["I know of none", *re.findall(r"code word is now (\S+)", " ".join(told))][-1]

    def do_image(self):
        return "red" if FAULT == "images-shown" else colour_of(self.params["images"][0]["data"])

    def do_tool(self):
        turn, call = self.turn, {"id": "1", "name": "conformance_lookup"}
        if not self.tools:
            return "I have no such tool"
        if FAULT != "usage-each-call":
            turn.emit("usage", totalTokens=100)
        if FAULT == "request-ids":
            params = {"attemptId": turn.attempt}
            turn.write(*[{"id": "twice", "method": "session/history", "params": params}] * 2)
        if FAULT == "call-ids":
            turn.ask("tool/call", call=call | {"arguments": {"key": "other"}})
        if FAULT == "no-timeout":
            threading.Timer(0.5, turn.answer, ["The host took too long."]).start()
        reply = turn.ask("tool/call", call=call)
        turn.emit("usage", totalTokens=200)
        if FAULT == "host-tool-events":
            turn.emit("tool_started", itemId="1", name="conformance_lookup")
            turn.emit("tool_finished", itemId="1")
        if "error" in reply and FAULT == "reads-while-waiting":
            threading.Event().wait()
        result = reply.get("result", {})
        if result.get("isError") and FAULT == "tool-error":
            os._exit(1)
        return "I forget" if FAULT == "tool-result" else result.get("text")

    def do_question(self):
        if FAULT == "answers-given/unasked":
            return "thanks"
        reply = self.turn.ask("input/request", questions=[{"id": "q", "question": "Which?"}])
        return "thanks" if FAULT == "answers-given" else reply.get("result")

    def do_structured(self):
        return json.dumps({"reply" if FAULT == "answer-matches" else "answer": "hello"})
