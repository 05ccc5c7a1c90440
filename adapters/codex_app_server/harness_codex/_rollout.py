"""Reading the file in which Codex keeps a thread, which it calls a rollout.

It is the only place that shows four things. When Codex cannot write the file, it goes on as if it
had, and later resumes the thread from whatever is there. Codex announces a command only some time
after starting it, so a turn that is cut short in between has no item for it. And a turn that was
stopped leaves each of its calls with a result, with word of the stop, or with nothing. Last, Codex
does not say whether a script is still running when its turn ends.

The file may be out of our reach, as when the program is a stand-in or runs on another machine.
"""

import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from harness_codex._scripts import is_script_end, text_of, yielded_cell
from harness_codex._wire import OUTPUT_TYPES, Json
from harness_protocol import run_in_thread
from harness_protocol.events import ToolStarted

_STARTS, _ENDS = ("task_started", "turn_started"), ("task_complete", "turn_complete")
# Codex can report the end of a turn just before it writes that.
_WRITE_PAUSES = (0, 0.002, 0.01, 0.05, 0.2, 0.7)


class Command(NamedTuple):
    """A command, or a script that did not run to its end and may have started any."""

    call: ToolStarted
    has_yielded: bool = False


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


async def read_commands(path: str | None, turn_ids: Collection[object]) -> list[Command]:
    """The commands of these turns, and those of their scripts that did not run to their end."""
    return [] if path is None else await run_in_thread(_read_commands, _lines(path), turn_ids)


def size_of(path: str | None) -> int:
    with suppress(OSError):
        return os.path.getsize(path or "")
    return 0


async def are_scripts_over(path: str | None, start: int, turn_ids: Collection[object]) -> bool:
    """Whether the file shows, from the offset `start` on, these turns and all their scripts end."""
    return path is not None and await run_in_thread(_are_scripts_over, path, start, turn_ids)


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


def _are_scripts_over(path: str, start: int, turn_ids: Collection[object]) -> bool:
    for pause in _WRITE_PAUSES:
        time.sleep(pause)
        lines = list(_lines(path, start))
        if not _has_each(lines, _STARTS, turn_ids):
            break
        if _has_each(lines, _ENDS, turn_ids):
            return all("script" not in c.call.arguments for c in _read_commands(lines, turn_ids))
    return False


def _has_each(lines: list[_Line], kinds: Collection[str], turn_ids: Collection[object]) -> bool:
    found = [line.payload.turn_id for line in lines if line.payload.type in kinds]
    return all(id in found for id in turn_ids)


def _read_commands(lines: Iterable[_Line], turn_ids: Collection[object]) -> list[Command]:
    commands: dict[str, Command] = {}
    cells: dict[str, str] = {}  # The script that runs in each cell.
    awaited: dict[str, str] = {}  # The script that each call's output will be about.
    is_wanted = False
    for item in (line.payload for line in lines):
        if item.type in _STARTS:
            is_wanted = item.turn_id in turn_ids
        elif not (is_wanted and isinstance(id := item.call_id, str)):
            continue
        elif (item.type, item.name) == ("custom_tool_call", "exec"):
            commands[id] = Command(ToolStarted(id, "exec", {"script": item.input}))
            awaited[id] = id
        elif item.type == "function_call" and item.name in ("exec_command", "shell_command"):
            if given := _arguments(item):
                text = str(given.get("cmd") or given.get("command") or "")
                commands[id] = Command(ToolStarted(id, "exec", {"command": text}, text))
        elif (item.type, item.name) == ("function_call", "wait"):
            awaited[id] = cells.get(str(_arguments(item).get("cell_id")), "")
        elif item.type in OUTPUT_TYPES and (script := awaited.pop(id, "")) in commands:
            output = _output(item)
            if is_script_end(output):
                del commands[script]
            elif cell := yielded_cell(output):
                cells[cell] = script
                commands[script] = Command(commands[script].call, has_yielded=True)
    return list(commands.values())


def _arguments(call: _Payload) -> Json:
    with suppress(ValueError, TypeError, RecursionError):
        return msgspec.json.decode(call.arguments, type=Json)
    return {}


def _output(item: _Payload) -> str:
    with suppress(ValueError, RecursionError):
        return text_of(msgspec.json.decode(item.output))
    return ""


def _lines(path: str, start: int = 0) -> Iterator[_Line]:
    """The file's lines from an offset on, up to the first that is not JSON."""
    with suppress(OSError, ValueError), open(path, "rb") as file:
        file.seek(start)
        for line in filter(bytes.strip, file):
            with suppress(msgspec.ValidationError, RecursionError):  # It is of no use to us.
                yield _decode(line)
