"""A stored conversation, as the updates that `session/load` replays.

The transcript says what is in the conversation. A turn's event log adds what is only for display:
titles, diffs, exit codes and, for as long as deltas are kept, thoughts. Both go through `Updates`,
as a live turn does.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import anyio.lowlevel
from msgspec.structs import asdict, replace

from harness_host._acp._blocks import media_blocks
from harness_host._acp._content import blocks_of
from harness_host._acp._updates import Updates
from harness_host._api.host import Host
from harness_host.store import TranscriptEntry
from harness_protocol import ToolCall, events, is_silent
from harness_protocol import _acp as acp
from harness_protocol.events import AnyEvent

_UNFINISHED = "this turn has not ended; load the session again later to see all of it"


async def read_history(
    host: Host, key: str, cwd: str, client: acp.ClientCapabilities
) -> list[acp.Update]:
    """The session's conversation so far. It does not wait for a turn that is running."""
    updates: list[acp.Update] = []
    for id, entries in groupby(await host.session(key).transcript(), lambda entry: entry.turn_id):
        log = await _read_log(host, id)
        updates += replay_turn(list(entries), log, cwd, client)
        await anyio.lowlevel.checkpoint()
    return updates


def replay_turn(
    entries: Sequence[TranscriptEntry],
    log: Iterable[AnyEvent],
    cwd: str,
    client: acp.ClientCapabilities,
) -> list[acp.Update]:
    turn, details, live = entries[0], _Details(log), Updates(cwd, client)
    updates = live.feed(events.TurnStarted(turn.turn_id))
    for n, entry in enumerate(entries):
        if entry.role == "user":
            blocks = (*blocks_of(entry.text), *media_blocks(entry.media))
            updates += (acp.UserChunk(block, f"{turn.turn_id}:user-{n}") for block in blocks)
        for event in details.events_of(entry, f"entry-{n}"):
            updates += live.feed(event)
    for event in details.last_thoughts:
        updates += live.feed(event)
    if turn.turn_status == "failed" and turn.turn_error:  # Live, it was the prompt's error.
        updates += live.feed(events.Message("error", f"**Error:** {turn.turn_error.message}"))
    if turn.turn_status == "running":
        updates += live.notice(_UNFINISHED, "info")
    return _with_calls_whole(updates)


async def _read_log(host: Host, id: str) -> list[AnyEvent]:
    turns, after, log = host._open_store().turns, 0, list[AnyEvent]()
    while (page := await turns.log(id, after)) and page.events:
        log += (event for _, event in page.events)
        if page.is_last:
            break
        after = page.events[-1][0]
    return log


class _Details:
    """A turn's log, sorted by the entry that each event belongs to.

    A thought belongs to the message or the call that follows it. A turn that was copied by a fork
    has no such events, and its entries stand alone.
    """

    def __init__(self, log: Iterable[AnyEvent]) -> None:
        self.last_thoughts: list[AnyEvent] = []
        self._calls: dict[str, deque[list[AnyEvent]]] = defaultdict(deque)  # Ids can recur.
        self._before_text: dict[str, deque[list[AnyEvent]]] = defaultdict(deque)
        self._open: dict[str, list[AnyEvent]] = {}
        for event in log:
            self._note(event)

    def events_of(self, entry: TranscriptEntry, id: str) -> Iterator[AnyEvent]:
        if entry.role == "assistant" and not is_silent(entry.text):
            yield from _next_of(self._before_text[entry.text])
            yield events.Message(id, entry.text)
        elif entry.role == "plan":
            yield events.PlanUpdated(entry.steps, entry.text)
        elif entry.role == "compaction":
            yield events.Compaction("finished", entry.text)
        elif entry.call is not None:
            yield from self._of_call(entry, entry.call)

    def _of_call(self, entry: TranscriptEntry, call: ToolCall) -> Iterator[AnyEvent]:
        logged = _next_of(self._calls[call.id])
        yield from logged
        if not any(isinstance(event, events.ToolStarted) for event in logged):
            title = str(call.arguments.get("command", "")) if call.name == "exec" else ""
            subagent = call.subagent or None
            yield events.ToolStarted(call.id, call.name, call.arguments, title, subagent=subagent)
        # Until a call ends, its entry says what a crash would leave: `denied` or `unknown`.
        is_running = entry.turn_status == "running"
        if not (is_running or any(isinstance(event, events.ToolFinished) for event in logged)):
            status = entry.status or "unknown"
            yield events.ToolFinished(call.id, status, entry.text, media=entry.media)

    def _note(self, event: AnyEvent) -> None:
        match event:
            case events.ReasoningDelta():
                self.last_thoughts.append(event)
            case events.TextDelta(id):
                self._item(f"text {id}")
            case events.Message(id, text):
                self._before_text[text].append(self._item(f"text {id}"))
                del self._open[f"text {id}"]
            case events.ToolStarted(id) | events.ToolOutput(id) | events.ToolFinished(id):
                self._add_to_call(id, event)
            case events.ApprovalRequested(item_id=str(id)):
                self._add_to_call(id, event)

    def _add_to_call(self, id: str, event: AnyEvent) -> None:
        key = f"call {id}"
        if key not in self._open:
            self._calls[id].append(self._item(key))
        self._open[key].append(event)
        if isinstance(event, events.ToolFinished):
            del self._open[key]

    def _item(self, key: str) -> list[AnyEvent]:
        if key not in self._open:
            self._open[key], self.last_thoughts = self.last_thoughts, []
        return self._open[key]


def _next_of(queue: deque[list[AnyEvent]]) -> list[AnyEvent]:
    return queue.popleft() if queue else []


def _with_calls_whole(updates: Iterable[acp.Update]) -> list[acp.Update]:
    """Fold each call's updates into its first, since nobody needs to see it run again."""
    folded: list[acp.Update] = []
    places: dict[str, int] = {}
    for update in updates:
        if isinstance(update, acp.CallChanged):
            place = places[update.tool_call_id]
            news = {name: value for name, value in asdict(update).items() if value is not None}
            folded[place] = replace(folded[place], **news)
        else:
            if isinstance(update, acp.CallBegun):
                places[update.tool_call_id] = len(folded)
            folded.append(update)
    return folded
