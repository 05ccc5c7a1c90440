"""Taking out of a conversation what the model has no room for, or the provider will not take."""

import zlib
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from harness_embedded._conversation import (
    Assistant,
    Message,
    Thought,
    User,
    documents,
    replies,
    visible,
)
from harness_protocol import Entry, Media, ToolResult, estimate_tokens

_CUT = "\n[The rest was cut to fit the context. Ask for less at a time.]"
_NEVER_CUT_CHARS = 1000
_CLEARED = ToolResult("This result was cleared to save room. Call the tool again if you need it.")
_NO_IMAGE = "[The image cannot be shown to you, because the provider refused it.]"
_NO_DOCUMENT = "[The content of {} cannot be shown to you, because the provider refused it.]"


def drop_thoughts(messages: Sequence[Message]) -> bool:
    """Remove the replies' reasoning. Returns whether there was any."""
    thoughtful = [reply for reply in replies(messages) if reply.thoughts]
    for reply in thoughtful:
        reply.parts = [part for part in reply.parts if not isinstance(part, Thought)]
    return bool(thoughtful)


def drop_signatures(messages: Sequence[Message]) -> bool:
    """Remove Gemini's reasoning, which comes with the calls. Returns whether there was any."""
    signed = [call for reply in replies(messages) for call in reply.calls if call.extra]
    for call in signed:
        call.extra = {}
    return bool(signed)


def checksum(result: ToolResult) -> int:
    """Identifies a result's images in later turns, where its call may have another id."""
    return sum(zlib.crc32(image.data) for image in visible(result)[1])


def without_images(result: ToolResult) -> ToolResult:
    return replace(result, text=f"{visible(result)[0]}\n{_NO_IMAGE}", media=())


def without_documents(message: User, checksums: Collection[int]) -> User:
    """The message without those of its PDFs that have one of these checksums."""
    refused = [each for each in documents(message.media) if zlib.crc32(each.data) in checksums]
    notes = (_NO_DOCUMENT.format(_name(each)) for each in refused)
    kept = tuple(each for each in message.media if each not in refused)
    return User("\n".join((message.text, *notes)), kept)


def _name(document: Media) -> str:
    return document.name or "a PDF"


class Trimmer:
    """Shortens the tool results among one turn's messages, and tells the user each time.

    With `binds_thoughts`, a thought is signed together with all that came before it. A change then
    voids the thoughts after it, so they are dropped. Each method returns whether it did anything.
    `refused_media` has the checksum of each result whose images were removed, and of each such PDF.
    """

    def __init__(
        self, turn: Sequence[Message], warn: Callable[[str], None], *, binds_thoughts: bool
    ) -> None:
        self._turn, self._warn, self._binds_thoughts = turn, warn, binds_thoughts
        self.refused_media: list[int] = []
        self._untold: list[str] = []

    def clear_old(self, excess: int) -> bool:
        """Free about `excess` tokens, sparing the newest results."""
        cleared = 0
        for reply in replies(self._turn)[:-1]:
            for call in reply.calls:
                if excess > 0 and (call.result.media or len(call.result.text) > len(_CLEARED.text)):
                    excess -= estimate_tokens([Entry("tool", call.result.text, call.result.media)])
                    call.result = _CLEARED
                    cleared += 1
                    self._void_thoughts_after(reply)
        if cleared:
            self._warn(
                f"to fit the context, the model no longer sees {cleared} older tool result(s)"
            )
        return bool(cleared)

    def cut_newest(self, room: int) -> bool:
        """Shorten the last reply's results to about `room` tokens."""
        calls = [call for reply in replies(self._turn)[-1:] for call in reply.calls]
        cut = 0
        for call in calls:
            whole = call.result.text
            share = room / len(calls) / estimate_tokens([Entry("tool", whole)])
            text = whole[: max(int(len(whole) * share), _NEVER_CUT_CHARS)] + _CUT
            if len(text) < len(whole):
                call.result = replace(call.result, text=text)
                cut += 1
        if cut:
            self._warn(f"to fit the context, the model sees only the start of {cut} tool result(s)")
        return bool(cut)

    def drop_images(self, reason: str, *, newest_only: bool) -> bool:
        """Remove the images of the latest results that have any."""
        for reply in replies(self._turn)[::-1][: 1 if newest_only else None]:
            if calls := [call for call in reply.calls if visible(call.result)[1]]:
                for call in calls:
                    self.refused_media.append(checksum(call.result))
                    call.result = without_images(call.result)
                self._void_thoughts_after(reply)
                names = ", ".join(dict.fromkeys(call.name for call in calls))
                self._warn(f"the model goes on without the image(s) from {names}: {reason}")
                return True
        return False

    def drop_documents(self, conversation: Sequence[Message], reason: str) -> bool:
        """Remove the PDFs of the latest message that has any. `tell_of_documents` reports it."""
        for message in reversed(conversation):
            if isinstance(message, User) and (found := documents(message.media)):
                self.refused_media += (zlib.crc32(each.data) for each in found)
                without = without_documents(message, self.refused_media)
                message.text, message.media = without.text, without.media
                if self._binds_thoughts:
                    drop_thoughts(self._turn)
                names = ", ".join(map(_name, found))
                self._untold.append(f"the model goes on without the content of {names}: {reason}")
                return True
        return False

    def tell_of_documents(self) -> None:
        """Call this after a reply. Only a reply shows that the PDFs were what was refused."""
        for warning in self._untold:
            self._warn(warning)
        self._untold.clear()

    def _void_thoughts_after(self, changed: Assistant) -> None:
        if self._binds_thoughts:
            place = next(at for at, message in enumerate(self._turn) if message is changed)
            drop_thoughts(self._turn[place + 1 :])
