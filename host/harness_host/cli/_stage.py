"""`Stage`, which connects a running turn to the user's terminal."""

import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cached_property
from typing import Any, Literal

import anyio
import click

from harness_host import DEFER, ApprovalRequest, Host, InputRequest, Session, Turn
from harness_host._api.turn import OwnTurn
from harness_host._handlers import Always
from harness_host.cli._exit import result_of
from harness_host.cli._interrupts import Interrupts
from harness_host.cli._keyboard import Keyboard
from harness_host.cli._logs import was_logged
from harness_host.cli._print import (
    one_line,
    print_data,
    print_error,
    print_json,
    print_note,
    print_warning,
)
from harness_host.cli._progress import Progress
from harness_host.cli._streams import private_stdout
from harness_host.cli._waits import WaitNotes
from harness_protocol import TurnResult, events, open_tasks
from harness_protocol.errors import HostError

Form = Literal["text", "json", "jsonl"]

# The first turn gets this long to spawn its program, which then starts up while rich is imported.
_HEAD_START_SECONDS = 0.02
_REQUESTS = (events.ApprovalRequested, events.InputRequested)
_NO_ANSWER = {
    "empty": "the model gave no answer",
    "reasoning-only": "the model reasoned, but gave no answer",
    "planning-only": "the model made a plan, but gave no answer",
}


def choose_form(as_json: bool, jsonl: bool) -> Form:
    if as_json and jsonl:
        raise click.UsageError("Choose one of --json and --jsonl.")
    return "json" if as_json else "jsonl" if jsonl else "text"


class Stage:
    """Presents turns on the command line, one at a time.

    It shows progress, prompts for approvals and answers, passes Ctrl-C on to the turn, and prints
    the result as text, JSON or JSON lines. It keeps its own copy of stdout, which `divert_stdout`
    does not affect. Progress is drawn if stderr is a terminal, or with `narrate`.
    """

    def __init__(self, form: Form = "text", *, approve: str = "ask", narrate: bool = False) -> None:
        self._form = form
        self._approval = approve
        self._out = private_stdout()
        self._keyboard = Keyboard.find()
        self._is_watched = sys.stderr.isatty() and not (form == "jsonl" and self._out.isatty())
        self._is_drawn = self._is_watched or narrate
        self._head_start = _HEAD_START_SECONDS if self._is_drawn else 0
        self._announced: defaultdict[str, anyio.Event] = defaultdict(anyio.Event)
        self._floor = anyio.Lock(fast_acquire=True)  # An open prompt holds back all other output.
        self._reported = False

    @property
    def handlers(self) -> dict[str, Any]:
        """The `approve` and `ask` options of a `Host`."""
        if self._approval == "defer":
            return {"approve": DEFER, "ask": DEFER}
        return {
            "approve": None if self._approval == "never" else self._approve,
            "ask": self._ask,
        }

    async def play(
        self, host: Host, stream: AbstractAsyncContextManager[Turn], interrupts: Interrupts
    ) -> TurnResult:
        """Show the turn and report its result. A failure is returned, not raised."""
        self._reported, is_own = False, True
        try:
            async with stream as turn, open_tasks() as tasks:
                if self._form == "json" or (self._form == "text" and not self._out.isatty()):
                    turn._hide_messages()
                # An idempotency key can give us an earlier turn, which does not call our handlers.
                is_own = isinstance(turn, OwnTurn)
                if is_own and self._head_start:
                    with anyio.move_on_after(self._head_start):
                        await turn._wait_end()
                    self._head_start = 0
                tells = self._approval == "defer" or not is_own
                notes = WaitNotes(host, turn, self._progress, self._floor, tells_requests=tells)
                tasks.spawn(notes.keep_telling)
                tasks.spawn(self._progress.animate)
                tasks.spawn(self._interrupt, turn, interrupts)
                async for event in turn:
                    async with self._floor:
                        self._show(event)
                    if tells and isinstance(event, _REQUESTS):
                        await notes.tell(event.id)
                result = await turn.wait()
        except HostError as error:
            result = result_of(error)
        finally:
            self._progress.pause()
        self._print_result(result)
        self._sum_up(result, timed=is_own)
        return result

    async def watch(
        self, host: Host, turn: Turn, interrupts: Interrupts, *, after: int
    ) -> TurnResult | None:
        """Show a stored turn from its log. A signal leaves the turn alone, and returns None."""
        notes = WaitNotes(host, turn, self._progress, self._floor, tells_requests=True)
        result = None
        try:
            async with open_tasks() as tasks:
                with anyio.CancelScope() as scope:
                    tasks.spawn(_cancel_on_signal, scope, interrupts)
                    tasks.spawn(notes.keep_telling)
                    tasks.spawn(self._progress.animate)
                    async for seq, event in turn.events(after):
                        async with self._floor:
                            self._show(event, seq)
                            after = seq
                        if isinstance(event, _REQUESTS):
                            await notes.tell(event.id)
                    result = (await turn.status()).result
        finally:
            self._progress.pause()
        if result is None:
            self._progress.make_room()
            again = f"harness-host turns attach {turn.id} --after {after}"
            print_note(f"Detached. The turn goes on, and this shows the rest: {again}")
            return None
        if self._form != "jsonl":  # There it was the last event, if that came after `after`.
            self._print_result(result)
        self._sum_up(result, timed=False)
        return result

    async def compact(self, session: Session, interrupts: Interrupts) -> TurnResult:
        """Show a compaction. A failure is raised."""
        result = TurnResult(status="interrupted")

        async def show(event: events.Event) -> None:
            self._show(event)

        try:
            async with open_tasks() as tasks:
                with anyio.CancelScope() as scope:
                    tasks.spawn(self._progress.animate)
                    tasks.spawn(_cancel_on_signal, scope, interrupts)
                    result = await session.compact(show)
        finally:
            self._progress.pause()
        return result

    def restore(self) -> None:
        """Before a forced exit, put the terminal back as it was."""
        if self._keyboard:
            self._keyboard.restore()
        self._progress.pause()

    def abandon(self) -> None:
        """Before a forced exit, restore the terminal and print the result that JSON output owes."""
        self.restore()
        if not self._reported:
            self._print_result(TurnResult(status="interrupted", replay_safe=False))

    @cached_property
    def _progress(self) -> Progress:
        if not self._is_drawn:
            return Progress(sums_up=self._form == "text")
        from harness_host.cli._screen import Screen  # rich is slow to import.

        streams = self._is_watched and self._form == "text" and self._out.isatty()
        return Screen(self._out if streams else None)

    def _show(self, event: events.Event, seq: int | None = None) -> None:
        if not (isinstance(event, events.Notice) and was_logged(event.message)):
            self._progress.show(event)
        if self._form == "jsonl" and seq is not None:
            print_json({"seq": seq, **event.to_dict()}, self._out)
        elif self._form == "jsonl" and not isinstance(event, events.TurnEnded):
            print_json(event, self._out)
        if isinstance(event, _REQUESTS):
            self._announced[event.id].set()

    async def _interrupt(self, turn: Turn, interrupts: Interrupts) -> None:
        await interrupts.wait()
        self._progress.interrupting()
        await turn.interrupt()

    async def _approve(self, request: ApprovalRequest) -> bool | Always:
        if self._approval == "always":
            return True
        if self._keyboard is None:
            self._progress.warn(
                f"denied {one_line(request.command or request.tool)}: there is no terminal to ask"
                " on; --approve always allows it"
            )
            return False
        async with self._take_floor(request.id):
            return await self._keyboard.approve(request)

    async def _ask(self, request: InputRequest) -> dict[str, str]:
        if self._keyboard is None:
            self._progress.warn("a question went unanswered: there is no terminal to ask on")
            return {}
        async with self._take_floor(request.id):
            return await self._keyboard.ask(request.questions)

    @asynccontextmanager
    async def _take_floor(self, request_id: str) -> AsyncIterator[None]:
        await self._announced[request_id].wait()  # What led to the request is shown first.
        async with self._floor:
            self._progress.make_room()
            yield

    def _sum_up(self, result: TurnResult, *, timed: bool) -> None:
        for media in result.media if self._form == "text" else ():
            print_warning(
                f"the result has an attachment, {media.name or 'unnamed'} ({media.mime_type},"
                f" {len(media.data):,} bytes); run --json prints its data"
            )
        self._progress.sum_up(result, timed=timed)
        if result.error:
            print_error(result.error.message)
        elif result.outcome:
            print_error(f"{_NO_ANSWER[result.outcome]} ({result.outcome}); ask again")

    def _print_result(self, result: TurnResult) -> None:
        self._reported = True
        if self._form == "json":
            print_json(result, self._out)
        elif self._form == "jsonl":
            print_json(events.TurnEnded(result), self._out)
        elif result.status != "completed" or self._progress.answered:
            return
        elif result.output is not None:
            print_json(result.output, self._out)
        elif result.text:
            print_data(result.text.removesuffix("\n"), self._out)


async def _cancel_on_signal(scope: anyio.CancelScope, interrupts: Interrupts) -> None:
    await interrupts.wait()
    scope.cancel()
