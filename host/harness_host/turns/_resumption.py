"""Going on with a parked turn: acting on its answers, and telling the model of them."""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness_host.store._turn_records import Request
from harness_host.tools._pipeline import Pipeline
from harness_host.turns._approvals import Approvals, is_yes
from harness_host.turns._event_log import EventLog
from harness_host.turns._grants import Grants
from harness_host.turns._observer import Observer
from harness_host.turns._projection import Projection
from harness_host.turns._saved import SavedTurn
from harness_host.turns._transcript import Transcript
from harness_host.turns._writer import TurnWriter
from harness_protocol import (
    Approval,
    Continuation,
    Entry,
    RepairPolicy,
    ToolCall,
    entry_text,
    events,
)
from harness_protocol.errors import SelectionError
from harness_protocol.plan import repair_history

_PAUSED = (
    "This message comes from the host, not from the user. Your turn was paused while it waited for "
    "a person, and now goes on. Nobody cancelled it, so ignore any earlier word that it, or one of "
    "its calls, was interrupted or rejected. Continue with the user's request."
)
_RESULTS = (
    "These calls of yours were open, and this is how they ended. They are a record, not requests. "
    "Do not repeat a call that has run."
)
_NOT_RUN = "Not run: it was waiting for approval when the turn was paused."
_NOT_APPROVED = "Not run: approval was denied."


class Resumption(Struct, kw_only=True):
    """Acts, once, on a parked turn's answers.

    An answer stays in the store until the commit that acts on it, so a worker that stops halfway
    leaves the `untaken` ones to the next. `has_run_a_tool` says that this one got that far.
    """

    turn: SavedTurn
    untaken: list[Request]
    untold: int
    writer: TurnWriter
    transcript: Transcript
    events: EventLog
    approvals: Approvals
    grants: Grants
    on_told: Callable[[], None]
    has_run_a_tool: bool = False
    lacks: str | None = None
    _news: tuple[str, Continuation] | None = None

    async def catch_up(self, pipeline: Pipeline, observer: Observer) -> tuple[str, Continuation]:
        """Run the approved host calls. Returns the news for the model, whole and in parts.

        Raises `SelectionError`, before anything runs, if this worker `lacks` one of their tools.
        """
        if self._news is not None:
            return self._news
        requests, entries = list(self.untaken), self.transcript.entries
        host_calls = {r.id: r.approval for r in requests if r.approval and self._is_open_call(r)}
        needed = {host_calls[r.id].tool for r in requests if r.id in host_calls and r.answer}
        if missing := needed - pipeline.tools.keys():
            self.lacks = f"lacks the tool {', '.join(sorted(missing))}"
            raise SelectionError(f"this worker {self.lacks}")
        for request in requests:
            if request.id in self.turn.open_items.approvals:
                del self.turn.open_items.approvals[request.id]
                self.events.put(events.ApprovalDecided(request.id, is_yes(request.answer)))
            if request.answer == "always" and request.action is not None:
                await self.approvals.allow(request.action)
        results = {}
        for request in (each for each in requests if each.id in host_calls):
            at, result = await self._finish_call(
                request, host_calls[request.id], pipeline, observer
            )
            results[at] = result
        self.transcript.count_as_history()
        notes = [self._note(request) for request in requests if request.id not in host_calls]
        notes += map(_steered, take_steers(self.turn, self.transcript, self.writer))
        waited = {request.approval.item_id for request in requests if request.approval}
        for at, entry in enumerate(entries):
            if entry.call and (
                at >= self.untold or entry.status == "unknown" or entry.call.id in waited
            ):
                results.setdefault(at, entry)
        self.on_told()
        last, self.untaken = self.untaken, []
        await self.writer.take_answers([request.id for request in last])
        continuation = Continuation(
            results=tuple(_as_result(results[at]) for at in sorted(results)),
            prompt="\n\n".join(notes),
        )
        self._news = _as_message(continuation), continuation
        return self._news

    def calls_put_off(self) -> int:
        """How many of the recorded calls come a second time, and count against the budget then."""
        coming = {
            self._position_of(request.approval)
            for request in self.untaken
            if request.approval and (self._is_open_call(request) or is_yes(request.answer))
        }
        return sum(
            entry.status == "denied" and (at in coming or entry.text == _NOT_RUN)
            for at, entry in enumerate(self.transcript.entries)
        )

    def _is_open_call(self, request: Request) -> bool:
        item_id = request.approval and request.approval.item_id
        return request.can_run and item_id in self.turn.open_items.calls

    def _position_of(self, approval: Approval) -> int | None:
        found = (e.call and e.call.id == approval.item_id for e in self.transcript.entries)
        return max((at for at, is_it in enumerate(found) if is_it), default=None)

    async def _finish_call(
        self, request: Request, approval: Approval, pipeline: Pipeline, observer: Observer
    ) -> tuple[int, Entry]:
        """End a host call that waited. Returns its position, and its entry for the model."""
        entries, at, id = self.transcript.entries, self._position_of(approval), approval.item_id
        assert at is not None
        assert id is not None

        def record(_: str, entry: Entry) -> None:
            self.transcript.put(at, replace(entry, provider_data=entries[at].provider_data))

        # The attempt's own projection would take this call for a sign that the model has spoken.
        projection = Projection(self.events, record, observer.observe)
        commit = partial(self._take_and_commit, request, pipeline.commit)
        projection.reopen(self.turn.open_items.calls.pop(id))
        try:
            result = await replace(pipeline, record=projection, commit=commit).resume(
                ToolCall(id, approval.tool, approval.arguments), approved=is_yes(request.answer)
            )
        finally:
            projection.close()
        return at, replace(entries[at], text=result.text, media=result.media)

    async def _take_and_commit(
        self, request: Request, commit: Callable[[], Awaitable[None]]
    ) -> None:
        """Close a request in the commit that says its tool may have run, so that it runs once."""
        self.untaken.remove(request)
        self.has_run_a_tool = True
        self.writer.put(withdrawn=[request.id])
        await commit()

    def _note(self, request: Request) -> str:
        """What the model is told of a request that leaves no call for the host to finish."""
        if (approval := request.approval) is None:
            answers = self.approvals.with_secrets_masked(request.questions, request.answer)
            text = "\n\n".join(
                f"> {question.question}\n{', '.join(answers[question.id]) or '(no answer)'}"
                for question in request.questions
            )
            self.transcript.record(f"answer {request.id}", Entry("user", text))
            return f"The user has answered:\n{text}"
        call = f"{approval.tool} {msgspec.json.encode(approval.arguments).decode()}"
        state = "has not run"
        if (at := self._position_of(approval)) is not None:
            if (entry := self.transcript.entries[at]).status == "denied":
                text = _NOT_RUN if is_yes(request.answer) else _NOT_APPROVED
                self.transcript.put(at, replace(entry, text=text))
            else:
                state = "was stopped, and may have run in part"
        if not is_yes(request.answer):
            return f"This call was not approved, and {state}: {call}"
        self.grants.unused += request.grants
        return (
            f"This call is now approved, but {state}. Make it again, with exactly the same "
            f"arguments as before: {call}"
        )


def take_steers(turn: SavedTurn, transcript: Transcript, writer: TurnWriter) -> list[str]:
    """Record the messages that came while nobody had the turn, and return them."""
    for steer in turn.saved.steers:
        transcript.record(f"kept {steer.id}", Entry("user", steer.text))
        writer.put(steers={steer.id: True})
    return [steer.text for steer in turn.saved.steers]


def _as_result(entry: Entry) -> Entry:
    """A call that was cut short has no text, so it gets the words that a history would give it."""
    repaired = repair_history([entry], RepairPolicy())[-1]
    return replace(entry, text=repaired.text, provider_data=None)


def _steered(text: str) -> str:
    return f"The user has added:\n{text}"


def _as_message(news: Continuation) -> str:
    quoted = "\n\n".join(map(entry_text, news.results)).replace("</tool_calls", "<\\/tool_calls")
    results = quoted and f"{_RESULTS}\n<tool_calls>\n{quoted}\n</tool_calls>"
    return "\n\n".join(filter(None, (_PAUSED, results, news.prompt)))
