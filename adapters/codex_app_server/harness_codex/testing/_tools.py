"""The tools that a scripted turn can use. Commands and edits are reported, but never run."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from harness_codex.testing._hooks import run_hooks
from harness_codex.testing._steps import Elicit, Json, McpCall, WebSearch
from harness_codex.testing._turn import Interrupted, Turn, new_id
from harness_protocol.script import Call, Patch, Plan, Question, Shell, Text, ToolUse

_TOOL_FAILED = {
    "success": False,
    "contentItems": [{"type": "inputText", "text": "dynamic tool request failed"}],
}


def start_command(turn: Turn, command: str, **fields: Any) -> Json:
    return turn.start_item(
        "commandExecution",
        "call",
        command=shlex.join(["/bin/bash", "-lc", command]),
        cwd=turn.thread.options["cwd"],
        commandActions=[{"type": "unknown", "command": command}],
        status="inProgress",
        **fields,
    )


def _hook_call(turn: Turn, name: str, arguments: Any) -> Json:
    ids = {"session_id": turn.thread.id, "turn_id": turn.id, "tool_use_id": new_id("call")}
    return {**ids, "tool_name": name, "tool_input": arguments}


@contextmanager
def _completing_if_interrupted(turn: Turn, item: Json, status: str) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        if not turn.thread.old:
            turn.complete_item(item, status=status)
        raise


def _is_sealed(policy: object) -> bool:
    """Whether Codex refuses to leave its sandbox under this approval policy, and asks nobody."""
    match policy:
        case "never" | {"granular": {"sandbox_approval": False}}:
            return True
    return False


def _is_approved(turn: Turn, item: Json, **params: Any) -> bool:
    method = f"item/{item['type']}/requestApproval"
    params |= {"itemId": item["id"], **turn.stamp("startedAtMs")}
    with _completing_if_interrupted(turn, item, "declined"):
        decision = turn.ask(method, waiting="waitingOnApproval", **params).get("decision")
    if decision in ("accept", "acceptForSession"):
        return True
    turn.complete_item(item, status="declined")
    if decision == "cancel":
        raise Interrupted
    return False


def _shell(turn: Turn, step: Shell) -> None:
    policy = turn.thread.options["approvalPolicy"]
    call = _hook_call(turn, "Bash", {"command": step.command})
    if not run_hooks(turn.thread, "PreToolUse", call) or (step.approval and _is_sealed(policy)):
        return  # Codex reports such a refusal only to the model, so the host sees nothing.
    item = start_command(turn, step.command, id=call["tool_use_id"])
    shown = {key: item[key] for key in ("command", "cwd", "commandActions")}
    asks = step.approval or policy == "untrusted"
    if asks and not _is_approved(turn, item, reason=step.approval, **shown):
        return
    turn.stream("item/commandExecution/outputDelta", Text(step.output, 1), itemId=item["id"])
    status = "failed" if step.exit_code else "completed"
    turn.complete_item(item, status=status, aggregatedOutput=step.output, exitCode=step.exit_code)
    run_hooks(turn.thread, "PostToolUse", {**call, "tool_response": step.output})


def _patch(turn: Turn, step: Patch) -> None:
    options = turn.thread.options
    asks = options["sandbox"] == "readOnly" or options["approvalPolicy"] == "untrusted"
    call = _hook_call(turn, "apply_patch", {"command": step.as_codex_patch()})
    may_not_ask = asks and _is_sealed(options["approvalPolicy"])
    if not run_hooks(turn.thread, "PreToolUse", call) or may_not_ask:
        return
    path = os.path.join(options["cwd"], step.path)
    changes = [{"path": path, "kind": {"type": "add"}, "diff": step.content}]
    item = turn.start_item(
        "fileChange", "call", id=call["tool_use_id"], changes=changes, status="inProgress"
    )
    if not asks or _is_approved(turn, item, reason=None, grantRoot=None):
        turn.complete_item(item, status="completed")


def _call(turn: Turn, step: Call) -> None:
    # Codex tells only the model of an unknown tool or malformed arguments.
    try:
        arguments = msgspec.json.decode(step.arguments)
    except ValueError:
        return
    if step.name not in turn.thread.tools:
        match step.name, arguments:
            case "update_goal", {"status": "complete" | "blocked" as status}:
                turn.update_goal(status=status)
        return
    named = {"namespace": turn.thread.tools[step.name], "tool": step.name, "arguments": arguments}
    item = turn.start_item("dynamicToolCall", "call", **named, status="inProgress")
    with _completing_if_interrupted(turn, item, "failed"):
        result = turn.ask("item/tool/call", callId=item["id"], **named)
    outcome = {key: result.get(key, failed) for key, failed in _TOOL_FAILED.items()}
    turn.complete_item(item, status="completed" if outcome["success"] else "failed", **outcome)


def _plan(turn: Turn, step: Plan) -> None:
    plan = [{"step": text, "status": state.replace("_p", "P")} for text, state in step.steps]
    turn.notify("turn/plan/updated", explanation=None, plan=plan)


def _question(turn: Turn, step: Question) -> None:
    options = [{"label": label, "description": label} for label in step.options]
    asked = {"id": "q", "header": "Question", "question": step.text, "options": options}
    turn.ask(
        "item/tool/requestUserInput",
        waiting="waitingOnUserInput",
        itemId=new_id("call"),
        questions=[{**asked, "isOther": True, "isSecret": False}],
        **({} if turn.thread.old else {"isBlocking": False}),
    )


def _elicit(turn: Turn, step: Elicit) -> None:
    form = {"mode": "form", "message": step.message, "requestedSchema": step.schema}
    turn.ask(
        "mcpServer/elicitation/request", waiting="waitingOnApproval", serverName="fake", **form
    )


def _mcp_call(turn: Turn, step: McpCall) -> None:
    named = {"server": step.server, "tool": step.tool, "arguments": step.arguments}
    item = turn.start_item("mcpToolCall", "call", **named, status="inProgress")
    result = {"content": [{"type": "text", "text": step.result}]}
    turn.complete_item(item, status="completed", result=result)


def _web_search(turn: Turn, step: WebSearch) -> None:
    item = turn.start_item("webSearch", "ws", query="")
    turn.complete_item(item, query=step.query, action={"type": "search", "query": step.query})


_TOOLS: dict[type[ToolUse], Callable[[Turn, Any], None]] = {
    Shell: _shell,
    Patch: _patch,
    Call: _call,
    Plan: _plan,
    Question: _question,
    Elicit: _elicit,
    McpCall: _mcp_call,
    WebSearch: _web_search,
}


def use_tool(turn: Turn, step: ToolUse) -> None:
    _TOOLS[type(step)](turn, step)
