"""A real MCP server: on stdio, or with the argument `http` or `sse` on a port that it prints.

A second argument is the descriptor of a socket to listen on.
"""

import os
import signal
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("shop")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="photo.take")
def photo() -> Image:
    return Image(data=b"pixels", format="png")


@server.tool()
def refuse() -> str:
    raise ToolError("out of stock")


@server.tool()
def whoami() -> str:
    return f"{os.getpid()} {os.environ.get('SHOP')} {os.environ.get('OPENAI_API_KEY')}"


@server.tool()
def crash() -> str:
    print("disk on fire", file=sys.stderr, flush=True)
    os._exit(3)


@server.tool()
def freeze() -> str:
    os.kill(os.getpid(), signal.SIGSTOP)
    return "thawed"


@server.tool()
async def grow(context: Context) -> list[int]:
    server.add_tool(lambda: "new", name="fresh")
    await context.notify_tools_changed()
    return [1, 2]


@server.tool()
async def grow_and_announce(context: Context) -> None:
    """Tell a client that connected with `initialize`, which has no subscriptions."""
    server.add_tool(lambda: "new", name="fresh")
    await context.session.send_tool_list_changed()


def serve_http(app):
    async def guarded(scope, receive, send):
        if scope["type"] == "http":
            assert (b"x-team", b"blue") in scope["headers"]
        await app(scope, receive, send)

    if sys.argv[2:]:
        listener = socket.socket(fileno=int(sys.argv[2]))
    else:
        listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([listener])


if sys.argv[1:]:
    serve_http(server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app())
else:
    print("A banner that is no message.", flush=True)
    server.run()
