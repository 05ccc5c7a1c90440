"""A turn that this host has taken over: what its last owner left, and what is to become of it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from harness_host._spec import TurnSpec
from harness_host.store._interface import Turns
from harness_host.store._turn_records import (
    Changes,
    Claim,
    Ending,
    Request,
    Saved,
    StoredTurn,
)
from harness_host.store._turn_states import must_end
from harness_host.telemetry._measuring import count_turn
from harness_host.telemetry._tracing import start_trace
from harness_host.turns._approvals import UNANSWERED
from harness_host.turns._usage import add_usage, total_usage
from harness_protocol import Access, Entry, Media, Record, Secrets, TokenUsage, TurnResult, events
from harness_protocol.errors import CrashedError
from harness_protocol.events import AnyEvent

MOST_RESTARTS = 10  # The turn itself may be what kills its workers.
# A release that knows no `remote` would ignore it, and run the turn unconfined. So the stored
# `kind` of such a turn has this in front, which makes that release leave it to another worker.
_REMOTE = "remote "


class Submission(Record, frozen=True, kw_only=True):
    """When a turn was submitted, and under which span. These keys are stored among its spec's."""

    submitted_at: float | None = None
    trace: dict[str, str] = {}


def encode_spec(spec: TurnSpec, submission: Submission) -> bytes:
    """What is stored for `SavedTurn.spec` and `SavedTurn.submission`."""
    kind = spec.kind if spec.remote is None else _REMOTE + spec.kind
    return msgspec.json.encode(msgspec.to_builtins(spec) | submission.to_dict() | {"kind": kind})


class Progress(Record, frozen=True, kw_only=True):
    """What a submitted turn keeps for its next worker.

    A *run* lasts from when a worker begins the turn until it lets go. `usage` is by model, and
    covers the events up to the sequence number `seq`. `grants` is consent that has not been used.
    `must_rebuild` says that the turn's native thread is not fit to go on with. The model has yet to
    be told of the calls from the position `untold`. `diff` is what the runs so far have changed,
    and is None during a run, whose changes only its worker can tell.
    """

    runs: int = 0
    restarts: int = 0
    agent: str | None = None
    model: str | None = None
    runtime: str | None = None
    workspace: str | None = None
    access: Access | None = None
    usage: dict[str, TokenUsage] = {}
    seq: int = 0
    grants: tuple[str, ...] = ()
    must_rebuild: bool = False
    untold: int | None = None
    diff: str | None = None


class OpenItems(Struct):
    """What a turn's log has begun and not ended. `usage` is the last report past `after`."""

    after: int
    has_started: bool = False
    calls: dict[str, events.ToolStarted] = {}
    messages: dict[str, None] = {}
    approvals: dict[str, None] = {}
    usage: TokenUsage | None = None
    requests: int = 0

    def note(self, seq: int, event: AnyEvent) -> None:
        match event:
            case events.TurnStarted():
                self.has_started = True
            case events.ToolStarted():
                self.calls[event.item_id] = event
            case events.ToolFinished():
                self.calls.pop(event.item_id, None)
            case events.TextDelta() | events.Message(phase="final"):  # It is final no longer.
                self.messages[event.item_id] = None
            case events.Message() | events.MessageDiscarded():
                self.messages.pop(event.item_id, None)
            case events.ApprovalRequested():
                self.approvals[event.id], self.requests = None, self.requests + 1
            case events.ApprovalDecided():
                self.approvals.pop(event.id, None)
            case events.InputRequested():
                self.requests += 1
            case events.Usage() if seq > self.after:
                self.usage = TokenUsage(*astuple(event))

    def close(self, entries: Sequence[Entry], keep: Collection[Request] = ()) -> list[AnyEvent]:
        """The events that end these items, apart from those that the requests in `keep` hold."""
        return list(self._ends({entry.call.id: entry for entry in entries if entry.call}, keep))

    def _ends(self, calls: Mapping[str, Entry], keep: Collection[Request]) -> Iterator[AnyEvent]:
        kept = {request.id for request in keep}
        kept_calls = {r.approval.item_id for r in keep if r.approval and r.can_run}
        for id in list(self.messages):
            del self.messages[id]
            yield events.MessageDiscarded(id)
        for id in [id for id in self.approvals if id not in kept]:
            del self.approvals[id]
            yield events.ApprovalDecided(id, False, UNANSWERED)
        for id in [id for id in self.calls if id not in kept_calls]:
            entry, call = calls.get(id, Entry("tool")), self.calls.pop(id)
            yield events.ToolFinished(
                id, entry.status or "unknown", entry.text, name=call.name, subagent=call.subagent
            )


class SavedTurn(Struct, kw_only=True):
    """A turn, as it was when this host claimed it."""

    claim: Claim
    stored: StoredTurn
    saved: Saved
    progress: Progress
    open_items: OpenItems

    @staticmethod
    async def load(turns: Turns, claim: Claim, saved: Saved | None) -> "SavedTurn":
        saved = saved or await turns.saved(claim)
        stored = saved.turn
        progress = msgspec.json.decode(saved.progress or b"{}", type=Progress)
        items, after = OpenItems(progress.seq), 0
        while (
            after < stored.last_seq and (page := await turns.log(claim.id, after)) and page.events
        ):
            for after, event in page.events:
                items.note(after, event)
        if items.usage and (model := progress.model or stored.model):
            progress = replace(progress, usage=add_usage(progress.usage, {model: items.usage}))
        progress = replace(progress, seq=stored.last_seq)
        return SavedTurn(
            claim=claim, stored=stored, saved=saved, progress=progress, open_items=items
        )

    @property
    def spec(self) -> TurnSpec:
        """Raises `msgspec.DecodeError` if a later release has stored what we cannot read."""
        data = msgspec.json.decode(self.saved.spec or b"", type=dict[str, Any])
        kind = str(data.get("kind")).removeprefix(_REMOTE)
        return msgspec.convert(data | {"kind": kind}, TurnSpec)

    @property
    def submission(self) -> Submission:
        return msgspec.json.decode(self.saved.spec or b"{}", type=Submission)

    @property
    def must_end(self) -> bool:
        is_worn_out = self.progress.restarts >= MOST_RESTARTS and not self.saved.requests
        return must_end(self.stored) or is_worn_out

    async def end(self, turns: Turns) -> None:
        """End the turn without running it any further."""
        stored, entries = self.stored, self.saved.entries
        result = outcome = self._last_result()
        last: list[AnyEvent] = [*self.open_items.close(entries), events.TurnEnded(result)]
        if not self.open_items.has_started:
            last.insert(
                0, events.TurnStarted(stored.id, stored.session, stored.model, stored.runtime)
            )
        if not stored.is_submitted:  # The transcript has called it this since its process died.
            result = replace(result, status="interrupted", error=None)
        ending = Ending(result=result, heard=stored.has_begun, usage=self.progress.usage)
        # Their senders were told that these were taken, so the transcript must have them.
        steers = {len(entries) + n: Entry("user", s.text) for n, s in enumerate(self.saved.steers)}
        await turns.end(
            self.claim, Changes(entries=steers, events=last, after=stored.last_seq), ending
        )
        count_turn(outcome)
        if parent := self.submission.trace:  # A worker that died has exported no span.
            _, trace = start_trace(
                stored.id, stored.session, self.progress.agent, Secrets(), parent
            )
            if trace is not None:
                trace.end(outcome)

    def _last_result(self) -> TurnResult:
        stored = self.stored
        may_have_acted = stored.has_acted if stored.is_submitted else stored.has_begun
        result = TurnResult(
            status="interrupted",
            media=media_of(self.saved.entries),
            model=self.progress.model or stored.model,
            runtime=stored.runtime,
            usage=total_usage(self.progress.usage),
            replay_safe=not may_have_acted,
            diff=self.progress.diff,
        )
        if stored.is_submitted and stored.is_interrupted and not self._died_running:
            return result
        if may_have_acted:
            why = "the turn may have acted by then, so it is not run again"
        elif stored.is_submitted:
            why = f"that has happened {MOST_RESTARTS} times, so the turn is not tried again"
        else:
            why = "the turn had not begun, so its message can be sent again"
        error = CrashedError(f"the turn's process died, or could not store its end; {why}")
        return replace(result, status="failed", error=error.info)

    @property
    def _died_running(self) -> bool:
        return self.stored.has_acted and not self.saved.requests


def media_of(entries: Sequence[Entry]) -> tuple[Media, ...]:
    """What a turn's tools have made."""
    return tuple(media for entry in entries if entry.call for media in entry.media)
