"""A stored session, while an editor has it open."""

from collections.abc import Sequence
from contextlib import suppress

import anyio
import anyio.lowlevel
from msgspec.structs import replace

from harness_host import Host, HostError, Options
from harness_host._acp import _messages as wire
from harness_host._acp._content import read_blocks
from harness_host._acp._editor import Editor
from harness_host._acp._listing import title_of
from harness_host._acp._mcp import EditorServers
from harness_host._acp._options import Choices, turn_options
from harness_host._acp._prompt import Prompt
from harness_host.store._records import Setup
from harness_protocol import Tasks
from harness_protocol import _acp as acp
from harness_protocol.errors import InputError, StorageError
from harness_protocol.transport import REQUEST_CANCELLED, RequestId, RpcError


class UnknownSession(RpcError):
    def __init__(self, message: str) -> None:
        super().__init__(acp.RESOURCE_NOT_FOUND, message, InputError(message).info)


async def stored_setup(host: Host, key: str) -> Setup:
    """A session's setup. Raises `UnknownSession` if the session is not stored."""
    if (setup := await host._open_store().setup(key)) is None:
        raise UnknownSession(f"there is no session {key!r:.200}")
    return setup


class OpenSession:
    """Runs a session's prompts one after another, with the MCP servers that the editor named.

    The choices live in the store, where another process may change them, and are read for each
    prompt. The folder is this editor's own.
    """

    def __init__(
        self,
        key: str,
        cwd: str,
        servers: Sequence[acp.McpServer],
        setup: Setup,
        *,
        host: Host,
        editor: Editor,
        tasks: Tasks,
    ) -> None:
        self.key, self.place, self.editor = key, (cwd, tuple(servers)), editor
        self._host, self._cwd, self._tasks, self._shown = host, cwd, tasks, setup
        self._choices, self._servers = Choices(host), EditorServers(host, servers, cwd)
        self._prompts: dict[RequestId, Prompt] = {}
        self._title: str | None = None
        # An idle lock is taken with no pause, so requests get these in the order of the wire.
        self._running = anyio.Lock(fast_acquire=True)
        self._choosing = anyio.Lock(fast_acquire=True)

    async def prompt(self, id: RequestId, blocks: Sequence[wire.Block]) -> acp.PromptReply:
        prompt = Prompt(read_blocks(blocks), self.editor, self._cwd, self._tasks)
        self._prompts[id], reason = prompt, "cancelled"
        try:
            with prompt.scope:
                async with self._running:
                    reason = await self._run(prompt)
        except HostError:
            if not prompt.is_cancelled:
                raise
        finally:
            del self._prompts[id]
        if prompt.is_withdrawn:
            raise RpcError(REQUEST_CANCELLED, "the request was cancelled")
        return acp.PromptReply("cancelled" if prompt.is_cancelled else reason)

    def cancel(self) -> None:
        """Stop the prompt that is running, and those that wait behind it."""
        for prompt in self._prompts.values():
            prompt.cancel()

    def withdraw(self, id: RequestId) -> bool:
        """Stop one prompt, which then gets an error. False if it is not this session's."""
        if prompt := self._prompts.get(id):
            prompt.is_withdrawn = True
            prompt.cancel()
        return prompt is not None

    async def choose(self, option: str, value: str) -> acp.Setup:
        """Store a choice for later turns. Raises, and stores nothing, if it cannot work."""
        async with self._choosing:
            checked = await self._choices.choose(self.key, await self._setup(), option, value)
            # The check can take seconds, in which the session may have been changed or deleted.
            setup = replace(await self._setup(), **{option: getattr(checked, option)})
            await self._host._open_store().set_setup(self.key, setup)
            return self.show(setup)

    def show(self, setup: Setup) -> acp.Setup:
        """Describe a setup. A change is also sent to the editor, as options and as a mode."""
        before, self._shown = self._shown, setup
        described = self._choices.describe(setup)
        if setup != before:
            self.editor.send_nowait(acp.OptionsChanged(described.config_options or ()))
        if (access := self._choices.access(setup)) != self._choices.access(before):
            self.editor.send_nowait(acp.ModeChanged(access))
        return described

    async def aclose(self) -> None:
        """Stop the prompts, wait for their ends, and stop the session's MCP servers."""
        self.cancel()
        try:
            async with self._running:
                pass
        finally:
            with anyio.CancelScope(shield=True):
                await self._servers.aclose()

    async def _setup(self) -> Setup:
        return replace(await stored_setup(self._host, self.key), workspace=self._cwd)

    async def _run(self, prompt: Prompt) -> str:
        async with self._choosing:
            if (setup := await self._setup()) != self._shown:
                self.show(setup)
        tools, warnings = await self._servers.tools()
        for warning in warnings:
            self.editor.notify(warning)
        # The tools are the session's and not the turn's, so that a compaction has them too.
        options: Options = {**turn_options(setup), "tools": tools}
        session = self._host.session(self.key, **options)
        if await session._is_busy(await self._host._open_store().session_state(self.key)):
            self.editor.notify("another turn has this session, so this prompt waits for it", "info")
        await anyio.lowlevel.checkpoint_if_cancelled()
        reason = await prompt.run(session)
        if self._title is None:
            with suppress(StorageError):  # The turn has its end, which a title must not spoil.
                self._title = await title_of(self._host._open_store(), self.key)
            if self._title is not None:
                self.editor.send_nowait(wire.Titled(self._title))
        return reason
