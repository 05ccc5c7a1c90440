"""The scripted model's HTTP server."""

import json
import socket
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from harness_host.testing._reply import Reply
from harness_host.testing._request import Json, ModelRequest


class Server(ThreadingTCPServer):
    """The scripted model's HTTP server, on a loopback port.

    `answer` gives the reply to a request, or None if the request does not ask a model for one.
    """

    daemon_threads = allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, answer: Callable[[ModelRequest], Reply | None], port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.answer = answer
        self._stopping = False

    def serve(self) -> None:
        while not self._stopping:
            self.handle_request()

    def stop(self) -> None:
        """Make `serve` return now; `shutdown` would wait for the next poll."""
        self._stopping = True
        socket.create_connection(self.socket.getsockname()).close()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # Clients hang up when they are interrupted.
            super().handle()

    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        try:
            body = json.loads(self.rfile.read(int(headers.get("content-length", 0))) or "{}")
        except ValueError as error:
            self._send(400, {"error": {"message": f"the body is not JSON: {error}"}})
            return
        if not isinstance(body, dict):
            self._send(400, {"error": {"message": "the body is not a JSON object"}})
            return
        request = ModelRequest(self.path, headers, body)
        if reply := self.server.answer(request):
            self._play(reply, request.streams)
        elif "count_tokens" in self.path or ":countTokens" in self.path:
            self._send(200, {"input_tokens": 100, "totalTokens": 100})
        else:
            # On 426 a WebSocket client falls back to HTTP at once.
            status = 426 if "upgrade" in headers else 404
            self._send(status, {"error": {"message": f"nothing is served at {self.path}"}})

    do_GET = do_HEAD = do_POST

    def _play(self, reply: Reply, streams: bool) -> None:
        if streams and not reply.refusal:
            self._stream(reply)
            return
        for _ in reply.events():
            pass
        if failure := reply.refusal:
            delay = failure.retry_after
            text = f"{delay:g}" if isinstance(delay, int | float) else delay
            headers = {} if text is None else {"retry-after": text}
            self._send(failure.status, reply.dialect.error(failure), headers)
        elif reply.is_cut:
            self.close_connection = True
        else:
            self._send(200, reply.dialect.whole())

    def _stream(self, reply: Reply) -> None:
        headers = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        self._start(200, {**headers, "openai-model": reply.model})
        for event in reply.events():
            name = (
                f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            )
            data = event if isinstance(event, str) else json.dumps(event)
            self._chunk(f"{name}data: {data}\n\n".encode())
        if not reply.is_cut:
            self._chunk(b"")

    def _chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def _send(self, status: int, body: Json, headers: dict[str, str] | None = None) -> None:
        data = json.dumps(body).encode()
        framing = {"content-type": "application/json", "content-length": str(len(data))}
        self._start(status, {**framing, **(headers or {})})
        if self.command != "HEAD":
            self.wfile.write(data)

    def _start(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {**headers, "connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass
