"""Reading the file in which Codex keeps a thread, which it calls a rollout.

It is the only place that shows three things. When Codex cannot write the file, it goes on as if it
had, and later resumes the thread from whatever is there. Codex announces a command only some time
after starting it, so a turn that is cut short in between has no item for it. And a turn that was
stopped leaves each of its calls with a result, with the word `aborted`, or with nothing.

The file may be out of our reach, as when the program is a stand-in or runs on another machine.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from harness_codex._wire import Json
from harness_protocol import run_in_thread
from harness_protocol.events import ToolStarted

_STARTS, _ENDS = ("task_started", "turn_started"), ("task_complete", "turn_complete")


class _Payload(msgspec.Struct):
    type: Any = None
    turn_id: Any = None
    call_id: Any = None
    name: Any = None
    arguments: Any = None
    input: Any = None
    output: msgspec.Raw = msgspec.Raw()


class _Line(msgspec.Struct):
    type: str = ""
    payload: _Payload = msgspec.field(default_factory=_Payload)


class _RawLine(msgspec.Struct):
    type: str = ""
    payload: msgspec.Raw = msgspec.Raw(b"{}")


_decode = msgspec.json.Decoder(_Line).decode
_decode_raw = msgspec.json.Decoder(_RawLine).decode
_decode_payload = msgspec.json.Decoder(_Payload).decode


async def count_ends(path: str | None) -> int | None:
    """How many turns ran to their end before the first damaged line. None if we cannot tell."""
    return None if path is None else await run_in_thread(_count_ends, path)


async def read_commands(path: str | None, turn_ids: Collection[object]) -> list[ToolStarted]:
    """The commands of these turns, and those of their scripts that got no result."""
    return [] if path is None else await run_in_thread(_read_commands, path, turn_ids)


async def read_last_turn(path: str | None) -> list[Json]:
    """The model's items and Codex's events from the start of the last turn on."""
    return [] if path is None else await run_in_thread(_read_last_turn, path)


def _read_last_turn(path: str) -> list[Json]:
    payloads: list[msgspec.Raw] = []
    with suppress(OSError), open(path, "rb") as file:
        for text in file:
            with suppress(ValueError, RecursionError):  # Codex too reads past a damaged line.
                if (line := _decode_raw(text)).type in ("response_item", "event_msg"):
                    if _decode_payload(line.payload).type in _STARTS:
                        payloads.clear()
                    payloads.append(line.payload)
    items = []
    for payload in payloads:
        with suppress(ValueError, RecursionError):
            items.append(msgspec.json.decode(payload, type=Json))
    return items


def _count_ends(path: str) -> int | None:
    lines = _lines(path)
    if next(lines, _Line()).type != "session_meta":
        return None
    return sum(line.type == "event_msg" and line.payload.type in _ENDS for line in lines)


def _read_commands(path: str, turn_ids: Collection[object]) -> list[ToolStarted]:
    calls: dict[str, ToolStarted] = {}
    is_wanted = False
    for item in (line.payload for line in _lines(path)):
        if item.type in _STARTS:
            is_wanted = item.turn_id in turn_ids
        elif is_wanted and isinstance(item.call_id, str):
            if call := _as_command(item):
                calls[item.call_id] = call
            elif item.type == "custom_tool_call_output" and not _was_aborted(bytes(item.output)):
                calls.pop(item.call_id, None)
    return list(calls.values())


def _as_command(item: _Payload) -> ToolStarted | None:
    if (item.type, item.name) == ("custom_tool_call", "exec"):
        return ToolStarted(item.call_id, "exec", {"script": item.input})
    if item.type == "function_call" and item.name in ("exec_command", "shell_command"):
        with suppress(ValueError, TypeError, RecursionError):
            given = msgspec.json.decode(item.arguments, type=dict[str, Any])
            command = str(given.get("cmd") or given.get("command") or "")
            return ToolStarted(item.call_id, "exec", {"command": command}, command)
    return None


def _was_aborted(output: bytes) -> bool:
    return len(output) < 200 and b"aborted" in output


def _lines(path: str) -> Iterator[_Line]:
    """The file's lines, up to the first that is not JSON."""
    with suppress(OSError, ValueError), open(path, "rb") as file:
        for line in filter(bytes.strip, file):
            with suppress(msgspec.ValidationError, RecursionError):  # It is of no use to us.
                yield _decode(line)
