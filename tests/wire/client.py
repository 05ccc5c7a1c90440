"""A client of `harness-host serve` that checks each message against the published schema."""

import itertools
import json
import subprocess
from contextlib import suppress

from harness_protocol.conformance._validation import schema_problem
from programs import HARNESS_HOST


class Client:
    def __init__(self, config_path):
        argv = [HARNESS_HOST, "serve", "--config", config_path]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(argv, **pipes)
        self.unread, self.sent, self.received = [], [], []
        self._ids, self._methods = itertools.count(1), {}

    def close(self):
        self.process.kill()
        with suppress(BrokenPipeError), self.process:
            pass

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def send(self, **message):
        self.sent.append(message := {"jsonrpc": "2.0", **message})
        self.write(json.dumps(message).encode() + b"\n")

    def post(self, method, **params):
        self._methods[id := next(self._ids)] = method
        self.send(id=id, method=method, params=params)
        return id

    def take(self, wanted):
        """The first message that is wanted, whether it has come yet or not."""
        for n, message in enumerate(self.unread):
            if wanted(message):
                return self.unread.pop(n)
        while not wanted(message := self._read()):
            self.unread.append(message)
        return message

    def response(self, id):
        return self.take(lambda message: "method" not in message and message["id"] == id)

    def request(self, method):
        return self.take(lambda message: message.get("method") == method)

    def event(self, id, type):
        return self.take(lambda message: _event_of(message, id).get("type") == type)

    def events(self, id):
        return [event for message in self.unread if (event := _event_of(message, id))]

    def log(self, id):
        """The `(seq, event)` pairs that a `turn/events` request has brought."""
        told = (message["params"] for message in self.unread if _event_of(message, id))
        return [(params["seq"], params["event"]) for params in told]

    def call(self, method, **params):
        return self.response(self.post(method, **params))["result"]

    def refusal(self, method, **params):
        return self.response(self.post(method, **params))["error"]

    def initialize(self, **params):
        return self.call("initialize", protocolVersions=[1], **params)

    def _read(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read().decode()
        self.received.append(message := json.loads(line))
        reply_to = self._methods.get(message.get("id"))
        assert schema_problem(message, reply_to=reply_to, file="serve-1.json") is None
        return message


def _event_of(message, id):
    is_event = message.get("method") == "turn/event" and message["params"]["requestId"] == id
    return message["params"]["event"] if is_event else {}
