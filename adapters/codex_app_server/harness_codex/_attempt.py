"""One attempt as a Codex turn: started, watched, steered and, if need be, stopped."""

from collections.abc import Callable
from contextlib import suppress
from itertools import chain

import anyio
import msgspec
from msgspec import Raw

from harness_codex import _wire
from harness_codex._connection import CodexConnection
from harness_codex._deltas import text_emitter
from harness_codex._host_tools import HostTools
from harness_codex._late import LateNews
from harness_codex._model_calls import ModelCalls
from harness_codex._params import text_input
from harness_codex._permissions import Permissions
from harness_codex._retries import Delay, Retries
from harness_codex._rollout import are_scripts_over, read_commands, size_of
from harness_codex._routes import is_official
from harness_codex._subagents import Subagents
from harness_codex._threads import Thread
from harness_codex._translator import Translator
from harness_protocol import (
    Attempt,
    AttemptResult,
    HostError,
    HostLink,
    Waits,
)
from harness_protocol.deadlines import NATIVE_STOP_SECONDS
from harness_protocol.errors import (
    AbortedError,
    InputError,
    OverloadedError,
    ProtocolError,
    StalledError,
)
from harness_protocol.events import ToolFinished
from harness_protocol.transport import RpcError, decode

_FIRST_STOP_PAUSE_SECONDS, _LONGEST_STOP_PAUSE_SECONDS = 0.25, 4.0
# Codex marks a thread idle just before it reports the end of the turn.
_END_GRACE_SECONDS = 0.1
_LATE_END_SECONDS = 1.0
_IN_THE_BACKGROUND = "still running in the background when the turn ended"


class CodexAttempt:
    """Runs one turn on a loaded thread. `LateNews` can make that several of Codex's turns.

    `turn_id` is Codex's id for the turn, once we have learnt it. `quiet` is set once we are certain
    that Codex has finished with the turn and its subagents. If Codex is too slow to say so, that
    comes after `run` has returned, and a task goes on stopping the turn until then.
    `has_neighbours` says whether the child has turns that are not being stopped.

    With `keeps_commands`, a turn that completes may leave commands running, such as a dev server.
    `ended_cleanly` says that it `may_have_used_tools`, and that only such commands are left of it.
    """

    def __init__(
        self,
        connection: CodexConnection,
        thread: Thread,
        attempt: Attempt,
        host: HostLink,
        has_neighbours: Callable[[], bool],
        *,
        keeps_commands: bool,
    ) -> None:
        self._has_neighbours, self._keeps_commands = has_neighbours, keeps_commands
        self._start_in_file = size_of(thread.path)
        self._is_one_off = attempt.session is None
        self.may_have_used_tools = self.ended_cleanly = False
        self._connection, self._thread = connection, thread
        self.emit, self.emit_text = host.emit, text_emitter(host)
        self.translator = Translator(
            host.emit,
            access=attempt.access,
            hooked=connection.guard.hooked,
            has_scripts=connection.is_modern,
            # An older Codex counts tokens in a race with its tools, so its calls blur together.
            calls=ModelCalls(host.emit) if attempt.traced and connection.is_modern else None,
            change_of_model=_change_of_model(attempt),
            doubts_images=not is_official(attempt.route),
            total=thread.total,
            total_comes_first=thread.resumed and thread.total is None and not connection.is_modern,
            earlier_commands=thread.commands,
        )
        missed = (media for entry in attempt.missed for media in entry.media if media.is_image)
        self.translator.has_new_images = any(chain(attempt.images, missed))
        self._late = late = LateNews(
            host,
            self.translator,
            connection.tasks,
            steer=self.steer,
            on_change=self._update,
            wait_change=self._wait_change,
        )
        self.translator.must_go_on = lambda: bool(late.waits or late.is_due)
        self.permissions = Permissions(
            attempt, thread.id, host, self.translator, late, hooked=connection.guard.hooked
        )
        self._retries = Retries(self.translator, connection.tasks, self._update)
        self._host_tools = HostTools(
            connection, thread.id, attempt.tools, host, self.translator, late
        )
        self._params: _wire.Json = {}
        self.subagents = Subagents(connection, thread, self.translator)
        self.turn_id: str | None = None
        self.heard_at = anyio.current_time()
        self.quiet = anyio.Event()
        self._stopped = False
        self._early: list[tuple[str, str, Raw]] = []
        self._begun = False
        self._has_other_calls = False  # Whether any call but a command was open at the result.
        self._steers = 0
        self._caught_up_at: float | None = None  # When Codex had read past our first interrupt.
        self._settled = anyio.Event()
        self._changed: anyio.Event | None = None

    async def run(self, method: str, params: _wire.Json, place: object) -> AttemptResult:
        """Send the request that starts the turn, and wait for its result.

        `place` is the one that the caller has taken among the connection's `turn_starts`.
        """
        connection, thread = self._connection, self._thread
        connection.listeners[thread.id] = self
        # The request has its own task, so that we hear its reply even if we are cancelled.
        self._params = {**params, "threadId": thread.id}
        connection.tasks.spawn(self._start, method, self._params, place)
        try:
            if connection.warnings.pending:
                connection.warnings.deliver()
            await connection.wait_alive(self._settled, self._probe, lambda: self.heard_at)
        finally:
            await self._end()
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
        self._steers += 1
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
        if turn_id is None or turn_id in self.permissions.turn_ids:
            self.heard_at = self._connection.read_at  # An earlier turn's command may print on.
        if turn_id != self.turn_id and turn_id in self.permissions.turn_ids:
            self.translator.feed_tool(method, params)  # A script of our earlier Codex turn goes on.
            self._update()
            return
        if self.turn_id is None and turn_id is not None:
            if method != "turn/started" or turn_id == self._thread.last_turn:
                self._early.append((method, turn_id, params))
                return
            self._learn_turn_id(turn_id)
        if turn_id in (None, self.turn_id):
            self._begun |= turn_id is not None
            if self.translator.result is None:
                self._feed(method, params)
            else:
                self.translator.feed_late(method, params)
            self._update()
        elif method == "thread/tokenUsage/updated":
            report = msgspec.json.decode(params, type=_wire.UsageReport)
            self.translator.total = report.token_usage.total

    def hear_delay(self, delay: Delay) -> None:
        """Take a line of the child's log, which may be about any turn."""
        if self.turn_id is None:
            self._connection.tasks.spawn(self._hear_early_delay, delay)
        elif delay.turn_id == self.turn_id:
            self._retries.hear_delay(delay)

    async def serve(self, method: str, params: Raw) -> object:
        """Answer a request that Codex makes during this turn."""
        self.heard_at = self._connection.read_at
        if method == "item/tool/call":
            request = decode(params, _wire.ToolRequest, what=f"Codex's request {method}")
            return await self._host_tools.serve(request)
        return await self.permissions.serve(method, params)

    def lose(self, failure: HostError) -> None:
        """Hear that the child is gone."""
        self._stopped = True
        self.translator.fail(failure)
        self._update()

    def _feed(self, method: str, params: Raw) -> None:
        seen, retrying = self.translator, self.translator.retrying
        seen.feed(method, params)
        if seen.retrying is not None and seen.retrying is not retrying:
            self._retries.hear_notification(seen.retrying)
        while seen.questions:
            self._late.ask(seen.questions.pop(0))

    async def _hear_early_delay(self, delay: Delay) -> None:
        if await self.wait_turn_id():
            self.hear_delay(delay)

    async def _go_on(self) -> None:
        """Start a further Codex turn, in which the model hears what it did not wait for."""
        connection, (items, text) = self._connection, self._late.take()
        try:
            if items:
                params = {"threadId": self._thread.id, "items": items}
                await connection.call("thread/inject_items", params, Raw)
            place = await connection.turn_starts.enter()
        except HostError as error:
            self.translator.fail(error)
            self._update()
            return
        if self._settled.is_set():
            connection.turn_starts.leave(place)
            return
        self._late.waits -= 1
        self._thread.ends += 1
        self._steers += bool(text)
        self.turn_id, self._begun, self._stopped = None, False, False
        self.translator.reopen()
        await self._start(
            "turn/start", self._params | {"input": text_input(text) if text else []}, place
        )

    async def _start(self, method: str, params: _wire.Json, place: object) -> None:
        connection = self._connection
        try:
            reply = await connection.call(
                method, params, _wire.Address, is_wanted=lambda: not self._settled.is_set()
            )
        except HostError as error:
            if self.turn_id is None:
                # After any other error the request may have arrived, and the turn may still begin.
                refused = isinstance(error, RpcError | OverloadedError | InputError | AbortedError)
                self._stopped |= refused or connection.failure is not None
                is_first = self.translator.turns == 1
                self.translator.fail(_refusal(error), replay_safe=refused and is_first)
        else:
            if self.turn_id is None and reply.turn and not self.quiet.is_set():
                self._learn_turn_id(reply.turn.id)
        finally:
            connection.turn_starts.leave(place)
        self._update()

    def _learn_turn_id(self, id: str) -> None:
        self.turn_id = id
        self.permissions.turn_ids.add(id)
        if not self._settled.is_set():
            self._connection.streaming[self._thread.id] = self
        early, self._early = self._early, []
        for message in early:
            self.hear(*message)

    def _update(self) -> None:
        seen = self.translator
        self._stopped |= seen.ended
        if seen.is_paused and not self._late.waits and seen.result is None:
            if self._late.is_due:
                self._late.waits += 1
                self._connection.tasks.spawn(self._go_on)
            else:
                seen.complete()
        if self.translator.result is not None and not self._settled.is_set():
            self._connection.streaming.pop(self._thread.id, None)
            self._has_other_calls = not seen.running_commands.issuperset(seen.open_calls)
            self._settled.set()
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    async def _wait_change(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    async def _probe(self) -> None:
        """Ask Codex about a silent turn. If its thread is idle, we have missed the turn's end."""
        begun, turn_id = self._begun, self.turn_id
        status = (await self._connection.read_thread(self._thread.id)).status
        if self.turn_id is None or status is None or status.type == "active":
            return
        await anyio.sleep(_END_GRACE_SECONDS)
        stored = await self._stored_state()
        if not self._stopped and (begun or stored) and turn_id in (None, self.turn_id):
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

    async def _end(self) -> None:
        """Stop whatever still runs, and wait within a bound until Codex has confirmed that."""
        seen = self.translator
        if seen.result is None:
            # Nobody reads this failure. It only keeps the rest of the answer from being emitted.
            seen.fail(StalledError("the turn was stopped"))
            self._update()
        self.may_have_used_tools = seen.may_have_used_tools or seen.acted
        if not (self.may_have_used_tools or seen.is_under_way) and self._thread.path:
            # No tokens were reported, so the number of model calls cannot rule out a script.
            self.may_have_used_tools = not await self._are_scripts_over()
        if seen.is_completed and self.may_have_used_tools:
            self.ended_cleanly = await self._is_clean_end()
        if self.ended_cleanly:
            for id in sorted(seen.running_commands):
                self.emit(ToolFinished(id, "unknown", _IN_THE_BACKGROUND))
            self._detach()
            seen.close()
            return
        is_cut_short = not self._stopped or (self._begun and not seen.ran_to_its_end)
        if not (is_cut_short or seen.has_open_calls):
            await self._kill_unknown_commands()
        ends_earlier = self.may_have_used_tools and self._thread.command_rights is not None
        has_commands = is_cut_short or seen.has_open_calls or seen.expects_command or ends_earlier
        if not (has_commands or self.subagents.any):
            self._detach()
            seen.close()
            return
        if not self._stopped:
            self._interrupt()
        self.subagents.interrupt()
        self._connection.tasks.spawn(self._stop, has_commands)
        with anyio.CancelScope(shield=True):
            await self._wait_quiet()
            if not self.quiet.is_set():
                await self._connection.killer.kill(self._thread.id, *self._thread.subagents)
            if is_cut_short:
                turn_ids = set(self.permissions.turn_ids)
                seen.report_unannounced(await read_commands(self._thread.path, turn_ids))
        if is_cut_short and self._steers and seen.user_messages <= self._steers:
            Waits.current().warn("the turn ended early, so Codex may not have kept a steer")
        seen.close()

    async def _kill_unknown_commands(self) -> None:
        """Kill what a command has detached, and what a script that yielded has only just started.

        Codex announces the latter when it dies.
        """
        seen = self.translator
        if seen.ran_commands or seen.may_have_script:
            with anyio.CancelScope(shield=True):
                has_killed = await self._connection.killer.kill(self._thread.id)
            seen.expects_command = has_killed and seen.may_have_script and not seen.has_open_calls

    async def _is_clean_end(self) -> bool:
        """Whether a completed turn has left nothing running, but for commands that may go on."""
        if self._is_one_off or self.subagents.any or self._has_other_calls:
            return False
        if not await self._are_scripts_over():
            return False
        await self._wait_late_ends()
        if not (running := self.translator.running_commands):
            return True
        return self._keeps_commands and not self.permissions.may_have_widened(running)

    async def _are_scripts_over(self) -> bool:
        if not self._connection.is_modern:
            return True
        turn_ids = set(self.permissions.turn_ids)
        with anyio.CancelScope(shield=True):
            return await are_scripts_over(self._thread.path, self._start_in_file, turn_ids)
        return False

    async def _wait_late_ends(self) -> None:
        """A command's end can be reported after its turn's."""
        with anyio.move_on_after(_LATE_END_SECONDS, shield=True):
            while self.translator.has_running_commands:
                await self._wait_change()

    async def _wait_quiet(self) -> None:
        """Wait for Codex to confirm the stop, within a bound.

        A Codex that is frozen or far behind may start a command before it comes to our interrupt.
        If it cannot be killed, the turn stays open for longer, so that this is still on its record.
        """
        connection, began = self._connection, anyio.current_time()
        is_right_behind = not self._begun and connection.heavy_requests <= 1
        connection.stopping += 1
        try:
            with anyio.move_on_at(began + connection.context.stop_seconds):
                while not self.quiet.is_set():
                    until = (self._caught_up_at or began) + NATIVE_STOP_SECONDS
                    if anyio.current_time() >= until:
                        if self._caught_up_at or is_right_behind or not self._has_neighbours():
                            return
                        until = anyio.current_time() + _FIRST_STOP_PAUSE_SECONDS
                    with anyio.move_on_at(until):
                        await self.quiet.wait()
        finally:
            connection.stopping -= 1

    async def _stop(self, has_commands: bool) -> None:
        """Keep interrupting until the turn has ended, then stop its subagents and its commands."""
        try:
            pause = _FIRST_STOP_PAUSE_SECONDS
            while not self._stopped:
                begun = self._begun
                with anyio.move_on_after(pause):
                    while not self._stopped and begun == self._begun:
                        await self._wait_change()
                if not self._stopped:
                    self._interrupt()
                if not self._stopped and begun == self._begun:
                    # Waiting for the probe's reply keeps us from flooding a child that is behind.
                    with suppress(HostError):
                        await self._probe()
                    self._caught_up_at = self._caught_up_at or anyio.current_time()
                    pause = min(2 * pause, _LONGEST_STOP_PAUSE_SECONDS)
            if has_commands:
                await self._connection.kill_commands(self._thread.id)
            if self.translator.ran_to_its_end:
                await self._wait_late_ends()
            await self.subagents.stop()
        finally:
            self._detach()

    def _interrupt(self) -> None:
        if not self._begun:
            self._connection.interrupt(self._thread.id)
        if self.turn_id is not None:
            self._connection.interrupt(self._thread.id, self.turn_id)

    def _detach(self) -> None:
        thread = self._thread
        self._connection.streaming.pop(thread.id, None)
        self._connection.runaways.pop(thread.id, None)
        del self._connection.listeners[thread.id]
        thread.last_turn, thread.total = self.turn_id, self.translator.total
        thread.ends += self.translator.ran_to_its_end
        self.quiet.set()


def _change_of_model(attempt: Attempt) -> str | None:
    before = attempt.binding and attempt.binding.data.get("model")
    if not before or before == attempt.route.model:
        return None
    return (
        f"Codex is compacting the conversation, because the model changed from {before} to "
        f"{attempt.route.model}"
    )


def _refusal(error: HostError) -> HostError:
    if isinstance(error, RpcError) and isinstance(error.data, dict):
        return InputError(error.message) if "input_error_code" in error.data else error
    return error
