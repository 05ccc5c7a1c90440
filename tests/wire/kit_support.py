"""What the tests of the conformance kit share."""

import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from msgspec.structs import replace

from harness_protocol import Route
from harness_protocol.conformance import Scenarios
from wire.support import HERE

# A loaded machine may be slow to start a program.
PLAIN = Scenarios(request_timeout_seconds=30)
# Only keys that the first release had, since scenario files of that time must find the faults too.
FIRST_SCENARIOS = replace(
    PLAIN,
    busy="busy",
    tool="tool",
    native_tool="native",
    write="write",
    approval="approval",
    question="question",
    structured="structured",
    recall="recall",
    image="image",
)
SCENARIOS = replace(FIRST_SCENARIOS, command="run {command}", instructed="recall")


def broken(fault):
    return [sys.executable, "-S", HERE / "broken.py", fault]


def named(report, status):
    return [check.name for check in report.checks if check.status == status]


class _Sink(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def model_route():
    """A route to a server that takes any request, which broken.py then calls as its model."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Sink) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield Route(provider="acme", model="acme-large", base_url=url, api_key="sk-made-up-key")
        finally:
            server.shutdown()
