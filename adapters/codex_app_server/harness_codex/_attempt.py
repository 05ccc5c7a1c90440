"""One attempt as a Codex turn: started, watched, steered and, if need be, stopped."""

from contextlib import suppress

import anyio
import msgspec
from msgspec import Raw

from harness_codex import _wire
from harness_codex._connection import CodexConnection
from harness_codex._params import text_input
from harness_codex._permissions import Permissions
from harness_codex._threads import Thread
from harness_codex._translator import Translator
from harness_protocol import Attempt, AttemptResult, HostError, HostLink, ToolCall, ToolResult
from harness_protocol.deadlines import NATIVE_STOP_SECONDS
from harness_protocol.errors import InputError, OverloadedError, ProtocolError, StalledError
from harness_protocol.transport import RpcError, decode

_STOP_TICK_SECONDS = 0.25
# Codex marks a thread idle just before it reports the end of the turn.
_END_GRACE_SECONDS = 0.1


class CodexAttempt:
    """Runs one turn on a loaded thread.

    `turn_id` is Codex's id for the turn, once we have learnt it. After `run`, `stopped` says
    whether we are certain that Codex has finished with the turn.
    """

    def __init__(
        self, connection: CodexConnection, thread: Thread, attempt: Attempt, host: HostLink
    ) -> None:
        self._connection, self._thread, self._host = connection, thread, host
        self.emit = host.emit
        self.translator = Translator(
            host.emit,
            access=attempt.access,
            hooked=connection.guard.hooked,
            total=thread.total,
            total_comes_first=thread.resumed and thread.total is None and not connection.is_modern,
        )
        self.permissions = Permissions(
            attempt, host, self.translator, hooked=connection.guard.hooked
        )
        self.turn_id: str | None = None
        self.heard_at = anyio.current_time()
        self.stopped = False
        self._early: list[tuple[str, str, Raw]] = []
        self._begun = False
        self._settled = anyio.Event()
        self._changed: anyio.Event | None = None

    async def run(self, method: str, params: _wire.Json) -> AttemptResult:
        """Send the request that starts the turn, and wait for its result."""
        connection, thread = self._connection, self._thread
        connection.check()
        connection.listeners[thread.id] = self
        if connection.warnings.pending:
            connection.warnings.deliver()
        # The request has its own task. If we are cancelled, its reply still tells us which turn
        # to interrupt.
        connection.tasks.spawn(self._start, method, {**params, "threadId": thread.id})
        try:
            await connection.wait_alive(self._settled, self._probe, lambda: self.heard_at)
        finally:
            try:
                if not self.stopped:
                    with anyio.move_on_after(NATIVE_STOP_SECONDS, shield=True):
                        await self._stop()
            finally:
                connection.streaming.pop(thread.id, None)
                del connection.listeners[thread.id]
                thread.last_turn = self.turn_id
                thread.total = self.translator.total
        assert self.translator.result is not None
        return self.translator.result

    async def steer(self, text: str) -> bool:
        while not (self._begun or self._settled.is_set()):
            await self._wait_change()
        if self._settled.is_set():
            return False
        params = {
            "threadId": self._thread.id,
            "expectedTurnId": self.turn_id,
            "input": text_input(text),
        }
        try:
            await self._connection.call("turn/steer", params, Raw)
        except RpcError:
            return False
        return True

    async def wait_turn_id(self) -> str | None:
        """Wait for Codex's id of the turn. None if the turn ends without one."""
        while self.turn_id is None and not self._settled.is_set():
            await self._wait_change()
        return self.turn_id

    def hear(self, method: str, turn_id: str | None, params: Raw) -> None:
        """Take a notification about the thread. It may be about an earlier turn.

        Until we know our own turn's id we cannot tell, so such notifications are kept for later.
        """
        self.heard_at = self._connection.read_at
        if self.turn_id is None and turn_id is not None:
            if method != "turn/started" or turn_id == self._thread.last_turn:
                self._early.append((method, turn_id, params))
                return
            self._learn_turn_id(turn_id)
        if turn_id in (None, self.turn_id):
            self._begun |= turn_id is not None
            self.translator.feed(method, params)
            self._update()
        elif method == "thread/tokenUsage/updated":
            report = msgspec.json.decode(params, type=_wire.UsageReport)
            self.translator.total = report.token_usage.total

    async def serve(self, method: str, params: Raw) -> object:
        """Answer a request that Codex makes during this turn."""
        self.heard_at = self._connection.read_at
        if method == "item/tool/call":
            request = decode(params, _wire.ToolRequest, what=f"Codex's request {method}")
            return await self._call_tool(request)
        return await self.permissions.serve(method, params)

    def lose(self, failure: HostError) -> None:
        """Hear that the child is gone."""
        self.stopped = True
        self.translator.fail(failure)
        self._update()

    async def _call_tool(self, request: _wire.ToolRequest) -> _wire.Json:
        if isinstance(request.arguments, dict | None):
            call = ToolCall(request.call_id, request.tool, request.arguments or {})
            result = await self._host.call_tool(call)
        else:
            result = ToolResult("Error: the arguments must be a JSON object.", is_error=True)
        content = [{"type": "inputText", "text": result.text}]
        content += [
            {"type": "inputImage", "imageUrl": m.data_url} for m in result.media if m.is_image
        ]
        return {"success": not result.is_error, "contentItems": content}

    async def _start(self, method: str, params: _wire.Json) -> None:
        try:
            reply = await self._connection.call(method, params, _wire.Address)
        except (RpcError, OverloadedError, InputError) as error:
            if self.turn_id is None:
                self.stopped = True
                self.translator.fail(_refusal(error), replay_safe=True)
        except HostError as error:
            if self.turn_id is None:  # The turn may still begin, so it is not `stopped`.
                self.translator.fail(error)
        else:
            is_running = self._connection.listeners.get(self._thread.id) is self
            if self.turn_id is None and reply.turn and is_running:
                self._learn_turn_id(reply.turn.id)
        self._update()

    def _learn_turn_id(self, id: str) -> None:
        self.turn_id = id
        if not self._settled.is_set():
            self._connection.streaming[self._thread.id] = self
        early, self._early = self._early, []
        for message in early:
            self.hear(*message)

    def _update(self) -> None:
        self.stopped |= self.translator.ended
        if self.translator.result is not None and not self._settled.is_set():
            self._connection.streaming.pop(self._thread.id, None)
            self._settled.set()
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    async def _wait_change(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    async def _probe(self) -> None:
        """Ask Codex about a silent turn. If its thread is idle, we have missed the turn's end."""
        begun, ids = self._begun, {"threadId": self._thread.id}
        reply = await self._connection.request("thread/read", ids, _wire.ThreadReply, lane="urgent")
        if (
            self.turn_id is None
            or reply.thread.status is None
            or reply.thread.status.type == "active"
        ):
            return
        await anyio.sleep(_END_GRACE_SECONDS)
        stored = await self._stored_state()
        if not self.stopped and (begun or stored):
            self.translator.recover(stored)
            self._update()

    async def _stored_state(self) -> _wire.TurnState | None:
        params = {"threadId": self._thread.id, "limit": 1}
        with suppress(ProtocolError):  # An ephemeral thread stores no turns.
            page = await self._connection.call("thread/turns/list", params, _wire.TurnPage)
            for turn in page.data:
                if turn.id == self.turn_id and turn.status != "inProgress":
                    return turn
        return None

    async def _stop(self) -> None:
        """Interrupt the turn and its subagents, then kill the commands that this leaves running."""
        # Nobody reads this failure. It only keeps the translator from emitting anything more.
        self.translator.fail(StalledError("the turn was stopped"))
        self._update()
        async with anyio.create_task_group() as group:
            for subagent in self._thread.subagents:
                group.start_soon(self._stop_subagent, subagent)
            while not self.stopped:
                await self._interrupt()
                if not self.stopped:
                    with anyio.move_on_after(_STOP_TICK_SECONDS), suppress(HostError):
                        await self._probe()
            await self._kill_commands(self._thread.id)

    async def _interrupt(self) -> None:
        """Try to interrupt the turn, for one tick.

        Codex refuses if the turn has yet to begin, and may never reply if it has just ended.
        """
        with anyio.move_on_after(_STOP_TICK_SECONDS):
            while self.turn_id is None and not self.stopped:
                await self._wait_change()
            while not self.stopped:
                params = {"threadId": self._thread.id, "turnId": self.turn_id}
                with suppress(HostError):
                    await self._connection.request("turn/interrupt", params, Raw, lane="urgent")
                    break
                await anyio.sleep(_STOP_TICK_SECONDS / 10)
            while not self.stopped:
                await self._wait_change()

    async def _stop_subagent(self, thread_id: str) -> None:
        if turn_id := self._connection.other_turns.get(thread_id):
            params = {"threadId": thread_id, "turnId": turn_id}
            with anyio.move_on_after(_STOP_TICK_SECONDS), suppress(HostError):
                await self._connection.request("turn/interrupt", params, Raw, lane="urgent")
        await self._kill_commands(thread_id)

    async def _kill_commands(self, thread_id: str) -> None:
        method = "thread/backgroundTerminals/clean"
        with suppress(HostError):
            await self._connection.request(method, {"threadId": thread_id}, Raw, lane="urgent")


def _refusal(error: HostError) -> HostError:
    if isinstance(error, RpcError) and isinstance(error.data, dict):
        return InputError(error.message) if "input_error_code" in error.data else error
    return error
