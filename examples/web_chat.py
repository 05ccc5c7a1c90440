"""A chat page whose answers survive a lost connection or a restart of its server.

    harness-host worker &
    uvicorn web_chat:app --timeout-graceful-shutdown 5

An `EventSource` cannot send a header, so a cookie says who is calling. Here every visitor gets one.
Put your own login in its place, or anyone who can reach the page can spend your tokens.
"""

import hashlib
import secrets
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.routing import Mount, Route

from harness_host import Host, http

PAGE = """<!doctype html>
<title>Chat</title>
<pre></pre>
<form><input name="text" autofocus></form>
<script>
const show = (text) => document.querySelector("pre").append(text);
document.forms[0].onsubmit = async (submit) => {
  submit.preventDefault();
  const response = await fetch("/agent/v1/turns", {
    method: "POST",
    headers: {"Content-Type": "application/json"},
    body: JSON.stringify({session: "PREFIX" + "chat", prompt: submit.target.text.value}),
  });
  const {id, error} = await response.json();
  if (error) return show(`${error.message}\\n`);
  // It reconnects by itself, and stops when the server says that nothing follows the end.
  new EventSource(`/agent/v1/turns/${id}/events`).onmessage = (message) => {
    const event = JSON.parse(message.data);
    if (event.type === "message") show(`${event.text}\\n`);
    if (event.type === "turn_ended") show(`[${event.result.status}]\\n`);
  };
};
</script>"""


def prefix_of(visitor: str) -> str:
    return f"{hashlib.sha256(visitor.encode()).hexdigest()}:"


def authorize(request: Request) -> str | None:
    return prefix_of(visitor) if (visitor := request.cookies.get("visitor")) else None


async def page(request: Request) -> HTMLResponse:
    visitor = request.cookies.get("visitor") or secrets.token_hex()
    response = HTMLResponse(PAGE.replace("PREFIX", prefix_of(visitor)))
    response.set_cookie("visitor", visitor, httponly=True)
    return response


@asynccontextmanager
async def lifespan(app: Starlette):
    async with host:
        yield


host = Host()
routes = [Route("/", page), Mount("/agent", http.app(host, authorize=authorize))]
app = Starlette(routes=routes, lifespan=lifespan)
