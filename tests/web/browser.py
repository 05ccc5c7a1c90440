"""Headless Chromium, driven over its DevTools pipe, and a connection to it that can be cut."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

from servers import free_port

_FLAGS = [
    *("--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-dev-shm-usage"),
    *("--no-first-run", "--disable-background-networking", "--disable-component-update"),
    "--no-sandbox",  # It cannot have one as root.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Page:
    def __init__(self, process):
        self._process, self._unread, self._id, self._events = process, b"", 0, []
        self._session = {}
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", **target, flatten=True)
        self._call("Page.enable")
        self._call("Page.setLifecycleEventsEnabled", enabled=True)

    def open(self, url):
        loaded = {"name": "load", "loaderId": self._call("Page.navigate", url=url)["loaderId"]}
        while not any(loaded.items() <= event.items() for event in self._events):
            self._receive()

    def run(self, script):
        """The value of some JavaScript. A promise is awaited."""
        ran = self._call(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in ran, ran
        return ran["result"].get("value")

    def wait_until(self, condition):
        self.run(
            f"""new Promise((resolve, reject) => {{
                setInterval(() => ({condition}) && resolve(), 20);
                setTimeout(() => reject(document.body.innerText), 60000);
            }})"""
        )

    def _call(self, method, **params):
        self._id += 1
        request = {"id": self._id, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != self._id:
            pass
        assert "result" in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read(65536)
            assert more, "Chromium has exited"
            self._unread += more
        data, _, self._unread = self._unread.partition(b"\0")
        self._events.append((message := json.loads(data)).get("params", {}))
        return message


@contextmanager
def chromium(profile):
    assert shutil.which("chromium"), "chromium is missing: install your system's package"
    # It takes commands on descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >&2', "sh", *_FLAGS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    profile.mkdir()
    command.append(f"--user-data-dir={profile}")
    env = {**os.environ, "TMPDIR": str(profile)}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as process:
        try:
            yield Page(process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Relay:
    """Passes connections on to a port while it listens. `sent` has all that clients have sent."""

    def __init__(self, port):
        self._port, self._connections, self.sent = port, [], b""
        # Bound by its number, so that the port stays ours while we refuse connections.
        self._listener = socket.create_server(("127.0.0.1", free_port()))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        self.listen()
        return self

    def __exit__(self, *_):
        self.refuse()
        self.cut()
        for each in (self._listener, *self._connections):
            each.close()

    def listen(self):
        self._listener.listen()
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def refuse(self):
        _shut(self._listener)
        self._accepting.join()

    def cut(self):
        for connection in list(self._connections):
            _shut(connection)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._port))
                self._connections += [client, server]
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target, is_request):
        with suppress(OSError):
            while data := source.recv(65536):
                if is_request:
                    self.sent += data
                target.sendall(data)
        _shut(target)


def _shut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
