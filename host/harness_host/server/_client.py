"""The client as one turn sees it: a reader of events, and a source of tools and answers."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import msgspec

from harness_host import ApprovalRequest, InputRequest, TurnContext
from harness_host.server import _messages as wire
from harness_protocol import Approval, Tool, ToolResult
from harness_protocol.events import AnyEvent
from harness_protocol.stdio.messages import ApprovalResult
from harness_protocol.transport import Peer, RequestId


class Client:
    """One turn's link to the JSON-RPC client, for its events, tool calls, approvals and questions.

    `id` is the id of the request that began the turn. Every message about the turn carries it.
    """

    def __init__(self, peer: Peer, id: RequestId) -> None:
        self._peer, self._id = peer, id

    async def tell(self, event: AnyEvent) -> None:
        """Send an event, and wait until it has been written to the client's pipe.

        If the client reads slowly, the turn goes on meanwhile, and its stream merges deltas.
        """
        self._peer.notify("turn/event", wire.EventParams(self._id, event))
        await self._peer.pipe.drain()

    def tools(self, declared: Iterable[wire.ClientTool]) -> list[Tool]:
        return [
            Tool(
                name=tool.name,
                description=tool.description,
                input_schema=tool.input_schema or {"type": "object", "properties": {}},
                run=partial(self._call, tool.name),
                timeout=tool.timeout,
                needs_approval=tool.needs_approval,
                replay_safe=tool.replay_safe,
            )
            for tool in declared
        ]

    async def approve(self, request: ApprovalRequest) -> bool:
        approval = msgspec.convert(request.to_dict(), Approval)
        params = wire.ApprovalParams(self._id, request.id, approval)
        reply = await self._peer.request("approval/request", params, ApprovalResult, lane="waiting")
        return reply.approved

    async def ask(self, request: InputRequest) -> str | Mapping[str, Any]:
        params = wire.InputParams(self._id, request.id, request.questions, request.prompt)
        reply = await self._peer.request("input/request", params, wire.InputResult, lane="waiting")
        return reply.answers

    async def _call(self, name: str, arguments: dict[str, Any], turn: TurnContext) -> ToolResult:
        params = wire.ToolParams(self._id, wire.Call(name, arguments))
        return await self._peer.request("tool/call", params, ToolResult, lane="waiting")
