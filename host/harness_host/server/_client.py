"""The client as one turn sees it: a reader of events, and a source of tools and answers."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from harness_host import ApprovalRequest, InputRequest, TurnContext
from harness_host.server import _messages as wire
from harness_host.tools._sendable import sendable
from harness_protocol import Approval, Record, Tool, ToolResult
from harness_protocol.errors import ProtocolError
from harness_protocol.events import AnyEvent, Notice, ToolFinished
from harness_protocol.stdio.endpoint import Endpoint
from harness_protocol.stdio.messages import ApprovalResult
from harness_protocol.transport import Notices, RequestId

T = TypeVar("T")


class Client:
    """One turn's link to the JSON-RPC client, for its events, tool calls, approvals and questions.

    `id` is the id of the request that began the turn. Every message about the turn carries it.
    Warnings about what the client sent before the turn follow the turn's first event.
    """

    def __init__(self, peer: Endpoint, id: RequestId) -> None:
        self._peer, self._id, self._warnings = peer, id, peer.take_warnings()
        self._notices = Notices(
            lambda notice: peer.notify("turn/event", wire.EventParams(id, notice))
        )

    async def tell(self, event: AnyEvent) -> None:
        """Send an event, and wait until it has been written to the client's pipe.

        If the client reads slowly, the turn goes on meanwhile, and its stream merges deltas.
        """
        try:
            self._peer.notify("turn/event", wire.EventParams(self._id, event))
        except ProtocolError:
            if not isinstance(event, ToolFinished):
                raise
            # The result does not fit in a line. The transcript has all of it.
            sent = sendable(ToolResult(event.output, event.media))
            event = replace(event, output=sent.text, media=sent.media)
            self._peer.notify("turn/event", wire.EventParams(self._id, event))
        if self._warnings:
            for message in self._warnings:
                self._warn(message)
            self._warnings = ()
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
        reply = await self._request("approval/request", params, ApprovalResult)
        return reply.approved

    async def ask(self, request: InputRequest) -> str | Mapping[str, Any]:
        params = wire.InputParams(self._id, request.id, request.questions, request.prompt)
        reply = await self._request("input/request", params, wire.InputResult)
        ids = [question.id for question in request.questions]
        for id in () if isinstance(reply.answers, str) else reply.answers:
            if id not in ids:
                self._warn(
                    f"the reply of {self._peer.name} to input/request has the unknown field "
                    f"`answers.{id:.100}` (the questions are {', '.join(ids)}), which is ignored"
                )
        return reply.answers

    async def _call(self, name: str, arguments: dict[str, Any], turn: TurnContext) -> ToolResult:
        params = wire.ToolParams(self._id, wire.Call(name, arguments))
        warnings: list[str] = []
        result = await self._peer.call(
            "tool/call", params, ToolResult, lane="waiting", warn=warnings.append
        )
        for message in warnings:
            self._warn(message)
        if warnings and not (result.text or result.media):
            # The model would otherwise take it that the tool found nothing.
            return replace(result, text=f"The tool ran, but its reply has no text: {warnings[0]}.")
        return result

    async def _request(self, method: str, params: Record, result: type[T]) -> T:
        return await self._peer.call(method, params, result, lane="waiting", warn=self._warn)

    def _warn(self, message: str) -> None:
        self._peer.log_once(message)
        self._notices.give(Notice(message))
