"""A bare client, so that the fake is tested without the adapter, and a watch on processes."""

import itertools
import json
import subprocess
import time

from processes import is_running

ANSWER = {
    "decision": "accept",
    "success": True,
    "contentItems": [{"type": "inputText", "text": "shipped"}],
    "answers": {"q": {"answers": ["A"]}},
    "action": "accept",
}
TOOL = {"name": "lookup", "description": "Look up.", "inputSchema": {"type": "object"}}


def text(words):
    return [{"type": "text", "text": words}]


class Client:
    """Keeps all that it hears in `heard`, and gives `answer` to every request."""

    def __init__(self, command, *, answer=ANSWER):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.answer = answer
        self.heard = []
        self.asked = {}
        self._ids = itertools.count(100)
        self.greeting = self.request(
            "initialize",
            clientInfo={"name": "test", "version": "9.8.7"},
            capabilities={"experimentalApi": True},
        )["result"]

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.__exit__(*exc_info)

    def _write(self, message):
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()

    def until(self, wanted, since=0):
        for message in self.heard[since:]:
            if wanted(message):
                return message
        for line in self.process.stdout:
            message = json.loads(line)
            self.heard.append(message)
            if "method" in message and "id" in message:
                self._write({"id": message["id"], "result": self.answer})
            if wanted(message):
                return message
        raise EOFError

    def send(self, method, **params):
        number = next(self._ids)
        self.asked[number] = method
        self._write({"id": number, "method": method, "params": params})
        return number

    def request(self, method, **params):
        number = self.send(method, **params)
        return self.until(lambda message: message.get("id") == number and "method" not in message)

    def thread(self, **params):
        return self.request("thread/start", **params)["result"]["thread"]["id"]

    def start(self, thread, prompt="hi"):
        return self.request("turn/start", threadId=thread, input=text(prompt))["result"]["turn"][
            "id"
        ]

    def ended(self, turn):
        def is_end(message):
            return (
                message.get("method") == "turn/completed"
                and message["params"]["turn"]["id"] == turn
            )

        return self.until(is_end)["params"]["turn"]

    def turn(self, thread, prompt="hi"):
        return self.ended(self.start(thread, prompt))

    def notified(self, method):
        return [message["params"] for message in self.heard if message.get("method") == method]

    def items(self, kind):
        items = [params["item"] for params in self.notified("item/completed")]
        return [item for item in items if item["type"] == kind]


def survivors(processes, within=2):
    """Those that still run after that many seconds. Only a parent can wait for an exit."""
    deadline = time.monotonic() + within
    while (left := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return left
