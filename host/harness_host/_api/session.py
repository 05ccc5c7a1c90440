"""A conversation that the host owns."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING, Protocol, Unpack

from msgspec.structs import asdict

from harness_host._api.turn import OwnTurn, Turn, handle_of, open_turn
from harness_host._handlers import Handlers
from harness_host._spec import (
    Options,
    TurnKind,
    TurnOptions,
    TurnSettings,
    TurnSpec,
    check_text,
    make_spec,
    narrow,
)
from harness_host.selection._selector import Selection
from harness_host.store import TranscriptEntry
from harness_host.store._interface import SessionStore
from harness_host.store._records import SessionState
from harness_host.turns._life import State
from harness_host.turns._runner import Runner
from harness_host.turns._scheduler import Scheduler
from harness_host.turns._tracker import Tracker
from harness_protocol import TokenUsage, TurnResult
from harness_protocol.errors import InputError, StorageError
from harness_protocol.events import AnyEvent

if TYPE_CHECKING:
    from harness_host.turns._branching import Branching

MAX_KEY_CHARACTERS = 1024
_WORKERS_OWN = ("tools", "approve", "ask", "credentials")


class SessionStatus(Selection, frozen=True, kw_only=True):
    """What the next turn would run on. `previous_runtime` is set if the last ran elsewhere."""

    session: str
    previous_runtime: str | None
    busy: bool
    turns: int


class _Host(Protocol):
    """What a session uses of its `Host`.

    A session can be made before its host is open, so it asks for the host's parts each time. Those
    methods raise `RuntimeError` unless the host is open.
    """

    _options: Options

    def _select(self, options: Options, recorded: str | None = None) -> Selection: ...
    def _open_branching(self) -> "Branching": ...
    def _open_scheduler(self) -> Scheduler: ...
    def _open_store(self, *, tidy: bool = True) -> SessionStore: ...
    def _open_tracker(self) -> Tracker: ...
    async def _submit(self, spec: TurnSpec, handlers: Handlers) -> tuple[str, TurnSettings]: ...


class Session:
    """A handle on one stored conversation. It holds no resources, so it needs no closing."""

    def __init__(self, host: _Host, key: str, options: Options) -> None:
        self.key = _checked_key(key)
        self._host = host
        self._code = _code_in(options)
        # The host's model is left out here, because a model stored by `set_model` outranks it.
        self._options = narrow(narrow({}, {**host._options, "model": None}), options)

    async def run(self, prompt: str, **options: Unpack[TurnOptions]) -> TurnResult:
        """Run a turn to its end. A failed one raises `HostError`; cancelling interrupts it."""
        async with open_turn(lambda: self._start("prompt", prompt, options)) as turn:
            return await turn.wait()

    def stream(
        self, prompt: str, **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[Turn]:
        """Run a turn and iterate over its events. Leaving the block early interrupts it."""
        return open_turn(lambda: self._start("prompt", prompt, options, stream=True))

    async def start(self, prompt: str, **options: Unpack[TurnOptions]) -> Turn:
        """Start a turn that the host owns, so that it outlives the caller.

        Returns once the message is stored, even if it waits in line. A turn that is refused
        before that, as with `if_busy="reject"`, raises here.
        """
        runner, tracker = self._start("prompt", prompt, options)
        await runner.wait_stored()
        turn = await handle_of(runner, tracker)
        if runner.has_reached(State.ENDED) and not (runner.is_stored or runner.duplicate_of):
            await turn.wait()  # This raises the refusal.
        return turn

    async def submit(self, prompt: str, **options: Unpack[TurnOptions]) -> Turn:
        """Store a turn for a worker to run, and return its handle. It outlives every process.

        `tools`, `approve`, `ask` and `credentials` are the worker's, so giving one here raises
        `InputError`.
        """
        if names := sorted({*self._code, *_code_in(options)}):
            raise InputError(
                f"a submitted turn cannot take {' or '.join(names)}, because only data is stored; "
                "give that to the Host that calls work()"
            )
        tracker = self._host._open_tracker()
        id, settings = await self._host._submit(*self._spec("prompt", prompt, options))
        is_typed = settings.spec.output_schema is None
        turn = Turn(id, self.key, tracker, output=settings.output if is_typed else None)
        if settings.spec.idempotency_key is not None or settings.spec.if_busy == "steer":
            with suppress(StorageError):  # The turn is stored, so the caller must get its handle.
                await turn.status()  # If it has ended, `result` is there from the start.
        return turn

    async def compact(self, on_event: Callable[[AnyEvent], object] | None = None) -> TurnResult:
        """Have the runtime shorten its history. The transcript keeps everything."""
        async with self._stream_compaction() as turn:
            async for event in turn:
                if on_event is not None and inspect.isawaitable(handling := on_event(event)):
                    await handling
        return turn.result

    async def interrupt(self) -> bool:
        """Stop the session's turn, in whichever process, and wait for its end.

        Turns that are queued behind it go on. False if no turn is running or waiting for a person.
        """
        tracker, own = self._host._open_tracker(), self._host._open_scheduler().runners(self.key)
        is_here = bool(own) and own[0].has_reached(State.STARTING)
        if not is_here and (current := await tracker.current(self.key)):
            await tracker.interrupt(current.id)
            return True
        if own:
            await OwnTurn(own[0], tracker).interrupt()
        return bool(own)

    async def set_model(self, model: str | None) -> None:
        """Store the model for later turns, or with None go back to the configured one.

        Raises, and stores nothing, if no runtime can be selected for it.
        """
        if model is not None:
            model = self._host._select(narrow(self._options, {"model": model})).model
        await self._host._open_store().set_model(self.key, model)
        self._options.pop("model", None)

    async def status(self) -> SessionStatus:
        """What the session's next turn would run on. This starts no process, and stores nothing."""
        state = await self._host._open_store(tidy=False).session_state(self.key)
        stored = {
            "model": state.chosen_model or self._host._options.get("model"),
            "channel": state.channel,
        }
        selection = self._host._select(narrow(narrow({}, stored), self._options), state.runtime)
        return SessionStatus(
            **asdict(selection),
            session=self.key,
            previous_runtime=None if state.runtime == selection.runtime else state.runtime,
            busy=await self._is_busy(state),
            turns=state.turns,
        )

    async def transcript(self, *, archived: bool = False) -> list[TranscriptEntry]:
        """The conversation, oldest first. `archived` adds what was undone or came before a reset.

        Each entry has the `turn_id` that `fork` and `rewind` take.
        """
        return await self._host._open_store().transcript(self.key, archived=archived)

    async def usage(self) -> dict[str, TokenUsage]:
        """What this session's own turns have used, by model, whether or not they were undone."""
        return await self._host._open_store().session_usage(self.key)

    async def fork(self, key: str, at: str | None = None) -> "Session":
        """Copy the conversation to a new session, and return that, with this handle's options.

        It has the turns up to and including the one with the id `at`, which by default is the last
        that has ended. A key that is taken, or a turn that is not this session's or has not ended,
        raises `InputError`.
        """
        fork = copy.copy(self)
        fork.key, fork._options = _checked_key(key), self._options.copy()
        if at is not None:
            check_text(at, "a turn's id")
        await self._host._open_branching().fork(self.key, key, at)
        return fork

    async def rewind(self, turn_id: str) -> int:
        """Undo a turn and all later ones in the conversation, not in files, and return how many.

        Those that have not ended are interrupted. A turn that is not in the conversation raises
        `InputError`.
        """
        check_text(turn_id, "a turn's id")
        return await self._host._open_branching().rewind(self.key, turn_id)

    async def reset(self) -> bool:
        """Interrupt its turns and start afresh. The old transcript stays searchable.

        False if no such session is stored. As with `delete`, a harness that cannot erase its own
        copy now is asked again later.
        """
        return await self._host._open_scheduler().clear(self.key, delete=False)

    async def delete(self) -> bool:
        """Interrupt its turns and remove it, transcript and all. False if it is not stored.

        Text that cannot be erased now is logged as a warning, and erased later.
        """
        return await self._host._open_scheduler().clear(self.key, delete=True)

    async def _is_busy(self, state: SessionState) -> bool:
        if state.has_submitted or self._host._open_scheduler().runners(self.key):
            return True
        return await self._host._open_store(tidy=False).leases.is_held(self.key)

    def _stream_compaction(self) -> AbstractAsyncContextManager[Turn]:
        return open_turn(lambda: self._start("compact", "", {}, stream=True))

    def _start(
        self, kind: TurnKind, prompt: str, options: TurnOptions, *, stream: bool = False
    ) -> tuple[Runner, Tracker]:
        scheduler, tracker = self._host._open_scheduler(), self._host._open_tracker()
        return scheduler.accept(*self._spec(kind, prompt, options), stream=stream), tracker

    def _spec(self, kind: TurnKind, prompt: str, options: TurnOptions) -> tuple[TurnSpec, Handlers]:
        return make_spec(
            narrow(self._options, options, turn=True),
            kind=kind,
            session=self.key,
            prompt=prompt,
            default_model=self._host._options.get("model"),
        )


def _checked_key(key: str) -> str:
    check_text(key, "a session's key")
    if not key.strip() or len(key) > MAX_KEY_CHARACTERS:
        raise InputError(f"a session's key must have 1 to {MAX_KEY_CHARACTERS} characters")
    return key


def _code_in(options: Mapping[str, object]) -> list[str]:
    return [name for name in _WORKERS_OWN if options.get(name) is not None]
