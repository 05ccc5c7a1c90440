"""Setting up the agent's session for an attempt, and writing the prompt that goes with it."""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from harness_acp._choices import Choice, find_model
from harness_acp._connection import AcpConnection
from harness_acp._modes import SANDBOXED, fitting_mode
from harness_acp._options import file_blocks, require_network
from harness_acp._recall import Ending
from harness_acp._tool_server import ToolServer
from harness_protocol import Attempt, Binding, Entry, HostLink, Record, events, prompt_with_history
from harness_protocol.errors import SelectionError

# An agent takes a prompt that starts with one of these for a command of its own.
_COMMAND_MARKS = ("/", "$", "!")
# ACP leaves open what a session keeps of a prompt that was cancelled or failed. gemini-cli can drop
# it, and an agent that was killed may never have read it.
_MAY_FORGET = "did not complete its last turn, so it may not remember that turn"
# An agent may keep its earlier system prompt if it is sent none, and ACP forbids an empty one.
_NO_INSTRUCTIONS = "There are no further instructions."
_THINKING_SYNONYMS: dict[str | None, str] = {"off": "none"}


class _BindingData(Record, frozen=True, kw_only=True):
    """What we keep in a binding. `instructions` is a digest of those that the agent has.

    `unfinished` says that the last prompt did not complete. If it did, `ending` is how it ended,
    and `spent` what the session had cost by then. `replaced` are the agent's sessions that this one
    was rebuilt from, which are erased with it. `project_instructions`, `skills` and `writable` are
    those of the last attempt.
    """

    workspace: str = ""
    instructions: str = ""
    models: Choice | None = None
    modes: Choice | None = None
    unfinished: bool = False
    ending: Ending | None = None
    spent: float | None = None
    can_delete: bool = True
    replaced: tuple[str, ...] = ()
    project_instructions: bool = True
    skills: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()


def deletable_sessions(binding: Binding) -> tuple[str, ...]:
    """The ids of the agent's sessions behind a binding, unless it is known to delete none."""
    data = msgspec.convert(binding.data, _BindingData)
    return (*data.replaced, binding.thread) if data.can_delete else ()


async def keep_mode(connection: AcpConnection, attempt: Attempt) -> bool:
    """Put the agent in the mode that fits the attempt, and say whether that took a change."""
    if (modes := connection.modes) is None or not connection.settings.asks_first:
        return False
    mode = fitting_mode(modes, attempt, connection.name)
    if mode in SANDBOXED and "exec" in attempt.denied_tools and not connection.agent.drops_shell:
        raise SelectionError(
            f"{connection.name} cannot enforce a rule against exec, since it runs commands in its "
            "sandbox without asking; allow exec, or use another runtime"
        )
    if mode is None or mode == modes.current:
        return False
    await connection.choose_mode(modes, mode)
    return True


def as_message(text: str) -> str:
    """A user's text, written so that the agent does not take it for a command."""
    return _headed(text) if text.lstrip().startswith(_COMMAND_MARKS) else text


def can_continue(connection: AcpConnection, attempt: Attempt) -> bool:
    """Whether a running child has the bound session, up to date and set up as the attempt needs."""
    if connection.session_id is None:
        return True
    binding = attempt.binding
    return (
        binding is not None
        and _usable_data(connection, attempt) is not None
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
        binding, data = attempt.binding, None if rebuild else _usable_data(connection, attempt)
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
                self._data = replace(self._data, replaced=deletable_sessions(binding))
            await connection.new_session(self._opening())
            if connection.agent.titles_apart and (attempt.env or attempt.credentials):
                await connection.set_title("harness-host")
        connection.opened_with = _fixed_at_opening(connection, attempt)
        connection.revisions = (attempt.id, binding.revision) if binding else (attempt.id,)

    async def prepare(self) -> list[dict[str, Any]]:
        """Choose the model, thinking level and mode, store the binding, and return the prompt."""
        connection, attempt = self._connection, self._attempt
        await self._choose_model()
        await self._choose_thinking()
        is_pinned = self.resumed and connection.agent.pins_system_prompt
        if _has_system_prompt(connection) and not is_pinned:
            self._data = replace(self._data, instructions=_digest(attempt.instructions))
        if self._data.unfinished and attempt.continuation is None:
            self._host.emit(events.Notice(f"{connection.harness} {_MAY_FORGET}"))
        await keep_mode(connection, attempt)  # Last, since a change of model can change it.
        require_network(connection, attempt)
        binding = self._binding(
            models=connection.models and replace(connection.models, current=None),
            modes=connection.modes and replace(connection.modes, current=None),
            can_delete=connection.can.session_capabilities.delete is not None,
            unfinished=True,
            ending=None,
            spent=None,
            project_instructions=attempt.project_instructions,
            skills=attempt.skills,
            writable=attempt.writable,
        )
        await self._host.bind(binding)
        told = self._data.instructions == _digest(attempt.instructions)
        blocks = _prompt_blocks(attempt, self._history, None if told else attempt.instructions)
        return [*blocks, *file_blocks(connection, attempt)]

    def completed(self, *, compacted: bool) -> Binding:
        """The binding after a completed turn, which shows that the agent has the instructions."""
        told = _digest(self._attempt.instructions)
        if compacted and not _has_system_prompt(self._connection):
            told = ""  # They were in a message, which is now a summary.
        ending, spent = self._connection.said.ending, self._connection.spent
        return self._binding(instructions=told, unfinished=False, ending=ending, spent=spent)

    def _binding(self, **changes: Any) -> Binding:
        assert self._connection.session_id is not None
        self._data = replace(self._data, **changes)
        return Binding(self._connection.session_id, self._data.to_dict())

    async def _reopen(self, binding: Binding, data: _BindingData) -> bool:
        connection = self._connection
        opening = self._opening(data.instructions)
        connection.spent = data.spent
        if not await connection.reopen_session(binding.thread, opening, data.ending):
            return False
        # Some agents list their models and modes only in a new session.
        connection.models = connection.models or data.models
        connection.modes = connection.modes or data.modes
        return True

    def _opening(self, earlier_instructions: str = "") -> dict[str, Any]:
        connection, text = self._connection, self._attempt.instructions
        servers = [connection.tool_server.entry] if connection.tool_server else []
        params: dict[str, Any] = {"cwd": self._attempt.workspace, "mcpServers": servers}
        if _has_system_prompt(connection) and (text or earlier_instructions):
            if text and connection.agent.pins_system_prompt:
                text = _tagged(text)  # So that a later message can replace them.
            content = [{"type": "text", "text": text or _NO_INSTRUCTIONS}]
            params["systemPrompt"] = {"mode": "append", "content": content}
        takes_folders = connection.can.session_capabilities.additional_directories is not None
        if self._attempt.writable and takes_folders:
            params["additionalDirectories"] = self._attempt.writable
        if meta := connection.agent.session_meta:
            params["_meta"] = meta(connection.settings, self._attempt)
        return params

    async def _choose_model(self) -> None:
        connection, route = self._connection, self._attempt.route
        if (choice := connection.models) is None:
            return
        value = find_model(choice, route, connection.name)
        if value not in (route.ref, route.model) and not (self.resumed and value == choice.current):
            self._host.emit(events.Notice(f"{connection.harness} serves {route.ref} as {value}"))
        if value != choice.current:
            await connection.choose(choice, value)
        if connection.models and (kept := connection.models.current) != value:
            raise SelectionError(
                f"{connection.name} was asked for the model {value}, but kept {kept}"
            )

    async def _choose_thinking(self) -> None:
        connection, choice = self._connection, self._connection.thinking
        level: str | None = self._attempt.thinking
        if choice is not None and _THINKING_SYNONYMS.get(level) in choice.values:
            level = _THINKING_SYNONYMS[level]
        if choice is not None and level in choice.values:
            connection.own_thinking = connection.own_thinking or choice.current
        elif level is not None:
            self._host.emit(events.Notice(f"{connection.harness} has no thinking level {level}"))
        if choice is not None:
            wanted = next((v for v in (level, connection.own_thinking) if v in choice.values), None)
            if wanted is not None and wanted != choice.current:
                await connection.choose(choice, wanted)


def _usable_data(connection: AcpConnection, attempt: Attempt) -> _BindingData | None:
    """The binding's data, unless its session will not do.

    ACP cannot move a session to another workspace. And a parked turn cannot go on in a session that
    may have dropped the user's message. Nor can a session forget a workspace's instructions or a
    list of skills, or be sure to read the former later. And codex-acp resumes a session with the
    folders in which it could write before.
    """
    if attempt.continuation is not None and not connection.agent.keeps_stopped_turns:
        return None
    data = msgspec.convert(attempt.binding.data, _BindingData) if attempt.binding else None
    if data is None or not set(data.skills) <= set(attempt.skills):
        return None
    if not set(data.writable) <= set(attempt.writable):
        return None
    is_alike = data.project_instructions == attempt.project_instructions
    return data if is_alike and data.workspace == attempt.workspace else None


def _fixed_at_opening(connection: AcpConnection, attempt: Attempt) -> object:
    return attempt.tools, attempt.writable, _has_system_prompt(connection) and attempt.instructions


def _has_system_prompt(connection: AcpConnection) -> bool:
    return connection.can.session_capabilities.system_prompt is not None


def _digest(text: str) -> str:
    return text and hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _tagged(instructions: str) -> str:
    return f"<instructions>\n{instructions}\n</instructions>"


def _headed(text: str) -> str:
    return f"The user's new message:\n{text}"


def _prompt_blocks(
    attempt: Attempt, history: Sequence[Entry], instructions: str | None
) -> list[dict[str, str]]:
    """The content of a `session/prompt`.

    `instructions` is None if the agent has them already, and empty to withdraw the earlier ones.
    """
    text = prompt_with_history(attempt.prompt, history)
    if not history:
        text = as_message(text) if instructions is None else _headed(text)
    if instructions:
        text = (
            "Follow these instructions from now on, in place of any that were given this way.\n"
            f"{_tagged(instructions)}\n\n{text}"
        )
    elif instructions is not None:
        text = f"The earlier <instructions> no longer apply.\n\n{text}"
    images = ({"type": "image", "data": i.base64, "mimeType": i.mime_type} for i in attempt.images)
    return [{"type": "text", "text": text}, *images]
