"""What the agent may do: the tool policy, and the approvals that it asks the host for."""

from msgspec import UNSET

from harness_acp import _wire as wire
from harness_acp._options import are_inside
from harness_acp._tools import Call, CallTracker
from harness_protocol import Attempt, HostLink, ToolCall
from harness_protocol import _acp as acp


class Permissions:
    """Answers one attempt's requests for permission. `asks_first` is the harness's setting.

    `asks_for_folders` is as in `Agent`. `refusals` has a sentence for each request that was
    rejected.
    """

    def __init__(
        self,
        attempt: Attempt,
        host: HostLink,
        calls: CallTracker,
        *,
        asks_first: bool,
        asks_for_folders: bool,
    ) -> None:
        self._attempt, self._host, self._calls = attempt, host, calls
        self._asks_first, self._asks_for_folders = asks_first, asks_for_folders
        self.refusals: list[str] = []
        self._parents: dict[str, str | None] = {}  # The objection to each, once it is checked.

    async def answer(self, request: acp.PermissionRequest) -> object:
        """Allow or reject this one call. An `always` would outlive the policy that chose it."""
        # Of two options of one kind, agents list the milder first: to skip a call, then to stop.
        options = {option.kind: option.option_id for option in reversed(request.options)}
        if "allow_once" in options and self._only_enters(request.tool_call):
            return _selected(options["allow_once"])
        call = self._calls.asked(request.tool_call)
        # A call of a host tool is the host's to report. One that was allowed before may have run.
        call.waiting = call.started and not call.allowed
        objection = await self._objection(call, can_allow="allow_once" in options)
        if objection is not None:
            self._calls.deny(call, objection)
            self.refusals.append(f"Your call of {call.name} did not run: {objection}.")
        else:
            call.waiting, call.allowed = False, True
        chosen = options.get("allow_once" if objection is None else "reject_once")
        return wire.CANCELLED if chosen is None else _selected(chosen)

    def _only_enters(self, asked: acp.CallFields) -> bool:
        """Whether it asks only to treat one of the attempt's folders like the workspace."""
        folders = (*self._attempt.readable, *self._attempt.writable)
        return self._asks_for_folders and asked.kind == "other" and _keeps_to(asked, folders)

    def _only_reads(self, call: Call) -> bool:
        # Codex gives this kind to a command too, which a yes would let out of its sandbox.
        is_read = call.fields.kind == "read" and call.has_input and "command" not in call.arguments
        return is_read and _keeps_to(call.fields, self._attempt.readable)

    async def _objection(self, call: Call, *, can_allow: bool) -> str | None:
        if not can_allow:
            return "the agent offered no way to allow just this call"
        if objection := await self._count_parent(call):
            return objection
        if call.named_host_tool(tool.name for tool in self._attempt.tools):
            return None  # The host applies its policy when the call itself arrives.
        if objection := await self._check(call):
            return objection
        if self._only_reads(call):
            return None
        # Full access needs no approval. But without `asksFirst` it is the only level on offer, so
        # the user has not chosen to go without, and we still ask.
        if self._attempt.access == "full" and self._asks_first:
            return None
        return None if await self._host.approve(call.approval()) else "it was not approved"

    async def _count_parent(self, call: Call) -> str | None:
        """A subagent starts unasked, so the budget would count that call after the subagent's."""
        parent = self._calls.parent_of(call)
        if parent is None or self._attempt.max_tool_calls is None:
            return None
        if parent.id not in self._parents:
            self._parents[parent.id] = await self._check(parent)
        return self._parents[parent.id]

    async def _check(self, call: Call) -> str | None:
        if not self._attempt.check_tools:
            return None
        subagent, changes = call.subagent or UNSET, call.changes
        checked = ToolCall(call.id, call.name, call.arguments, subagent=subagent, changes=changes)
        verdict = await self._host.check_tool(checked)
        return None if verdict.allowed else verdict.reason or "the host's policy forbids it"


def _keeps_to(call: acp.CallFields, folders: tuple[str, ...]) -> bool:
    return are_inside((place.path for place in call.locations or ()), folders)


def _selected(option: str) -> object:
    return {"outcome": {"outcome": "selected", "optionId": option}}
