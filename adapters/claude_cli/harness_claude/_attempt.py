"""One attempt as a turn of the CLI: started, watched and steered."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import anyio
from msgspec import Raw

from harness_claude import _wire as wire
from harness_claude._connection import ClaudeConnection
from harness_claude._hidden import HiddenState
from harness_claude._litter import tidying
from harness_claude._model_calls import ModelCalls
from harness_claude._permissions import Permissions
from harness_claude._receipt import Receipt
from harness_claude._translator import Translator
from harness_protocol import Attempt, AttemptResult, Entry, HostLink, Media, prompt_with_history
from harness_protocol.transport import Notices

_PDF = "application/pdf"
# The Messages API takes 32 MB in a request, and base64 adds a third. A PDF past this is only named.
_MOST_PDF_BYTES = 20 << 20
_STOP_SECONDS = 2


class ClaudeAttempt:
    """Runs one turn or compaction on a child. It exists before that child, for an early steer.

    `begun` is set once the prompt is sent, or never will be. `done` is set once the turn is over.
    """

    def __init__(self, attempt: Attempt, host: HostLink, *, compacts: bool) -> None:
        self.attempt, self.host, self._compacts = attempt, host, compacts
        self.translator = Translator(host.emit, attempt.route.model, attempt.denied_tools)
        self._model_calls = ModelCalls(host.emit) if attempt.traced else None
        self.notices = Notices(host.emit)
        self.begun, self.done = anyio.Event(), anyio.Event()
        self._connection: ClaudeConnection | None = None
        self._first_prompt: tuple[str, ...] = ()

    def receipt(self, earlier: Receipt) -> Receipt:
        """What the thread must hold now. One that gained no message must hold the `earlier`."""
        seen = self.translator
        messages = (*self._first_prompt, *seen.prompts, *seen.messages)
        return Receipt(
            revision=self.attempt.id,
            messages=tuple(filter(None, messages)) or earlier.messages,
            tip=seen.tip,
            whole=not seen.has_loose_ends,
        )

    async def run(self, connection: ClaudeConnection, missed: Sequence[Entry]) -> AttemptResult:
        """Send the prompt, with the entries that the thread has `missed`, and wait for the end.

        If the wait ends with a prompt still unanswered, this stops the turn and closes the child.
        """
        launch, folder = connection.launch, connection.folder
        hidden = HiddenState(connection.context, launch, folder.path)
        self.permissions = Permissions(
            self.attempt, self.host, self.translator, hidden, launch, folder
        )
        self.translator.usage.baseline = connection.spent
        visited = self.permissions.visited
        async with tidying(launch.workspace, visited) if launch.sandbox else nullcontext():
            return await self._run(connection, missed)

    async def _run(self, connection: ClaudeConnection, missed: Sequence[Entry]) -> AttemptResult:
        self._connection = connection
        connection.listener, connection.revision = self, self.attempt.id
        try:
            connection.warnings.deliver()
            if self._compacts:
                self._compact(prompt_with_history("", missed))
            else:
                media = (*self.attempt.images, *_documents(self.attempt.files))
                self._prompt(prompt_with_history(self.attempt.prompt, missed), media)
                self._first_prompt = tuple(self.translator.prompts)
            self.begun.set()
            await connection.wait_alive(self.done, lambda: self._probe(connection))
        finally:
            self._connection = None
            try:
                if self.translator.prompts:
                    # We go on listening, for the calls and the tokens that the CLI has yet to tell.
                    self.translator.stopping = connection.failure is None
                    await connection.stop(self.done)
            finally:
                connection.listener, connection.spent = None, self.translator.usage.baseline
                self.translator.close()
                if self._model_calls is not None:
                    self._model_calls.close(self.translator)
        if self.translator.result is None:
            connection.check()
        assert self.translator.result is not None
        return self.translator.result

    async def steer(self, text: str) -> bool:
        if self._compacts:
            return False
        await self.begun.wait()
        if self._connection is None or self.done.is_set():
            return False
        self._prompt(text)
        return True

    def feed(self, kind: str, frame: Raw) -> None:
        if self._model_calls is not None:
            self._model_calls.feed(kind, frame)
        self.translator.feed(kind, frame)
        if self.translator.result is not None:
            self.done.set()

    async def meter(self) -> None:
        """Before a model call, report the tokens of the earlier ones that were not streamed to us.

        If that uses up the budget, hold the call back while the host stops the turn.
        """
        usage, limit = self.translator.usage, self.attempt.max_tokens
        if not (self.translator.has_subagents or limit is not None):
            return
        if self._connection is not None and (baseline := usage.baseline) is not None:
            totals = await self._connection.totals()
            if totals and not self.done.is_set() and usage.meter(totals, baseline):
                self.host.emit(usage.reading())
        if limit is not None and (usage.reading().total_tokens or 0) > limit:
            with anyio.move_on_after(_STOP_SECONDS):
                await self.done.wait()

    def _prompt(self, text: str, media: Sequence[Media] = ()) -> None:
        """Send a user message, in which the CLI expands no `/command` and no `@file`."""
        content = [*map(_block, media), *([{"type": "text", "text": text}] if text else [])]
        self._send_user(content if media else text, client_composed=True)

    def _compact(self, missed: str) -> None:
        """Add what the thread missed, without asking the model. Then have it all summarised."""
        if missed:
            self._send_user(missed, client_composed=True, shouldQuery=False)
            self._first_prompt = tuple(self.translator.prompts)
        self._send_user("/compact")

    def _send_user(self, content: object, **flags: bool) -> None:
        assert self._connection is not None
        id, message = str(uuid.uuid4()), {"role": "user", "content": content}
        self._connection.notify("user", {"uuid": id, "message": message, **flags})
        self.translator.prompts.add(id)

    async def _probe(self, connection: ClaudeConnection) -> None:
        """Ask the CLI about a silent turn. If it has answered and is idle, we missed the end."""
        if self.translator.tip is None:
            await connection.request("get_binary_version", {}, object, lane="urgent")
            return
        # Only `initialize` tells the CLI's state. It also makes the CLI repeat its open requests,
        # so we use it only after an answer, when there are none.
        state = await connection.request("initialize", {}, wire.Greeting, lane="urgent")
        if state.session_state == "idle":
            self.translator.end_unannounced()
            self.done.set()


def _documents(files: Sequence[Media]) -> Iterator[Media]:
    """The files whose content goes into the prompt, which already names every file's path."""
    room = _MOST_PDF_BYTES
    for file in files:
        if file.mime_type == _PDF and len(file.data) <= room:
            room -= len(file.data)
            yield file


def _block(media: Media) -> wire.Json:
    source = {"type": "base64", "media_type": media.mime_type, "data": media.base64}
    return {"type": "document" if media.mime_type == _PDF else "image", "source": source}
