import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio

from harness_host import Host

APIS = ["openai-responses", "openai-completions", "anthropic-messages"]
PNG = b"\x89PNG\r\n\x1a\n" + bytes(16)


def configured(model, api="openai-responses", *, provider=(), agent=(), limits=(), **top):
    config = model.config("embedded", api=api)
    config["models"]["providers"]["local"].update(provider)
    config["agents"]["defaults"].update(agent)
    return {**config, "plugins": {"entries": {"embedded": {"config": dict(limits)}}}, **top}


async def streamed(source, prompt="Hello", **options):
    """The events and the result of one turn of a host or a session."""
    async with source.stream(prompt, **options) as turn:
        seen = [event async for event in turn]
    return seen, turn.result


async def run_once(config, prompt="Hello", **options):
    async with Host(config) as host:
        return await streamed(host, prompt, **options)


def only(kind, seen):
    return [event for event in seen if isinstance(event, kind)]


async def wait_gone(process):
    with anyio.fail_after(5):
        while process.is_running() and process.status() != "zombie":
            await anyio.sleep(0.02)


@contextmanager
def canned(*replies, api="openai-completions"):
    """A server that sends each reply as written: a list of events, or (status, body)."""
    waiting, bodies = list(replies), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            bodies.append({**body, "path": self.path})
            reply = waiting.pop(0)
            if isinstance(reply, tuple):
                status, kind, text = reply[0], "application/json", json.dumps(reply[1])
            else:
                status, kind = 200, "text/event-stream"
                lines = (e if isinstance(e, str) else json.dumps(e) for e in reply)
                text = "".join(f"data: {line}\n\n" for line in lines)
            self.send_response(status)
            self.send_header("content-type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        provider = {"baseUrl": f"http://127.0.0.1:{server.server_port}/v1", "api": api}
        try:
            yield (
                {
                    "models": {"providers": {"local": provider}},
                    "agents": {"defaults": {"model": "local/m1"}},
                    "plugins": {"entries": {"embedded": {"config": {"maxRetries": 0}}}},
                },
                bodies,
            )
        finally:
            server.shutdown()
