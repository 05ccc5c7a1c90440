"""Text and media as ACP's content. Editors read text as Markdown, so other text is quoted."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from harness_protocol import Media
from harness_protocol import _acp as acp

# ACP's TypeScript client hangs up on a message over 32 MiB, and would do so at each load.
MEDIA_BYTES = 16 << 20
# Control characters, and those that are invisible or turn the text around.
_HIDDEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff]"
)


def text_block(text: str) -> acp.Block:
    return acp.Block("text", text)


def media_blocks(media: Iterable[Media]) -> Iterator[acp.Block]:
    """A block for each. Words stand in for those that do not fit in `MEDIA_BYTES` together."""
    room = MEDIA_BYTES
    for each in media:
        if (size := len(each.data)) > room:
            name = inline(each.name or each.mime_type)
            yield text_block(f"[{name} is too large to show: {size:,} bytes]")
        else:
            room -= size
            yield _media_block(each)


def _media_block(media: Media) -> acp.Block:
    if (type := media.mime_type.partition("/")[0]) in ("image", "audio"):
        return acp.Block(type, data=media.data, mime_type=media.mime_type)
    uri = f"attachment:{quote(media.name or 'file', errors='replace')}"
    file = acp.Resource(uri, blob=media.base64, mime_type=media.mime_type)
    return acp.Block("resource", resource=file)


def said(markdown: str) -> acp.ToolContent:
    return acp.ToolContent("content", text_block(markdown))


def fenced(text: str, language: str = "") -> acp.ToolContent:
    """The text as a block of code, which nothing in it can end."""
    fence, lines = _backticks(text, 3), text.removesuffix("\n")
    return said(f"{fence}{language}\n{lines}\n{fence}")


def inline(text: str) -> str:
    """The text as code within a line."""
    ticks, line = _backticks(text, 1), visible(text).replace("\n", "\\n")
    return f"`{line}`" if ticks == "`" else f"{ticks} {line} {ticks}"


def visible(text: str) -> str:
    """The text with an escape for each character that could hide something from its reader."""
    return _HIDDEN.sub(lambda found: ascii(found[0])[1:-1], text)


def _backticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
