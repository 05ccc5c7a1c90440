"""Setting up the agent's session for an attempt, and writing the prompt that goes with it."""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from harness_acp._choices import Choice, find_model
from harness_acp._connection import AcpConnection
from harness_acp._tool_server import ToolServer
from harness_protocol import Attempt, Binding, Entry, HostLink, Record, events, prompt_with_history
from harness_protocol.errors import SelectionError
from harness_protocol.transport import RpcError

# An agent takes a prompt that starts with one of these for a command of its own.
_COMMAND_MARKS = ("/", "$", "!")


class _BindingData(Record, frozen=True, kw_only=True):
    """What we keep in a binding. `instructions` is a digest of those that the agent has."""

    workspace: str = ""
    instructions: str = ""
    models: Choice | None = None


def can_continue(connection: AcpConnection, attempt: Attempt) -> bool:
    """Whether a running child has the bound session, up to date and set up as the attempt needs."""
    if connection.session_id is None:
        return True
    binding = attempt.binding
    return (
        binding is not None
        and _usable_data(attempt) is not None
        and binding.thread == connection.session_id
        and binding.revision in connection.revisions
        and connection.opened_with == _fixed_at_opening(connection, attempt)
    )


class Session:
    """The agent's session as one attempt uses it: the bound one if possible, else a new one."""

    def __init__(self, connection: AcpConnection, attempt: Attempt, host: HostLink) -> None:
        self._connection, self._attempt, self._host = connection, attempt, host
        self._data = _BindingData(workspace=attempt.workspace)
        self._history: Sequence[Entry] = attempt.missed
        self.resumed = False

    async def open(self, *, rebuild: bool) -> None:
        connection, attempt = self._connection, self._attempt
        binding, data = attempt.binding, None if rebuild else _usable_data(attempt)
        if connection.session_id is None and attempt.tools:
            connection.tool_server = ToolServer(
                connection.context, attempt.tools, connection.call_tool
            )
            connection.tool_server.listen()
        if binding and data and (connection.session_id or await self._reopen(binding, data)):
            self._data, self.resumed = data, True
        else:
            if binding is not None:
                self._history = await self._host.history()
            await connection.new_session(self._opening())
        connection.opened_with = _fixed_at_opening(connection, attempt)
        connection.revisions = (attempt.id, binding.revision) if binding else (attempt.id,)

    async def prepare(self) -> list[dict[str, str]]:
        """Choose the model and thinking level, store the binding, and return the prompt."""
        connection, attempt = self._connection, self._attempt
        await self._choose_model()
        await self._choose_thinking()
        models = connection.models and replace(connection.models, current=None)
        await self._store(models=models)
        instructions = attempt.instructions
        told = _has_system_prompt(connection) or self._data.instructions == _digest(instructions)
        return _prompt_blocks(attempt, self._history, None if told else instructions)

    async def confirm(self, *, compacted: bool) -> None:
        """Record that the agent has the instructions. Only a completed turn shows that."""
        told = _digest(self._attempt.instructions)
        if compacted and not _has_system_prompt(self._connection):
            told = ""  # They were in a message, which is now a summary.
        if told != self._data.instructions:
            await self._store(instructions=told)

    async def _store(self, **changes: Any) -> None:
        assert self._connection.session_id is not None
        self._data = replace(self._data, **changes)
        await self._host.bind(Binding(self._connection.session_id, self._data.to_dict()))

    async def _reopen(self, binding: Binding, data: _BindingData) -> bool:
        connection = self._connection
        if not await connection.reopen_session(binding.thread, self._opening(data.instructions)):
            return False
        # Some agents list their models only in a new session.
        connection.models = connection.models or data.models
        return True

    def _opening(self, earlier_instructions: str = "") -> dict[str, Any]:
        connection, text = self._connection, self._attempt.instructions
        servers = [connection.tool_server.entry] if connection.tool_server else []
        params: dict[str, Any] = {"cwd": self._attempt.workspace, "mcpServers": servers}
        if _has_system_prompt(connection) and (text or earlier_instructions):
            content = [{"type": "text", "text": text}] if text else []
            params["systemPrompt"] = {"mode": "append", "content": content}
        return params

    async def _choose_model(self) -> None:
        connection, route = self._connection, self._attempt.route
        if (choice := connection.models) is None:
            return
        value = find_model(choice, route, connection.name)
        if value not in (route.ref, route.model) and not (self.resumed and value == choice.current):
            self._host.emit(events.Notice(f"{connection.harness} serves {route.ref} as {value}"))
        if value != choice.current:
            await self._choose(choice, value)
        if connection.models and (kept := connection.models.current) != value:
            raise SelectionError(
                f"{connection.name} was asked for the model {value}, but kept {kept}"
            )

    async def _choose_thinking(self) -> None:
        connection, level = self._connection, self._attempt.thinking
        choice = connection.thinking
        if choice is not None and level in choice.values:
            connection.own_thinking = connection.own_thinking or choice.current
        elif level is not None:
            self._host.emit(events.Notice(f"{connection.harness} has no thinking level {level}"))
        if choice is not None:
            wanted = next((v for v in (level, connection.own_thinking) if v in choice.values), None)
            if wanted is not None and wanted != choice.current:
                await self._choose(choice, wanted)

    async def _choose(self, choice: Choice, value: str) -> None:
        try:
            await self._connection.choose(choice, value)
        except RpcError as error:
            raise SelectionError(
                f"{self._connection.name} refused to use {value}: {error}"
            ) from None


def _usable_data(attempt: Attempt) -> _BindingData | None:
    """The binding's data, unless its session is in another workspace. ACP cannot move one."""
    data = msgspec.convert(attempt.binding.data, _BindingData) if attempt.binding else None
    return data if data and data.workspace == attempt.workspace else None


def _fixed_at_opening(connection: AcpConnection, attempt: Attempt) -> object:
    return attempt.tools, _has_system_prompt(connection) and attempt.instructions


def _has_system_prompt(connection: AcpConnection) -> bool:
    return connection.can.session_capabilities.system_prompt is not None


def _digest(text: str) -> str:
    return text and hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _prompt_blocks(
    attempt: Attempt, history: Sequence[Entry], instructions: str | None
) -> list[dict[str, str]]:
    """The content of a `session/prompt`.

    `instructions` is None if the agent has them already, and empty to withdraw the earlier ones.
    """
    text = prompt_with_history(attempt.prompt, history)
    if not history and (instructions is not None or text.lstrip().startswith(_COMMAND_MARKS)):
        text = f"The user's new message:\n{text}"
    if instructions:
        text = (
            "Follow these instructions from now on, in place of any that were given this way.\n"
            f"<instructions>\n{instructions}\n</instructions>\n\n{text}"
        )
    elif instructions is not None:
        text = f"The earlier <instructions> no longer apply.\n\n{text}"
    images = ({"type": "image", "data": i.base64, "mimeType": i.mime_type} for i in attempt.images)
    return [{"type": "text", "text": text}, *images]
