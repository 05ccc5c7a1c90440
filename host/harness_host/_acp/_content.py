"""The blocks of an editor's prompt, as a turn's text and attachments."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote

from harness_host._acp import _messages as wire
from harness_protocol import Media
from harness_protocol.errors import InputError


class Content(NamedTuple):
    text: str
    images: list[Media]
    files: list[Media]


def read_blocks(blocks: Sequence[wire.Block]) -> Content:
    """A resource becomes a link in its place, and its text follows the message.

    An editor cuts a sentence into blocks at each file that it mentions, so only two blocks of text
    in a row get a line break between them.
    """
    words: list[str] = []
    contexts: list[str] = []
    images: list[Media] = []
    files: list[Media] = []
    for before, block in zip((None, *blocks), blocks, strict=False):
        match block:
            case wire.Text(text):
                words.append(f"\n{text}" if isinstance(before, wire.Text) else text)
            case wire.Image(data, mime_type):
                images.append(Media(data, mime_type))
            case wire.Link(uri, name):
                words.append(f"[@{name}]({uri})")
            case wire.Embedded(wire.Contents(uri, text, blob, mime_type)):
                name = unquote(uri.partition("#")[0].rstrip("/").rpartition("/")[2])
                words.append(f"[@{name}]({uri})")
                if text is not None:
                    contexts.append(f'\n\n<context ref="{uri}">\n{text}\n</context>')
                elif blob is not None:
                    files.append(Media(blob, mime_type or "application/octet-stream", name or None))
                else:
                    raise InputError(f"the resource {uri!r:.200} needs a `text` or a `blob`")
    return Content("".join(words + contexts), images, files)
