"""One `session/prompt`, from its turn's first event to its stop reason."""

from collections import defaultdict
from contextlib import AbstractAsyncContextManager

import anyio

from harness_host import ApprovalRequest, InputRequest, Session, Turn
from harness_host._acp import _messages as wire
from harness_host._acp._content import Content
from harness_host._acp._editor import Editor
from harness_host._acp._updates import Updates
from harness_host._errors import CallBudgetError, TokenBudgetError
from harness_host._handlers import Decision, Reply
from harness_protocol import Tasks
from harness_protocol.errors import AuthError, BudgetError
from harness_protocol.events import AnyEvent, ApprovalRequested, InputRequested

COMPACT = wire.Command("compact", "Shorten the history that the model is given")
_FLUSH_SECONDS = 0.5
_BUDGETS: dict[type, str] = {TokenBudgetError: "max_tokens", CallBudgetError: "max_turn_requests"}


class Prompt:
    """Runs a prompt's turn, and tells the editor of it.

    Whatever waits for the turn to begin must do so inside `scope`, so that `cancel` ends the wait.
    `is_withdrawn` says that `$/cancel_request` stopped it, which ACP answers with an error.
    """

    def __init__(self, content: Content, editor: Editor, cwd: str, tasks: Tasks) -> None:
        self._content, self._editor, self._tasks = content, editor, tasks
        self._updates = Updates(cwd, editor.client)
        self._turn: Turn | None = None
        self._told: defaultdict[str, anyio.Event] = defaultdict(anyio.Event)
        self.scope = anyio.CancelScope()
        self.is_cancelled = self.is_withdrawn = False

    def cancel(self) -> None:
        """Stop the turn. One that has begun is read to its end, which closes its tool calls."""
        self.is_cancelled = True
        if self._turn is None:
            self.scope.cancel()
        else:
            self._tasks.spawn(self._turn.interrupt)

    async def run(self, session: Session) -> str:
        """Return the stop reason. A failure that ACP has no stop reason for raises `HostError`."""
        flushing = self._tasks.spawn(self._flush_often)
        try:
            async with self._open_turn(session) as turn:
                self._turn = turn
                async for event in turn:
                    await self._tell(event)
        except BudgetError as error:
            if (reason := _BUDGETS.get(type(self._turn and self._turn._stopped_by))) is None:
                raise  # A harness has stopped by itself, and does not say at which limit.
            self._notify(error.message)
            return reason
        except AuthError as error:
            # Zed shows its own words in place of this error's, which say how to log in.
            self._notify(error.message, "error")
            raise
        finally:
            flushing.cancel()
        if turn.result.outcome in ("empty", "reasoning-only"):
            self._notify("the model ended its turn without an answer")
        return "cancelled" if turn.result.status == "interrupted" else "end_turn"

    def _open_turn(self, session: Session) -> AbstractAsyncContextManager[Turn]:
        text, files = self._content
        if text.strip() == f"/{COMPACT.name}" and not files:
            return session._stream_compaction()
        return session.stream(text, files=files, approve=self._approve, ask=self._ask)

    def _notify(self, text: str, severity: str = "warning") -> None:
        self._editor.send_nowait(*self._updates.notice(text, severity))

    async def _tell(self, event: AnyEvent) -> None:
        await self._editor.send(self._updates.feed(event))
        if isinstance(event, ApprovalRequested | InputRequested):
            self._told[event.id].set()

    async def _flush_often(self) -> None:
        while True:
            await anyio.sleep(_FLUSH_SECONDS)
            await self._editor.send(())  # Waits for a slow editor, which then gets only the latest.
            self._editor.send_nowait(*self._updates.flush())

    async def _approve(self, request: ApprovalRequest) -> Decision:
        # A handler can be called before the stream has given us the tool call that it is about.
        await self._told[request.id].wait()
        decision = await self._editor.approve(self._updates.tool_call(request))
        return False if self.is_cancelled else decision

    async def _ask(self, request: InputRequest) -> Reply:
        await self._told[request.id].wait()
        return await self._editor.ask(request)
