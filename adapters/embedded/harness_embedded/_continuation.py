"""Finding a parked turn's own messages in the history, so that it goes on where it stopped."""

from collections.abc import Sequence

from harness_embedded._conversation import Message, User
from harness_protocol import Continuation, Entry


def start_of_turn(history: Sequence[Entry], continuation: Continuation) -> int | None:
    """The index of the user's message that led to the continuation's results.

    None if the history lacks that message or a result, as after a context engine has cut it.
    """
    first = len(history)
    for result in continuation.results:
        found = [at for at, entry in enumerate(history) if _is_same_call(entry, result)]
        if not found:
            return None
        first = min(first, found[-1])
    return next((at for at in reversed(range(first)) if history[at].role == "user"), None)


def split_messages(
    messages: Sequence[Message], past: Sequence[Entry]
) -> tuple[list[Message], list[Message]]:
    """The messages that were made from the entries `past`, and those from the next user's on."""
    users = [at for at, message in enumerate(messages) if isinstance(message, User)]
    start = users[sum(entry.role in ("user", "compaction") for entry in past)]
    return list(messages[:start]), list(messages[start:])


def _is_same_call(entry: Entry, result: Entry) -> bool:
    """The repair of a history may change a call's id and name, and its text may be shortened."""
    if entry.call is None or result.call is None:
        return False
    return (entry.call.arguments, entry.status) == (result.call.arguments, result.status)
