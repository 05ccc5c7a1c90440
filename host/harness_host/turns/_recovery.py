"""Keeping a session usable when the provider refuses a part of its conversation."""

from collections.abc import Awaitable, Callable, Sequence

from harness_host.store import Omission
from harness_host.turns._attempt import AttemptRunner
from harness_host.turns._transcript import Transcript
from harness_protocol.provider_errors import refused_part

Retry = Callable[[], Awaitable[AttemptRunner | None]]
Suspects = Sequence[Omission | None]
"""What to leave out of each try. None stands for a new thread that leaves nothing out."""


async def recover(refused: AttemptRunner, transcript: Transcript, retry: Retry) -> None:
    """Find what in the conversation the provider refuses, and go on without it.

    Every request repeats the conversation, so one refused part would fail every later turn. A
    provider seldom says exactly which part it means. We therefore try the suspects in turn, from
    the least loss to the most, and keep the omission with which the model answers.

    `retry` runs the same model again, or returns None if that could repeat an action. The session's
    next turn then makes the try.
    """
    assert refused.result.error is not None
    error, model, kept = refused.result.error, refused.context.model, transcript.omissions
    named = refused_part(error.message)
    if error.kind == "overloaded" and named != "media":
        return
    part = named if error.kind == "model" else None
    blames_this_turn = part == "media" and any(entry.media for entry in transcript.entries)
    suspects: Suspects
    if refused.projection.model_spoke:  # So it has accepted the earlier turns.
        suspects = []
    elif blames_this_turn:
        suspects = await _earlier_media(refused, transcript)
    elif (first := await transcript.first_failure(error.kind)) is not None:
        suspects = await _after_a_repeat(refused, transcript, first)
    elif part == "media":
        # A native tool can put an image into the thread that the transcript does not have.
        suspects = await _earlier_media(refused, transcript) or _new_thread(refused)
    else:
        suspects = _new_thread(refused) if part == "reasoning" else []

    last = refused
    for suspect in suspects:
        transcript.omissions = kept if suspect is None else (*kept, suspect)
        last.thread.discard()
        again = await retry()
        if again is None and blames_this_turn:
            break
        if again is None or again.result.status == "completed" or again.projection.model_spoke:
            if suspect is not None:
                last.thread.tell_of([suspect])
            return
        last = again
        if again.result.error is None or again.result.error.kind != error.kind:
            break
    transcript.omissions = kept
    if blames_this_turn:
        transcript.omissions += (Omission(model, transcript.number, transcript.number),)
    if part is not None:
        last.thread.discard()


def _new_thread(refused: AttemptRunner) -> Suspects:
    return [None] if refused.thread.was_resumed else []


async def _earlier_media(refused: AttemptRunner, transcript: Transcript) -> Suspects:
    model, last_turn = refused.context.model, transcript.session.last_turn
    latest_media, all_media = Omission(model, last_turn, last_turn), Omission(model, 0, last_turn)
    return await refused.thread.that_change_history([latest_media, all_media])


async def _after_a_repeat(refused: AttemptRunner, transcript: Transcript, first: int) -> Suspects:
    """The suspects if the turn numbered `first` failed like this too, and none has completed since.

    That points to the conversation, whatever the message blames.
    """
    assert refused.result.error is not None
    kind, model, thread = refused.result.error.kind, refused.context.model, refused.thread
    last_turn = transcript.session.last_turn
    all_media = Omission(model, 0, last_turn)
    failed_turns = Omission(model, first, last_turn, text=True)
    if kind == "overloaded":  # Some runtimes cannot tell a refused image from an outage.
        return await thread.that_change_history([all_media])
    if kind == "context_overflow":
        return await thread.that_change_history([failed_turns, all_media])
    omissions = [Omission(model, first, last_turn), all_media, failed_turns]
    return [*_new_thread(refused), *await thread.that_change_history(omissions)]
