"""What the CLI may do: the tool policy, and the approvals and questions for the host."""

import anyio.to_thread
import msgspec

from harness_claude._tools import QUESTION_TOOL, describe, is_native, our_name, permission
from harness_claude._translator import Translator
from harness_claude._wire import Asked, Json, Questions, ToolRequest
from harness_protocol import Attempt, HostLink, Option, Question, ToolCall


class Permissions:
    """Answers the two requests that the CLI makes before a tool call.

    Our hook, `before_tool`, sees every call. If the hook fails, the CLI blocks the call.
    `can_use_tool` then follows, but only for a call that needs a person's consent or asks a
    question.
    """

    def __init__(self, attempt: Attempt, host: HostLink, translator: Translator) -> None:
        self._attempt, self._host, self._translator = attempt, host, translator

    async def before_tool(self, request: ToolRequest) -> Json:
        attempt, tool, arguments = self._attempt, request.tool_name, request.tool_input
        if not is_native(tool):
            return _decision("allow")
        if attempt.check_tools:
            call = ToolCall(request.tool_use_id, our_name(tool), arguments)
            if not (verdict := await self._host.check_tool(call)).allowed:
                self._translator.decided(call.id, allowed=False)
                return _decision("deny", verdict.reason or "The host's policy denies this call.")
        self._translator.decided(request.tool_use_id, allowed=True)
        decision = permission(tool, arguments, attempt.access, attempt.workspace)
        if decision == "ask":
            return _decision("ask", f"this goes beyond {attempt.access} access")
        return _decision(decision) if decision else {}

    async def can_use_tool(self, request: ToolRequest) -> Json:
        if request.tool_name == QUESTION_TOOL:
            return _allow(request.input | {"answers": await self._ask(request.input)})
        if self._attempt.access == "full" or not is_native(request.tool_name):
            return _allow(request.input)
        approved = await self._host.approve(await anyio.to_thread.run_sync(describe, request))
        self._translator.decided(request.tool_use_id, allowed=approved)
        if approved:
            return _allow(request.input)
        return {"behavior": "deny", "message": "Approval for this call was denied."}

    async def _ask(self, arguments: Json) -> dict[str, str]:
        asked = msgspec.convert(arguments, Questions).questions
        questions = [_question(f"q{n}", one) for n, one in enumerate(asked, 1)]
        answers = await self._host.ask(questions)
        return {q.question: ", ".join(answers[q.id]) for q in questions if answers[q.id]}


def _decision(decision: str, reason: str = "") -> Json:
    output = {"permissionDecision": decision, "permissionDecisionReason": reason}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **output}}


def _allow(arguments: Json) -> Json:
    return {"behavior": "allow", "updatedInput": arguments}


def _question(id: str, asked: Asked) -> Question:
    return Question(
        id=id,
        question=asked.question,
        header=asked.header,
        options=tuple(Option(choice.label, choice.description) for choice in asked.options),
        is_other=True,
        multi_select=asked.multi_select,
    )
