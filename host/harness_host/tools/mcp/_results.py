"""The result of an MCP tool, as a `ToolResult`.

The tool has run by now, so a part that cannot be read costs only that part.
"""

import base64
import json
from typing import Any

import msgspec

from harness_host.tools._types import to_json
from harness_protocol import Media, Record, ToolResult, plain_json


class _Contents(Record, frozen=True):
    uri: str = ""
    mime_type: str | None = None
    text: str | None = None
    blob: str | None = None


class _Text(Record, frozen=True, tag="text"):
    text: str


class _Image(Record, frozen=True, tag="image"):
    data: str
    mime_type: str | None = None


class _Audio(_Image, frozen=True, tag="audio"):
    pass


class _Link(Record, frozen=True, tag="resource_link"):
    uri: str
    name: str | None = None
    description: str | None = None
    mime_type: str | None = None
    size: int | None = None


class _Resource(Record, frozen=True, tag="resource"):
    resource: _Contents


_Block = _Text | _Image | _Audio | _Link | _Resource
_RESULT_FIELDS = {"content", "structuredContent", "isError", "resultType", "_meta"}


def read_result(result: dict[str, Any]) -> ToolResult:
    content = result.get("content") or []
    blocks = content if isinstance(content, list) else [content]
    parts = [_read_block(block) for block in blocks]
    texts = [part for part in parts if isinstance(part, str)]
    structured = result.get("structuredContent")
    if structured is None and not blocks:  # The answer may be under a name of the server's own.
        structured = {key: result[key] for key in result if key not in _RESULT_FIELDS} or None
    if structured is not None and not _repeats(structured, blocks, texts):
        texts.append(to_json(plain_json(structured)))
    media = tuple(part for part in parts if isinstance(part, Media))
    text, is_error = "\n".join(filter(None, texts)), bool(result.get("isError"))
    if is_error and not text:
        text = "The tool failed, and gave no reason."
    return ToolResult(text, media, is_error)


def _read_block(written: object) -> str | Media:
    try:
        match msgspec.convert(written, _Block):
            case _Text(text):
                return text
            case _Image(data, mime_type):
                return _media(data, mime_type)
            case _Link() as link:
                size = None if link.size is None else f"{link.size} bytes"
                facts = ", ".join(filter(None, (link.mime_type, size, link.description)))
                return f"{link.name or 'A link'}: {link.uri}" + (f" ({facts})" if facts else "")
            case _Resource(_Contents(text=str(text), uri=uri)):
                return text or f"{uri} is empty."
            case _Resource(_Contents(blob=str(blob), uri=uri, mime_type=mime_type)):
                return _media(blob, mime_type, uri.rpartition("/")[2] or uri)
    except ValueError:
        pass
    return f"(content that could not be read: {to_json(plain_json(written)):.1000})"


def _media(data: str, mime_type: str | None, name: str | None = None) -> Media:
    # Some servers leave out the padding, and more than enough does no harm.
    return Media(base64.b64decode(f"{data}=="), mime_type or "application/octet-stream", name)


def _repeats(structured: object, blocks: list[Any], texts: list[str]) -> bool:
    """Whether `structuredContent` says only what the content does, as the specification advises.

    It has to be an object, so the SDKs put any other value under a key, such as `result`.
    """
    if not blocks:
        return False
    values = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        values += structured.values()
    parsed = [_parse(text) for text in texts]
    forms = [*texts, *parsed, "\n".join(texts), texts, parsed, blocks]
    return any(value in forms for value in values)


def _parse(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
