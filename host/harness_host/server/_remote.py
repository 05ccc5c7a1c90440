"""`Remote`, the host as one remote caller may use it."""

from contextlib import nullcontext
from typing import Any

from msgspec.structs import replace

from harness_host import Host, Session, Turn, TurnOptions
from harness_host._errors import ConflictError, ForbiddenError, NotFoundError
from harness_host._handlers import Handlers
from harness_host._spec import RemoteLimits, TurnSpec, check_text
from harness_host.server import _messages as wire
from harness_host.server._choices import Choices
from harness_host.server._queries import answer_in, query, query_turn
from harness_host.server._remote_messages import REMOTE_METHODS, RemoteSubmitParams
from harness_host.server._screen import ScreenedTurn, screened, screening_errors
from harness_host.store._turn_records import RecentTurn
from harness_host.turns._submit import check_submitted
from harness_protocol import HostError, Record

# Neither quotes the id, so that another caller's gives the very same answer as an unknown one.
_NO_TURN = "there is no turn with that id"
_NO_REQUEST = "there is no request with that id"


class Remote:
    """Confines a caller to `REMOTE_METHODS`, and to the sessions whose keys begin with `prefix`.

    A key outside the prefix raises `ForbiddenError`, whether or not it is stored. The id of a turn
    or of a request outside it raises `NotFoundError`, as an unknown one does.

    A caller with a prefix is a tenant, and what it gets is screened. One with none may read every
    session, and gets errors and events whole.
    """

    def __init__(self, host: Host, prefix: str) -> None:
        if not isinstance(prefix, str):
            raise TypeError(f"a caller's prefix must be a string, not {type(prefix).__name__}")
        self.prefix = prefix
        self._host, self._choices = host, Choices(host)
        self._screening_errors = screening_errors if prefix else nullcontext

    async def query(self, method: str, params: Any) -> Record:
        """Answer a method of `REMOTE_METHODS`, given params of exactly the type that it names."""
        if method not in REMOTE_METHODS:
            raise _closed(method)
        if type(params) is not (expected := REMOTE_METHODS[method].params):
            raise TypeError(f"a remote {method} takes {expected.__name__}")
        with self._screening_errors():
            result = await self._confined(method, params)
        return screened(result) if self.prefix else result

    async def turn(self, id: str) -> Turn:
        """The handle of one of the caller's turns."""
        check_text(id, "a turn's id")
        with self._screening_errors():
            # `Host.turn` would store the end of a turn whose process has died, whosever it is.
            stored = await self._host._open_tracker().find(id)
        if stored is None or not stored.session.startswith(self.prefix):
            raise NotFoundError(_NO_TURN)
        handle = ScreenedTurn if self.prefix else Turn
        turn = handle(id, stored.session, self._host._open_tracker())
        if stored.state == "ended":
            await turn.status()  # So that `result` is there from the start.
        return turn

    async def recent_turns(self, session: str, limit: int) -> list[RecentTurn]:
        """A session's last turns, archived or not, oldest first."""
        self._check_key(session)
        with self._screening_errors():
            key, turns = self._host.session(session).key, self._host._open_store().turns
            return await turns.recent(key, limit)

    async def undo_last(self, turn_id: str, instead: RemoteSubmitParams) -> None:
        """Rewind one turn to make way for another, unless that one would be refused.

        Raises `ConflictError` if the turn is not the last of its conversation.
        """
        host = self._host
        with self._screening_errors():
            spec, handlers = self._prompt(session := self._session(instead), instead)
            await check_submitted(spec, handlers, host.config, host._selector, host._open_store())
            await host._open_branching().rewind(session.key, turn_id, only_last=True)

    async def deferred(self, session: str) -> dict[str, bool]:
        """Says of each open request of a session, by id, whether no handler will answer it."""
        self._check_key(session)
        with self._screening_errors():
            key, inbox = self._host.session(session).key, self._host._open_store().inbox
            return {request.id: request.is_deferred for request in await inbox.requests(key)}

    async def _confined(self, method: str, params: Any) -> Record:
        """Each method is named here with what confines it. Any other is refused."""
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
                return await self._compact(self._session(params))
            case "turn/submit":
                return await self._submit(*self._prompt(self._session(params), params))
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
        return await query(self._host, method, params)

    def _prompt(self, session: Session, params: RemoteSubmitParams) -> tuple[TurnSpec, Handlers]:
        options = TurnOptions(
            thinking=params.thinking,
            images=params.images,
            files=params.files,
            output=params.output_schema,
            if_busy=params.if_busy,
            idempotency_key=params.idempotency_key,
        )
        limits = RemoteLimits(
            timeout=params.timeout,
            max_tokens=params.max_tokens,
            max_tool_calls=params.max_tool_calls,
        )
        spec, handlers = session._spec("prompt", params.prompt, options)
        return replace(spec, remote=limits), handlers

    async def _compact(self, session: Session) -> wire.Submitted:
        """A worker runs it as it does the session's turns, so that it has their keys and limits."""
        state = await self._host._open_store().session_state(session.key)
        if not (state.turns or state.has_submitted):
            raise ConflictError(f"session {session.key} has nothing to compact")
        spec, handlers = session._spec("compact", "", {})
        return await self._submit(replace(spec, remote=RemoteLimits()), handlers)

    async def _submit(self, spec: TurnSpec, handlers: Handlers) -> wire.Submitted:
        id, _ = await self._host._submit(spec, handlers)
        return wire.Submitted(id)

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


def _closed(method: str) -> HostError:
    return ForbiddenError(f"a remote caller cannot use {method}")
