"""Scripts, from which Codex's newer models call their tools. Nothing here does I/O.

Codex has no item for a script, only for the calls that it makes. A script can hand control back to
the model and go on running, which Codex calls yielding.
"""

import re
from collections.abc import Collection

_ENDS = ("Script completed", "Script failed")
_YIELDED = re.compile(r"Script running with cell ID (\S+)")


def is_from_script(call_id: str) -> bool:
    return call_id.startswith("exec-")


def is_script_end(output: str) -> bool:
    """Whether an output says that its script ran to its end. A stop has several wordings."""
    return output.startswith(_ENDS)


def yielded_cell(output: str) -> str | None:
    """The id by which the model can wait for a script, if this output says that it goes on."""
    found = _YIELDED.match(output)
    return found[1] if found else None


def text_of(output: object) -> str:
    """A call's output in the thread's file, which is a text or a list of parts."""
    if isinstance(output, list):
        return "\n".join(str(part.get("text", "")) for part in output if isinstance(part, dict))
    return str(output)


class ScriptCalls:
    """The calls that one turn's scripts have made. `subagent` is None for the turn's own thread."""

    def __init__(self) -> None:
        self._subagents: dict[str, str | None] = {}
        self._latest: dict[str | None, set[str]] = {}

    @property
    def any(self) -> bool:
        return bool(self._subagents)

    def add(self, call_id: str, subagent: str | None) -> None:
        if is_from_script(call_id):
            self._subagents[call_id] = subagent
            self._latest.setdefault(subagent, set()).add(call_id)

    def end_model_call(self, subagent: str | None) -> None:
        self._latest.pop(subagent, None)

    def has_any_of(self, ids: Collection[str], subagent: str | None, *, has_yielded: bool) -> bool:
        """Whether one of these calls may be of a thread's unfinished script.

        A script that has not yielded belongs to the last model call, so older calls are not its.
        """
        if has_yielded:
            return any((id, subagent) in self._subagents.items() for id in ids)
        return not self._latest.get(subagent, set()).isdisjoint(ids)
