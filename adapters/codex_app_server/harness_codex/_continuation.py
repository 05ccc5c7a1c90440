"""The items that give a parked turn's model the results of its calls. Nothing here does I/O.

A call that has no output in the thread gets its result, as if the turn had never stopped. A
provider refuses a second output, so a call that Codex has already answered, with `aborted` or
with the host's word that there is no result yet, is repeated under a new id. So are the calls of
a script, which the model knows only by the script's own output.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from harness_codex._params import history_items, new_call_id, output_of
from harness_codex._scripts import is_from_script, is_script_end, text_of
from harness_codex._tools import as_arguments, image_message
from harness_codex._wire import OUTPUT_TYPES, Json
from harness_protocol import Entry, Media, ToolCall, ToolStatus

_CALLS = ("function_call", "custom_tool_call")
_STATUSES: dict[str, ToolStatus] = {"completed": "completed", "declined": "denied"}
_PAUSED = (
    "This turn was paused to wait for a person, and now goes on. Nobody cancelled it, whatever is "
    "said above."
)
_REPEATED = (
    " The calls below are not new. They are those that you or your script made before the pause, "
    "with their real results, which replace any that are shown above. A script that was stopped "
    "did not get beyond them."
)
_NO_OUTPUT = "The turn was paused before this call returned. If it had an outcome, that follows."


class _Finished(Struct):
    """A call that has ended, as the thread's file has it. That is not its shape on the wire."""

    type: str
    id: str
    status: str = "completed"
    server: str = ""
    tool: str = ""
    arguments: Any = None
    command: list[str] = []
    changes: Json = {}
    aggregated_output: str | None = None
    exit_code: int | None = None
    stdout: str | None = None
    content_items: list[Json] | None = None
    result: Any = None
    error: Any = None

    @property
    def outcome(self) -> ToolStatus:
        return _STATUSES.get(self.status, "failed")

    def entry(self) -> Entry:
        name, arguments = self.tool or self.type, as_arguments(self.arguments)
        texts = [block.get("text") for block in self.content_items or ()]
        if self.type == "CommandExecution":
            name, arguments = "exec", {"command": "".join(self.command[-1:])}
            texts = [f"Process exited with code {self.exit_code}", self.aggregated_output]
        elif self.type == "FileChange":
            name, arguments, texts = "apply_patch", {"paths": list(self.changes)}, [self.stdout]
        elif self.server:
            name = f"mcp__{self.server}__{self.tool}"
        texts += (msgspec.json.encode(more).decode() for more in (self.result, self.error) if more)
        call = ToolCall(self.id, name, arguments)
        return Entry("tool", "\n".join(filter(None, texts)), call=call, status=self.outcome)


class _StoppedTurn:
    """What the thread's last turn has of each call, by the call's id.

    `outputs` are what the model is shown. `unseen` are the calls that ended, but whose result is in
    no output: it was queued behind a call that waited, or went to a script that never ended.
    """

    def __init__(self, items: Sequence[Json]) -> None:
        self.calls: dict[str, Json] = {}
        self.outputs: dict[str, str] = {}
        self.unseen: dict[str, Entry] = {}
        self.was_aborted = False
        self._ends: dict[str, _Finished] = {}
        for item in items:
            match item:
                case {"type": kind, "call_id": str(id)} if kind in _CALLS:
                    self.calls[id] = item
                    # Some servers use one id again and again.
                    self.outputs.pop(id, None)
                    self._ends.pop(id, None)
                case {"type": kind, "call_id": str(id), "output": output} if kind in OUTPUT_TYPES:
                    self._add_output(id, text_of(output))
                case {"type": "item_completed", "item": ended}:
                    self._add_end(ended)
                case {"type": "turn_aborted"}:
                    self.was_aborted = True

    def has_shown(self, id: str, result: Entry) -> bool:
        """Whether the call's output already is this result."""
        output = self.outputs.get(id)
        if output is None or _is_aborted(output):
            return False
        if output in (result.text, output_of(result)):
            return True
        # Codex rewords and shortens results. A failed host call may only have been left unanswered.
        if (end := self._ends.get(id)) is None or end.outcome != result.status:
            return False
        return end.type != "DynamicToolCall" or end.outcome == "completed"

    def _add_output(self, id: str, output: str) -> None:
        self.outputs[id] = output
        if _is_aborted(output):
            self.was_aborted = True
            return
        self.unseen.pop(id, None)
        if is_script_end(output):
            self.unseen = {id: end for id, end in self.unseen.items() if not is_from_script(id)}

    def _add_end(self, item: object) -> None:
        with suppress(msgspec.ValidationError):
            ended = msgspec.convert(item, _Finished)
            self._ends[ended.id] = ended
            is_answered = ended.id in self.outputs and not _is_aborted(self.outputs[ended.id])
            if is_from_script(ended.id) or (ended.id in self.calls and not is_answered):
                self.unseen[ended.id] = ended.entry()


def result_items(results: Sequence[Entry], last_turn: Sequence[Json]) -> list[Json]:
    """What to add to a resumed thread. `last_turn` is empty if its file is out of our reach."""
    turn = _StoppedTurn(last_turn)
    known = turn.unseen | {result.call.id: result for result in results if result.call}
    items = [
        _output(call, output_of(known.pop(id)) if id in known else _NO_OUTPUT)
        for id, call in turn.calls.items()
        if id not in turn.outputs
    ]
    repeated = [
        item
        for id, result in known.items()
        if not turn.has_shown(id, result)
        for item in _repeat(result, turn.calls.get(id))
    ]
    if repeated or turn.was_aborted:
        content = [{"type": "input_text", "text": _PAUSED + (_REPEATED if repeated else "")}]
        items.append({"type": "message", "role": "developer", "content": content})
    return items + repeated


def holds_results(history: Sequence[Entry], results: Sequence[Entry]) -> bool:
    """Whether a history has each result. Its repair may have changed a call's id and name."""
    calls = [(entry.call.arguments, entry.status) for entry in history if entry.call]
    return all((each.call.arguments, each.status) in calls for each in results if each.call)


def image_items(
    results: Sequence[Entry], images: Sequence[Media]
) -> tuple[list[Json], tuple[Media, ...]]:
    """A message for each result that has some of these images, and the images that none has."""
    messages = [
        image_message(result.call.name, shown)
        for result in results
        if result.call and (shown := [media for media in result.media if media in images])
    ]
    return messages, tuple(i for i in images if not any(i in result.media for result in results))


def _repeat(result: Entry, call: Json | None) -> Iterator[Json]:
    """A call and its result under a new id, in the model's own words if we have them."""
    if call is None:
        yield from history_items(result)
        return
    kept = {
        key: call[key] for key in ("type", "name", "namespace", "arguments", "input") if key in call
    }
    yield (copy := kept | {"call_id": new_call_id()})
    yield _output(copy, output_of(result))


def _output(call: Json, text: str) -> Json:
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": text}


def _is_aborted(output: str) -> bool:
    return len(output) < 200 and "aborted by user" in output
