"""What the agent may do: the tool policy, and the approvals that it asks the host for."""

from harness_acp import _wire as wire
from harness_acp._tools import Call, CallTracker
from harness_protocol import Attempt, HostLink, ToolCall


class Permissions:
    """Answers one attempt's requests for permission. `asks_first` is the harness's setting.

    `refusals` has a sentence for each request that was rejected.
    """

    def __init__(
        self, attempt: Attempt, host: HostLink, calls: CallTracker, *, asks_first: bool
    ) -> None:
        self._attempt, self._host, self._calls = attempt, host, calls
        self._asks_first = asks_first
        self.refusals: list[str] = []

    async def answer(self, request: wire.PermissionRequest) -> object:
        """Allow or reject this one call. An `always` would outlive the policy that chose it."""
        # Of two options of one kind, agents list the milder first: to skip a call, then to stop.
        options = {option.kind: option.option_id for option in reversed(request.options)}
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
        if chosen is None:
            return wire.CANCELLED
        return {"outcome": {"outcome": "selected", "optionId": chosen}}

    async def _objection(self, call: Call, *, can_allow: bool) -> str | None:
        if not can_allow:
            return "the agent offered no way to allow just this call"
        if call.named_host_tool(tool.name for tool in self._attempt.tools):
            return None  # The host applies its policy when the call itself arrives.
        if self._attempt.check_tools:
            verdict = await self._host.check_tool(ToolCall(call.id, call.name, call.arguments))
            if not verdict.allowed:
                return verdict.reason or "the host's policy forbids it"
        # Full access needs no approval. But without `asksFirst` it is the only level on offer, so
        # the user has not chosen to go without, and we still ask.
        if self._attempt.access == "full" and self._asks_first:
            return None
        return None if await self._host.approve(call.approval()) else "it was not approved"
