"""Going on with a parked turn: acting on its answers, and telling the model of them."""

from collections.abc import Awaitable, Callable, Iterable, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness_host.store._turn_records import Answer, Request
from harness_host.tools._pipeline import Pipeline
from harness_host.turns._approvals import Approvals
from harness_host.turns._event_log import EventLog
from harness_host.turns._masking import masked
from harness_host.turns._observer import Observer
from harness_host.turns._projection import Projection
from harness_host.turns._saved import SavedTurn
from harness_host.turns._transcript import Transcript
from harness_host.turns._writer import TurnWriter
from harness_protocol import Approval, Continuation, Entry, Secrets, ToolCall, entry_text, events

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


class Grants:
    """Consent for calls that a parked turn could not make. Each grant serves exactly one call.

    A call can need two approvals in a row, and be parked at the second. So consent that is given
    for a call also counts as a grant for as long as that call waits for more. `store` commits
    `to_keep`.
    """

    def __init__(
        self, unused: Iterable[Approval], secrets: Secrets, store: Callable[[], Awaitable[None]]
    ) -> None:
        self._unused, self._secrets, self.store = list(unused), secrets, store
        self._given: dict[str, list[Approval]] = {}
        self._waiting: list[str] = []

    @property
    def to_keep(self) -> tuple[Approval, ...]:
        return (*self._unused, *(given for id in self._waiting for given in self._given[id]))

    def add(self, approval: Approval) -> None:
        self._unused.append(approval)

    async def decide(self, approval: Approval, ask: Callable[[], Awaitable[bool]]) -> bool:
        seen, id = masked(approval, self._secrets), approval.item_id
        if grant := next((each for each in self._unused if _action(each) == _action(seen)), None):
            self._unused.remove(grant)
            await self.store()
            approved = True
        elif id in self._given:
            self._waiting.append(id)
            await self.store()
            approved = await ask()  # If parking cancels this, the call stays among the waiting.
            self._waiting.remove(id)
            await self.store()
        else:
            approved = await ask()
        if approved and id is not None:
            self._given.setdefault(id, []).append(seen)
        return approved


class Resumption(Struct, kw_only=True):
    """Acts, once, on a parked turn's answers. `has_begun` says that it has taken them."""

    turn: SavedTurn
    writer: TurnWriter
    transcript: Transcript
    events: EventLog
    approvals: Approvals
    grants: Grants
    has_begun: bool = False
    _news: tuple[str, Continuation] | None = None

    async def catch_up(self, pipeline: Pipeline, observer: Observer) -> tuple[str, Continuation]:
        """Run the approved host calls. Returns the news for the model, whole and in parts."""
        if self._news is None:
            requests, earlier = self.turn.saved.requests, list(self.transcript.entries)
            self.has_begun = True
            # After this commit the turn waits for nobody, so a crash can never bring us back here.
            answers = await self.writer.take_answers([request.id for request in requests])
            results = await self._finish_calls(requests, answers, pipeline, observer)
            await self.writer.flush()
            self.transcript.count_as_history()
            first = min(request.position for request in requests)
            notes = [
                *(self._note(request, answers.get(request.id)) for request in requests),
                *map(_steered, take_steers(self.turn, self.transcript, self.writer)),
            ]
            await self.grants.store()
            for position, entry in enumerate(earlier):
                if entry.call and (position >= first or entry.status == "unknown"):
                    results.setdefault(position, entry)
            continuation = Continuation(
                results=tuple(replace(results[at], provider_data=None) for at in sorted(results)),
                prompt="\n\n".join(filter(None, notes)),
            )
            self._news = _as_message(continuation), continuation
        return self._news

    async def _finish_calls(
        self,
        requests: Sequence[Request],
        answers: dict[str, Answer],
        pipeline: Pipeline,
        observer: Observer,
    ) -> dict[int, Entry]:
        """End the calls that waited. Returns them as the model is to see them, by position."""
        entries, still_open = self.transcript.entries, self.turn.open_items
        positions = {entry.call.id: at for at, entry in enumerate(entries) if entry.call}

        def record(_: str, entry: Entry) -> None:
            assert entry.call is not None
            at = positions[entry.call.id]
            self.transcript.put(at, replace(entry, provider_data=entries[at].provider_data))

        # The attempt's own projection would take these calls for a sign that the model has spoken.
        projection = Projection(self.events, record, observer.observe)
        pipeline, results = replace(pipeline, record=projection), {}
        for request in requests:
            if request.approval:
                still_open.approvals.pop(request.id, None)
                self.events.put(events.ApprovalDecided(request.id, answers.get(request.id) is True))
        try:
            for request in requests:
                if not (approval := request.approval) or (id := approval.item_id) not in positions:
                    continue
                at, approved = positions[id], answers.get(request.id) is True
                if request.can_run and id in still_open.calls:
                    projection.reopen(still_open.calls.pop(id))
                    call = ToolCall(id, approval.tool, approval.arguments)
                    result = await pipeline.resume(call, approved=approved)
                    results[at] = replace(entries[at], text=result.text, media=result.media)
                else:
                    results[at] = replace(entries[at], text=_NOT_RUN, status="denied")
                    self.transcript.put(at, results[at])
        finally:
            projection.close()
        return results

    def _note(self, request: Request, answer: Answer | None) -> str:
        """What the model is told of a request, beyond the result of a host call."""
        if (approval := request.approval) is None:
            answers = self.approvals.with_secrets_masked(request.questions, answer)
            text = "\n\n".join(
                f"> {question.question}\n{', '.join(answers[question.id]) or '(no answer)'}"
                for question in request.questions
            )
            self.transcript.record(f"answer {request.id}", Entry("user", text))
            return f"The user has answered:\n{text}"
        if request.can_run:
            return ""
        call = f"{approval.tool} {msgspec.json.encode(approval.arguments).decode()}"
        if answer is not True:
            return f"This call was not approved, and did not run: {call}"
        self.grants.add(approval)
        return (
            "This call is now approved, but has not run. Make it again, with exactly the same "
            f"arguments as before: {call}"
        )


def take_steers(turn: SavedTurn, transcript: Transcript, writer: TurnWriter) -> list[str]:
    """Record the messages that came while nobody had the turn, and return them."""
    for steer in turn.saved.steers:
        transcript.record(f"kept {steer.id}", Entry("user", steer.text))
        writer.put(steers={steer.id: True})
    return [steer.text for steer in turn.saved.steers]


def _steered(text: str) -> str:
    return f"The user has added:\n{text}"


def _as_message(news: Continuation) -> str:
    quoted = "\n\n".join(map(entry_text, news.results)).replace("</tool_calls", "<\\/tool_calls")
    results = quoted and f"{_RESULTS}\n<tool_calls>\n{quoted}\n</tool_calls>"
    return "\n\n".join(filter(None, (_PAUSED, results, news.prompt)))


def _action(approval: Approval) -> bytes:
    """What a grant must match. As JSON, since to Python `True` equals `1`."""
    return msgspec.json.encode(replace(approval, reason=None, item_id=None), order="sorted")
