"""A conversation that the host owns."""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol, Unpack

from msgspec.structs import asdict

from harness_host._api.turn import Turn, open_turn
from harness_host._spec import Options, TurnKind, TurnOptions, check_text, make_spec, narrow
from harness_host.selection._selector import Selection
from harness_host.store import Store, TranscriptEntry
from harness_host.turns._runner import Runner, State
from harness_host.turns._scheduler import Scheduler
from harness_protocol import TurnResult
from harness_protocol.errors import InputError
from harness_protocol.events import AnyEvent

MAX_KEY_CHARACTERS = 1024


class SessionStatus(Selection, frozen=True, kw_only=True):
    """What the next turn would run on. `previous_runtime` is set if the last ran elsewhere."""

    session: str
    previous_runtime: str | None
    busy: bool
    turns: int


class _Host(Protocol):
    """What a session uses of its `Host`.

    A session can be made before its host is open, so it asks for the scheduler and the store each
    time. Both methods raise `RuntimeError` unless the host is open.
    """

    _options: Options

    def _select(self, options: Options, recorded: str | None = None) -> Selection: ...
    def _open_scheduler(self) -> Scheduler: ...
    def _open_store(self, *, tidy: bool = True) -> Store: ...


class Session:
    """A handle on one stored conversation. It holds no resources, so it needs no closing."""

    def __init__(self, host: _Host, key: str, options: Options) -> None:
        check_text(key, "a session's key")
        if not key.strip() or len(key) > MAX_KEY_CHARACTERS:
            raise InputError(f"a session's key must have 1 to {MAX_KEY_CHARACTERS} characters")
        self.key = key
        self._host = host
        # The host's model is left out here, because a model stored by `set_model` outranks it.
        self._options = narrow(narrow({}, {**host._options, "model": None}), options)

    async def run(self, prompt: str, **options: Unpack[TurnOptions]) -> TurnResult:
        """Run a turn to its end. A failed one raises `HostError`; cancelling interrupts it."""
        async with open_turn(lambda: self._submit("prompt", prompt, options)) as turn:
            return await turn.wait()

    def stream(
        self, prompt: str, **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[Turn]:
        """Run a turn and iterate over its events. Leaving the block early interrupts it."""
        return open_turn(lambda: self._submit("prompt", prompt, options, stream=True))

    async def start(self, prompt: str, **options: Unpack[TurnOptions]) -> Turn:
        """Start a turn that the host owns, so that it outlives the caller.

        Returns once the message is stored, even if it waits in line. A turn that is refused
        before that, as with `if_busy="reject"`, raises here.
        """
        runner = self._submit("prompt", prompt, options)
        await runner.wait_stored()
        turn = Turn(runner)
        if runner.has_reached(State.ENDED) and not runner.is_stored:
            await turn.wait()  # This raises the refusal.
        return turn

    async def compact(self, on_event: Callable[[AnyEvent], object] | None = None) -> TurnResult:
        """Have the runtime shorten its history. The transcript keeps everything."""
        async with open_turn(lambda: self._submit("compact", "", {}, stream=True)) as turn:
            async for event in turn:
                if on_event is not None and inspect.isawaitable(handling := on_event(event)):
                    await handling
        return turn.result

    async def interrupt(self) -> bool:
        """Stop the turn that this host is running, and wait for its end. False if there is none."""
        if not (runners := self._host._open_scheduler().runners(self.key)):
            return False
        await Turn(runners[0]).interrupt()
        return True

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
        store, scheduler = self._host._open_store(tidy=False), self._host._open_scheduler()
        state = await store.session_state(self.key)
        stored = {
            "model": state.chosen_model or self._host._options.get("model"),
            "channel": state.channel,
        }
        selection = self._host._select(narrow(narrow({}, stored), self._options), state.runtime)
        return SessionStatus(
            **asdict(selection),
            session=self.key,
            previous_runtime=None if state.runtime == selection.runtime else state.runtime,
            busy=bool(scheduler.runners(self.key)) or store.leases.is_held(self.key),
            turns=state.turns,
        )

    async def transcript(self, *, archived: bool = False) -> list[TranscriptEntry]:
        """The conversation, oldest first. `archived` adds what came before each reset."""
        return await self._host._open_store().transcript(self.key, archived=archived)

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

    def _submit(
        self, kind: TurnKind, prompt: str, options: TurnOptions, *, stream: bool = False
    ) -> Runner:
        scheduler = self._host._open_scheduler()
        spec, handlers = make_spec(
            narrow(self._options, options, turn=True),
            kind=kind,
            session=self.key,
            prompt=prompt,
            default_model=self._host._options.get("model"),
        )
        return scheduler.submit(spec, handlers, stream=stream)
