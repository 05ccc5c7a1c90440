"""Putting a tool's attachments into words, since a model takes only text and a few image types."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from harness_protocol import Entry, Media, ToolResult, estimate_tokens, plain_text

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_BINARY_TYPES = ("image/", "audio/", "video/", "font/", "application/pdf")
_CHARACTERS_PER_TOKEN = 3


class Attachments(Struct, frozen=True):
    """Tells one attempt's model of the attachments that it is not shown.

    Each is named in the result's text, with its type and size, and with its content if that is
    text. The content of one result may fill a quarter of the context window, because a big file is
    usually meant for the user. The transcript and the events keep the result as the tool gave it.
    `takes_files` says that the harness expects more than images in a user's message.
    """

    shows_images: bool = True
    context_tokens: int = 128_000
    takes_files: bool = True

    def in_result(self, result: ToolResult) -> ToolResult:
        if not result.media:
            return result
        text, media = self._spell(result.text, result.media, self.room)
        return ToolResult(text, media, result.is_error)

    def in_history(self, entries: Sequence[Entry], tokens: int) -> list[Entry]:
        """The same for earlier results, and for the text files of earlier user messages.

        The newest get what the entries leave of `tokens`.
        """
        spelt = list(entries)
        places = [n for n, entry in enumerate(entries) if entry.media]
        if not places:
            return spelt
        spare = tokens - estimate_tokens(entries)
        for n in reversed(places):
            entry, room = entries[n], min(self.room, max(spare, 0) * _CHARACTERS_PER_TOKEN)
            if entry.call:
                text, media = self._spell(entry.text, entry.media, room)
            else:
                files = [each for each in entry.media if self._needs_words(each)]
                text = self._spell(entry.text, files, room)[0]
                media = tuple(each for each in entry.media if each not in files)
            spelt[n] = replace(entry, text=text, media=media)
            spare -= estimate_tokens([spelt[n]]) - estimate_tokens([entry])
        return spelt

    @property
    def room(self) -> int:
        """How many bytes of attached text one result, or one user's message, may show."""
        return self.context_tokens // 4 * _CHARACTERS_PER_TOKEN

    def _needs_words(self, attached: Media) -> bool:
        return text_of(attached) is not None or not (attached.is_image or self.takes_files)

    def _spell(self, text: str, media: Sequence[Media], room: int) -> tuple[str, tuple[Media, ...]]:
        """The text with the attachments spelt out in `room` bytes, and the media to pass on."""
        lines, kept = [text], []
        for item in media:
            kind = _kind(item)
            if kind in _IMAGE_TYPES and item.data:
                kept.append(replace(item, mime_type=kind))
                if self.shows_images:
                    continue
            elif not kind.startswith("image/"):  # Providers refuse a request with any other image.
                kept.append(item)
            if not (content := room and text_of(item)):
                lines.append(f"{label(item)}, not shown")
                continue
            shown = len(content) * room // len(item.data)
            lines.append(f"{label(item)}:\n{content[:shown]}")
            if shown < len(content):
                lines.append(f"[{len(content) - shown} more characters are not shown.]")
            room = max(room - len(item.data), 0)
        return "\n".join(filter(None, lines)), tuple(kept)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def label(media: Media) -> str:
    size = f"{len(media.data)} bytes"
    if media.name:
        return f"(attached: {media.name}) {media.mime_type}, {size}"
    return f"(attached: {media.mime_type}) {size}"


def text_of(media: Media) -> str | None:
    """An attachment's content, if it is text in UTF-8 or in the charset that its type declares.

    Many text files have no type, or one of their own, so only some types are ruled out.
    """
    kind = _kind(media)
    if kind.startswith(_BINARY_TYPES) and not kind.endswith("+xml"):
        return None
    charset = media.mime_type.lower().partition("charset=")[2].partition(";")[0].strip('" ')
    try:
        text = media.data.decode(charset or "utf-8-sig")
    except (LookupError, ValueError):
        return None
    return None if "\0" in text else plain_text(text)


def _kind(media: Media) -> str:
    kind = media.mime_type.partition(";")[0].strip().lower()
    return "image/jpeg" if kind == "image/jpg" else kind
