"""What the CLI may do: the tool policy, and the approvals and questions for the host."""

import os

import msgspec

from harness_claude._hidden import HiddenState
from harness_claude._launch import Launch
from harness_claude._tools import QUESTION_TOOL, describe, is_native, our_name, permission, subject
from harness_claude._translator import Translator
from harness_claude._wire import Asked, Json, Questions, ToolRequest
from harness_protocol import Attempt, HostLink, Option, Question, ToolCall, run_in_thread

_STOPPING = "The turn was interrupted before this call ran."
_HIDDEN = "That path is in the host's state directory, which tools cannot reach."


class Permissions:
    """Answers the two requests that the CLI makes before a tool call.

    Our hook, `before_tool`, sees every call. If the hook fails, the CLI blocks the call.
    `can_use_tool` then follows, but only for a call that needs a person's consent or asks a
    question. A call counts as denied until we have said yes, so that it is recorded as denied
    however a wait ends.
    """

    def __init__(
        self,
        attempt: Attempt,
        host: HostLink,
        translator: Translator,
        hidden: HiddenState,
        launch: Launch,
    ) -> None:
        self._attempt, self._host, self._translator = attempt, host, translator
        self._hidden, self._launch = hidden, launch

    async def before_tool(self, request: ToolRequest) -> Json:
        attempt, tool, id = self._attempt, request.tool_name, request.tool_use_id
        if not is_native(tool):
            return _decision("allow")
        self._translator.decided(id, allowed=False)
        try:
            objection = await self._objection(request)
        except Exception:
            self._translator.undecided(id)  # The CLI reports the call as failed.
            raise
        if objection is not None:
            return _decision("deny", objection)
        decision = permission(tool, request.tool_input, attempt.access, attempt.workspace)
        if decision == "ask" or (attempt.access != "full" and self._changes_settings(request)):
            return _decision("ask", f"this goes beyond {attempt.access} access")
        output: Json = {"permissionDecision": decision} if decision else {}
        if narrowed := self._hidden.narrowed(request):
            output["updatedInput"] = narrowed
        self._translator.decided(id, allowed=True)
        return _hook_output("PreToolUse", output)

    def after_glob(self, request: ToolRequest) -> Json:
        shown = self._hidden.filtered(request)
        return _hook_output("PostToolUse", {"updatedToolOutput": shown} if shown else {})

    async def can_use_tool(self, request: ToolRequest) -> Json:
        if request.tool_name == QUESTION_TOOL:
            return _allow(request.input | {"answers": await self._ask(request.input)})
        is_users_wish = self._is_users_wish(request)
        if not (is_native(request.tool_name) or is_users_wish):
            return _allow(request.input)
        self._translator.decided(request.tool_use_id, allowed=False)
        is_granted = self._attempt.access == "full" and not is_users_wish
        approved = is_granted or await self._host.approve(await run_in_thread(describe, request))
        if self._translator.stopping:
            return {"behavior": "deny", "message": _STOPPING}
        if not approved:
            return {"behavior": "deny", "message": "Approval for this call was denied."}
        self._translator.decided(request.tool_use_id, allowed=True)
        return _allow(request.input)

    def _is_users_wish(self, request: ToolRequest) -> bool:
        """Whether the CLI asks because of the user's settings, which no access level overrules.

        Its own caution about a file that can run code is a `safetyCheck`. So is a path that the
        user has blocked, but that has a code.
        """
        if request.decision_reason_type == "rule" or request.matched_ask_rule:
            return True
        is_blocked = (request.decision_reason_code or "").endswith("_blocked")
        is_own_caution = request.decision_reason_type == "safetyCheck" and not is_blocked
        return self._launch.restricts_tools and not is_own_caution

    def _changes_settings(self, request: ToolRequest) -> bool:
        """Whether a call writes the user's settings, or a script that they have the CLI run."""
        if our_name(request.tool_name) != "apply_patch":
            return False
        launch, path = self._launch, subject(request.tool_name, request.tool_input)
        files = (str(launch.settings_file), *launch.scripts)
        guarded = (os.path.join(launch.workspace, file) for file in files)
        return os.path.realpath(path) in map(os.path.realpath, guarded)

    async def _objection(self, request: ToolRequest) -> str | None:
        if self._hidden.forbids(request):
            return _HIDDEN
        if self._attempt.check_tools:
            call = ToolCall(request.tool_use_id, our_name(request.tool_name), request.tool_input)
            if not (verdict := await self._host.check_tool(call)).allowed:
                return verdict.reason or "The host's policy denies this call."
        return _STOPPING if self._translator.stopping else None

    async def _ask(self, arguments: Json) -> dict[str, str]:
        asked = msgspec.convert(arguments, Questions).questions
        questions = [_question(f"q{n}", one) for n, one in enumerate(asked, 1)]
        answers = await self._host.ask(questions)
        return {q.question: ", ".join(answers[q.id]) for q in questions if answers[q.id]}


def _decision(decision: str, reason: str = "") -> Json:
    output = {"permissionDecision": decision, "permissionDecisionReason": reason}
    return _hook_output("PreToolUse", output)


def _hook_output(event: str, output: Json) -> Json:
    return {"hookSpecificOutput": {"hookEventName": event, **output}} if output else {}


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
