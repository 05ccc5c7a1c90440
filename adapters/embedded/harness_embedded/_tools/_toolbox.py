"""The tools of one attempt, and the checks that a native call must pass."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

import anyio
import anyio.lowlevel
import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from harness_embedded._conversation import Call
from harness_embedded._folders import Folders, Refused
from harness_embedded._shell import Shell
from harness_embedded._tools._exec import Exec
from harness_embedded._tools._files import Edit, Read, Write
from harness_embedded._tools._native import CallContext, NativeResult, NativeTool, ToolRunner
from harness_protocol import (
    Attempt,
    FileChange,
    HostLink,
    PlanStep,
    ToolCall,
    ToolResult,
    ToolSpec,
    ToolStatus,
    events,
)
from harness_protocol.errors import CrashedError, SelectionError
from harness_protocol.plan import normalize_schema

_NATIVE: dict[str, type[NativeTool]] = {tool.name: tool for tool in (Read, Write, Edit, Exec)}


class _Step(msgspec.Struct):
    step: str
    status: Annotated[
        Literal["pending", "in_progress", "completed"],
        msgspec.Meta(extra_json_schema={"type": "string"}),
    ]


class _UpdatePlan(msgspec.Struct):
    """Show the user your plan for a task of several steps. Send the whole plan each time."""

    name: ClassVar[str] = "update_plan"

    plan: list[_Step]


class Toolbox:
    """The native and host tools of one attempt: it lists them in `specs`, and runs their calls.

    `has_acted` says that a native tool may have run, so the attempt is not safe to replay.
    """

    def __init__(
        self, attempt: Attempt, host: HostLink, folders: Folders, shell: Shell, runner: ToolRunner
    ) -> None:
        self._attempt, self._host, self._folders, self._shell = attempt, host, folders, shell
        self._runner, self.has_acted = runner, False
        if attempt.skills and self._objection(Read) and self._objection(Exec):
            raise SelectionError(
                "runtime embedded loads skills with the tool read, which the tool policy denies; "
                "allow it, or leave skills out"
            )
        offered = [tool for tool in _NATIVE.values() if self._objection(tool) is None]
        dialect = attempt.plan.schema_dialect
        own = (
            _spec(t, dialect, shell.limits if t is Exec else "") for t in (*offered, _UpdatePlan)
        )
        self.specs = [*own, *attempt.tools]

    async def run(self, calls: Sequence[Call]) -> None:
        """Run the calls of one reply, and give each its result.

        Host tools run concurrently. Native tools share the workspace, so they run one by one.
        """

        async def run_in_order(*queue: Call) -> None:
            for call in queue:
                await anyio.lowlevel.checkpoint_if_cancelled()  # `exec` starts before it awaits.
                call.result = await self._run(call)

        async with anyio.create_task_group() as group:
            for call in calls:
                if call.name not in _NATIVE:
                    group.start_soon(run_in_order, call)
            await run_in_order(*(call for call in calls if call.name in _NATIVE))

    async def _run(self, written: Call) -> ToolResult:
        call = ToolCall(id := written.id, written.name)
        try:
            call = replace(call, arguments=written.parse())
            if call.name == _UpdatePlan.name:
                return self._update_plan(msgspec.convert(call.arguments, _UpdatePlan))
            cls = _NATIVE.get(call.name)
            tool = msgspec.convert(call.arguments, cls, strict=False) if cls else None
        except (ValueError, msgspec.ValidationError) as error:
            native = call.name in (*_NATIVE, _UpdatePlan.name)
            self._host.emit(events.ToolStarted(id, call.name, call.arguments, native=native))
            return self._finish(
                id, "failed", NativeResult(f"Invalid arguments for {call.name}: {error}")
            )
        return await (self._run_native(call, tool) if tool else self._host.call_tool(call))

    def _update_plan(self, update: _UpdatePlan) -> ToolResult:
        self._host.emit(events.PlanUpdated(tuple(PlanStep(s.step, s.status) for s in update.plan)))
        return ToolResult("The plan is updated.")

    async def _run_native(self, call: ToolCall, tool: NativeTool) -> ToolResult:
        self._host.emit(tool.start_event(call))
        context = CallContext(
            self._folders,
            self._shell,
            lambda text: self._host.emit(events.ToolOutput(call.id, text)),
        )
        try:
            await self._clear(call, tool, context)
            self.has_acted = True
            done = await self._runner.run(tool, context)
        except Refused as refusal:
            return self._finish(call.id, "denied", NativeResult(str(refusal)))
        except (OSError, ValueError, CrashedError) as error:
            return self._finish(call.id, "failed", NativeResult(str(error)))
        return self._finish(call.id, "failed" if done.failed else "completed", done)

    async def _clear(self, call: ToolCall, tool: NativeTool, context: CallContext) -> None:
        if objection := self._objection(type(tool)):
            raise Refused(objection)
        if self._attempt.check_tools:
            # Arguments that the tool ignores must not mislead a hook, or a person who is asked.
            used = {k: v for k, v in call.arguments.items() if k in tool.__struct_fields__}
            changes = self._shown(await tool.planned_changes(context))
            checked = ToolCall(call.id, tool.policy_name, used, changes=changes)
            verdict = await self._host.check_tool(checked)
            if not verdict.allowed:
                raise Refused(verdict.reason or f"The host blocked this use of {call.name}.")
        approval = await self._runner.approval(tool, context)
        if approval and not await self._host.approve(replace(approval, item_id=call.id)):
            raise Refused("This was not approved, and did not run.")

    def _objection(self, tool: type[NativeTool]) -> str | None:
        if tool.policy_name in self._attempt.denied_tools:
            return f"The tool {tool.name} is denied by policy."
        if tool.needs_write_access and self._attempt.access == "read-only":
            return "The workspace is read-only."
        return None

    def _shown(self, changes: tuple[FileChange, ...]) -> tuple[FileChange, ...] | UnsetType:
        """A change quotes its file, and so would be a way around a rule against reading."""
        quotes = any(change.old_text for change in changes)
        return UNSET if quotes and self._objection(Read) else FileChange.to_show(changes)

    def _finish(self, id: str, status: ToolStatus, done: NativeResult) -> ToolResult:
        # The host delivers the event's media to the user. An image that the model only read is not
        # meant for the user, so the event leaves it out.
        changes = self._shown(done.changes)
        self._host.emit(events.ToolFinished(id, status, done.text, done.exit_code, changes=changes))
        return ToolResult(done.text, done.media, is_error=status != "completed")


@cache
def _spec(tool: Any, dialect: Any, note: str) -> ToolSpec:
    _, definitions = msgspec.json.schema_components([tool])
    schema = definitions.pop(tool.__name__)
    del schema["title"]
    description = f"{schema.pop('description')} {note}".strip()
    if definitions:
        schema["$defs"] = definitions
    return ToolSpec(tool.name, description, normalize_schema(schema, dialect)[0])
