"""The part of a tool's result that fits in one line of a child's protocol."""

from harness_protocol import ToolResult

# A line holds 64 MiB. JSON spends up to six bytes on a character, and four on three of media.
MAX_SENT_CHARACTERS = 4 << 20
MAX_SENT_MEDIA_BYTES = 32 << 20


def sendable(result: ToolResult) -> ToolResult:
    """The result, cut to the limits. Its text says what was left out."""
    if len(result.text) <= MAX_SENT_CHARACTERS and not result.media:
        return result
    lines, media, room = [result.text[:MAX_SENT_CHARACTERS]], [], MAX_SENT_MEDIA_BYTES
    if (missing := len(result.text) - MAX_SENT_CHARACTERS) > 0:
        lines.append(f"[{missing} more characters were left out. Ask for less at a time.]")
    for item in result.media:
        if len(item.data) > room:
            lines.append(f"[The attachment {item.name or item.mime_type} is too big to show.]")
        else:
            media.append(item)
            room -= len(item.data)
    return ToolResult("\n".join(filter(None, lines)), tuple(media), result.is_error)
