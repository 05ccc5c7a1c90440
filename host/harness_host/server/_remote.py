"""`Remote`, the host as one remote caller may use it."""

from collections.abc import AsyncIterator
from typing import Any, Self

from msgspec.structs import asdict, replace

from harness_host import Host, Session, Turn, TurnStatus
from harness_host._errors import ForbiddenError, NotFoundError
from harness_host._spec import check_text
from harness_host.server import _messages as wire
from harness_host.server._choices import Choices
from harness_host.server._queries import answer_in, query, query_turn
from harness_host.server._remote_messages import REMOTE_METHODS
from harness_host.server._screen import Screen
from harness_host.turns._identity import turn_with_key
from harness_host.turns._tracker import Tracker
from harness_protocol import HostError, Record, TurnResult
from harness_protocol.events import AnyEvent, Native

# Neither quotes the id, so that another caller's gives the very same answer as an unknown one.
_NO_TURN = "there is no turn with that id"
_NO_REQUEST = "there is no request with that id"


class Remote:
    """Confines a caller to `REMOTE_METHODS`, and to the sessions whose keys begin with `prefix`.

    A key outside the prefix raises `ForbiddenError`, whether or not it is stored. The id of a turn
    or of a request outside it raises `NotFoundError`, as an unknown one does.
    """

    def __init__(self, host: Host, prefix: str) -> None:
        if not isinstance(prefix, str):
            raise TypeError(f"a caller's prefix must be a string, not {type(prefix).__name__}")
        self.prefix = prefix
        self._host, self._choices, self._screen = host, Choices(host), Screen(host)

    async def query(self, method: str, params: Any) -> Record:
        """Answer a method of `REMOTE_METHODS`, given params of exactly the type that it names."""
        if method not in REMOTE_METHODS:
            raise _closed(method)
        if type(params) is not (expected := REMOTE_METHODS[method].params):
            raise TypeError(f"a remote {method} takes {expected.__name__}")
        with self._screen.errors():
            return self._screen.record(await self._confined(method, params))

    async def turn(self, id: str) -> Turn:
        """The handle of one of the caller's turns."""
        check_text(id, "a turn's id")
        with self._screen.errors():
            # `Host.turn` would store the end of a turn whose process has died, whosever it is.
            stored = (await self._host._open_store(tidy=False).turns.find([id])).get(id)
        if stored is None or not stored.session.startswith(self.prefix):
            raise NotFoundError(_NO_TURN)
        turn = _RemoteTurn(id, stored.session, self._host._open_tracker(), self._screen)
        if stored.state == "ended":
            await turn.status()  # So that `result` is there from the start.
        return turn

    async def turn_with_key(self, session: str, idempotency_key: str) -> str | None:
        """The id of the session's turn that has this key, whatever its prompt."""
        self._check_key(session)
        check_text(idempotency_key, "idempotency_key")
        with self._screen.errors():
            key, turns = self._host.session(session).key, self._host._open_store().turns
            return await turn_with_key(turns, key, idempotency_key)

    async def deferred(self, session: str) -> dict[str, bool]:
        """Says of each open request of a session, by id, whether no handler will answer it."""
        self._check_key(session)
        with self._screen.errors():
            key, inbox = self._host.session(session).key, self._host._open_store().inbox
            return {request.id: request.is_deferred for request in await inbox.requests(key)}

    async def _confined(self, method: str, params: Any) -> Record:
        """Each method is named here with what confines it. Any other is refused."""
        host = self._host
        match method:
            case "turn/status" | "turn/wait" | "turn/steer" | "turn/interrupt":
                return await query_turn(await self.turn(params.turn_id), method, params)
            case "request/answer":
                return wire.Answered(await self._answer(params))
            case "model/list":
                return wire.Models(self._choices.models(params.agent))
            case "session/status":
                return await self._session(params).status()
            case "session/compact":
                return wire.Submitted(await host._submit_compaction(self._session(params)))
            case "turn/submit":
                self._check_key(params.session)
                picked = self._choices.options(params.agent, params.model)
                params = wire.SubmitParams(**asdict(params) | picked)
            case "session/setModel":
                self._check_key(params.session)
                if params.model is not None:
                    params = replace(params, model=self._choices.for_every_agent(params.model))
            case "session/list" | "session/usage" | "session/prune":
                params = replace(params, prefix=self._within(params.prefix))
            case "session/search" | "request/list":
                if params.session is not None:
                    self._check_key(params.session)
                params = replace(params, prefix=self._within(params.prefix))
            case "session/fork":
                self._check_key(params.session)
                self._check_key(params.key, "key")
            case (
                "session/transcript"
                | "session/interrupt"
                | "session/rewind"
                | "session/reset"
                | "session/delete"
            ):
                self._check_key(params.session)
            case _:
                raise _closed(method)
        return await query(host, method, params)

    async def _answer(self, params: wire.AnswerParams) -> bool:
        try:
            return await self._host._answer(params.id, answer_in(params), prefix=self.prefix)
        except NotFoundError:
            raise NotFoundError(_NO_REQUEST) from None

    def _session(self, params: Any) -> Session:
        self._check_key(params.session)
        picked = self._choices.options(params.agent, params.model)
        return self._host.session(params.session, **picked)

    def _check_key(self, key: str, field: str = "session") -> None:
        if not key.startswith(self.prefix):
            raise ForbiddenError(f"`{field}` must begin with {self.prefix!r}")

    def _within(self, prefix: str | None) -> str:
        """The narrower of the caller's own prefix and the one that it asks for."""
        if prefix is None or self.prefix.startswith(prefix):
            return self.prefix
        self._check_key(prefix, "prefix")
        return prefix


class _RemoteTurn(Turn):
    """A turn's handle whose every answer has been through the screen."""

    def __init__(self, id: str, session: str, tracker: Tracker, screen: Screen) -> None:
        super().__init__(id, session, tracker)
        self._screen = screen

    @property
    def result(self) -> TurnResult:
        return self._screen.record(super().result)

    async def wait(self) -> TurnResult:
        with self._screen.errors():
            return await super().wait()

    def events(self, after: int = 0) -> AsyncIterator[tuple[int, AnyEvent]]:
        return _ScreenedEvents(super().events(after), self._screen)

    async def status(self) -> TurnStatus:
        with self._screen.errors():
            return self._screen.record(await super().status())

    async def interrupt(self) -> None:
        with self._screen.errors():
            await super().interrupt()

    async def steer(self, text: str) -> bool:
        with self._screen.errors():
            return await super().steer(text)


class _ScreenedEvents:
    """Leaves out `native` events, which a program that serves many sessions may send to all."""

    def __init__(self, events: AsyncIterator[tuple[int, AnyEvent]], screen: Screen) -> None:
        self._events, self._screen = events, screen

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, AnyEvent]:
        with self._screen.errors():
            async for seq, event in self._events:
                if not isinstance(event, Native):
                    return seq, self._screen.record(event)
        raise StopAsyncIteration


def _closed(method: str) -> HostError:
    return ForbiddenError(f"a remote caller cannot use {method}")
