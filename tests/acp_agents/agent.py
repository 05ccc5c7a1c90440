"""A small ACP agent, written from the specification: `python agent.py FOLDER`.

FOLDER/traits.json says what it can do. Each prompt plays the next list of steps in
FOLDER/turns.json, and every message goes to FOLDER/wire.jsonl.
"""

import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])
TRAITS = json.loads((FOLDER / "traits.json").read_text())
LOCK = threading.Lock()


class Refusal(Exception):
    pass


def log(sender, message):
    with (FOLDER / "wire.jsonl").open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), "from": sender, "message": message}) + "\n")


def send(**message):
    message = {"jsonrpc": "2.0", **message}
    with LOCK:
        log("agent", message)
        print(json.dumps(message), flush=True)


class Agent:
    def __init__(self):
        self.ids = itertools.count()
        self.answers = queue.Queue()
        self.cancelled = threading.Event()
        self.chosen = {"model": "m1", "thought_level": "medium", "mode": TRAITS.get("mode")}
        self.steered, self.mode_set = threading.Event(), threading.Event()
        self.mcp = None

    def read(self):
        line = sys.stdin.readline()
        if not line:
            time.sleep(600 if TRAITS.get("lingers") else 0)
            os._exit(0)
        message = json.loads(line)
        with LOCK:
            log("host", message)
        method = message.get("method")
        if method is None:
            self.answers.put(message)
        elif method == "session/cancel":
            self.cancelled.set()
        elif method == "session/prompt":
            self.cancelled.clear()
            if TRAITS.get("serial"):
                self.prompt(message)
            else:
                threading.Thread(target=self.prompt, args=(message,)).start()
        elif handler := getattr(self, "on_" + method.rpartition("/")[2], None):
            try:
                send(id=message["id"], result=handler(message["params"]))
            except Refusal as refusal:
                send(id=message["id"], error={"code": refusal.args[0], "message": "refused"})
        elif not TRAITS.get("ignoresUnknown"):
            send(id=message["id"], error={"code": -32601, "message": "Method not found"})

    def on_initialize(self, params):
        if "greeting" in TRAITS:
            return TRAITS["greeting"]
        info = {"name": TRAITS.get("name", "scripted"), "version": TRAITS.get("version", "1.2.3")}
        return {
            "protocolVersion": TRAITS.get("protocol", 1),
            "agentCapabilities": TRAITS.get("can", {}),
            "_meta": {"steering": {"supported": "steers" in TRAITS}},
            **({"agentInfo": info} if info["version"] else {}),
        }

    def on_new(self, params):
        time.sleep(TRAITS.get("secondsToOpen", 0))
        if TRAITS.get("loggedOut"):
            raise Refusal(-32000)
        self.session = os.urandom(4).hex()
        (FOLDER / f"{self.session}.session").touch()
        return {"sessionId": self.session, **self.open(params)}

    def on_resume(self, params):
        self.session = params["sessionId"]
        if not (FOLDER / f"{self.session}.session").exists():
            raise Refusal(-32603)
        return {} if TRAITS.get("forgetsChoices") else self.open(params)

    def on_load(self, params):
        setup = self.on_resume(params)
        if "replays" in TRAITS:
            self.update({"sessionUpdate": "user_message_chunk", "content": text("hi")})
        replayed = text(TRAITS.get("replays", "REPLAYED"))
        self.update({"sessionUpdate": "agent_message_chunk", "content": replayed})
        self.update({"sessionUpdate": "tool_call", "toolCallId": "old", "title": "REPLAYED"})
        return setup

    def on_set_config_option(self, params):
        if params["configId"] == "mode":
            self.on_set_mode({"modeId": params["value"]})
        elif not TRAITS.get("keepsModel"):
            self.chosen[params["configId"]] = params["value"]
        return {"configOptions": self.options()}

    def on_set_mode(self, params):
        if TRAITS.get("refusesMode"):
            raise Refusal(-32602)
        if not TRAITS.get("keepsMode"):
            self.chosen["mode"] = params["modeId"]
        self.mode_set.set()
        return {}

    def on_delete(self, params):
        if (FOLDER / "undeletable").exists():
            raise Refusal(-32603)
        try:
            (FOLDER / f"{params['sessionId']}.session").unlink()
        except FileNotFoundError:
            raise Refusal(-32002) from None
        return {}

    def on_steering(self, params):
        outcome = TRAITS["steers"].pop(0)
        if outcome == "injected":
            self.steered.set()
        return {"outcome": outcome}

    def on_set_model(self, params):
        return {}

    def open(self, params):
        for server in params["mcpServers"]:
            env = {variable["name"]: variable["value"] for variable in server["env"]}
            command = [server["command"], *server["args"]]
            self.mcp = subprocess.Popen(command, env=env, stdin=-1, stdout=-1, text=True, bufsize=1)
            self.call_mcp("initialize", {"protocolVersion": "2025-06-18"})
            self.call_mcp("tools/list", {})
        if TRAITS.get("legacyModes"):
            listed = [{"id": name, "name": name} for name in TRAITS["modes"]]
            return {"modes": {"currentModeId": self.chosen["mode"], "availableModes": listed}}
        if TRAITS.get("models") == "legacy":
            listed = [{"modelId": name, "name": name} for name in ("m1", "m2")]
            return {"models": {"currentModelId": "m1", "availableModels": listed}}
        has_options = TRAITS.get("models") or TRAITS.get("modes")
        return {"configOptions": self.options()} if has_options else TRAITS.get("setup", {})

    def options(self):
        def values(*names):
            return [{"value": name, "name": name} for name in names]

        group = {"group": "g", "name": "g", "options": values("m1", "m2", "a/m3", "a/m4", "b/m4")}
        offers = {"model": [group], "thought_level": values("none", "medium", "high", "max")}
        if "modes" in TRAITS:
            offers["mode"] = values(*TRAITS["modes"])
        return [
            {"id": id, "name": id, "category": id, "type": "select"}
            | {"currentValue": self.chosen[id], "options": options}
            for id, options in offers.items()
        ]

    def prompt(self, request):
        self.prompt_id = request["id"]
        turns = json.loads((FOLDER / "turns.json").read_text())
        (FOLDER / "turns.json").write_text(json.dumps(turns[1:]))
        chunk = {"sessionUpdate": "agent_message_chunk", "content": text("ok")}
        steps = turns[0] if turns else [["update", chunk]]
        if not any(step[0] == "reply" for step in steps):
            steps.append(["reply", {"result": {"stopReason": "end_turn"}}])
        for name, *arguments in steps:
            getattr(self, name)(*arguments)

    def update(self, update, session=None):
        send(
            method="session/update", params={"sessionId": session or self.session, "update": update}
        )

    def odd_update(self, update, odd):
        """An update with the JSON text `odd` in place of each "ODD"."""
        params = {"sessionId": self.session, "update": update}
        self.noise(json.dumps({"method": "session/update", "params": params}).replace('"ODD"', odd))

    def reply(self, body):
        send(id=self.prompt_id, **body)

    def request(self, method, params):
        id = f"ask-{next(self.ids)}" if TRAITS.get("stringIds") else next(self.ids)
        send(id=id, method=method, params={"sessionId": self.session, **params})
        while TRAITS.get("serial") and self.answers.empty():
            self.read()
        assert self.answers.get()["id"] == id

    def request_later(self, params):
        """Ask for permission, and go on without the answer."""
        params = {"sessionId": self.session, **params}
        send(id=next(self.ids), method="session/request_permission", params=params)

    def call_mcp(self, method, params):
        message = {"jsonrpc": "2.0", "id": next(self.ids), "method": method, "params": params}
        print(json.dumps(message), file=self.mcp.stdin)
        log("mcp", json.loads(self.mcp.stdout.readline()))

    def say_mode(self):
        self.update({"sessionUpdate": "agent_message_chunk", "content": text(self.chosen["mode"])})

    def take_mode(self, mode):
        self.chosen["mode"] = mode
        self.mode_set.clear()
        self.update({"sessionUpdate": "current_mode_update", "currentModeId": mode})

    def wait_mode(self):
        self.mode_set.wait()

    def wait_file(self, name):
        while not (FOLDER / name).exists():
            time.sleep(0.01)

    def wait_steer(self):
        self.steered.wait()

    def wait_cancel(self):
        self.cancelled.wait()

    def sleep(self, seconds):
        time.sleep(seconds)

    def noise(self, line):
        print(line, flush=True)

    def flood(self, mebibytes):
        self.noise("x" * (mebibytes << 20))

    def freeze(self):
        signal.raise_signal(signal.SIGSTOP)

    def crash(self, words):
        print(words, file=sys.stderr, flush=True)
        os._exit(3)


def text(words):
    return {"type": "text", "text": words}


if __name__ == "__main__":
    agent = Agent()
    while True:
        agent.read()
