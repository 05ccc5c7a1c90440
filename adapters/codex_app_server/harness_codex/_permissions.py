"""What Codex may do: the tool policy, and the approvals and questions that it puts to the host."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import UNSET, Raw
from msgspec.structs import replace

from harness_codex import _wire
from harness_codex._late import LateNews
from harness_codex._patches import item_changes
from harness_codex._sandbox import is_sealed
from harness_codex._scripts import is_from_script
from harness_codex._tools import (
    as_arguments,
    hooked_call,
    is_host_tool,
    script_of,
    unified_diff,
)
from harness_codex._translator import Translator
from harness_codex._wire import Json
from harness_protocol import (
    Approval,
    Attempt,
    HostLink,
    Question,
    ToolCall,
    ToolStatus,
    Verdict,
)
from harness_protocol.events import ToolFinished, ToolStarted
from harness_protocol.forms import form_content, form_questions
from harness_protocol.transport import METHOD_NOT_FOUND, RpcError, decode

# The policy does not apply to these tools, which touch nothing outside the conversation.
_UNCHECKED = ("update_plan", "request_user_input", "tool_search")
_OVER = Verdict(False, "the turn has ended")


class Permissions:
    """Answers the hooks, approvals and questions of one attempt's thread and its subagents."""

    def __init__(
        self,
        attempt: Attempt,
        thread_id: str,
        host: HostLink,
        translator: Translator,
        late: LateNews,
        *,
        hooked: bool,
    ) -> None:
        self._attempt, self._host, self._translator = attempt, host, translator
        self._thread_id, self._late, self._hooked = thread_id, late, hooked
        self._is_sealed = is_sealed(attempt)
        # With full access, we make Codex ask only so that the policy sees every call. No person
        # needs to be asked as well.
        self._policy_decides = (hooked or self._is_sealed) and attempt.access == "full"
        self.turn_ids: set[str | None] = set()
        """The Codex turns of the attempt's own thread, as opposed to those of its subagents."""
        self.changes: dict[str, list[_wire.Change]] = {}
        """Each patch's changes, by item. An approval names the item, but lacks its diff."""
        self._approved: set[str] = set()
        self._has_granted = False

    def may_have_widened(self, item_ids: set[str]) -> bool:
        """Whether a person's consent may have given one of these calls more than the turn has."""
        return self._has_granted or not self._approved.isdisjoint(item_ids)

    async def serve(self, method: str, params: Raw) -> object:
        if method not in _SERVED:
            self._translator.notice(f"refused a request that this host does not know: {method}")
            raise RpcError(METHOD_NOT_FOUND, f"unknown method {method}")
        shape, answer = _SERVED[method]
        return await answer(self, decode(params, shape, what=f"Codex's request {method}"))

    async def judge(self, hook: _wire.HookInput) -> Verdict:
        """Answer a hook: check a native call before it runs, or report it afterwards."""
        # Some releases run hooks for host tools too, which the host checks when they are called.
        if hook.tool_name in _UNCHECKED or is_host_tool(hook.tool_name, self._attempt.tools):
            return Verdict(True)
        call = hooked_call(hook)
        if hook.hook_event_name == "PostToolUse":
            # Codex has no item for some tools, nor for a command that its sandbox stopped.
            status: ToolStatus = "failed" if call.name == "exec" else "completed"
            self._report(call, ToolFinished(call.id, status, str(hook.tool_response or "")))
            return Verdict(True)
        if self._translator.is_completed:
            return _OVER  # Reporting a call now would turn the answer into commentary.
        if not self._is_own_script(call.id, hook.turn_id):
            return await self._check(call)
        with self._late.waiting():
            verdict = await self._check(call)
            if self._translator.is_paused and verdict.allowed:
                self._late.follow(call)
            elif self._translator.is_paused:
                self._late.add_refusal(call, verdict.reason or "")
        return verdict

    def _is_own_script(self, call_id: str, turn_id: str | None) -> bool:
        return is_from_script(call_id) and turn_id in self.turn_ids

    async def _check(self, call: ToolCall) -> Verdict:
        if self._translator.calls is not None:
            self._translator.calls.note_tool_call()  # Its item waits for the check, and any person.
        verdict = await self._host.check_tool(call)
        if verdict.allowed:
            self._translator.cleared[call.id] = _started(call)
            self._translator.acted = True
        else:
            self._report(call, ToolFinished(call.id, "denied", verdict.reason or ""))
        return verdict

    def _report(self, call: ToolCall, finished: ToolFinished) -> None:
        self._translator.report_unlisted(_started(call), finished)

    async def _decide(self, request: _wire.ApprovalRequest, approval: Approval) -> Json:
        if self._is_sealed and (approval.tool != "exec" or request.asks_for_more):
            accepted = False
        elif not self._is_own_script(request.item_id, request.turn_id):
            accepted = await self._is_accepted(request, approval)
        else:
            with self._late.waiting():
                accepted = await self._is_accepted(request, approval)
                if not (self._policy_decides or self._is_sealed):
                    self._late.follow(ToolCall(request.item_id, approval.tool, approval.arguments))
        if accepted and not (self._policy_decides or self._is_sealed):
            self._approved.add(request.item_id)
        return {"decision": "accept" if accepted else "decline"}

    async def _is_accepted(self, request: _wire.ApprovalRequest, approval: Approval) -> bool:
        """Nobody can approve what the policy denies, even if no hook has run for the call."""
        item_id = request.item_id
        if "network" not in approval.arguments:  # A command asks for that while it runs.
            approval = replace(approval, item_id=item_id)
        allowed = not self._hooked or item_id in self._translator.cleared
        if not allowed:
            patch = {"diff": approval.diff} if approval.diff else {}
            subagent = None if request.thread_id == self._thread_id else request.thread_id
            arguments = approval.arguments | patch
            call = ToolCall(item_id, approval.tool, arguments, subagent=subagent or UNSET)
            call = replace(call, changes=approval.changes)
            allowed = (await self._check(call)).allowed
        # In a sealed turn Codex asks only about a command that looks dangerous, such as `rm -f`,
        # and runs it in the sandbox all the same.
        needs_nobody = self._policy_decides or self._is_sealed
        return allowed and (needs_nobody or await self._host.approve(approval))

    async def _approve_command(self, request: _wire.ApprovalRequest) -> Json:
        command = script_of(request.command) if request.command else None
        arguments = _given(
            command=command,
            cwd=request.cwd,
            permissions=request.additional_permissions,
            network=request.network_approval_context,
        )
        approval = Approval(
            tool="exec", arguments=arguments, command=command, reason=request.reason
        )
        return await self._decide(request, approval)

    async def _approve_patch(self, request: _wire.ApprovalRequest) -> Json:
        changes = self.changes.pop(request.item_id, [])
        arguments = _given(paths=[change.path for change in changes], root=request.grant_root)
        approval = Approval(
            tool="apply_patch",
            arguments=arguments,
            diff=unified_diff(changes) or None,
            reason=request.reason,
            changes=item_changes(changes),
        )
        return await self._decide(request, approval)

    async def _grant(self, request: _wire.ApprovalRequest) -> Json:
        wanted = _given(**(request.permissions or {}))
        approval = Approval(tool="request_permissions", arguments=wanted, reason=request.reason)
        is_granted = not self._is_sealed and await self._host.approve(approval)
        self._has_granted |= is_granted
        return {"permissions": wanted if is_granted else {}, "scope": "turn"}

    async def _ask(self, request: _wire.InputRequest) -> Json:
        questions = [
            Question(
                id=asked.id,
                question=asked.question,
                header=asked.header,
                options=asked.options or (),
                is_other=asked.is_other,
                is_secret=asked.is_secret,
            )
            for asked in request.questions
        ]
        answers = await self._host.ask(questions)
        return {"answers": {id: {"answers": given} for id, given in answers.items()}}

    async def _elicit(self, request: _wire.Elicitation) -> Json:
        form, content = request.requested_schema, None
        meta = request.meta or {}
        if form and form.properties:
            questions = form_questions(form, header=f"{request.server_name}: {request.message}")
            content = form_content(form, await self._host.ask(questions))
        elif self._policy_decides and meta.get("codex_approval_kind") == "mcp_tool_call":
            content = {}
        else:  # With nothing to fill in, it asks for consent: to a tool call, or to visit a URL.
            arguments = as_arguments(meta.get("tool_params")) | _given(url=request.url)
            tool = f"mcp__{request.server_name}"
            if await self._host.approve(
                Approval(tool=tool, arguments=arguments, reason=request.message)
            ):
                content = {}
        return {"action": "decline" if content is None else "accept", "content": content}


def _started(call: ToolCall) -> ToolStarted:
    title = str(call.arguments.get("command", "")) if call.name == "exec" else ""
    return ToolStarted(
        call.id,
        call.name,
        call.arguments,
        title,
        subagent=call.subagent or None,
        changes=call.changes,
    )


def _given(**values: object) -> Json:
    return {name: value for name, value in values.items() if value is not None}


_SERVED: dict[str, tuple[type[_wire.Wire], Callable[[Permissions, Any], Awaitable[Json]]]] = {
    "item/commandExecution/requestApproval": (_wire.ApprovalRequest, Permissions._approve_command),
    "item/fileChange/requestApproval": (_wire.ApprovalRequest, Permissions._approve_patch),
    "item/permissions/requestApproval": (_wire.ApprovalRequest, Permissions._grant),
    "item/tool/requestUserInput": (_wire.InputRequest, Permissions._ask),
    "mcpServer/elicitation/request": (_wire.Elicitation, Permissions._elicit),
}
