"""A conversation that the host owns."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Unpack

from msgspec.structs import asdict

from harness_host._options import Options, TurnOptions, check_text, narrow
from harness_host._selection import Selection
from harness_host._services import Services
from harness_host._turn import Turn, open_turn
from harness_host.store import TranscriptEntry
from harness_host.turns._runner import Runner
from harness_protocol import Binding, TurnResult
from harness_protocol.errors import InputError
from harness_protocol.events import AnyEvent

if TYPE_CHECKING:
    from harness_host._host import Host

MAX_KEY_CHARACTERS = 1024


class SessionStatus(Selection, frozen=True, kw_only=True):
    """What the next turn would run on. `previous_runtime` is set if the last ran elsewhere."""

    session: str
    previous_runtime: str | None
    busy: bool
    turns: int


class Session:
    """A handle, cheap to make and to drop: the conversation itself is in the store."""

    def __init__(self, host: "Host", key: str, options: Options) -> None:
        check_text(key, "a session's key")
        if not key.strip() or len(key) > MAX_KEY_CHARACTERS:
            raise InputError(f"a session's key must have 1 to {MAX_KEY_CHARACTERS} characters")
        self.key = key
        self._host = host
        # The host's model is left out, since one that `set_model` stored comes before it.
        self._options = narrow(narrow({}, {**host._options, "model": None}), options)

    async def run(self, prompt: str, **options: Unpack[TurnOptions]) -> TurnResult:
        """Run a turn to its end. A failed one raises `HostError`; cancelling interrupts it."""
        async with open_turn(lambda: self._start(prompt, options)) as turn:
            return await turn.wait()

    def stream(
        self, prompt: str, **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[Turn]:
        """Run a turn and iterate over its events. Leaving the block early interrupts it."""
        return open_turn(lambda: self._start(prompt, options, stream=True))

    async def start(self, prompt: str, **options: Unpack[TurnOptions]) -> Turn:
        """Start a turn that the host owns, so that it outlives the caller.

        Returns once the message is stored, even if it waits in line. A turn that is refused
        before that, as with `if_busy="reject"`, raises here.
        """
        runner = self._start(prompt, options)
        await runner.admitted.wait()
        turn = Turn(runner)
        if runner.result is not None and not runner.is_stored:
            await turn.wait()
        return turn

    async def compact(self, on_event: Callable[[AnyEvent], object] | None = None) -> TurnResult:
        """Have the runtime shorten its history. The transcript keeps everything."""
        async with open_turn(lambda: self._launch(None, {}, stream=True)) as turn:
            async for event in turn:
                if on_event is not None and inspect.isawaitable(handling := on_event(event)):
                    await handling
        return turn.result

    async def interrupt(self) -> bool:
        """Stop the turn that this host is running, and wait for its end. False if there is none."""
        if not (runners := self._services.lanes.runners(self.key)):
            return False
        await Turn(runners[0]).interrupt()
        return True

    async def set_model(self, model: str | None) -> None:
        """Store the model for later turns, or with None go back to the configured one.

        Raises, and stores nothing, if no runtime can be selected for it.
        """
        if model is not None:
            model = self._host._select(narrow(self._options, {"model": model})).model
        await self._services.store.set_model(self.key, model)
        self._options.pop("model", None)

    async def status(self) -> SessionStatus:
        """Starts no process, and stores nothing."""
        store = self._services.store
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
            busy=bool(self._services.lanes.runners(self.key)) or store.leases.is_held(self.key),
            turns=state.turns,
        )

    async def transcript(self, *, archived: bool = False) -> list[TranscriptEntry]:
        """The conversation, oldest first. `archived` adds what came before each reset."""
        return await self._services.store.transcript(self.key, archived=archived)

    async def reset(self) -> bool:
        """Interrupt its turns and start afresh. The old transcript stays searchable.

        False if no such session is stored.
        """
        return await self._clear(self._services.store.reset)

    async def delete(self) -> bool:
        """Interrupt its turns and remove it, transcript and all. False if it is not stored."""
        return await self._clear(self._services.store.delete)

    @property
    def _services(self) -> Services:
        return self._host._open_services()

    def _start(self, prompt: str, options: TurnOptions, *, stream: bool = False) -> Runner:
        return self._launch("" if prompt is None else prompt, options, stream=stream)

    def _launch(self, prompt: str | None, options: TurnOptions, *, stream: bool) -> Runner:
        return Runner(
            self._services,
            self.key,
            prompt,
            narrow(self._options, options, turn=True),
            default_model=self._host._options.get("model"),
            stream=stream,
        )

    async def _clear(self, clear: Callable[[str], Awaitable[dict[str, Binding] | None]]) -> bool:
        services = self._services
        ending: list[bool | Exception] = []
        for runner in services.lanes.runners(self.key):
            runner.stopper.stop()
        ticket = services.lanes.join(self.key)

        async def work() -> None:
            try:
                await ticket.wait_turn()
                bindings = await clear(self.key)
                await services.reset_harnesses(self.key, bindings or {})
                ending.append(bindings is not None)
            except Exception as error:
                ending.append(error)
            finally:
                ticket.leave()

        # A task of its own: the caller may be a tool of the very turn that this interrupts.
        await services.background.spawn(work).wait()
        if isinstance(ending[0], Exception):
            raise ending[0]
        return ending[0]
