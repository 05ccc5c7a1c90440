"""Repairing a transcript, so that a model API accepts it as history."""

import hashlib
import re
from collections.abc import Sequence

from msgspec.structs import replace

from harness_protocol._data.attempt import RepairPolicy
from harness_protocol._data.content import Entry, ToolCall

_VALID_ID = {
    "kept": re.compile(r".{1,64}"),
    "alphanumeric": re.compile(r"[A-Za-z0-9]{1,40}"),
    "nine-alphanumerics": re.compile(r"[A-Za-z0-9]{9}"),
}
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_NO_RESULT = "The call was aborted, and its result is unknown."
_OPENING = Entry("user", "(The start of this conversation is not shown.)")


def repair_history(entries: Sequence[Entry], policy: RepairPolicy) -> list[Entry]:
    """A copy without blank messages, in which each call has a valid, unique id and a result."""
    return Repair(policy).add(entries)


class Repair:
    """Repairs a history that comes in parts."""

    def __init__(self, policy: RepairPolicy) -> None:
        self._policy = policy
        self._repaired: list[Entry] = []
        self._taken: set[str] = set()

    def add(self, entries: Sequence[Entry]) -> list[Entry]:
        """What `repair_history` gives for all the parts so far."""
        policy, repaired = self._policy, self._repaired
        mergeable = ("user", "assistant") if policy.merge_adjacent else ()
        for entry in entries:
            last = repaired[-1] if repaired else None
            if entry.call is not None:
                call = _valid_call(entry.call, policy, self._taken)
                repaired.append(_with_result(replace(entry, call=call)))
            elif entry.role == "tool" or not (entry.text.strip() or entry.media or entry.steps):
                continue
            elif last and last.role == entry.role and entry.role in mergeable and not last.call:
                repaired[-1] = _merge(last, entry)
            else:
                repaired.append(entry)
        if policy.user_first and repaired and repaired[0].role not in ("user", "compaction"):
            return [_OPENING, *repaired]
        return list(repaired)


def _valid_call(call: ToolCall, policy: RepairPolicy, taken: set[str]) -> ToolCall:
    # Ids are unique only within their attempt. A hash stays the same from turn to turn, which
    # keeps the provider's prompt cache warm.
    id = call.id
    while id in taken or not _VALID_ID[policy.call_ids].fullmatch(id):
        salt = len(taken) if id in taken else ""
        id = hashlib.sha256(f"{id}{salt}".encode(errors="replace")).hexdigest()[:9]
    taken.add(id)
    return ToolCall(id, _NOT_IN_A_NAME.sub("_", call.name)[:64] or "tool", call.arguments)


def _with_result(entry: Entry) -> Entry:
    if entry.status in (None, "unknown") and _NO_RESULT not in entry.text:
        return replace(entry, status="unknown", text=f"{entry.text}\n{_NO_RESULT}".lstrip())
    return entry


def _merge(earlier: Entry, later: Entry) -> Entry:
    text = "\n\n".join(filter(None, (earlier.text, later.text)))
    return replace(later, text=text, media=earlier.media + later.media)
