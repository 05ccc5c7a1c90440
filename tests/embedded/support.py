import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio

from harness_host import Host, events, tool
from processes import is_running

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


def statuses(finished):
    return [event.status for event in finished]


async def wait_gone(process):
    with anyio.fail_after(5):
        while is_running(process):
            await anyio.sleep(0.02)


def notices(seen):
    return [notice.message for notice in only(events.Notice, seen)]


@tool
async def double(n: int) -> int:
    return 2 * n


def refusal(message, status=400, **fields):
    return status, {"error": {"message": message, **fields}}


def chunk(finish=None, **delta):
    """An event of Chat Completions."""
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def doubling(arguments, **fields):
    return {"function": {"name": "double", "arguments": arguments}, **fields}


def item(**fields):
    """An event of Responses."""
    return {"type": "response.output_item.done", "item": fields}


def said(text, **fields):
    return item(type="message", content=[{"type": "output_text", "text": text}], **fields)


def blocks(*content, stop="end_turn", **details):
    """A whole reply of Messages."""
    starts = [
        {"type": "content_block_start", "index": index, "content_block": block}
        for index, block in enumerate(content)
    ]
    ending = {"type": "message_delta", "delta": {"stop_reason": stop, "stop_details": details}}
    return [*starts, ending, {"type": "message_stop"}]


COMPLETED = {"type": "response.completed"}
ANSWERS = {
    "openai-completions": [chunk("stop", content="ok"), "[DONE]"],
    "openai-responses": [said("ok"), COMPLETED],
    "anthropic-messages": blocks({"type": "text", "text": "ok"}),
}


def _event(event):
    if isinstance(event, bytes):
        return event
    return f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


@contextmanager
def canned(*replies, api="openai-completions", model="m1", retries=0, **provider):
    """A server that sends each reply as written: a list of events, or (status, body, headers).

    An event is JSON data, a text or bytes. The headers are optional.
    """
    waiting, bodies = list(replies), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            bodies.append({**body, "path": self.path, "cookie": self.headers["cookie"]})
            reply = waiting.pop(0)
            status, content, *extra = reply if isinstance(reply, tuple) else (200, reply)
            is_stream = status == 200 and isinstance(content, list)
            kind = "text/event-stream" if is_stream else "application/json"
            self.send_response(status)
            for name, value in {"content-type": kind, **dict(*extra)}.items():
                self.send_header(name, value)
            self.end_headers()
            data = b"".join(map(_event, content)) if is_stream else json.dumps(content).encode()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        provider |= {"baseUrl": f"http://127.0.0.1:{server.server_port}/v1", "api": api}
        try:
            yield (
                {
                    "models": {"providers": {"local": provider}},
                    "agents": {"defaults": {"model": f"local/{model}"}},
                    "plugins": {"entries": {"embedded": {"config": {"maxRetries": retries}}}},
                },
                bodies,
            )
        finally:
            server.shutdown()
