"""`Agent`, which answers the requests of an editor."""

import os
import secrets
from contextlib import suppress
from typing import Any

import anyio
import anyio.lowlevel
from msgspec import Raw
from msgspec.structs import asdict, replace

from harness_host import Host
from harness_host._acp import _messages as wire
from harness_host._acp._editor import Editor
from harness_host._acp._history import read_history
from harness_host._acp._listing import list_sessions
from harness_host._acp._prompt import COMPACT
from harness_host._acp._session import OpenSession, UnknownSession, stored_setup
from harness_host._features import find_workspace
from harness_host._spec import launched_ids
from harness_host.server._server import complaint_about
from harness_host.store._records import Setup
from harness_protocol import Tasks, __version__
from harness_protocol import _acp as acp
from harness_protocol._kit.tasks import log
from harness_protocol.deadlines import CALL_STOP_SECONDS, TURN_STOP_SECONDS
from harness_protocol.errors import AbortedError, AuthError, HostError, InputError
from harness_protocol.transport import (
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    Peer,
    RequestId,
    RpcError,
    decode,
)

_GREETING = acp.Greeting(
    acp.PROTOCOL_VERSION,  # A client that cannot speak this one is to hang up.
    acp.Capabilities(
        load_session=True,
        prompt_capabilities=acp.PromptCapabilities(image=True, embedded_context=True),
        session_capabilities=acp.SessionCapabilities(resume={}, delete={}, list={}, close={}),
        mcp_capabilities=acp.McpCapabilities(http=True, sse=True),
    ),
    acp.AgentInfo("harness-host", __version__),
)


class Agent(Peer):
    """The host as an agent of the Agent Client Protocol, version 1. A session's id is its key."""

    def __init__(self, host: Host, tasks: Tasks) -> None:
        super().__init__("the editor", tasks)
        self._host = host
        self._client: acp.ClientCapabilities | None = None
        self._sessions: dict[str, OpenSession] = {}
        self._unanswered: set[anyio.Event] = set()

    async def aclose(self) -> None:
        """Interrupt the turns, give the open requests a bounded time, and close the host."""
        await anyio.lowlevel.checkpoint()  # Let the tasks of the last requests start.
        for session in self._sessions.values():
            session.cancel()
        with anyio.move_on_after(TURN_STOP_SECONDS):
            for answered in list(self._unanswered):
                await answered.wait()
        self.fail(AbortedError("the agent has stopped"))
        async with anyio.create_task_group() as closing:
            for session in self._sessions.values():
                closing.start_soon(session.aclose)
        await self._host.aclose()
        with anyio.move_on_after(CALL_STOP_SECONDS):
            await self.pipe.drain()
        self.pipe.close_sink()

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        if method not in wire.REQUESTS:
            raise RpcError(METHOD_NOT_FOUND, f"unknown method {method:.100}")
        if self._client is None and method != "initialize":
            raise RpcError(INVALID_REQUEST, f"send initialize before {method}")
        given = b"{}" if params == Raw(b"null") else params
        request = decode(given, wire.REQUESTS[method], what=f"the {method} request")
        self._unanswered.add(answered := anyio.Event())
        try:
            return await self._answer(method, request, id)
        except AuthError as error:
            raise RpcError(acp.AUTH_REQUIRED, error.message, error.info) from None
        finally:
            self._unanswered.remove(answered)
            answered.set()

    def on_notification(self, method: str, params: Raw) -> None:
        # In a task, so that it comes after the first step of each request that was read before it.
        if method in ("session/cancel", "$/cancel_request"):
            self.tasks.spawn(self._cancel, method, params)

    def on_abandoned(self, id: RequestId) -> None:
        with suppress(HostError):  # The caller's cancellation must not turn into an error.
            self.notify("$/cancel_request", acp.CancelRequest(id))

    def on_noise(self, line: bytes) -> None:
        if complaint := complaint_about(line):
            self.send(self.dialect.error(None, complaint))

    async def _answer(self, method: str, params: Any, id: RequestId) -> object:
        match method:
            case "initialize":
                self._client = params.client_capabilities or acp.ClientCapabilities()
                return _GREETING
            case "session/new":
                key = f"acp:{secrets.token_hex(8)}"
                setup = await self._open(key, Setup(), params)
                return acp.NewSession(session_id=key, **asdict(setup))
            case "session/load" | "session/resume":
                stored = await stored_setup(self._host, key := params.session_id)
                return await self._open(key, stored, params, replays=method == "session/load")
            case "session/list":
                cwd = params.cwd and _folder(params.cwd, check=False)
                return await list_sessions(self._host._open_store(), cwd or None, params.cursor)
            case "session/prompt":
                return await self._session(params).prompt(id, params.prompt)
            case "session/set_config_option":
                setup = await self._session(params).choose(params.config_id, params.value)
                return acp.Setup(setup.config_options)
            case "session/set_mode":
                await self._session(params).choose("access", params.mode_id)
            case "session/close":
                await self._close(self._session(params).key)
            case "session/delete":  # ACP asks for no error if there is no such session.
                await self._close(params.session_id)
                await self._host.session(params.session_id).delete()
        return {}

    async def _open(
        self, key: str, stored: Setup, params: wire.NewSession, *, replays: bool = False
    ) -> acp.Setup:
        assert self._client is not None
        host, servers = self._host, params.mcp_servers or ()
        cwd = _folder(params.cwd, check=not launched_ids(host.config))
        if (setup := replace(stored, workspace=cwd)) != stored:
            await host._open_store().set_setup(key, setup)
        editor = Editor(self, key, self._client)
        for update in await read_history(host, key, cwd, self._client) if replays else ():
            await editor.send([update])
        while (session := self._sessions.get(key)) and session.place != (cwd, servers):
            await self._close(key)
        session = self._sessions[key] = session or OpenSession(
            key, cwd, servers, setup, host=host, editor=editor, tasks=self.tasks
        )
        # This task first runs after the reply, before which an editor may not know the session.
        self.tasks.spawn(editor.send, [wire.Commands((COMPACT,))])
        return session.show(setup)

    async def _close(self, key: str) -> None:
        if session := self._sessions.pop(key, None):
            await session.aclose()

    def _session(self, params: wire.OfSession) -> OpenSession:
        if (session := self._sessions.get(key := params.session_id)) is None:
            raise UnknownSession(f"session {key!r:.200} is not open; load or resume it first")
        return session

    async def _cancel(self, method: str, params: Raw) -> None:
        try:
            if method == "session/cancel":
                key = decode(params, wire.OfSession, what=method).session_id
                if session := self._sessions.get(key):
                    session.cancel()
            elif (id := decode(params, acp.CancelRequest, what=method).request_id) is not None:
                self._withdraw(id)
        except HostError as error:  # A notification has no reply.
            log.warning("%s", error.message)

    def _withdraw(self, id: RequestId) -> None:
        if not any(session.withdraw(id) for session in self._sessions.values()):
            self.cancel_request(id)


def _folder(cwd: str, *, check: bool) -> str:
    if not os.path.isabs(cwd):
        raise InputError(f"cwd must be an absolute path, not {cwd!r:.200}")
    return find_workspace(cwd, check=check)
