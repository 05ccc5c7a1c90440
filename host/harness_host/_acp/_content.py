"""The blocks of an editor's prompt, as a turn's text and attachments, and back."""

import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote

from harness_host._acp import _messages as wire
from harness_host._acp._blocks import text_block
from harness_protocol import Media
from harness_protocol import _acp as acp
from harness_protocol.errors import InputError

_CONTEXT = re.compile(r'\n\n<context ref="([^\n]*)">\n')
_CONTEXT_END = "\n</context>"
_LINK = re.compile(r"\[@([^\[\]\n]*)\]\(([a-zA-Z][\w+.-]*:(?:[^()\s]|\([^()\s]*\))*)\)")


class Content(NamedTuple):
    """A prompt. Its images are among the `files`, which the host tells apart by their bytes."""

    text: str
    files: list[Media]


def read_blocks(blocks: Sequence[wire.Block]) -> Content:
    """A resource becomes a link in its place, and its text follows the message.

    An editor cuts a sentence into blocks at each file that it mentions, so only two blocks of text
    in a row get a line break between them.
    """
    words: list[str] = []
    contexts: list[str] = []
    files: list[Media] = []
    for before, block in zip((None, *blocks), blocks, strict=False):
        match block:
            case wire.Text(text):
                words.append(f"\n{text}" if isinstance(before, wire.Text) else text)
            case wire.Image(data, mime_type):
                files.append(Media(data, mime_type))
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
    return Content("".join(words + contexts), files)


def blocks_of(text: str) -> list[acp.Block]:
    """The blocks that `read_blocks` made this text from, so that an editor shows its mentions."""
    words, *parts = _CONTEXT.split(text)
    contexts = dict(zip(parts[::2], parts[1::2], strict=True))
    pieces = _LINK.split(words)
    is_ours = all(uri in pieces[2::3] and c.endswith(_CONTEXT_END) for uri, c in contexts.items())
    if not is_ours or len(set(zip(parts[::2], parts[1::2], strict=True))) > len(contexts):
        return [text_block(text)]  # Some of it would be lost.
    blocks = [text_block(pieces[0])]
    for name, uri, after in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        if uri in contexts:
            resource = acp.Resource(uri, contexts[uri].removesuffix(_CONTEXT_END))
            blocks.append(acp.Block("resource", resource=resource))
        else:
            blocks.append(acp.Block("resource_link", uri=uri, name=name))
        blocks.append(text_block(after))
    return [block for block in blocks if block.text != ""]
