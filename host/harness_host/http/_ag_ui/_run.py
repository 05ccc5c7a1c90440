"""One run: the stream that shows a front end its turns, up to their end or to an interrupt."""

from collections.abc import Iterable, Sequence
from typing import Any

import anyio
import msgspec

from harness_host.http._ag_ui import _events as ui
from harness_host.http._ag_ui._input import RunAgentInput
from harness_host.http._ag_ui._interrupts import (
    approval_interrupt,
    input_interrupt,
    shortened,
    turn_id_of,
)
from harness_host.http._ag_ui._opening import Opening
from harness_host.http._ag_ui._translator import Translator
from harness_host.http._route import Call, Route
from harness_host.http._streams import EventStream, Write, frame
from harness_host.server._remote import Remote
from harness_protocol import ErrorInfo, Record, TurnResult
from harness_protocol.events import ApprovalRequested, InputRequested

# The requests of calls that the model made together come a moment apart.
_GATHER_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 0.5

_Request = ApprovalRequested | InputRequested


class _RawHistory(Record, frozen=True):
    messages: list[dict[str, Any]]


async def _handle(call: Call) -> EventStream:
    run = await call.body(RunAgentInput, allow_unknown=True)
    history = await call.body(_RawHistory, allow_unknown=True)
    opening = Opening(call.remote, run)
    turn_ids = await opening.act()
    stream = _Run(call.remote, run, opening, Translator(run.messages, history.messages), turn_ids)
    return EventStream(stream.produce, on_error=lambda error: frame(_failure(error)))


ROUTE = Route(
    verb="POST",
    path="/v1/ag-ui",
    name="runAgent",
    summary="Run a turn for an AG-UI front end, or resume one",
    handler=_handle,
    body=RunAgentInput,
    result=ui.AgUiEvent,
    is_stream=True,
    example={
        "threadId": "42",
        "runId": "1",
        "messages": [{"id": "m1", "role": "user", "content": "Hello"}],
    },
)


class _Run:
    """Shows some turns in order. The last is the one that the request asked for."""

    def __init__(
        self,
        remote: Remote,
        run: RunAgentInput,
        opening: Opening,
        translator: Translator,
        turn_ids: Sequence[str],
    ) -> None:
        self._remote, self._opening, self._translator = remote, opening, translator
        self._ids, self._turn_ids = (run.thread_id, run.run_id), turn_ids

    async def produce(self, write: Write) -> None:
        """Nothing can fail or be cancelled after the terminal event, so no second one follows."""
        facts = {"turnId": self._turn_ids[-1], "session": self._opening.session}
        started = ui.RunStartedEvent(*self._ids, ui.PROTOCOL_VERSION, facts)
        await write(_frames([started, *map(ui.notice, self._opening.warnings)]))
        for id in self._turn_ids:
            end = await self._follow(id, write)
            if not isinstance(end, TurnResult) or id == self._turn_ids[-1]:
                break
            if end.error is not None:
                await write(frame(ui.notice(f"the earlier turn {id} failed: {end.error.message}")))
        await write(_frames([*self._translator.close(), self._last_event(end)]))

    async def _follow(self, id: str, write: Write) -> TurnResult | list[_Request]:
        """Send a turn's events. Returns its result, or the requests that it waits for.

        An interrupt comes right after the event of the last of those, so that their ids alone tell
        the next run where this one stopped.
        """
        turn, translator = await self._remote.turn(id), self._translator
        translator.begin(id, self._opening.resumed.get(id, ()))
        asked: dict[str, _Request] = {}
        waiting: set[str] = set()
        async for _, event in turn.events():
            if translated := translator.feed(event):
                await write(_frames(translated))
            if isinstance(event, _Request):
                asked[event.id] = event
                if not (waiting or translator.is_catching_up):
                    waiting = await self._waiting(id, event.id)
                if waiting and waiting <= asked.keys():
                    return [request for request in asked.values() if request.id in waiting]
        return turn.result

    async def _waiting(self, turn_id: str, latest: str) -> set[str]:
        """The turn's requests that wait for a person.

        A worker's handler may answer the `latest` one, or defer it. No event says that it has.
        """
        pause = _GATHER_SECONDS
        requests = await self._requests(turn_id)
        while latest in requests or any(requests.values()):
            await anyio.sleep(pause)
            if any((requests := await self._requests(turn_id)).values()):
                break
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)
        return {id for id, is_deferred in requests.items() if is_deferred}

    async def _requests(self, turn_id: str) -> dict[str, bool]:
        requests = await self._remote.deferred(self._opening.session)
        return {id: requests[id] for id in requests if turn_id_of(id) == turn_id}

    def _last_event(self, end: TurnResult | list[_Request]) -> ui.BaseEvent:
        if not isinstance(end, TurnResult):
            if not ui.fits(interrupts := tuple(map(self._interrupt, end))):
                interrupts = tuple(map(shortened, interrupts))
            return ui.RunFinishedEvent(*self._ids, ui.AgUiOutcome("interrupt", interrupts))
        if end.error is not None:
            return _failure(end.error, _usage_of(end))
        outcome = ui.AgUiOutcome("success" if end.status == "completed" else "cancelled")
        return ui.RunFinishedEvent(*self._ids, outcome, end.output, _usage_of(end))

    def _interrupt(self, request: _Request) -> ui.AgUiInterrupt:
        if isinstance(request, InputRequested):
            return input_interrupt(request)
        return approval_interrupt(request, self._translator.call_id(request.item_id))


def _failure(error: ErrorInfo, usage: tuple[ui.AgUiUsage, ...] = ()) -> ui.RunErrorEvent:
    return ui.RunErrorEvent(error.message, error.kind, usage)


def _usage_of(result: TurnResult) -> tuple[ui.AgUiUsage, ...]:
    usage = msgspec.convert(result.usage.to_dict(), ui.AgUiUsage)
    return () if usage == ui.AgUiUsage() else (msgspec.structs.replace(usage, model=result.model),)


def _frames(events: Iterable[ui.BaseEvent]) -> bytes:
    return b"".join(map(frame, events))
