"""What the CLI may do: the tool policy, and the approvals and questions for the host."""

import os

import msgspec
from msgspec import UNSET

from harness_claude._edits import EDITING_TOOLS, planned_changes
from harness_claude._folder import ThreadFolder
from harness_claude._hidden import HiddenState
from harness_claude._launch import Launch
from harness_claude._loopback import list_servers
from harness_claude._skills import PLUGIN
from harness_claude._tools import (
    QUESTION_TOOL,
    SKILL_TOOL,
    SUBAGENT_TOOL,
    describe,
    is_native,
    our_name,
    permission,
    subject,
)
from harness_claude._translator import Translator
from harness_claude._wire import Asked, Json, Questions, ToolRequest
from harness_protocol import Attempt, HostLink, Option, Question, ToolCall, run_in_thread

_STOPPING = "The turn was interrupted before this call ran."
_HIDDEN = "That path is in the host's state directory or can hold a key, so tools cannot reach it."
# A worktree would be made by no call that we can check, and a remote agent would outlive the turn.
_NO_ISOLATION = "A subagent cannot be isolated here. Start it without `isolation`."
_NO_SKILL = "No skill has that name. The system prompt lists the skills."
_NETWORK_REQUEST = "SandboxNetworkAccess"


class Permissions:
    """Answers the two requests that the CLI makes before a tool call.

    Our hook, `before_tool`, sees every call. If the hook fails, the CLI blocks the call.
    `can_use_tool` then follows, but only for a call that needs a person's consent or asks a
    question. A call counts as denied until we have said yes, so that it is recorded as denied
    however a wait ends. `visited` are the folders in which commands have started.
    """

    def __init__(
        self,
        attempt: Attempt,
        host: HostLink,
        translator: Translator,
        hidden: HiddenState,
        launch: Launch,
        folder: ThreadFolder,
    ) -> None:
        self._attempt, self._host, self._translator = attempt, host, translator
        self._hidden, self._launch, self._folder = hidden, launch, folder
        self._subagents: dict[str, str] = {}
        self.visited: set[str] = set()

    def subagent_of(self, host_call_id: str) -> str | None:
        """The subagent that made a call of a host tool. Only our hook is told that."""
        return self._subagents.pop(host_call_id, None)

    async def before_tool(self, request: ToolRequest) -> Json:
        attempt, tool, id = self._attempt, request.tool_name, request.tool_use_id
        if not is_native(tool):
            if request.agent_id:
                self._subagents[id] = request.agent_id
            return _decision("allow")
        if request.agent_id:  # The frame that tells of a subagent's call can come after this.
            self._translator.start_tool(id, tool, request.tool_input, request.agent_id)
        self._translator.decided(id, allowed=False)
        try:
            objection = await self._objection(request)
            if objection is None and tool == "Bash":
                await self._prepare_command(request)
        except Exception:
            self._translator.undecided(id)  # The CLI reports the call as failed.
            raise
        if objection is not None or self._translator.stopping:
            return _decision("deny", objection or _STOPPING)
        decision = permission(tool, request.tool_input, attempt)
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
        if request.tool_name == _NETWORK_REQUEST and self._attempt.os_sandbox:
            return {"behavior": "deny", "message": "No approval lifts the sandbox."}
        is_users_wish = self._is_users_wish(request)
        if not (is_native(request.tool_name) or is_users_wish):
            return _allow(request.input)
        self._translator.decided(request.tool_use_id, allowed=False)
        is_sandboxed = request.tool_name == "Bash" and self._attempt.os_sandbox
        is_granted = (self._attempt.access == "full" or is_sandboxed) and not is_users_wish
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
        tool, arguments = request.tool_name, request.tool_input
        if self._hidden.forbids(request):
            return _HIDDEN
        if tool == SUBAGENT_TOOL and arguments.get("isolation"):
            return _NO_ISOLATION
        if tool == SKILL_TOOL:  # The CLI has some of its own that cannot be turned off.
            name = subject(tool, arguments).strip().removeprefix("/").removeprefix(f"{PLUGIN}:")
            if all(skill.name != name for skill in self._launch.skills):
                return _NO_SKILL
        id, subagent = request.tool_use_id, request.agent_id or UNSET
        if tool in EDITING_TOOLS:
            self._translator.changes[id] = await run_in_thread(planned_changes, arguments)
        if self._attempt.check_tools:
            changes = self._translator.changes.get(id, UNSET)
            call = ToolCall(id, our_name(tool), arguments, subagent=subagent, changes=changes)
            if not (verdict := await self._host.check_tool(call)).allowed:
                return verdict.reason or "The host's policy denies this call."
        return None

    async def _prepare_command(self, request: ToolRequest) -> None:
        self.visited.add(request.cwd)
        if self._launch.sandbox is not None and self._launch.sandbox.domains:
            await run_in_thread(lambda: self._folder.write_servers(list_servers()))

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
