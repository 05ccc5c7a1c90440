"""One native turn: started, watched, steered and, if need be, stopped."""

from contextlib import suppress

import anyio
import msgspec
from msgspec import Raw

from harness_codex import _wire
from harness_codex._params import text_input
from harness_codex._requests import Requests
from harness_codex._server import AppServer
from harness_codex._threads import Thread
from harness_codex._translator import Translator
from harness_protocol import Attempt, AttemptResult, HostError, HostLink
from harness_protocol.errors import InputError, OverloadedError, ProtocolError, StalledError
from harness_protocol.transport import RpcError

STOP_SECONDS = 3.0
_STOP_TICK_SECONDS = 0.25
# Codex marks a thread idle just before it reports the end of the turn.
_END_GRACE_SECONDS = 0.1


class Turn:
    """After `run`, `stopped` says whether Codex is certainly done with it."""

    def __init__(self, server: AppServer, thread: Thread, attempt: Attempt, host: HostLink) -> None:
        self._server, self._thread = server, thread
        self.emit = host.emit
        self.translator = Translator(
            host.emit,
            access=attempt.access,
            hooked=server.guard.hooked,
            total=thread.total,
            total_comes_first=thread.resumed and thread.total is None and not server.is_modern,
        )
        self.requests = Requests(attempt, host, self.translator, hooked=server.guard.hooked)
        self.id: str | None = None
        self.heard_at = anyio.current_time()
        self.stopped = False
        self._early: list[tuple[str, str, Raw]] = []
        self._begun = False
        self._settled = anyio.Event()
        self._changed: anyio.Event | None = None

    async def run(self, method: str, params: _wire.Json) -> AttemptResult:
        """Send the request that starts the turn, and wait for its result."""
        server, thread = self._server, self._thread
        server.check()
        thread.turn = self
        if server.unheard:
            self.translator.notice(server.unheard)
            server.unheard = None
        # On its own task, so that an interrupted turn still learns the id to interrupt.
        server.tasks.spawn(self._start, method, {**params, "threadId": thread.id})
        try:
            await server.wait_alive(self._settled, self._probe, lambda: self.heard_at)
        finally:
            try:
                if not self.stopped:
                    with anyio.move_on_after(STOP_SECONDS, shield=True):
                        await self._stop()
            finally:
                server.turns.pop(thread.id, None)
                thread.turn, thread.last_turn = None, self.id
                thread.total = self.translator.total
        assert self.translator.result is not None
        return self.translator.result

    async def steer(self, text: str) -> bool:
        while not (self._begun or self._settled.is_set()):
            await self._wait_change()
        if self._settled.is_set():
            return False
        params = {"threadId": self._thread.id, "expectedTurnId": self.id, "input": text_input(text)}
        try:
            await self._server.call("turn/steer", params, Raw)
        except RpcError:
            return False
        return True

    async def wait_id(self) -> str | None:
        """None if the turn ends without one."""
        while self.id is None and not self._settled.is_set():
            await self._wait_change()
        return self.id

    def hear(self, method: str, turn_id: str | None, params: Raw) -> None:
        """Take a notification about the thread. It may be about an earlier turn."""
        self.heard_at = self._server.read_at
        if self.id is None and turn_id is not None:
            if method != "turn/started" or turn_id == self._thread.last_turn:
                self._early.append((method, turn_id, params))
                return
            self._name(turn_id)
        if turn_id in (None, self.id):
            self._begun |= turn_id is not None
            self.translator.feed(method, params)
            self._update()
        elif method == "thread/tokenUsage/updated":
            report = msgspec.json.decode(params, type=_wire.UsageReport)
            self.translator.total = report.token_usage.total

    async def serve(self, method: str, params: Raw) -> object:
        self.heard_at = self._server.read_at
        return await self.requests.serve(method, params)

    def lose(self, failure: HostError) -> None:
        """Hear that the child is gone."""
        self.stopped = True
        self.translator.fail(failure)
        self._update()

    async def _start(self, method: str, params: _wire.Json) -> None:
        try:
            reply = await self._server.call(method, params, _wire.Address)
        except (RpcError, OverloadedError, InputError) as error:
            if self.id is None:
                self.stopped = True
                self.translator.fail(_refusal(error), replay_safe=True)
        except HostError as error:
            if self.id is None:  # It may yet begin.
                self.translator.fail(error)
        else:
            if self.id is None and reply.turn and self._thread.turn is self:
                self._name(reply.turn.id)
        self._update()

    def _name(self, id: str) -> None:
        self.id = id
        if not self._settled.is_set():
            self._server.turns[self._thread.id] = self
        early, self._early = self._early, []
        for message in early:
            self.hear(*message)

    def _update(self) -> None:
        self.stopped |= self.translator.ended
        if self.translator.result is not None and not self._settled.is_set():
            self._server.turns.pop(self._thread.id, None)
            self._settled.set()
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    async def _wait_change(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    async def _probe(self) -> None:
        """Any reply shows that the child lives. An idle thread shows that the turn is over."""
        begun, ids = self._begun, {"threadId": self._thread.id}
        reply = await self._server.request("thread/read", ids, _wire.ThreadReply, lane="urgent")
        if self.id is None or reply.thread.status is None or reply.thread.status.type == "active":
            return
        await anyio.sleep(_END_GRACE_SECONDS)
        stored = await self._stored_state()
        if not self.stopped and (begun or stored):
            self.translator.recover(stored)
            self._update()

    async def _stored_state(self) -> _wire.TurnState | None:
        params = {"threadId": self._thread.id, "limit": 1}
        with suppress(ProtocolError):  # An ephemeral thread stores none.
            page = await self._server.call("thread/turns/list", params, _wire.TurnPage)
            for turn in page.data:
                if turn.id == self.id and turn.status != "inProgress":
                    return turn
        return None

    async def _stop(self) -> None:
        """Interrupt the turn and its subagents, then kill the commands that this leaves running."""
        # Whoever stops the turn has the result already; this one only silences the translator.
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
        """Try for one tick. Codex refuses if the turn has yet to begin, and after its end may
        never reply."""
        with anyio.move_on_after(_STOP_TICK_SECONDS):
            while self.id is None and not self.stopped:
                await self._wait_change()
            while not self.stopped:
                params = {"threadId": self._thread.id, "turnId": self.id}
                with suppress(HostError):
                    await self._server.request("turn/interrupt", params, Raw, lane="urgent")
                    break
                await anyio.sleep(_STOP_TICK_SECONDS / 10)
            while not self.stopped:
                await self._wait_change()

    async def _stop_subagent(self, thread_id: str) -> None:
        if turn_id := self._server.other_turns.get(thread_id):
            params = {"threadId": thread_id, "turnId": turn_id}
            with anyio.move_on_after(_STOP_TICK_SECONDS), suppress(HostError):
                await self._server.request("turn/interrupt", params, Raw, lane="urgent")
        await self._kill_commands(thread_id)

    async def _kill_commands(self, thread_id: str) -> None:
        method = "thread/backgroundTerminals/clean"
        with suppress(HostError):
            await self._server.request(method, {"threadId": thread_id}, Raw, lane="urgent")


def _refusal(error: HostError) -> HostError:
    if isinstance(error, RpcError) and isinstance(error.data, dict):
        return InputError(error.message) if "input_error_code" in error.data else error
    return error
