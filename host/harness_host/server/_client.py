"""The client as a turn sees it: a reader of events, and a source of tools, answers and keys."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import anyio
import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from harness_host import DEFER, ApprovalRequest, InputRequest, Options, TurnContext
from harness_host._handlers import Credentials, Decision, Defer
from harness_host.server import _messages as wire
from harness_host.server._queries import decision
from harness_host.tools._pipeline import running_call_id
from harness_host.tools._sendable import sendable
from harness_protocol import Approval, Record, Tool, ToolResult
from harness_protocol.errors import AuthError, HostError, ProtocolError
from harness_protocol.events import AnyEvent, Notice, ToolFinished
from harness_protocol.stdio.endpoint import Endpoint
from harness_protocol.transport import Notices, RequestId

T = TypeVar("T")
_OfTurn = ApprovalRequest | InputRequest | TurnContext
_Warn = Callable[[str], None]


class Client:
    """One turn's link to the JSON-RPC client, for its events, tool calls, approvals and questions.

    `id` is the id of the request that began the turn. Every message about the turn carries it.
    `warnings` are about what the client sent before the turn, and follow the turn's first event.
    """

    def __init__(self, peer: Endpoint, id: RequestId, warnings: Iterable[str] = ()) -> None:
        self._peer, self._id, self._warnings = peer, id, warnings
        self._notices = Notices(
            lambda notice: peer.notify("turn/event", wire.EventParams(id, notice))
        )

    async def tell(self, event: AnyEvent, seq: int | UnsetType = UNSET) -> None:
        """Send an event, and wait until it has been written to the client's pipe.

        If the client reads slowly, the turn goes on meanwhile, and its stream merges deltas.
        """
        try:
            self._peer.notify("turn/event", wire.EventParams(self._id, event, seq))
        except ProtocolError:
            if not isinstance(event, ToolFinished):
                raise
            # The result does not fit in a line. The transcript has all of it.
            sent = sendable(ToolResult(event.output, event.media))
            event = replace(event, output=sent.text, media=sent.media)
            self._peer.notify("turn/event", wire.EventParams(self._id, event, seq))
        if self._warnings:
            for message in self._warnings:
                self._warn(message)
            self._warnings = ()
        await self._peer.pipe.drain()

    def handlers(self, hello: wire.InitializeParams, more: Sequence[wire.ClientTool]) -> Options:
        """The options that lead to the client. `more` tools replace those of the same names."""
        replaced = {tool.name for tool in more}
        shared = (tool for tool in hello.tools if tool.name not in replaced)
        options: Options = {
            "tools": self._tools((*shared, *more)),
            "credentials": self.credentials(hello),
        }
        if hello.approvals:
            options["approve"] = DEFER if hello.approvals == "defer" else self._approve
        if hello.questions:
            options["ask"] = DEFER if hello.questions == "defer" else self._ask
        return options

    def credentials(self, hello: wire.InitializeParams) -> Credentials | None:
        """The `credentials` option, if the client said that it gives each turn's key."""
        return self._key if hello.credentials else None

    def _tools(self, declared: Iterable[wire.ClientTool]) -> list[Tool]:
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

    async def _approve(self, request: ApprovalRequest) -> Decision:
        approval = msgspec.convert(request.to_dict(), Approval)
        params = wire.ApprovalParams(**self._origin(request), id=request.id, approval=approval)
        reply = await self._request("approval/request", params, wire.ApprovalResult, self._warn)
        return DEFER if reply.approved is None else decision(reply.approved)

    async def _ask(self, request: InputRequest) -> str | Mapping[str, Any] | Defer:
        params = wire.InputParams(
            **self._origin(request),
            id=request.id,
            questions=request.questions,
            prompt=request.prompt,
        )
        reply = await self._request("input/request", params, wire.InputResult, self._warn)
        if reply.answers is None:
            return DEFER
        ids = [question.id for question in request.questions]
        for id in () if isinstance(reply.answers, str) else reply.answers:
            if id not in ids:
                self._warn(
                    f"the reply of {self._peer.name} to input/request has the unknown field "
                    f"`answers.{id:.100}` (the questions are {', '.join(ids)}), which is ignored"
                )
        return reply.answers

    async def _key(self, turn: TurnContext) -> str | None:
        params = wire.CredentialsParams(**self._origin(turn), turn=turn)
        try:
            reply = await self._request(
                "credentials/request", params, wire.CredentialsResult, self._warn
            )
        except HostError as error:
            raise AuthError(f"the client gave no API key for this turn: {error.message}") from None
        return reply.api_key

    async def _call(self, name: str, arguments: dict[str, Any], turn: TurnContext) -> ToolResult:
        call = wire.Call(running_call_id.get(), name, arguments)
        params = wire.ToolParams(**self._origin(turn), call=call)
        warnings: list[str] = []
        result = await self._request("tool/call", params, ToolResult, warnings.append)
        for message in warnings:
            self._warn(message)
        if warnings and not (result.text or result.media):
            # The model would otherwise take it that the tool found nothing.
            return replace(result, text=f"The tool ran, but its reply has no text: {warnings[0]}.")
        return result

    def _origin(self, about: _OfTurn) -> dict[str, Any]:
        return {"request_id": self._id}

    async def _request(self, method: str, params: Record, result: type[T], warn: _Warn) -> T:
        return await self._peer.call(method, params, result, lane="waiting", warn=warn)

    def _warn(self, message: str) -> None:
        self._peer.log_once(message)
        self._notices.give(Notice(message))


class WorkerClient(Client):
    """The link that all the turns of one `worker/run` share, so its requests name their turns."""

    def _origin(self, about: _OfTurn) -> dict[str, Any]:
        return super()._origin(about) | {"turn_id": about.turn_id, "session": about.session}

    async def _request(self, method: str, params: Record, result: type[T], warn: _Warn) -> T:
        try:
            return await super()._request(method, params, result, warn)
        except HostError:
            if self._peer.failure is not None:
                # An error would count as a denial. The host is about to close, which leaves the
                # request open for the next worker.
                await anyio.sleep_forever()
            raise
