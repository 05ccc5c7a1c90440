"""An editor for tests, which runs the real `harness-host acp` and keeps the whole wire."""

import itertools
import json
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio
import pytest

import programs
from acp_agents.schema import checked_against_schema, validator
from harness_host import Host

PATIENCE = 60
FORMS = {"elicitation": {"form": {}}}
NOTICES = {"session": {"notices": {}}}


def check_wire(wire):
    """Validate each message against the official schema, and return the names of their types.

    `wire` has `{"from": "host" or "editor", "message": ...}` for each. It needs `make natives`.
    """
    for message in (entry["message"] for entry in wire):
        assert message["jsonrpc"] == "2.0"
        assert len(message.keys() & {"method", "result", "error"}) == 1
        if "error" in message:
            validator("Error", strict=True).validate(message["error"])
    return checked_against_schema(wire, strict=True)


class Refused(Exception):
    """An error response."""

    def __init__(self, code, message, data=None):
        super().__init__(message)
        self.code, self.message, self.kind = code, message, (data or {}).get("kind")


class Call(Future):
    """A request of the editor. `result()` waits for its response."""

    def result(self, timeout=PATIENCE):
        return super().result(timeout)


def text(words):
    return {"type": "text", "text": words}


def chosen(request, kind):
    """The reply to a request for permission that picks its option of this kind."""
    (option,) = (option for option in request["params"]["options"] if option["kind"] == kind)
    return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}


class Editor:
    """The client's end of one process. Set `permits` to an option's kind to answer at once."""

    def __init__(self, process, cwd):
        self.process, self.cwd, self.permits = process, str(cwd), None
        self.wire, self.received = [], []
        self.reads = threading.Event()
        self.reads.set()
        self._ids, self._calls, self._taken = itertools.count(), {}, set()
        self._changed, self._writing = threading.Condition(), threading.Lock()
        self._is_over = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def write(self, *lines):
        """Send lines in one write, and leave them out of the wire that is validated."""
        with self._writing:
            self.process.stdin.write("".join(f"{line}\n" for line in lines).encode())
            self.process.stdin.flush()

    def send(self, *messages, valid=True):
        messages = [{"jsonrpc": "2.0", **message} for message in messages]
        self.wire += [{"from": "editor", "message": each} for each in messages if valid]
        self.write(*map(json.dumps, messages))

    def start(self, method, *, valid=True, then=(), **params):
        """Send a request, with the messages of `then` in the same write, and return its `Call`."""
        call = Call()
        call.id = next(self._ids)
        self._calls[call.id] = call
        self.send({"id": call.id, "method": method, "params": params}, *then, valid=valid)
        return call

    def request(self, method, **params):
        return self.start(method, **params).result()

    def notify(self, method, **params):
        self.send({"method": method, "params": params})

    def reply(self, request, result):
        self.send({"id": request["id"], "result": result})

    def new(self, *servers, cwd=None):
        """Open a new session, and return its id."""
        made = self.request("session/new", cwd=str(cwd or self.cwd), mcpServers=list(servers))
        return made["sessionId"]

    def reopen(self, session, method="session/load", *servers):
        return self.request(method, sessionId=session, cwd=self.cwd, mcpServers=list(servers))

    def begin(self, session, *blocks, **options):
        """Send a prompt of texts and blocks, and return its `Call`."""
        prompt = [text(block) if isinstance(block, str) else block for block in blocks]
        return self.start("session/prompt", sessionId=session, prompt=prompt, **options)

    def prompt(self, session, *blocks):
        """Run a turn, and return its stop reason."""
        return self.begin(session, *blocks).result()["stopReason"]

    def choose(self, session, option, value):
        """Set a config option, and return the values of them all."""
        method = "session/set_config_option"
        return values(self.request(method, sessionId=session, configId=option, value=value))

    def updates(self, kind=None, session=None):
        """The updates so far, of one kind and session or of all."""
        sent = [m["params"] for m in self.received if m.get("method") == "session/update"]
        updates = [each["update"] for each in sent if session in (None, each["sessionId"])]
        return [update for update in updates if kind in (None, update["sessionUpdate"])]

    def said(self, session=None, kind="agent_message_chunk"):
        return "".join(update["content"].get("text", "") for update in self.updates(kind, session))

    def until(self, find):
        """Wait until `find()` gives something, looking after each message, and return that."""
        with self._changed:
            self._changed.wait_for(lambda: find() or self._is_over, PATIENCE)
            found = find()
            assert found, f"it never came; the last messages: {self.received[-3:]}"
            return found

    def next(self, method):
        """The agent's next request or notification with this method."""

        def untaken():
            sent = (m for m in self.received if m.get("method") == method)
            return next((message for message in sent if id(message) not in self._taken), None)

        self._taken.add(id(message := self.until(untaken)))
        return message

    def close(self):
        """End the agent's input, and return its exit status."""
        self.reads.set()
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        status = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return status

    def _read(self):
        # An agent that ends while we are not reading can leave its last line unfinished.
        while self.reads.wait() and (line := self.process.stdout.readline()).endswith(b"\n"):
            try:
                message = json.loads(line)
            except ValueError:
                message = {"jsonrpc": line}  # `editor` fails for this.
            with self._changed:
                self.wire.append({"from": "host", "message": message})
                self.received.append(message)
                self._changed.notify_all()
            if message.get("method") == "session/request_permission" and self.permits:
                self.reply(message, chosen(message, self.permits))
            elif "method" not in message and (call := self._calls.pop(message.get("id"), None)):
                if "error" in message:
                    call.set_exception(Refused(**message["error"]))
                else:
                    call.set_result(message["result"])
        with self._changed:
            self._is_over = True
            self._changed.notify_all()
        for call in list(self._calls.values()):
            call.set_exception(EOFError("the agent has ended"))


def values(setup):
    return {option["id"]: option["currentValue"] for option in setup["configOptions"]}


@contextmanager
def editor(config, *flags, cwd=None, capabilities=None, greets=True, checks=True):
    """An `Editor` that has sent `initialize`. As the block ends, the wire is validated.

    `cwd` is that of its sessions, by default the `workspace` fixture's. Only a test that is not
    marked `natives` may go without the `checks`, since it has no schema.
    """
    home = Path.home()
    (path := home / "config.json").write_text(json.dumps(config))
    (workspace := Path(cwd or home / "workspace")).mkdir(exist_ok=True)
    command, pipe = [programs.HARNESS_HOST, "acp", "--config", path, *flags], subprocess.PIPE
    with (
        open(home / "stderr.txt", "ab") as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, cwd=home) as process,
    ):
        client = Editor(process, workspace)
        try:
            if greets:
                client.greeting = client.request(
                    "initialize", protocolVersion=1, clientCapabilities=capabilities or {}
                )
            yield client
            client.close()
        finally:
            process.kill()
            client.reads.set()
    assert "Traceback" not in (logged := (home / "stderr.txt").read_text()), logged
    assert {message["jsonrpc"] for message in client.received} <= {"2.0"}
    if checks:
        check_wire(client.wire)


def asker_config():
    """A config whose model `acme/m1` runs on asker.py, which knows only the access `read-only`."""
    command = [sys.executable, str(Path(__file__).with_name("asker.py"))]
    return {
        "agents": {"defaults": {"model": "acme/m1"}},
        "harnesses": {"asker": {"kind": "stdio", "command": command, "providers": ["acme"]}},
    }


def refusal(call, *args, **params):
    """The error that a request gets."""
    with pytest.raises(Refused) as caught:
        call(*args, **params)
    return caught.value


def on_host(work):
    """Await `work(host)` on a host of this process, which shares the editor's store."""

    async def main():
        async with Host(Path.home() / "config.json") as host:
            return await work(host)

    return anyio.run(main)
