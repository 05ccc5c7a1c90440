"""Compaction: the model's summary of a history."""

from collections.abc import Sequence

from harness_embedded._apis import Request
from harness_embedded._conversation import User
from harness_embedded._model import Model
from harness_protocol import Entry, Route, entry_text, prompt_with_history
from harness_protocol.errors import ContextOverflowError, ModelError

_SMALLEST_PIECE_CHARS = 1000
_INSTRUCTIONS = "You write the summary that will replace the earlier part of a conversation."
_REQUEST = (
    "Summarise the earlier messages so that the work can go on without them. Keep the user's "
    "goals and preferences, decisions, names, numbers, file paths, what tools found or changed, "
    "and what is left to do. Reply with the summary alone."
)


async def summarize(model: Model, route: Route, entries: Sequence[Entry], so_far: str = "") -> str:
    """A summary that carries on from `so_far`. What overflows the model is taken in halves."""
    earlier = [Entry("compaction", so_far)] if so_far else []
    prompt = User(prompt_with_history(_REQUEST, [*earlier, *entries]))
    try:
        request = Request(route=route, instructions=_INSTRUCTIONS, messages=[prompt])
        summary = (await model.ask(request, quietly=True)).reply.text.strip()
    except ContextOverflowError:
        if (halves := _halves(entries)) is None:
            raise
        so_far = await summarize(model, route, halves[0], so_far)
        return await summarize(model, route, halves[1], so_far)
    if not summary:
        raise ModelError("the model wrote no summary, so the history is unchanged; try again")
    return summary


def _halves(entries: Sequence[Entry]) -> tuple[Sequence[Entry], Sequence[Entry]] | None:
    if len(entries) > 1:
        return entries[: len(entries) // 2], entries[len(entries) // 2 :]
    # One message that no request can hold would otherwise fail every later turn of the session.
    role, text = entries[0].role, entry_text(entries[0])
    if (middle := len(text) // 2) < _SMALLEST_PIECE_CHARS:
        return None
    return [Entry(role, text[:middle])], [Entry(role, text[middle:])]
