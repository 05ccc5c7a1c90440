"""A turn's events, as ACP's `session/update`s. A state machine with no I/O."""

import itertools
import uuid
from collections import Counter

from harness_host._acp._blocks import said, text_block
from harness_host._acp._calls import Call
from harness_host._handlers import ApprovalRequest
from harness_protocol import ToolStatus, events, plain_text
from harness_protocol import _acp as acp

WITHDRAWN = "\n\n*(The message above was withdrawn.)*"
_PLAN_ID = "plan"


def notice(text: str, client: acp.ClientCapabilities, severity: str = "warning") -> acp.Update:
    """Something for the user to know. A client without notices gets a paragraph of its own."""
    text = plain_text(text).strip() or severity
    if not client.shows_notices:
        paragraph = text_block(f"**{severity.capitalize()}:** {text}\n\n")
        return acp.MessageChunk(paragraph, f"notice-{uuid.uuid4().hex}")
    title, _, description = text.partition("\n")
    return acp.Advice(title, description or None, severity)


class Updates:
    """Translates one turn. Feed it every event, and send what it returns, in order.

    `Usage` gives no update: ACP's tells how full the context is, which our counts do not.
    """

    def __init__(self, cwd: str, client: acp.ClientCapabilities) -> None:
        self._cwd, self._client, self._turn = cwd, client, ""
        self._uses: Counter[str] = Counter()
        self._drafts: dict[str, tuple[str, list[str]]] = {}  # The id and the text so far.
        self._thoughts: dict[str, str] = {}
        self._mid_paragraph: str | None = None  # The message that the latest update added to.
        self._calls: dict[str, Call] = {}
        self._asked: dict[str, str] = {}  # The key in `_calls`, by the id of an open approval.
        self._subagents: dict[str, int] = {}
        self._plan = events.PlanUpdated()
        self._plan_call = self._compaction = ""

    def feed(self, event: events.AnyEvent) -> list[acp.Update]:
        updates = self._translate(event)
        if any(isinstance(each, acp.CallBegun) for each in updates):
            self._mid_paragraph = None
        return updates

    def flush(self) -> list[acp.Update]:
        """The output of running tools that was held back, to bound how much is sent."""
        return list(itertools.chain(*(call.flush() for call in self._calls.values())))

    def notice(self, text: str, severity: str = "warning") -> list[acp.Update]:
        """A notice that does not run into the message before it."""
        told = notice(text, self._client, severity)
        return [told] if self._client.shows_notices else [*self._break_unless_in(None), told]

    def tool_call(self, approval: events.ApprovalRequested | ApprovalRequest) -> acp.CallFields:
        """The `toolCall` of the request for permission, once the approval's event has been fed."""
        call = self._calls.get(self._asked.get(approval.id, ""))
        return (call or Call.asked_by(approval.id, approval, self._cwd)).for_approval(approval)

    def _translate(self, event: events.AnyEvent) -> list[acp.Update]:
        match event:
            case events.TextDelta(item_id, text):
                return self._say(item_id, text)
            case events.ReasoningDelta(item_id, text) if text:
                if item_id not in self._thoughts:
                    self._thoughts[item_id] = self._new_id(f"thought-{item_id}")
                return [acp.ThoughtChunk(text_block(text), self._thoughts[item_id])]
            case events.ToolOutput(item_id, text) if item_id in self._calls:
                return self._calls[item_id].add_output(text)
            case events.Message():
                return self._end_message(event)
            case events.MessageDiscarded(item_id):
                return self._withdraw(item_id)
            case events.ToolStarted():
                return self._start(event)
            case events.ToolFinished():
                return self._finish(event)
            case events.ApprovalRequested():
                return self._ask(event)
            case events.ApprovalDecided() if event.id in self._asked:
                return self._decide(event)
            case events.PlanUpdated():
                return self._show_plan(event)
            case events.Compaction():
                return self._compact(event)
            case events.Notice():
                return self.notice(event.message, "info" if event.kind == "retry" else "warning")
            case events.TurnStarted():
                self._turn = event.turn_id
            case events.TurnEnded():
                return self._end(is_interrupted=event.result.status == "interrupted")
        return []

    def _new_id(self, name: str) -> str:
        """An id that is unique in the session. A runtime's own may recur in each attempt."""
        self._uses[name] += 1
        return f"{self._turn}:{self._uses[name]}:{name}"

    def _say(self, item_id: str, text: str) -> list[acp.Update]:
        if not text:
            return []
        if item_id not in self._drafts:
            self._drafts[item_id] = self._new_id(f"message-{item_id}"), []
        id, parts = self._drafts[item_id]
        parts.append(text)
        return [*self._break_unless_in(id), acp.MessageChunk(text_block(text), id)]

    def _break_unless_in(self, id: str | None) -> list[acp.Update]:
        """End another message's paragraph, for the clients that join all chunks in a row."""
        other, self._mid_paragraph = self._mid_paragraph, id
        return [] if other in (None, id) else [acp.MessageChunk(text_block("\n\n"), other)]

    def _end_message(self, message: events.Message) -> list[acp.Update]:
        id, text = message.item_id, message.text
        shown = "".join(self._drafts[id][1]) if id in self._drafts else ""
        if text.startswith(shown):
            return self._say(id, text[len(shown) :])
        return [] if text.strip() == shown.strip() else self._withdraw(id) + self._say(id, text)

    def _withdraw(self, item_id: str) -> list[acp.Update]:
        """Version 1 cannot take text back, so we mark it."""
        updates = self._say(item_id, WITHDRAWN) if item_id in self._drafts else []
        self._drafts.pop(item_id, None)
        return updates

    def _start(self, started: events.ToolStarted) -> list[acp.Update]:
        key, owner = started.item_id, ""
        if key not in self._calls:
            self._calls[key] = Call(self._new_id(key), started, self._cwd)
        if started.subagent:
            number = self._subagents.setdefault(started.subagent, len(self._subagents) + 1)
            owner = f"Subagent {number}: "
        return [self._calls[key].start(started, owner, is_waiting=key in self._asked.values())]

    def _finish(self, end: events.ToolFinished) -> list[acp.Update]:
        unseen = events.ToolStarted(end.item_id, end.name or "tool", subagent=end.subagent)
        updates = [] if end.item_id in self._calls else self._start(unseen)
        return [*updates, self._calls.pop(end.item_id).finish(end)]

    def _ask(self, approval: events.ApprovalRequested) -> list[acp.Update]:
        """Consent that is not for one call, as for the network, is shown as a call of its own."""
        key = self._asked[approval.id] = approval.item_id or approval.id
        if key not in self._calls:
            self._calls[key] = Call.asked_by(self._new_id(key), approval, self._cwd)
        return [self._calls[key].ask(approval)]

    def _decide(self, decision: events.ApprovalDecided) -> list[acp.Update]:
        if (key := self._asked.pop(decision.id)) not in self._calls:
            return []
        if key == decision.id:
            status: ToolStatus = "completed" if decision.approved else "denied"
            return self._finish(events.ToolFinished(key, status, decision.reason or ""))
        self._calls[key].is_denied = not decision.approved
        return [self._calls[key].go_on()] if decision.approved else []

    def _show_plan(self, plan: events.PlanUpdated) -> list[acp.Update]:
        before, self._plan = self._plan, plan
        updates: list[acp.Update] = []
        if plan.steps != before.steps or not (plan.steps or plan.text or before.text):
            updates.append(acp.Plan(tuple(acp.PlanEntry(s.text, s.status) for s in plan.steps)))
        if plan.text != before.text:
            updates.append(self._plan_text(plan.text))
        return updates

    def _plan_text(self, text: str) -> acp.Update:
        if self._client.plan is not None:
            body = acp.PlanBody(content=text, type="markdown", plan_id=_PLAN_ID)
            return acp.PlanReplaced(body) if text else acp.PlanRemoved(_PLAN_ID)
        # Unlike a message, the content of a call can be replaced.
        content = (said(text),) if text else ()
        if self._plan_call:
            return acp.CallChanged(self._plan_call, content=content)
        id = self._plan_call = self._new_id("plan")
        return acp.CallBegun(id, "Plan", kind="think", status="completed", content=content)

    def _compact(self, compaction: events.Compaction) -> list[acp.Update]:
        updates: list[acp.Update] = []
        if not self._compaction:
            id = self._compaction = self._new_id("compaction")
            updates.append(
                acp.Compacting(id, "in_progress")
                if self._client.shows_compaction
                else acp.CallBegun(id, "Compact the conversation", None, "think", "in_progress")
            )
        if compaction.phase == "finished":
            updates.append(self._end_compaction("completed", compaction.summary))
        return updates

    def _end_compaction(self, status: str, summary: str = "") -> acp.Update:
        id, self._compaction = self._compaction, ""
        if self._client.shows_compaction:
            return acp.Compacting(id, status, (text_block(summary),) if summary else None)
        status = "completed" if status == "completed" else "failed"
        return acp.CallChanged(id, status=status, content=(said(summary),) if summary else None)

    def _end(self, *, is_interrupted: bool) -> list[acp.Update]:
        """End what is still open, or an editor would show it as running for ever."""
        updates: list[acp.Update] = []
        for key, call in list(self._calls.items()):
            has_not_run = call.is_denied or key in self._asked.values()
            updates += self._finish(
                events.ToolFinished(key, "denied" if has_not_run else "unknown")
            )
        if self._compaction:
            updates.append(self._end_compaction("cancelled" if is_interrupted else "failed"))
        return updates
