"""All that the loop does outside this process: its HTTP requests and its native tools.

A recording holds each as a request from the host, followed by what came of it:

    {"id": 1, "method": "http", "params": {"replyId": ..., "path": ..., "body": ...}}
    {"method": "http/head", "params": {"id": 1, "status": 200, "headers": ...}}
    {"method": "http/data", "params": {"id": 1, "text": ...}}
    {"id": 1, "result": null}

The other requests are `tool/approval` and `tool/run`, whose output comes as `tool/output`.
"""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from harness_embedded._tools._native import ToolRunner

if TYPE_CHECKING:
    import httpx2

Send = Callable[[], Awaitable["httpx2.Response"]]


class Outside(ToolRunner):
    """Does these things for one attempt. Its subclasses record them, or replay them.

    `reply_id` is the id that the loop has made up for the reply to its next HTTP request.
    """

    reply_id = ""

    async def send(self, request: "httpx2.Request", send: Send) -> "httpx2.Response":
        """The response, with its body still to be read. Only `send` uses the network."""
        return await send()
