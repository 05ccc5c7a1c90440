"""Gives an attempt the agent's session: the bound one if that can be had, else a new one."""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from harness_acp._agent import Agent
from harness_acp._choices import Choice, find_model
from harness_acp._prompt import prompt_blocks
from harness_acp._tool_server import ToolServer
from harness_protocol import Attempt, Binding, Entry, HostLink, Record, events
from harness_protocol.errors import SelectionError
from harness_protocol.transport import RpcError


class Memo(Record, frozen=True, kw_only=True):
    """A binding's data. `instructions` is the digest of those that the agent is known to have."""

    workspace: str = ""
    instructions: str = ""
    models: Choice | None = None


def can_continue(agent: Agent, attempt: Attempt) -> bool:
    """Whether a running child has the bound session, up to date and set up as the attempt needs."""
    if agent.session_id is None:
        return True
    binding = attempt.binding
    return (
        binding is not None
        and _usable_memo(attempt) is not None
        and binding.thread == agent.session_id
        and binding.revision in agent.revisions
        and agent.opened_with == _fixed_at_opening(agent, attempt)
    )


class Session:
    """The agent's session, as one attempt uses it."""

    def __init__(self, agent: Agent, attempt: Attempt, host: HostLink) -> None:
        self._agent, self._attempt, self._host = agent, attempt, host
        self._memo = Memo(workspace=attempt.workspace)
        self._history: Sequence[Entry] = attempt.missed
        self.resumed = False

    async def open(self, *, rebuild: bool) -> None:
        agent, attempt = self._agent, self._attempt
        binding, memo = attempt.binding, None if rebuild else _usable_memo(attempt)
        if agent.session_id is None and attempt.tools:
            agent.tool_server = ToolServer(agent.context, attempt.tools, agent.call_tool)
        if binding and memo and (agent.session_id or await self._reopen(binding, memo)):
            self._memo, self.resumed = memo, True
        else:
            if binding is not None:
                self._history = await self._host.history()
            await agent.new_session(self._opening())
        agent.opened_with = _fixed_at_opening(agent, attempt)
        agent.revisions = (attempt.id, binding.revision) if binding else (attempt.id,)

    async def prepare(self) -> list[dict[str, str]]:
        """Choose the model and thinking level, store the binding, and return the prompt."""
        agent, attempt = self._agent, self._attempt
        await self._choose_model()
        await self._choose_thinking()
        models = agent.models and replace(agent.models, current=None)
        await self._store(models=models)
        told = _has_system_prompt(agent) or self._memo.instructions == _digest(attempt.instructions)
        return prompt_blocks(attempt, self._history, None if told else attempt.instructions)

    async def confirm(self, *, compacted: bool) -> None:
        """Record that the agent has the instructions. Only a completed turn shows that."""
        told = _digest(self._attempt.instructions)
        if compacted and not _has_system_prompt(self._agent):
            told = ""  # They were in a message, which is now a summary.
        if told != self._memo.instructions:
            await self._store(instructions=told)

    async def _store(self, **changes: Any) -> None:
        assert self._agent.session_id is not None
        self._memo = replace(self._memo, **changes)
        await self._host.bind(Binding(self._agent.session_id, self._memo.to_dict()))

    async def _reopen(self, binding: Binding, memo: Memo) -> bool:
        agent = self._agent
        if not await agent.reopen_session(binding.thread, self._opening(memo.instructions)):
            return False
        agent.models = agent.models or memo.models  # Some list their models only in a new session.
        return True

    def _opening(self, earlier_instructions: str = "") -> dict[str, Any]:
        agent, text = self._agent, self._attempt.instructions
        servers = [agent.tool_server.entry] if agent.tool_server else []
        params: dict[str, Any] = {"cwd": self._attempt.workspace, "mcpServers": servers}
        if _has_system_prompt(agent) and (text or earlier_instructions):
            content = [{"type": "text", "text": text}] if text else []
            params["systemPrompt"] = {"mode": "append", "content": content}
        return params

    async def _choose_model(self) -> None:
        agent, route = self._agent, self._attempt.route
        if (choice := agent.models) is None:
            return
        value = find_model(choice, route, agent.name)
        if value not in (route.ref, route.model) and not (self.resumed and value == choice.current):
            self._host.emit(events.Notice(f"{agent.harness} serves {route.ref} as {value}"))
        if value != choice.current:
            await self._choose(choice, value)
        if agent.models and (kept := agent.models.current) != value:
            raise SelectionError(f"{agent.name} was asked for the model {value}, but kept {kept}")

    async def _choose_thinking(self) -> None:
        agent, level = self._agent, self._attempt.thinking
        choice = agent.thinking
        if choice is not None and level in choice.values:
            agent.own_thinking = agent.own_thinking or choice.current
        elif level is not None:
            self._host.emit(events.Notice(f"{agent.harness} has no thinking level {level}"))
        if choice is not None:
            wanted = next((v for v in (level, agent.own_thinking) if v in choice.values), None)
            if wanted is not None and wanted != choice.current:
                await self._choose(choice, wanted)

    async def _choose(self, choice: Choice, value: str) -> None:
        try:
            await self._agent.choose(choice, value)
        except RpcError as error:
            raise SelectionError(f"{self._agent.name} refused to use {value}: {error}") from None


def _usable_memo(attempt: Attempt) -> Memo | None:
    """The bound session's memo, unless it is in another workspace: ACP cannot move a session."""
    memo = msgspec.convert(attempt.binding.data, Memo) if attempt.binding else None
    return memo if memo and memo.workspace == attempt.workspace else None


def _fixed_at_opening(agent: Agent, attempt: Attempt) -> object:
    return attempt.tools, _has_system_prompt(agent) and attempt.instructions


def _has_system_prompt(agent: Agent) -> bool:
    return agent.can.session_capabilities.system_prompt is not None


def _digest(text: str) -> str:
    return text and hashlib.sha256(text.encode(errors="replace")).hexdigest()
