"""The real `harness-host serve --http`, in a process of its own."""

import os
import subprocess
from contextlib import contextmanager

import httpx2

from cli.support import PATIENCE, next_of
from programs import HARNESS_HOST

TOKEN = "made-up-http-token"
AUTHORIZATION = f"Bearer {TOKEN}"


class Server(subprocess.Popen):
    """`ready` is its first report, and `next_of` reads the others. `api` is a client of it."""

    def submit(self, prompt="hi", session="s"):
        response = self.api.post("/v1/turns", json={"session": session, "prompt": prompt})
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def events_url(self, turn):
        return f"{self.url}/v1/turns/{turn}/events"

    def exit_code(self):
        """Wait for the exit. `log` then has the stderr, in which there must be no traceback."""
        self.log = self.communicate(timeout=PATIENCE)[1].decode()
        assert "Traceback" not in self.log, self.log
        assert TOKEN not in self.log
        return self.returncode


@contextmanager
def server(*flags, address="127.0.0.1:0", env=None, before=()):
    """A server that is ready, and is killed as the block ends. `before` is a command to run it."""
    command = [*before, HARNESS_HOST, "serve", "--http", address, "--json", *map(str, flags)]
    env = {**os.environ, "HARNESS_HOST_TOKEN": TOKEN, **(env or {})}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with Server(command, env=env, cwd=os.environ["HOME"], **pipes) as process:
        try:
            process.ready = next_of(process, "ready")
            process.url = process.ready["url"]
            process.port = int(process.url.rpartition(":")[2])
            headers = {"Authorization": AUTHORIZATION}
            options = {"headers": headers, "timeout": PATIENCE, "verify": False}
            with httpx2.Client(base_url=process.url, **options) as process.api:
                yield process
        finally:
            process.kill()
