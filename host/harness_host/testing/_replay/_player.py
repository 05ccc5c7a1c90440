"""Playing a recording's steps in their order, in step with the live adapters."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio
import anyio.lowlevel
import msgspec

from harness_host.telemetry._notes import AttemptBegan, Steered, Stopped
from harness_host.testing._replay._child import RecordedChild, is_ours
from harness_host.testing._replay._file import Noted, Row, Step
from harness_host.testing._replay._names import Names
from harness_host.testing._replay._script import Rules, read_head
from harness_host.testing._replay._turns import Turns
from harness_protocol import Tasks
from harness_protocol._contract.playback import (
    ChildFailed,
    ChildStarted,
    Listener,
    SideAnswer,
    SideRequest,
)
from harness_protocol.errors import CrashedError, HostError, ProtocolError
from harness_protocol.transport import Head

# None of these limits counts the time in which the user's own tools and handlers run.
PATIENCE_SECONDS = 15.0
_END_SECONDS = 3.0
_INTERRUPT_SECONDS = 2.0
_SETTLE_SECONDS = 0.1
_POLL_SECONDS = 0.002
# Enough for a message to wake the task that waits for it, and for that task to wake the next.
_TICKS_BETWEEN_ROWS = 8


class Player:
    """Sends what the children sent, and waits for the host wherever they did.

    Where the host departs from the recording, or the recording stops short, `turns` fail with an
    error that names the line.
    """

    def __init__(
        self, path: Path, steps: list[Step], rules: Rules, names: Names, turns: Turns, tasks: Tasks
    ) -> None:
        self._path, self._steps, self._rules, self._names = path, steps, rules, names
        self._turns, self._tasks = turns, tasks
        self._position = 0
        self._is_setting_up = False
        self._served: set[tuple[int, int]] = set()
        rows = defaultdict[int, list[Row]](list)
        for step in steps:
            if isinstance(step, Row):
                rows[step.child].append(step)
        self._children = {
            number: RecordedChild(own[0].harness, own, rules[own[0].harness], names)
            for number, own in rows.items()
        }

    async def play(self) -> None:
        """Play to the end, or to the first failure."""
        try:
            for self._position, step in enumerate(self._steps):  # noqa: B020
                await (self._play_row(step) if isinstance(step, Row) else self._play_note(step))
                if self._turns.failure is not None:
                    return
            self._position += 1
            if not await self._wait(self._turns.have_ended, _END_SECONDS):
                problem = "the recording ends here, while a turn is still running"
                raise CrashedError(f"{self._place}: {problem}")
        except HostError as error:
            self.fail(error)
        except Exception as error:  # The task would end in silence, and leave the turns waiting.
            self.fail(CrashedError(f"{self._place}: playing this line raised {error!r}"))

    def connect(self, harness: str, listener: Listener) -> Callable[[bytes], None]:
        """The `Playback` of every harness."""
        # A turn's child may first appear after turns that overlap it have begun.
        limit = self._find(self._begins_alone)
        own = [child for child in self._children.values() if child.harness == harness]
        unused = (c for c in own if c.listener is None and c.rows[0].index < limit)
        unused = (child for child in unused if is_ours(child.rows[0]))
        # The adapter may have started the last one only to greet it.
        greeted = (c for c in reversed(own) if c.listener is not None and not c.is_cued)
        child = next(unused, None) or next(greeted, None)
        child = child or RecordedChild(harness, [], self._rules[harness], self._names)
        child.listener = listener
        return partial(self._hear, child, listener)

    def fail(self, error: HostError) -> None:
        self._turns.fail(error)
        for child in self._children.values():
            if child.listener is not None:
                child.listener.fail(error)

    @property
    def _place(self) -> str:
        return f"{self._path}:{self._steps[min(self._position, len(self._steps) - 1)].line}"

    def _departure(self, what: str) -> ProtocolError:
        return ProtocolError(f"{self._place}: the host departs from the recording: {what}")

    def _hear(self, child: RecordedChild, listener: Listener, line: bytes) -> None:
        """Take a line from an adapter. Any answer is sent later, once it waits for one."""
        live = read_head(child.rules, msgspec.json.decode(line))
        if child.listener is not listener or listener.failure is not None:
            return
        if child.is_optional(live) and child.rows:
            is_at_rest = self._is_setting_up or self._turns.have_ended()
            row = child.take_optional(live, self._position, is_at_rest=is_at_rest)
            if row is None or row.is_answered:
                self._tasks.spawn(_answer, child, row, live, self._place)
        elif not child.take_due(live) and live.method is not None:
            is_repeat = child.is_interrupted and live.method in child.rules.interrupts
            if is_repeat or self._is_stopping():
                return
            error = self._departure(f"it sent {child.harness} one {live.method} too many")
            if self._position >= len(self._steps) - 1:
                error = ProtocolError(
                    f"{self._place}: the recording ends here, before {live.method}"
                )
            self.fail(error)
            listener.fail(error)

    def _is_stopping(self) -> bool:
        """Whether the recording stops this turn. The host may get a little further before that."""
        stop = self._find(lambda note: isinstance(note, Stopped))
        return self._turns.was_stopped or stop < self._find(self._turns.is_new_turn)

    def _begins_alone(self, note: object) -> bool:
        """Whether the note begins a new turn that came only after all others had ended."""
        return isinstance(note, AttemptBegan) and note.is_alone and self._turns.is_new_turn(note)

    def _find(self, is_wanted: Callable[[object], bool]) -> int:
        """The index of the next such note, or else one past the last step."""
        ahead = enumerate(self._steps[self._position :], self._position)
        found = (index for index, step in ahead if isinstance(step, Noted) and is_wanted(step.note))
        return next(found, len(self._steps))

    async def _play_row(self, row: Row) -> None:
        child, method = self._children[row.child], row.head.method
        await self._require(lambda: child.listener is not None, f"start {row.harness}")
        if row.sender == "harness":
            child.play(row)
            for _ in range(_TICKS_BETWEEN_ROWS):
                await anyio.lowlevel.checkpoint()
        elif method in child.rules.interrupts:
            await self._wait(lambda: bool(row.live) or child.is_gone, _INTERRUPT_SECONDS)
        elif child.is_optional(row.head):
            await self._wait_for_optional(child, row)
        elif method is not None:
            await self._require(lambda: bool(row.live), f"send {method}")
            self._is_setting_up = False
        elif row.head.id is not None:
            what = f"answer the request {row.head.id!r:.100}"
            await self._require(lambda: bool(row.live) or child.is_gone, what, outlasts_turn=True)
            if row.live and row.live.is_error and not (row.head.is_error or self._is_stopping()):
                raise self._departure(f"it refused the request {row.head.id!r:.100}")

    async def _wait_for_optional(self, child: RecordedChild, row: Row) -> None:
        """Before a prompt, one request leads to the next. Later ones depend on timing."""

        def is_settled() -> bool:
            return bool(row.live) or child.reached > row.index or child.is_gone

        if row.head.id is not None:
            if self._is_setting_up:
                await self._wait(lambda: is_settled() or self._turns.have_ended(), PATIENCE_SECONDS)
            await self._wait(is_settled, _SETTLE_SECONDS)

    async def _play_note(self, noted: Noted) -> None:
        match note := noted.note:
            case AttemptBegan():
                follows = self._begins_alone(note)
                if follows and not await self._wait(self._turns.have_ended, PATIENCE_SECONDS):
                    raise self._departure("a turn is still running that had ended by now")
                if self._turns.failure is None:
                    self._is_setting_up = True
                    self._turns.begin(note)
            case Stopped() | Steered():
                await anyio.sleep(_SETTLE_SECONDS)  # The adapter first takes in what came before.
                self._turns.act(note)
                await anyio.sleep(_POLL_SECONDS)
            case ChildStarted() if child := self._children.get(note.child):
                self._names.show_as(f"{child.harness} (replay)", note.name)
            case ChildFailed() | SideRequest() | SideAnswer() if note.child in self._children:
                await self._play_childs_note(self._children[note.child], note)

    async def _play_childs_note(
        self, child: RecordedChild, note: ChildFailed | SideRequest | SideAnswer
    ) -> None:
        if (listener := child.listener) is None:
            return
        if isinstance(note, ChildFailed):
            await anyio.sleep(_SETTLE_SECONDS)
            listener.fail(HostError.from_info(note.error))
        elif isinstance(note, SideRequest):
            self._tasks.spawn(self._serve_side, listener, note, self._place)
            await anyio.sleep(_POLL_SECONDS)
        else:
            key = note.child, note.id
            await self._require(lambda: key in self._served, "answer a call", outlasts_turn=True)

    async def _serve_side(self, listener: Listener, note: SideRequest, place: str) -> None:
        request = msgspec.json.decode(self._names.live(msgspec.json.encode(note.request)))
        try:
            await listener.serve_side(request)
        except Exception as error:
            self.fail(ProtocolError(f"{place}: the request cannot be served: {error!r}"))
        self._served.add((note.child, note.id))

    async def _require(
        self, is_done: Callable[[], bool], what: str, *, outlasts_turn: bool = False
    ) -> None:
        def is_decided() -> bool:
            return is_done() or (not outlasts_turn and self._turns.have_ended())

        await self._wait(is_decided, PATIENCE_SECONDS)
        if not is_done():
            raise self._departure(f"it did not {what}")

    async def _wait(self, is_done: Callable[[], bool], seconds: float) -> bool:
        """Wait until something holds. False if the time ran out, or the replay has failed."""
        # The time is counted in polls, so that a loop which was blocked has used up none of it.
        polls = seconds / _POLL_SECONDS / 1.5
        while not is_done():
            if polls <= 0 or self._turns.failure is not None:
                return False
            await anyio.sleep(_POLL_SECONDS)
            polls -= not self._turns.user_calls
        return True


async def _answer(child: RecordedChild, request: Row | None, live: Head, place: str) -> None:
    if request is None:
        child.answer_unrecorded(live, place)
    elif request.partner is not None:
        child.reply(request, request.partner, live)
