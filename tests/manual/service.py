"""A web app under uvicorn, and a client that knows the routes of examples/support_service.py."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx2


class Service:
    """One uvicorn process of the support service, and a client of it."""

    def __init__(self, process, http):
        self.process, self.http = process, http

    def post(self, text, key):
        headers = {"Idempotency-Key": key}
        return self.http.post("/customers/acme/messages", json={"text": text}, headers=headers)

    def read(self, turn, *, after=0, until="turn_ended"):
        seen = []
        with self.http.stream("GET", f"/turns/{turn}/events", params={"after": after}) as response:
            for line in response.iter_lines():
                seen.append(json.loads(line))
                if seen[-1]["type"] == until:
                    break
        return seen

    def approve(self, id):
        return self.http.post(f"/approvals/{id}", json={"approved": True})


@contextmanager
def service(app, folder, workspace):
    """The socket is ours, so a request waits in its backlog until uvicorn has started."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [sys.executable, "-B", "-m", "uvicorn", app, "--app-dir", folder, "--fd", str(fd)]
        command += ["--timeout-graceful-shutdown", "1"]
        process = subprocess.Popen(command, cwd=workspace, pass_fds=[fd])
    with process, httpx2.Client(base_url=url, timeout=60) as http:
        try:
            yield Service(process, http)
        finally:
            process.kill()
